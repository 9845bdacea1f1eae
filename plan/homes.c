/* Gives each part of each bucket a tier and a place, and sizes the buffers through which offloaded parts pass. */
#include "base/numbers.h"
#include "plan/memory.h"

/* Elements. A piece must fill whole sectors in every type. */
enum { SMALLEST_PIECE = ZC_SECTOR / 2, LARGEST_USEFUL_PIECE = 1 << 20 };
/* One in use, one on its way in, and one on its way out. */
enum { OVERLAPPING = 3 };
/* Of the state on disk, this share at most is read during backward, and written during the next forward. */
enum { READ_AHEAD_SHARE = 4, MOST_READ_AHEAD_BYTES = 256 << 20 };

static const zc_arena_id arenas_of[ZC_PART_COUNT][ZC_TIER_COUNT] = {
    [ZC_PART_WEIGHTS] = {ZC_ARENA_SHARDS, ZC_ARENA_HOST_SHARDS, ZC_ARENA_DISK_SHARDS},
    [ZC_PART_MASTERS] = {ZC_ARENA_MASTERS, ZC_ARENA_HOST_STATE, ZC_ARENA_DISK_STATE},
    [ZC_PART_STATE0] = {ZC_ARENA_STATE, ZC_ARENA_HOST_STATE, ZC_ARENA_DISK_STATE},

    [ZC_PART_SUMS] = {ZC_ARENA_SUMS, ZC_ARENA_HOST_SUMS, ZC_ARENA_DISK_SUMS}};

static zc_tier effective(const zc_plan *plan, zc_tier tier) {
    return tier == ZC_TIER_HOST && !plan->on_gpu ? ZC_TIER_DEVICE : tier;
}

static size_t bytes_of(const zc_plan *plan, const zc_bucket *bucket, zc_part part, size_t count) {
    return count * zc_dtype_size(zc_plan_dtype(plan, bucket, part));
}

static void settle(zc_plan *plan, zc_bucket *bucket, zc_part part, zc_tier tier) {
    bool whole = part == ZC_PART_WEIGHTS ? bucket->resident : zc_plan_updates_all(plan);
    zc_part like = part > ZC_PART_STATE0 && part < ZC_PART_SUMS ? ZC_PART_STATE0 : part;
    zc_arena_id id = whole && part == ZC_PART_WEIGHTS ? ZC_ARENA_RESIDENT : arenas_of[like][tier];
    zc_arena *arena = &plan->arenas[id];
    size_t bytes = bytes_of(plan, bucket, part, whole ? bucket->count : bucket->shard);
    bucket->homes[part] = (zc_home){id, arena->bytes, arena->pieces};
    arena->bytes += tier == ZC_TIER_DISK ? zc_round_up(bytes, ZC_SECTOR) : bytes;
    arena->pieces += tier == ZC_TIER_DISK ? (bucket->shard + plan->piece - 1) / plan->piece : 0;
}

static size_t largest_unit_shard(const zc_plan *plan) {
    size_t largest = 0;
    for (int i = 0; i < plan->unit_count; i++)
        largest = zc_max(largest, zc_plan_gathered_here(plan, i) / (size_t)plan->ranks);
    return largest;
}

/* Nothing can be read ahead before an update has ended, so the units that forward needs first stay in memory. */
static void settle_weights(zc_plan *plan) {
    const zc_offload_settings *offload = &plan->settings->offload_param;
    size_t kept = 0, limit = zc_min((size_t)offload->kept_limit, 2 * largest_unit_shard(plan) >> plan->thrift);
    for (zc_bucket *bucket = plan->buckets; bucket < plan->buckets + plan->bucket_count; bucket++) {
        if (!bucket->primary && !bucket->imported)
            continue;
        kept += bucket->resident ? 0 : zc_plan_pool_elements(plan, bucket) / (size_t)plan->ranks;
        zc_tier tier = offload->tier == ZC_TIER_DISK && kept <= limit ? ZC_TIER_HOST : offload->tier;
        settle(plan, bucket, ZC_PART_WEIGHTS, bucket->resident ? ZC_TIER_DEVICE : effective(plan, tier));
    }
}

static void settle_state(zc_plan *plan, zc_bucket *bucket, zc_tier tier) {
    bool on_device = zc_plan_tier(plan, bucket, ZC_PART_WEIGHTS) == ZC_TIER_DEVICE;
    /* In fp32 the weights are their own master copy, unless another processor updates them. */
    if (bucket->dtype != ZC_F32 || (plan->on_gpu && on_device != (tier == ZC_TIER_DEVICE)))
        settle(plan, bucket, ZC_PART_MASTERS, tier);
    for (int i = 0; i < plan->states; i++)
        settle(plan, bucket, (zc_part)(ZC_PART_STATE0 + i), tier);
    bool spills = plan->settings->offload_param.tier == ZC_TIER_DISK && (!plan->on_gpu || tier != ZC_TIER_DEVICE);
    settle(plan, bucket, ZC_PART_SUMS, spills ? ZC_TIER_DISK : effective(plan, (zc_tier)zc_min(tier, ZC_TIER_HOST)));
}

