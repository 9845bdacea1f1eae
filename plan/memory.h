/* What a plan costs each rank: the bytes that it holds. */
#pragma once

#include "base/work.h"
#include "plan/plan.h"

typedef struct zc_footprint {
    uint64_t bytes[ZC_KIND_COUNT][ZC_TIER_COUNT];
    uint64_t by_kind[ZC_KIND_COUNT], by_tier[ZC_TIER_COUNT];
    uint64_t saved;  /* against stage 0, buffers aside */
    uint64_t images; /* the part of the buffers that is for recovery */
} zc_footprint;

/* The last step of planning: gives each part of each bucket its location, and each arena its size. */
void zc_plan_size_arenas(zc_plan *plan, int pipe_stage);
/* Its two halves that concern offload. */
void zc_plan_locate_parts(zc_plan *plan);
void zc_plan_size_staging(zc_plan *plan);
zc_footprint zc_plan_footprint(const zc_plan *plan);

/* The squares arena. */
typedef struct zc_step_sums {
    zc_totals totals;
    zc_verdict verdict;
    zc_exact_sum squares[]; /* of each reduction's sums, and then for LAMB two for each tensor */
} zc_step_sums;

static inline size_t zc_plan_lamb_squares(const zc_plan *plan) {
    return plan->settings->optimizer.kind == ZC_OPT_LAMB ? 2 * (size_t)plan->model->tensor_count : 0;
}
