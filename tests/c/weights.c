/* Tensors with types of their own, edits of the weights, and runs that move from one engine to another. */
#include <math.h>
#include <unistd.h>

#include "base/dtype.h"
#include "engine/engine.h"
#include "tests/support/offloads.h"
#include "tests/support/reference.h"
#include "tests/support/suite.h"

enum { MATRIX = 2, MATRIX_COUNT = 5000 };

#define STAGE(stage) "zero_optimization: {stage: " #stage ", param_persistence_threshold: 0}, "
#define NO_SHORTCUTS "zerocast.shortcuts: false, "
#define REPRODUCIBLE "zerocast.reproducible: true, "
#define OVERWRITES "zerocast.checkpoint.overwrite: true, "
#define BF16 "bf16.enabled: true, "
#define HPZ "zero_optimization.zero_hpz_partition_size: 2, "
#define MICS "zero_optimization.mics_shard_size: 2, "
#define TOP_K "zerocast.compress_gradients: true, zerocast.compress_warmup_steps: 0, "
#define QUANTIZED "zero_optimization.zero_quantized_weights: true, "

static toy_run run;

static void save(zc_engine *engine, const char *folder) {
    OK(zc_save_checkpoint(engine, &(zc_save_options){sizeof(zc_save_options), folder}));
}

static void load(zc_engine *engine, const char *folder) {
    const char *path;
    OK(zc_load_checkpoint(engine, &(zc_load_options){sizeof(zc_load_options), folder}, &path));
    EXPECT(path);
}

static bool same_bits(const void *a, const void *b, size_t count, zc_dtype dtype) {
    return memcmp(a, b, count * zc_dtype_size(dtype)) == 0;
}

/* What a pass sees, and what zc_weights_read gives. */
static void expect_weights(zc_engine *engine, int tensor, const void *expected, size_t count) {
    zc_tensor_spec spec = {.size = sizeof spec};
    const void *seen;
    OK(zc_tensor_describe(engine, tensor, &spec));
    OK(zc_acquire(engine, spec.unit, NULL));
    OK(zc_weights(engine, tensor, &seen));
    EXPECT(same_bits(seen, expected, count, spec.dtype));
    OK(zc_release(engine, spec.unit, NULL));
    void *read = calloc(count + 1, sizeof(float));
    bool same = zc_weights_read(engine, tensor, read, count) == ZC_OK && same_bits(read, expected, count, spec.dtype);
    free(read);
    EXPECT(same);
}

/* ---- Types ---- */

/* Without clipping, and with gradients in fp32, a tensor trains as it does in an engine that has its type alone. */
static void train(toy_layout layout, zc_dtype dtype) {
    static const char *const precisions[] = {"", BF16, "fp16: {enabled: true, loss_scale: 1}, "};
    char more[768];
    snprintf(more, sizeof more, "%s%s" REPRODUCIBLE OVERWRITES "gradient_clipping: 0, communication_data_type: 'fp32'",
             layout.more ? layout.more : "", precisions[dtype]);
    layout.more = more;
    layout.micro_batches = 12;
    layout.bucket = 6000;
    toy_configure(&run, layout, toy_adamw);
    run_job(layout.ranks, toy_train, &run);
}

static toy_weights twins[ZC_F16 + 1];

static void train_twins(void) {
    for (zc_dtype dtype = ZC_F32; dtype <= ZC_F16; dtype++) {
        run = (toy_run){.steps = 2, .has_gaps = true};
        train((toy_layout){1}, dtype);
        twins[dtype] = run.weights;
        assert_true(dtype == ZC_F32 || !same_bits(twins[dtype].of[MATRIX], twins[0].of[MATRIX], MATRIX_COUNT, ZC_F32));
    }
}

static void expect_the_twins_bits(zc_dtype of_config) {
    for (int tensor = 0; tensor < TOY_TIED; tensor++) {
        zc_dtype dtype = of_config;
        toy_own_type(&run, tensor, &dtype);
        if (!same_bits(run.weights.of[tensor], twins[dtype].of[tensor], toy_tensors[tensor].count, ZC_F32))
            FAIL("%s has other bits in mix %d with %s", toy_tensors[tensor].name, run.mix, run.config);
    }
}

/* Each layout takes the next mix and the next type for the config. */
static void train_mixed(const toy_layout *layouts, int count, toy_run like) {
    for (int i = 0; i < count; i++) {
        zc_dtype dtype = (zc_dtype)((i + 1) % 3);
        run = like;
        run.steps = 2, run.has_gaps = true, run.mix = 1 + i % TOY_MIXES;
        train(layouts[i], dtype);
        expect_the_twins_bits(dtype);
    }
}

