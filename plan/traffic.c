/* A rank's traffic in a step: the bytes that it receives, and the launches and votes that they take. */
#include "plan/traffic.h"

#include <stdlib.h>

#include "base/exact_sum.h"
#include "plan/memory.h"

/* Bytes. The NCCL transport cuts an all-reduce into pieces of this size. */
enum { ALL_REDUCE_PIECE = 4 << 20 };
/* One adds up the norm and the loss, and one finds which tensors have gradients. */
enum { ALL_REDUCES_OF_A_STEP = 2 };

/* Of so many consecutive ranks, those on this rank's node. */
static uint64_t nearby(const zc_plan *plan, int ranks) {
    return zc_min((size_t)ranks, (size_t)plan->node_size);
}

/* A part crosses to another node once. */
static void add_gathers(const zc_plan *plan, int ranks, uint64_t part_bytes, uint64_t *kind, zc_traffic *traffic) {
    *kind += (uint64_t)(ranks - 1) * part_bytes;
    traffic->between_nodes += ((uint64_t)ranks - nearby(plan, ranks)) * part_bytes / nearby(plan, ranks);
}

static void add_weights(const zc_plan *plan, const zc_bucket *bucket, zc_traffic *traffic) {
    const zc_settings *settings = plan->settings;
    size_t weight = zc_dtype_size(bucket->dtype);
    zc_codec codec = zc_plan_weight_codec(plan, bucket);
    bool gathers_once = plan->pool_holds_all &&
                        (!settings->reshard_after_forward || (size_t)settings->reuse_limit >= 2 * plan->pool_elements);
    uint64_t gathers = gathers_once ? 1 : (uint64_t)settings->accumulation * (plan->trains ? 2 : 1),
             first = plan->neighbours ? bucket->trainable : gathers;
    add_gathers(plan, plan->ranks, first * (codec.kind ? zc_codec_bytes(codec, bucket->shard) : bucket->shard * weight),
                &traffic->parameters, traffic);
    if (plan->neighbours)
        add_gathers(plan, plan->neighbours, (gathers - first) * bucket->count / (size_t)plan->neighbours * weight,
                    &traffic->parameters, traffic);
}

static void add_gradients(const zc_plan *plan, const zc_bucket *bucket, zc_traffic *traffic) {
    const zc_settings *settings = plan->settings;
    zc_codec codec = zc_plan_gradient_codec(plan);
    int contributors = zc_plan_contributors(plan), copies = plan->replicas / contributors;
    uint64_t sum = bucket->shard * zc_dtype_size(settings->sum_dtype);
    uint64_t part = codec.kind         ? zc_codec_bytes(codec, bucket->shard)
                    : plan->local_sums ? sum
                                       : bucket->shard * zc_dtype_size(settings->wire_dtype);
    part *= plan->local_sums ? 1 : (uint64_t)settings->accumulation;
    traffic->gradients += (uint64_t)(contributors - 1) * part;
    traffic->between_nodes += ((uint64_t)contributors - nearby(plan, contributors)) * part;
    if (!bucket->primary)
        return;
    uint64_t all_reduce = 2 * sum * (uint64_t)(copies - 1) / (uint64_t)copies;
    traffic->gradients += all_reduce;
    traffic->between_nodes += zc_plan_fits_a_node(plan, plan->replicas) ? 0 : all_reduce;
    if (zc_plan_updates_all(plan))
        add_gathers(plan, plan->ranks, sum, &traffic->gradients, traffic);
    else if (bucket->resident && !plan->common_weights)
        add_gathers(plan, plan->ranks, bucket->shard * zc_dtype_size(bucket->dtype), &traffic->parameters, traffic);
}

