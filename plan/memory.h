/* What a plan costs each rank: bytes held, and bytes moved in a step. */
#pragma once

#include "plan/plan.h"

typedef struct zc_footprint {
    uint64_t bytes[ZC_KIND_COUNT][ZC_TIER_COUNT];
    uint64_t by_kind[ZC_KIND_COUNT], by_tier[ZC_TIER_COUNT];
    uint64_t saved; /* against stage 0, buffers aside */
} zc_footprint;

/* Bytes that a rank receives from its peers in one optimizer step. */
typedef struct zc_traffic {
    uint64_t gradients, parameters, activations;
    uint64_t between_nodes; /* the part of all three that comes from other nodes */
} zc_traffic;

/* The last step of planning: gives each bucket its homes, and each arena its size. */
void zc_plan_size_arenas(zc_plan *plan, int pipe_stage);
/* Its two halves that concern offload. */
void zc_plan_assign_homes(zc_plan *plan);
void zc_plan_size_lanes(zc_plan *plan);
zc_footprint zc_plan_footprint(const zc_plan *plan);
zc_traffic zc_plan_traffic(const zc_plan *plan);

/* The squares arena holds a sum for each bucket's gradient, then for LAMB two for each tensor. */
static inline size_t zc_plan_lamb_squares(const zc_plan *plan) {
    return plan->settings->optimizer.kind == ZC_OPT_LAMB ? 2 * (size_t)plan->model->tensor_count : 0;
}

/* The first steps of thrift shrink only what is read ahead from a disk. Later ones halve the other buffers. */
enum { ZC_GENTLE_THRIFT = 2 };

static inline size_t zc_plan_thrifty(const zc_plan *plan, size_t useful) {
    return plan->thrift > ZC_GENTLE_THRIFT ? useful >> (plan->thrift - ZC_GENTLE_THRIFT) : useful;
}
