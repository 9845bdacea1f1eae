#include "plan/memory.h"

#include "base/exact_sum.h"
#include "base/numbers.h"

/* Elements kept gathered for reuse, beyond what is in use and on its way. A model below this is gathered once
 * a step; a larger one hides its gathers behind compute, and more memory would buy nothing. */
enum { LARGEST_USEFUL_REUSE = 1 << 20 };

typedef struct totals {
    size_t resident, shards, state, sums, whole, largest_bucket, largest_gathered;
    int trainable_buckets;
} totals;

static size_t take(size_t *total, size_t count) {
    *total += count;
    return *total - count;
}

static totals assign_offsets(zc_plan *plan) {
    totals all = {0};
    for (int i = 0; i < plan->bucket_count; i++) {
        zc_bucket *bucket = &plan->buckets[i];
        if (bucket->original == i)
            bucket->weights_at =
                bucket->resident ? take(&all.resident, bucket->count) : take(&all.shards, bucket->shard);
        if (!bucket->resident)
            all.largest_gathered = zc_max(all.largest_gathered, bucket->count);
        if (!bucket->trainable)
            continue;
        if (bucket->original == i) {
            bucket->state_at = take(&all.state, zc_plan_updated_count(plan, bucket));
            plan->trainable_elements += bucket->count;
        }
        if (bucket->summed_in == i)
            bucket->sum_at = take(&all.sums, zc_plan_updated_count(plan, bucket));
        bucket->whole_at = take(&all.whole, bucket->count);
        all.largest_bucket = zc_max(all.largest_bucket, bucket->count);
        all.trainable_buckets++;
    }
    for (int i = 0; i < plan->bucket_count; i++) {
        zc_bucket *bucket = &plan->buckets[i];
        bucket->weights_at = plan->buckets[bucket->original].weights_at;
        bucket->state_at = plan->buckets[bucket->original].state_at;
        bucket->sum_at = plan->buckets[bucket->summed_in].sum_at;
    }
    return all;
}

static void size_pool(zc_plan *plan) {
    const zc_settings *settings = plan->settings;
    size_t largest = 0, all = 0;
    for (int i = 0; i < plan->unit_count; i++) {
        largest = zc_max(largest, plan->units[i].gathered);
        all += plan->units[i].gathered;
    }
    size_t wanted = largest + zc_min((size_t)settings->prefetch_limit, largest) +
                    zc_min((size_t)settings->reuse_limit, LARGEST_USEFUL_REUSE);
    wanted = settings->reshard_after_forward ? zc_min(wanted, all) : all;
    plan->pool_elements = zc_max(largest, zc_min(wanted, (size_t)settings->live_limit));
    plan->pool_holds_all = plan->pool_elements == all;
}

