/* What a job will cost, whether it fits, and what would. */
#pragma once

#include "cli/plan/models.h"
#include "conf/config.h"
#include "plan/memory.h"

typedef struct zc_forecast {
    const zc_resolved *resolved;
    const zc_sized_model *sized;
    bool one_node; /* CPU ranks, whose device memory is the host's */
    zc_footprint footprint;
    zc_traffic traffic;
    uint64_t activations; /* known for the trainer's models only */
    uint64_t limit, need; /* on a rank's device; without a limit, nothing is advised */
    zc_text advice;
} zc_forecast;

/* Fills in the rest from `resolved`, `sized` and `limit`. The caller frees `advice`. */
zc_status zc_forecast_make(zc_forecast *forecast);
void zc_forecast_append_text(const zc_forecast *forecast, zc_text *out);
void zc_forecast_append_json(const zc_forecast *forecast, zc_text *out);