TEST(a_tensor_trains_as_in_an_engine_of_its_type) {
    static const toy_layout layouts[] = {{2, 0, .shortcuts = true},
                                         {3, 1, .shortcuts = true},
                                         {2, 2, .shortcuts = true},
                                         {3, 3, .shortcuts = true},
                                         {3, 0},
                                         {2, 1},
                                         {3, 2},
                                         {2, 3},
                                         {3, 3},
                                         {4, 3, .more = HPZ},
                                         {4, 3, .more = MICS},
                                         {4, 3, .more = HPZ}};
    train_twins();
    train_mixed(layouts, ZC_COUNT_OF(layouts), (toy_run){0});
    train_mixed(&(toy_layout){2, 3, .more = "pipeline.stages: 2, "}, 1, (toy_run){.layered = true});
}

TEST(so_it_does_when_offloaded) {
    static const toy_layout layouts[] = {{2, 3, .more = ALL_ON_DISK SMALL_PIECES},
                                         {2, 2, .more = STATE_TO("nvme", ", ratio: 0.6")},
                                         {2, 3, .more = WEIGHTS_TO("nvme", "")},
                                         {3, 3, .more = STATE_TO("cpu", "") WEIGHTS_TO("cpu", "")}};
    train_twins();
    train_mixed(layouts, ZC_COUNT_OF(layouts), (toy_run){0});
    train_mixed((toy_layout[]){{2, 3}}, 1, (toy_run){.offloads_states = true});
}

TEST(so_it_does_through_a_checkpoint_to_another_layout) {
    train_twins();
    for (int mix = 1; mix <= 2; mix++) {
        zc_dtype dtype = mix == 1 ? ZC_F32 : ZC_BF16;
        run = (toy_run){.steps = 1, .has_gaps = true, .mix = mix, .saves_to = "mixed"};
        train((toy_layout){3, 3, .more = mix == 1 ? "zerocast.checkpoint.background: true, " : ""}, dtype);
        run = (toy_run){.steps = 2, .has_gaps = true, .mix = mix, .resumes_from = "mixed", .seed = 1};
        train((toy_layout){2, mix - 1}, dtype);
        expect_the_twins_bits(dtype);
    }
}

static void gather_copy(zc_engine *engine, int tensor, float *room) {
    const void *seen;
    OK(zc_acquire(engine, toy_tensors[tensor].unit, NULL));
    OK(zc_weights(engine, tensor, &seen));
    memcpy(room, seen, toy_tensors[tensor].count * zc_dtype_size(toy_type(engine, tensor)));
    OK(zc_release(engine, toy_tensors[tensor].unit, NULL));
}

static void gathers_lossily(test_rank *me) {
    static const char *const of_one_type[] = {STAGE(3) QUANTIZED, STAGE(3) QUANTIZED BF16,
                                              STAGE(3) QUANTIZED "fp16.enabled: true"};
    static const char *const configs[] = {STAGE(3) QUANTIZED, STAGE(3) QUANTIZED BF16 HPZ};
    float found[TOY_LARGEST], expected[TOY_LARGEST];
    zc_engine *plain[ZC_F16 + 1];
    for (zc_dtype dtype = ZC_F32; dtype <= ZC_F16; dtype++)
        plain[dtype] = toy_engine(me, of_one_type[dtype]);
    for (int i = 0; i < 2; i++) {
        zc_engine *engine = toy_engine_for(me, &(toy_run){.mix = 3 - i}, configs[i]);
        /* Under hpZ the second round reads the second copy. */
        for (int turn = 0; turn < 2 * TOY_TENSORS; turn++) {
            int tensor = turn % TOY_TENSORS;
            zc_dtype dtype = toy_type(engine, tensor);
            gather_copy(engine, tensor, found);
            gather_copy(plain[dtype], tensor, expected);
            EXPECT(same_bits(found, expected, toy_tensors[tensor].count, dtype));
            OK(zc_empty_partition_cache(engine));
        }
        gather_copy(engine, MATRIX, found);
        OK(zc_weights_read(engine, MATRIX, expected, MATRIX_COUNT));
        EXPECT(!same_bits(found, expected, MATRIX_COUNT, toy_type(engine, MATRIX)));
    }
}

