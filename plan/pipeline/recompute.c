/* Chooses the layers that keep only their input, and run forward again when backward reaches them. */
#include <math.h>
#include <stdlib.h>

#include "plan/pipeline/pipeline.h"

static bool is_layer(const zc_model *model, int unit) {
    return model->layered || model->layers[unit].described;
}

static void recompute_in_runs(zc_pipeline *pipeline, const zc_model *model, int64_t length) {
    for (int i = 0, start = 0; i < pipeline->layer_count; i++) {
        if (i - start >= length || pipeline->layers[i].part != pipeline->layers[start].part)
            start = i;
        pipeline->layers[i].run_start = is_layer(model, i) ? start : ZC_NOT_RECOMPUTED;
    }
}

static void recompute_evenly(zc_pipeline *pipeline, const zc_model *model, const zc_recompute_settings *settings) {
    for (int i = 0, seen = 0; i < pipeline->layer_count; seen += is_layer(model, i++)) {
        bool due = settings->every ? seen % settings->every == 0
                                   : ceil((seen + 1) * settings->ratio) > ceil(seen * settings->ratio);
        pipeline->layers[i].run_start = due && is_layer(model, i) ? i : ZC_NOT_RECOMPUTED;
    }
}

static zc_status recompute_listed(zc_pipeline *pipeline, const zc_model *model, const zc_list *numbers) {
    for (const double *number = numbers->values; number < numbers->values + numbers->count; number++) {
        int unit = 0, seen = 0;
        while (unit < pipeline->layer_count && !(is_layer(model, unit) && seen++ == *number))
            unit++;
        if (unit == pipeline->layer_count)
            return ZC_FAIL(ZC_ERR_INPUT, "zerocast.recompute.layers has %g, but the model's layers are 0 to %d",
                           *number, seen - 1);
        pipeline->layers[unit].run_start = unit;
    }
    return ZC_OK;
}

/* Those that keep the most; `counts` has their number for each stage. */
static void recompute_largest(zc_pipeline *pipeline, const zc_model *model, const int *counts) {
    for (int i = 0; i < pipeline->layer_count; i++) {
        int stage = zc_pipeline_stage(pipeline, i), larger = 0;
        for (int other = 0; other < pipeline->layer_count; other++) {
            uint64_t its = pipeline->layers[other].kept_bytes, mine = pipeline->layers[i].kept_bytes;
            larger += is_layer(model, other) && zc_pipeline_stage(pipeline, other) == stage &&
                      (its > mine || (its == mine && other < i));
        }
        pipeline->layers[i].run_start = is_layer(model, i) && larger < counts[stage] ? i : ZC_NOT_RECOMPUTED;
    }
}

/* Bisects each stage's number at once. A stage that cannot fit ends with all of its layers. */
static zc_status recompute_least(zc_pipeline *pipeline, const zc_settings *settings, const zc_model *model,
                                 const uint64_t *rooms, int *enough) {
    int stages = pipeline->stages, *too_few = enough + stages, *tried = too_few + stages;
    uint64_t *peaks = calloc((size_t)stages, sizeof *peaks);
    zc_status status = peaks ? ZC_OK : ZC_NO_MEMORY();
    for (int stage = 0; stage < stages; stage++)
        too_few[stage] = -1;
    for (int span = 2 * pipeline->layer_count + 2; status == ZC_OK && span > 1; span /= 2) {
        for (int stage = 0; stage < stages; stage++)
            tried[stage] = (too_few[stage] + enough[stage] + 1) / 2;
        recompute_largest(pipeline, model, tried);
        status = zc_pipeline_measure(pipeline, (int)settings->accumulation, true, peaks);
        for (int stage = 0; status == ZC_OK && stage < stages; stage++)
            (peaks[stage] <= rooms[stage] ? enough : too_few)[stage] = tried[stage];
    }
    free(peaks);
    return status;
}

static zc_status recompute_by_size(zc_pipeline *pipeline, const zc_settings *settings, const zc_model *model,
                                   const uint64_t *rooms) {
    bool adapts = settings->recompute.rule == ZC_RECOMPUTE_ADAPTIVE, sized = false;
    int *counts = calloc(3 * (size_t)pipeline->stages, sizeof *counts);
    if (!counts)
        return ZC_NO_MEMORY();
    for (int i = 0; i < pipeline->layer_count; i++) {
        counts[zc_pipeline_stage(pipeline, i)] += is_layer(model, i);
        sized |= pipeline->layers[i].kept_bytes > 0;
    }
    for (int stage = 0; !adapts && stage < pipeline->stages; stage++)
        counts[stage] = (int)ceil(counts[stage] * settings->recompute.ratio);
    zc_status status =
        adapts && !sized
            ? ZC_FAIL(ZC_ERR_INPUT,
                      "zerocast.recompute.strategy is adaptive, but the caller has not said what its layers keep; "
                      "give a PipelineModule an example, or call zc_model_describe_layer")
        : adapts ? recompute_least(pipeline, settings, model, rooms, counts)
                 : ZC_OK;
    recompute_largest(pipeline, model, counts);
    free(counts);
    return status;
}

zc_status zc_pipeline_choose_recomputed(zc_pipeline *pipeline, const zc_settings *settings, const zc_model *model,
                                        const uint64_t *rooms) {
    const zc_recompute_settings *wanted = &settings->recompute;
    bool has_layers = false;
    if ((!wanted->rule && !wanted->run_length) || settings->optimizer.kind == ZC_OPT_NONE)
        return ZC_OK;
    for (int i = 0; i < model->unit_count; i++)
        has_layers |= is_layer(model, i);
    if (!has_layers || model->unit_count > ZC_MAX_LAYERS)
        return ZC_FAIL(
            ZC_ERR_INPUT,
            "the config asks for recomputation, which needs a model of 1 to %d layers; see zc_model_set_layers",
            ZC_MAX_LAYERS);
    if (wanted->run_length)
        recompute_in_runs(pipeline, model, wanted->run_length);
    else if (wanted->rule == ZC_RECOMPUTE_UNIFORM)
        recompute_evenly(pipeline, model, wanted);
    else if (wanted->rule == ZC_RECOMPUTE_SELECTIVE && wanted->layers.count)
        return recompute_listed(pipeline, model, &wanted->layers);
    else
        return recompute_by_size(pipeline, settings, model, rooms);
    return ZC_OK;
}
