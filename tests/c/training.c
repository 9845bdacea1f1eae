/* Sharded training against plain, unsharded training. */
#include "tests/support/offloads.h"
#include "tests/support/reference.h"
#include "tests/support/suite.h"

static toy_run run;

static void train(toy_layout l, const toy_optimizer *optimizer) {
    toy_configure(&run, l, optimizer);
    run_job(l.ranks, toy_train, &run);
}

static void expect_close(reference_recipe recipe, double limit) {
    reference_errors errors = compare_with_reference(&run, &recipe);
    if (!(errors.gradients <= limit && errors.change <= limit && errors.norm <= limit))
        FAIL("errors of %g in the gradients, %g in the change and %g in the norm, with %s", errors.gradients,
             errors.change, errors.norm, run.config);
}

static void train_and_match(toy_layout l, const toy_optimizer *optimizer) {
    train(l, optimizer);
    expect_close((reference_recipe){l.micro_batches, 1, 1, optimizer->settings}, TOY_MATCH);
}

TEST(every_stage_matches_adamw_for_every_split_of_the_batch) {
    run = (toy_run){.steps = 20};
    for (int stage = 0; stage <= 3; stage++)
        for (int ranks = 1; ranks <= 4; ranks *= 2)
            for (int micro_batches = ranks; micro_batches <= 16; micro_batches *= 4)
                if (sweep_takes_next())
                    train_and_match((toy_layout){ranks, stage, micro_batches, 4000, micro_batches > 4}, toy_adamw);
}

TEST(sgd_shows_that_gradients_have_the_right_scale) {
    run = (toy_run){.steps = 5};
    for (int stage = 0; stage <= 3; stage++) {
        train((toy_layout){3, stage, 6, 500, stage % 2, "gradient_clipping: 0"}, toy_sgd);
        expect_close((reference_recipe){6, 0, 1, toy_sgd->settings}, TOY_MATCH);
    }
    train((toy_layout){3, 2, 6, 500, true, "gradient_clipping: 0, gradient_allreduce_op: 'sum'"}, toy_sgd);
    expect_close((reference_recipe){6, 0, 3, toy_sgd->settings}, TOY_MATCH);
}

TEST(any_order_with_gaps_needs_only_two_buffers) {
    static const char *const configs[] = {"zerocast.bucket_buffers: 2", "zerocast.bucket_buffers: 1",
                                          "zerocast.bucket_buffers: 2, zerocast.reproducible: true"};
    run = (toy_run){.steps = 6, .shuffles = true, .has_gaps = true};
    for (int stage = 0; stage <= 3; stage++)
        for (size_t i = 0; i < ZC_COUNT_OF(configs); i++)
            for (int rounds = 1; rounds <= 2; rounds++)
                if (sweep_takes_next())
                    train_and_match((toy_layout){1 + rounds, stage, rounds * (1 + rounds), 6000, false, configs[i]},
                                    rounds == 1 ? toy_adamw : toy_sgd);
}

TEST(two_gradients_for_one_tensor_add_up) {
    run = (toy_run){.steps = 3, .halves = true};
    for (int stage = 0; stage <= 3; stage++)
        for (int micro_batches = 2; micro_batches <= 4; micro_batches += 2)
            train_and_match((toy_layout){2, stage, micro_batches, 6000, true}, toy_sgd);
}

TEST(tensors_may_be_smaller_than_the_world) {
    run = (toy_run){.steps = 3};
    train_and_match((toy_layout){7, 3, 7, 1, false}, toy_adamw);
}

TEST(each_optimizer_follows_its_formula) {
    run = (toy_run){.steps = 20};
    for (size_t i = 0; i < TOY_OPTIMIZERS; i++) {
        train_and_match((toy_layout){3, 3, 3, 4000, false}, &toy_optimizers[i]);
        train_and_match((toy_layout){2, 0, 2, 4000, true}, &toy_optimizers[i]);
    }
}

