/* A rank's traffic in a step: the bytes that it receives, and the launches and votes that they take. */
#include "plan/traffic.h"

#include <stdlib.h>

#include "base/exact_sum.h"
#include "plan/assignments.h"
#include "plan/images.h"
#include "plan/memory.h"

/* Bytes. The NCCL transport cuts an all-reduce into pieces of this size. */
enum { ALL_REDUCE_PIECE = 4 << 20 };

/* Of a group's members, those on this rank's node. */
static uint64_t nearby(const zc_plan *plan, zc_axis group) {
    return zc_max(1, zc_min((size_t)group.size, (size_t)(plan->node_size / group.stride)));
}

/* A part crosses to another node once. */
static void add_gathers(const zc_plan *plan, zc_axis group, uint64_t part_bytes, uint64_t *kind, zc_traffic *traffic) {
    *kind += (uint64_t)(group.size - 1) * part_bytes;
    traffic->between_nodes += ((uint64_t)group.size - nearby(plan, group)) * part_bytes / nearby(plan, group);
}

static void add_weights(const zc_plan *plan, const zc_bucket *bucket, zc_traffic *traffic) {
    const zc_settings *settings = plan->settings;
    zc_axis hpz = bucket->placement->hpz_group;
    size_t weight = zc_dtype_size(bucket->dtype);
    zc_codec codec = zc_plan_weight_codec(plan, bucket);
    bool gathers_once = plan->pool_holds_all &&
                        (!settings->reshard_after_forward || (size_t)settings->reuse_limit >= 2 * plan->pool_elements);
    uint64_t gathers = gathers_once ? 1 : (uint64_t)settings->accumulation * (plan->trains ? 2 : 1),
             first = hpz.size ? bucket->trainable : gathers;
    add_gathers(plan, bucket->placement->shard_group,
                first * (codec.kind ? zc_codec_bytes(codec, bucket->shard) : bucket->shard * weight),
                &traffic->parameters, traffic);
    if (hpz.size)
        add_gathers(plan, hpz, (gathers - first) * bucket->count / (size_t)hpz.size * weight, &traffic->parameters,
                    traffic);
}

/* One of the exchanges in which a bucket's gradients come to their owners. */
typedef struct leg {
    zc_axis group;
    uint64_t times; /* in a step */
    size_t share;   /* each member sends 1 / share of the bucket */
    zc_dtype dtype;
    bool is_lossy;
} leg;

static int list_legs(const zc_plan *plan, const zc_placement *placement, leg legs[2]) {
    const zc_settings *settings = plan->settings;
    bool is_lossy = zc_plan_gradient_codec(plan).kind;
    size_t first = (size_t)placement->first_group.size;
    legs[0] = (leg){first ? placement->first_group : placement->owners, (uint64_t)settings->accumulation, 1,
                    settings->wire_dtype, is_lossy};
    legs[1] = (leg){placement->second_group, 1, first, settings->sum_dtype, is_lossy && first == 1};
    return first ? 2 : 1;
}

static bool sums_nodes_first(const zc_plan *plan, const leg *its) {
    return !its->is_lossy && zc_plan_node_group(plan, its->group).size > 1;
}

static void add_gradients(const zc_plan *plan, const zc_bucket *bucket, zc_traffic *traffic) {
    const zc_placement *placement = bucket->placement;
    leg legs[2];
    for (const leg *its = legs, *end = legs + list_legs(plan, placement, legs); its < end; its++) {
        uint64_t members = (uint64_t)its->group.size, near = nearby(plan, its->group),
                 count = bucket->count / its->share / members;
        uint64_t part = its->times * (its->is_lossy ? zc_codec_bytes(zc_plan_gradient_codec(plan), count)
                                                    : count * zc_dtype_size(its->dtype));
        traffic->gradients += (members - 1) * part;
        traffic->between_nodes += (members - near) * part / (sums_nodes_first(plan, its) ? near : 1);
    }
    if (!bucket->primary)
        return;
    add_gathers(plan, placement->replica_group, bucket->owned * zc_dtype_size(plan->settings->sum_dtype),
                &traffic->gradients, traffic);
    if (bucket->resident && !plan->common_weights)
        add_gathers(plan, placement->shard_group, bucket->shard * zc_dtype_size(bucket->dtype), &traffic->parameters,
                    traffic);
}

