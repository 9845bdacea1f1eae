/* Gives each part of each bucket a tier and a place, and sizes the buffers through which offloaded parts pass. */
#include "base/numbers.h"
#include "plan/memory.h"
#include "plan/shards.h"

/* Elements. A piece must fill whole sectors in every type. */
enum {
    SMALLEST_PIECE = ZC_SECTOR / 2,
    SMALLEST_CODED_PIECE = ZC_SECTOR / 4 * ZC_BLOCK,
    LARGEST_USEFUL_PIECE = 1 << 20
};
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
    return zc_bytes_of(zc_plan_dtype(plan, bucket, part), count);
}

static void locate(zc_plan *plan, zc_bucket *bucket, zc_part part, zc_tier tier) {
    bool whole = part == ZC_PART_WEIGHTS && bucket->resident;
    zc_part like = part > ZC_PART_STATE0 && part < ZC_PART_SUMS ? ZC_PART_STATE0 : part;
    zc_arena_id id = whole ? ZC_ARENA_RESIDENT : arenas_of[like][tier];
    zc_arena *arena = &plan->arenas[id];
    size_t bytes = bytes_of(plan, bucket, part, whole ? bucket->count : bucket->shard);
    bucket->locations[part] = (zc_location){id, arena->bytes, arena->pieces};
    arena->bytes += tier == ZC_TIER_DISK ? zc_round_up(bytes, ZC_SECTOR) : zc_round_up(bytes, ZC_BLOCK);
    arena->pieces += tier == ZC_TIER_DISK ? (bucket->shard + plan->piece - 1) / plan->piece : 0;
}

/* In pool elements. */
static size_t gathered_shard(const zc_plan *plan, const zc_bucket *bucket) {
    return bucket->resident ? 0 : zc_plan_pool_elements(plan, bucket) / (size_t)bucket->placement->shard_group.size;
}

static size_t largest_unit_shard(const zc_plan *plan) {
    size_t largest = 0;
    for (int unit = 0; unit < plan->unit_count; unit++) {
        size_t shards = 0;
        for (int i = 0; zc_plan_gathered_here(plan, unit) && i < plan->units[unit].bucket_count; i++)
            shards += gathered_shard(plan, &plan->buckets[plan->units[unit].first_bucket + i]);
        largest = zc_max(largest, shards);
    }
    return largest;
}

/* Nothing can be read ahead before an update has ended, so the units that forward needs first stay in memory. */
static void locate_weights(zc_plan *plan) {
    const zc_offload_settings *offload = &plan->settings->offload_param;
    size_t kept = 0, limit = zc_min((size_t)offload->kept_limit, 2 * largest_unit_shard(plan) >> plan->memory_level);
    for (zc_bucket *bucket = plan->buckets; bucket < plan->buckets + plan->bucket_count; bucket++) {
        if (!bucket->primary && !bucket->imported)
            continue;
        kept += gathered_shard(plan, bucket);
        zc_tier tier = offload->tier == ZC_TIER_DISK && kept <= limit ? ZC_TIER_HOST : offload->tier;
        locate(plan, bucket, ZC_PART_WEIGHTS, bucket->resident ? ZC_TIER_DEVICE : effective(plan, tier));
    }
}

static void locate_state(zc_plan *plan, zc_bucket *bucket, zc_tier tier) {
    bool on_device = zc_plan_tier(plan, bucket, ZC_PART_WEIGHTS) == ZC_TIER_DEVICE;
    /* Weights in the masters' type are their own master copy, unless another processor updates them. */
    if (bucket->dtype != zc_plan_dtype(plan, bucket, ZC_PART_MASTERS) ||
        (plan->on_gpu && on_device != (tier == ZC_TIER_DEVICE)))
        locate(plan, bucket, ZC_PART_MASTERS, tier);
    for (int i = 0; i < bucket->states; i++)
        locate(plan, bucket, (zc_part)(ZC_PART_STATE0 + i), tier);
    bool spills = plan->settings->offload_param.tier == ZC_TIER_DISK && (!plan->on_gpu || tier != ZC_TIER_DEVICE);
    locate(plan, bucket, ZC_PART_SUMS, spills ? ZC_TIER_DISK : effective(plan, (zc_tier)zc_min(tier, ZC_TIER_HOST)));
}

