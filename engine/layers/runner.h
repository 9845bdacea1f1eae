/* Follows this stage's list on the host's thread, where the layers must run. */
#pragma once

#include "engine/layers/pool.h"

/* A layer's inputs for one micro-batch, or their gradients. */
typedef struct zc_flow {
    zc_bundle bundle; /* first, since the actor knows it by its address */
    zc_block *blocks[ZC_MAX_ACTIVATIONS];
    bool is_on_host, is_in_flight;
    zc_mark arrived;
    struct zc_flow **owner;
} zc_flow;

/* The last layer's outputs are the inputs of one more. */
typedef struct zc_cell {
    zc_flow *flows[2]; /* forward and backward */
    zc_block *kept;
} zc_cell;

struct zc_runner {
    zc_engine *engine;
    zc_lists lists[2]; /* to evaluate, and to train */
    zc_pool pool, pinned;
    zc_cell *cells;
    size_t cell_count;
    int *acquires;
    void *stream;
    double busy_s; /* in this batch's passes */
    /* During a pass. */
    const zc_action *action;
    zc_flow *emitted;
};

static inline zc_cell *zc_cell_at(const zc_runner *runner, int layer, int micro_batch) {
    return &runner->cells[(size_t)micro_batch * ((size_t)runner->engine->model->unit_count + 1) + (size_t)layer];
}

/* flows.c: activations, from the pass that emits them to the last that needs them. */
zc_status zc_flow_new(zc_flow **owner);
void zc_flow_drop(zc_runner *runner, zc_flow **flow);
zc_status zc_flow_announce(const zc_runner *runner, zc_flow **flow, int pipe_stage);
zc_status zc_flow_transfer(zc_runner *runner, const zc_action *action);
/* Has it in device memory, for the work that the host queues next. */
zc_status zc_flow_await(zc_runner *runner, zc_flow *flow);
zc_status zc_flow_offload(zc_runner *runner, zc_flow *flow);

/* passes.c */
zc_status zc_run_pass(zc_runner *runner, const zc_action *action, bool trains);
