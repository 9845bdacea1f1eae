/* What a job will cost, whether it fits, and what would. */
#pragma once

#include "cli/plan/models.h"
#include "conf/config.h"
#include "plan/memory.h"
#include "plan/traffic.h"

typedef struct zc_forecast {
    const zc_resolved *resolved;
    const zc_sized_model *sized; /* its layers are described anew for each estimate */
    int node_size;               /* 0 is all ranks */
    bool on_cpus;                /* CPU ranks, whose device memory is the host's */
    zc_footprint footprint;
    zc_traffic traffic;
    zc_caller caller;
    zc_calls calls;
    bool has_calls;       /* not if the engine runs the layers */
    uint64_t activations; /* known for the trainer's models only */
    uint64_t limit, need; /* on a rank's device; without a limit, nothing is advised */
    zc_text advice;
    zc_text stages, stages_json; /* of a pipeline */
} zc_forecast;

/* Fills in the rest from `resolved`, `sized` and `limit`. The caller frees the texts. */
zc_status zc_forecast_make(zc_forecast *forecast);
/* The first part of that, for other settings. The caller destroys the plan, and may pass NULL for it. */
zc_status zc_forecast_estimate(zc_forecast *forecast, const zc_settings *settings, int ranks, zc_plan **plan);
zc_status zc_forecast_describe_stages(zc_forecast *forecast, zc_plan *plan);
void zc_forecast_append_text(const zc_forecast *forecast, zc_text *out);
void zc_forecast_append_json(const zc_forecast *forecast, zc_text *out);
