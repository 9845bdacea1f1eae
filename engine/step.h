/* What other calls need of a step. */
#pragma once

#include "engine/engine.h"

/* zc_step and zc_zero_grads, within a call. */
zc_status zc_end_micro_batch(zc_engine *engine, zc_step_report *report);
zc_status zc_drop_gradients(zc_engine *engine);
