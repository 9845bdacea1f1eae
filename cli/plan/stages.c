/* What `plan` says of a pipeline: each stage's share, the timeline, and what holding state for a step would trade. */
#include <stdlib.h>

#include "base/numbers.h"
#include "cli/plan/forecast.h"

enum { COLUMNS = 108, CELL = 3, MOST_ROWS = 32 };

typedef struct timeline {
    const zc_pipeline *pipeline;
    zc_turn *turns;
    size_t count; /* of each stage */
    int length;
} timeline;

static char letter_of(const timeline *t, const zc_turn *turn) {
    return (turn->part / t->pipeline->stages % 2 ? "fbwb" : "FBWB")[turn->pass];
}

/* A long schedule has no room for numbers, and is sampled. */
static void draw_row(const timeline *t, int stage, zc_text *out) {
    const zc_turn *turn = t->turns + (size_t)stage * t->count, *end = turn + t->count;
    bool has_numbers = t->length * CELL <= COLUMNS;
    int columns = (int)zc_min((size_t)t->length, COLUMNS);
    zc_text_printf(out, "  %3d |", stage);
    for (int column = 0; column < columns; column++) {
        int time = (int)((int64_t)column * t->length / columns);
        while (turn < end && turn->end <= time)
            turn++;
        if (turn == end || turn->start > time)
            zc_text_printf(out, has_numbers ? " . " : ".");
        else if (!has_numbers)
            zc_text_printf(out, "%c", letter_of(t, turn));
        else if (turn->start == time)
            zc_text_printf(out, "%c%-2d", letter_of(t, turn), turn->micro_batch);
        else
            zc_text_printf(out, "-- ");
    }
    zc_text_printf(out, "|\n");
}

static double micro_batches_held(const timeline *t, int stage, bool trains) {
    int held = 0, most = 0;
    for (const zc_turn *turn = t->turns + (size_t)stage * t->count; turn < t->turns + (size_t)(stage + 1) * t->count;
         turn++) {
        held += turn->pass == ZC_FORWARD ? 1 : turn->pass & ZC_BACKWARD_WEIGHTS ? -1 : 0;
        most = held > most ? held : most;
    }
    return trains ? (double)most / t->pipeline->chunks : 1;
}

static void list_stages(zc_forecast *forecast, zc_plan *plan, const timeline *t, const uint64_t *peaks) {
    zc_text_printf(&forecast->stages, "\nStage  layers  recomputed       state  activations  micro-batches held\n");
    for (int stage = 0; stage < plan->pipeline.stages; stage++) {
        int layers = 0, recomputed = 0;
        for (int i = 0; i < plan->pipeline.layer_count; i++) {
            layers += zc_pipeline_stage(&plan->pipeline, i) == stage;
            recomputed += zc_pipeline_stage(&plan->pipeline, i) == stage &&
                          plan->pipeline.layers[i].run_start != ZC_NOT_RECOMPUTED;
        }
        zc_plan_size_arenas(plan, stage);
        uint64_t state = zc_plan_footprint(plan).by_tier[ZC_TIER_DEVICE];
        uint64_t activations = zc_forecast_stage_activations(forecast, plan, stage, peaks[stage]).peak;
        double held = micro_batches_held(t, stage, plan->trains);
        zc_text_printf(&forecast->stages, "%5d%8d%12s%12s%13s%20.3g\n", stage, layers,
                       zc_counts_activations(forecast) ? zc_number_label(recomputed).text : "-",
                       zc_bytes_label(state).text, activations ? zc_bytes_label(activations).text : "-", held);
        zc_text_printf(&forecast->stages_json, "%s\n      {\"layers\": %d, \"state\": %llu, \"micro_batches_held\": %s",
                       stage ? "," : "", layers, (unsigned long long)state, zc_number_label(held).text);
        if (zc_counts_activations(forecast))
            zc_text_printf(&forecast->stages_json, ", \"recomputed\": %d, \"activations\": %llu", recomputed,
                           (unsigned long long)activations);
        zc_text_printf(&forecast->stages_json, "}");
    }
}

