/* Pipelines as data: splits, lists, and the checker that judges them. */
#include <math.h>

#include "plan/pipeline/pipeline.h"
#include "tests/support/suite.h"

static zc_pipe_layer layers[256];

static zc_pipeline make_pipeline(zc_pipe_schedule schedule, int stages, int chunks, uint64_t *seed) {
    zc_pipeline pipeline = {schedule, stages, schedule == ZC_INTERLEAVED && stages > 1 ? chunks : 1, .layers = layers};
    for (int part = 0; part < stages * pipeline.chunks; part++) {
        for (int i = 0, length = seed ? 1 + (int)draw_below(seed, 3) : 1; i < length; i++) {
            int layer = pipeline.layer_count++, choice = seed ? (int)draw_below(seed, 4) : 0;
            int run_start = choice == 1 ? layer : choice == 2 && i ? layers[layer - 1].run_start : ZC_NOT_RECOMPUTED;
            layers[layer] = (zc_pipe_layer){part, run_start, 1, 1000};
        }
    }
    return pipeline;
}

TEST(the_checker_passes_every_shape) {
    uint64_t seed = 1, peaks[16];
    for (int round = 0; round < 400; round++) {
        int stages = 1 + (int)draw_below(&seed, 16), chunks = 2 + (int)draw_below(&seed, 3),
            micro_batches = 1 + (int)draw_below(&seed, 64);
        zc_pipeline pipeline = make_pipeline((zc_pipe_schedule)(round % 4), stages, chunks, &seed);
        pipeline.offloads_inputs = round % 3 == 0;
        if (zc_pipeline_measure(&pipeline, micro_batches, round % 5, peaks) != ZC_OK)
            FAIL("schedule %d, %d stages, %d chunks, %d micro-batches: %s", round % 4, stages, chunks, micro_batches,
                 zc_last_error());
        assert_in_range(peaks[0], 1000, 1003 * micro_batches * pipeline.layer_count);
    }
}

static double idle_share(zc_pipe_schedule schedule, int stages, int micro_batches, const double times[3]) {
    zc_pipeline pipeline = make_pipeline(schedule, stages, 2, NULL);
    zc_lists lists;
    double share;
    assert_ok(zc_lists_make(&pipeline, micro_batches, true, &lists));
    assert_ok(zc_lists_idle_share(&pipeline, &lists, times, &share));
    zc_lists_free(&lists);
    return share;
}

/* The lists are made for equal thirds. Only the interleaved one loses a little with other shares. */
TEST(unbuffered_transfers_add_no_idle_time) {
    static const double times[][3] = {{1, 1, 1}, {1, 0.5, 0.5}, {1, 2, 2}};
    for (int p = 2; p <= 8; p *= 2) {
        for (int m = p; m <= 32; m *= 2) {
            for (size_t i = 0; i < ZC_COUNT_OF(times); i++) {
                double bubble = (p - 1.0) / m;
                assert_float_equal(idle_share(ZC_GPIPE, p, m, times[i]), bubble, 1e-6);
                assert_float_equal(idle_share(ZC_ONE_F_ONE_B, p, m, times[i]), bubble, 1e-6);
                assert_float_equal(idle_share(ZC_INTERLEAVED, p, m, times[i]), bubble / 2, i ? 0.04 : 1e-6);
            }
            assert_float_equal(idle_share(ZC_ZERO_BUBBLE, p, m, times[0]), (p - 1.0) / (3 * m), 1e-6);
        }
    }
}

TEST(one_f_one_b_keeps_as_many_micro_batches_as_stages_follow) {
    uint64_t peaks[4];
    for (zc_pipe_schedule schedule = ZC_GPIPE; schedule <= ZC_ONE_F_ONE_B; schedule++) {
        zc_pipeline pipeline = make_pipeline(schedule, 4, 1, NULL);
        assert_ok(zc_pipeline_measure(&pipeline, 9, true, peaks));
        for (int stage = 0; stage < 4; stage++)
            assert_int_equal(peaks[stage] / 1000, schedule == ZC_GPIPE ? 9 : 4 - stage);
    }
}