void zc_plan_size_arenas(zc_plan *plan) {
    const zc_settings *settings = plan->settings;
    totals all = assign_offsets(plan);
    size_pool(plan);
    plan->buffer_elements = all.largest_bucket;
    plan->buffer_count =
        plan->bucket_homes ? 0 : (int)zc_min((size_t)settings->bucket_buffers, (size_t)all.trainable_buckets);

    size_t weight = zc_dtype_size(settings->dtype), wire = zc_dtype_size(settings->wire_dtype);
    size_t sum = zc_dtype_size(settings->sum_dtype), state = all.state * sizeof(float);
    size_t squares = plan->trains ? (size_t)plan->bucket_count + zc_plan_lamb_squares(plan) : 0;
    bool stage0 = zc_plan_updates_all(plan);
    zc_sharing sent = plan->ranks > 1 && plan->one_memory ? ZC_PEERS_READ : ZC_PRIVATE;
    zc_sharing resident = plan->common_weights && plan->ranks > 1 ? ZC_COMMON : sent;
    zc_tier update_tier = settings->offload_optimizer.tier;

    zc_arena *arenas = plan->arenas;
    arenas[ZC_ARENA_RESIDENT] =
        (zc_arena){all.resident * weight, ZC_KIND_PARAMETERS, stage0 ? ZC_PRIVATE : resident, ZC_TIER_DEVICE};
    arenas[ZC_ARENA_SHARDS] = (zc_arena){all.shards * weight, ZC_KIND_PARAMETERS, sent, settings->offload_param.tier};
    /* In fp32 the weights are their own master copy, unless the update runs on another tier. */
    bool masters = settings->dtype != ZC_F32 || update_tier != settings->offload_param.tier;
    arenas[ZC_ARENA_MASTERS] = (zc_arena){masters ? state : 0, ZC_KIND_OPTIMIZER, ZC_PRIVATE, update_tier};
    for (int i = 0; i < 2; i++)
        arenas[ZC_ARENA_STATE0 + i] =
            (zc_arena){i < plan->states ? state : 0, ZC_KIND_OPTIMIZER, ZC_PRIVATE, update_tier};
    zc_tier sum_tier =
        settings->offload_param.tier == ZC_TIER_DISK ? ZC_TIER_DISK : (zc_tier)zc_min(update_tier, ZC_TIER_HOST);
    arenas[ZC_ARENA_SUMS] = (zc_arena){all.sums * sum, ZC_KIND_GRADIENTS, stage0 ? sent : ZC_PRIVATE, sum_tier};
    arenas[ZC_ARENA_LOCAL_SUMS] =
        (zc_arena){plan->local_sums ? all.whole * sum : 0, ZC_KIND_GRADIENTS, sent, ZC_TIER_DEVICE};
    arenas[ZC_ARENA_BUCKETS] = plan->bucket_homes
                                   ? (zc_arena){all.whole * wire, ZC_KIND_GRADIENTS, sent, ZC_TIER_DEVICE}
                                   : (zc_arena){(size_t)plan->buffer_count * plan->buffer_elements * wire,
                                                ZC_KIND_BUFFERS, sent, ZC_TIER_DEVICE};
    arenas[ZC_ARENA_GATHERED] = (zc_arena){plan->pool_elements * weight, ZC_KIND_BUFFERS, ZC_PRIVATE, ZC_TIER_DEVICE};
    size_t exchange = zc_max(all.largest_bucket * (plan->local_sums ? sum : wire), all.largest_gathered * weight);
    arenas[ZC_ARENA_EXCHANGE] =
        (zc_arena){plan->one_memory || plan->ranks == 1 ? 0 : exchange, ZC_KIND_BUFFERS, ZC_PRIVATE, ZC_TIER_DEVICE};
    arenas[ZC_ARENA_SQUARES] = (zc_arena){squares * sizeof(zc_exact_sum), ZC_KIND_BUFFERS, ZC_PRIVATE, ZC_TIER_DEVICE};
}

static uint64_t unsharded_bytes(const zc_plan *plan) {
    const zc_settings *settings = plan->settings;
    size_t per_trainable =
        zc_dtype_size(settings->sum_dtype) + sizeof(float) * ((size_t)plan->states + (settings->dtype != ZC_F32));
    return plan->model->elements * zc_dtype_size(settings->dtype) + plan->trainable_elements * per_trainable;
}

zc_footprint zc_plan_footprint(const zc_plan *plan) {
    zc_footprint footprint = {0};
    for (int i = 0; i < ZC_ARENA_COUNT; i++) {
        const zc_arena *arena = &plan->arenas[i];
        uint64_t bytes = arena->bytes / (arena->sharing == ZC_COMMON ? (size_t)plan->ranks : 1), kept = 0;
        if (arena->kind == ZC_KIND_OPTIMIZER && arena->tier != ZC_TIER_DEVICE)
            kept = (uint64_t)((double)bytes * (1 - plan->settings->offload_optimizer.ratio));
        footprint.bytes[arena->kind][ZC_TIER_DEVICE] += kept;
        footprint.bytes[arena->kind][arena->tier] += bytes - kept;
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
        uint64_t from_peers = bucket->count - bucket->shard;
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
    return traffic;
}
