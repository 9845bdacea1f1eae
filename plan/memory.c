#include "plan/memory.h"

#include "base/exact_sum.h"
#include "base/numbers.h"

/* Elements kept gathered for reuse, beyond what is in use and on its way. A model below this is gathered once
 * a step; a larger one hides its gathers behind compute, and more memory would buy nothing. */
enum { LARGEST_USEFUL_REUSE = 1 << 20 };

typedef struct totals {
    size_t whole, largest_bucket, largest_gathered, largest_pooled, trainable_buckets, most_in_unit, second_copy;
} totals;

static totals count_buckets(zc_plan *plan) {
    totals all = {0};
    plan->trainable_elements = 0;
    for (int i = 0; i < plan->bucket_count; i++) {
        zc_bucket *bucket = &plan->buckets[i];
        bool present = bucket->pipe_stage == plan->pipe_stage;
        bucket->primary = present && bucket->original == i;
        bucket->imported = present && plan->buckets[bucket->original].pipe_stage != plan->pipe_stage;
        memset(bucket->homes, 0, sizeof bucket->homes);
        if (!present)
            continue;
        all.most_in_unit = zc_max(all.most_in_unit, (size_t)plan->units[bucket->unit].bucket_count);
        bucket->second_at = all.second_copy;
        if (!bucket->resident) {
            size_t pooled = zc_plan_pool_elements(plan, bucket);
            all.second_copy += plan->neighbours ? pooled / (size_t)plan->neighbours : 0;
            all.largest_gathered = zc_max(all.largest_gathered, bucket->count);
            all.largest_pooled = zc_max(all.largest_pooled, pooled);
        }
        if (!bucket->trainable)
            continue;
        plan->trainable_elements += bucket->primary ? bucket->count : 0;
        bucket->whole_at = all.whole;
        all.whole += bucket->count;
        all.largest_bucket = zc_max(all.largest_bucket, bucket->count);
        all.trainable_buckets++;
    }
    return all;
}

static void size_pool(zc_plan *plan) {
    const zc_settings *settings = plan->settings;
    size_t largest = 0, all = 0;
    for (int i = 0; i < plan->unit_count; i++) {
        largest = zc_max(largest, zc_plan_gathered_here(plan, i));
        all += zc_plan_gathered_here(plan, i);
    }
    size_t wanted = largest + zc_min((size_t)settings->prefetch_limit, zc_plan_thrifty(plan, largest)) +
                    zc_min((size_t)settings->reuse_limit, zc_plan_thrifty(plan, LARGEST_USEFUL_REUSE));
    wanted = settings->reshard_after_forward ? zc_min(wanted, all) : all;
    plan->pool_elements = zc_max(largest, zc_min(wanted, (size_t)settings->live_limit));
    plan->pool_holds_all = plan->pool_elements == all;
}