TEST(sixteen_bit_types_stay_near_fp32_and_each_has_an_effect) {
    static const char *const configs[] = {"bf16.enabled: true", "fp16: {enabled: true, initial_scale_power: 10}",
                                          "fp16: {enabled: true, loss_scale: 128}", "communication_data_type: 'bf16'",
                                          "data_types.grad_accum_dtype: 'bf16'"};
    run = (toy_run){.steps = 5};
    for (size_t i = 0; i < ZC_COUNT_OF(configs); i++) {
        for (int stage = 0; stage <= 3; stage++) {
            reference_recipe recipe = {4, 1, 1, toy_sgd->settings};
            train((toy_layout){2, stage, 4, 4000, stage == 2, configs[i]}, toy_sgd);
            expect_close(recipe, 0.02);
            assert_true(compare_with_reference(&run, &recipe).gradients > TOY_MATCH);
        }
    }
}

static bool same_bits(const toy_weights *a, const toy_weights *b) {
    return memcmp((const char *)a, (const char *)b, sizeof *a) == 0;
}

TEST(reproducible_hides_the_layout_from_every_optimizer) {
    static const char *const configs[] = {
        "zerocast.reproducible: true", "zerocast.reproducible: true, bf16.enabled: true",
        "zerocast.reproducible: true, fp16: {enabled: true, initial_scale_power: 25}"};
    static toy_weights first;
    uint64_t seed = 1;
    for (size_t i = 0; i < TOY_OPTIMIZERS; i += (size_t)sweep_stride()) {
        run = (toy_run){.steps = i % 3 == 2 ? 9 : 3, .has_gaps = true};
        train((toy_layout){1, 0, 12, 1 << 30, true, configs[i % 3]}, &toy_optimizers[i]);
        assert_true(run.report.skipped_steps < (uint64_t)run.steps);
        first = run.weights;
        for (int stage = 0; stage <= 3; stage++) {
            run.shuffles = draw_below(&seed, 2);
            toy_layout l = {2 + (stage + (int)i) % 3, stage,         12, draw_below(&seed, 2) ? 1 : 6000,
                            draw_below(&seed, 2),     configs[i % 3]};
            train(l, &toy_optimizers[i]);
            if (!same_bits(&first, &run.weights))
                FAIL("%d ranks gave other bits with %s", l.ranks, run.config);
        }
    }
}

#define HPZ(size) "zero_optimization.zero_hpz_partition_size: " #size ", "
#define MICS(size) "zero_optimization.mics_shard_size: " #size ", "

TEST(second_copies_and_groups_lose_nothing) {
    static const char *const layouts[] = {HPZ(2), HPZ(3) ALL_ON_DISK, MICS(3), MICS(1), MICS(2) ALL_ON_DISK};
    static toy_weights first;
    char more[512];
    run = (toy_run){.steps = 3, .has_gaps = true};
    train((toy_layout){1, 0, 12, 6000, true, "zerocast.reproducible: true"}, toy_adamw);
    first = run.weights;
    for (size_t i = 0; i < 2 * ZC_COUNT_OF(layouts); i += (size_t)sweep_stride()) {
        run.shuffles = run.offloads_states = i % 2;
        train_and_match((toy_layout){6, 3, 12, 6000, i == 4, layouts[i / 2]}, i % 2 ? toy_sgd : &toy_optimizers[8]);
        snprintf(more, sizeof more, "%s zerocast.reproducible: true", layouts[i / 2]);
        train((toy_layout){6, 3, 12, 6000, i == 4, more}, toy_adamw);
        assert_true(same_bits(&first, &run.weights));
    }
    run = (toy_run){.steps = 1, .has_gaps = true, .saves_to = "groups", .layered = true};
    train((toy_layout){4, 3, 12, 6000, false, MICS(1) "pipeline.stages: 2, zerocast.reproducible: true"}, toy_adamw);
    run = (toy_run){.steps = 3, .has_gaps = true, .resumes_from = "groups"};
    train((toy_layout){4, 3, 12, 6000, false, HPZ(2) "zerocast.reproducible: true"}, toy_adamw);
    assert_true(same_bits(&first, &run.weights));
}

