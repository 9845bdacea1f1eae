#include "cli/plan/forecast.h"

#include <stdio.h>
#include <stdlib.h>

#include "cli/cli.h"
#include "cli/launch.h"

static zc_status declare_model(zc_forecast *forecast, const zc_settings *settings) {
    const zc_sized_model *sized = forecast->sized;
    zc_degrees degrees = settings->degrees;
    zc_model_destroy(&forecast->model);
    forecast->is_trainers = zc_is_trainers(sized, settings);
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

static zc_status describe_layers(zc_forecast *forecast, const zc_settings *settings) {
    zc_layering layering = zc_layering_for(settings);
    zc_model *model = forecast->model;
    model->layered = forecast->is_trainers ? layering.way != ZC_WHOLE : settings->pipe_stages > 1;
    if (forecast->is_trainers)
        return model->layered ? zc_layers_describe(&forecast->sized->shape, &layering, model) : ZC_OK;
    zc_micro_batch batch = zc_micro_batch_of(forecast->sized, forecast->script, settings);
    return zc_counts_activations(forecast) ? zc_describe_activations(&batch, model) : ZC_OK;
}

/* The plan points to `settings` and the forecast's model. */
static zc_status make_plan(zc_forecast *forecast, const zc_settings *settings, int ranks, zc_plan **plan) {
    const zc_sized_model *sized = forecast->sized;
    zc_settings planned = *settings;
    ZC_TRY(declare_model(forecast, settings));
    if (sized->own_state_bytes >= 0)
        ZC_TRY(
            zc_model_set_tensor_optimizer(forecast->model, never_called, "own", (double)sized->own_state_bytes, NULL));
    ZC_TRY(describe_layers(forecast, settings));
    forecast->on_cpus = forecast->is_trainers && !forecast->hardware->is_given &&
                        (forecast->node_size ? forecast->node_size : ranks) <= ZC_MAX_LOCAL_RANKS;
    if (!zc_counts_activations(forecast) || !sized->transformer.layers)
        planned.recompute = (zc_recompute_settings){0};
    /* Of other models, neither the layers' times nor their types are known. */
    if (!forecast->is_trainers && (zc_layering_for(settings).is_timed || strchr(planned.pipeline.partition, ':')))
        snprintf(planned.pipeline.partition, sizeof planned.pipeline.partition, "parameters");
    /* A count or a built-in name does not say what experts there are. */
    planned.degrees.expert = sized->is_described ? planned.degrees.expert : 1;
    zc_site site = {ranks,
                    -1,
                    forecast->on_cpus && forecast->node_size != 1,
                    !forecast->on_cpus,
                    planned.recompute.rule == ZC_RECOMPUTE_ADAPTIVE ? forecast->limit : 0,
                    forecast->node_size};
    ZC_TRY(zc_plan_new(&planned, forecast->model, site, plan));
    (*plan)->settings = settings;
    return ZC_OK;
}

zc_activations zc_forecast_stage_activations(const zc_forecast *forecast, const zc_plan *plan, int stage,
                                             uint64_t held) {
    if (forecast->is_trainers || !zc_counts_activations(forecast))
        return (zc_activations){held};
    zc_micro_batch batch = zc_micro_batch_of(forecast->sized, forecast->script, plan->settings);
    return zc_count_activations(&batch, plan, stage, held);
}

/* The plan has chosen its fullest stage without the working memory of the layers and the loss. */
static void choose_fullest(zc_forecast *forecast, zc_plan *plan, const uint64_t *held) {
    uint64_t most = 0;
    int fullest = 0;
    for (int stage = 0; stage < plan->pipeline.stages; stage++) {
        zc_activations its = zc_forecast_stage_activations(forecast, plan, stage, held[stage]);
        zc_plan_size_arenas(plan, stage);
        uint64_t need = its.peak + zc_plan_footprint(plan).by_tier[ZC_TIER_DEVICE];
        if (need > most)
            most = need, fullest = stage, forecast->activations = its;
    }
    zc_plan_size_arenas(plan, fullest);
}

static zc_status play_pipeline(zc_forecast *forecast, zc_plan *plan, zc_lists *lists, uint64_t *held) {
    ZC_TRY(zc_lists_make(&plan->pipeline, (int)plan->settings->accumulation, plan->trains, lists));
    ZC_TRY(zc_lists_check(&plan->pipeline, lists, held));
    choose_fullest(forecast, plan, held);
    return zc_lists_idle_share(&plan->pipeline, lists, (double[]){1, 1, 1}, &forecast->idle_share);
}

static zc_status count_activations(zc_forecast *forecast, zc_plan *plan) {
    if (plan->pipeline.stages == 1) {
        forecast->activations = zc_forecast_stage_activations(forecast, plan, 0, plan->activations);
    } else {
        zc_lists lists = {0};
        uint64_t *held = calloc((size_t)plan->pipeline.stages, sizeof *held);
        zc_status status = held ? play_pipeline(forecast, plan, &lists, held) : ZC_NO_MEMORY();
        zc_lists_free(&lists);
        free(held);
        ZC_TRY(status);
    }
    if (forecast->is_trainers) {
        zc_layering layering = zc_layering_for(plan->settings);
        forecast->activations.peak += zc_gpt2_bytes_on_cpu(&forecast->sized->shape, layering.way, layering.micro_batch);
    }
    return ZC_OK;
}

static double recomputed_share(const zc_forecast *forecast, const zc_plan *plan) {
    double layers = 0, recomputed = 0;
    for (int unit = 0; unit < plan->model->unit_count; unit++) {
        bool is_layer = forecast->is_trainers || zc_transformer_is_layer(plan->model, unit);
        layers += is_layer;
        recomputed += is_layer && plan->pipeline.layers[unit].run_start != ZC_NOT_RECOMPUTED;
    }
    return layers ? recomputed / layers : 0;
}

/* A frozen copy in an engine of its own, sharded only at stage 3. Adapters need none: they are switched off. */
static zc_status add_reference(zc_forecast *forecast, const zc_variant *variant) {
    zc_sized_model sized = *forecast->sized;
    zc_forecast frozen = {.sized = &sized, forecast->hardware, .node_size = forecast->node_size};
    zc_settings settings = variant->settings;
    zc_plan *plan = NULL;
    sized.own_state_bytes = -1;
    settings.optimizer.kind = ZC_OPT_NONE;
    settings.zero_stage = settings.zero_stage == 3 ? 3 : 0;
    settings.offload_optimizer.tier = ZC_TIER_DEVICE;
    zc_status status = make_plan(&frozen, &settings, variant->ranks, &plan);
    if (status == ZC_OK) {
        zc_footprint footprint = zc_plan_footprint(plan);
        zc_traffic traffic = zc_plan_traffic(plan);
        for (int tier = 0; tier < ZC_TIER_COUNT && !sized.lora_rank; tier++)
            forecast->reference[tier] = footprint.by_tier[tier];
        forecast->traffic.parameters += traffic.parameters;
        forecast->traffic.between_nodes += traffic.between_nodes;
    }
    zc_plan_destroy(&plan);
    zc_forecast_free(&frozen);
    return status;
}

/* The caller destroys the plan, also after a failure. */
static zc_status estimate(zc_forecast *forecast, const zc_variant *variant, zc_plan **out) {
    forecast->script.tile = variant->tile;
    ZC_TRY(make_plan(forecast, &variant->settings, variant->ranks, out));
    zc_plan *plan = *out;
    ZC_TRY(count_activations(forecast, plan));
    forecast->footprint = zc_plan_footprint(plan);
    forecast->traffic = zc_plan_traffic(plan);
    ZC_TRY(forecast->script.has_reference ? add_reference(forecast, variant) : ZC_OK);
    forecast->need =
        forecast->activations.peak + forecast->footprint.by_tier[ZC_TIER_DEVICE] + forecast->reference[ZC_TIER_DEVICE];
    if (!zc_counts_activations(forecast))
        return ZC_OK;
    zc_micro_batch batch = zc_micro_batch_of(forecast->sized, forecast->script, &variant->settings);
    forecast->recomputed = recomputed_share(forecast, plan);
    forecast->exchanges = zc_count_exchanges(&batch, plan, forecast->recomputed);
    forecast->time =
        zc_estimate_step(&(zc_step_work){&batch, plan, &forecast->footprint, forecast->reference, forecast->traffic,
                                         forecast->exchanges, forecast->recomputed, forecast->idle_share},
                         forecast->hardware);
    return ZC_OK;
}

zc_status zc_forecast_vary(const zc_forecast *forecast, const zc_variant *variant, zc_forecast *trial) {
    zc_plan *plan = NULL;
    *trial = (zc_forecast){
        .sized = forecast->sized, forecast->hardware, forecast->script, variant->node_size, forecast->limit};
    zc_status status = estimate(trial, variant, &plan);
    zc_plan_destroy(&plan);
    zc_forecast_free(trial);
    return status;
}

static zc_status count_both_ways(zc_forecast *forecast) {
    zc_variant variant = zc_variant_given(forecast);
    zc_forecast trial;
    if (variant.settings.pipe_stages == 1) /* all its micro-batches are alike, and there may be millions */
        variant.settings.accumulation = 1;
    for (int recomputes = 0; recomputes <= 1; recomputes++) {
        variant.settings.recompute =
            (zc_recompute_settings){.run_length = recomputes, .offloads = variant.settings.recompute.offloads};
        ZC_TRY(zc_forecast_vary(forecast, &variant, &trial));
        *(recomputes ? &forecast->all_recomputed : &forecast->all_kept) = trial.activations.peak;
    }
    return ZC_OK;
}

static zc_status count_calls_or_stages(zc_forecast *forecast, zc_plan *plan) {
    forecast->has_calls = !plan->model->layered;
    return forecast->has_calls         ? zc_plan_count_calls(plan, forecast->caller, &forecast->calls)
           : plan->pipeline.stages > 1 ? zc_forecast_describe_stages(forecast, plan)
                                       : ZC_OK;
}

zc_status zc_forecast_make(zc_forecast *forecast) {
    zc_variant given = zc_variant_given(forecast);
    zc_plan *plan = NULL;
    zc_status status = estimate(forecast, &given, &plan);
    status = status == ZC_OK ? count_calls_or_stages(forecast, plan) : status;
    zc_plan_destroy(&plan);
    ZC_TRY(status);
    ZC_TRY(zc_counts_activations(forecast) ? count_both_ways(forecast) : ZC_OK);
    return forecast->limit ? zc_forecast_advise(forecast) : ZC_OK;
}

void zc_forecast_append_uncounted(const zc_forecast *forecast, zc_text *out) {
    const zc_sized_model *sized = forecast->sized;
    bool has_weights = sized->stored, counts = zc_counts_activations(forecast);
    zc_text_printf(out, "%s", counts ? "" : "activations");
    if (*sized->other_parts && !has_weights)
        zc_text_printf(out, "%sthe model's %s", counts ? "" : " or ", sized->other_parts);
    else if (*sized->other_parts && counts)
        zc_text_printf(out, "the activations of the model's %s", sized->other_parts);
}

void zc_forecast_free(zc_forecast *forecast) {
    zc_model_destroy(&forecast->model);
    zc_text_free(&forecast->advice.text);
    zc_text_free(&forecast->mesh_advice.text);
    zc_text_free(&forecast->precision_advice.text);
    zc_text_free(&forecast->stages);
    zc_text_free(&forecast->stages_json);
}
