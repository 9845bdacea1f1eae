/* Reserves the memory and the disk space that the plan asks for. */
#pragma once

#include "engine/core.h"

zc_status zc_arenas_check_fit(const zc_core *core, zc_site site, uint64_t host_room);
/* Collective; only this rank's own shortage may differ between ranks. */
zc_status zc_arenas_reserve(zc_core *core);
/* Takes the pages that were left to the caller until it had written the weights: before any pass or measurement. */
zc_status zc_arenas_populate(zc_core *core);
void zc_arenas_release(zc_core *core);
/* Frees a device arena, so that the caller can use its memory for a while. Restoring one that is there does nothing. */
void zc_arena_drop(zc_core *core, zc_arena_id id);
zc_status zc_arena_restore(zc_core *core, zc_arena_id id);