static void describe_arenas(zc_plan *plan) {
    const zc_offload_settings *optimizer = &plan->settings->offload_optimizer, *param = &plan->settings->offload_param;
    bool stage0 = zc_plan_updates_all(plan);
    zc_sharing sent = plan->replicas > 1 && plan->one_memory ? ZC_PEERS_READ : ZC_PRIVATE;
    zc_sharing resident = plan->common_weights && plan->ranks > 1 ? ZC_COMMON : sent;
    zc_tier lanes = plan->on_gpu ? ZC_TIER_HOST : ZC_TIER_DEVICE;
    const zc_arena arenas[ZC_ARENA_COUNT] = {
        [ZC_ARENA_RESIDENT] = {0, ZC_KIND_PARAMETERS, stage0 ? ZC_PRIVATE : resident},
        [ZC_ARENA_SHARDS] = {0, ZC_KIND_PARAMETERS, sent},
        [ZC_ARENA_MASTERS] = {0, ZC_KIND_OPTIMIZER},
        [ZC_ARENA_STATE] = {0, ZC_KIND_OPTIMIZER},
        [ZC_ARENA_SUMS] = {0, ZC_KIND_GRADIENTS, stage0 ? sent : ZC_PRIVATE},
        [ZC_ARENA_LOCAL_SUMS] = {0, ZC_KIND_GRADIENTS, sent},
        [ZC_ARENA_BUCKETS] = {0, plan->bucket_homes ? ZC_KIND_GRADIENTS : ZC_KIND_BUFFERS, sent},
        [ZC_ARENA_GATHERED] = {0, ZC_KIND_BUFFERS},
        [ZC_ARENA_SQUARES] = {0, ZC_KIND_BUFFERS},
        [ZC_ARENA_EXCHANGE] = {0, ZC_KIND_BUFFERS},
        [ZC_ARENA_SECOND_COPY] = {0, ZC_KIND_PARAMETERS, sent},
        [ZC_ARENA_WIRE] = {0, ZC_KIND_BUFFERS, sent},
        [ZC_ARENA_RESIDUALS] = {0, ZC_KIND_GRADIENTS},
        [ZC_ARENA_HOST_SHARDS] = {0, ZC_KIND_PARAMETERS, ZC_PRIVATE, ZC_TIER_HOST, param->pinned},
        [ZC_ARENA_HOST_STATE] = {0, ZC_KIND_OPTIMIZER, ZC_PRIVATE, ZC_TIER_HOST}, /* no GPU ever copies it */
        [ZC_ARENA_HOST_SUMS] = {0, ZC_KIND_GRADIENTS, ZC_PRIVATE, ZC_TIER_HOST, optimizer->pinned},
        [ZC_ARENA_DISK_SHARDS] = {0, ZC_KIND_PARAMETERS, ZC_PRIVATE, ZC_TIER_DISK},
        [ZC_ARENA_DISK_STATE] = {0, ZC_KIND_OPTIMIZER, ZC_PRIVATE, ZC_TIER_DISK},
        [ZC_ARENA_DISK_SUMS] = {0, ZC_KIND_GRADIENTS, ZC_PRIVATE, ZC_TIER_DISK},
        [ZC_ARENA_SNAPSHOT] = {0, ZC_KIND_BUFFERS, ZC_PRIVATE, lanes, true},
        [ZC_ARENA_STAGING] = {0, ZC_KIND_BUFFERS},
        [ZC_ARENA_LANES + ZC_LANE_WEIGHTS] = {0, ZC_KIND_BUFFERS, sent, lanes, param->pinned},
        [ZC_ARENA_LANES + ZC_LANE_SUMS] = {0, ZC_KIND_BUFFERS, ZC_PRIVATE, lanes, param->pinned},
        [ZC_ARENA_LANES + ZC_LANE_UPDATE] = {0, ZC_KIND_BUFFERS, ZC_PRIVATE, lanes, optimizer->pinned}};
    memcpy(plan->arenas, arenas, sizeof arenas);
}

/* A job that offloads to a disk, or is short of memory, has no room for one, and streams its checkpoints. */
static size_t snapshot_bytes(const zc_plan *plan) {
    const zc_settings *settings = plan->settings;
    size_t bytes = 0;
    if (!settings->checkpoint.background || plan->thrift || settings->offload_optimizer.tier == ZC_TIER_DISK ||
        settings->offload_param.tier == ZC_TIER_DISK)
        return 0;
    for (int i = 0; i < plan->bucket_count; i++) {
        const zc_bucket *bucket = &plan->buckets[i];
        size_t item = bucket->trainable ? sizeof(float) * (1 + (size_t)plan->states) : zc_dtype_size(bucket->dtype);
        bytes += bucket->primary ? bucket->shard * item : 0;
    }
    return bytes + plan->arenas[ZC_ARENA_RESIDUALS].bytes;
}

