/* Many whole tensors at once. */
#include <sys/mman.h>
#include <unistd.h>

#include "engine/engine.h"
#include "tests/support/offloads.h"
#include "tests/support/reference.h"
#include "tests/support/suite.h"
#include "tests/support/whole_twins.h"

enum { MATRIX = 2, MOST_RANKS = 4 };

static toy_run run;

static void compare(test_rank *me) {
    compare_whole_tensors(me, &run);
}

/* The three sizes of bucket give one round, several, and cuts within every tensor. */
static void compare_on(toy_layout layout, bool is_layered) {
    static const int buckets[] = {100000, 6000, 1};
    static uint64_t seed;
    char more[768];
    seed++;
    snprintf(more, sizeof more, "%s bf16.enabled: %d", layout.more ? layout.more : "", seed % 4 != 0);
    layout.more = more;
    layout.micro_batches = layout.ranks;
    layout.bucket = buckets[seed % 3];
    run = (toy_run){.seed = seed, .mix = (int)(seed % (TOY_MIXES + 1)), .layered = is_layered};
    toy_configure(&run, layout, toy_adamw);
    run_job(layout.ranks, compare, NULL);
}

TEST(every_placement_gives_the_bits_of_the_plain_calls) {
    for (int stage = 0; stage <= 3; stage++)
        for (int ranks = 1; ranks <= 3; ranks++)
            compare_on((toy_layout){ranks, stage, .shortcuts = (stage + ranks) % 4 == 1}, false);
    for (int i = 0; i < 2; i++) {
        compare_on((toy_layout){4, 3, .shortcuts = i, .more = "zero_optimization.mics_shard_size: 2, "}, false);
        compare_on((toy_layout){4, 3, .more = "zero_optimization.zero_hpz_partition_size: 2, "}, false);
    }
    run = (toy_run){.config = "bf16.enabled: true, zerocast.shortcuts: false, zero_optimization: {stage: 3, "
                              "param_persistence_threshold: 1000}"};
    run_job(2, compare, NULL);
}

TEST(so_does_every_offload) {
    for (size_t i = 0; i < TOY_OFFLOADS; i++)
        compare_on((toy_layout){2, i < TOY_OFFLOADS_BELOW_STAGE_3 ? 1 + (int)i % 3 : 3, .more = toy_offloads[i]},
                   false);
}

TEST(so_does_a_pipeline) {
    for (int stage = 0; stage <= 3; stage++)
        compare_on((toy_layout){stage ? 4 : 2, stage, .more = "pipeline.stages: 2, "}, true);
}

/* ---- Counts ---- */

static void (*real_run)(zc_comm *, zc_stream *, const zc_collective *, size_t);
static _Atomic uint64_t launches;

/* As NCCL would have them. */
static void count_launches(zc_comm *comm, zc_stream *stream, const zc_collective *ops, size_t count) {
    for (size_t i = 0; i < count; i++)
        launches += !i || ops[i].kind != ZC_ALL_GATHER || ops[i - 1].kind != ZC_ALL_GATHER ||
                    ops[i].group.members != ops[i - 1].group.members;
    real_run(comm, stream, ops, count);
}

typedef struct counted {
    int tensors, bucket;
    bool has_groups; /* the tensors are sharded over 1, 2 and 4 ranks in turn */
    uint64_t read, written;
} counted;

enum { ELEMENTS = 1 << 16, MOST_TENSORS = 64, UNITS = 4 };

static zc_engine *engine_of(const test_rank *me, const counted *its) {
    char text[256];
    zc_config *config;
    zc_model *model;
    zc_engine *engine;
    snprintf(text, sizeof text,
             "optimizer.type: 'SGD', bf16.enabled: true, zerocast.shortcuts: false, "
             "zero_optimization: {stage: 3, param_persistence_threshold: 0, reduce_bucket_size: %d}",
             its->bucket);
    OK(zc_config_parse(text, &config));
    OK(zc_model_new(&model));
    for (int i = 0; i < its->tensors; i++) {
        snprintf(text, sizeof text, "t%d", i);
        zc_tensor_spec spec = {sizeof spec, text, i * UNITS / its->tensors, 0, 1, {ELEMENTS / its->tensors}};
        spec.shard_group_size = its->has_groups ? 1 << i % 3 : 0;
        OK(i % (its->tensors / UNITS) ? ZC_OK : zc_model_add_unit(model, text, NULL));
        OK(zc_model_add_tensor(model, &spec, NULL));
    }
    OK(zc_engine_new(me->world, config, model, &engine));
    zc_model_destroy(&model);
    zc_config_destroy(&config);
    return engine;
}

