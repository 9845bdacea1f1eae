/* The four schedules. All are one pattern: some forward passes to warm up, then a forward and a backward in turn. */
#include <stdlib.h>

#include "base/numbers.h"
#include "plan/pipeline/pipeline.h"

enum { PENDING = -1 };

/* Micro-batches go through the chunks in groups, each as large as the pipeline is deep, or larger. */
static int group_count(const zc_pipeline *pipeline, int micro_batches) {
    return (int)zc_max(1, (size_t)(micro_batches / pipeline->stages));
}

static int group_start(const zc_pipeline *pipeline, int micro_batches, int group) {
    int groups = group_count(pipeline, micro_batches);
    return group * (micro_batches / groups) + (int)zc_min((size_t)group, (size_t)(micro_batches % groups));
}

/* A stage's nth forward or backward pass. */
static zc_turn nth_pass(const zc_pipeline *pipeline, int micro_batches, int stage, zc_pass_kind pass, int n) {
    int group = n / pipeline->chunks / group_start(pipeline, micro_batches, 1);
    while (group_start(pipeline, micro_batches, group + 1) * pipeline->chunks <= n)
        group++;
    int first = group_start(pipeline, micro_batches, group),
        size = group_start(pipeline, micro_batches, group + 1) - first;
    int within = n - first * pipeline->chunks,
        chunk = pass == ZC_FORWARD ? within / size : pipeline->chunks - 1 - within / size;
    return (zc_turn){pass, chunk * pipeline->stages + stage, first + within % size, PENDING, PENDING};
}

static int warm_up(const zc_pipeline *pipeline, int micro_batches, int stage) {
    int later = pipeline->stages - 1 - stage;
    if (pipeline->schedule == ZC_GPIPE)
        return micro_batches;
    return pipeline->chunks > 1 ? 2 * later + (pipeline->chunks - 1) * group_start(pipeline, micro_batches, 1) : later;
}

/* Zero-bubble puts off a stage's weight passes by its own number, to fill the time in which gradients travel back. */
static void order_stage(const zc_pipeline *pipeline, int micro_batches, bool trains, int stage, zc_turn *next) {
    int total = micro_batches * pipeline->chunks, ahead = trains ? warm_up(pipeline, micro_batches, stage) : total;
    bool splits = pipeline->schedule == ZC_ZERO_BUBBLE;
    for (int i = 0; i < total + ahead + stage; i++) {
        int backward = i - ahead, weights = backward - stage;
        if (i < total)
            *next++ = nth_pass(pipeline, micro_batches, stage, ZC_FORWARD, i);
        if (trains && backward >= 0 && backward < total)
            *next++ = nth_pass(pipeline, micro_batches, stage, splits ? ZC_BACKWARD_INPUTS : ZC_BACKWARD, backward);
        if (trains && splits && weights >= 0)
            *next++ = nth_pass(pipeline, micro_batches, stage, ZC_BACKWARD_WEIGHTS, weights);
    }
}

/* `ends` has, for each micro-batch, when each part's forward and then backward pass ends, or 0. */
static bool try_to_start(zc_turn *turn, int free_at, int parts, int *ends) {
    int *forward = ends + (size_t)turn->micro_batch * 2 * (size_t)parts, *backward = forward + parts;
    const int *awaited = turn->pass == ZC_FORWARD ? (turn->part ? &forward[turn->part - 1] : NULL)
                         : turn->part + 1 < parts ? &backward[turn->part + 1]
                                                  : &forward[turn->part];
    if (awaited && !*awaited)
        return false;
    turn->start = awaited && *awaited > free_at ? *awaited : free_at;
    turn->end = turn->start + (turn->pass == ZC_BACKWARD ? 2 : 1);
    if (turn->pass != ZC_BACKWARD_WEIGHTS)
        (turn->pass == ZC_FORWARD ? forward : backward)[turn->part] = turn->end;
    return true;
}

static bool find_times(const zc_pipeline *pipeline, zc_turn *turns, size_t count, int *ends, size_t *done) {
    size_t left = count * (size_t)pipeline->stages;
    for (size_t before = 0; left && left != before;) {
        before = left;
        for (int stage = 0; stage < pipeline->stages; stage++) {
            zc_turn *mine = turns + (size_t)stage * count;
            for (size_t *i = &done[stage]; *i < count && try_to_start(&mine[*i], *i ? mine[*i - 1].end : 0,
                                                                      pipeline->stages * pipeline->chunks, ends);
                 ++*i)
                left--;
        }
    }
    return !left;
}

zc_status zc_pipeline_order(const zc_pipeline *pipeline, int micro_batches, bool trains, zc_turn **turns,
                            size_t *count) {
    size_t stages = (size_t)pipeline->stages, passes = (size_t)micro_batches * (size_t)pipeline->chunks;
    *turns = NULL;
    if (micro_batches < 1 || (size_t)micro_batches * (size_t)pipeline->layer_count > ZC_MAX_PASSES)
        return ZC_FAIL(ZC_ERR_INPUT, "%d micro-batches through %d layers are not 1 to %d passes", micro_batches,
                       pipeline->layer_count, ZC_MAX_PASSES);
    *count = passes * (!trains ? 1 : pipeline->schedule == ZC_ZERO_BUBBLE ? 3 : 2);
    *turns = calloc(*count * stages, sizeof **turns);
    int *ends = calloc(2 * passes * stages, sizeof *ends);
    size_t *done = calloc(stages, sizeof *done);
    zc_status status = *turns && ends && done ? ZC_OK : ZC_NO_MEMORY();
    for (size_t stage = 0; status == ZC_OK && stage < stages; stage++)
        order_stage(pipeline, micro_batches, trains, (int)stage, *turns + stage * *count);
    if (status == ZC_OK && !find_times(pipeline, *turns, *count, ends, done))
        status = ZC_FAIL(ZC_ERR_INPUT, "this schedule cannot finish %d micro-batches on %d stages", micro_batches,
                         pipeline->stages);
    free(ends);
    free(done);
    return status;
}
