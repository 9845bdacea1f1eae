/* What would make a job fit, or run faster.
 *
 * A search goes through the stages, smaller micro-batches, meshes and offload in that order, and ends at the first that
 * fits. Recomputation and tiles cost arithmetic instead, so each has a search of its own, and the fastest result wins.
 */
#include "cli/plan/forecast.h"

enum { MOST_RANKS_ADVISED = 1 << 16, USUAL_TILE = 2048 };

/* From the least loss of speed to the most. None of them changes the results. */
static const struct remedy {
    int64_t stage;
    zc_tier optimizer, parameters;
} remedies[] = {{1, ZC_TIER_DEVICE, ZC_TIER_DEVICE}, {2, ZC_TIER_DEVICE, ZC_TIER_DEVICE},
                {3, ZC_TIER_DEVICE, ZC_TIER_DEVICE}, {2, ZC_TIER_HOST, ZC_TIER_DEVICE},
                {3, ZC_TIER_HOST, ZC_TIER_DEVICE},   {3, ZC_TIER_HOST, ZC_TIER_HOST},
                {3, ZC_TIER_DISK, ZC_TIER_DEVICE},   {3, ZC_TIER_DISK, ZC_TIER_DISK}};

typedef struct search {
    const zc_forecast *forecast;
    bool found;
    zc_variant variant; /* this and the rest are of the last trial */
    uint64_t need;
    double seconds;
    bool engine_fits, state_fits; /* without activations, and also without buffers */
} search;

static zc_status try_out(search *s, const zc_variant *variant) {
    zc_forecast trial;
    zc_status status = zc_forecast_vary(s->forecast, variant, &trial);
    if (status == ZC_ERR_INPUT) /* a variant that the engine would refuse is no advice, and no fault of the user's */
        trial.need = UINT64_MAX;
    else
        ZC_TRY(status);
    uint64_t beside_activations = trial.need - trial.activations.peak;
    *s = (search){s->forecast,
                  trial.need <= trial.limit,
                  *variant,
                  trial.need,
                  trial.time.seconds,
                  beside_activations <= trial.limit,
                  beside_activations - trial.footprint.bytes[ZC_KIND_BUFFERS][ZC_TIER_DEVICE] -
                          trial.reference[ZC_TIER_DEVICE] <=
                      trial.limit};
    return ZC_OK;
}

/* ---- The flags that give a variant ---- */

static void append_offload(zc_text *out, const char *section, zc_tier was, zc_tier tier) {
    if (tier != was)
        zc_text_printf(out, " --set zero_optimization.%s.device=%s", section, tier == ZC_TIER_HOST ? "cpu" : "nvme");
    if (tier != was && tier == ZC_TIER_DISK)
        zc_text_printf(out, " --set zero_optimization.%s.nvme_path=FOLDER", section);
}

static void append_switch(zc_text *out, const char *key, bool was, bool is) {
    if (is != was)
        zc_text_printf(out, " --set %s=%s", key, is ? "true" : "false");
}

/* Where the config states the global batch, it must follow the ranks. */
static void append_ranks(const zc_forecast *forecast, const zc_variant *variant, zc_text *out) {
    const zc_settings *settings = &variant->settings;
    const zc_entry *batch = &forecast->resolved->entries[zc_key_find("train_batch_size") - zc_keys];
    zc_text_printf(out, " --ranks %d", variant->ranks);
    if (variant->node_size)
        zc_text_printf(out, " --nnodes %d", variant->ranks / variant->node_size);
    if (batch->origin > ZC_FROM_HOST && !batch->automatic)
        zc_text_printf(out, " --set train_batch_size=%lld",
                       (long long)settings->micro_batch * settings->accumulation *
                           zc_mesh_axis_of(settings, variant->ranks, ZC_AXIS_DATA).size);
}