void zc_plan_locate_parts(zc_plan *plan) {
    const zc_offload_settings *offload = &plan->settings->offload_optimizer;
    size_t piece = zc_min(zc_plan_afford(plan, LARGEST_USEFUL_PIECE), (size_t)offload->buffer_limit);
    size_t grain = plan->settings->optimizer.eight_bit_moments && offload->tier == ZC_TIER_DISK ? SMALLEST_CODED_PIECE
                                                                                                : SMALLEST_PIECE;
    plan->piece = zc_max(1, piece / grain) * grain;
    locate_weights(plan);
    double kept = 0, limit = (1 - offload->ratio) * (double)plan->trainable_elements;
    for (int i = 0; i < plan->bucket_count; i++) {
        zc_bucket *bucket = &plan->buckets[i];
        if (!bucket->trainable || !bucket->primary)
            continue;
        kept += (double)bucket->count;
        locate_state(plan, bucket, kept <= limit ? ZC_TIER_DEVICE : effective(plan, offload->tier));
    }
    for (int i = 0; i < plan->bucket_count; i++) {
        zc_bucket *use = &plan->buckets[i];
        const zc_bucket *original = &plan->buckets[use->original];
        if (original == use || (!original->primary && !use->imported))
            continue;
        if (use->pipe_stage == original->pipe_stage)
            memcpy(use->locations, original->locations, sizeof use->locations);
        /* The original's stage has a place for it too, where another stage's sum arrives. */
        if (use->trainable && plan->reductions[use->first_reduction].summed_in == use->first_reduction)
            locate(plan, use, ZC_PART_SUMS, ZC_TIER_DEVICE);
    }
}

/* What the config's buffers could hold, at `item` bytes an element. */
static size_t allowed_bytes(const zc_offload_settings *offload, double item) {
    double bytes = (double)offload->buffer_count * (double)offload->buffer_limit * item;
    return bytes < 0x1p62 ? (size_t)bytes : SIZE_MAX;
}

/* A ring holds its largest load whatever the limits say. */
static void size_ring(zc_plan *plan, zc_swap_channel channel, size_t largest, size_t useful, size_t allowed) {
    size_t bytes = zc_max(largest, zc_min(useful, allowed));
    plan->arenas[ZC_ARENA_HOST_STAGING + channel].bytes = largest ? zc_round_up(bytes, ZC_SECTOR) : 0;
}

/* The bytes of the largest load of each channel, in host memory and on a GPU. */
typedef struct loads {
    size_t host[ZC_CHANNEL_COUNT], device[ZC_CHANNEL_COUNT];
} loads;

static void measure_load(const zc_plan *plan, zc_swap_channel channel, zc_shards shards, loads *largest) {
    largest->host[channel] = zc_max(largest->host[channel], zc_shards_staged_bytes(plan, &shards, ZC_TIER_HOST));
    largest->device[channel] = zc_max(largest->device[channel], zc_shards_staged_bytes(plan, &shards, ZC_TIER_DEVICE));
}

static loads measure_loads(const zc_plan *plan) {
    loads largest = {{0}};
    for (int i = 0; i < plan->unit_count; i++)
        measure_load(plan, ZC_SWAP_WEIGHTS, zc_weights_of_unit(plan, i), &largest);
    for (int i = 0; i < plan->reduction_count; i++)
        measure_load(plan, ZC_SWAP_SUMS, zc_sums_of_reduction(plan, i), &largest);
    for (int i = 0; i < plan->bucket_count; i++)
        measure_load(plan, ZC_SWAP_UPDATE,
                     (zc_shards){i, 1, 0, plan->piece, ZC_ALL_PARTS,
                                 .on_host = zc_plan_updates_on_host(plan, &plan->buckets[i])},
                     &largest);
    return largest;
}

void zc_plan_size_staging(zc_plan *plan) {
    const zc_offload_settings *param = &plan->settings->offload_param;
    loads largest = measure_loads(plan);
    size_t unit = largest.host[ZC_SWAP_WEIGHTS], sums = largest.host[ZC_SWAP_SUMS],
           piece = largest.host[ZC_SWAP_UPDATE];
    size_t ahead = zc_min(plan->arenas[ZC_ARENA_DISK_STATE].bytes / READ_AHEAD_SHARE, MOST_READ_AHEAD_BYTES);
    size_ring(plan, ZC_SWAP_WEIGHTS, unit, zc_plan_afford(plan, OVERLAPPING * unit),
              allowed_bytes(param, (double)zc_dtype_size(plan->settings->dtype)));
    size_ring(plan, ZC_SWAP_SUMS, sums, zc_plan_afford(plan, OVERLAPPING * sums),
              allowed_bytes(param, (double)zc_dtype_size(plan->settings->sum_dtype)));
    size_ring(plan, ZC_SWAP_UPDATE, piece, zc_max((OVERLAPPING + 1) * piece, ahead >> 2 * plan->memory_level),
              allowed_bytes(&plan->settings->offload_optimizer, (double)piece / (double)plan->piece));
    for (int channel = 0; channel < ZC_CHANNEL_COUNT; channel++) {
        /* Weights only come. */
        size_t buffers = zc_max(1, zc_plan_afford(plan, OVERLAPPING - (channel == ZC_SWAP_WEIGHTS)));
        plan->staging_bytes[channel] = largest.device[channel];
        plan->arenas[ZC_ARENA_DEVICE_STAGING + channel].bytes = buffers * largest.device[channel];
    }
}
