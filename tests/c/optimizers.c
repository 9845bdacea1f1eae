/* Whole tensors on their owners, Muon, and small state, through the C API. */
#include "conf/config.h"
#include "cpu/device.h"
#include "engine/engine.h"
#include "plan/assignments.h"
#include "plan/memory.h"
#include "tests/support/matrices.h"
#include "tests/support/muon_twin.h"
#include "tests/support/offloads.h"
#include "tests/support/suite.h"

#define ZERO(stage) "zero_optimization.stage: " #stage ", "
#define TENSOR(n) "tensor_parallel.autotp_size: " #n ", "
#define EXPERT(n) "expert_parallel: {enabled: true, autoep_size: " #n "}, "
#define STAGES(n) "pipeline.stages: " #n ", "
#define MANY_ROUNDS "zero_optimization.reduce_bucket_size: 500, "
#define GENERAL "zerocast.shortcuts: false, "
#define BF16 "bf16.enabled: true, "
#define BF16_MASTERS BF16 "bf16.bf16_master_weights_and_grads: true, "
#define BF16_STATES "bf16.bf16_optimizer_states: true, "
#define EIGHT_BITS "zerocast.eight_bit_moments: true, "
#define ADAM "optimizer: {type: 'AdamW', params: {lr: 0.01}}, "
#define MUON MATRICES_MUON("")

typedef struct layout {
    int ranks;
    const char *keys;
    int node_size;
} layout;

static const layout one_rank = {1, ""};
/* Those with a mesh come last. */
static const layout layouts[] = {{3, ZERO(0) MANY_ROUNDS},
                                 {2, ZERO(1)},
                                 {3, ZERO(2) GENERAL MANY_ROUNDS},
                                 {4, ZERO(3) GENERAL MANY_ROUNDS, 2},
                                 {6, ZERO(3) GENERAL "zero_optimization.mics_shard_size: 3, " MANY_ROUNDS},
                                 {2, ZERO(2) STATE_TO("nvme", ", ratio: 0.6") SMALL_PIECES MANY_ROUNDS},
                                 {2, ZERO(3) ALL_ON_DISK SMALL_PIECES MANY_ROUNDS},
                                 {4, ZERO(1) STAGES(2) MANY_ROUNDS},
                                 {3, ZERO(0) STAGES(3)},
                                 {2, ZERO(1) TENSOR(2)},
                                 {6, ZERO(3) TENSOR(3) MANY_ROUNDS},
                                 {4, ZERO(0) EXPERT(2) MANY_ROUNDS},
                                 {4, ZERO(3) TENSOR(2) EXPERT(4) ALL_ON_DISK},
                                 {8, ZERO(1) STAGES(2) TENSOR(2) EXPERT(4) MANY_ROUNDS}};
enum { LAYOUTS = ZC_COUNT_OF(layouts), WITHOUT_MESH = LAYOUTS - 5 };

static matrices_weights expected, found[8];

static void train(test_rank *me) {
    matrices_train(me, me->context, &found[me->rank]);
}

/* Returns the largest error of any rank. */
static double run_on(layout its, matrices_run run, const char *keys) {
    double worst = 0;
    snprintf(run.settings, sizeof run.settings, "%s%s", its.keys, keys);
    run_job_on_nodes(its.ranks, its.node_size ? its.node_size : its.ranks, train, &run);
    for (int rank = 0; rank < its.ranks; rank++)
        worst = fmax(worst, matrices_error(&run, &found[rank], &expected));
    return worst;
}

static void expect_within(double tolerance, layout its, matrices_run run, const char *keys) {
    double error = run_on(its, run, keys);
    if (!(error <= tolerance))
        FAIL("%d ranks are off by %g with %s%s", its.ranks, error, its.keys, keys);
}

/* One rank saves half-way. Each layout then runs from the start, and saves in turn; and resumes from the save before.
 */
static void expect_same_bits(size_t count, matrices_run run, const char *keys) {
    run.saves_to = "saved";
    run_on(one_rank, run, keys);
    expected = found[0];
    for (size_t i = 0; i < count; i++) {
        matrices_run resumed = run;
        resumed.saves_to = NULL;
        resumed.loads_from = "saved";
        if (!sweep_takes_next())
            continue;
        expect_within(0, layouts[i], resumed, keys);
        expect_within(0, layouts[i], run, keys);
    }
}

