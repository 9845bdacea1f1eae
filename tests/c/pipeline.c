/* Pipelines against one rank that drives its own loop. */
#include <stdlib.h>
#include <unistd.h>

#include "engine/world/world.h"
#include "tests/support/offloads.h"
#include "tests/support/reference.h"
#include "tests/support/suite.h"

static const char *const schedules[] = {"gpipe", "1f1b", "interleaved", "zero-bubble"};
static toy_run run;
static toy_weights expected;

/* The toy has too few layers to interleave more than two stages. */
static void train(int stages, size_t schedule, toy_layout layout, const toy_optimizer *optimizer) {
    char more[768];
    snprintf(more, sizeof more, "%s pipeline: {stages: %d, schedule: '%s'}", layout.more, stages,
             schedules[stages > 2 && schedule == 2 ? 1 : schedule]);
    layout.more = more;
    toy_configure(&run, layout, optimizer);
    run_job(layout.ranks, toy_train, &run);
}

static void learn_bits(int micro_batches, const char *more, const toy_optimizer *optimizer) {
    run = (toy_run){.steps = 3, .has_gaps = true};
    train(1, 1, (toy_layout){1, 0, micro_batches, 1 << 30, true, more}, optimizer);
    expected = run.weights;
    run.layered = true;
}

static void expect_bits(int stages, size_t schedule, toy_layout layout, const toy_optimizer *optimizer) {
    memset(&run.weights, 0, sizeof run.weights);
    train(stages, schedule, layout, optimizer);
    if (memcmp((const char *)&expected, (const char *)&run.weights, sizeof expected) != 0)
        FAIL("%d ranks gave other bits with %s", layout.ranks, run.config);
}

#define REPRODUCIBLE "zerocast.reproducible: true, "

TEST(every_schedule_and_stage_gives_the_bits_of_one_rank) {
    static const int grids[][2] = {{2, 1}, {4, 1}, {2, 2}, {1, 2}};
    learn_bits(6, REPRODUCIBLE, toy_adamw);
    for (size_t i = 0; i < ZC_COUNT_OF(grids); i++)
        for (size_t schedule = 0; schedule < ZC_COUNT_OF(schedules); schedule++)
            for (int stage = 0; stage <= 3; stage++)
                if (sweep_takes_next())
                    expect_bits(grids[i][0], schedule,
                                (toy_layout){grids[i][0] * grids[i][1], stage, 6, schedule % 2 ? 1 : 6000, stage == 2,
                                             REPRODUCIBLE},
                                toy_adamw);
}

TEST(so_does_every_optimizer_with_fewer_micro_batches_than_stages) {
    static const char *const types[] = {REPRODUCIBLE "bf16.enabled: true, ",
                                        REPRODUCIBLE "fp16: {enabled: true, initial_scale_power: 18}, "};
    for (size_t i = 0; i < TOY_OPTIMIZERS; i++) {
        learn_bits(2, types[i % 2], &toy_optimizers[i]);
        assert_true(run.report.skipped_steps < 3);
        expect_bits(3, i % 4, (toy_layout){6, (int)(i + i / 4) % 4, 2, 6000, i % 3 == 0, types[i % 2]},
                    &toy_optimizers[i]);
    }
}

TEST(so_does_recomputation) {
    static const char *const rules[] = {REPRODUCIBLE "pipeline.activation_checkpoint_interval: 2, ",
                                        REPRODUCIBLE "zerocast.recompute: {strategy: 'uniform', ratio: 1}, ",
                                        REPRODUCIBLE "zerocast.recompute: {strategy: 'selective', layers: [1, 4]}, "};
    learn_bits(4, REPRODUCIBLE, toy_sgd);
    for (size_t i = 0; i < ZC_COUNT_OF(rules); i++)
        for (size_t schedule = 0; schedule < ZC_COUNT_OF(schedules); schedule++)
            expect_bits(schedule == 1 && i ? 1 : 2, schedule, (toy_layout){4, 3, 4, 6000, false, rules[i]}, toy_sgd);
}

TEST(so_does_every_offload) {
    learn_bits(4, REPRODUCIBLE, toy_adamw);
    for (size_t i = 0; i < TOY_OFFLOADS; i++) {
        char more[512];
        snprintf(more, sizeof more, REPRODUCIBLE "%s", toy_offloads[i]);
        run.offloads_states = i % 2;
        expect_bits(2, i % 4,
                    (toy_layout){4, i < TOY_OFFLOADS_BELOW_STAGE_3 ? 1 + (int)i % 3 : 3, 4, 6000, i % 3 == 0, more},
                    toy_adamw);
    }
}

TEST(so_does_a_run_that_resumes_on_other_splits) {
    static const int grids[][2] = {{2, 4}, {5, 5}, {1, 2}, {3, 6}};
    learn_bits(4, REPRODUCIBLE, toy_adamw);
    run.saves_to = "splits";
    for (int first = 0; first < 2; first++) {
        run.resumes_from = NULL;
        for (run.steps = 1; run.steps <= 3; run.steps++) {
            const int *grid = grids[first + run.steps - 1];
            toy_layout layout = {
                grid[1], (first + run.steps) % 4, 4, 6000, first, REPRODUCIBLE "zerocast.checkpoint.overwrite: true, "};
            (run.steps < 3 ? train : expect_bits)(grid[0], (size_t)run.steps, layout, toy_adamw);
            run.resumes_from = run.saves_to;
        }
    }
}

