/* Where the caller's time goes. It counts as forward from the end of a micro-batch, and as backward from its seed or
 * first gradient. */
#pragma once

#include "actors/optimizer/optimizer.h"
#include "engine/core.h"

typedef enum zc_phase { ZC_IN_FORWARD, ZC_IN_BACKWARD, ZC_IN_UPDATE } zc_phase;

typedef struct zc_reported_work {
    double tokens, flops;
    int64_t total_steps;
} zc_reported_work;

typedef struct zc_meter {
    const zc_core *core;
    struct zc_clocks *clocks; /* apart, since a call that changes nothing else moves them */
    zc_figures figures;       /* of the last step */
    int shown_group;          /* the first that has a trainable tensor */
    double idle_share, loss_total;
    int64_t losses;
    zc_expert_load expert_load;
    zc_reported_work work;
    uint64_t timed_steps;
    double recent_step_s;
} zc_meter;

zc_status zc_meter_init(zc_meter *meter, const zc_core *core);
void zc_meter_free(zc_meter *meter);
void zc_meter_start(const zc_meter *meter);
void zc_meter_enter(const zc_meter *meter, zc_phase phase);
/* Around the end of a window. The first gives this rank's loss, in a form that ranks can add up. */
void zc_meter_begin_step(zc_meter *meter, const zc_progress *progress, int64_t loss[ZC_LOSS_WORDS]);
void zc_meter_end_step(zc_meter *meter, const zc_step_request *step);
/* Whether any rank has reported one for that step. */
bool zc_meter_has_loss(const zc_step_request *step);
