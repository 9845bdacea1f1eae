#include "actors/rig.h"

zc_shard zc_rig_shard(const zc_rig *rig, const zc_bucket *bucket, zc_part part) {
    const zc_home *home = &bucket->homes[part];
    zc_dtype dtype = zc_plan_dtype(rig->plan, bucket, part);
    bool within_whole = part == ZC_PART_WEIGHTS ? bucket->resident : zc_plan_updates_all(rig->plan);
    size_t own = within_whole ? (size_t)rig->shard * bucket->shard : 0;
    bool copied =
        home->arena && within_whole && rig->plan->ranks > 1 && rig->plan->arenas[home->arena].sharing != ZC_COMMON;
    char *arena = rig->arenas[home->arena];
    return (zc_shard){arena ? zc_element(arena + home->at, dtype, own) : NULL, dtype, copied};
}

void *zc_rig_whole(const zc_rig *rig, const zc_bucket *bucket, zc_shard shard) {
    return (char *)shard.data - (size_t)rig->shard * bucket->shard * zc_dtype_size(shard.dtype);
}

void zc_rig_replicate(const zc_rig *rig, const zc_bucket *bucket, zc_part part) {
    zc_shard shard = zc_rig_shard(rig, bucket, part);
    if (shard.replicated)
        zc_rig_run(rig, (zc_collective){.kind = ZC_ALL_GATHER,
                                        .send = shard.data,
                                        .receive = zc_rig_whole(rig, bucket, shard),
                                        .count = bucket->shard,
                                        .dtype = shard.dtype});
}

/* Each owner sends its slice of a whole tensor to the other replicas, or to all ranks. */
static void spread_slices(const zc_rig *rig, int tensor, void *whole, zc_dtype dtype, bool everywhere) {
    int first = everywhere ? zc_rig_bucket_of(rig, tensor)->pipe_stage * rig->plan->replicas : 0;
    for (int owner = 0; rig->comm->size > 1 && owner < rig->plan->ranks; owner++) {
        zc_slice slice = zc_plan_shard_slice(rig->plan, tensor, owner);
        void *data = zc_element(whole, dtype, slice.first);
        if (slice.count)
            (everywhere ? zc_rig_run_everywhere : zc_rig_run)(rig, (zc_collective){.kind = ZC_BROADCAST,
                                                                                   .send = data,
                                                                                   .receive = data,
                                                                                   .count = slice.count,
                                                                                   .dtype = dtype,
                                                                                   .root = first + owner});
    }
}

static zc_copy own_slice(const zc_rig *rig, const zc_access *access, zc_part part) {
    zc_slice slice = zc_plan_shard_slice(rig->plan, access->tensor, rig->shard);
    void *values = zc_element(access->values, access->dtype, access->is_slice ? 0 : slice.first);
    return (zc_copy){rig->plan->places[access->tensor].bucket, part, slice.at, slice.count, values, access->dtype};
}

void zc_rig_read(zc_rig *rig, const zc_access *access, zc_part part) {
    if (zc_rig_bucket_of(rig, access->tensor)->pipe_stage == rig->plan->pipe_stage)
        zc_lane_copy_out(&rig->lanes[ZC_LANE_UPDATE], own_slice(rig, access, part));
    if (!access->is_slice)
        spread_slices(rig, access->tensor, access->values, access->dtype, part != ZC_PART_SUMS);
}

/* Copies come from the owners too, so they agree even if the hosts' values do not. */
void zc_rig_write(zc_rig *rig, const zc_access *access, zc_part part, bool everywhere) {
    int tensor = access->tensor;
    const zc_bucket *bucket = zc_rig_bucket_of(rig, tensor);
    zc_shard shard = zc_rig_shard(rig, bucket, part);
    if (bucket->pipe_stage != rig->plan->pipe_stage)
        return;
    zc_lane_copy_in(&rig->lanes[ZC_LANE_UPDATE], own_slice(rig, access, part));
    if (shard.replicated && everywhere)
        spread_slices(rig, tensor,
                      zc_element(zc_rig_whole(rig, bucket, shard), shard.dtype, rig->plan->places[tensor].at),
                      shard.dtype, false);
}
