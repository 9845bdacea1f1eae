#include "cli/plan/forecast.h"

#include <stdio.h>

#include "cli/cli.h"
#include "cli/launch.h"

enum { MOST_RANKS_ADVISED = 1 << 16 };

/* From the least loss of speed to the most. None of them changes the results. */
static const struct remedy {
    int64_t stage;
    zc_tier optimizer, parameters;
} remedies[] = {{1, ZC_TIER_DEVICE, ZC_TIER_DEVICE}, {2, ZC_TIER_DEVICE, ZC_TIER_DEVICE},
                {3, ZC_TIER_DEVICE, ZC_TIER_DEVICE}, {2, ZC_TIER_HOST, ZC_TIER_DEVICE},
                {3, ZC_TIER_HOST, ZC_TIER_DEVICE},   {3, ZC_TIER_HOST, ZC_TIER_HOST},
                {3, ZC_TIER_DISK, ZC_TIER_DEVICE},   {3, ZC_TIER_DISK, ZC_TIER_DISK}};

zc_status zc_forecast_estimate(zc_forecast *forecast, const zc_settings *settings, int ranks, zc_plan **out) {
    const zc_sized_model *sized = forecast->sized;
    zc_layering layering = zc_layering_for(settings);
    zc_settings planned = *settings;
    zc_plan *plan;
    forecast->on_cpus = sized->built_in && (forecast->node_size ? forecast->node_size : ranks) <= ZC_MAX_LOCAL_RANKS;
    sized->model->layered = layering.way != ZC_WHOLE;
    ZC_TRY(sized->model->layered && sized->built_in ? zc_layers_describe(&sized->shape, &layering, sized->model)
                                                    : ZC_OK);
    /* Of other models, neither times nor types nor activations are known. */
    if (!sized->built_in) {
        planned.recompute = (zc_recompute_settings){0};
        if (layering.is_timed || strchr(planned.pipeline.partition, ':'))
            snprintf(planned.pipeline.partition, sizeof planned.pipeline.partition, "parameters");
    }
    forecast->caller = sized->in_package && settings->pipe_stages == 1 ? sized->package : ZC_CALLER_PLAIN;
    ZC_TRY(zc_plan_new(&planned, forecast->caller != ZC_CALLER_PLAIN ? sized->in_package : sized->model,
                       (zc_site){ranks, -1, forecast->on_cpus && forecast->node_size != 1, !forecast->on_cpus,
                                 .node_size = forecast->node_size},
                       &plan));
    plan->settings = settings;
    forecast->footprint = zc_plan_footprint(plan);
    forecast->traffic = zc_plan_traffic(plan);
    forecast->activations =
        sized->built_in ? zc_gpt2_bytes_on_cpu(&sized->shape, layering.way, layering.micro_batch) + plan->activations
                        : 0;
    forecast->need = forecast->activations + forecast->footprint.by_tier[ZC_TIER_DEVICE];
    if (out)
        *out = plan;
    else
        zc_plan_destroy(&plan);
    return ZC_OK;
}

static void append_offload(zc_text *out, const char *section, zc_tier was, zc_tier tier) {
    if (tier != was)
        zc_text_printf(out, " --set zero_optimization.%s.device=%s", section, tier == ZC_TIER_HOST ? "cpu" : "nvme");
    if (tier != was && tier == ZC_TIER_DISK)
        zc_text_printf(out, " --set zero_optimization.%s.nvme_path=FOLDER", section);
}

/* Leaves `advice` empty unless these settings fit. */
static zc_status try_out(zc_forecast *forecast, const zc_settings *settings, int ranks) {
    const zc_settings *given = &forecast->resolved->settings;
    zc_forecast trial = {.sized = forecast->sized, .node_size = forecast->node_size};
    ZC_TRY(zc_forecast_estimate(&trial, settings, ranks, NULL));
    if (trial.need > forecast->limit)
        return ZC_OK;
    zc_text *out = &forecast->advice;
    zc_text_printf(out, "it needs %s with", zc_bytes_label(trial.need).text);
    if (ranks != forecast->resolved->job.ranks)
        zc_text_printf(out, " --ranks %d", ranks);
    if (settings->zero_stage != given->zero_stage)
        zc_text_printf(out, " --set zero_optimization.stage=%d", (int)settings->zero_stage);
    if (settings->micro_batch != given->micro_batch)
        zc_text_printf(out, " --set train_micro_batch_size_per_gpu=%lld --set gradient_accumulation_steps=%lld",
                       (long long)settings->micro_batch, (long long)settings->accumulation);
    append_offload(out, "offload_optimizer", given->offload_optimizer.tier, settings->offload_optimizer.tier);
    append_offload(out, "offload_param", given->offload_param.tier, settings->offload_param.tier);
    return ZC_OK;
}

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

static zc_status advise(zc_forecast *forecast) {
    const zc_settings *given = &forecast->resolved->settings;
    int ranks = forecast->resolved->job.ranks;
    for (size_t i = 0; i < ZC_COUNT_OF(remedies) && !forecast->advice.length; i++) {
        zc_settings settings = with_remedy(*given, &remedies[i]);
        ZC_TRY(try_out(forecast, &settings, ranks));
        /* Smaller micro-batches cost less than the next remedy does, from stage 3 on. */
        while (!forecast->advice.length && settings.zero_stage == 3 && forecast->activations &&
               settings.micro_batch % 2 == 0) {
            settings.micro_batch /= 2;
            settings.accumulation *= 2;
            ZC_TRY(try_out(forecast, &settings, ranks));
        }
    }
    zc_settings sharded = with_remedy(*given, &(struct remedy){.stage = 3});
    for (int more = 2 * ranks; more <= MOST_RANKS_ADVISED && !forecast->advice.length; more *= 2)
        ZC_TRY(try_out(forecast, &sharded, more));
    if (!forecast->advice.length)
        zc_text_printf(&forecast->advice, "no stage, offload or number of ranks makes it fit");
    return ZC_OK;
}

zc_status zc_forecast_make(zc_forecast *forecast) {
    zc_plan *plan;
    ZC_TRY(zc_forecast_estimate(forecast, &forecast->resolved->settings, forecast->resolved->job.ranks, &plan));
    forecast->has_calls = !plan->model->layered;
    zc_status status = forecast->has_calls         ? zc_plan_count_calls(plan, forecast->caller, &forecast->calls)
                       : plan->pipeline.stages > 1 ? zc_forecast_describe_stages(forecast, plan)
                                                   : ZC_OK;
    zc_plan_destroy(&plan);
    ZC_TRY(status);
    return forecast->limit && forecast->need > forecast->limit ? advise(forecast) : ZC_OK;
}
