/* A rank's place among the members of a job that recovers: its agent, its view, and what its launcher is told. */
#pragma once

#include "engine/engine.h"

/* Refuses what could not be recovered, once the engine has its settings. */
zc_status zc_membership_check(const zc_engine *engine);
/* Collective. Starts the agents with the first view, unless an earlier engine has. */
zc_status zc_membership_begin(const zc_engine *engine);
/* Starts a new rank's agent, which then asks the job for a place. */
zc_status zc_membership_apply(const zc_engine *engine);
/* From now on the loss of a rank does not end the job. */
void zc_membership_arm(const zc_engine *engine);