#define TOP_K "zerocast.compress_gradients: true, zerocast.compress_warmup_steps: 1, "

TEST(each_lossy_form_stays_near_and_has_an_effect) {
    static const struct {
        const char *keys;
        double limit;
    } cases[] = {{"zero_optimization.zero_quantized_weights: true, " HPZ(2), 0.01},
                 {"zero_optimization.zero_quantized_gradients: true, ", 0.05},
                 {TOP_K "zerocast.compress_ratio: 0.5, zerocast.compress_feedback: 1", 0.1},
                 {TOP_K MICS(2) "zerocast.compress_ratio: 1", 0.01}};
    for (size_t i = 0; i < 2 * ZC_COUNT_OF(cases); i++) {
        reference_recipe recipe = {8, 1, 1, toy_sgd->settings};
        run = (toy_run){.steps = 12, .shuffles = i % 2, .has_gaps = i % 2};
        train((toy_layout){4, 3, 8, 6000, true, cases[i / 2].keys}, toy_sgd);
        double error = compare_with_reference(&run, &recipe).change;
        if (!(error > 1e-5 && error < cases[i / 2].limit))
            FAIL("an error of %g with %s", error, run.config);
    }
}

TEST(more_feedback_brings_sgd_nearer) {
    static const char *const keys[] = {TOP_K "zerocast.compress_feedback: 0", TOP_K,
                                       TOP_K "zerocast.compress_feedback: 1"};
    double before = 1;
    for (size_t i = 0; i < ZC_COUNT_OF(keys); i++) {
        run = (toy_run){.steps = 12};
        train((toy_layout){2, 2, 8, 6000, true, keys[i]}, toy_sgd);
        double error = compare_with_reference(&run, &(reference_recipe){8, 1, 1, toy_sgd->settings}).change;
        assert_true(error < before);
        before = error;
    }
}

TEST(residuals_survive_overflows_and_checkpoints) {
    static toy_weights unbroken;
    toy_layout layout = {3, 2, 6, 6000, true, TOP_K "fp16: {enabled: true, initial_scale_power: 25, hysteresis: 1}"};
    run = (toy_run){.steps = 12};
    train(layout, toy_sgd);
    assert_in_range(run.report.skipped_steps, 2, 7);
    unbroken = run.weights;
    run = (toy_run){.steps = 9, .saves_to = "residuals"};
    train(layout, toy_sgd);
    run = (toy_run){.steps = 12, .resumes_from = "residuals"};
    train(layout, toy_sgd);
    assert_true(same_bits(&unbroken, &run.weights));
}

TEST(one_layout_repeats_its_bits_whatever_the_timing) {
    static toy_weights first;
    run = (toy_run){.steps = 5, .shuffles = true, .has_gaps = true};
    for (int again = 0; again < 4; again++) {
        train((toy_layout){4, 3, 8, 6000, false, "zerocast.bucket_buffers: 2"}, toy_adamw);
        assert_true(!again || same_bits(&first, &run.weights));
        first = run.weights;
    }
}

TEST(ranks_that_leave_the_schedule_repeat_their_bits_whatever_the_timing) {
    static toy_weights first;
    for (uint64_t seed = 0; seed < 10; seed += (uint64_t)sweep_stride()) {
        run = (toy_run){.steps = 5, .path_seed = seed, .strays = 30};
        for (int again = 0; again < 3; again++) {
            train_and_match((toy_layout){3, (int)(seed % 4), 3 + 3 * (int)(seed % 3), 6000}, toy_adamw);
            assert_true(!again || same_bits(&first, &run.weights));
            first = run.weights;
        }
    }
}

static uint64_t count_votes(int steps, int stage) {
    run = (toy_run){.steps = steps};
    train((toy_layout){3, stage, 6, 4000}, toy_sgd);
    return run.votes;
}

