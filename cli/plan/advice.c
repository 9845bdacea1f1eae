/* What would make a job fit, or run faster. */
#include "cli/plan/forecast.h"

enum { MOST_RANKS_ADVISED = 1 << 16, USUAL_NODE = 8 };

/* From the least loss of speed to the most. None of them changes the results. */
static const struct remedy {
    int64_t stage;
    zc_tier optimizer, parameters;
} remedies[] = {{1, ZC_TIER_DEVICE, ZC_TIER_DEVICE}, {2, ZC_TIER_DEVICE, ZC_TIER_DEVICE},
                {3, ZC_TIER_DEVICE, ZC_TIER_DEVICE}, {2, ZC_TIER_HOST, ZC_TIER_DEVICE},
                {3, ZC_TIER_HOST, ZC_TIER_DEVICE},   {3, ZC_TIER_HOST, ZC_TIER_HOST},
                {3, ZC_TIER_DISK, ZC_TIER_DEVICE},   {3, ZC_TIER_DISK, ZC_TIER_DISK}};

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

static void append_changes(const zc_forecast *forecast, const zc_settings *settings, int ranks, zc_text *out) {
    const zc_settings *given = &forecast->resolved->settings;
    if (ranks != forecast->resolved->job.ranks)
        zc_text_printf(out, " --ranks %d", ranks);
    if (settings->zero_stage != given->zero_stage)
        zc_text_printf(out, " --set zero_optimization.stage=%d", (int)settings->zero_stage);
    if (settings->degrees.expert != given->degrees.expert)
        zc_text_printf(out, " --set expert_parallel.enabled=true --set expert_parallel.autoep_size=%d",
                       (int)settings->degrees.expert);
    if (settings->degrees.tensor != given->degrees.tensor)
        zc_text_printf(out, " --set tensor_parallel.autotp_size=%d", (int)settings->degrees.tensor);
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

/* Leaves `advice` empty unless these settings fit. */
static zc_status try_out(zc_forecast *forecast, const zc_settings *settings, int ranks) {
    zc_forecast trial;
    ZC_TRY(zc_forecast_vary(forecast, settings, ranks, &trial));
    if (trial.need > forecast->limit)
        return ZC_OK;
    zc_text_printf(&forecast->advice, "it needs %s with", zc_bytes_label(trial.need).text);
    append_changes(forecast, settings, ranks, &forecast->advice);
    return ZC_OK;
}

/* ---- Meshes. A group stays within a node, since its collectives are in every layer's way. ---- */

static bool may_use(const zc_forecast *forecast, const zc_settings *settings) {
    const zc_lossy_settings *lossy = &settings->lossy;
    zc_degrees degrees = settings->degrees;
    int64_t ranks = forecast->resolved->job.ranks / settings->pipe_stages, node = forecast->node_size
                                                                                      ? forecast->node_size
                                                                                  : ranks % USUAL_NODE ? ranks
                                                                                                       : USUAL_NODE;
    return forecast->sized->is_described &&
           !(lossy->weights || lossy->frozen_weights || lossy->gradients || lossy->top_k) &&
           ranks % (degrees.tensor * degrees.sequence) == 0 && ranks % degrees.expert == 0 &&
           node % degrees.tensor == 0 && node % degrees.expert == 0 &&
           zc_transformer_check(&forecast->sized->transformer, degrees) == ZC_OK;
}

/* With the largest expert groups that the job can have, unless it has chosen its own. */
static zc_settings with_experts(const zc_forecast *forecast, zc_settings settings) {
    zc_settings trial = settings;
    for (trial.degrees.expert = forecast->sized->transformer.experts;
         settings.degrees.expert == 1 && trial.degrees.expert > 1; trial.degrees.expert--)
        if (may_use(forecast, &trial))
            return trial;
    return settings;
}

/* Both axes shrink the units that stage 3 gathers. The global batch stays. */
static zc_status try_meshes(zc_forecast *forecast, zc_settings settings) {
    settings = with_experts(forecast, settings);
    ZC_TRY(try_out(forecast, &settings, forecast->resolved->job.ranks));
    while (!forecast->advice.length) {
        settings.degrees.tensor *= 2;
        settings.accumulation *= 2;
        if (!may_use(forecast, &settings))
            return ZC_OK;
        ZC_TRY(try_out(forecast, &settings, forecast->resolved->job.ranks));
    }
    return ZC_OK;
}

static zc_status advise_experts(zc_forecast *forecast) {
    zc_settings settings = with_experts(forecast, forecast->resolved->settings);
    zc_forecast trial;
    ZC_TRY(zc_forecast_vary(forecast, &settings, forecast->resolved->job.ranks, &trial));
    uint64_t bytes = trial.traffic.gradients + trial.traffic.parameters;
    if (trial.need > forecast->limit || bytes >= forecast->traffic.gradients + forecast->traffic.parameters)
        return ZC_OK;
    zc_text_printf(&forecast->mesh_advice, "it needs %s, and receives %s of gradients and parameters, with",
                   zc_bytes_label(trial.need).text, zc_bytes_label(bytes).text);
    append_changes(forecast, &settings, forecast->resolved->job.ranks, &forecast->mesh_advice);
    return ZC_OK;
}

/* ---- Stages and offload ---- */

static zc_settings with_remedy(zc_settings settings, const struct remedy *remedy) {
    bool trains = settings.optimizer.kind != ZC_OPT_NONE;
    if (remedy->stage > settings.zero_stage)
        settings.zero_stage = trains ? remedy->stage : 3;
    if (trains && remedy->optimizer > settings.offload_optimizer.tier)
        settings.offload_optimizer.tier = remedy->optimizer;
    if (remedy->parameters > settings.offload_param.tier)
        settings.offload_param.tier = remedy->parameters;
    return settings;
}

/* Without offload, unless `may_offload`. */
static zc_status try_remedies(zc_forecast *forecast, const zc_settings *given, bool may_offload) {
    int ranks = forecast->resolved->job.ranks;
    for (size_t i = 0; i < ZC_COUNT_OF(remedies) && !forecast->advice.length; i++) {
        zc_settings settings = with_remedy(*given, &remedies[i]);
        if (remedies[i].optimizer && !may_offload)
            return ZC_OK;
        ZC_TRY(try_out(forecast, &settings, ranks));
        if (!forecast->advice.length && settings.zero_stage == 3)
            ZC_TRY(try_meshes(forecast, settings));
        /* Smaller micro-batches cost less than the next remedy does, from stage 3 on. */
        while (!forecast->advice.length && settings.zero_stage == 3 && forecast->activations &&
               settings.micro_batch % 2 == 0) {
            settings.micro_batch /= 2;
            settings.accumulation *= 2;
            ZC_TRY(try_out(forecast, &settings, ranks));
        }
    }
    return ZC_OK;
}

/* From the least loss of precision to the most. */
static zc_status try_small_state(zc_forecast *forecast) {
    zc_settings settings = forecast->resolved->settings;
    zc_optimizer_settings *optimizer = &settings.optimizer;
    if (optimizer->kind == ZC_OPT_NONE || optimizer->kind == ZC_OPT_LAMB || optimizer->kind == ZC_OPT_CUSTOM)
        return ZC_OK;
    bool has_state = zc_optimizer_states(optimizer);
    optimizer->bf16_states = has_state && !optimizer->eight_bit_moments;
    ZC_TRY(try_remedies(forecast, &settings, false));
    optimizer->bf16_masters = settings.bf16;
    settings.sum_dtype = settings.bf16 && !settings.reproducible ? ZC_BF16 : settings.sum_dtype;
    ZC_TRY(try_remedies(forecast, &settings, false));
    optimizer->bf16_states = false;
    optimizer->eight_bit_moments = has_state;
    return try_remedies(forecast, &settings, false);
}

zc_status zc_forecast_advise(zc_forecast *forecast) {
    const zc_settings *given = &forecast->resolved->settings;
    if (forecast->need <= forecast->limit)
        return advise_experts(forecast);
    ZC_TRY(try_remedies(forecast, given, false));
    if (forecast->advice.length)
        return ZC_OK;
    ZC_TRY(try_small_state(forecast));
    forecast->precision_advice = forecast->advice;
    forecast->advice = (zc_text){0};
    ZC_TRY(try_remedies(forecast, given, true));
    zc_settings sharded = with_remedy(*given, &(struct remedy){.stage = 3});
    for (int more = 2 * forecast->resolved->job.ranks; more <= MOST_RANKS_ADVISED && !forecast->advice.length;
         more *= 2)
        ZC_TRY(try_out(forecast, &sharded, more));
    if (!forecast->advice.length)
        zc_text_printf(&forecast->advice, "no stage, offload or number of ranks makes it fit");
    return ZC_OK;
}
