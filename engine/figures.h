/* What an engine tells of itself: to its caller, to monitors, and to the files that the config names. */
#pragma once

#include "engine/engine.h"

void zc_figures_start(zc_engine *engine);
/* Collective. */
zc_status zc_figures_end_step(zc_engine *engine, const zc_step_request *step);
