/* Making and destroying engines. */
#pragma once

#include "engine/engine.h"

/* What an engine is made from: a config, or else what a former engine had resolved. */
typedef struct zc_blueprint {
    const zc_model *model;
    const zc_config *config;
    const zc_settings *settings;
    const char *json;
} zc_blueprint;

/* Both are collective. The first takes a zeroed engine with its world, and the state is filled in between them. */
zc_status zc_engine_set_up(zc_engine *engine, const zc_blueprint *blueprint);
zc_status zc_engine_start(zc_engine *engine);
/* Frees it, however far it has come. */
zc_status zc_engine_end(zc_engine *engine);