static void add_transfer(const zc_plan *plan, int from_stage, uint64_t bytes, uint64_t *kind, zc_traffic *traffic) {
    *kind += bytes;
    traffic->between_nodes +=
        from_stage * plan->replicas / plan->node_size == plan->pipe_stage * plan->replicas / plan->node_size ? 0
                                                                                                             : bytes;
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
    for (int layer = 1; layer < plan->pipeline.layer_count; layer++) {
        int from = zc_pipeline_stage(&plan->pipeline, layer - 1), to = zc_pipeline_stage(&plan->pipeline, layer);
        if (from != to && (to == plan->pipe_stage || (from == plan->pipe_stage && plan->trains)))
            add_transfer(plan, from + to - plan->pipe_stage,
                         (uint64_t)settings->accumulation * plan->pipeline.layers[layer].input_bytes,
                         &traffic.activations, &traffic);
    }
    return traffic;
}

/* The units that one micro-batch acquires. `order` has room for each twice. */
static int list_acquires(const zc_plan *plan, zc_caller caller, int *order) {
    int count = 0;
    for (int unit = 0; unit < plan->unit_count; unit++)
        if (plan->units[unit].gathered)
            order[count++] = unit;
    /* When backward begins, the package still holds the last unit, and a copy of the root. */
    for (int last = count - 1, i = last; plan->trains && i >= 0; i--)
        if (caller == ZC_CALLER_PLAIN || (i < last && order[i] > 0))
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

static uint64_t count_gathered_buckets(const zc_plan *plan, const zc_unit *unit) {
    uint64_t count = 0;
    for (int i = 0; i < unit->bucket_count; i++)
        count += !plan->buckets[unit->first_bucket + i].resident;
    return count;
}

static uint64_t count_pieces(size_t bytes) {
    return (bytes + ALL_REDUCE_PIECE - 1) / ALL_REDUCE_PIECE;
}

static void count_bucket(const zc_plan *plan, const zc_bucket *bucket, zc_calls *calls) {
    uint64_t reductions = plan->local_sums ? 1 : (uint64_t)plan->settings->accumulation;
    int contributors = zc_plan_contributors(plan);
    calls->votes += reductions;
    calls->launches += contributors > 1 ? reductions : 0;
    if (!bucket->primary)
        return;
    if (contributors < plan->replicas)
        calls->launches += count_pieces(bucket->shard * zc_dtype_size(plan->settings->sum_dtype));
    /* Stage 0 gathers the sums before the update, and later stages the resident weights after it. */
    calls->launches += bucket->resident && !plan->common_weights && plan->ranks > 1;
}

static void count_step(const zc_plan *plan, zc_caller caller, zc_calls *calls) {
    for (const zc_bucket *bucket = plan->buckets; bucket < plan->buckets + plan->bucket_count; bucket++)
        if (bucket->trainable)
            count_bucket(plan, bucket, calls);
    bool meets = caller == ZC_CALLER_PACKAGE, offloads = plan->settings->offload_optimizer.tier != ZC_TIER_DEVICE;
    uint64_t lamb_sums = plan->ranks > 1 ? !zc_plan_updates_all(plan) + (plan->on_gpu && offloads) : 0;
    calls->votes += 1 + meets;
    calls->launches +=
        ALL_REDUCES_OF_A_STEP + meets + lamb_sums * count_pieces(zc_plan_lamb_squares(plan) * sizeof(zc_exact_sum));
}

zc_status zc_plan_count_calls(const zc_plan *plan, zc_caller caller, zc_calls *calls) {
    *calls = (zc_calls){0};
    if (plan->replicas == 1)
        return ZC_OK;
    int *order = calloc(2 * (size_t)plan->unit_count, sizeof *order);
    if (!order)
        return ZC_NO_MEMORY();
    for (int at = 0, count = list_acquires(plan, caller, order); at < count; at++) {
        uint64_t gathers = count_gathers(plan, order, count, at);
        calls->votes += gathers;
        calls->launches += plan->ranks > 1 ? gathers * count_gathered_buckets(plan, &plan->units[order[at]]) : 0;
    }
    free(order);
    if (plan->trains)
        count_step(plan, caller, calls);
    return ZC_OK;
}