/* ---- Whole tensors for the caller ---- */

TEST(the_callers_optimizer_gets_global_tensors_on_any_layout) {
    matrices_run run = {.optimizer = FACTORED, .visits = true};
    matrices_train_plainly(&run, false, false, &expected);
    expect_within(1e-5, one_rank, run, "");
    expect_same_bits(LAYOUTS, run, "");
    run.visits = false;
    matrices_train_plainly(&run, false, false, &expected);
    expect_within(1e-5, layouts[3], run, BF16 "data_types.grad_accum_dtype: 'fp32'");
    expect_within(1e-5, layouts[6], run, BF16);
}

static void save_other_kinds(test_rank *me) {
    const matrices_run runs[] = {{ADAM, .saves_to = "adam"},
                                 {"", .optimizer = FACTORED, .saves_to = "factored"},
                                 {"", .optimizer = ELEMENT_WISE, .saves_to = "unnamed"},
                                 {"", .optimizer = ELEMENT_WISE, "named", .saves_to = "named"},
                                 {MUON, .saves_to = "muon"}};
    for (size_t i = 0; i < ZC_COUNT_OF(runs); i++)
        matrices_train(me, &runs[i], &found[me->rank]);
}

/* NULL words expect it to load. */
static void try_loading(test_rank *me, matrices_run run, const char *folder, const char *words) {
    matrices toy;
    float before[47 * 47], after[47 * 47];
    zc_load_options options = {sizeof options, folder};
    OK(matrices_open(&toy, me, &run));
    OK(zc_tensor_read(toy.engine, MATRIX_SQUARE, ZC_WEIGHTS, before, ZC_COUNT_OF(before)));
    if (words) {
        FAILS(matrices_load(&toy, &options), ZC_ERR_INPUT, words);
        OK(zc_tensor_read(toy.engine, MATRIX_SQUARE, ZC_WEIGHTS, after, ZC_COUNT_OF(after)));
        EXPECT(memcmp((const char *)before, (const char *)after, sizeof before) == 0);
    }
    options.without_optimizer = words;
    OK(matrices_load(&toy, &options));
    OK(zc_tensor_read(toy.engine, MATRIX_SQUARE, ZC_WEIGHTS, after, ZC_COUNT_OF(after)));
    EXPECT(before[0] != after[0]);
    OK(zc_engine_destroy(&toy.engine));
}

static void load_other_kinds(test_rank *me) {
    try_loading(me, (matrices_run){"", .optimizer = FACTORED, "other"}, "factored",
                "of factored, and this optimizer keeps 0 of other");
    try_loading(me, (matrices_run){"", .optimizer = FACTORED}, "adam", "states of Adam");
    try_loading(me, (matrices_run){ADAM}, "muon", "states of Muon");
    try_loading(me, (matrices_run){MUON, .square_is_adams = true}, "muon", "square from the other of Muon and AdamW");
    try_loading(me, (matrices_run){"", .optimizer = ELEMENT_WISE, "other"}, "named", "states of named");
    try_loading(me, (matrices_run){"", .optimizer = ELEMENT_WISE, "named"}, "unnamed", NULL);
}

TEST(the_state_of_another_optimizer_is_refused_and_changes_nothing) {
    run_job(2, save_other_kinds, NULL);
    run_job(3, load_other_kinds, NULL);
}

/* Two ranks saved both, with TENSOR(2). */
TEST(stored_checkpoints_of_version_2_go_on_as_unbroken_runs_do) {
    const layout saved_by = layouts[WITHOUT_MESH];
    run_on(one_rank, (matrices_run){.optimizer = FACTORED}, "");
    expected = found[0];
    expect_within(0, layouts[2], (matrices_run){.optimizer = FACTORED, .loads_from = STORED "/version-2/owned"}, "");
    run_on(saved_by, (matrices_run){0}, MUON BF16_MASTERS EIGHT_BITS);
    for (int tensor = 0; tensor < MATRICES; tensor++)
        for (size_t i = 0; i < MATRICES_LARGE; i++)
            expected.of[tensor][i] = found[isnan(found[0].of[tensor][i]) != 0].of[tensor][i];
    /* Another library or CPU rounds Muon's products differently. */
    expect_within(0.02, saved_by, (matrices_run){.loads_from = STORED "/version-2/small"},
                  MUON BF16_MASTERS EIGHT_BITS);
}