static void add_transfer(const zc_plan *plan, int from_stage, uint64_t bytes, uint64_t *kind, zc_traffic *traffic) {
    *kind += bytes;
    traffic->between_nodes +=
        from_stage * plan->stage_ranks / plan->node_size == plan->pipe_stage * plan->stage_ranks / plan->node_size
            ? 0
            : bytes;
}

/* Whole tensors on their way to their owners and back, for the average rank. */
static void add_wholes(const zc_plan *plan, zc_traffic *traffic) {
    double inward = 0, outward = 0, between_nodes = 0, ranks = plan->stage_ranks;
    for (const zc_assignment *its = zc_plan_rounds(plan)->first; its < zc_plan_rounds(plan)->end; its++) {
        const zc_placement *placement = zc_plan_bucket_of(plan, its->tensor)->placement;
        zc_axis holders = {placement->owners.size * its->slice_count, placement->owners.stride / its->slice_count};
        zc_axis replicas = placement->replica_group;
        double item = (double)zc_dtype_size(zc_whole_dtype(plan)), bytes = item * (double)zc_whole_count(its);
        double arrays = (double)zc_whole_arrays(plan);
        double others = bytes - item * (double)zc_assignment_overlap(plan, its, its->owner,
                                                                     zc_plan_owned_slice(plan, its->tensor, its->owner))
                                           .count;
        inward += arrays * others;
        outward += others + bytes * (replicas.size - 1);
        between_nodes += (arrays + 1) * bytes * (1 - (double)nearby(plan, holders) / holders.size) +
                         bytes * (replicas.size - (double)nearby(plan, replicas));
    }
    traffic->gradients += (uint64_t)(inward / ranks);
    traffic->parameters += (uint64_t)(outward / ranks);
    traffic->between_nodes += (uint64_t)(between_nodes / ranks);
}

zc_traffic zc_plan_traffic(const zc_plan *plan) {
    const zc_settings *settings = plan->settings;
    zc_traffic traffic = {0};
    for (const zc_bucket *bucket = plan->buckets; bucket < plan->buckets + plan->bucket_count; bucket++) {
        const zc_bucket *original = &plan->buckets[bucket->original];
        bool is_here = bucket->pipe_stage == plan->pipe_stage;
        if (bucket->trainable && bucket->imported)
            add_transfer(plan, original->pipe_stage, bucket->shard * zc_dtype_size(bucket->dtype), &traffic.parameters,
                         &traffic);
        if (bucket->trainable && !is_here && original->primary)
            add_transfer(plan, bucket->pipe_stage, bucket->shard * zc_dtype_size(settings->sum_dtype),
                         &traffic.gradients, &traffic);
        if (is_here && !bucket->resident)
            add_weights(plan, bucket, &traffic);
        if (is_here && bucket->trainable)
            add_gradients(plan, bucket, &traffic);
    }
    add_wholes(plan, &traffic);
    traffic.images = zc_plan_mirrors(plan) ? zc_image_bytes(plan, plan->pipe_stage, false) : 0;
    for (int layer = 1; layer < plan->pipeline.layer_count; layer++) {
        int from = zc_pipeline_stage(&plan->pipeline, layer - 1), to = zc_pipeline_stage(&plan->pipeline, layer);
        if (from != to && (to == plan->pipe_stage || (from == plan->pipe_stage && plan->trains)))
            add_transfer(plan, from + to - plan->pipe_stage,
                         (uint64_t)settings->accumulation * plan->pipeline.layers[layer].input_bytes,
                         &traffic.activations, &traffic);
    }
    return traffic;
}

/* The units that one micro-batch acquires. `order` has room for each twice, and one more. */
static int list_acquires(const zc_plan *plan, zc_caller caller, int *order) {
    int count = 0;
    for (int unit = 0; unit < plan->unit_count; unit++)
        if (plan->units[unit].gathered)
            order[count++] = unit;
    if (caller == ZC_CALLER_PACKAGE_TIED && plan->units[0].gathered && count > 1)
        order[count++] = 0;
    for (int last = count - 1, i = last; plan->trains && i >= 0; i--)
        if (caller == ZC_CALLER_PLAIN || (i < last && (order[i] || plan->units[0].joined)))
            order[count++] = order[i];
    return count;
}

