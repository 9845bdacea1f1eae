#include "cli/plan/forecast.h"

#include <stdio.h>

#include "cli/cli.h"
#include "cli/launch.h"

static zc_status declare_model(zc_forecast *forecast, const zc_settings *settings) {
    const zc_sized_model *sized = forecast->sized;
    zc_degrees degrees = settings->degrees;
    zc_model_destroy(&forecast->model);
    forecast->is_trainers =
        sized->built_in && !sized->lora_rank && degrees.sequence * degrees.expert * degrees.tensor == 1;
    forecast->caller = forecast->is_trainers || !sized->transformer.vocabulary || settings->pipe_stages > 1
                           ? ZC_CALLER_PLAIN
                       : sized->transformer.tied ? ZC_CALLER_PACKAGE_TIED
                                                 : ZC_CALLER_PACKAGE;
    if (forecast->is_trainers) {
        ZC_TRY(zc_model_new(&forecast->model));
        return zc_shape_declare(&sized->shape, forecast->model);
    }
    ZC_TRY(zc_transformer_check(&sized->transformer, degrees));
    return zc_transformer_declare(
        &sized->transformer,
        (zc_declaring){degrees, sized->lora_rank, sized->is_quantised, forecast->caller != ZC_CALLER_PLAIN},
        &forecast->model);
}

static const char *never_called(void *context, const zc_owned_tensor *tensor) {
    (void)context, (void)tensor;
    return "a plan takes no step";
}

/* The caller destroys the plan, and may pass NULL for it. */
static zc_status estimate(zc_forecast *forecast, const zc_settings *settings, int ranks, zc_plan **out) {
    const zc_sized_model *sized = forecast->sized;
    zc_layering layering = zc_layering_for(settings);
    zc_settings planned = *settings;
    zc_plan *plan;
    ZC_TRY(declare_model(forecast, settings));
    if (sized->own_state_bytes >= 0)
        ZC_TRY(
            zc_model_set_tensor_optimizer(forecast->model, never_called, "own", (double)sized->own_state_bytes, NULL));
    forecast->on_cpus =
        forecast->is_trainers && (forecast->node_size ? forecast->node_size : ranks) <= ZC_MAX_LOCAL_RANKS;
    forecast->model->layered = layering.way != ZC_WHOLE && forecast->caller == ZC_CALLER_PLAIN;
    ZC_TRY(forecast->model->layered && forecast->is_trainers
               ? zc_layers_describe(&sized->shape, &layering, forecast->model)
               : ZC_OK);
    /* Of other models, neither times nor types nor activations are known. */
    if (!forecast->is_trainers) {
        planned.recompute = (zc_recompute_settings){0};
        if (layering.is_timed || strchr(planned.pipeline.partition, ':'))
            snprintf(planned.pipeline.partition, sizeof planned.pipeline.partition, "parameters");
    }
    /* A count or a built-in name does not say what experts there are. */
    planned.degrees.expert = sized->is_described ? planned.degrees.expert : 1;
    ZC_TRY(zc_plan_new(&planned, forecast->model,
                       (zc_site){ranks, -1, forecast->on_cpus && forecast->node_size != 1, !forecast->on_cpus,
                                 .node_size = forecast->node_size},
                       &plan));
    plan->settings = settings;
    forecast->footprint = zc_plan_footprint(plan);
    forecast->traffic = zc_plan_traffic(plan);
    forecast->activations =
        forecast->is_trainers
            ? zc_gpt2_bytes_on_cpu(&sized->shape, layering.way, layering.micro_batch) + plan->activations
            : 0;
    forecast->need = forecast->activations + forecast->footprint.by_tier[ZC_TIER_DEVICE];
    if (out)
        *out = plan;
    else
        zc_plan_destroy(&plan);
    return ZC_OK;
}

zc_status zc_forecast_vary(const zc_forecast *forecast, const zc_settings *settings, int ranks, zc_forecast *trial) {
    *trial = (zc_forecast){.sized = forecast->sized, .node_size = forecast->node_size};
    zc_status status = estimate(trial, settings, ranks, NULL);
    zc_forecast_free(trial);
    return status;
}

zc_status zc_forecast_make(zc_forecast *forecast) {
    zc_plan *plan;
    ZC_TRY(estimate(forecast, &forecast->resolved->settings, forecast->resolved->job.ranks, &plan));
    forecast->has_calls = !plan->model->layered;
    zc_status status = forecast->has_calls         ? zc_plan_count_calls(plan, forecast->caller, &forecast->calls)
                       : plan->pipeline.stages > 1 ? zc_forecast_describe_stages(forecast, plan)
                                                   : ZC_OK;
    zc_plan_destroy(&plan);
    ZC_TRY(status);
    return forecast->limit ? zc_forecast_advise(forecast) : ZC_OK;
}

void zc_forecast_free(zc_forecast *forecast) {
    zc_model_destroy(&forecast->model);
    zc_text_free(&forecast->advice);
    zc_text_free(&forecast->mesh_advice);
    zc_text_free(&forecast->precision_advice);
    zc_text_free(&forecast->stages);
    zc_text_free(&forecast->stages_json);
}
