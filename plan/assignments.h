/* Who updates what, for an optimizer that needs whole tensors.
 *
 * Weights, sums and momentum stay in flat shards. For the update, each such tensor is assigned to one rank of its
 * pipeline stage. Muon treats the matrices of a stack apart, so each of those is assigned by itself. They travel in
 * rounds. A rank has two sets of buffers, which the rounds use in turn, so that it works on one round while the last
 * leaves and the next arrives. A set has room for the rank's shards of the round, and for the wholes that it owns. */
#pragma once

#include "plan/muon.h"
#include "plan/plan.h"

/* Once the buckets are cut. */
zc_status zc_plan_assign(zc_plan *plan);
void zc_assignments_free(zc_assignments *assignments);
/* With ZC_UPDATE_DEFAULT resolved. It stays that under any optimizer but Muon. */
zc_update zc_plan_update_of(const zc_plan *plan, int tensor);

static inline bool zc_plan_has_muon(const zc_plan *plan) {
    return plan->settings->optimizer.kind == ZC_OPT_MUON;
}

/* What travels: Muon's direction in bf16; or for the caller the gradient and the master weights, in fp32. */
static inline zc_dtype zc_whole_dtype(const zc_plan *plan) {
    return zc_plan_has_muon(plan) ? ZC_BF16 : ZC_F32;
}

static inline size_t zc_whole_arrays(const zc_plan *plan) {
    return zc_plan_has_muon(plan) ? 1 : 2;
}

/* Whether a GPU rank's caller gets its tensors in host memory. */
static inline bool zc_wholes_go_to_host(const zc_plan *plan) {
    return plan->on_gpu && plan->model->tensor_optimizer && plan->settings->offload_optimizer.tier != ZC_TIER_DEVICE;
}

static inline const zc_stage_rounds *zc_plan_rounds(const zc_plan *plan) {
    return &plan->assignments.stages[plan->pipe_stage];
}

static inline size_t zc_whole_count(const zc_assignment *its) {
    return its->count * (size_t)its->slice_count;
}

/* Of one array, in whole blocks. */
static inline size_t zc_whole_bytes(const zc_plan *plan, size_t count) {
    return zc_bytes_of(zc_whole_dtype(plan), zc_round_up(count, ZC_BLOCK));
}

/* Slices arrive one after another. Unless that is the global order, the owner has each array a second time. */
static inline bool zc_whole_is_interleaved(const zc_plan *plan, const zc_assignment *its) {
    zc_slicing slicing = zc_plan_slicing(plan, its->tensor);
    return its->slice_count > 1 && (slicing.sections > 1 || slicing.row < its->count);
}

static inline size_t zc_owners_bytes(const zc_plan *plan, const zc_assignment *its) {
    return zc_whole_arrays(plan) * (1 + zc_whole_is_interleaved(plan, its)) * zc_whole_bytes(plan, zc_whole_count(its));
}

static inline zc_muon_shape zc_plan_muon_shape(const zc_plan *plan, int tensor) {
    zc_tensor_spec spec = zc_plan_global_spec(plan, tensor);
    return zc_muon_shape_of(spec.dims, spec.shape);
}

/* What `rank` has of an assignment, out of its `range` of the tensor: its shard, or what it owns of that. `first`
 * counts from the start of the assignment in the rank's slice, and `at` from the start of the shard. */
zc_slice zc_assignment_overlap(const zc_plan *plan, const zc_assignment *its, int rank, zc_slice range);
/* The assignment that takes its owner the most memory on this stage, and those bytes; NULL if there is none. */
const zc_assignment *zc_plan_largest_assignment(const zc_plan *plan, uint64_t *bytes);