/* The param-owner keeps a unit that is due again soon, if the units in between fit beside it. An update ends that. */
static uint64_t count_gathers(const zc_plan *plan, const int *order, int count, int at) {
    const zc_settings *settings = plan->settings;
    size_t room = plan->pool_holds_all ? SIZE_MAX : plan->pool_elements - plan->units[order[at]].gathered + 1;
    size_t limit = settings->reshard_after_forward ? zc_min(room, (size_t)settings->reuse_limit) : room, between = 0;
    for (int before = at - 1; between < limit; before--) {
        int unit = order[(before + count) % count];
        if (unit == order[at])
            return before < 0 && plan->trains;
        between += plan->units[unit].gathered;
    }
    return (uint64_t)settings->accumulation;
}

static uint64_t count_pieces(size_t bytes) {
    return (bytes + ALL_REDUCE_PIECE - 1) / ALL_REDUCE_PIECE;
}

/* Returns how many of them have a turn in the order of collectives. */
static uint64_t count_reductions(const zc_plan *plan, zc_calls *calls) {
    uint64_t turns = 0;
    for (const zc_reduction *reduction = plan->reductions; reduction < plan->reductions + plan->reduction_count;
         reduction++) {
        const zc_bucket *bucket = &plan->buckets[reduction->first_bucket];
        leg legs[2];
        for (const leg *its = legs, *end = legs + list_legs(plan, bucket->placement, legs); its < end; its++) {
            turns += its->group.size > 1 ? its->times : 0;
            calls->launches += its->group.size > 1 ? its->times * (1 + sums_nodes_first(plan, its)) : 0;
        }
        calls->launches += bucket->primary && bucket->placement->replica_group.size > 1;
    }
    return turns;
}

/* Each batch of the update ends in a gather of its resident weights. */
static uint64_t count_refreshes(const zc_plan *plan) {
    uint64_t launches = 0;
    size_t elements = 0;
    int unit = 0;
    for (const zc_bucket *bucket = plan->buckets; bucket < plan->buckets + plan->bucket_count; bucket++) {
        if (!bucket->trainable || !bucket->primary || !bucket->resident || bucket->placement->shard_group.size == 1)
            continue;
        elements = elements >= ZC_SMALLEST_UPDATE_BATCH && bucket->unit != unit ? 0 : elements;
        launches += !elements;
        elements += bucket->count;
        unit = bucket->unit;
    }
    return launches;
}

static uint64_t count_update(const zc_plan *plan) {
    bool is_on_both = plan->on_gpu && plan->settings->offload_optimizer.tier != ZC_TIER_DEVICE;
    uint64_t norm = 1,
             trust_ratios = (1 + is_on_both) * count_pieces(zc_plan_lamb_squares(plan) * sizeof(zc_exact_sum));
    uint64_t rounds = (uint64_t)zc_plan_rounds(plan)->round_count * (2 + (plan->placements[0].replica_group.size > 1));
    return norm + trust_ratios + rounds + count_refreshes(plan);
}

zc_status zc_plan_count_calls(const zc_plan *plan, zc_caller caller, zc_calls *calls) {
    *calls = (zc_calls){0};
    if (plan->stage_ranks == 1)
        return ZC_OK;
    int *order = calloc(2 * (size_t)plan->unit_count + 1, sizeof *order);
    if (!order)
        return ZC_NO_MEMORY();
    uint64_t gathers = 0;
    for (int at = 0, count = list_acquires(plan, caller, order); at < count; at++)
        gathers += count_gathers(plan, order, count, at);
    free(order);
    uint64_t reductions = count_reductions(plan, calls);
    calls->launches +=
        (plan->placements[0].shard_group.size > 1 ? gathers : 0) + (plan->trains ? count_update(plan) : 0);
    calls->launches += plan->trains && zc_plan_mirrors(plan) ? zc_mirror_pieces(plan, false) : 0;
    calls->votes = plan->settings->reproducible ? reductions : (gathers + reductions) / (ZC_MOST_REPLAYED + 1);
    calls->votes += plan->trains ? 1 + (caller != ZC_CALLER_PLAIN) : 0;
    return ZC_OK;
}
