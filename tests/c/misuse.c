/* Wrong calls and ranks that disagree get an error, never a hang. */
#include <math.h>
#include <stdlib.h>
#include <unistd.h>

#include "engine/world/world.h"
#include "tests/support/suite.h"
#include "tests/support/toy.h"

static toy_run plain;

static void calls_out_of_order(test_rank *me) {
    zc_engine *engine = toy_engine(me, "zerocast.reproducible: true, optimizer.type: 'Lion'");
    const void *weights;
    void *grad;
    float values[2] = {0};
    FAILS(zc_weights(engine, 0, &weights), ZC_ERR_USAGE, "acquire unit embedding");
    FAILS(zc_release(engine, 1, NULL), ZC_ERR_USAGE, "h.0.a is not acquired");
    FAILS(zc_acquire(engine, 99, NULL), ZC_ERR_INPUT, "no unit 99");
    FAILS(zc_acquire(NULL, 0, NULL), ZC_ERR_INPUT, "NULL");
    FAILS(zc_grad_commit(engine, 1, NULL), ZC_ERR_USAGE, "not open");
    FAILS(zc_grad_put(engine, TOY_FROZEN, values, ZC_F32, NULL), ZC_ERR_USAGE, "frozen");
    FAILS(zc_grad_put(engine, -1, values, ZC_F32, NULL), ZC_ERR_INPUT, "no tensor -1");
    FAILS(zc_grad_put(engine, 1, values, ZC_I64, NULL), ZC_ERR_INPUT, "fp32, bf16 or fp16");
    FAILS(zc_tensor_read(engine, 1, ZC_WEIGHTS, values, 2), ZC_ERR_INPUT, "has 1 elements, not 2");
    FAILS(zc_tensor_read(engine, 1, ZC_SECOND_MOMENT, values, 1), ZC_ERR_USAGE, "no such moment");
    FAILS(zc_tensor_write(engine, 1, (zc_tensor_part)9, values, 1), ZC_ERR_INPUT, "does not take");
    FAILS(zc_tensor_find(engine, "nothing\033", &(int){0}), ZC_ERR_INPUT, "named nothing?");
    FAILS(zc_set_lr(engine, 0, NAN), ZC_ERR_INPUT, "finite");
    FAILS(zc_set_lr(engine, 2, 1), ZC_ERR_INPUT, "no group 2");
    FAILS(zc_step(engine, &(zc_step_report){0}, NULL), ZC_ERR_INPUT, "sizeof");
    FAILS(zc_broadcast(me->world, values, 1, 2), ZC_ERR_INPUT, "root is 2");

    OK(zc_acquire(engine, 3, NULL));
    FAILS(zc_step(engine, NULL, NULL), ZC_ERR_USAGE, "h.1 is still acquired");
    FAILS(zc_tensor_write(engine, 1, ZC_WEIGHTS, values, 1), ZC_ERR_USAGE, "h.1 is still acquired");
    OK(zc_release(engine, 3, NULL));
    OK(zc_grad_open(engine, 1, &grad, NULL));
    FAILS(zc_grad_open(engine, 1, &grad, NULL), ZC_ERR_USAGE, "already open");
    FAILS(zc_step(engine, NULL, NULL), ZC_ERR_USAGE, "scalar is still open");
    *(float *)grad = 3;
    OK(zc_grad_commit(engine, 1, NULL));
    FAILS(zc_grad_put(engine, 1, values, ZC_F32, NULL), ZC_ERR_USAGE, "two gradients");

    zc_step_report report = {.size = sizeof report};
    OK(zc_step(engine, &report, NULL));
    EXPECT(report.steps == 1 && report.grad_norm == 6);
}

TEST(calls_out_of_order_fail_and_lose_nothing) {
    run_job(2, calls_out_of_order, NULL);
}