static zc_status list_trades(zc_forecast *forecast) {
    static const char *const names[] = {"nothing", "gradients", "parameters", "both"};
    zc_variant variant = zc_variant_given(forecast);
    zc_settings *settings = &variant.settings;
    bool has_choice = settings->zero_stage >= 2 && variant.ranks > settings->pipe_stages;
    if (has_choice)
        zc_text_printf(&forecast->stages,
                       "\nHeld for a whole step      memory     traffic   (zerocast.hold_gradients; "
                       "zerocast.reshard_after_forward false,\n%48sand no stage3_max_live_parameters in the way)\n",
                       "");
    zc_text_printf(&forecast->stages_json, "\n    ],\n    \"trades\": {");
    for (int holds = 0; has_choice && holds < (settings->zero_stage == 3 ? 4 : 2);
         holds += 1 + settings->reproducible) {
        zc_forecast trial;
        settings->holds_gradients = holds & 1;
        settings->reshard_after_forward = !(holds & 2);
        settings->live_limit = holds & 2 ? INT64_MAX : settings->live_limit;
        ZC_TRY(zc_forecast_vary(forecast, &variant, &trial));
        uint64_t traffic = trial.traffic.gradients + trial.traffic.parameters + trial.traffic.activations;
        zc_text_printf(&forecast->stages, "  %-19s%12s%12s\n", names[holds], zc_bytes_label(trial.need).text,
                       zc_bytes_label(traffic).text);
        zc_text_printf(&forecast->stages_json, "%s\"%s\": {\"memory\": %llu, \"traffic\": %llu}", holds ? ", " : "",
                       names[holds], (unsigned long long)trial.need, (unsigned long long)traffic);
    }
    zc_text_printf(&forecast->stages_json, "}\n  }");
    return ZC_OK;
}

static zc_status describe(zc_forecast *forecast, zc_plan *plan, timeline *t, uint64_t *peaks) {
    int micro_batches = (int)plan->settings->accumulation, stages = plan->pipeline.stages;
    double idle = forecast->idle_share;
    ZC_TRY(zc_pipeline_order(t->pipeline, micro_batches, plan->trains, &t->turns, &t->count));
    ZC_TRY(zc_pipeline_measure(t->pipeline, micro_batches, plan->trains, peaks));
    for (size_t i = 0; i < t->count * (size_t)stages; i++)
        t->length = t->turns[i].end > t->length ? t->turns[i].end : t->length;
    zc_text_printf(&forecast->stages, "\nA step of %d stages x %d replicas: F is forward, B backward%s%s\n", stages,
                   plan->replicas, t->pipeline->schedule == ZC_ZERO_BUBBLE ? " to the inputs, W to the weights" : "",
                   t->pipeline->chunks > 1 ? "; every second chunk is in small letters" : "");
    for (int stage = 0; stage < stages && stage < MOST_ROWS; stage++)
        draw_row(t, stage, &forecast->stages);
    zc_text_printf(
        &forecast->stages,
        "Idle time is %.1f%% of the useful time, if the stages are even and backward takes twice as long as forward.\n",
        100 * idle);
    zc_text_printf(&forecast->stages_json, ",\n  \"pipeline\": {\n    \"idle_share\": %s,\n    \"stages\": [",
                   zc_number_label(idle).text);
    list_stages(forecast, plan, t, peaks);
    return list_trades(forecast);
}

zc_status zc_forecast_describe_stages(zc_forecast *forecast, zc_plan *plan) {
    timeline t = {&plan->pipeline};
    uint64_t *peaks = calloc((size_t)plan->pipeline.stages, sizeof *peaks);
    zc_status status = peaks ? describe(forecast, plan, &t, peaks) : ZC_NO_MEMORY();
    free(peaks);
    free(t.turns);
    return status;
}
