/* Tensor, sequence and expert parallelism through the C API, against one rank. */
#include <math.h>
#include <stdatomic.h>
#include <unistd.h>

#include "engine/world/world.h"
#include "storage/checkpoint/reader.h"
#include "tests/support/mesh_toy.h"
#include "tests/support/suite.h"

#define TENSOR(n) "tensor_parallel: { autotp_size: " #n " }, "
#define SEQUENCE(n) "sequence_parallel_size: " #n ", "
#define EXPERT(n) "expert_parallel: { enabled: true, autoep_size: " #n " }, "
#define STAGES(n) "pipeline: { stages: " #n " }, "
#define SGD "optimizer: { type: 'SGD', params: { lr: 0.5, momentum: 0.5 } }, "
#define ADAM "optimizer: { type: 'AdamW', params: { lr: 0.05 } }, "
#define LAMB "optimizer: { type: 'Lamb', params: { lr: 0.05 } }, "
#define ZERO(keys) "zero_optimization: { stage: " keys " }, "
#define TWICE "gradient_accumulation_steps: 2, "

enum { STEPS = 4, SAVED_AT = 2 };

typedef struct mesh {
    int ranks;
    const char *keys;
} mesh;

static const mesh one_rank = {1, ""};
static const mesh meshes[] = {{2, TENSOR(2)},
                              {6, TENSOR(3)},
                              {4, SEQUENCE(2)},
                              {4, EXPERT(2)},
                              {4, TENSOR(2) SEQUENCE(2)},
                              {4, TENSOR(2) EXPERT(4)},
                              {6, TENSOR(2) EXPERT(3)},
                              {8, TENSOR(2) SEQUENCE(2) EXPERT(4)},
                              {4, STAGES(2) TENSOR(2)},
                              {8, STAGES(2) SEQUENCE(2) EXPERT(2)},
                              {8, STAGES(2) TENSOR(2) EXPERT(4)}};

typedef struct trial {
    char settings[768];
    const char *saves_to, *loads_from;
    bool records, is_exact;
    float weights[MESH_TENSORS][MESH_MOST_ELEMENTS];
    double norms[STEPS];
} trial;

static void compare(trial *t, const mesh_toy *toy, int tensor, const float *values) {
    for (size_t i = 0; i < mesh_toy_count(toy, tensor); i++) {
        float *expected = &t->weights[tensor][mesh_toy_global(toy, tensor, i)];
        if (t->records)
            *expected = values[i];
        EXPECT(fabsf(*expected - values[i]) <= (t->is_exact ? 0 : 2e-6F));
    }
}

/* By each way to read a slice. */
static void compare_weights(trial *t, mesh_toy *toy) {
    float values[MESH_TENSORS][MESH_MOST_ELEMENTS];
    zc_whole_tensor wholes[MESH_TENSORS];
    for (int i = 0; i < MESH_TENSORS; i++)
        wholes[i] = (zc_whole_tensor){sizeof *wholes, i, ZC_F32, values[i], mesh_toy_count(toy, i)};
    OK(zc_tensors_read(toy->engine, ZC_WEIGHTS, wholes, MESH_TENSORS, NULL));
    for (int i = 0; i < MESH_TENSORS; i++) {
        const void *weights;
        compare(t, toy, i, values[i]);
        memset(values[i], 0, sizeof values[i]);
        OK(zc_tensor_read(toy->engine, i, ZC_WEIGHTS, values[i], wholes[i].count));
        compare(t, toy, i, values[i]);
        zc_tensor_spec spec = {sizeof spec};
        OK(zc_tensor_describe(toy->engine, i, &spec));
        if (toy->is_layered && !spec.resident)
            continue;
        OK(zc_acquire(toy->engine, toy->specs[i].unit, NULL));
        OK(zc_weights(toy->engine, i, &weights));
        compare(t, toy, i, weights);
        OK(zc_release(toy->engine, toy->specs[i].unit, NULL));
    }
}

static void train(test_rank *me) {
    trial *t = me->context;
    mesh_toy toy;
    const char *path;
    mesh_toy_open(&toy, me, t->settings);
    if (t->loads_from) {
        OK(zc_load_checkpoint(toy.engine, &(zc_load_options){sizeof(zc_load_options), t->loads_from}, &path));
        toy.step = SAVED_AT;
    }
    while (toy.step < STEPS) {
        double *expected = &t->norms[toy.step], norm = mesh_toy_step(&toy);
        if (t->records)
            *expected = norm;
        EXPECT(norm > 1 && fabs(norm / *expected - 1) < 1e-6);
        if (toy.step == SAVED_AT && t->saves_to)
            OK(zc_save_checkpoint(toy.engine, &(zc_save_options){sizeof(zc_save_options), t->saves_to}));
    }
    compare_weights(t, &toy);
    OK(zc_engine_destroy(&toy.engine));
}