TEST(a_tensor_is_gathered_in_eight_bits_as_in_an_engine_of_its_type) {
    run_job(4, gathers_lossily, NULL);
}

typedef struct part {
    size_t count;
    zc_dtype dtype;
    bool frozen;
} part;

/* Each tensor is a unit. */
static zc_engine *engine_of(const test_rank *me, const char *text, const part *parts, int count) {
    zc_config *config;
    zc_model *model;
    zc_engine *engine;
    OK(zc_config_parse(text, &config));
    OK(zc_config_suggest(config, "optimizer.type", "AdamW"));
    OK(zc_model_new(&model));
    for (int i = 0; i < count; i++) {
        char name[] = {(char)('a' + i), 0};
        zc_tensor_spec spec = {
            sizeof spec,      name, i, 0, 1, {(int64_t)parts[i].count}, parts[i].frozen, .dtype = parts[i].dtype,
            .has_dtype = true};
        OK(zc_model_add_unit(model, name, NULL));
        OK(zc_model_add_tensor(model, &spec, NULL));
    }
    zc_status status = zc_engine_new(me->world, config, model, &engine);
    zc_model_destroy(&model);
    zc_config_destroy(&config);
    OK(status);
    return engine;
}

static zc_memory memory_of(zc_engine *engine) {
    zc_memory memory = {.size = sizeof memory};
    OK(zc_engine_memory(engine, &memory));
    OK(zc_engine_destroy(&engine));
    return memory;
}

static void counts_bytes(test_rank *me) {
    const size_t n = 8192;
    const part parts[] = {{n, ZC_F32}, {2 * n, ZC_BF16}, {4 * n, ZC_F16, true}, {8 * n, ZC_F32, true}};
    /* Only the bf16 tensor has a master copy. */
    const size_t weights = (4 + 2 * 2 + 4 * 2 + 8 * 4) * n, sums = 3 * n * 4, state = 2 * sums + 2 * n * 4;
    static const char *const configs[] = {STAGE(3) NO_SHORTCUTS, STAGE(3) NO_SHORTCUTS BF16};
    for (size_t i = 0; i < ZC_COUNT_OF(configs); i++) {
        zc_memory memory = memory_of(engine_of(me, configs[i], parts, ZC_COUNT_OF(parts)));
        EXPECT(memory.parameters == weights / 2 && memory.gradients == sums / 2 && memory.optimizer == state / 2);
        EXPECT(memory.saved == (weights + sums + state) / 2 && memory.buffers >= weights);
    }
    /* Of weights that go to a disk, two units stay in memory whatever their type. */
    for (zc_dtype dtype = ZC_F32; dtype <= ZC_BF16; dtype++) {
        const part same[] = {{n, dtype, true}, {n, dtype, true}, {n, dtype, true}, {n, dtype, true}, {n, dtype, true}};
        const char *config = dtype == ZC_F32 ? STAGE(3) WEIGHTS_TO("nvme", "") BF16 : STAGE(3) WEIGHTS_TO("nvme", "");
        EXPECT(memory_of(engine_of(me, config, same, ZC_COUNT_OF(same))).on_disk == 3 * n / 2 * zc_dtype_size(dtype));
    }
}

TEST(memory_is_counted_in_each_tensors_type) {
    run_job(2, counts_bytes, NULL);
}

static void differs_in_type(test_rank *me) {
    for (int way = 0; way < 2; way++) {
        toy_run mine = {.mix = way ? 0 : 1 + me->rank, .averages_in_update = way && me->rank};
        zc_model *model = toy_model(&mine);
        zc_config *config;
        zc_engine *engine;
        OK(zc_config_parse("optimizer.type: 'SGD'", &config));
        FAILS(zc_engine_new(me->world, config, model, &engine), ZC_ERR_INPUT, way ? "averag" : "shape, type");
        zc_tensor_spec spec = {sizeof spec, "wide", .dtype = ZC_F64, .has_dtype = true};
        FAILS(zc_model_add_tensor(model, &spec, NULL), ZC_ERR_INPUT, "fp32, bf16 or fp16");
        zc_model_destroy(&model);
        zc_config_destroy(&config);
    }
    FAILS(zc_model_average_in_update(NULL), ZC_ERR_INPUT, "model");
}

TEST(bad_types_and_ranks_that_differ_are_refused) {
    run_job(2, differs_in_type, NULL);
}

/* ---- Edits ---- */

