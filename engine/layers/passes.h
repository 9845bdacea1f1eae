/* One call of the caller's layer, and what the caller may ask for within it. */
#pragma once

#include "engine/layers/cells.h"

zc_status zc_run_pass(zc_runner *runner, const zc_action *action, bool trains);
