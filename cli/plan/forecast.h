/* What a job will cost, whether it fits, and what would. */
#pragma once

#include "cli/plan/models.h"
#include "conf/config.h"
#include "plan/memory.h"
#include "plan/traffic.h"

typedef struct zc_forecast {
    const zc_resolved *resolved;
    const zc_sized_model *sized;
    int node_size;    /* 0 is all ranks */
    zc_model *model;  /* as a rank of the last estimate has it */
    bool is_trainers; /* `zerocast train` runs it, and not PyTorch */
    bool on_cpus;     /* CPU ranks, whose device memory is the host's */
    zc_footprint footprint;
    zc_traffic traffic;
    zc_caller caller;
    zc_calls calls;
    bool has_calls;       /* not if the engine runs the layers */
    uint64_t activations; /* known for the trainer's models only */
    uint64_t limit, need; /* on a rank's device; without a limit, nothing is advised */
    zc_text advice, mesh_advice;
    zc_text precision_advice;    /* a change that alters the results, where it spares an offload or more ranks */
    zc_text stages, stages_json; /* of a pipeline */
} zc_forecast;

/* Fills in the rest from `resolved`, `sized` and `limit`. Free it also after a failure. */
zc_status zc_forecast_make(zc_forecast *forecast);
void zc_forecast_free(zc_forecast *forecast);
/* Within `limit`: the cheapest change if the job does not fit, and else a mesh that would be faster. */
zc_status zc_forecast_advise(zc_forecast *forecast);
/* The memory and traffic with other settings. `trial` needs no freeing. */
zc_status zc_forecast_vary(const zc_forecast *forecast, const zc_settings *settings, int ranks, zc_forecast *trial);
zc_status zc_forecast_describe_stages(zc_forecast *forecast, zc_plan *plan);
void zc_forecast_append_text(const zc_forecast *forecast, zc_text *out);
void zc_forecast_append_json(const zc_forecast *forecast, zc_text *out);