static void append_changes(const zc_forecast *forecast, const zc_variant *variant, zc_advice *advice) {
    const zc_settings *given = &forecast->resolved->settings, *settings = &variant->settings;
    zc_text *out = &advice->text;
    advice->recomputes = settings->recompute.run_length != given->recompute.run_length;
    advice->tiles = variant->tile != forecast->script.tile;
    if (variant->ranks != forecast->resolved->job.ranks)
        append_ranks(forecast, variant, out);
    if (advice->recomputes)
        zc_text_printf(out, forecast->is_trainers ? " --set " ZC_RECOMPUTE_KEY "=1" : " --recompute");
    if (advice->tiles)
        zc_text_printf(out, " --tile %lld", (long long)variant->tile);
    if (settings->zero_stage != given->zero_stage)
        zc_text_printf(out, " --set zero_optimization.stage=%d", (int)settings->zero_stage);
    if (settings->degrees.expert != given->degrees.expert)
        zc_text_printf(out, " --set expert_parallel.enabled=true --set expert_parallel.autoep_size=%d",
                       (int)settings->degrees.expert);
    if (settings->degrees.tensor != given->degrees.tensor)
        zc_text_printf(out, " --set tensor_parallel.autotp_size=%d", (int)settings->degrees.tensor);
    if (settings->degrees.sequence != given->degrees.sequence)
        zc_text_printf(out, " --set sequence_parallel_size=%d", (int)settings->degrees.sequence);
    if (settings->accumulation != given->accumulation)
        zc_text_printf(out, " --set train_micro_batch_size_per_gpu=%lld --set gradient_accumulation_steps=%lld",
                       (long long)settings->micro_batch, (long long)settings->accumulation);
    append_switch(out, "bf16.bf16_master_weights_and_grads", given->optimizer.bf16_masters,
                  settings->optimizer.bf16_masters);
    append_switch(out, "bf16.bf16_optimizer_states", given->optimizer.bf16_states, settings->optimizer.bf16_states);
    append_switch(out, "zerocast.eight_bit_moments", given->optimizer.eight_bit_moments,
                  settings->optimizer.eight_bit_moments);
    append_offload(out, "offload_optimizer", given->offload_optimizer.tier, settings->offload_optimizer.tier);
    append_offload(out, "offload_param", given->offload_param.tier, settings->offload_param.tier);
}

static void write_advice(const search *s, zc_advice *advice) {
    if (!s->found)
        return;
    zc_text_printf(&advice->text, "it needs %s with", zc_bytes_label(s->need).text);
    append_changes(s->forecast, &s->variant, advice);
    advice->seconds = s->seconds;
}

/* ---- Meshes. The global batch stays. ---- */

static bool may_split(const zc_forecast *forecast, const zc_variant *variant) {
    const zc_lossy_settings *lossy = &variant->settings.lossy;
    zc_degrees degrees = variant->settings.degrees;
    int64_t ranks = variant->ranks / variant->settings.pipe_stages;
    return forecast->sized->is_described &&
           !(lossy->weights || lossy->frozen_weights || lossy->gradients || lossy->top_k) &&
           !(forecast->sized->is_quantised && degrees.tensor * degrees.expert > 1) &&
           ranks % (degrees.tensor * degrees.sequence) == 0 && ranks % degrees.expert == 0 &&
           zc_transformer_check(&forecast->sized->transformer, degrees) == ZC_OK;
}

/* A group stays within a node, since its collectives are in every layer's way. */
static bool may_use(const zc_forecast *forecast, const zc_variant *variant) {
    zc_degrees degrees = variant->settings.degrees;
    int64_t ranks = variant->ranks / variant->settings.pipe_stages;
    int64_t node = forecast->node_size ? forecast->node_size : ranks % ZC_USUAL_NODE ? ranks : ZC_USUAL_NODE;
    bool has_own_sequence = degrees.sequence == forecast->resolved->settings.degrees.sequence;
    return may_split(forecast, variant) && node % (degrees.tensor * (has_own_sequence ? 1 : degrees.sequence)) == 0 &&
           node % degrees.expert == 0;
}

/* With the largest expert groups that the job can have, unless it has chosen its own. */
static zc_variant with_experts(const zc_forecast *forecast, const zc_variant *variant) {
    zc_variant trial = *variant;
    zc_degrees *degrees = &trial.settings.degrees;
    for (degrees->expert = forecast->sized->transformer.experts;
         variant->settings.degrees.expert == 1 && degrees->expert > 1; degrees->expert--)
        if (may_use(forecast, &trial))
            return trial;
    return *variant;
}

/* A pipeline's layers would have to be prepared for it by hand. */
static bool can_change_passes(const zc_forecast *forecast) {
    return zc_counts_activations(forecast) && !forecast->is_trainers && forecast->resolved->settings.pipe_stages == 1;
}