static void run_on(trial *t, mesh where, const char *settings, rank_main main) {
    snprintf(t->settings, sizeof t->settings, "%s%s", where.keys, settings);
    t->records = where.keys == one_rank.keys && !t->loads_from;
    run_job(where.ranks, main, t);
}

TEST(every_mesh_trains_as_one_rank_does) {
    static const char *const settings[] = {
        SGD ZERO("0"),
        SGD ZERO("1"),
        SGD ZERO("2"),
        SGD ZERO("3"),
        SGD ZERO("0") TWICE,
        ADAM ZERO("1") TWICE,
        LAMB ZERO("3") TWICE,
        SGD ZERO("3, reduce_bucket_size: 16"),
        SGD ZERO("3, mics_shard_size: 2") TWICE,
        SGD ZERO("3, zero_hpz_partition_size: 2"),
        SGD ZERO("3") TWICE "zerocast: { reproducible: true }",
        SGD ZERO("2") "zerocast: { shortcuts: true }",
        ADAM ZERO("3, offload_param: { device: 'nvme', nvme_path: '.', max_in_cpu: 0 },"
                  "offload_optimizer: { device: 'nvme', nvme_path: '.' }")};
    static trial t;
    for (size_t i = 0; i < ZC_COUNT_OF(settings); i++) {
        run_on(&t, one_rank, settings[i], train);
        for (size_t k = 0; k < ZC_COUNT_OF(meshes); k++)
            if (sweep_takes_next())
                run_on(&t, meshes[k], settings[i], train);
    }
}

TEST(so_does_a_mesh_on_several_nodes) {
    static trial t;
    run_on(&t, one_rank, SGD ZERO("3"), train);
    t.records = false;
    snprintf(t.settings, sizeof t.settings, TENSOR(2) SEQUENCE(2) EXPERT(4) SGD ZERO("3"));
    run_job_on_nodes(8, 4, train, &t);
    run_job_on_nodes(4, 1, train, &t);
}

static void compare_stored(const char *folder, const char *reference) {
    zc_checkpoint both[2];
    float values[2][MESH_MOST_ELEMENTS];
    assert_ok(zc_checkpoint_open(zc_path_join(folder, "global_step2").text, &both[0]));
    assert_ok(zc_checkpoint_open(zc_path_join(reference, "global_step2").text, &both[1]));
    for (size_t i = 0; i < MESH_TENSORS - 1; i++) {
        const zc_listed_tensor *tensors[] = {&both[0].manifest.tensors[i], &both[1].manifest.tensors[i]};
        assert_memory_equal(tensors[0]->shape, tensors[1]->shape, sizeof tensors[0]->shape);
        for (int k = 0; k < 2; k++) {
            assert_ok(zc_checkpoint_find_slices(&both[k], tensors[k], ZC_WEIGHTS_SLOT));
            assert_ok(zc_checkpoint_read(&both[k], tensors[k], ZC_WEIGHTS_SLOT, 0, tensors[k]->count, values[k]));
        }
        for (size_t k = 0; k < tensors[0]->count; k++)
            assert_float_equal(values[0][k], values[1][k], 2e-6);
    }
    zc_checkpoint_close(&both[0]);
    zc_checkpoint_close(&both[1]);
}

TEST(a_checkpoint_has_global_tensors_and_goes_on_on_any_mesh) {
    static trial t = {.saves_to = "plain"};
    const char *stages[] = {ADAM ZERO("3"), ADAM ZERO("0"), ADAM ZERO("3, mics_shard_size: 2"), ADAM ZERO("2")};
    run_on(&t, one_rank, stages[0], train);
    for (size_t from = 0; from < ZC_COUNT_OF(meshes); from++) {
        char folder[32];
        snprintf(folder, sizeof folder, "from-%zu", from);
        t.saves_to = folder, t.loads_from = NULL;
        run_on(&t, meshes[from], stages[from % 4], train);
        compare_stored(folder, "plain");
        t.saves_to = NULL, t.loads_from = folder;
        for (size_t to = 0; to <= ZC_COUNT_OF(meshes); to++)
            if (sweep_takes_next())
                run_on(&t, to < ZC_COUNT_OF(meshes) ? meshes[to] : one_rank, stages[(from + to) % 4], train);
    }
}

