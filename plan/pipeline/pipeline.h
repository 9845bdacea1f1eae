/* A pipeline as data: which stage has which layers, which of them are computed twice, and what each stage does in
 * which order. All replicas of a stage have one list. Without a pipeline, there is one stage. */
#pragma once

#include "conf/settings.h"
#include "plan/model.h"

enum { ZC_MAX_LAYERS = 4096, ZC_MAX_PASSES = 1 << 22, ZC_NOT_RECOMPUTED = -1 };

typedef struct zc_pipe_layer {
    int part;                         /* a run of layers, which stage `part % stages` has */
    int run_start;                    /* the first of the layers that are recomputed with it */
    uint64_t input_bytes, kept_bytes; /* of a micro-batch */
} zc_pipe_layer;

typedef struct zc_pipeline {
    zc_pipe_schedule schedule;
    int stages, chunks, layer_count;
    bool offloads_inputs;
    zc_pipe_layer *layers;
} zc_pipeline;

static inline int zc_pipeline_stage(const zc_pipeline *pipeline, int layer) {
    return pipeline->layers[layer].part % pipeline->stages;
}

/* split.c. The caller frees `layers`. Nothing is recomputed yet. */
zc_status zc_pipeline_split(const zc_settings *settings, const zc_model *model, zc_pipeline *pipeline);
/* recompute.c. `rooms` has the bytes that each stage can spare for activations. */
zc_status zc_pipeline_choose_recomputed(zc_pipeline *pipeline, const zc_settings *settings, const zc_model *model,
                                        const uint64_t *rooms);

typedef enum zc_action_kind {
    ZC_DO_GATHER,
    ZC_DO_PASS,
    ZC_DO_REDUCE,
    ZC_DO_RELEASE,
    ZC_DO_SEND, /* these two move a layer's input, or the gradient of that */
    ZC_DO_RECEIVE
} zc_action_kind;

typedef struct zc_action {
    zc_action_kind kind;
    zc_pass_kind pass; /* of a transfer: ZC_FORWARD or ZC_BACKWARD */
    int layer, micro_batch;
    bool keeps, replays;
    bool holds_input; /* for a replay */
    bool discards;    /* its output, which the next layer has had already */
} zc_action;

typedef struct zc_lists {
    int micro_batches;
    bool trains;
    zc_action *actions;
    size_t *starts; /* of each stage's list, and then the end */
} zc_lists;

/* order.c: a stage's passes over whole parts, in their order, and when each starts in theory. */
typedef struct zc_turn {
    zc_pass_kind pass;
    int part, micro_batch;
    int start, end; /* forward, and each half of backward, take 1 */
} zc_turn;

/* Each stage has `*count` turns, one stage after another. The caller frees them. */
zc_status zc_pipeline_order(const zc_pipeline *pipeline, int micro_batches, bool trains, zc_turn **turns,
                            size_t *count);

/* lists.c. The caller frees them, also on failure. */
zc_status zc_lists_make(const zc_pipeline *pipeline, int micro_batches, bool trains, zc_lists *lists);
void zc_lists_free(zc_lists *lists);

/* The stage on the other end of a transfer. */
static inline int zc_action_peer(const zc_pipeline *pipeline, const zc_action *action) {
    bool towards_later = (action->kind == ZC_DO_SEND) == (action->pass == ZC_FORWARD);
    return zc_pipeline_stage(pipeline, action->layer - !towards_later);
}

/* check.c. It proves that all lists finish with unbuffered sends, even if every pass waits for its stream; that each
 * pass has its inputs and weights; and that gradients are reduced in rising order. `peaks` gets each stage's bytes. */
zc_status zc_lists_check(const zc_pipeline *pipeline, const zc_lists *lists, uint64_t *peaks);
/* Idle over useful time, if a part's forward, input and weight passes take these times, and transfers none. */
zc_status zc_lists_idle_share(const zc_pipeline *pipeline, const zc_lists *lists, const double times[3], double *share);
/* Makes, checks and frees the lists. */
zc_status zc_pipeline_measure(const zc_pipeline *pipeline, int micro_batches, bool trains, uint64_t *peaks);
