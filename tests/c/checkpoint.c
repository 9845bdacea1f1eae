/* A checkpoint resumes on any layout, and a failed save or a refused load loses nothing. */
#include <stdlib.h>
#include <unistd.h>

#include "engine/engine.h"
#include "storage/files.h"
#include "tests/fuzz/checks.h"
#include "tests/support/bad_disk.h"
#include "tests/support/offloads.h"
#include "tests/support/reference.h"
#include "tests/support/suite.h"

#define SAVE(engine, ...) zc_save_checkpoint(engine, &(zc_save_options){sizeof(zc_save_options), __VA_ARGS__})
#define LOAD(engine, ...) zc_load_checkpoint(engine, &(zc_load_options){sizeof(zc_load_options), __VA_ARGS__}, &path)

static toy_run run;
static _Thread_local const char *path;

static void train(toy_layout layout, const char *offload, const toy_optimizer *optimizer) {
    char more[768];
    snprintf(more, sizeof more,
             "%s zerocast.reproducible: true, zerocast.checkpoint: {overwrite: true, background: %d}, %s", offload,
             layout.shortcuts, layout.more);
    layout.more = more;
    toy_configure(&run, layout, optimizer);
    run_job(layout.ranks, toy_train, &run);
}

TEST(ten_steps_and_ten_more_on_another_layout_are_twenty) {
    static const char *const extras[] = {
        "fp16: {enabled: true, initial_scale_power: 24, loss_scale_window: 3}",
        "scheduler: {type: 'WarmupLR', params: {warmup_num_steps: 14, warmup_max_lr: 0.01}}",
        "scheduler: {type: 'WarmupDecayLR', params: {warmup_num_steps: 4, total_num_steps: 25}}, bf16.enabled: true",
        "scheduler: {type: 'WarmupCosineLR', params: {warmup_num_steps: 4, total_num_steps: 25}}",
        "scheduler: {type: 'OneCycle', params: {cycle_min_lr: 1e-3, cycle_max_lr: 0.01, cycle_first_step_size: 7}}",
        "scheduler: {type: 'LRRangeTest', params: {lr_range_test_step_size: 3}}, bf16.enabled: true",
        "fp16.enabled: true, zerocast.loss_scaler: {type: 'fairscale', init_scale: 1e7, growth_interval: 3}"};
    static const int later_ranks[] = {1, 3, 6};
    static toy_run unbroken;
    for (int i = 0; i < TOY_OPTIMIZERS; i += sweep_stride()) {
        const char *extra = extras[(size_t)i % ZC_COUNT_OF(extras)];
        run = (toy_run){.steps = 20, .has_gaps = true};
        train((toy_layout){1, 0, 12, 6000, false, extra}, "", &toy_optimizers[i]);
        unbroken = run;
        assert_true(!strstr(extra, "fp16") || (run.report.skipped_steps > 1 && run.report.skipped_steps < 12));
        run = (toy_run){.steps = 10, .has_gaps = true, .saves_to = "saved"};
        train((toy_layout){4, 3 - i % 4, 12, 6000, i % 2, extra}, i % 4 == 0 ? ALL_ON_DISK : "", &toy_optimizers[i]);
        run = (toy_run){.steps = 20, .has_gaps = true, .resumes_from = "saved", .seed = 1};
        train((toy_layout){later_ranks[i % 3], i / 2 % 4, 12, 1, i % 3 == 1, extra},
              i / 2 % 4 == 3 ? ALL_ON_DISK SMALL_PIECES : "", &toy_optimizers[i]);
        if (memcmp((const char *)&unbroken.weights, (const char *)&run.weights, sizeof run.weights) != 0)
            FAIL("other bits with %s", run.config);
        assert_true(run.report.loss_scale == unbroken.report.loss_scale &&
                    run.report.skipped_steps == unbroken.report.skipped_steps);
    }
}

static void step_once(const test_rank *me, zc_engine *engine) {
    toy_backward(&(toy_run){0}, me, engine, 0, me->rank);
    OK(zc_step(engine, NULL, NULL));
}

static float weight_of(zc_engine *engine, int tensor, zc_tensor_part part) {
    float values[TOY_LARGEST];
    OK(zc_tensor_read(engine, tensor, part, values, toy_tensors[tensor].count));
    return values[toy_tensors[tensor].count - 1];
}

