#include "plan/memory.h"

#include "base/exact_sum.h"
#include "base/numbers.h"
#include "plan/assignments.h"
#include "plan/images.h"

/* Elements kept gathered for reuse, beyond what is in use and on its way. A model below this is gathered once
 * a step; a larger one hides its gathers behind compute, and more memory would buy nothing. */
enum { LARGEST_USEFUL_REUSE = 1 << 20 };

/* Elements. Buffers for gradients beyond the second are worth their memory only while they are this small together. */
enum { LARGEST_USEFUL_BUFFERS = 8 << 20 };

/* Bytes. A larger unit goes through the window in several launches. */
enum { LARGEST_USEFUL_WINDOW = 512 << 20 };

typedef struct totals {
    size_t whole, partial, second_copy;                  /* elements */
    size_t reductions, most_in_unit, most_whole_in_unit; /* the last without pieces */
    size_t exchange_bytes, wire_bytes, window_bytes;
} totals;

static void count_buckets(zc_plan *plan, totals *all) {
    plan->trainable_elements = plan->updated_elements = 0;
    for (int i = 0; i < plan->bucket_count; i++) {
        zc_bucket *bucket = &plan->buckets[i];
        bool present = bucket->pipe_stage == plan->pipe_stage;
        bucket->primary = present && bucket->original == i;
        bucket->imported = present && plan->buckets[bucket->original].pipe_stage != plan->pipe_stage;
        memset(bucket->locations, 0, sizeof bucket->locations);
        bucket->second_at = all->second_copy;
        if (present && !bucket->resident && bucket->placement->hpz_group.size)
            all->second_copy += zc_plan_pool_elements(plan, bucket) / (size_t)bucket->placement->hpz_group.size;
        plan->trainable_elements += bucket->primary && bucket->trainable ? bucket->count : 0;
        plan->updated_elements += bucket->primary && bucket->trainable ? bucket->shard : 0;
    }
}

/* Room for what comes in when a group reduces `count` elements of `dtype`. */
static size_t exchange_bytes(const zc_plan *plan, zc_axis group, size_t count, zc_dtype dtype, bool may_be_lossy) {
    zc_codec codec = zc_plan_gradient_codec(plan);
    zc_axis node = zc_plan_node_group(plan, group);
    size_t bytes = count * zc_dtype_size(dtype),
           lossy = codec.kind && may_be_lossy ? 2 * zc_codec_bytes(codec, count) : 0;
    if (node.size == 1)
        return zc_max(lossy, zc_plan_reads_in_place(plan, group) ? 0 : bytes);
    return zc_max(lossy,
                  bytes / (size_t)node.size + (zc_plan_reads_in_place(plan, node) ? bytes / (size_t)node.size : bytes));
}

static void count_reductions(zc_plan *plan, totals *all) {
    const zc_settings *settings = plan->settings;
    size_t in_unit = 0, whole_in_unit = 0;
    plan->buffer_elements = 0;
    for (int i = 0, unit = -1; i < plan->reduction_count; i++) {
        zc_reduction *reduction = &plan->reductions[i];
        const zc_bucket *bucket = &plan->buckets[reduction->first_bucket];
        const zc_placement *placement = bucket->placement;
        size_t first = (size_t)placement->first_group.size;
        if (bucket->pipe_stage != plan->pipe_stage)
            continue;
        reduction->whole_at = all->whole;
        reduction->partial_at = all->partial;
        all->whole += reduction->count;
        all->partial += first ? reduction->count / first : 0;
        all->reductions++;
        in_unit = bucket->unit == unit ? in_unit + 1 : 1;
        whole_in_unit = (bucket->unit == unit ? whole_in_unit : 0) + !reduction->width;
        all->most_whole_in_unit = zc_max(all->most_whole_in_unit, whole_in_unit);
        unit = bucket->unit;
        all->most_in_unit = zc_max(all->most_in_unit, in_unit);
        plan->buffer_elements = zc_max(plan->buffer_elements, reduction->count);
        size_t bytes = exchange_bytes(plan, first ? placement->first_group : placement->owners, reduction->count,
                                      settings->wire_dtype, first != 1);
        if (first)
            bytes = zc_max(bytes, exchange_bytes(plan, placement->second_group, reduction->count / first,
                                                 settings->sum_dtype, first == 1));
        all->exchange_bytes = zc_max(all->exchange_bytes, bytes);
    }
}

