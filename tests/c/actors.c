/* Each actor of an engine alone, as rank 0 of 2. The test plays the caller, the other actors and the other rank. */
#include "actors/grad_bucketer/grad_bucketer.h"
#include "actors/monitor/monitor.h"
#include "actors/optimizer/optimizer.h"
#include "actors/param_owner/param_owner.h"
#include "actors/pipeline_stage.h"
#include "actors/sequencer/task.h"
#include "actors/swapper/swapper.h"
#include "conf/config.h"
#include "cpu/device.h"
#include "plan/memory.h"
#include "tests/support/post.h"

enum { UNITS = 3, COUNT = 4 * ZC_BLOCK, SHARD = COUNT / 2 };
#define PEERS_VALUE 10.0F

static fake_post post;
static struct fixture {
    zc_settings settings;
    zc_model *model;
    zc_plan *plan;
    zc_fault fault;
    zc_gauges gauges;
    zc_comm comm;
    zc_context context;
    zc_actor *actor;
    int launches;
} its;

static void count_launch(zc_comm *comm, zc_stream *stream, const zc_collective *collectives, size_t count) {
    (void)comm, (void)stream, (void)collectives, (void)count;
    its.launches++;
}

static void fill(void *memory, size_t count, float value) {
    for (size_t i = 0; i < count; i++)
        ((float *)memory)[i] = value;
}

static void play_peer(zc_comm *comm, zc_stream *stream, const zc_transfer *transfers, size_t count) {
    (void)comm;
    zc_stream_drain(stream);
    its.launches++;
    for (const zc_transfer *transfer = transfers; transfer < transfers + count; transfer++)
        if (!transfer->is_send && transfer->dtype == ZC_F32)
            fill(transfer->data, transfer->count, PEERS_VALUE);
}

static void make_plan(const char *keys, bool on_gpu) {
    zc_config *config;
    zc_resolved *resolved;
    char text[512];
    snprintf(text, sizeof text,
             "optimizer: {type: 'SGD', params.lr: 0.5}, gradient_clipping: 0, "
             "zero_optimization: {stage: 3, param_persistence_threshold: 0, max_reuse_distance: 0}, %s",
             keys);
    assert_ok(zc_config_parse(text, &config));
    assert_ok(zc_config_resolve(config, (zc_job){2, .groups = 1}, &resolved));
    its.settings = resolved->settings;
    zc_resolved_destroy(&resolved);
    zc_config_destroy(&config);
    assert_ok(zc_model_new(&its.model));
    for (int unit = 0; unit < UNITS; unit++) {
        const char name[] = {(char)('a' + unit), '\0'};
        assert_ok(zc_model_add_unit(its.model, name, NULL));
        assert_ok(
            zc_model_add_tensor(its.model, &(zc_tensor_spec){sizeof(zc_tensor_spec), name, unit, 0, 1, {COUNT}}, NULL));
    }
    assert_ok(zc_plan_new(&its.settings, its.model, (zc_site){2, .on_gpu = on_gpu}, &its.plan));
}

/* With `on_gpu`, the CPU stands for a GPU, whose memory is apart from the host's. */
static const zc_context *open_context(const char *keys, bool on_gpu) {
    static const int alone[] = {0};
    zc_device *cpu;
    zc_stream *stream;
    its = (struct fixture){.comm = {"test", 0, 2, .run = count_launch, .transfer = play_peer}};
    make_plan(keys, on_gpu);
    zc_gauges_init(&its.gauges, 0);
    assert_ok(zc_fault_open(&its.fault));
    assert_ok(zc_cpu_device_new(zc_kernels_best(), 1, &its.fault, &cpu));
    assert_ok(cpu->stream_new(cpu, &stream));
    its.context = (zc_context){0,          0,
                               its.plan,   cpu,
                               cpu,        {stream, stream, stream, stream, stream},
                               &its.comm,  {{{2, 1}}, {{1, 1}, {alone, 1}}},
                               &its.fault, &its.gauges};
    for (int i = 0; i < ZC_ARENA_COUNT; i++)
        if (its.plan->arenas[i].bytes)
            assert_ok(cpu->reserve(cpu, its.plan->arenas[i].bytes, &its.context.arenas[i]));
    return &its.context;
}

static void start(zc_status made) {
    assert_ok(made);
    plug_in(its.actor, &post);
}

