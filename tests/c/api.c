/* What the calls of zerocast.h do, beyond plain training. */
#include <dirent.h>
#include <math.h>
#include <stdlib.h>

#include "base/dtype.h"
#include "tests/support/suite.h"
#include "tests/support/toy.h"

enum { MATRIX = 2, MATRIX_COUNT = 5000 };

static const toy_run plain;
static const char *const layouts[] = {"zero_optimization.stage: 0, bf16.enabled: true",
                                      "zero_optimization.stage: 1, zerocast: {shortcuts: false, reproducible: true}",
                                      "zero_optimization.stage: 2, fp16: {enabled: true, loss_scale: 64}",
                                      "zero_optimization: {stage: 3, param_persistence_threshold: 0}, "
                                      "zerocast.shortcuts: false, bf16.enabled: true"};

static void one_step(const test_rank *me, zc_engine *engine, zc_step_report *report) {
    toy_backward(&plain, me, engine, 0, me->rank);
    OK(zc_step(engine, report, NULL));
}

static float weight_at(zc_engine *engine, int tensor, size_t index) {
    zc_engine_info info = {.size = sizeof info};
    const void *weights;
    OK(zc_engine_describe(engine, &info));
    OK(zc_acquire(engine, toy_tensors[tensor].unit, NULL));
    OK(zc_weights(engine, tensor, &weights));
    float weight = zc_load(weights, info.dtype, index);
    OK(zc_release(engine, toy_tensors[tensor].unit, NULL));
    return weight;
}

static void describes(test_rank *me) {
    zc_world_info place = {.size = sizeof place};
    OK(zc_world_describe(me->world, &place));
    EXPECT(place.rank == me->rank && place.world_size == 3 && place.local_rank == me->rank && place.local_size == 3);
    EXPECT(strcmp(place.address, "127.0.0.1") == 0 && place.port > 0 && place.dropped_messages == 0);

    zc_engine *engine =
        toy_engine(me, "train_batch_size: 12, gradient_accumulation_steps: 2, zero_optimization.stage: 2");
    zc_engine_info info = {.size = sizeof info};
    OK(zc_engine_describe(engine, &info));
    EXPECT(info.zero_stage == 2 && strcmp(info.backend, "cpu/shm") == 0 && info.micro_batch_size == 2);
    EXPECT(info.tensor_count == TOY_TENSORS && strstr(info.config, "\"train_batch_size\": 12"));
    EXPECT(zc_backward_seed(engine) == 1.0 / 6);
    int tensor;
    zc_tensor_spec spec = {.size = sizeof spec};
    OK(zc_tensor_find(engine, "h.0.a.frozen", &tensor));
    OK(zc_tensor_describe(engine, tensor, &spec));
    EXPECT(tensor == TOY_FROZEN && spec.frozen && spec.shape[0] == 700);

    /* A caller built against an older, shorter struct. */
    zc_engine_info older = {.size = offsetof(zc_engine_info, backend), .tensor_count = -1};
    OK(zc_engine_describe(engine, &older));
    EXPECT(older.zero_stage == 2 && older.tensor_count == -1);
}

TEST(a_host_can_read_back_its_place_and_its_engine) {
    run_job(3, describes, NULL);
}

static void shares_metrics(test_rank *me) {
    double values[] = {me->rank + 1, -me->rank};
    OK(zc_all_reduce(me->world, values, 2, ZC_F64, ZC_SUM));
    EXPECT(values[0] == 6 && values[1] == -3);
    int64_t largest = me->rank;
    OK(zc_all_reduce(me->world, &largest, 1, ZC_I64, ZC_MAX));
    char word[8] = "";
    if (me->rank == 1)
        snprintf(word, sizeof word, "hello");
    OK(zc_broadcast(me->world, word, sizeof word, 1));
    OK(zc_broadcast(me->world, NULL, 0, 0));
    OK(zc_barrier(me->world));
    EXPECT(largest == 2 && strcmp(word, "hello") == 0);
}

TEST(a_host_has_collectives_for_its_metrics) {
    run_job(3, shares_metrics, NULL);
}

