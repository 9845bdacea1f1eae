/* An estimate of a step's time: its arithmetic, the traffic that the arithmetic does not hide, and the update. */
#pragma once

#include "cli/plan/exchanges.h"
#include "cli/plan/hardware.h"
#include "plan/memory.h"
#include "plan/traffic.h"

/* What one rank does in a step. */
typedef struct zc_step_work {
    const zc_micro_batch *batch;
    const zc_plan *plan;
    const zc_footprint *footprint;
    const uint64_t *reference; /* the bytes of a reference model, by tier */
    zc_traffic traffic;
    zc_exchanges exchanges;
    double recomputed, idle_share;
} zc_step_work;

typedef struct zc_step_time {
    double seconds; /* the sum of the next four */
    double compute, traffic, idle, update;
    double tokens; /* of all ranks */
    bool uses[ZC_RATE_COUNT];
} zc_step_time;

zc_step_time zc_estimate_step(const zc_step_work *step, const zc_hardware *hardware);