/* The root's group brings the values of one rank's run, and the others none. */
static void write_from_a_root(test_rank *me) {
    trial *t = me->context;
    mesh_toy toy;
    float values[MESH_TENSORS][MESH_MOST_ELEMENTS] = {{0}};
    zc_whole_tensor wholes[MESH_TENSORS];
    mesh_toy_open(&toy, me, t->settings);
    for (int i = 0, root = me->ranks - 1; i < MESH_TENSORS; i++) {
        int slices = toy.specs[i].axis ? toy.groups[toy.specs[i].axis].ranks : 1;
        wholes[i] = (zc_whole_tensor){sizeof *wholes, i, ZC_F32, values[i], mesh_toy_count(&toy, i)};
        for (size_t k = 0; me->rank / slices == root / slices && k < wholes[i].count; k++)
            values[i][k] = t->weights[i][mesh_toy_global(&toy, i, k)];
    }
    OK(zc_tensors_write(toy.engine, ZC_WEIGHTS, wholes, MESH_TENSORS - 1, me->ranks - 1, NULL));
    compare_weights(t, &toy);
}

TEST(each_slice_is_written_from_the_roots_group) {
    static trial t = {.is_exact = true};
    run_on(&t, one_rank, SGD, train);
    for (size_t k = 0; k < ZC_COUNT_OF(meshes); k++)
        run_on(&t, meshes[k], k % 2 ? SGD ZERO("3, reduce_bucket_size: 128") : SGD ZERO("1"), write_from_a_root);
}

static void count_votes(test_rank *me) {
    mesh_toy toy;
    mesh_toy_open(&toy, me, TENSOR(2) SEQUENCE(2) EXPERT(4) SGD ZERO("3"));
    while (toy.step < 5)
        mesh_toy_step(&toy);
    uint64_t before = me->world->gauges.votes;
    while (toy.step < 15)
        mesh_toy_step(&toy);
    EXPECT(me->world->gauges.votes - before == 10);
}

TEST(a_steady_step_takes_one_vote_for_all_its_collectives) {
    run_job(8, count_votes, NULL);
}

/* One tensor group now and then runs a unit more, and one of them also talks on the data axis. */
static void stray_together(test_rank *me) {
    trial *t = me->context;
    mesh_toy toy;
    mesh_toy_open(&toy, me, t->settings);
    for (int round = 0; round < 400; round++) {
        int64_t one = 1;
        uint64_t draw = zc_mix((uint64_t)round, (uint64_t)toy.groups[ZC_AXIS_DATA].index);
        for (int unit = 0; unit < MESH_UNITS; unit++)
            mesh_toy_forward(&toy, draw % 50 ? unit : (int)((draw >> (8 + unit)) % MESH_UNITS));
        if (round % 40)
            continue;
        OK(zc_group_all_reduce(me->world, &toy.groups[ZC_AXIS_DATA], &one, 1, ZC_I64, ZC_SUM, NULL));
        EXPECT(one == 2);
        OK(zc_barrier(me->world));
    }
    while (toy.step < STEPS)
        mesh_toy_step(&toy);
    compare_weights(t, &toy);
}

TEST(whole_groups_may_take_paths_of_their_own) {
    static trial t;
    run_on(&t, one_rank, SGD ZERO("3"), train);
    run_on(&t, (mesh){4, TENSOR(2)}, SGD ZERO("3"), stray_together);
}

typedef struct parting {
    int steps_before;
    bool has_other_size;
    atomic_int ready;
} parting;

static void part_ways(test_rank *me) {
    parting *how = me->context;
    mesh_toy toy;
    float values[2] = {0};
    mesh_toy_open(&toy, me, TENSOR(2) SGD ZERO("2"));
    while (toy.step < how->steps_before)
        mesh_toy_step(&toy);
    /* The failure ends the whole job, so it must not come while the other group is still in a sound step. */
    for (how->ready++; how->ready < me->ranks;)
        usleep(1000);
    zc_status status = me->rank == 3 && !how->has_other_size
                           ? ZC_OK
                           : zc_group_all_reduce(me->world, &toy.groups[ZC_AXIS_TENSOR], values, 1 + (me->rank == 3),
                                                 ZC_F32, ZC_SUM, NULL);
    status = status == ZC_OK ? zc_barrier(me->world) : status;
    EXPECT(status != ZC_OK && strstr(zc_last_error(), " 2 ") && strstr(zc_last_error(), " 3 "));
    EXPECT(how->has_other_size || strstr(zc_last_error(), "tensor axis"));
    zc_world_leave(&me->world);
}