static void fail_to_save(test_rank *me) {
    if (me->rank == 1)
        me->world->open_disk = open_bad_disk;
    zc_engine *engine = toy_engine(me, me->context);
    OK(SAVE(engine, "saved", "only"));
    OK(zc_await_checkpoint(engine));
    float first = weight_of(engine, 0, ZC_WEIGHTS);
    for (int way = 0; way < 3; way++) {
        step_once(me, engine);
        if (me->rank == 1)
            saboteur.countdown = way % 2;
        zc_status status = SAVE(engine, "saved", way ? "second" : "only");
        for (int i = 0; status == ZC_OK && i < 100000; i++)
            status = way == 0   ? zc_step(engine, NULL, NULL)
                     : way == 1 ? SAVE(engine, "saved")
                                : zc_await_checkpoint(engine);
        FAILS(status, ZC_ERR_CHECKPOINT, "not saved: rank 1 cannot write saved/");
        EXPECT(strstr(zc_last_error(), "No space left"));
        OK(LOAD(engine, "saved"));
        EXPECT(strcmp(path, "saved/only") == 0 && weight_of(engine, 0, ZC_WEIGHTS) == first);
        EXPECT(access("saved/second", F_OK) != 0);
    }
    if (me->rank == 1)
        saboteur.countdown = 0;
    zc_status status = SAVE(engine, "saved");
    FAILS(status == ZC_OK ? zc_world_leave(&me->world) : status, ZC_ERR_CHECKPOINT, "not saved");
}

TEST(a_full_disk_fails_the_save_on_all_ranks_and_keeps_the_last) {
    static char configs[][96] = {
        "zero_optimization.stage: 2, zerocast.checkpoint: {overwrite: true}",
        "zero_optimization.stage: 2, zerocast.checkpoint: {overwrite: true, background: true}"};
    for (size_t i = 0; i < ZC_COUNT_OF(configs); i++) {
        saboteur.kind = ENDS_EARLY;
        saboteur.countdown = -1;
        run_job(3, fail_to_save, configs[i]);
    }
}

static zc_engine *other_engine(const test_rank *me, int64_t table_size) {
    zc_config *config;
    zc_model *model;
    zc_engine *engine;
    OK(zc_config_parse("optimizer.type: 'Adam', zero_optimization.stage: 1", &config));
    OK(zc_model_new(&model));
    OK(zc_model_add_unit(model, "all", NULL));
    OK(zc_model_add_tensor(model, &(zc_tensor_spec){sizeof(zc_tensor_spec), "table", .dims = 1, .shape = {table_size}},
                           NULL));
    OK(zc_model_add_tensor(model, &(zc_tensor_spec){sizeof(zc_tensor_spec), "novel", .dims = 1, .shape = {1}}, NULL));
    OK(zc_engine_new(me->world, config, model, &engine));
    zc_model_destroy(&model);
    zc_config_destroy(&config);
    return engine;
}

static void choose_what_to_load(test_rank *me) {
    zc_engine *engine = toy_engine(me, "zero_optimization.stage: 3");
    OK(LOAD(engine, "saved"));
    EXPECT(!path);
    step_once(me, engine);
    OK(zc_set_lr(engine, 1, 0.25));
    OK(SAVE(engine, "saved", .without_frozen = true));
    float weight = weight_of(engine, 0, ZC_WEIGHTS);

    zc_engine *other = other_engine(me, 999);
    FAILS(LOAD(other, "saved"), ZC_ERR_INPUT, "table: [999] in the model, [1000] in the checkpoint");
    EXPECT(strstr(zc_last_error(), "novel: [1] in the model, not in") &&
           strstr(zc_last_error(), "scalar: not in the model"));
    FAILS(LOAD(other, "saved", .lenient = true), ZC_ERR_INPUT, "table: [999]");
    FAILS(SAVE(other, "saved", "global_step1"), ZC_ERR_INPUT, "another run's");
    other = other_engine(me, 1000);
    OK(zc_tensor_write(other, 1, ZC_WEIGHTS, &(float){7}, 1));
    OK(LOAD(other, "saved", .lenient = true));
    EXPECT(weight_of(other, 0, ZC_WEIGHTS) == weight && weight_of(other, 1, ZC_WEIGHTS) == 7);

    other = toy_engine(me, "optimizer.type: 'Lion', bf16.enabled: true");
    FAILS(LOAD(other, "saved"), ZC_ERR_INPUT, "load it without the optimizer");
    OK(LOAD(other, "saved", .without_optimizer = true));
    EXPECT(weight_of(other, 0, ZC_WEIGHTS) == weight && weight_of(other, 0, ZC_FIRST_MOMENT) == 0);
    EXPECT(weight_of(other, TOY_FROZEN, ZC_WEIGHTS) == weight_of(engine, TOY_FROZEN, ZC_WEIGHTS));

    double lr;
    other = toy_engine(me, "optimizer.params.lr: 0.5");
    OK(LOAD(other, "saved"));
    EXPECT(zc_get_lr(other, 0, &lr) == ZC_OK && lr == 0.5 && zc_get_lr(other, 1, &lr) == ZC_OK && lr == 0.25);
    OK(SAVE(other, "saved", "global_step1"));
}

