/* Loads a checkpoint of any layout. Each rank first checks its own part, and only when all are whole is anything
 * overwritten. */
#pragma once

#include "engine/engine.h"

zc_status zc_load_within_call(zc_engine *engine, const zc_load_options *options, const char **path);
void zc_loading_free(zc_engine *engine);