void zc_plan_assign_homes(zc_plan *plan) {
    const zc_offload_settings *offload = &plan->settings->offload_optimizer;
    size_t piece = zc_min(zc_plan_thrifty(plan, LARGEST_USEFUL_PIECE), (size_t)offload->buffer_limit);
    plan->piece = zc_max(1, piece / SMALLEST_PIECE) * SMALLEST_PIECE;
    settle_weights(plan);
    double kept = 0, limit = (1 - offload->ratio) * (double)plan->trainable_elements;
    for (int i = 0; i < plan->bucket_count; i++) {
        zc_bucket *bucket = &plan->buckets[i];
        if (!bucket->trainable || !bucket->primary)
            continue;
        kept += (double)bucket->count;
        settle_state(plan, bucket, kept <= limit ? ZC_TIER_DEVICE : effective(plan, offload->tier));
    }
    for (int i = 0; i < plan->bucket_count; i++) {
        zc_bucket *use = &plan->buckets[i];
        const zc_bucket *original = &plan->buckets[use->original];
        if (original == use || (!original->primary && !use->imported))
            continue;
        if (use->pipe_stage == original->pipe_stage)
            memcpy(use->homes, original->homes, sizeof use->homes);
        /* The original's stage has a place for it too, where another stage's sum arrives. */
        if (use->trainable && use->summed_in == i)
            settle(plan, use, ZC_PART_SUMS, ZC_TIER_DEVICE);
    }
}

/* What the config's buffers could hold, at `item` bytes an element. */
static size_t allowed_bytes(const zc_offload_settings *offload, double item) {
    double bytes = (double)offload->buffer_count * (double)offload->buffer_limit * item;
    return bytes < 0x1p62 ? (size_t)bytes : SIZE_MAX;
}

/* A lane holds its largest load whatever the limits say. */
static void size_lane(zc_plan *plan, zc_lane_id lane, size_t largest, size_t useful, size_t allowed) {
    size_t bytes = zc_max(largest, zc_min(useful, allowed));
    plan->arenas[ZC_ARENA_LANES + lane].bytes = largest ? zc_round_up(bytes, ZC_SECTOR) : 0;
}

void zc_plan_size_lanes(zc_plan *plan) {
    size_t shards[ZC_PART_COUNT] = {0}, largest_piece = 0, staging = 0;
    for (const zc_bucket *bucket = plan->buckets; bucket < plan->buckets + plan->bucket_count; bucket++) {
        size_t piece = 0;
        for (zc_part part = 0; part < ZC_PART_COUNT; part++) {
            zc_tier tier = zc_plan_tier(plan, bucket, part);
            size_t shard = zc_round_up(bytes_of(plan, bucket, part, bucket->shard), ZC_SECTOR);
            bool uploaded = part == ZC_PART_WEIGHTS && tier == ZC_TIER_DEVICE && zc_plan_updates_on_host(plan, bucket);
            if (tier == ZC_TIER_DISK || uploaded)
                piece += zc_min(shard, bytes_of(plan, bucket, part, plan->piece));
            if (tier == ZC_TIER_DISK)
                shards[part] = zc_max(shards[part], shard);
            if (tier != ZC_TIER_DEVICE && (part == ZC_PART_WEIGHTS || part == ZC_PART_SUMS))
                staging = zc_max(staging, shard);
        }
        largest_piece = zc_max(largest_piece, piece);
    }
    const zc_offload_settings *param = &plan->settings->offload_param;
    size_t weight = zc_dtype_size(plan->settings->dtype);
    size_t unit = zc_max(shards[ZC_PART_WEIGHTS], weight * largest_unit_shard(plan));
    size_t ahead = zc_min(plan->arenas[ZC_ARENA_DISK_STATE].bytes / READ_AHEAD_SHARE, MOST_READ_AHEAD_BYTES);
    size_lane(plan, ZC_LANE_WEIGHTS, shards[ZC_PART_WEIGHTS], zc_plan_thrifty(plan, OVERLAPPING * unit),
              allowed_bytes(param, (double)weight));
    size_lane(plan, ZC_LANE_SUMS, shards[ZC_PART_SUMS], zc_plan_thrifty(plan, OVERLAPPING * shards[ZC_PART_SUMS]),
              allowed_bytes(param, (double)zc_dtype_size(plan->settings->sum_dtype)));
    size_lane(plan, ZC_LANE_UPDATE, largest_piece, zc_max((OVERLAPPING + 1) * largest_piece, ahead >> 2 * plan->thrift),
              allowed_bytes(&plan->settings->offload_optimizer, (double)largest_piece / (double)plan->piece));
    plan->arenas[ZC_ARENA_STAGING].bytes = plan->on_gpu ? staging : 0;
}