TEST(a_load_takes_what_it_is_told_to_and_lists_what_differs) {
    run_job(2, choose_what_to_load, NULL);
}

static void name_things_badly(test_rank *me) {
    static const char *const tags[] = {"../out", "/tmp", "..", ".hidden", "", "latest", "a\nb", "\033[2J"};
    zc_engine *engine = toy_engine(me, "checkpoint.tag_validation: 'Fail'");
    for (size_t i = 0; i < ZC_COUNT_OF(tags); i++) {
        FAILS(SAVE(engine, "saved", me->rank ? tags[i] : "fine"), ZC_ERR_INPUT, "is no tag");
        FAILS(LOAD(engine, "saved", tags[i]), ZC_ERR_INPUT, "is no tag");
    }
    FAILS(SAVE(engine, "saved", me->rank ? "mine" : "yours"), ZC_ERR_INPUT,
          "rank 1 has the tag mine, and rank 0 yours");
    FAILS(SAVE(engine, "/proc/none"), ZC_ERR_CHECKPOINT, "/proc/none");
    FAILS(LOAD(engine, "saved", "absent"), ZC_ERR_CHECKPOINT, "saved/absent/manifest.json: No such file");
    zc_attachment twins[] = {{sizeof twins[0], "twin", "U8", .data = ""}, {sizeof twins[0], "twin", "U8", .data = ""}};
    FAILS(SAVE(engine, "saved", NULL, twins, 2), ZC_ERR_INPUT, "the name is taken");
    twins[0].dtype = "F13";
    FAILS(SAVE(engine, "saved", NULL, twins, 1), ZC_ERR_INPUT, "no type and shape");
    OK(zc_barrier(me->world));
    EXPECT(me->rank || access("saved", F_OK) != 0 || rmdir("saved") == 0);
}

TEST(bad_names_are_refused_and_leave_nothing) {
    run_job(2, name_things_badly, NULL);
}

enum { KEPT_COUNT = 300 };

/* A model with one of everything that a checkpoint holds. It must stay as it is, like the stored checkpoints. */
static zc_engine *keepsake_engine(const test_rank *me) {
    zc_config *config;
    zc_model *model;
    zc_engine *engine;
    OK(zc_config_parse("optimizer.type: 'Adam', fp16.enabled: true, train_batch_size: 6, zero_optimization.stage: 3",
                       &config));
    OK(zc_model_new(&model));
    OK(zc_model_add_unit(model, "all", NULL));
    OK(zc_model_add_tensor(model, &(zc_tensor_spec){sizeof(zc_tensor_spec), "matrix", .dims = 2, .shape = {20, 15}},
                           NULL));
    OK(zc_model_add_tensor(
        model, &(zc_tensor_spec){sizeof(zc_tensor_spec), "frozen", .dims = 1, .shape = {KEPT_COUNT}, .frozen = true},
        NULL));
    OK(zc_model_tie(model, "head", 0, 0, NULL));
    OK(zc_engine_new(me->world, config, model, &engine));
    zc_model_destroy(&model);
    zc_config_destroy(&config);
    return engine;
}

static const struct {
    int tensor;
    zc_tensor_part part;
} kept[] = {{0, ZC_WEIGHTS}, {0, ZC_FIRST_MOMENT}, {0, ZC_SECOND_MOMENT}, {1, ZC_WEIGHTS}};