static void write_and_read_back(test_rank *me) {
    static uint16_t values[MOST_RANKS][2][ELEMENTS];
    counted *its = me->context;
    zc_engine *engine = engine_of(me, its);
    zc_whole_tensor lists[2][MOST_TENSORS];
    uint16_t(*mine)[ELEMENTS] = values[me->rank];
    size_t count = ELEMENTS / (size_t)its->tensors;
    for (size_t i = 0; i < ELEMENTS; i++)
        mine[0][i] = me->rank == 1 ? (uint16_t)(i % 30011) : 0, mine[1][i] = 0;
    for (int i = 0; i < 2 * its->tensors; i++)
        lists[i % 2][i / 2] =
            (zc_whole_tensor){sizeof(zc_whole_tensor), i / 2, ZC_BF16, mine[i % 2] + (size_t)(i / 2) * count, count};
    if (me->rank == 0) {
        real_run = me->world->comm->run;
        me->world->comm->run = count_launches;
        launches = 0;
    }
    uint64_t votes = me->world->gauges.votes;
    OK(zc_tensors_write(engine, ZC_STORED_WEIGHTS, lists[0], (size_t)its->tensors, 1, NULL));
    EXPECT(me->world->gauges.votes == votes + 1);
    if (me->rank == 0)
        its->written = launches;
    OK(zc_tensors_read(engine, ZC_STORED_WEIGHTS, lists[1], (size_t)its->tensors, NULL));
    EXPECT(me->world->gauges.votes == votes + 2);
    if (me->rank == 0)
        its->read = launches - its->written;
    for (size_t i = 0; i < ELEMENTS; i++)
        EXPECT(mine[0][i] == i % 30011 && mine[1][i] == i % 30011);
    for (int i = 0; i < its->tensors; i++) {
        OK(zc_weights_read(engine, i, mine[1], count));
        EXPECT(memcmp(mine[1], lists[0][i].values, count * sizeof(uint16_t)) == 0);
    }
}

TEST(a_call_is_one_vote_and_its_launches_follow_the_bytes) {
    for (int i = 0; i < 8; i++) {
        /* A round has four bytes for each element of a bucket. */
        counted its = {i & 1 ? MOST_TENSORS : UNITS, i & 2 ? ELEMENTS : ELEMENTS / 8};
        run_job(i & 4 ? MOST_RANKS : 2, write_and_read_back, &its);
        assert_int_equal(its.read, i & 2 ? 1 : 4);
        assert_int_equal(its.written, i & 2 ? 1 : 4);
    }
}

TEST(each_size_of_shard_group_takes_one_launch) {
    counted its = {MOST_TENSORS, ELEMENTS, .has_groups = true};
    run_job(MOST_RANKS, write_and_read_back, &its);
    assert_int_equal(its.read, 2);
    assert_int_equal(its.written, 1);
}

static size_t resident_bytes_of_sums(const zc_engine *engine) {
    unsigned char pages[ELEMENTS * sizeof(float) / ZC_SECTOR] = {0};
    size_t count = 0;
    EXPECT(mincore(engine->core.context.arenas[ZC_ARENA_SUMS], ELEMENTS * sizeof(float), pages) == 0);
    for (size_t i = 0; i < sizeof pages; i++)
        count += pages[i] & 1;
    return count * (size_t)getpagesize();
}

static void write_before_the_first_pass(test_rank *me) {
    static uint16_t values[ELEMENTS / UNITS];
    zc_engine *first = engine_of(me, me->context);
    OK(zc_tensors_write(first, ZC_STORED_WEIGHTS,
                        &(zc_whole_tensor){sizeof(zc_whole_tensor), 0, ZC_BF16, values, ZC_COUNT_OF(values)}, 1, 0,
                        NULL));
    EXPECT(resident_bytes_of_sums(first) == 0);
    zc_engine *second = engine_of(me, me->context);
    EXPECT(resident_bytes_of_sums(first) == ELEMENTS * sizeof(float) && resident_bytes_of_sums(second) == 0);
    OK(zc_acquire(second, 0, NULL));
    OK(zc_release(second, 0, NULL));
    EXPECT(resident_bytes_of_sums(second) == ELEMENTS * sizeof(float));
}

TEST(the_states_memory_is_the_callers_until_the_first_pass_or_the_next_engine) {
    run_job(1, write_before_the_first_pass, &(counted){UNITS, ELEMENTS});
}

/* ---- Refusals ---- */

#define SHARDED \
    "bf16.enabled: true, zerocast.shortcuts: false, zero_optimization: {stage: 3, param_persistence_threshold: 0}"

static zc_status refuse_memory(zc_device *device, size_t bytes, void **memory) {
    (void)device, (void)bytes, (void)memory;
    return ZC_ERR_MEMORY;
}