static void edit_and_check(zc_engine *engine, int tensor, float *masters, float *weights) {
    size_t count = toy_tensors[tensor].count, finer = 0;
    zc_dtype dtype = toy_type(engine, tensor);
    float found[TOY_LARGEST];
    OK(zc_tensor_read(engine, tensor, ZC_WEIGHTS, masters, count));
    for (size_t i = 0; i < count; i++) {
        zc_store(weights, dtype, i, masters[i]);
        finer += zc_load(weights, dtype, i) != masters[i];
    }
    EXPECT(dtype == ZC_F32 || tensor == TOY_FROZEN || finer > count / 2);
    expect_weights(engine, tensor, weights, count);
    for (size_t i = 0; i < count; i += 3)
        zc_store(weights, dtype, i, masters[i] = (float)(2 + i % 100));
    OK(zc_weights_edit(engine, tensor, weights, count));
    OK(zc_tensor_read(engine, tensor, ZC_WEIGHTS, found, count));
    EXPECT(same_bits(found, masters, count, ZC_F32));
    expect_weights(engine, tensor, weights, count);
}

static void edits(test_rank *me) {
    static const char *const configs[] = {OVERWRITES STAGE(0), OVERWRITES STAGE(1) BF16,
                                          OVERWRITES STAGE(2) NO_SHORTCUTS, OVERWRITES STAGE(3) NO_SHORTCUTS HPZ BF16,
                                          OVERWRITES STAGE(3) MICS ALL_ON_DISK SMALL_PIECES};
    static const int tensors[] = {MATRIX, TOY_FROZEN, 6, TOY_TIED};
    enum { EDITED = ZC_COUNT_OF(tensors) };
    float masters[EDITED][TOY_LARGEST], weights[EDITED][TOY_LARGEST], found[TOY_LARGEST];
    for (size_t i = 0; i < ZC_COUNT_OF(configs); i++) {
        toy_run mixed = {.mix = 1 + (int)(i + 2) % TOY_MIXES};
        zc_engine *engine = toy_engine_for(me, &mixed, configs[i]);
        toy_backward(&mixed, me, engine, 0, me->rank);
        OK(zc_step(engine, NULL, NULL));
        for (int j = 0; j < EDITED; j++)
            edit_and_check(engine, tensors[j], masters[j], weights[j]);
        expect_weights(engine, 0, weights[EDITED - 1], toy_tensors[0].count);
        save(engine, "edited");
        OK(zc_engine_destroy(&engine));
        engine = toy_engine_for(me, &mixed, STAGE(2));
        load(engine, "edited");
        for (int j = 0; j < EDITED; j++) {
            OK(zc_tensor_read(engine, tensors[j], ZC_WEIGHTS, found, toy_tensors[tensors[j]].count));
            EXPECT(same_bits(found, masters[j], toy_tensors[tensors[j]].count, ZC_F32));
        }
        OK(zc_engine_destroy(&engine));
    }
}

TEST(an_edit_replaces_only_the_masters_that_it_changes) {
    run_job(4, edits, NULL);
}

static void edits_badly(test_rank *me) {
    zc_engine *engine = toy_engine(me, STAGE(3) NO_SHORTCUTS BF16);
    uint16_t before[MATRIX_COUNT], zeros[MATRIX_COUNT] = {0}, one = 0;
    OK(zc_weights_read(engine, MATRIX, before, MATRIX_COUNT));
    FAILS(zc_weights_read(engine, TOY_TENSORS, &one, 1), ZC_ERR_INPUT, "no tensor 13");
    FAILS(zc_weights_edit(engine, -1, &one, 1), ZC_ERR_INPUT, "no tensor -1");
    FAILS(zc_weights_read(engine, MATRIX, &one, 1), ZC_ERR_INPUT, "5000 elements, not 1");
    FAILS(zc_weights_edit(engine, MATRIX, &one, 1), ZC_ERR_INPUT, "5000 elements, not 1");
    FAILS(zc_weights_edit(engine, TOY_FROZEN, &one, 1), ZC_ERR_INPUT, "700 elements, not 1");
    FAILS(zc_weights_read(engine, MATRIX, NULL, MATRIX_COUNT), ZC_ERR_INPUT, "values");
    FAILS(zc_weights_edit(engine, MATRIX, NULL, MATRIX_COUNT), ZC_ERR_INPUT, "values");
    FAILS(zc_weights_read(NULL, MATRIX, zeros, MATRIX_COUNT), ZC_ERR_INPUT, "engine");
    FAILS(zc_weights_edit(NULL, MATRIX, zeros, MATRIX_COUNT), ZC_ERR_INPUT, "engine");
    OK(zc_acquire(engine, 0, NULL));
    FAILS(zc_weights_edit(engine, MATRIX, zeros, MATRIX_COUNT), ZC_ERR_USAGE, "embedding");
    OK(zc_release(engine, 0, NULL));
    OK(zc_offload_states(engine, &(zc_offload_options){sizeof(zc_offload_options), ZC_MASTER_WEIGHTS}));
    FAILS(zc_weights_edit(engine, MATRIX, zeros, MATRIX_COUNT), ZC_ERR_USAGE, "needs the master weights");
    expect_weights(engine, MATRIX, before, MATRIX_COUNT);
}