static void save_keepsake(test_rank *me) {
    zc_engine *engine = keepsake_engine(me);
    float values[KEPT_COUNT] = {0};
    for (int step = 0; step < 3; step++) {
        values[0] = step ? INFINITY : 1;
        OK(zc_grad_put(engine, 0, values, ZC_F32, NULL));
        OK(zc_step(engine, NULL, NULL));
    }
    for (size_t k = 0; k < ZC_COUNT_OF(kept); k++) {
        for (size_t i = 0; i < KEPT_COUNT; i++)
            values[i] = (float)(k * KEPT_COUNT + i);
        OK(zc_tensor_write(engine, kept[k].tensor, kept[k].part, values, KEPT_COUNT));
    }
    OK(zc_set_lr(engine, 0, 0.125));
    zc_attachment attachments[] = {{sizeof attachments[0], "rank", "I32", .data = &me->rank},
                                   {sizeof attachments[0], "word", "U8", 1, {3}, "abc", true}};
    OK(SAVE(engine, me->context, NULL, attachments, me->rank ? 1 : 2));
}

static void load_keepsake(test_rank *me) {
    zc_engine *engine = keepsake_engine(me);
    zc_engine_info info = {.size = sizeof info};
    zc_attachment found = {.size = sizeof found};
    float values[KEPT_COUNT];
    double lr;
    OK(LOAD(engine, me->context));
    for (size_t k = 0; k < ZC_COUNT_OF(kept); k++) {
        OK(zc_tensor_read(engine, kept[k].tensor, kept[k].part, values, KEPT_COUNT));
        for (size_t i = 0; i < KEPT_COUNT; i++)
            EXPECT(values[i] == (float)(k * KEPT_COUNT + i));
    }
    OK(zc_engine_describe(engine, &info));
    EXPECT(info.steps == 3 && info.skipped_steps == 2 && info.samples == 18 && engine->progress.tensor_updates[0] == 1);
    EXPECT(zc_backward_seed(engine) * me->ranks == 32768 && zc_get_lr(engine, 0, &lr) == ZC_OK && lr == 0.125);
    size_t count = 0;
    for (; zc_loaded_attachment(engine, count, &found) == ZC_OK && found.name; count++)
        EXPECT(found.is_buffer ? strcmp(found.data, "abc") == 0 : *(const int *)found.data == me->rank % 2);
    EXPECT(count == 2);
}

TEST(every_stored_version_loads_whole) {
    static char folders[][PATH_MAX] = {"current", STORED "/version-1"};
    run_job(2, save_keepsake, folders[0]);
    for (size_t i = 0; i < ZC_COUNT_OF(folders); i++)
        for (int ranks = 1; ranks <= 3; ranks += 2)
            run_job(ranks, load_keepsake, folders[i]);
}

static void mutate_and_read(const char *sound, bool (*holds)(const char *, size_t)) {
    static const char alphabet[] = "0123456789-.e\"[]{},:nul \\";
    char text[1 << 14];
    for (uint64_t round = 0, seed = 1; round < 3000; round++) {
        size_t length = (size_t)snprintf(text, sizeof text, "%s", sound), reach = zc_min(length, 900);
        for (uint64_t edits = draw_below(&seed, 3); edits-- > 0;)
            text[draw_below(&seed, reach)] = alphabet[draw_below(&seed, sizeof alphabet)];
        if (!holds(text, draw_below(&seed, 20) ? length : draw_below(&seed, length)))
            FAIL("%s", text);
    }
}

TEST(the_readers_hold_for_mutated_files) {
    zc_text manifest = {0};
    assert_ok(zc_file_load(STORED "/version-1/global_step3/manifest.json", 1 << 14, &manifest));
    mutate_and_read(manifest.data, manifest_reader_holds);
    zc_text_free(&manifest);
    mutate_and_read("{\"a\":{\"dtype\":\"F32\",\"shape\":[2,2],\"data_offsets\":[0,16]},\"__metadata__\":{\"k\":\"v\"},"
                    "\"b\":{\"dtype\":\"I64\",\"shape\":[],\"data_offsets\":[16,24]}}",
                    safetensors_reader_holds);
}

SUITE(T(ten_steps_and_ten_more_on_another_layout_are_twenty),
      T(a_full_disk_fails_the_save_on_all_ranks_and_keeps_the_last),
      T(a_load_takes_what_it_is_told_to_and_lists_what_differs), T(bad_names_are_refused_and_leave_nothing),
      T(every_stored_version_loads_whole), T(the_readers_hold_for_mutated_files))