static void make_bad_calls(test_rank *me) {
    zc_engine *engine = toy_engine(me, SHARDED);
    float before[TOY_LARGEST], after[TOY_LARGEST], zeros[TOY_LARGEST] = {0};
    const zc_whole_tensor good = {sizeof good, MATRIX, ZC_BF16, zeros, toy_tensors[MATRIX].count};
    const struct {
        zc_whole_tensor second;
        zc_tensor_part part;
        zc_status status;
        const char *words;
    } cases[] = {
        {{sizeof good, TOY_TENSORS}, ZC_WEIGHTS, ZC_ERR_INPUT, "there is no tensor 13"},
        {{sizeof good, 0, ZC_F32, zeros, 1}, ZC_WEIGHTS, ZC_ERR_INPUT, "elements, not 1"},
        {{sizeof good, 0, ZC_I64, zeros, toy_tensors[0].count}, ZC_WEIGHTS, ZC_ERR_INPUT, "must be fp32, bf16 or fp16"},
        {{sizeof good, 0, ZC_F32, NULL, toy_tensors[0].count}, ZC_WEIGHTS, ZC_ERR_INPUT, "gives no values for"},
        {{sizeof good, 0, ZC_F32, zeros, toy_tensors[0].count}, ZC_STORED_WEIGHTS, ZC_ERR_INPUT, "is stored in bf16"},
        {{sizeof good, TOY_FROZEN, ZC_F32, zeros, toy_tensors[TOY_FROZEN].count},
         ZC_FIRST_MOMENT,
         ZC_ERR_USAGE,
         "is frozen"},
        {good, ZC_WEIGHTS, ZC_ERR_INPUT, "is listed twice"},
        {good, ZC_GRADIENT, ZC_ERR_INPUT, "takes no gradients"},
        {good, (zc_tensor_part)9, ZC_ERR_INPUT, "does not take part 9"}};
    OK(zc_tensor_read(engine, MATRIX, ZC_WEIGHTS, before, good.count));
    for (size_t i = 0; i < ZC_COUNT_OF(cases); i++)
        FAILS(
            zc_tensors_write(engine, cases[i].part, (zc_whole_tensor[]){good, cases[i].second}, 2, ZC_EVERY_RANK, NULL),
            cases[i].status, cases[i].words);
    FAILS(zc_tensors_read(engine, ZC_WEIGHTS, NULL, 1, NULL), ZC_ERR_INPUT, "`tensors` is NULL");
    FAILS(zc_tensors_write(engine, ZC_WEIGHTS, &good, 1, 2, NULL), ZC_ERR_INPUT, "the root is 2");
    FAILS(zc_device_broadcast(me->world, zeros, 1, -1, NULL), ZC_ERR_INPUT, "the root is -1");
    OK(zc_acquire(engine, 0, NULL));
    FAILS(zc_tensors_write(engine, ZC_WEIGHTS, &good, 1, 0, NULL), ZC_ERR_USAGE, "is still acquired");
    OK(zc_release(engine, 0, NULL));

    zc_device *device = me->world->device, real = *device;
    device->reserve = me->rank ? refuse_memory : real.reserve;
    FAILS(zc_tensors_write(engine, ZC_WEIGHTS, &good, 1, 0, NULL), ZC_ERR_MEMORY, "rank 1 has no");
    device->reserve = real.reserve;
    OK(zc_tensors_read(engine, ZC_WEIGHTS, &(zc_whole_tensor){sizeof good, MATRIX, ZC_F32, after, good.count}, 1,
                       NULL));
    EXPECT(memcmp((const char *)before, (const char *)after, good.count * sizeof(float)) == 0);

    zc_status status = zc_tensors_write(engine, ZC_WEIGHTS, &good, 1, me->rank, NULL);
    EXPECT(status != ZC_OK && strstr(zc_last_error(), "zc_tensors_write with different"));
    zc_world_leave(&me->world);
}

TEST(a_bad_call_is_refused_and_changes_nothing) {
    run_job(2, make_bad_calls, NULL);
}

static void exchange_on_the_device(test_rank *me) {
    int values[MOST_RANKS] = {0};
    values[me->rank] = 10 + me->rank;
    OK(zc_device_all_gather(me->world, values, sizeof *values, NULL));
    for (int rank = 0; rank < me->ranks; rank++)
        EXPECT(values[rank] == 10 + rank);
    OK(zc_device_broadcast(me->world, &values[me->rank], sizeof *values, me->ranks - 1, NULL));
    EXPECT(values[me->rank] == 9 + me->ranks);
}

TEST(the_callers_own_values_travel_on_the_device_too) {
    run_job(1, exchange_on_the_device, NULL);
    run_job(3, exchange_on_the_device, NULL);
}

SUITE(T(every_placement_gives_the_bits_of_the_plain_calls), T(so_does_every_offload), T(so_does_a_pipeline),
      T(a_call_is_one_vote_and_its_launches_follow_the_bytes), T(each_size_of_shard_group_takes_one_launch),
      T(the_states_memory_is_the_callers_until_the_first_pass_or_the_next_engine),
      T(a_bad_call_is_refused_and_changes_nothing), T(the_callers_own_values_travel_on_the_device_too))
