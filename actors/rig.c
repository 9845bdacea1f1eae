#include "actors/rig.h"

static zc_shard shard_in(const zc_rig *rig, const zc_bucket *bucket, zc_arena_id arena, zc_dtype dtype, size_t at,
                         bool within_whole) {
    size_t own = within_whole ? (size_t)rig->comm->rank * bucket->shard : 0;
    bool copied = within_whole && rig->comm->size > 1 && rig->plan->arenas[arena].sharing != ZC_COMMON;
    return (zc_shard){rig->arenas[arena] ? zc_element(rig->arenas[arena], dtype, at + own) : NULL, dtype, copied};
}

zc_shard zc_rig_weights(const zc_rig *rig, const zc_bucket *bucket) {
    return shard_in(rig, bucket, bucket->resident ? ZC_ARENA_RESIDENT : ZC_ARENA_SHARDS, rig->plan->settings->dtype,
                    bucket->weights_at, bucket->resident);
}

zc_shard zc_rig_masters(const zc_rig *rig, const zc_bucket *bucket) {
    if (!bucket->trainable || !rig->arenas[ZC_ARENA_MASTERS])
        return zc_rig_weights(rig, bucket);
    return shard_in(rig, bucket, ZC_ARENA_MASTERS, ZC_F32, bucket->state_at, zc_plan_updates_all(rig->plan));
}

zc_shard zc_rig_state(const zc_rig *rig, const zc_bucket *bucket, int which) {
    return shard_in(rig, bucket, (zc_arena_id)(ZC_ARENA_STATE0 + which), ZC_F32, bucket->state_at,
                    zc_plan_updates_all(rig->plan));
}

zc_shard zc_rig_sums(const zc_rig *rig, const zc_bucket *bucket) {
    return shard_in(rig, bucket, ZC_ARENA_SUMS, rig->plan->settings->sum_dtype, bucket->sum_at,
                    zc_plan_updates_all(rig->plan));
}

void *zc_rig_whole(const zc_rig *rig, const zc_bucket *bucket, zc_shard shard) {
    return (char *)shard.data - (size_t)rig->comm->rank * bucket->shard * zc_dtype_size(shard.dtype);
}

void zc_rig_replicate(const zc_rig *rig, const zc_bucket *bucket, zc_shard shard) {
    if (shard.replicated)
        zc_rig_run(rig, (zc_collective){.kind = ZC_ALL_GATHER,
                                        .send = shard.data,
                                        .receive = zc_rig_whole(rig, bucket, shard),
                                        .count = bucket->shard,
                                        .dtype = shard.dtype});
}

/* Each owner sends its slice of a whole tensor to the other ranks. */
static void spread_slices(const zc_rig *rig, int tensor, void *whole, zc_dtype dtype) {
    for (int owner = 0; rig->comm->size > 1 && owner < rig->comm->size; owner++) {
        zc_slice slice = zc_plan_shard_slice(rig->plan, tensor, owner);
        void *data = zc_element(whole, dtype, slice.first);
        if (slice.count)
            zc_rig_run(rig, (zc_collective){.kind = ZC_BROADCAST,
                                            .send = data,
                                            .receive = data,
                                            .count = slice.count,
                                            .dtype = dtype,
                                            .root = owner});
    }
}

void zc_rig_read(const zc_rig *rig, int tensor, zc_shard shard, float *values) {
    zc_slice slice = zc_plan_shard_slice(rig->plan, tensor, rig->comm->rank);
    rig->device->convert(rig->device, rig->stream, values + slice.first, ZC_F32,
                         zc_element(shard.data, shard.dtype, slice.at), shard.dtype, slice.count);
    spread_slices(rig, tensor, values, ZC_F32);
}

/* Copies come from the owners too, so they agree even if the hosts' values do not. */
void zc_rig_write(const zc_rig *rig, int tensor, zc_shard shard, const float *values) {
    zc_slice slice = zc_plan_shard_slice(rig->plan, tensor, rig->comm->rank);
    rig->device->convert(rig->device, rig->stream, zc_element(shard.data, shard.dtype, slice.at), shard.dtype,
                         values + slice.first, ZC_F32, slice.count);
    if (shard.replicated) {
        void *bucket = zc_rig_whole(rig, zc_rig_bucket_of(rig, tensor), shard);
        spread_slices(rig, tensor, zc_element(bucket, shard.dtype, rig->plan->places[tensor].at), shard.dtype);
    }
}