/* A rank that only lends its shard to a gather must still take in the others', unless they read it where it lies,
 * or it can leave them in the window. */
static void count_gathers(const zc_plan *plan, totals *all) {
    for (const zc_unit *unit = plan->units; unit < plan->units + plan->unit_count; unit++) {
        size_t wire = 0, landed = 0;
        bool takes_in = false;
        for (const zc_bucket *bucket = plan->buckets + unit->first_bucket;
             bucket < plan->buckets + unit->first_bucket + unit->bucket_count; bucket++) {
            zc_codec codec = zc_plan_weight_codec(plan, bucket);
            if (bucket->resident || bucket->pipe_stage != plan->pipe_stage)
                continue;
            wire += codec.kind ? zc_codec_bytes(codec, bucket->count) : 0;
            const zc_placement *placement = bucket->placement;
            bool lands = zc_plan_gathers_through_window(plan, bucket, placement->shard_group);
            if (lands ||
                (placement->hpz_group.size && zc_plan_gathers_through_window(plan, bucket, placement->hpz_group)))
                landed += bucket->count * zc_dtype_size(bucket->dtype);
            takes_in |= placement->hpz_group.size || !(lands || zc_plan_reads_in_place(plan, placement->shard_group));
        }
        all->window_bytes = zc_max(all->window_bytes, landed);
        all->wire_bytes = zc_max(all->wire_bytes, wire);
        all->exchange_bytes =
            zc_max(all->exchange_bytes, takes_in ? unit->gathered * zc_dtype_size(plan->settings->dtype) : 0);
    }
}

/* Whatever the other limits say, prefetching has room for the next unit, in forward and in backward. */
static void size_pool(zc_plan *plan) {
    const zc_settings *settings = plan->settings;
    size_t largest = 0, largest_pair = 0, last = 0, all = 0;
    for (int i = 0; i < plan->unit_count; i++) {
        size_t elements = zc_plan_gathered_here(plan, i);
        largest = zc_max(largest, elements);
        largest_pair = zc_max(largest_pair, last + elements);
        last = elements ? elements : last;
        all += elements;
    }
    size_t next = zc_plan_prefetches(plan) ? zc_plan_afford(plan, largest_pair - largest) : 0;
    size_t ahead = zc_plan_prefetches(plan) ? zc_min((size_t)settings->prefetch_limit,
                                                     zc_plan_afford(plan, zc_max(largest, LARGEST_USEFUL_REUSE)))
                                            : 0;
    size_t wanted =
        zc_max(next, ahead) + zc_min((size_t)settings->reuse_limit, zc_plan_afford(plan, LARGEST_USEFUL_REUSE));
    wanted = zc_min(settings->reshard_after_forward ? wanted : all, (size_t)settings->live_limit);
    plan->pool_elements = zc_min(all, largest + zc_max(next, wanted));
    plan->pool_holds_all = plan->pool_elements == all;
}

static void size_buffers(zc_plan *plan, const totals *all) {
    /* In a layer of many reductions, one buffer may wait for the norms' gradients while two take turns. */
    size_t useful =
        zc_max(2 + (all->most_whole_in_unit > 2), LARGEST_USEFUL_BUFFERS / zc_max(1, plan->buffer_elements));
    size_t buffers = zc_max(1, zc_min(useful, zc_plan_afford(plan, (size_t)plan->settings->bucket_buffers)));
    /* A layer may hand in its gradients in any order, and its reductions leave in a fixed one. */
    buffers = zc_max(buffers, plan->model->layered ? all->most_in_unit : 0);
    plan->buffer_count = plan->own_buffers ? 0 : (int)zc_min(buffers, all->reductions);
}