static void misuse_owners(test_rank *me) {
    matrices toy;
    zc_tensor_spec spec = {sizeof spec};
    zc_attachment state = {sizeof state, "rows", "U8", 1, {1}, "", .of_tensor = "square"};
    FAILS(matrices_open(
              &toy, me,
              &(matrices_run){"zerocast.memory_limit: 2500000, " ZERO(3), .optimizer = FACTORED, .has_large = true}),
          ZC_ERR_MEMORY, "takes large whole, for which its owner needs 2.6 MiB");
    FAILS(matrices_open(&toy, me, &(matrices_run){EIGHT_BITS, .optimizer = FACTORED}), ZC_ERR_INPUT,
          "eight_bit_moments needs the built-in");
    OK(matrices_open(&toy, me, &(matrices_run){ADAM}));
    FAILS(zc_visit_owned(toy.engine, NULL), ZC_ERR_USAGE, "zc_model_set_tensor_optimizer");
    OK(zc_tensor_describe(toy.engine, MATRIX_SQUARE, &spec));
    EXPECT(spec.owner == -1 && spec.update == ZC_UPDATE_DEFAULT);
    OK(zc_engine_destroy(&toy.engine));
    const matrices_run run = {"", .optimizer = FACTORED};
    OK(matrices_open(&toy, me, &run));
    FAILS(zc_save_checkpoint(toy.engine, &(zc_save_options){sizeof(zc_save_options), "all", .attachments = &state, 1}),
          ZC_ERR_INPUT, "updates no such tensor whole");
    toy.failure = me->rank ? "it is out of sorts" : NULL;
    EXPECT(matrices_step(&toy) != ZC_OK && strstr(zc_last_error(), "failed on rank 1") &&
           strstr(zc_last_error(), "out of sorts"));
    zc_world_leave(&me->world);
}

TEST(misuse_of_whole_tensors_is_named) {
    run_job(2, misuse_owners, NULL);
}

/* ---- Plans ---- */

typedef struct planned {
    zc_config *config;
    zc_resolved *resolved;
    zc_model *model;
    zc_plan *plan;
} planned;

/* Llama-3-8B's shapes, on GPUs. */
static planned plan_llama(int ranks, const char *keys) {
    static const int64_t shapes[][2] = {{4096, 4096},  {1024, 4096},  {1024, 4096}, {4096, 4096}, {14336, 4096},
                                        {14336, 4096}, {4096, 14336}, {4096},       {4096}};
    planned its;
    char text[600];
    snprintf(text, sizeof text, "{train_micro_batch_size_per_gpu: 1, " ZERO(3) "%s}", keys);
    assert_ok(zc_config_parse(text, &its.config));
    assert_ok(zc_config_resolve(its.config, (zc_job){ranks}, &its.resolved));
    assert_ok(zc_model_new(&its.model));
    for (int unit = 0; unit < 34; unit++) {
        assert_ok(zc_model_add_unit(its.model, "unit", NULL));
        for (size_t i = 0; i < (unit % 33 ? ZC_COUNT_OF(shapes) : 1); i++) {
            snprintf(text, sizeof text, "%s.%d.%zu", unit % 33 ? "layer" : "embed", unit, i);
            zc_tensor_spec spec = {
                sizeof spec, text, unit, 0, shapes[i][1] ? 2 : 1, {unit % 33 ? shapes[i][0] : 128256, shapes[i][1]}};
            assert_ok(zc_model_add_tensor(its.model, &spec, NULL));
        }
    }
    assert_ok(
        zc_plan_new(&its.resolved->settings, its.model, (zc_site){ranks, .on_gpu = true, .node_size = 8}, &its.plan));
    return its;
}

static void forget(planned its) {
    zc_plan_destroy(&its.plan);
    zc_model_destroy(&its.model);
    zc_resolved_destroy(&its.resolved);
    zc_config_destroy(&its.config);
}