static void writes(test_rank *me) {
    for (size_t i = 0; i < ZC_COUNT_OF(layouts); i++) {
        zc_engine *engine = toy_engine(me, layouts[i]);
        static const int tensors[] = {MATRIX, TOY_FROZEN, TOY_TIED};
        float values[TOY_LARGEST], back[TOY_LARGEST];
        for (size_t j = 0; j < TOY_LARGEST; j++)
            values[j] = (float)(j % 200);
        for (size_t j = 0; j < ZC_COUNT_OF(tensors); j++) {
            size_t count = toy_tensors[tensors[j]].count;
            EXPECT(weight_at(engine, tensors[j], 1) != 1);
            OK(zc_tensor_write(engine, tensors[j], ZC_WEIGHTS, values, count));
            OK(zc_tensor_read(engine, tensors[j] % TOY_TIED, ZC_WEIGHTS, back, count));
            for (size_t k = 0; k < count; k += 99)
                EXPECT(back[k] == values[k] && weight_at(engine, tensors[j], k) == values[k]);
        }
        OK(zc_tensor_write(engine, MATRIX, ZC_SECOND_MOMENT, values, MATRIX_COUNT));
        OK(zc_tensor_read(engine, MATRIX, ZC_SECOND_MOMENT, back, MATRIX_COUNT));
        EXPECT(back[1] == 1 && back[MATRIX_COUNT - 1] == 199);
        zc_step_report report = {.size = sizeof report};
        float grad[1000] = {3, [999] = 4};
        OK(zc_grad_put(engine, TOY_TIED, values, ZC_F32, NULL));
        OK(zc_tensor_write(engine, 0, ZC_GRADIENT, grad, 1000));
        OK(zc_step(engine, &report, NULL));
        EXPECT(report.grad_norm == 5);
        OK(zc_engine_destroy(&engine));
    }
}

TEST(written_tensors_reach_every_rank) {
    run_job(3, writes, NULL);
}

static void zeroes(test_rank *me) {
    zc_engine *engines[] = {toy_engine(me, me->context), toy_engine(me, me->context)};
    toy_backward(&plain, me, engines[0], 5, me->rank);
    OK(zc_step(engines[0], NULL, NULL));
    toy_backward(&plain, me, engines[0], 6, me->rank);
    OK(zc_zero_grads(engines[0], NULL));
    zc_step_report reports[] = {{.size = sizeof reports[0]}, {.size = sizeof reports[0]}};
    for (int i = 0; i < 4; i++)
        one_step(me, engines[i % 2], &reports[i % 2]);
    EXPECT(reports[0].boundary && reports[0].steps == 1 && reports[0].grad_norm == reports[1].grad_norm);
    EXPECT(weight_at(engines[0], MATRIX, 7) == weight_at(engines[1], MATRIX, 7));
}

TEST(zeroing_the_gradients_starts_the_window_again) {
    run_job(2, zeroes, "gradient_accumulation_steps: 2, zero_optimization.stage: 1");
    run_job(2, zeroes, "gradient_accumulation_steps: 2, zero_optimization.stage: 3, zerocast.reproducible: true");
}

static void sets_rates(test_rank *me) {
    zc_engine *engine = toy_engine(me, "zero_optimization.stage: 2");
    zc_step_report report = {.size = sizeof report};
    double lr;
    OK(zc_get_lr(engine, 1, &lr));
    EXPECT(lr == TOY_GROUP_LR);
    float still = weight_at(engine, MATRIX, 0), moving = weight_at(engine, 1, 0);
    OK(zc_set_lr(engine, 0, 0));
    for (int i = 0; i < 2; i++)
        one_step(me, engine, &report);
    EXPECT(report.lr == 0 && weight_at(engine, MATRIX, 0) == still && weight_at(engine, 1, 0) != moving);

    engine = toy_engine(me, "scheduler: {type: 'WarmupLR', params: {warmup_max_lr: [1, 2], warmup_num_steps: 4, "
                            "warmup_type: 'linear'}}");
    static const double expected[] = {0, 0, 0.25, 0.5};
    for (size_t i = 0; i < ZC_COUNT_OF(expected); i++) {
        OK(zc_get_lr(engine, 1, &lr));
        one_step(me, engine, &report);
        EXPECT(report.lr == expected[i] && lr == 2 * expected[i]);
    }
}

TEST(rates_follow_the_host_or_the_schedule) {
    run_job(2, sets_rates, NULL);
}

static zc_status poisoned_step(const test_rank *me, zc_engine *engine, float poison, zc_step_report *report) {
    toy_backward(&plain, me, engine, 0, me->rank);
    float grad[300] = {[299] = poison};
    if (me->rank == 1)
        OK(zc_grad_put(engine, TOY_UNUSED, grad, ZC_F32, NULL));
    return zc_step(engine, report, NULL);
}

static void skips(test_rank *me) {
    zc_step_report report = {.size = sizeof report};
    for (size_t i = 0; i < ZC_COUNT_OF(layouts); i++) {
        zc_engine *engine = toy_engine(me, layouts[i]), *twin = toy_engine(me, layouts[i]);
        OK(poisoned_step(me, engine, i % 2 ? NAN : -INFINITY, &report));
        EXPECT(report.skipped && report.skipped_steps == 1 && report.steps == 1);
        one_step(me, twin, NULL);
        one_step(me, engine, &report);
        EXPECT(!report.skipped && weight_at(engine, MATRIX, 3) == weight_at(twin, MATRIX, 3));
    }
    zc_engine *engine =
        toy_engine(me, "fp16: {enabled: true, initial_scale_power: 4, hysteresis: 1}, zero_optimization.stage: 1");
    OK(poisoned_step(me, engine, 70000, &report));
    EXPECT(report.skipped && report.loss_scale == 8 && zc_backward_seed(engine) == 8.0 / me->ranks);

    engine = toy_engine(me, "zerocast.max_skipped_steps: 2");
    OK(poisoned_step(me, engine, NAN, &report));
    FAILS(poisoned_step(me, engine, NAN, &report), ZC_ERR_NUMERIC, "2 steps in a row");
    FAILS(zc_world_leave(&me->world), ZC_ERR_NUMERIC, "2 steps in a row");
}