static void describe_arenas(zc_plan *plan) {
    const zc_offload_settings *optimizer = &plan->settings->offload_optimizer, *param = &plan->settings->offload_param;
    const zc_placement *usual = &plan->placements[0];
    zc_sharing sent = plan->stage_ranks > 1 && plan->one_memory ? ZC_PEERS_READ : ZC_PRIVATE;
    zc_sharing resident = usual->shard_group.size == 1 ? ZC_PRIVATE : plan->common_weights ? ZC_COMMON : sent;
    zc_tier staging = plan->on_gpu ? ZC_TIER_HOST : ZC_TIER_DEVICE;
    const zc_arena arenas[ZC_ARENA_COUNT] = {
        [ZC_ARENA_RESIDENT] = {0, ZC_KIND_PARAMETERS, resident},
        [ZC_ARENA_SHARDS] = {0, ZC_KIND_PARAMETERS, sent},
        [ZC_ARENA_MASTERS] = {0, ZC_KIND_OPTIMIZER},
        [ZC_ARENA_STATE] = {0, ZC_KIND_OPTIMIZER},
        [ZC_ARENA_SUMS] = {0, ZC_KIND_GRADIENTS, usual->replica_group.size > 1 ? sent : ZC_PRIVATE},
        [ZC_ARENA_PARTIAL_SUMS] = {0, ZC_KIND_GRADIENTS, sent},
        [ZC_ARENA_BUFFERS] = {0, plan->own_buffers ? ZC_KIND_GRADIENTS : ZC_KIND_BUFFERS, sent},
        [ZC_ARENA_GATHERED] = {0, ZC_KIND_BUFFERS},
        [ZC_ARENA_SQUARES] = {0, ZC_KIND_BUFFERS},
        [ZC_ARENA_EXCHANGE] = {0, ZC_KIND_BUFFERS},
        [ZC_ARENA_WINDOW] = {0, ZC_KIND_BUFFERS},
        [ZC_ARENA_SECOND_COPY] = {0, ZC_KIND_PARAMETERS, sent},
        [ZC_ARENA_WIRE] = {0, ZC_KIND_BUFFERS, sent},
        [ZC_ARENA_RESIDUALS] = {0, ZC_KIND_GRADIENTS},
        [ZC_ARENA_HOST_SHARDS] = {0, ZC_KIND_PARAMETERS, ZC_PRIVATE, ZC_TIER_HOST, param->pinned},
        [ZC_ARENA_HOST_STATE] = {0, ZC_KIND_OPTIMIZER, ZC_PRIVATE, ZC_TIER_HOST}, /* no GPU ever copies it */
        [ZC_ARENA_HOST_SUMS] = {0, ZC_KIND_GRADIENTS, ZC_PRIVATE, ZC_TIER_HOST, optimizer->pinned},
        [ZC_ARENA_DISK_SHARDS] = {0, ZC_KIND_PARAMETERS, ZC_PRIVATE, ZC_TIER_DISK},
        [ZC_ARENA_DISK_STATE] = {0, ZC_KIND_OPTIMIZER, ZC_PRIVATE, ZC_TIER_DISK},
        [ZC_ARENA_DISK_SUMS] = {0, ZC_KIND_GRADIENTS, ZC_PRIVATE, ZC_TIER_DISK},
        [ZC_ARENA_SNAPSHOT] = {0, ZC_KIND_BUFFERS, ZC_PRIVATE, staging, true},
        [ZC_ARENA_MIRROR] = {0, ZC_KIND_BUFFERS},
        [ZC_ARENA_WHOLES] = {0, ZC_KIND_BUFFERS, plan->assignments.count ? sent : ZC_PRIVATE},
        [ZC_ARENA_HOST_WHOLES] = {0, ZC_KIND_BUFFERS, ZC_PRIVATE, ZC_TIER_HOST, optimizer->pinned},
        [ZC_ARENA_DEVICE_STAGING + ZC_SWAP_WEIGHTS] = {0, ZC_KIND_BUFFERS},
        [ZC_ARENA_DEVICE_STAGING + ZC_SWAP_SUMS] = {0, ZC_KIND_BUFFERS},
        [ZC_ARENA_DEVICE_STAGING + ZC_SWAP_UPDATE] = {0, ZC_KIND_BUFFERS},
        [ZC_ARENA_HOST_STAGING + ZC_SWAP_WEIGHTS] = {0, ZC_KIND_BUFFERS, sent, staging, param->pinned},
        [ZC_ARENA_HOST_STAGING + ZC_SWAP_SUMS] = {0, ZC_KIND_BUFFERS, ZC_PRIVATE, staging, param->pinned},
        [ZC_ARENA_HOST_STAGING + ZC_SWAP_UPDATE] = {0, ZC_KIND_BUFFERS, ZC_PRIVATE, staging, optimizer->pinned}};
    memcpy(plan->arenas, arenas, sizeof arenas);
}