static double bytes_a_parameter(const char *keys) {
    planned its = plan_llama(8, keys);
    zc_footprint footprint = zc_plan_footprint(its.plan);
    double bytes = (double)(footprint.by_kind[ZC_KIND_PARAMETERS] + footprint.by_kind[ZC_KIND_GRADIENTS] +
                            footprint.by_kind[ZC_KIND_OPTIMIZER]) *
                   8 / (double)its.model->elements;
    forget(its);
    return bytes;
}

TEST(small_state_takes_a_third_of_the_memory) {
    assert_float_equal(bytes_a_parameter(ADAM BF16), 18, 0.01);
    assert_float_equal(bytes_a_parameter(ADAM BF16_MASTERS), 12, 0.01);
    assert_float_equal(bytes_a_parameter(ADAM BF16_MASTERS BF16_STATES), 8, 0.01);
    assert_float_equal(bytes_a_parameter(ADAM BF16_MASTERS EIGHT_BITS), 6.0625, 0.01);
    assert_float_equal(bytes_a_parameter(MUON BF16), 14.52, 0.01);
}

TEST(each_matrix_has_one_owner_and_the_work_is_balanced) {
    for (int ranks = 8; ranks <= 512; ranks *= 8) {
        planned its = plan_llama(ranks, MUON BF16);
        const zc_stage_rounds *rounds = zc_plan_rounds(its.plan);
        double costs[512] = {0}, total = 0, most = 0;
        assert_int_equal(rounds->end - rounds->first, 32 * 7);
        for (const zc_assignment *one = rounds->first; one < rounds->end; one++) {
            assert_int_equal(one->owner, its.plan->assignments.owners[one->tensor]);
            most = fmax(most, costs[one->owner] += one->cost);
            total += one->cost;
        }
        assert_true(most <= (ranks == 8 ? 1.01 * total / 8 : total / ranks + rounds->first->cost));
        assert_true(its.plan->arenas[ZC_ARENA_WHOLES].bytes < 1300U << 20);
        forget(its);
    }
}

/* ---- Muon ---- */

TEST(the_iteration_matches_its_plain_twin_on_any_number_of_threads) {
    enum { ROWS = 250, COLUMNS = 800, COUNT = ROWS * COLUMNS };
    static uint16_t results[2][COUNT + ZC_BLOCK];
    zc_fault fault;
    assert_ok(zc_fault_open(&fault));
    for (size_t i = 0; i < 2; i++) {
        zc_device *cpu;
        zc_stream *stream;
        void *workspace;
        size_t bytes = zc_muon_workspace_for(&usual_muon, (zc_muon_shape){ROWS, COLUMNS}, false).bytes;
        assert_ok(zc_cpu_device_new(zc_kernels_best(), i ? 3 : 1, &fault, &cpu));
        assert_ok(cpu->stream_new(cpu, &stream));
        assert_ok(cpu->load_products(cpu));
        assert_ok(cpu->reserve(cpu, bytes, &workspace));
        const char *flaw = i ? flaw_in_orthogonalisation(cpu, stream) : NULL;
        if (flaw)
            FAIL("%s", flaw);
        for (size_t at = 0; at < COUNT; at++)
            results[i][at] = zc_bf16_narrow((float)(zc_mix(0, at) % 255) - 127);
        zc_orthogonalise(cpu, stream, &usual_muon, (zc_muon_shape){ROWS, COLUMNS}, results[i], workspace);
        cpu->stream_destroy(stream);
        cpu->release(cpu, workspace, bytes);
        cpu->destroy(cpu);
    }
    assert_memory_equal(results[0], results[1], sizeof results[0]);
    zc_fault_close(&fault);
}

/* Directions travel in bf16, and the iteration makes a square matrix's smallest singular values much larger. */
TEST(muon_matches_plain_loops) {
    matrices_run run = {.square_is_adams = true};
    matrices_train_plainly(&run, false, true, &expected);
    expect_within(0.005, layouts[2], run,
                  MATRICES_MUON(", nesterov: false, adjust_lr_fn: 'match_rms_adamw', ns_method: 'standard'"));
    run.square_is_adams = false;
    matrices_train_plainly(&run, true, false, &expected);
    expect_within(0.02, one_rank, run, MUON);
    expect_within(0.02, layouts[3], run, MUON BF16);
    expect_within(0.1, layouts[1], run, MUON BF16_MASTERS EIGHT_BITS "zerocast.reproducible: false");
}