static void swap(zc_action *a, zc_action *b) {
    zc_action kept = *a;
    *a = *b;
    *b = kept;
}

TEST(the_checker_refuses_broken_lists) {
    uint64_t seed = 2;
    for (zc_pipe_schedule schedule = ZC_GPIPE; schedule <= ZC_ZERO_BUBBLE; schedule++) {
        zc_pipeline pipeline = make_pipeline(schedule, 3, 2, &seed);
        zc_lists lists;
        assert_ok(zc_lists_make(&pipeline, 4, true, &lists));
        for (zc_action *action = lists.actions; action < lists.actions + lists.starts[3]; action++) {
            zc_action sound = *action;
            *action = action[action == lists.actions ? 1 : -1];
            assert_int_equal(zc_lists_check(&pipeline, &lists, NULL), ZC_ERR_INPUT);
            *action = sound;
            action->micro_batch = (action->micro_batch + 1) % 4;
            if (sound.kind != ZC_DO_GATHER && sound.kind != ZC_DO_RELEASE)
                assert_int_equal(zc_lists_check(&pipeline, &lists, NULL), ZC_ERR_INPUT);
            *action = sound;
        }
        assert_ok(zc_lists_check(&pipeline, &lists, NULL));
        zc_lists_free(&lists);
    }
}

/* With buffered sends, that would run. */
TEST(the_checker_refuses_neighbours_that_both_send_first) {
    zc_pipeline pipeline = make_pipeline(ZC_ONE_F_ONE_B, 2, 1, NULL);
    zc_lists lists;
    assert_ok(zc_lists_make(&pipeline, 6, true, &lists));
    zc_action *receive = lists.actions;
    while (receive->kind != ZC_DO_RECEIVE || receive[1].kind != ZC_DO_SEND)
        assert_true(++receive < lists.actions + lists.starts[2] - 1);
    swap(receive, receive + 1);
    assert_int_equal(zc_lists_check(&pipeline, &lists, NULL), ZC_ERR_INPUT);
    assert_mentions(zc_last_error(), "waits for ever");
    zc_lists_free(&lists);
}

/* The plain twin: it tries every split. */
static double best_bottleneck(const double *costs, int count, int parts) {
    double best = INFINITY;
    for (unsigned cuts = 0; cuts < 1U << (count - 1); cuts++) {
        double worst = 0, run = 0;
        for (int i = 0; i < count; run = cuts >> i++ & 1 ? 0 : run)
            worst = fmax(worst, run += costs[i]);
        best = __builtin_popcount(cuts) == parts - 1 ? fmin(best, worst) : best;
    }
    return best;
}

TEST(balancing_finds_the_best_split) {
    uint64_t seed = 3;
    double costs[11];
    int lengths[11];
    for (int round = 0; round < 500; round++) {
        int count = 1 + (int)draw_below(&seed, 11), parts = 1 + (int)draw_below(&seed, (uint64_t)count), end = 0;
        for (int i = 0; i < count; i++)
            costs[i] = draw_below(&seed, 3) ? (double)draw_below(&seed, 100) : 0;
        assert_ok(zc_balance(costs, count, parts, lengths));
        for (int part = 0; part < parts; part++) {
            double run = 0;
            assert_in_range(lengths[part], 1, count - end);
            for (int i = 0; i < lengths[part]; i++)
                run += costs[end++];
            assert_true(run <= best_bottleneck(costs, count, parts));
        }
        assert_int_equal(end, count);
    }
    assert_ok(zc_balance((double[10]){0}, 10, 4, lengths));
    assert_memory_equal(lengths, ((int[]){3, 3, 2, 2}), 4 * sizeof(int));
    assert_int_equal(zc_balance(costs, 2, 3, lengths), ZC_ERR_INPUT);
}

SUITE(T(the_checker_passes_every_shape), T(unbuffered_transfers_add_no_idle_time),
      T(one_f_one_b_keeps_as_many_micro_batches_as_stages_follow), T(the_checker_refuses_broken_lists),
      T(the_checker_refuses_neighbours_that_both_send_first), T(balancing_finds_the_best_split))
