/* Before any memory is reserved, ranks make sure that they are about to build the same engine. */
#pragma once

#include "base/text.h"
#include "engine/core.h"

/* Of a resolved config, without the names of its outputs. */
uint64_t zc_config_digest(const char *json);
/* Collective. `config` is the resolved one, as JSON. */
zc_status zc_agree_on_plan(const zc_core *core, const zc_text *config);
