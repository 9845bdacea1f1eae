/* Loads a checkpoint of any layout. Each rank first checks its own part, and only when all are whole is anything
 * overwritten. */
#pragma once

#include "engine/engine.h"

void zc_loading_free(zc_engine *engine);