TEST(muon_gives_the_same_bits_on_any_layout) {
    expect_same_bits(LAYOUTS, (matrices_run){0}, MUON);
}

/* It starts with a step that overflows, and lends its memory between the others. */
static void stumble(test_rank *me) {
    matrices toy;
    float values[2][47 * 47];
    zc_step_report report = {sizeof report};
    for (size_t stumbles = 0; stumbles < 2; stumbles++) {
        OK(matrices_open(&toy, me, me->context));
        for (size_t i = 0; i < ZC_COUNT_OF(values[0]); i++)
            values[stumbles][i] = me->rank ? 1 : INFINITY;
        OK(stumbles ? zc_grad_put(toy.engine, MATRIX_SQUARE, values[1], ZC_F32, NULL) : ZC_OK);
        while (stumbles && !report.boundary)
            OK(zc_step(toy.engine, &report, NULL));
        EXPECT(report.skipped == stumbles && !toy.calls[MATRIX_SQUARE]);
        while (toy.step < 2) {
            OK(stumbles ? zc_offload_states(toy.engine, NULL) : ZC_OK);
            OK(stumbles ? zc_reload_states(toy.engine, false) : ZC_OK);
            OK(matrices_step(&toy));
        }
        OK(zc_tensor_read(toy.engine, MATRIX_SQUARE, ZC_WEIGHTS, values[stumbles], ZC_COUNT_OF(values[0])));
        OK(zc_engine_destroy(&toy.engine));
    }
    EXPECT(memcmp((const char *)values[0], (const char *)values[1], sizeof values[0]) == 0);
}

TEST(a_skipped_step_and_lent_memory_leave_no_trace) {
    run_job(2, stumble, &(matrices_run){ZERO(2) MUON EIGHT_BITS});
    run_job(2, stumble, &(matrices_run){ZERO(3), .optimizer = FACTORED});
}

static void check_keys(test_rank *me) {
    static const char *const refused[][2] = {
        {MATRICES_MUON(", ns_coefficients: [1, 2]"), "it must have three"},
        {MATRICES_MUON(", momentum: 1"), "below 1 for Muon"},
        {MATRICES_MUON(", per_head_muon: true"), "per_head_muon is not supported"},
        {MUON "data_types.grad_accum_dtype: 'fp16', zerocast.reproducible: false", "cannot hold Muon's"},
        {"optimizer: {type: 'Muon', params: {adam_lr: 0}}", "adam_lr is 0"},
        {ADAM "bf16.bf16_master_weights_and_grads: true", "needs bf16.enabled"},
        {ADAM BF16_STATES EIGHT_BITS, "choose one"},
        {"optimizer.type: 'Lamb', " BF16_STATES, "Lamb works on fp32"}};
    /* Of a mixed group, of one with Muon's tensors alone, and of one with AdamW's. */
    static const struct {
        const char *keys;
        double rates[3];
    } accepted[] = {{"optimizer.type: 'Muon'", {3e-4, 0.02, 3e-4}},
                    {"optimizer: {type: 'Muon', params: {lr: 0.5, adam_lr: 0.25}}", {0.25, 0.5, 0.25}},
                    {MUON "scheduler: {type: 'WarmupLR', params: {last_batch_iteration: 5000}}", {0.01, 0.05, 0.01}}};
    matrices toy;
    matrices_run run = {""};
    for (size_t i = 0; i < ZC_COUNT_OF(refused); i++) {
        snprintf(run.settings, sizeof run.settings, "%s", refused[i][0]);
        FAILS(matrices_open(&toy, me, &run), ZC_ERR_INPUT, refused[i][1]);
    }
    for (size_t i = 0; i < ZC_COUNT_OF(accepted); i++) {
        zc_tensor_spec spec = {sizeof spec};
        double rate;
        snprintf(run.settings, sizeof run.settings, "%s", accepted[i].keys);
        OK(matrices_open(&toy, me, &run));
        for (int group = 0; group < 3; group++)
            EXPECT(zc_get_lr(toy.engine, group, &rate) == ZC_OK && rate == accepted[i].rates[group]);
        EXPECT(zc_tensor_describe(toy.engine, MATRIX_WIDE, &spec) == ZC_OK && spec.update == ZC_UPDATE_MUON &&
               spec.owner == 0);
        EXPECT(zc_tensor_describe(toy.engine, MATRIX_NORM, &spec) == ZC_OK && spec.update == ZC_UPDATE_ADAMW &&
               spec.owner == -1);
        OK(zc_engine_destroy(&toy.engine));
    }
}