TEST(one_ranks_overflow_makes_all_skip) {
    run_job(3, skips, NULL);
}

static void evaluates(test_rank *me) {
    zc_engine *engine = toy_engine(me, "optimizer.type: 'none', zerocast.shortcuts: false, "
                                       "zero_optimization: {stage: 3, param_persistence_threshold: 0}");
    zc_memory memory = {.size = sizeof memory};
    OK(zc_engine_memory(engine, &memory));
    EXPECT(memory.parameters > 0 && memory.gradients == 0 && memory.optimizer == 0);
    /* One rank alone: the others lend their shards while they wait. */
    for (int tensor = 0; me->rank == 1 && tensor < TOY_UNUSED; tensor++) {
        float expected;
        size_t last = toy_tensors[tensor].count - 1;
        toy_initialize(&(uint64_t){0}, tensor, last, 1, &expected);
        EXPECT(weight_at(engine, tensor, last) == expected);
    }
    OK(zc_barrier(me->world));
    FAILS(zc_step(engine, NULL, NULL), ZC_ERR_USAGE, "evaluation only");
    FAILS(zc_grad_put(engine, 1, &(float){0}, ZC_F32, NULL), ZC_ERR_USAGE, "evaluation only");
}

TEST(an_engine_without_an_optimizer_evaluates) {
    run_job(2, evaluates, NULL);
}

static void steps_by_hand(test_rank *me) {
    zc_engine *engine = toy_engine(me, "gradient_accumulation_steps: 2, managed_gradient_accumulation: false");
    zc_engine *managed = toy_engine(me, "gradient_accumulation_steps: 2");
    zc_step_report report = {.size = sizeof report}, expected = report;
    toy_backward(&plain, me, engine, 0, me->rank);
    one_step(me, engine, &report);
    for (int i = 0; i < 2; i++)
        one_step(me, managed, &expected);
    EXPECT(report.boundary && fabs(report.grad_norm / expected.grad_norm - 1) < 1e-6);
}

TEST(a_host_may_manage_accumulation_itself) {
    run_job(2, steps_by_hand, NULL);
}

typedef struct usage {
    long pages, threads, descriptors;
} usage;

static long count_entries(const char *path) {
    long count = 0;
    DIR *folder = opendir(path);
    while (folder && readdir(folder))
        count++;
    if (folder)
        closedir(folder);
    return count;
}

static usage current_usage(void) {
    char line[128] = "0 0";
    FILE *file = fopen("/proc/self/statm", "re");
    if (!file || !fgets(line, sizeof line, file))
        abort();
    fclose(file);
    return (usage){strtol(strchr(line, ' '), NULL, 10), count_entries("/proc/self/task"),
                   count_entries("/proc/self/fd")};
}

static void churns(test_rank *me) {
    enum { WARM_UP = 12, ENGINES = 50 };
    usage *marks = me->context;
    for (int i = 1; i <= WARM_UP + ENGINES; i++) {
        zc_engine *engine = toy_engine(me, layouts[i % 4]);
        one_step(me, engine, NULL);
        OK(zc_engine_destroy(&engine));
        OK(zc_barrier(me->world));
        if (me->rank == 0 && (i == WARM_UP || i == WARM_UP + ENGINES))
            marks[i > WARM_UP] = current_usage();
        OK(zc_barrier(me->world));
    }
}

TEST(fifty_engines_leave_memory_threads_and_descriptors_flat) {
    usage marks[2] = {{0}};
    run_job(2, churns, marks);
    assert_int_equal(marks[1].threads, marks[0].threads);
    assert_int_equal(marks[1].descriptors, marks[0].descriptors);
    /* Sanitizers keep freed memory, and check for leaks themselves. */
#if !defined(__SANITIZE_ADDRESS__) && !defined(__SANITIZE_THREAD__)
    assert_true(marks[1].pages - marks[0].pages < 128);
#endif
    long descriptors = current_usage().descriptors;
    for (int i = 0; i < 5; i++)
        run_job(3, shares_metrics, NULL);
    assert_int_equal(current_usage().descriptors, descriptors);
}

SUITE(T(a_host_can_read_back_its_place_and_its_engine), T(a_host_has_collectives_for_its_metrics),
      T(written_tensors_reach_every_rank), T(zeroing_the_gradients_starts_the_window_again),
      T(rates_follow_the_host_or_the_schedule), T(one_ranks_overflow_makes_all_skip),
      T(an_engine_without_an_optimizer_evaluates), T(a_host_may_manage_accumulation_itself),
      T(fifty_engines_leave_memory_threads_and_descriptors_flat))