TEST(a_steady_step_takes_one_vote) {
    for (int stage = 0; stage <= 3; stage++)
        assert_int_equal(count_votes(8, stage) - count_votes(4, stage), 4);
}

TEST(no_placement_and_no_promise_changes_a_bit) {
    static const char *const keys[] = {"", ALL_ON_DISK, HPZ(2), "pipeline.stages: 2, "};
    static toy_weights first;
    char more[512];
    run = (toy_run){.steps = 3, .has_gaps = true};
    train((toy_layout){1, 0, 12, 6000, true, "zerocast.reproducible: true"}, &toy_optimizers[8]);
    first = run.weights;
    for (int i = 0; i < 28; i += sweep_stride()) {
        int stage = i < 12 ? i % 4 : 3, way = i < 12 ? 0 : i % 4;
        run = (toy_run){.steps = 2,
                        .has_gaps = true,
                        .shuffles = i % 5 == 1,
                        .promises = 3 - i / 4 % 4,
                        .shard_group_size = i % 3,
                        .cuts_rows = i % 5 < 2,
                        .layered = way == 3,
                        .saves_to = "placed"};
        snprintf(more, sizeof more, "%s zerocast.reproducible: true, zerocast.checkpoint.overwrite: true", keys[way]);
        toy_layout layout = {4, stage, 12, i % 7 < 4 ? 40 : 6000, i % 7 == 2, more};
        train(layout, &toy_optimizers[8]);
        run.steps = 3;
        run.resumes_from = run.saves_to;
        run.saves_to = NULL;
        run.shard_group_size = (i + 1) % 3;
        train(layout, &toy_optimizers[8]);
        if (!same_bits(&first, &run.weights))
            FAIL("case %d gave other bits with %s", i, run.config);
    }
}

TEST(a_gradient_that_goes_in_pieces_takes_smaller_buffers) {
    uint64_t buffers[2];
    for (unsigned promises = 0; promises <= ZC_PUTS_GRADIENTS; promises++) {
        run = (toy_run){.steps = 3, .halves = true, .promises = promises};
        train_and_match((toy_layout){2, 2, 4, 64, false, "zerocast.bucket_buffers: 2"}, toy_sgd);
        buffers[promises] = run.memory.buffers;
    }
    assert_true(2 * buffers[1] < buffers[0]);
}

TEST(nodes_add_up_their_gradients_first) {
    static const char *const keys[] = {"", MICS(2), MICS(3), "zerocast.hold_gradients: true"};
    for (int i = 0; i < 14; i += sweep_stride()) {
        toy_layout layout = {6, i < 6 ? i / 2 : 3, i % 3 ? 6 : 12, 4000, .more = keys[i < 6 ? 0 : i / 2 - 3]};
        run = (toy_run){
            .steps = 2, .has_gaps = true, .strays = 10, .promises = i % 4, .shard_group_size = i % 5 == 1 ? 2 : 0};
        toy_configure(&run, layout, toy_sgd);
        run_job_on_nodes(6, 2 + i % 2, toy_train, &run);
        expect_close((reference_recipe){layout.micro_batches, 1, 1, toy_sgd->settings}, TOY_MATCH);
    }
}