TEST(the_fast_settings_match_the_reference) {
    static const char *const trades[] = {"", "zerocast.hold_gradients: true, zerocast.reshard_after_forward: false, "};
    run = (toy_run){.steps = 3, .has_gaps = true, .layered = true};
    for (int stage = 0; stage <= 3; stage++) {
        uint64_t gathers = 0, gradient_bytes = 0;
        for (size_t holds = 0; holds <= (stage >= 2); holds++) {
            train(2, (size_t)stage, (toy_layout){4, stage, 8, 6000, false, trades[holds]}, toy_sgd);
            reference_errors errors = compare_with_reference(&run, &(reference_recipe){8, 1, 1, toy_sgd->settings});
            assert_true(errors.change <= TOY_MATCH && errors.norm <= TOY_MATCH);
            assert_true(run.memory.gradients > gradient_bytes);
            assert_true(stage < 3 || (holds ? 4 * run.gathers < gathers : run.gathers > 0));
            gathers = run.gathers;
            gradient_bytes = run.memory.gradients;
        }
    }
}

static zc_status make_engine(test_rank *me, const char *text, zc_layer_call layer, zc_engine **engine) {
    zc_config *config;
    zc_model *model = toy_model(&run);
    OK(zc_config_parse(text, &config));
    OK(zc_config_suggest(config, "optimizer.type", "SGD"));
    OK(zc_model_set_layers(model, layer, me));
    zc_status status = zc_engine_new(me->world, config, model, engine);
    zc_model_destroy(&model);
    zc_config_destroy(&config);
    return status;
}

#define TWO_STAGES "pipeline.stages: 2, gradient_accumulation_steps: 3, zero_optimization.stage: 2"

static zc_status misusing_layer(void *context, zc_engine *engine, zc_pass *pass) {
    const test_rank *me = context;
    FAILS(zc_barrier(me->world), ZC_ERR_USAGE, "within a layer's pass");
    FAILS(zc_acquire(engine, (pass->layer + 1) % TOY_UNITS, NULL), ZC_ERR_USAGE, "needs zc_model_tie");
    FAILS(zc_release(engine, pass->layer, NULL), ZC_ERR_USAGE, "not acquired");
    FAILS(zc_engine_destroy(&engine), ZC_ERR_USAGE, "within a layer's pass");
    ++*(_Atomic int *)me->context;
    return ZC_OK;
}

static void misuse(test_rank *me) {
    zc_engine *engine;
    double loss;
    FAILS(make_engine(me, "pipeline.stages: 3", misusing_layer, &engine), ZC_ERR_INPUT, "divide the 4 ranks");
    FAILS(make_engine(me, "pipeline: {stages: 4, schedule: 'interleaved'}", misusing_layer, &engine), ZC_ERR_INPUT,
          "5 layers cannot be cut into 8");
    FAILS(make_engine(me, "pipeline: {stages: 2, balance: [1, 3]}", misusing_layer, &engine), ZC_ERR_INPUT,
          "covers 4 layers, but the model has 5");
    OK(make_engine(me, TWO_STAGES, misusing_layer, &engine));
    FAILS(zc_step(engine, NULL, NULL), ZC_ERR_USAGE, "zc_train_batch");
    FAILS(zc_pass_emit(engine, &(zc_activation){0}), ZC_ERR_USAGE, "for a layer's pass");
    FAILS(zc_eval_batch(engine, 0, &loss, NULL), ZC_ERR_INPUT, "0 micro-batches");
    OK(zc_train_batch(engine, &loss, NULL, NULL));
}

TEST(wrong_calls_around_and_within_a_pass_are_refused) {
    _Atomic int passes = 0;
    run = (toy_run){0};
    run_job(4, misuse, &passes);
    assert_int_equal(passes, 2 * 3 * 2 * TOY_UNITS); /* replicas, micro-batches and directions */
}

#define VERDICT \
    "rank 3, on pipeline stage 1, failed in the backward pass of micro-batch 1 through layer 4 (head): no data"

/* Rank 3 fails while its replica, rank 2, is within a pass. */
static zc_status failing_layer(void *context, zc_engine *engine, zc_pass *pass) {
    const test_rank *me = context;
    _Atomic bool *replica_is_within = me->context;
    if (pass->kind == ZC_FORWARD || pass->micro_batch != 1)
        return ZC_OK;
    if (me->rank == 3) {
        while (!*replica_is_within && !zc_fault_raised(&me->world->fault))
            usleep(1000);
        pass->failure = "no data";
        return ZC_ERR_INPUT;
    }
    if (me->rank == 2) {
        *replica_is_within = true;
        while (!zc_fault_raised(&me->world->fault))
            usleep(1000);
        FAILS(zc_acquire(engine, pass->layer, NULL), ZC_ERR_INPUT, VERDICT);
    }
    return ZC_OK;
}

static void fail_a_pass(test_rank *me) {
    zc_engine *engine;
    OK(make_engine(me, TWO_STAGES, failing_layer, &engine));
    FAILS(zc_train_batch(engine, &(double){0}, NULL, NULL), ZC_ERR_INPUT, VERDICT);
    zc_world_leave(&me->world);
}

TEST(a_failed_pass_is_named_on_every_rank) {
    _Atomic bool replica_is_within = false;
    run = (toy_run){0};
    run_job(4, fail_a_pass, &replica_is_within);
}

SUITE(T(every_schedule_and_stage_gives_the_bits_of_one_rank),
      T(so_does_every_optimizer_with_fewer_micro_batches_than_stages), T(so_does_recomputation),
      T(so_does_every_offload), T(so_does_a_run_that_resumes_on_other_splits), T(the_fast_settings_match_the_reference),
      T(wrong_calls_around_and_within_a_pass_are_refused), T(a_failed_pass_is_named_on_every_rank))
