/* A whole recovery among threads, so that the sanitizers see it. test_recovery.py has those with real losses. */
#include "tests/support/suite.h"
#include "tests/support/toy.h"

enum { RANKS = 4, STEPS = 4, MATRIX = 2, NOBODY = -1 };

typedef struct outcome {
    int leaver, last_size;
    float weights[TOY_LARGEST];
} outcome;

static void trains(test_rank *me) {
    static const toy_run plain;
    outcome *found = me->context;
    float weights[TOY_LARGEST];
    zc_engine *engine =
        toy_engine(me, "train_batch_size: 4, train_micro_batch_size_per_gpu: 1, "
                       "zero_optimization.stage: 3, zerocast: {recovery: 'shrink', reproducible: true}");
    zc_engine_info info = {sizeof info};
    for (int step = 0; step < STEPS; step++) {
        zc_step_report report = {sizeof report};
        zc_recovery recovery = {sizeof recovery};
        OK(step == 1 && me->rank == found->leaver ? zc_hand_over(me->world) : ZC_OK);
        OK(zc_engine_describe(engine, &info));
        for (int micro_batch = info.replica; micro_batch < RANKS; micro_batch += info.replicas) {
            toy_backward(&plain, me, engine, step, micro_batch);
            OK(zc_step(engine, &report, NULL));
        }
        if (!report.regroups)
            continue;
        OK(zc_recover(&engine, &recovery));
        EXPECT(recovery.has_left == (me->rank == found->leaver));
        if (recovery.has_left)
            return;
        EXPECT(recovery.steps == 2 && !recovery.repeated_steps && !recovery.checkpoint);
    }
    OK(zc_tensor_read(engine, MATRIX, ZC_WEIGHTS, weights, TOY_LARGEST));
    if (info.replica == 0) {
        found->last_size = info.replicas;
        memcpy(found->weights, weights, sizeof weights);
    }
}

TEST(a_rank_hands_over_and_the_others_end_with_the_same_bits) {
    static outcome unbroken = {NOBODY};
    run_job(RANKS, trains, &unbroken);
    for (int node_size = RANKS; node_size >= 2; node_size /= 2) {
        static outcome found;
        found = (outcome){node_size == RANKS ? 0 : 2};
        run_job_on_nodes(RANKS, node_size, trains, &found);
        assert_int_equal(found.last_size, RANKS - 1);
        assert_memory_equal(found.weights, unbroken.weights, sizeof found.weights);
    }
}

SUITE(T(a_rank_hands_over_and_the_others_end_with_the_same_bits))
