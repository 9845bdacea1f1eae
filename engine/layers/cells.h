/* What is kept while a batch runs: each layer's activations for each micro-batch. */
#pragma once

#include "actors/pipeline_stage.h"
#include "engine/engine.h"
#include "engine/layers/pool.h"

/* A layer's inputs for one micro-batch, or their gradients. */
typedef struct zc_flow {
    zc_bundle bundle; /* first, since the actor knows it by its address */
    zc_block *blocks[ZC_MAX_ACTIVATIONS];
    bool is_on_host, is_in_flight;
    zc_event arrived;
    struct zc_flow **owner;
} zc_flow;

/* The last layer's outputs are the inputs of one more. */
typedef struct zc_cell {
    zc_flow *flows[2]; /* forward and backward */
    zc_block *kept;
} zc_cell;

typedef struct zc_runner {
    zc_engine *engine;
    zc_lists lists[2]; /* to evaluate, and to train */
    zc_pool pool, pinned;
    zc_cell *cells;
    size_t cell_count;
    int *acquires;
    void *stream;
    double busy_s;    /* in this batch's passes */
    zc_flow *emitted; /* by the pass that is running */
} zc_runner;

static inline zc_cell *zc_cell_at(const zc_runner *runner, int layer, int micro_batch) {
    return &runner->cells[(size_t)micro_batch * ((size_t)runner->engine->core.model->unit_count + 1) + (size_t)layer];
}
