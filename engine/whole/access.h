/* What reading and writing many whole tensors have in common.
 *
 * One vote ends all work in flight. Then the values travel in rounds, through one staging buffer on the device. The
 * caller's stream fills and empties it, and touches the shards that are on the device; the swapper sees to the rest. */
#pragma once

#include "actors/swapper/staging.h"
#include "engine/engine.h"

typedef struct zc_whole {
    int tensor; /* never a tied use */
    const zc_bucket *bucket;
    size_t at, count; /* in the bucket */
    zc_dtype dtype;
    void *values;
} zc_whole;

typedef struct zc_access {
    zc_engine *engine;
    zc_core *core;
    zc_tensor_part part;
    zc_whole *wholes; /* by slices, stage, placement, bucket and place, and without the empty ones */
    size_t count;
    uint64_t signature;
    char *staging;
    size_t staging_bytes;
} zc_access;

/* Checks the list. Close it even after a failure. */
zc_status zc_access_open(zc_access *access, zc_engine *engine, zc_tensor_part part, const zc_whole_tensor *tensors,
                         size_t count);
zc_status zc_access_close(zc_access *access, zc_status status);

/* The most that a round may move. It is the same on all ranks, and holds a block of each. */
size_t zc_access_round_bytes(const zc_access *access);
/* Reserves the staging buffer, and holds the vote. If any rank lacks the memory, all fail. */
zc_status zc_access_begin(zc_access *access, zc_task task, size_t staging_bytes);

/* Where the part that was asked for is kept. */
zc_part zc_access_part(const zc_access *access, const zc_bucket *bucket);
/* In the order of the caller's stream, as are the next two. */
void zc_access_convert(const zc_access *access, void *out, zc_dtype out_dtype, const void *in, zc_dtype in_dtype,
                       size_t count);
/* Between this rank's shard and the device's memory. */
zc_status zc_access_copy(const zc_access *access, zc_copy copy, bool is_inward);
/* It returns when they, and all work before them, are done. */
zc_status zc_access_run(const zc_access *access, const zc_collective *collectives, size_t count);

static inline bool zc_access_is_here(const zc_access *access, const zc_bucket *bucket) {
    return bucket->pipe_stage == access->core->plan->pipe_stage;
}

/* Among the ranks of all stages that have the same slices of a bucket, from the one nearest to the rank `root`. */
static inline zc_collective zc_access_broadcast(const zc_access *access, const zc_bucket *bucket, size_t bytes,
                                                int root) {
    int slices = zc_slice_count(bucket);
    zc_collective broadcast = zc_broadcast_of(access->staging, bytes, root / slices);
    if (slices > 1)
        broadcast.group =
            zc_group_on(&access->core->context, zc_plan_slice_group(access->core->plan, bucket->placement));
    broadcast.on_device = true;
    return broadcast;
}