TEST(a_bad_edit_is_refused_and_changes_nothing) {
    run_job(2, edits_badly, NULL);
}

/* On two ranks, the fp32 tensor follows an odd number of narrow elements, and spans a checked block of the file. */
enum { PATTERNS = 1 << 16, WIDE = 600000 };
static const part frozen_parts[] = {
    {PATTERNS + 1, ZC_BF16, true}, {PATTERNS, ZC_F16, true}, {WIDE, ZC_F32, true}, {9, ZC_BF16}};
static uint16_t narrow_patterns[PATTERNS + 1];
static uint32_t wide_patterns[WIDE];

static void keeps_patterns(test_rank *me) {
    const void *const patterns[] = {narrow_patterns, narrow_patterns, wide_patterns};
    bool saves = me->ranks == 2;
    zc_engine *engine = engine_of(me, me->context, frozen_parts, ZC_COUNT_OF(frozen_parts));
    if (!saves)
        load(engine, "patterns");
    for (int tensor = 0; tensor < (int)ZC_COUNT_OF(patterns); tensor++) {
        if (saves)
            OK(zc_weights_edit(engine, tensor, patterns[tensor], frozen_parts[tensor].count));
        expect_weights(engine, tensor, patterns[tensor], frozen_parts[tensor].count);
    }
    if (saves)
        save(engine, "patterns");
    OK(zc_engine_destroy(&engine));
}

TEST(a_frozen_tensor_keeps_every_bit_pattern) {
    for (size_t i = 0; i < ZC_COUNT_OF(narrow_patterns); i++)
        narrow_patterns[i] = (uint16_t)i;
    for (size_t i = 0; i < WIDE; i++)
        wide_patterns[i] = (uint32_t)zc_mix(0, i);
    run_job(2, keeps_patterns, OVERWRITES STAGE(3) NO_SHORTCUTS);
    run_job(3, keeps_patterns, STAGE(3) ALL_ON_DISK BF16);
    run_job(2, keeps_patterns, OVERWRITES STAGE(1) BF16 "zerocast.checkpoint.background: true");
    run_job(4, keeps_patterns, STAGE(3) NO_SHORTCUTS HPZ);
}

/* ---- Counts ---- */

static zc_run_counts counts_of(const zc_engine *engine) {
    zc_run_counts counts = {.size = sizeof counts};
    OK(zc_get_run_counts(engine, &counts));
    return counts;
}

static void move_run(zc_engine *from, zc_engine *to) {
    zc_run_counts counts = counts_of(from);
    OK(zc_set_run_counts(to, &counts));
    for (int tensor = 0; tensor < TOY_TIED; tensor++) {
        float values[TOY_LARGEST];
        zc_tensor_counts own = {.size = sizeof own};
        OK(zc_get_tensor_counts(from, tensor, &own));
        for (zc_tensor_part p = ZC_WEIGHTS; p <= (tensor == TOY_FROZEN ? ZC_WEIGHTS : ZC_SECOND_MOMENT); p++) {
            if (p == ZC_GRADIENT && !counts.micro_batches)
                continue;
            OK(zc_tensor_read(from, tensor, p, values, toy_tensors[tensor].count));
            OK(zc_tensor_write(to, tensor, p, values, toy_tensors[tensor].count));
        }
        OK(zc_set_tensor_counts(to, tensor, &own));
    }
}

/* A window has two micro-batches. The second and the fourth window overflow. The tied use hands in nothing, since a
 * gradient that is read holds the uses' sums added up, in another order than the step's. */
