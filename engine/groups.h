/* The groups of ranks in which an engine's collectives run. */
#pragma once

#include "engine/core.h"

/* Lists them in the context. The caller frees `*members`. */
zc_status zc_groups_list(zc_core *core, int **members);
/* Collective. */
zc_status zc_groups_form(const zc_core *core);