static zc_status try_sequence_ranks(search *s, zc_variant variant, bool within_a_node) {
    while (!s->found && can_change_passes(s->forecast) && s->engine_fits) {
        variant.settings.degrees.sequence *= 2;
        variant.settings.accumulation *= 2;
        if (!(within_a_node ? may_use : may_split)(s->forecast, &variant))
            return ZC_OK;
        ZC_TRY(try_out(s, &variant));
    }
    return ZC_OK;
}

/* Expert and tensor groups shrink the units that stage 3 gathers, and sequence groups the activations. */
static zc_status try_meshes(search *s, const zc_variant *given) {
    zc_variant variant = with_experts(s->forecast, given);
    do {
        ZC_TRY(try_out(s, &variant));
        ZC_TRY(try_sequence_ranks(s, variant, true));
        variant.settings.degrees.tensor *= 2;
        variant.settings.accumulation *= 2;
    } while (!s->found && may_use(s->forecast, &variant));
    return ZC_OK;
}

static zc_status advise_experts(zc_forecast *forecast) {
    zc_variant given = zc_variant_given(forecast), variant = with_experts(forecast, &given);
    zc_forecast trial;
    ZC_TRY(zc_forecast_vary(forecast, &variant, &trial));
    uint64_t bytes = trial.traffic.gradients + trial.traffic.parameters;
    if (trial.need > forecast->limit || bytes + trial.exchanges.expert >= forecast->traffic.gradients +
                                                                              forecast->traffic.parameters +
                                                                              forecast->exchanges.expert)
        return ZC_OK;
    zc_text_printf(&forecast->mesh_advice.text, "it needs %s, and receives %s of gradients and parameters, with",
                   zc_bytes_label(trial.need).text, zc_bytes_label(bytes).text);
    append_changes(forecast, &variant, &forecast->mesh_advice);
    forecast->mesh_advice.seconds = trial.time.seconds;
    return ZC_OK;
}

/* ---- Stages, micro-batches and offload ---- */

static zc_variant with_remedy(zc_variant variant, const struct remedy *remedy) {
    zc_settings *settings = &variant.settings;
    bool trains = settings->optimizer.kind != ZC_OPT_NONE;
    if (remedy->stage > settings->zero_stage)
        settings->zero_stage = trains ? remedy->stage : 3;
    if (trains && remedy->optimizer > settings->offload_optimizer.tier)
        settings->offload_optimizer.tier = remedy->optimizer;
    if (remedy->parameters > settings->offload_param.tier)
        settings->offload_param.tier = remedy->parameters;
    return variant;
}

/* By its smallest factor, so that the global batch stays. False if it cannot help. */
static bool shrink_micro_batch(const zc_forecast *forecast, zc_settings *settings) {
    int64_t factor = 2;
    if (settings->micro_batch == 1 || !zc_counts_activations(forecast))
        return false;
    while (settings->micro_batch % factor)
        factor = factor * factor > settings->micro_batch ? settings->micro_batch : factor + 1;
    settings->micro_batch /= factor;
    settings->accumulation *= factor;
    return true;
}

static bool offloads_otherwise(const zc_variant *variant, const zc_variant *given) {
    return variant->settings.offload_optimizer.tier != given->settings.offload_optimizer.tier ||
           variant->settings.offload_param.tier != given->settings.offload_param.tier;
}

/* Neither a smaller micro-batch nor a mesh shrinks the state, and a large model's trials take long. */
static zc_status try_remedy(search *s, zc_variant variant) {
    ZC_TRY(try_out(s, &variant));
    if (!s->state_fits)
        return ZC_OK;
    while (!s->found && shrink_micro_batch(s->forecast, &variant.settings))
        ZC_TRY(try_out(s, &variant));
    return !s->found && variant.settings.zero_stage == 3 ? try_meshes(s, &variant) : ZC_OK;
}

static zc_status try_remedies(search *s, const zc_variant *given, bool may_offload) {
    /* A higher stage comes before a smaller micro-batch. */
    for (int64_t stage = given->settings.zero_stage; given->settings.zero_stage < 3 && stage <= 3 && !s->found;
         stage++) {
        zc_variant variant = with_remedy(*given, &(struct remedy){stage});
        ZC_TRY(try_out(s, &variant));
    }
    zc_variant last = *given;
    for (size_t i = 0; i < ZC_COUNT_OF(remedies) && !s->found && (may_offload || !remedies[i].optimizer); i++) {
        zc_variant variant = with_remedy(*given, &remedies[i]);
        if (!i || variant.settings.zero_stage != last.settings.zero_stage || offloads_otherwise(&variant, &last))
            ZC_TRY(try_remedy(s, variant));
        last = variant;
    }
    return ZC_OK;
}

