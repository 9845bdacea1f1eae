/* A forecast for people, and as JSON. */
#pragma once

#include "cli/plan/forecast.h"

extern const char *const zc_kind_names[ZC_KIND_COUNT], *const zc_tier_names[ZC_TIER_COUNT], *const zc_dialect_names[];

static inline int zc_degree_of(const zc_forecast *forecast, zc_mesh_axis axis) {
    return zc_mesh_axis_of(&forecast->resolved->settings, forecast->resolved->job.ranks, axis).size;
}

void zc_forecast_append_text(const zc_forecast *forecast, bool with_keys, zc_text *out);
void zc_forecast_append_json(const zc_forecast *forecast, zc_text *out);