TEST(stage_3_gathers_as_its_limits_say) {
    static const struct {
        const char *keys;
        int gathers; /* in a step of two micro-batches */
    } cases[] = {{"max_reuse_distance: 0}", 4 * TOY_UNITS},
                 {"max_reuse_distance: 0, prefetch_bucket_size: 0}", 4 * TOY_UNITS},
                 {"max_reuse_distance: 0, max_live_parameters: 0}", 4 * TOY_UNITS},
                 {"max_reuse_distance: 1}", 4 * TOY_UNITS - 3},
                 {"}", TOY_UNITS},
                 {"max_reuse_distance: 0}, zerocast.reshard_after_forward: false", TOY_UNITS},
                 {"max_reuse_distance: 0}, zerocast.unit_policy: 'none'", 2},
                 {"max_reuse_distance: 0}, zerocast.unit_policy: 'block'", 2 * 8},
                 {"max_reuse_distance: 0}, zerocast: {unit_policy: 'size', unit_min_parameters: 3000}", 2 * 6},
                 {"max_reuse_distance: 0}, zerocast.unit_policy: 'custom'", 2 * 6}};
    run = (toy_run){.steps = 3};
    for (size_t i = 0; i < ZC_COUNT_OF(cases); i++) {
        snprintf(run.config, sizeof run.config,
                 "gradient_accumulation_steps: 2, optimizer: {%s}, zerocast.shortcuts: false, "
                 "zero_optimization: {stage: 3, param_persistence_threshold: 0, %s",
                 toy_sgd->config, cases[i].keys);
        run_job(2, toy_train, &run);
        expect_close((reference_recipe){4, 1, 1, toy_sgd->settings}, TOY_MATCH);
        if (run.gathers != (uint64_t)run.steps * (uint64_t)cases[i].gathers)
            FAIL("%d gathers in %d steps with %s", (int)run.gathers, run.steps, run.config);
    }
    train((toy_layout){2, 3, 2, 4000, true}, toy_sgd);
    assert_int_equal(run.gathers, 0);
}

TEST(small_tensors_persist_and_large_ones_are_gathered) {
    run = (toy_run){.steps = 2};
    snprintf(run.config, sizeof run.config,
             "optimizer: {%s}, zerocast.shortcuts: false, "
             "zero_optimization: {stage: 3, param_persistence_threshold: 1000, max_reuse_distance: 0}",
             toy_sgd->config);
    run_job(2, toy_train, &run);
    expect_close((reference_recipe){2, 1, 1, toy_sgd->settings}, TOY_MATCH);
    assert_int_equal(run.gathers, 2 * 2 * 2);
}

TEST(each_stage_shards_one_more_kind_of_state) {
    zc_memory memory[4];
    run = (toy_run){.steps = 1};
    for (int stage = 0; stage <= 3; stage++) {
        train((toy_layout){4, stage, 4, 1 << 30, false, "bf16.enabled: true"}, toy_adamw);
        memory[stage] = run.memory;
    }
    assert_int_equal(memory[0].optimizer, 4 * memory[1].optimizer);
    assert_true(memory[1].gradients > 2 * memory[2].gradients);
    assert_true(memory[2].parameters > 3 * memory[3].parameters);
    assert_int_equal(memory[0].saved, 0);
    assert_true(memory[3].saved > memory[2].saved && memory[2].saved > memory[1].saved && memory[1].saved > 0);
}

SUITE(T(every_stage_matches_adamw_for_every_split_of_the_batch), T(sgd_shows_that_gradients_have_the_right_scale),
      T(any_order_with_gaps_needs_only_two_buffers), T(two_gradients_for_one_tensor_add_up),
      T(tensors_may_be_smaller_than_the_world), T(each_optimizer_follows_its_formula),
      T(sixteen_bit_types_stay_near_fp32_and_each_has_an_effect), T(reproducible_hides_the_layout_from_every_optimizer),
      T(second_copies_and_groups_lose_nothing), T(each_lossy_form_stays_near_and_has_an_effect),
      T(more_feedback_brings_sgd_nearer), T(residuals_survive_overflows_and_checkpoints),
      T(ranks_that_leave_the_schedule_repeat_their_bits_whatever_the_timing), T(a_steady_step_takes_one_vote),
      T(no_placement_and_no_promise_changes_a_bit), T(a_gradient_that_goes_in_pieces_takes_smaller_buffers),
      T(nodes_add_up_their_gradients_first), T(one_layout_repeats_its_bits_whatever_the_timing),
      T(stage_3_gathers_as_its_limits_say), T(small_tensors_persist_and_large_ones_are_gathered),
      T(each_stage_shards_one_more_kind_of_state))