TEST(a_bad_model_is_refused) {
    zc_model *model = toy_model(&plain);
    zc_tensor_spec spec = {.size = sizeof spec, .name = "table"};
    assert_int_equal(zc_model_add_tensor(model, &spec, NULL), ZC_ERR_INPUT);
    assert_mentions(zc_last_error(), "already has a tensor named table");
    spec = (zc_tensor_spec){.size = sizeof spec, .name = "huge", .dims = 2, .shape = {1LL << 40, 1LL << 40}};
    assert_int_equal(zc_model_add_tensor(model, &spec, NULL), ZC_ERR_INPUT);
    assert_mentions(zc_last_error(), "limit");
    assert_int_equal(zc_model_tie(model, "use", TOY_UNITS, 0, NULL), ZC_ERR_INPUT);
    assert_mentions(zc_last_error(), "has 5 units");
    zc_model_destroy(&model);
}

/* The last rank has the odd config, and perhaps one more tensor, of `extra` elements on the others. */
static void refuse_engine(const test_rank *me, const char *odd, int extra, zc_status status, const char *words) {
    bool last = me->rank == me->ranks - 1;
    zc_config *config;
    zc_engine *engine;
    zc_model *model = toy_model(&plain);
    OK(zc_config_parse(last ? odd : "{}", &config));
    zc_tensor_spec spec = {.size = sizeof spec, .name = "extra", .dims = 1, .shape = {last ? 5 : extra}};
    if (extra > 0 || (extra < 0 && last))
        OK(zc_model_add_tensor(model, &spec, NULL));
    zc_status found = zc_engine_new(me->world, config, model, &engine);
    zc_model_destroy(&model);
    zc_config_destroy(&config);
    FAILS(found, status, words);
    EXPECT(engine == NULL);
}

static void differ(test_rank *me) {
    refuse_engine(me, "gradient_clipping: 2", 0, ZC_ERR_INPUT, "rank 2 has \"gradient_clipping\": 2");
    refuse_engine(me, "{}", 6, ZC_ERR_INPUT, "extra with 5 elements");
    refuse_engine(me, "{}", -1, ZC_ERR_INPUT, "rank 2 has 14 tensors, and rank 0 has 13");
    refuse_engine(me, "zero_optimization.stage: 7", 0, ZC_ERR_INPUT, "stage is 7");
    refuse_engine(me, "zerocast.memory_limit: '1KiB'", 0, ZC_ERR_MEMORY, "memory_limit is 1.0 KiB");
    toy_engine(me, "{}");
}

TEST(ranks_that_differ_all_get_the_error_and_may_try_again) {
    run_job(3, differ, NULL);
}

static void other_calls(test_rank *me) {
    zc_engine *engine = toy_engine(me, "{}");
    FAILS(me->rank ? zc_barrier(me->world) : zc_step(engine, NULL, NULL), ZC_ERR_USAGE,
          "rank 0 called zc_step while rank 1 called zc_barrier");
    FAILS(zc_acquire(engine, 0, NULL), ZC_ERR_USAGE, "in one order");
    FAILS(zc_engine_destroy(&engine), ZC_ERR_USAGE, "in one order");
    FAILS(zc_world_leave(&me->world), ZC_ERR_USAGE, "in one order");
}

static void other_rates(test_rank *me) {
    zc_engine *engine = toy_engine(me, "{}");
    OK(zc_set_lr(engine, 0, me->rank));
    FAILS(zc_step(engine, NULL, NULL), ZC_ERR_USAGE, "learning rates");
    zc_world_leave(&me->world);
}

static void other_counts(test_rank *me) {
    float values[2] = {0};
    FAILS(zc_all_reduce(me->world, values, 1 + (size_t)me->rank, ZC_F32, ZC_SUM), ZC_ERR_USAGE, "different counts");
    zc_world_leave(&me->world);
}

TEST(collective_calls_that_differ_name_both_ranks) {
    run_job(2, other_calls, NULL);
    run_job(2, other_rates, NULL);
    run_job(2, other_counts, NULL);
}