static void finish(void) {
    zc_device *cpu = its.context.cpu;
    assert_null(take(&post.local));
    assert_false(its.actor->handle(its.actor, ZC_MESSAGE(HEARTBEAT, 0, 0)));
    assert_ok(zc_fault_check(&its.fault));
    cpu->stream_destroy(its.context.streams.kernels);
    its.actor->destroy(its.actor);
    for (int i = 0; i < ZC_ARENA_COUNT; i++)
        if (its.context.arenas[i])
            cpu->release(cpu, its.context.arenas[i], its.plan->arenas[i].bytes);
    cpu->destroy(cpu);
    zc_plan_destroy(&its.plan);
    zc_model_destroy(&its.model);
    zc_gauges_destroy(&its.gauges);
    zc_fault_close(&its.fault);
}

#define GIVE(NAME, ...) assert_true(its.actor->handle(its.actor, ZC_MESSAGE(NAME, 0, __VA_ARGS__)))
#define NEXT(NAME) expect_message(&post.local, ZC_MSG_##NAME)->as_##NAME

static float *shard_of(int bucket, zc_part part) {
    zc_stream_drain(its.context.streams.kernels);
    return zc_shard_address(&its.context, &its.plan->buckets[bucket], part, 0);
}

static void serve_gather(int unit) {
    GIVE(TURN, ZC_TASK_GATHER, unit, true);
    const zc_message *gathered = expect_message(&post.local, ZC_MSG_GATHERED);
    expect_message(&post.local, ZC_MSG_TURN_OVER);
    assert_true(its.actor->handle(its.actor, gathered));
    zc_grant_message grant = NEXT(GRANT);
    assert_true(grant.unit == unit && grant.memory);
}

TEST(any_prefetch_limit_above_zero_lets_the_param_owner_gather_the_next_unit) {
    for (int prefetches = 0; prefetches < 2; prefetches++) {
        start(zc_param_owner_new(open_context(prefetches ? "zero_optimization.prefetch_bucket_size: 1"
                                                         : "zero_optimization.prefetch_bucket_size: 0",
                                              false),
                                 &its.actor));
        GIVE(ACQUIRE, 0, true);
        for (int unit = 0; unit <= prefetches; unit++)
            assert_int_equal(NEXT(PROPOSE).index, unit);
        for (int unit = 0; unit <= prefetches; unit++)
            serve_gather(unit);
        assert_int_equal(its.launches, 1 + prefetches);
        finish();
    }
}

TEST(the_param_owner_lends_its_shard_to_a_gather_that_only_others_want) {
    start(zc_param_owner_new(open_context("", false), &its.actor));
    GIVE(TURN, ZC_TASK_GATHER, 2, false);
    expect_message(&post.local, ZC_MSG_TURN_OVER);
    assert_int_equal(its.launches, 1);
    finish();
}

TEST(the_grad_bucketer_adds_up_a_window_and_returns_each_buffer) {
    start(zc_grad_bucketer_new(open_context("", false), &its.actor));
    void *buffer = its.context.arenas[ZC_ARENA_BUFFERS];
    fill(buffer, COUNT, 1);
    GIVE(BUFFER, 1, true, buffer);
    expect_message(&post.local, ZC_MSG_BACKWARD);
    zc_propose_message proposal = NEXT(PROPOSE);
    assert_int_equal(its.launches, 0);
    GIVE(TURN, proposal.task, proposal.index, true, proposal.payload);
    assert_ptr_equal(NEXT(CREDIT).memory, buffer);
    expect_message(&post.local, ZC_MSG_TURN_OVER);
    GIVE(TURN, ZC_TASK_REDUCE, 1, false);
    expect_message(&post.local, ZC_MSG_TURN_OVER);
    zc_step_request step = {0};
    GIVE(END_WINDOW, &step);
    assert_ptr_equal(NEXT(SUMS_READY).step, &step);
    float sum = shard_of(1, ZC_PART_SUMS)[SHARD - 1];
    const zc_step_sums *sums = its.context.arenas[ZC_ARENA_SQUARES];
    assert_true(sum == 1 + 2 * PEERS_VALUE && zc_exact_value(&sums->totals.squares) == SHARD * sum * sum);
    assert_int_equal(its.launches, 3);
    finish();
}

static void end_window(zc_step_request *step, float square) {
    zc_step_sums *sums = its.context.arenas[ZC_ARENA_SQUARES];
    sums->totals.squares = (zc_exact_sum){{0}};
    zc_exact_add(&sums->totals.squares, square);
    GIVE(SUMS_READY, step);
    const zc_message *judged = expect_message(&post.local, ZC_MSG_JUDGED);
    assert_int_equal(NEXT(UPDATED).end_bucket, UNITS); /* before the verdict has come */
    expect_message(&post.local, ZC_MSG_SUMS_FREE);
    expect_message(&post.local, ZC_MSG_PUBLISH);
    assert_true(its.actor->handle(its.actor, judged));
    expect_message(&post.local, ZC_MSG_DONE);
}