void zc_plan_size_arenas(zc_plan *plan, int pipe_stage) {
    plan->pipe_stage = pipe_stage;
    const zc_settings *settings = plan->settings;
    totals all = count_buckets(plan);
    describe_arenas(plan);
    zc_plan_assign_homes(plan);
    zc_plan_size_lanes(plan);
    size_pool(plan);
    size_t buffers = zc_max(1, zc_plan_thrifty(plan, (size_t)settings->bucket_buffers));
    /* A layer may hand in its gradients in any order, and its buckets leave in a fixed one. */
    buffers = zc_max(buffers, plan->model->layered ? all.most_in_unit : 0);
    plan->buffer_elements = all.largest_bucket;
    plan->buffer_count = plan->bucket_homes ? 0 : (int)zc_min(buffers, all.trainable_buckets);

    size_t weight = zc_dtype_size(settings->dtype), wire = zc_dtype_size(settings->wire_dtype);
    size_t sum = zc_dtype_size(settings->sum_dtype);
    size_t squares = plan->trains ? (size_t)plan->bucket_count + zc_plan_lamb_squares(plan) : 0;
    int contributors = zc_plan_contributors(plan);
    bool reads_in_place = contributors == 1 || (plan->one_memory && zc_plan_fits_a_node(plan, contributors));
    size_t parts = all.largest_bucket / (size_t)plan->ranks * (size_t)contributors * (plan->local_sums ? sum : wire);
    zc_codec weights = zc_plan_weight_codec(plan, &(zc_bucket){0}), gradients = zc_plan_gradient_codec(plan);
    zc_arena *arenas = plan->arenas;
    arenas[ZC_ARENA_LOCAL_SUMS].bytes = plan->local_sums ? all.whole * sum : 0;
    arenas[ZC_ARENA_BUCKETS].bytes =
        wire * (plan->bucket_homes ? all.whole : (size_t)plan->buffer_count * plan->buffer_elements);
    arenas[ZC_ARENA_GATHERED].bytes = plan->pool_elements * weight;
    arenas[ZC_ARENA_EXCHANGE].bytes =
        zc_max(reads_in_place ? 0 : parts, reads_in_place && !plan->neighbours ? 0 : all.largest_pooled * weight);
    arenas[ZC_ARENA_SECOND_COPY].bytes = all.second_copy * weight;
    arenas[ZC_ARENA_WIRE].bytes = zc_max(weights.kind ? zc_codec_bytes(weights, all.largest_gathered) : 0,
                                         gradients.kind ? 2 * zc_codec_bytes(gradients, all.largest_bucket) : 0);
    arenas[ZC_ARENA_RESIDUALS].bytes = settings->lossy.top_k ? all.whole * sizeof(float) : 0;
    arenas[ZC_ARENA_SNAPSHOT].bytes = snapshot_bytes(plan);
    arenas[ZC_ARENA_SQUARES].bytes = squares * sizeof(zc_exact_sum);
}

static uint64_t unsharded_bytes(const zc_plan *plan) {
    size_t bytes =
        plan->trainable_elements * (zc_dtype_size(plan->settings->sum_dtype) + sizeof(float) * (size_t)plan->states);
    for (int i = 0; i < plan->model->tensor_count; i++) {
        const zc_bucket *bucket = &plan->buckets[plan->places[i].bucket];
        bytes += bucket->primary ? plan->model->tensors[i].count * zc_dtype_size(bucket->dtype) : 0;
    }
    for (const zc_bucket *bucket = plan->buckets; bucket < plan->buckets + plan->bucket_count; bucket++)
        bytes += bucket->primary && bucket->trainable && bucket->dtype != ZC_F32 ? bucket->count * sizeof(float) : 0;
    return bytes;
}

zc_footprint zc_plan_footprint(const zc_plan *plan) {
    zc_footprint footprint = {0};
    for (int i = 0; i < ZC_ARENA_COUNT; i++) {
        const zc_arena *arena = &plan->arenas[i];
        footprint.bytes[arena->kind][arena->tier] +=
            arena->bytes / (arena->sharing == ZC_COMMON ? (size_t)plan->ranks : 1);
    }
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