/* ---- Recomputation and tiles ---- */

enum { TILES = 1, RECOMPUTES = 2, WAYS = 4 };

/* False if the job cannot take one of them, or has it already. */
static bool add_savings(const zc_forecast *forecast, int ways, zc_variant *variant) {
    bool trains = variant->settings.optimizer.kind != ZC_OPT_NONE;
    if ((ways & TILES && (!trains || !can_change_passes(forecast) || variant->tile)) ||
        (ways & RECOMPUTES && forecast->all_recomputed >= forecast->activations.peak))
        return false;
    variant->tile = ways & TILES ? USUAL_TILE : variant->tile;
    variant->settings.recompute.run_length = ways & RECOMPUTES ? 1 : variant->settings.recompute.run_length;
    return true;
}

static zc_status try_savings(search *best, const zc_variant *given, bool may_offload) {
    for (int ways = 0; ways < WAYS; ways++) {
        zc_variant variant = *given;
        search s = {best->forecast};
        ZC_TRY(add_savings(s.forecast, ways, &variant) ? try_remedies(&s, &variant, may_offload) : ZC_OK);
        if (s.found && (!best->found || s.seconds < best->seconds))
            *best = s;
    }
    return ZC_OK;
}

/* From the least loss of precision to the most. */
static zc_status try_small_state(search *s) {
    zc_variant variant = zc_variant_given(s->forecast);
    zc_settings *settings = &variant.settings;
    zc_optimizer_settings *optimizer = &settings->optimizer;
    if (optimizer->kind == ZC_OPT_NONE || optimizer->kind == ZC_OPT_LAMB || optimizer->kind == ZC_OPT_CUSTOM)
        return ZC_OK;
    bool has_state = zc_optimizer_states(optimizer);
    optimizer->bf16_states = has_state && !optimizer->eight_bit_moments;
    ZC_TRY(try_savings(s, &variant, false));
    optimizer->bf16_masters = settings->bf16;
    settings->sum_dtype = settings->bf16 && !settings->reproducible ? ZC_BF16 : settings->sum_dtype;
    ZC_TRY(s->found ? ZC_OK : try_savings(s, &variant, false));
    optimizer->bf16_states = false;
    optimizer->eight_bit_moments = has_state;
    return s->found ? ZC_OK : try_savings(s, &variant, false);
}

/* The last resort, with all that saves activations, and with sequence groups that may span nodes. */
static zc_status try_more_ranks(search *s) {
    zc_variant variant = with_remedy(zc_variant_given(s->forecast), &(struct remedy){.stage = 3});
    add_savings(s->forecast, TILES, &variant);
    add_savings(s->forecast, RECOMPUTES, &variant);
    while (shrink_micro_batch(s->forecast, &variant.settings))
        continue;
    for (; variant.ranks <= MOST_RANKS_ADVISED && !s->found; variant.ranks *= 2) {
        ZC_TRY(try_out(s, &variant));
        ZC_TRY(try_sequence_ranks(s, variant, false));
        if (!variant.node_size && s->forecast->hardware->is_given && 2 * variant.ranks > ZC_USUAL_NODE)
            variant.node_size = variant.ranks;
    }
    return ZC_OK;
}

zc_status zc_forecast_advise(zc_forecast *forecast) {
    zc_variant given = zc_variant_given(forecast);
    search exact = {forecast}, less_precise = {forecast};
    if (forecast->need <= forecast->limit)
        return advise_experts(forecast);
    ZC_TRY(try_savings(&exact, &given, true));
    if (!exact.found || offloads_otherwise(&exact.variant, &given))
        ZC_TRY(try_small_state(&less_precise));
    ZC_TRY(exact.found ? ZC_OK : try_more_ranks(&exact));
    write_advice(&exact, &forecast->advice);
    if (!exact.found || less_precise.seconds <= exact.seconds || exact.variant.ranks != given.ranks)
        write_advice(&less_precise, &forecast->precision_advice);
    if (!exact.found)
        zc_text_printf(&forecast->advice.text, "no stage, offload or number of ranks makes it fit");
    return ZC_OK;
}