/* Two ranks lag equally, and three wait. */
static void dawdles(test_rank *me) {
    static _Atomic int waiter;
    bool lags = me->rank >= 3;
    waiter = -1;
    zc_engine *engine = toy_engine(me, "zerocast: {op_timeout_s: 2, bucket_buffers: 1}, zero_optimization.stage: 2");
    for (int unit = TOY_UNITS - 1; unit >= 0; unit--) {
        OK(zc_acquire(engine, unit, NULL));
        if (lags || unit < TOY_UNITS - 1)
            break;
        OK(zc_grad_put(engine, TOY_TIED, (float[TOY_LARGEST]){0}, ZC_F32, NULL));
    }
    while (lags && !zc_fault_raised(&me->world->fault))
        usleep(1000);
    FAILS(zc_barrier(me->world), ZC_ERR_TIMEOUT,
          "rank 3 has not joined the reduction of head in step 1; its caller last acquired head; rank ");
    const char *rest = strrchr(zc_last_error(), ';');
    int named = (unsigned char)rest[strlen("; rank ")], before = atomic_exchange(&waiter, named);
    EXPECT((before == -1 || before == named) && strstr(rest, "waited 2 s (zerocast.op_timeout_s) in zc_barrier"));
    zc_world_leave(&me->world);
}

TEST(a_wait_past_its_deadline_names_the_rank_that_lags) {
    run_job(5, dawdles, NULL);
}

static void gives_up(test_rank *me) {
    zc_engine *engine =
        toy_engine(me, "zero_optimization: {stage: 3, param_persistence_threshold: 0}, zerocast.shortcuts: false");
    zc_status status = zc_acquire(engine, 0, NULL);
    if (me->rank == 1)
        zc_world_abort(me->world, "no more data");
    FAILS(status == ZC_OK ? zc_barrier(me->world) : status, ZC_ERR_PEER, "rank 1 gave up: no more data");
    zc_world_leave(&me->world);
}

TEST(a_host_that_gives_up_tells_all_ranks_why) {
    run_job(4, gives_up, NULL);
}

static zc_status join(zc_world_options options) {
    zc_world *world;
    options.size = sizeof options;
    zc_status status = zc_world_join(&options, &world);
    zc_world_leave(&world);
    return status;
}

TEST(joining_refuses_a_bad_place_and_names_missing_ranks) {
    assert_int_equal(join((zc_world_options){.rank = 2, .world_size = 2}), ZC_ERR_INPUT);
    assert_int_equal(join((zc_world_options){.world_size = 4, .local_size = 2}), ZC_ERR_INPUT);
    assert_mentions(zc_last_error(), "MASTER_ADDR");
    int holder, port = hold_free_port(&holder);
    zc_world_options options = {.world_size = 3, .address = "127.0.0.1", .port = port, .op_timeout_s = 0.1};
    assert_int_equal(join(options), ZC_ERR_TIMEOUT);
    assert_mentions(zc_last_error(), ": 1, 2");
    options.rank = 1;
    assert_int_equal(join(options), ZC_ERR_TIMEOUT);
    assert_mentions(zc_last_error(), "for rank 0");
    close(holder);
    setenv("WORLD_SIZE", "two", 1);
    assert_int_equal(join((zc_world_options){0}), ZC_ERR_INPUT);
    assert_mentions(zc_last_error(), "WORLD_SIZE is \"two\"");
    unsetenv("WORLD_SIZE");
}

TEST(messages_use_a_bindings_names_for_calls) {
    zc_world *world;
    zc_world_options options = {sizeof options, .world_size = 1, .call_names = "zc_step=a\n\nzc_broadcast\n"};
    assert_int_equal(zc_world_join(&options, &world), ZC_ERR_INPUT);
    assert_mentions(zc_last_error(), "the line \"zc_broadcast\"");
    options.call_names = "zc_step=trainer.step\nzc_collective_begin=trainer.reduce\nzc_barrier=trainer.wait";
    assert_int_equal(zc_world_join(&options, &world), ZC_OK);
    assert_int_equal(zc_collective_begin(world, NULL, 0, NULL), ZC_OK);
    assert_int_equal(zc_barrier(world), ZC_ERR_USAGE);
    assert_mentions(zc_last_error(), "trainer.wait was called between");
    assert_int_equal(zc_collective_end(world, NULL), ZC_OK);
    zc_world_leave(&world);
}

SUITE(T(calls_out_of_order_fail_and_lose_nothing), T(a_bad_model_is_refused),
      T(ranks_that_differ_all_get_the_error_and_may_try_again), T(collective_calls_that_differ_name_both_ranks),
      T(a_wait_past_its_deadline_names_the_rank_that_lags), T(a_host_that_gives_up_tells_all_ranks_why),
      T(joining_refuses_a_bad_place_and_names_missing_ranks), T(messages_use_a_bindings_names_for_calls))
