/* The bytes that a rank receives in a step. */
#include "plan/memory.h"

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