TEST(keys_give_rates_or_are_refused) {
    run_job(1, check_keys, NULL);
}

/* ---- Small state ---- */

TEST(rounding_is_right_on_average_and_codes_survive_a_second_encoding) {
    enum { BLOCKS = 2000 };
    for (zc_dtype dtype = ZC_BF16; dtype <= ZC_POSITIVE_CODES; dtype = dtype == ZC_BF16 ? ZC_SIGNED_CODES : dtype + 1) {
        float values[ZC_BLOCK], stored[ZC_BLOCK], back[ZC_BLOCK], again[ZC_BLOCK];
        double sums[ZC_BLOCK] = {0};
        uint32_t noise[ZC_BLOCK];
        for (size_t i = 0; i < ZC_BLOCK; i++)
            values[i] = ldexpf(1 + (float)i / 131, -(int)i / 10) * (dtype == ZC_POSITIVE_CODES || i % 2 ? 1.0F : -1.0F);
        values[5] = 1e-20F;
        for (size_t block = 0; block < BLOCKS; block++) {
            for (uint32_t i = 0; i < ZC_BLOCK; i++)
                noise[i] = zc_noise(zc_block_seed(block, 0), (int)dtype % 3, i);
            zc_store_block(stored, dtype, 0, values, noise);
            zc_load_block(back, stored, dtype, 0);
            for (size_t i = 0; i < ZC_BLOCK; i++)
                sums[i] += back[i];
            zc_kernels_plain.convert(stored, dtype, back, ZC_F32, ZC_BLOCK);
            zc_kernels_plain.convert(again, ZC_F32, stored, dtype, ZC_BLOCK);
            assert_memory_equal(back, again, sizeof back);
        }
        /* Far below its block, a square must not become zero. */
        assert_true(dtype == ZC_SIGNED_CODES ? back[5] == 0 : back[5] >= 0.99e-20F);
        for (size_t i = 0; i < ZC_BLOCK; i++)
            assert_true(i == 5 || fabs(sums[i] / BLOCKS / values[i] - 1) < (dtype == ZC_BF16 ? 4e-4 : 6e-3));
    }
}

TEST(small_state_gives_the_same_bits_on_any_layout) {
    expect_same_bits(WITHOUT_MESH, (matrices_run){.has_large = true}, ADAM BF16_MASTERS EIGHT_BITS);
    expect_same_bits(WITHOUT_MESH, (matrices_run){0}, MUON BF16_MASTERS BF16_STATES);
    expect_same_bits(2, (matrices_run){0}, MUON EIGHT_BITS);
}

TEST(small_state_stays_close_to_fp32_and_a_checkpoint_moves_between_them) {
    static const char *const kinds[] = {ADAM, "optimizer: {type: 'Adagrad'}, ",
                                        "optimizer: {type: 'SGD', params: {lr: 4, momentum: 0.9}}, "};
    static const char *const smalls[] = {EIGHT_BITS, BF16_MASTERS BF16_STATES};
    for (size_t i = 0; i < ZC_COUNT_OF(kinds) * ZC_COUNT_OF(smalls); i++) {
        char small[300];
        if (!sweep_takes_next())
            continue;
        snprintf(small, sizeof small, "%s%s", kinds[i / 2], smalls[i % 2]);
        run_on(one_rank, (matrices_run){.saves_to = "wide"}, kinds[i / 2]);
        expected = found[0];
        double error = run_on(layouts[9 + i % 2], (matrices_run){.saves_to = "narrow"}, small);
        assert_true(error > 0 && error < 0.06);
        expect_within(0.06, layouts[1], (matrices_run){.loads_from = "wide"}, small);
        expect_within(0.06, layouts[0], (matrices_run){.loads_from = "narrow"}, kinds[i / 2]);
    }
}