/* Of the master weights and the optimizer's state, or of frozen weights. */
static size_t saved_bytes(const zc_plan *plan, const zc_bucket *bucket, size_t count) {
    size_t bytes =
        zc_bytes_of(zc_plan_dtype(plan, bucket, bucket->trainable ? ZC_PART_MASTERS : ZC_PART_WEIGHTS), count);
    for (int state = 0; state < bucket->states; state++)
        bytes += zc_bytes_of(zc_state_dtype(&plan->settings->optimizer, state), count);
    return bytes;
}

/* A job that offloads to a disk, or is short of memory, has no room for one, and streams its checkpoints. */
static size_t snapshot_bytes(const zc_plan *plan) {
    const zc_settings *settings = plan->settings;
    size_t bytes = 0;
    if (!settings->checkpoint.background || plan->memory_level || settings->offload_optimizer.tier == ZC_TIER_DISK ||
        settings->offload_param.tier == ZC_TIER_DISK)
        return 0;
    for (int i = 0; i < plan->bucket_count; i++) {
        const zc_bucket *bucket = &plan->buckets[i];
        bytes += bucket->primary ? saved_bytes(plan, bucket, zc_saved_count(bucket)) : 0;
    }
    return bytes + plan->arenas[ZC_ARENA_RESIDUALS].bytes;
}

void zc_plan_size_arenas(zc_plan *plan, int pipe_stage) {
    plan->pipe_stage = pipe_stage;
    const zc_settings *settings = plan->settings;
    totals all = {0};
    count_buckets(plan, &all);
    count_reductions(plan, &all);
    count_gathers(plan, &all);
    describe_arenas(plan);
    zc_plan_locate_parts(plan);
    zc_plan_size_staging(plan);
    size_pool(plan);
    size_buffers(plan, &all);

    size_t weight = zc_dtype_size(settings->dtype);
    size_t squares = (size_t)plan->reduction_count + zc_plan_lamb_squares(plan);
    zc_arena *arenas = plan->arenas;
    arenas[ZC_ARENA_PARTIAL_SUMS].bytes = all.partial * zc_dtype_size(settings->sum_dtype);
    arenas[ZC_ARENA_BUFFERS].bytes =
        zc_dtype_size(settings->wire_dtype) *
        (plan->own_buffers ? all.whole : (size_t)plan->buffer_count * plan->buffer_elements);
    arenas[ZC_ARENA_GATHERED].bytes = plan->pool_elements * weight;
    arenas[ZC_ARENA_EXCHANGE].bytes = all.exchange_bytes;
    size_t largest_window = zc_max(zc_plan_afford(plan, LARGEST_USEFUL_WINDOW), ZC_SMALLEST_WINDOW_GATHER);
    arenas[ZC_ARENA_WINDOW].bytes = zc_round_up(zc_min(all.window_bytes, largest_window), ZC_SECTOR);
    arenas[ZC_ARENA_SECOND_COPY].bytes = all.second_copy * weight;
    arenas[ZC_ARENA_WIRE].bytes = all.wire_bytes;
    arenas[ZC_ARENA_RESIDUALS].bytes = settings->lossy.top_k ? all.whole * sizeof(float) : 0;
    const zc_stage_rounds *rounds = zc_plan_rounds(plan);
    size_t wholes = rounds->whole_bytes[0] + rounds->whole_bytes[1];
    arenas[ZC_ARENA_WHOLES].bytes = wholes + rounds->shard_bytes[0] + rounds->shard_bytes[1] + rounds->workspace_bytes;
    arenas[ZC_ARENA_HOST_WHOLES].bytes = zc_wholes_go_to_host(plan) ? wholes : 0;
    arenas[ZC_ARENA_SNAPSHOT].bytes = snapshot_bytes(plan);
    zc_plan_size_images(plan);
    arenas[ZC_ARENA_SQUARES].bytes = plan->trains ? sizeof(zc_step_sums) + squares * sizeof(zc_exact_sum) : 0;
}