static void run_micro_batches(const test_rank *me, zc_engine *engine, int first, int end) {
    static const toy_run gaps = {.has_gaps = true};
    for (int turn = first; turn < end; turn++) {
        for (int unit = toy_tensors[TOY_TIED].unit - 1; unit >= 0; unit--) {
            OK(zc_acquire(engine, unit, NULL));
            toy_hand_in_unit(&gaps, engine, turn / 2, 0, unit, NULL);
            OK(zc_release(engine, unit, NULL));
        }
        if ((turn == 3 || turn == 7) && me->rank == 1)
            OK(zc_grad_put(engine, TOY_UNUSED, (float[300]){INFINITY}, ZC_F32, NULL));
        OK(zc_step(engine, NULL, NULL));
    }
}

#define MOVING                                                                                                    \
    REPRODUCIBLE "gradient_accumulation_steps: 2, scheduler: {type: 'WarmupLR', params: {warmup_num_steps: 9}}, " \
                 "fp16: {enabled: true, initial_scale_power: 8, hysteresis: 2, loss_scale_window: 2}, "

static void moves(test_rank *me) {
    enum { END = 14 };
    /* Between windows, with one overflow's credit spent; and within a window, at another scale than the first. */
    static const int cuts[] = {6, 11};
    for (size_t i = 0; i < ZC_COUNT_OF(cuts); i++) {
        zc_engine *first = toy_engine(me, MOVING STAGE(1)), *second = toy_engine(me, MOVING STAGE(3) NO_SHORTCUTS);
        char folder[] = "moved-XXXXXX";
        EXPECT(me->rank || mkdtemp(folder));
        OK(zc_broadcast(me->world, folder, sizeof folder, 0));
        zc_save_options options = {sizeof options, folder, "tag"};
        OK(zc_save_checkpoint(first, &options));
        run_micro_batches(me, first, 0, cuts[i]);
        move_run(first, second);
        run_micro_batches(me, first, cuts[i], END);
        run_micro_batches(me, second, cuts[i], END);
        zc_run_counts expected = counts_of(first), found = counts_of(second);
        EXPECT(same_bits(&expected, &found, sizeof found, ZC_U8));
        EXPECT(found.steps == 7 && found.skipped_steps == 2 && found.updates == 5 && found.samples == 28);
        EXPECT(found.saves == 1 && found.loss_scale == 256 && found.clean_steps == 3 && found.last_save_ms > 0);
        for (int tensor = 0; tensor < TOY_TIED; tensor++) {
            float stayed[TOY_LARGEST], moved[TOY_LARGEST];
            OK(zc_tensor_read(first, tensor, ZC_WEIGHTS, stayed, toy_tensors[tensor].count));
            OK(zc_tensor_read(second, tensor, ZC_WEIGHTS, moved, toy_tensors[tensor].count));
            EXPECT(same_bits(stayed, moved, toy_tensors[tensor].count, ZC_F32));
        }
        /* Only the same run may replace a checkpoint. */
        OK(zc_save_checkpoint(second, &options));
    }
}

TEST(a_run_goes_on_in_another_engine_with_the_same_bits) {
    run_job(2, moves, NULL);
}

