/* How far a run has come. The optimizer owns it, and the caller's side has a copy, for its getters and checkpoints. */
#pragma once

#include "actors/optimizer/rules.h"
#include "plan/plan.h"
#include "plan/schedule.h"

typedef struct zc_progress {
    uint64_t steps, skipped_steps;
    uint64_t updates; /* as the scheduler counts them */
    zc_scaler scaler;
    zc_rule_inputs *groups; /* a scheduler replaces their rates */
    uint64_t *tensor_updates;
} zc_progress;

zc_status zc_progress_init(zc_progress *progress, const zc_plan *plan);
void zc_progress_free(zc_progress *progress);
void zc_progress_copy(zc_progress *to, const zc_progress *from, const zc_plan *plan);
/* Gives the groups the rates of the config's scheduler, if there is one. */
void zc_progress_schedule(zc_progress *progress, const zc_plan *plan);
/* A group's values as the config and the model give them, after so many updates. */
zc_rule_inputs zc_group_defaults(const zc_plan *plan, int group, uint64_t updates);