/* The caller's, by its own estimate, on the rank that owns the most. It is not sharded, but dealt out, at every stage.
 */
static uint64_t owners_state_bytes(const zc_plan *plan) {
    return (uint64_t)(plan->model->owners_state_bytes * (double)zc_plan_rounds(plan)->most_elements);
}

/* What stage 0 would take without a mesh. */
static uint64_t unsharded_bytes(const zc_plan *plan) {
    size_t bytes = owners_state_bytes(plan);
    for (int i = 0; i < plan->model->tensor_count; i++) {
        const zc_bucket *bucket = &plan->buckets[plan->places[i].bucket];
        size_t count = plan->model->tensors[i].count * (size_t)zc_slice_count(bucket);
        bytes += bucket->primary ? zc_bytes_of(bucket->dtype, count) : 0;
    }
    for (const zc_bucket *bucket = plan->buckets; bucket < plan->buckets + plan->bucket_count; bucket++) {
        size_t count = bucket->primary && bucket->trainable ? bucket->count * (size_t)zc_slice_count(bucket) : 0;
        bool is_own_master = bucket->dtype == zc_plan_dtype(plan, bucket, ZC_PART_MASTERS);
        bytes += zc_bytes_of(plan->settings->sum_dtype, count) + saved_bytes(plan, bucket, count) -
                 (is_own_master ? zc_bytes_of(bucket->dtype, count) : 0);
    }
    return bytes;
}

zc_footprint zc_plan_footprint(const zc_plan *plan) {
    zc_footprint footprint = {0};
    for (int i = 0; i < ZC_ARENA_COUNT; i++) {
        const zc_arena *arena = &plan->arenas[i];
        footprint.bytes[arena->kind][arena->tier] +=
            arena->bytes / (arena->sharing == ZC_COMMON ? (size_t)plan->placements[0].shard_group.size : 1);
    }
    footprint.bytes[ZC_KIND_OPTIMIZER][zc_wholes_go_to_host(plan) ? ZC_TIER_HOST : ZC_TIER_DEVICE] +=
        owners_state_bytes(plan);
    footprint.bytes[ZC_KIND_BUFFERS][plan->on_gpu ? ZC_TIER_HOST : ZC_TIER_DEVICE] += plan->image_bytes;
    footprint.images = plan->image_bytes;
    uint64_t state = 0;
    for (int kind = 0; kind < ZC_KIND_COUNT; kind++) {
        for (int tier = 0; tier < ZC_TIER_COUNT; tier++) {
            footprint.by_kind[kind] += footprint.bytes[kind][tier];
            footprint.by_tier[tier] += footprint.bytes[kind][tier];
        }
        state += kind == ZC_KIND_BUFFERS ? 0 : footprint.by_kind[kind];
    }
    footprint.saved = unsharded_bytes(plan) > state ? unsharded_bytes(plan) - state : 0;
    return footprint;
}
