/* Some of a rank's state that a kernel or a collective wants, and which of it must first be brought from elsewhere. */
#pragma once

#include "base/device.h"
#include "plan/plan.h"

#define ZC_PART(part) (1U << (part))
#define ZC_ALL_PARTS (ZC_PART(ZC_PART_COUNT) - 1)

typedef struct zc_shards {
    int first_bucket, bucket_count;
    size_t first, count; /* of each bucket's shard, as far as that goes; on a disk, whole pieces */
    unsigned reads;      /* a bit for each part */
    unsigned writes;     /* a part that is not also read must be overwritten */
    bool on_host;        /* for the CPU's kernels, on a GPU rank */
    zc_event after;      /* the last write of it */
} zc_shards;

static inline zc_shards zc_weights_of_unit(const zc_plan *plan, int unit) {
    return (zc_shards){plan->units[unit].first_bucket, plan->units[unit].bucket_count, 0, SIZE_MAX,
                       ZC_PART(ZC_PART_WEIGHTS)};
}

/* To be written. */
static inline zc_shards zc_sums_of_reduction(const zc_plan *plan, int reduction) {
    const zc_reduction *its = &plan->reductions[reduction];
    return (zc_shards){its->first_bucket, its->bucket_count, its->first, its->width ? its->width : SIZE_MAX,
                       .writes = ZC_PART(ZC_PART_SUMS)};
}

static inline size_t zc_shards_count(const zc_shards *shards, const zc_bucket *bucket) {
    return zc_min(shards->count, bucket->shard - shards->first);
}

static inline size_t zc_shards_bytes(const zc_plan *plan, const zc_shards *shards, const zc_bucket *bucket,
                                     zc_part part) {
    return zc_bytes_of(zc_plan_dtype(plan, bucket, part), zc_shards_count(shards, bucket));
}

static inline bool zc_shards_include(const zc_shards *shards, const zc_bucket *bucket, zc_part part) {
    return (shards->reads | shards->writes) & ZC_PART(part) && bucket->locations[part].arena;
}

/* Whether a part passes through a staging buffer in host memory, or through one on a GPU. */
static inline bool zc_shards_stage(const zc_plan *plan, const zc_shards *shards, const zc_bucket *bucket, zc_part part,
                                   zc_tier side) {
    zc_tier tier = zc_plan_tier(plan, bucket, part);
    if (!zc_shards_include(shards, bucket, part))
        return false;
    if (side == ZC_TIER_HOST)
        return tier == ZC_TIER_DISK || (plan->on_gpu && shards->on_host && tier == ZC_TIER_DEVICE);
    return plan->on_gpu && !shards->on_host && tier != ZC_TIER_DEVICE;
}

static inline size_t zc_shards_staged_bytes(const zc_plan *plan, const zc_shards *shards, zc_tier side) {
    const zc_bucket *first = &plan->buckets[shards->first_bucket];
    size_t bytes = 0;
    for (const zc_bucket *bucket = first; bucket < first + shards->bucket_count; bucket++)
        for (zc_part part = 0; part < ZC_PART_COUNT; part++)
            if (zc_shards_stage(plan, shards, bucket, part, side))
                bytes += zc_round_up(zc_shards_bytes(plan, shards, bucket, part), ZC_SECTOR);
    return bytes;
}

/* If not, they are used where they lie, without the swapper. */
static inline bool zc_shards_are_offloaded(const zc_plan *plan, const zc_shards *shards) {
    const zc_bucket *first = &plan->buckets[shards->first_bucket];
    for (const zc_bucket *bucket = first; bucket < first + shards->bucket_count; bucket++)
        for (zc_part part = 0; part < ZC_PART_COUNT; part++)
            if (zc_shards_include(shards, bucket, part) && zc_plan_tier(plan, bucket, part) != ZC_TIER_DEVICE)
                return true;
    return false;
}