static void counts_badly(test_rank *me) {
    zc_engine *engine = toy_engine(me, "fp16.enabled: true");
    zc_run_counts good = counts_of(engine), bad[] = {good, good, good, good, good, good, good, good, good, good, good};
    bad[0].loss_scale = 0, bad[1].loss_scale = NAN, bad[2].micro_batches = -1, bad[3].overflow_credit = -1;
    bad[4].clean_steps = INT64_MAX, bad[5].hopeless_skips = -1, bad[6].steps = UINT64_MAX, bad[7].samples = UINT64_MAX;
    bad[8].skipped_steps = UINT64_MAX, bad[9].updates = UINT64_MAX, bad[10].last_save_ms = -1;
    for (size_t i = 0; i < ZC_COUNT_OF(bad); i++)
        FAILS(zc_set_run_counts(engine, &bad[i]), ZC_ERR_INPUT, "cannot have");
    FAILS(zc_set_run_counts(engine, &(zc_run_counts){0}), ZC_ERR_INPUT, "zc_run_counts");
    FAILS(zc_set_run_counts(engine, NULL), ZC_ERR_INPUT, "counts");
    FAILS(zc_get_run_counts(engine, NULL), ZC_ERR_INPUT, "counts");
    FAILS(zc_get_run_counts(NULL, &good), ZC_ERR_INPUT, "engine");

    zc_tensor_counts own = {sizeof own, 7, true};
    FAILS(zc_get_tensor_counts(engine, TOY_TENSORS, &own), ZC_ERR_INPUT, "no tensor 13");
    FAILS(zc_set_tensor_counts(engine, -1, &own), ZC_ERR_INPUT, "no tensor -1");
    FAILS(zc_get_tensor_counts(engine, 0, NULL), ZC_ERR_INPUT, "counts");
    FAILS(zc_set_tensor_counts(engine, 0, NULL), ZC_ERR_INPUT, "counts");
    FAILS(zc_set_tensor_counts(engine, 0, &own), ZC_ERR_USAGE, "table has no gradient");
    FAILS(zc_set_tensor_counts(engine, 0, &(zc_tensor_counts){sizeof own, UINT64_MAX}), ZC_ERR_INPUT, "cannot have");
    OK(zc_grad_put(engine, 0, (float[1000]){1}, ZC_F32, NULL));
    OK(zc_set_tensor_counts(engine, TOY_TIED, &own));
    own = (zc_tensor_counts){.size = sizeof own};
    OK(zc_get_tensor_counts(engine, 0, &own));
    EXPECT(own.updates == 7 && own.has_gradient);

    /* That gradient carries the present scale. */
    OK(zc_set_run_counts(engine, &good));
    bad[0].loss_scale = 2;
    FAILS(zc_set_run_counts(engine, &bad[0]), ZC_ERR_USAGE, "loss scale cannot change");
    zc_run_counts after = counts_of(engine);
    EXPECT(same_bits(&after, &good, sizeof good, ZC_U8));
}

TEST(bad_counts_are_refused) {
    run_job(1, counts_badly, NULL);
}

/* ---- Averaging in the update ---- */

static double distance(const toy_weights *a, const toy_weights *b) {
    double errors = 0, squares = 0;
    for (int tensor = 0; tensor < TOY_TIED; tensor++) {
        for (size_t i = 0; i < toy_tensors[tensor].count; i++) {
            errors += pow(a->of[tensor][i] - b->of[tensor][i], 2);
            squares += pow(b->of[tensor][i], 2);
        }
    }
    return sqrt(errors / squares);
}

/* Dividing by a power of two is exact, so on two ranks no bit may change. SGD shows a wrong scale, which Adam hides. */
TEST(averaging_in_the_update_gives_the_same_training) {
    static const toy_layout layouts[] = {
        {2, 0, 4, 6000, true, "gradient_clipping: 0"},
        {2, 2, 4, 6000, true,
         "gradient_clipping: 0.5, fp16: {enabled: true, loss_scale: 4096}, communication_data_type: 'fp32'"},
        {2, 3, 8, 6000, false, REPRODUCIBLE "gradient_clipping: 0"},
        {2, 2, 4, 6000, true, TOP_K},
        {3, 1, 9, 6000, true, REPRODUCIBLE "gradient_clipping: 0.5"},
        {4, 3, 8, 6000, false, MICS "gradient_clipping: 0"}};
    static toy_run plain;
    for (size_t i = 0; i < ZC_COUNT_OF(layouts); i++) {
        for (int late = 0; late < 2; late++) {
            plain = run;
            run = (toy_run){.steps = 2, .averages_in_update = late};
            toy_configure(&run, layouts[i], toy_sgd);
            run_job(layouts[i].ranks, toy_train, &run);
        }
        double error = distance(&run.weights, &plain.weights) + distance(&run.first_grads, &plain.first_grads) +
                       fabs(run.report.grad_norm / plain.report.grad_norm - 1);
        if (!(error <= (layouts[i].ranks == 2 ? 0 : 1e-6)) || run.report.skipped_steps)
            FAIL("off by %g with %s", error, run.config);
    }
}

TEST(what_top_k_held_back_means_the_same_either_way) {
    static toy_weights expected;
    toy_layout layout = {2, 2, 2, 6000, true, OVERWRITES TOP_K};
    for (int turn = 0; turn < 3; turn++) {
        expected = run.weights;
        run = turn ? (toy_run){.steps = 2, .resumes_from = "top-k", .averages_in_update = turn == 2}
                   : (toy_run){.steps = 1, .saves_to = "top-k"};
        toy_configure(&run, layout, toy_sgd);
        run_job(layout.ranks, toy_train, &run);
    }
    assert_true(distance(&run.weights, &expected) == 0);
}