/* By each way to write and read a moment. These values need no rounding. */
static void write_moments(test_rank *me) {
    enum { COUNT = 47 * 47, WIDE = 24 * 120 };
    matrices toy;
    float values[WIDE], back[2][WIDE];
    OK(matrices_open(&toy, me, me->context));
    for (size_t i = 0; i < WIDE; i++)
        values[i] = (float)(1 + i % 15);
    zc_whole_tensor square = {sizeof square, MATRIX_SQUARE, ZC_F32, values, COUNT},
                    wide = {sizeof wide, MATRIX_WIDE, ZC_F32, values, WIDE};
    OK(zc_tensor_write(toy.engine, MATRIX_SQUARE, ZC_FIRST_MOMENT, values, COUNT));
    OK(zc_tensors_write(toy.engine, ZC_SECOND_MOMENT, (zc_whole_tensor[]){square, wide}, 2, 1, NULL));
    square.values = back[0], wide.values = back[1];
    for (zc_tensor_part part = ZC_FIRST_MOMENT; part <= ZC_SECOND_MOMENT; part++) {
        memset(back, 1, sizeof back);
        OK(zc_tensors_read(toy.engine, part, (zc_whole_tensor[]){square, wide}, 2, NULL));
        /* Muon's tensors have no second moment. */
        EXPECT(memcmp((const char *)back[0], (const char *)values, COUNT * sizeof(float)) == 0 &&
               back[1][WIDE - 1] == 0);
        OK(zc_tensor_read(toy.engine, MATRIX_SQUARE, part, back[1], COUNT));
        EXPECT(memcmp((const char *)back[1], (const char *)values, COUNT * sizeof(float)) == 0);
        OK(zc_tensor_read(toy.engine, MATRIX_WIDE, part, back[1], WIDE));
        EXPECT(back[1][0] == 0 && back[1][WIDE - 1] == 0);
    }
    OK(zc_weights_read(toy.engine, MATRIX_WIDE, back[0], WIDE));
    OK(zc_tensors_write(toy.engine, ZC_STORED_WEIGHTS,
                        &(zc_whole_tensor){sizeof square, MATRIX_SQUARE, ZC_BF16, back[0], COUNT}, 1, 0, NULL));
    OK(zc_tensor_read(toy.engine, MATRIX_SQUARE, ZC_WEIGHTS, back[1], COUNT));
    EXPECT(back[1][COUNT - 1] == zc_load(back[0], ZC_BF16, COUNT - 1));
    OK(zc_engine_destroy(&toy.engine));
}

TEST(small_state_is_read_and_written_in_fp32) {
    run_job(3, write_moments, &(matrices_run){MUON BF16_MASTERS EIGHT_BITS ZERO(2), .square_is_adams = true});
    run_job(2, write_moments,
            &(matrices_run){MUON BF16_MASTERS EIGHT_BITS ZERO(3) ALL_ON_DISK, .square_is_adams = true});
    run_job(2, write_moments, &(matrices_run){MUON BF16_MASTERS BF16_STATES, .square_is_adams = true});
}

SUITE(T(a_skipped_step_and_lent_memory_leave_no_trace), T(keys_give_rates_or_are_refused),
      T(stored_checkpoints_of_version_2_go_on_as_unbroken_runs_do),
      T(the_callers_optimizer_gets_global_tensors_on_any_layout),
      T(the_state_of_another_optimizer_is_refused_and_changes_nothing), T(misuse_of_whole_tensors_is_named),
      T(small_state_takes_a_third_of_the_memory), T(each_matrix_has_one_owner_and_the_work_is_balanced),
      T(the_iteration_matches_its_plain_twin_on_any_number_of_threads), T(muon_matches_plain_loops),
      T(muon_gives_the_same_bits_on_any_layout), T(rounding_is_right_on_average_and_codes_survive_a_second_encoding),
      T(small_state_gives_the_same_bits_on_any_layout),
      T(small_state_stays_close_to_fp32_and_a_checkpoint_moves_between_them),
      T(small_state_is_read_and_written_in_fp32))