TEST(ranks_of_a_group_that_part_ways_are_named) {
    for (int i = 0; i < 4; i++)
        run_job(4, part_ways, &(parting){i / 2 * 6, i % 2, 0});
}

static void expect_refusal(test_rank *me, const char *settings, zc_tensor_spec spec, const char *words) {
    zc_config *config;
    zc_model *model;
    zc_engine *engine;
    spec.size = sizeof spec, spec.name = "w", spec.dims = 2, spec.shape[0] = spec.shape[1] = 6;
    OK(zc_config_parse(settings, &config));
    OK(zc_config_suggest(config, "train_micro_batch_size_per_gpu", "1"));
    OK(zc_model_new(&model));
    OK(zc_model_add_unit(model, "u", NULL));
    zc_status status = zc_model_add_tensor(model, &spec, NULL);
    FAILS(status == ZC_OK ? zc_engine_new(me->world, config, model, &engine) : status, ZC_ERR_INPUT, words);
    zc_config_destroy(&config);
    zc_model_destroy(&model);
}

static void make_bad_calls(test_rank *me) {
    zc_tensor_spec plain = {0}, split = {.axis = ZC_AXIS_TENSOR};
    expect_refusal(me, "{" TENSOR(4) "}", split, "must divide the 6 ranks, as 3 and 6 do");
    expect_refusal(me, "{" TENSOR(2) SEQUENCE(2) "}", split, "the 3 ranks that the other axes leave, as 1 and 3 do");
    expect_refusal(me, "{" EXPERT(8) "}", split, "as 6 does");
    expect_refusal(me, "{" TENSOR(2) "data_parallel_size: 2 }", split, "leave 3 of the 6 ranks");
    expect_refusal(me, "{" TENSOR(2) ZERO("3, zero_quantized_weights: true") "}", split, "zero_quantized_weights");
    expect_refusal(me, "{" TENSOR(2) "}", plain, "splits no tensor");
    expect_refusal(me, "{" EXPERT(2) "}", split, "splits no tensor");
    expect_refusal(me, "{" SEQUENCE(2) "}", plain, "does not split its sequences");
    expect_refusal(me, "{}", (zc_tensor_spec){.axis = ZC_AXIS_DATA}, "only the tensor and expert axes");
    expect_refusal(me, "{}", (zc_tensor_spec){.axis = ZC_AXIS_TENSOR, 2}, "along dimension 2");
    expect_refusal(me, "{}", (zc_tensor_spec){.axis = ZC_AXIS_TENSOR, 0, {2, 3}}, "divide its extent, 6");
    expect_refusal(me, "{}", (zc_tensor_spec){.axis = ZC_AXIS_TENSOR, 0, {3, 0, 3}}, "must be positive");
    expect_refusal(me, "{}", (zc_tensor_spec){.axis_dim = 1}, "but no axis");
    zc_group made_up = {sizeof made_up, ZC_AXIS_TENSOR, 3, 2}, alone = {sizeof alone, ZC_AXIS_TENSOR, 1, 1};
    char byte = 0;
    FAILS(zc_group_all_gather(me->world, &made_up, &byte, 0, NULL), ZC_ERR_INPUT, "not from zc_mesh_group");
    FAILS(zc_group_all_gather(me->world, &alone, NULL, 1, NULL), ZC_ERR_INPUT, "device's memory");
    FAILS(zc_group_all_to_all(me->world, &alone, &byte, &(size_t){1}, &byte, &(size_t){0}, NULL), ZC_ERR_INPUT,
          "sends itself 1 bytes");
}

TEST(a_bad_mesh_is_refused_with_the_numbers) {
    run_job(6, make_bad_calls, NULL);
}

SUITE(T(every_mesh_trains_as_one_rank_does), T(so_does_a_mesh_on_several_nodes),
      T(a_checkpoint_has_global_tensors_and_goes_on_on_any_mesh), T(each_slice_is_written_from_the_roots_group),
      T(a_steady_step_takes_one_vote_for_all_its_collectives), T(whole_groups_may_take_paths_of_their_own),
      T(ranks_of_a_group_that_part_ways_are_named), T(a_bad_mesh_is_refused_with_the_numbers))