TEST(the_optimizer_skips_an_overflow_and_keeps_the_loss_scale) {
    zc_progress progress;
    start(zc_optimizer_new(open_context("fp16: {enabled: true, initial_scale_power: 3, hysteresis: 1}", false),
                           &its.actor));
    assert_ok(zc_progress_init(&progress, its.plan));
    zc_step_request step = {.has_gradient = (const uint8_t[UNITS]){1, 0, 1}, 1, &progress};
    for (int bucket = 0; bucket < UNITS; bucket++)
        fill(shard_of(bucket, ZC_PART_SUMS), SHARD, 12);
    end_window(&step, INFINITY);
    assert_true(step.verdict.skips && progress.scaler.scale == 4 && shard_of(0, ZC_PART_MASTERS)[0] == 0);
    end_window(&step, 64);
    assert_true(step.verdict.norm == 2 && progress.steps == 2 && progress.updates == 1);
    assert_true(shard_of(0, ZC_PART_MASTERS)[0] == -1.5F && shard_of(1, ZC_PART_MASTERS)[0] == 0);
    zc_progress_free(&progress);
    finish();
}

TEST(the_swapper_stages_offloaded_state_and_stores_what_was_written) {
    start(zc_swapper_new(open_context("zero_optimization.offload_optimizer.device: 'cpu'", true), NULL, &its.actor));
    static zc_addresses addresses;
    zc_staging staging = {ZC_SWAP_SUMS, zc_sums_of_reduction(its.plan, 1), &addresses};
    staging.shards.reads = staging.shards.writes;
    fill(shard_of(1, ZC_PART_SUMS), SHARD, 3);
    GIVE(STAGE, &staging);
    expect_message(&post.local, ZC_MSG_STAGED);
    float *staged = addresses.of[ZC_PART_SUMS];
    assert_true(staged != shard_of(1, ZC_PART_SUMS) && staged[SHARD - 1] == 3);
    staged[0] = 4;
    GIVE(STORE, ZC_SWAP_SUMS);
    expect_message(&post.local, ZC_MSG_STORED);
    assert_true(shard_of(1, ZC_PART_SUMS)[0] == 4);
    finish();
}

TEST(the_pipeline_stage_transfers_only_in_its_turn) {
    start(zc_pipeline_stage_new(open_context("", false), &its.actor));
    zc_bundle bundle = {{{&bundle, 1}, {&bundle, 1}}, 2, 1, true};
    GIVE(TRANSFER, &bundle);
    zc_propose_message proposal = NEXT(PROPOSE);
    assert_int_equal(its.launches, 0);
    GIVE(TURN, proposal.task, 0, true, proposal.payload);
    assert_ptr_equal(NEXT(TRANSFERRED).bundle, &bundle);
    expect_message(&post.local, ZC_MSG_TURN_OVER);
    assert_int_equal(its.launches, 1);
    GIVE(SHAPES, .rank = 1);
    expect_message(&post.links[0], ZC_MSG_SHAPES);
    assert_false(its.actor->handle(its.actor, ZC_MESSAGE(SHAPES, 0, .rank = 2)));
    finish();
}

TEST(a_monitor_reports_towards_rank_0_and_passes_on_the_reports_of_others) {
    open_context("", false);
    its.gauges.rank = 1;
    start(zc_monitor_new(4, &its.gauges, NULL, &its.actor));
    GIVE(START, 0);
    assert_int_equal(expect_message(&post.links[1], ZC_MSG_REPORT)->report.rank, 1);
    expect_message(&post.later, ZC_MSG_TICK);
    GIVE(REPORT, .rank = 3, .route = 1);
    assert_int_equal(expect_message(&post.links[0], ZC_MSG_REPORT)->report.rank, 3);
    assert_false(its.actor->handle(its.actor, ZC_MESSAGE(REPORT, 0, .rank = 4)));
    finish();
}

SUITE(T(any_prefetch_limit_above_zero_lets_the_param_owner_gather_the_next_unit),
      T(the_param_owner_lends_its_shard_to_a_gather_that_only_others_want),
      T(the_grad_bucketer_adds_up_a_window_and_returns_each_buffer),
      T(the_optimizer_skips_an_overflow_and_keeps_the_loss_scale),
      T(the_swapper_stages_offloaded_state_and_stores_what_was_written),
      T(the_pipeline_stage_transfers_only_in_its_turn),
      T(a_monitor_reports_towards_rank_0_and_passes_on_the_reports_of_others))
