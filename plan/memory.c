#include "plan/memory.h"

#include "base/exact_sum.h"
#include "base/numbers.h"

/* Elements kept gathered for reuse, beyond what is in use and on its way. A model below this is gathered once
 * a step; a larger one hides its gathers behind compute, and more memory would buy nothing. */
enum { LARGEST_USEFUL_REUSE = 1 << 20 };

typedef struct totals {
    size_t whole, largest_bucket, largest_gathered, trainable_buckets, most_in_unit;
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
        if (!bucket->resident)
            all.largest_gathered = zc_max(all.largest_gathered, bucket->count);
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
    zc_sharing sent = plan->ranks > 1 && plan->one_memory ? ZC_PEERS_READ : ZC_PRIVATE;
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
        size_t item = bucket->trainable ? sizeof(float) * (1 + (size_t)plan->states) : zc_dtype_size(settings->dtype);
        bytes += bucket->primary ? bucket->shard * item : 0;
    }
    return bytes;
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
    size_t exchange = zc_max(all.largest_bucket * (plan->local_sums ? sum : wire), all.largest_gathered * weight);
    zc_arena *arenas = plan->arenas;
    arenas[ZC_ARENA_LOCAL_SUMS].bytes = plan->local_sums ? all.whole * sum : 0;
    arenas[ZC_ARENA_BUCKETS].bytes =
        wire * (plan->bucket_homes ? all.whole : (size_t)plan->buffer_count * plan->buffer_elements);
    arenas[ZC_ARENA_GATHERED].bytes = plan->pool_elements * weight;
    arenas[ZC_ARENA_EXCHANGE].bytes = plan->one_memory || plan->ranks == 1 ? 0 : exchange;
    arenas[ZC_ARENA_SNAPSHOT].bytes = snapshot_bytes(plan);
    arenas[ZC_ARENA_SQUARES].bytes = squares * sizeof(zc_exact_sum);
}

static uint64_t unsharded_bytes(const zc_plan *plan) {
    const zc_settings *settings = plan->settings;
    size_t per_trainable =
        zc_dtype_size(settings->sum_dtype) + sizeof(float) * ((size_t)plan->states + (settings->dtype != ZC_F32));
    size_t elements = 0;
    for (int i = 0; i < plan->model->tensor_count; i++)
        elements += plan->buckets[plan->places[i].bucket].primary ? plan->model->tensors[i].count : 0;
    return elements * zc_dtype_size(settings->dtype) + plan->trainable_elements * per_trainable;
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

zc_traffic zc_plan_traffic(const zc_plan *plan) {
    const zc_settings *settings = plan->settings;
    uint64_t micro_batches = (uint64_t)settings->accumulation;
    size_t weight = zc_dtype_size(settings->dtype), sum = zc_dtype_size(settings->sum_dtype);
    bool gathers_once = plan->pool_holds_all &&
                        (!settings->reshard_after_forward || (size_t)settings->reuse_limit >= 2 * plan->pool_elements);
    uint64_t gathers = gathers_once ? 1 : micro_batches * (plan->trains ? 2 : 1);

    zc_traffic traffic = {0};
    for (int i = 0; i < plan->bucket_count; i++) {
        const zc_bucket *bucket = &plan->buckets[i];
        uint64_t from_peers = bucket->pipe_stage == plan->pipe_stage ? bucket->count - bucket->shard : 0;
        if (bucket->trainable && bucket->imported)
            traffic.parameters += bucket->shard * weight;
        if (bucket->trainable && bucket->pipe_stage != plan->pipe_stage && plan->buckets[bucket->original].primary)
            traffic.gradients += bucket->shard * sum;
        if (!bucket->resident)
            traffic.parameters += gathers * from_peers * weight;
        if (!bucket->trainable)
            continue;
        traffic.gradients +=
            from_peers * (plan->local_sums ? sum : micro_batches * zc_dtype_size(settings->wire_dtype));
        if (bucket->original == i && zc_plan_updates_all(plan))
            traffic.gradients += from_peers * sum;
        else if (bucket->original == i && bucket->resident && !plan->common_weights)
            traffic.parameters += from_peers * weight;
    }
    for (int layer = 1; layer < plan->pipeline.layer_count; layer++) {
        bool from = zc_pipeline_stage(&plan->pipeline, layer - 1) == plan->pipe_stage,
             to = zc_pipeline_stage(&plan->pipeline, layer) == plan->pipe_stage;
        traffic.activations +=
            from != to && (to || plan->trains) ? micro_batches * plan->pipeline.layers[layer].input_bytes : 0;
    }
    return traffic;
}
