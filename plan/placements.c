#include "plan/placements.h"

/* Bytes. Above this, stages 0 and 1 and MiCS reduce every micro-batch, and leave the memory to the activations. */
#define MOST_PARTIAL_SUMS (8ULL << 30)

/* The config's sizes count neighbouring ranks, which have fewer owners of any one slice among them. */
static int owners_among(int64_t ranks, int slices, int owners) {
    int among = (int)zc_max(1, (size_t)(ranks / slices));
    return ranks > 0 && owners % among == 0 ? among : 0;
}

zc_placement zc_placement_for(const zc_plan *plan, int slices, int shards) {
    const zc_settings *settings = plan->settings;
    int owners = plan->stage_ranks / slices,
        mics = settings->zero_stage == 3 ? owners_among(settings->mics_size, slices, owners) : 0;
    shards = shards ? shards : settings->zero_stage == 0 ? 1 : mics ? mics : owners;
    int hpz = owners_among(settings->hpz_size, slices, shards);
    zc_placement placement = {{shards, slices}, {owners / shards, shards * slices}, {owners, slices}};
    placement.hpz_group = (zc_axis){hpz > 1 && hpz < shards ? hpz : 0, slices};
    bool stays_on_rank = settings->zero_stage < 2 || settings->holds_gradients;
    int first = stays_on_rank ? 1 : shards;
    size_t bytes =
        plan->model->elements / (size_t)settings->pipe_stages / (size_t)first * zc_dtype_size(settings->sum_dtype);
    if (first < owners && settings->accumulation > 1 && !settings->reproducible &&
        (settings->holds_gradients || bytes <= MOST_PARTIAL_SUMS)) {
        placement.first_group = (zc_axis){first, slices};
        placement.second_group = stays_on_rank ? placement.owners : placement.replica_group;
    }
    return placement;
}

zc_status zc_plan_find_placement(zc_plan *plan, const zc_tensor_spec *spec, int *index) {
    int slices = zc_plan_axis(plan, spec->axis).size, owners = plan->stage_ranks / slices;
    if (spec->shard_group_size && owners % spec->shard_group_size)
        return ZC_FAIL(ZC_ERR_INPUT, "tensor %s is to be sharded over %d ranks, which does not divide the %d replicas",
                       spec->name, spec->shard_group_size, owners);
    zc_placement wanted = zc_placement_for(plan, slices, spec->shard_group_size);
    for (*index = 0; *index < plan->placement_count; ++*index)
        if (plan->placements[*index].shard_group.size == wanted.shard_group.size &&
            plan->placements[*index].owners.size == owners)
            return ZC_OK;
    if (*index == ZC_MAX_PLACEMENTS)
        return ZC_FAIL(ZC_ERR_INPUT, "with tensor %s, the shard groups have more than %d sizes", spec->name,
                       ZC_MAX_PLACEMENTS);
    plan->placements[plan->placement_count++] = wanted;
    plan->common_weights = false;
    return ZC_OK;
}

static bool uses_axis(const zc_model *model, zc_mesh_axis axis) {
    bool uses = false;
    for (int i = 0; i < model->tensor_count; i++)
        uses |= model->tensors[i].spec.axis == axis;
    return uses;
}

zc_status zc_plan_check_axes(const zc_plan *plan) {
    const zc_degrees *degrees = &plan->settings->degrees;
    if (degrees->tensor > 1 && !uses_axis(plan->model, ZC_AXIS_TENSOR))
        return ZC_FAIL(ZC_ERR_INPUT, "tensor_parallel.autotp_size is %d, but the model splits no tensor on that axis",
                       (int)degrees->tensor);
    if (degrees->expert > 1 && !uses_axis(plan->model, ZC_AXIS_EXPERT))
        return ZC_FAIL(ZC_ERR_INPUT, "expert_parallel.autoep_size is %d, but the model splits no tensor on that axis",
                       (int)degrees->expert);
    if (degrees->sequence > 1 && !(plan->model->promises & ZC_SPLITS_SEQUENCES))
        return ZC_FAIL(ZC_ERR_INPUT,
                       "sequence_parallel_size is %d, but the trainer does not split its sequences; one that does "
                       "promises ZC_SPLITS_SEQUENCES",
                       (int)degrees->sequence);
    return ZC_OK;
}