static void seeds(test_rank *me) {
    toy_run late = {.averages_in_update = true};
    zc_engine *engine =
        toy_engine_for(me, &late, "gradient_accumulation_steps: 4, fp16: {enabled: true, loss_scale: 64}");
    EXPECT(zc_backward_seed(engine) == 16);
    engine = toy_engine_for(me, &late, REPRODUCIBLE "gradient_accumulation_steps: 4");
    EXPECT(zc_backward_seed(engine) == 1);
    OK(zc_set_batch(engine, 1, 2));
    EXPECT(zc_backward_seed(engine) == 1);

    /* A written gradient is the average already. */
    zc_step_report report = {.size = sizeof report};
    OK(zc_tensor_write(engine, 3, ZC_GRADIENT, (float[]){3, 4}, 2));
    OK(zc_set_boundary(engine, 1));
    OK(zc_step(engine, &report, NULL));
    EXPECT(report.grad_norm == 5);
}

TEST(the_seed_then_lacks_the_division_by_ranks) {
    run_job(3, seeds, NULL);
}

/* ---- The limit on waits, and the log ---- */

static void shortens_its_waits(test_rank *me) {
    double seconds = 30;
    OK(zc_exchange_op_timeout(me->world, &seconds));
    EXPECT(seconds == 60);
    FAILS(zc_exchange_op_timeout(me->world, &(double){0}), ZC_ERR_INPUT, "above 0");
    FAILS(zc_exchange_op_timeout(me->world, &(double){NAN}), ZC_ERR_INPUT, "above 0");
    FAILS(zc_exchange_op_timeout(me->world, NULL), ZC_ERR_INPUT, "seconds");
    FAILS(zc_exchange_op_timeout(NULL, &seconds), ZC_ERR_INPUT, "world");
    OK(zc_barrier(me->world));
    seconds = me->rank ? 60 : 0.1;
    OK(zc_exchange_op_timeout(me->world, &seconds));
    EXPECT(seconds == 30);
    while (me->rank && !zc_fault_raised(&me->world->fault))
        usleep(1000);
    FAILS(zc_barrier(me->world), ZC_ERR_TIMEOUT, "rank 0 waited 0.1 s");
    zc_world_leave(&me->world);
}

TEST(a_rank_may_exchange_its_limit_on_waits) {
    run_job(2, shortens_its_waits, NULL);
}

static void prints_rates(test_rank *me) {
    zc_engine *engine = toy_engine(me, "steps_per_print: 1, scheduler: {type: 'WarmupLR', params: {warmup_max_lr: 1, "
                                       "warmup_num_steps: 4, warmup_type: 'linear', last_batch_iteration: 1}}");
    double lr;
    OK(zc_set_lr(engine, 0, 0.125));
    int kept = dup(STDERR_FILENO);
    dup2(fileno(me->context), STDERR_FILENO);
    bool good = zc_step(engine, NULL, NULL) == ZC_OK && zc_get_lr(engine, 0, &lr) == ZC_OK &&
                zc_step(engine, NULL, NULL) == ZC_OK;
    dup2(kept, STDERR_FILENO);
    close(kept);
    EXPECT(good && lr == 0.5);
}

TEST(the_log_shows_the_rate_that_a_step_used) {
    char text[1024] = "";
    FILE *log = tmpfile();
    assert_non_null(log);
    run_job(1, prints_rates, log);
    assert_true(pread(fileno(log), text, sizeof text - 1, 0) > 0);
    fclose(log);
    assert_mentions(text, "step 1, 0 skipped, lr 0.125\n");
    assert_mentions(text, "step 2, 0 skipped, lr 0.5\n");
}

SUITE(T(a_tensor_trains_as_in_an_engine_of_its_type), T(so_it_does_when_offloaded),
      T(so_it_does_through_a_checkpoint_to_another_layout),
      T(a_tensor_is_gathered_in_eight_bits_as_in_an_engine_of_its_type), T(memory_is_counted_in_each_tensors_type),
      T(bad_types_and_ranks_that_differ_are_refused), T(an_edit_replaces_only_the_masters_that_it_changes),
      T(a_bad_edit_is_refused_and_changes_nothing), T(a_frozen_tensor_keeps_every_bit_pattern),
      T(a_run_goes_on_in_another_engine_with_the_same_bits), T(bad_counts_are_refused),
      T(averaging_in_the_update_gives_the_same_training), T(what_top_k_held_back_means_the_same_either_way),
      T(the_seed_then_lacks_the_division_by_ranks), T(a_rank_may_exchange_its_limit_on_waits),
      T(the_log_shows_the_rate_that_a_step_used))
