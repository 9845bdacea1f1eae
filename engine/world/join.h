/* Joining and leaving a job. */
#pragma once

#include "engine/world/world.h"

/* For a recovery, after a fault and once the engines have ended. The first ends the loops, the transport and the
 * device. The second opens them anew with the ranks of a view, and must follow the first also after a failure. */
void zc_world_stop(zc_world *world);
zc_status zc_world_restart(zc_world *world, const zc_view *view);

/* The rest of zc_world_leave, once the engines have ended. `was_sound` says that the call began before any fault. It
 * frees the world. */
zc_status zc_world_end(zc_world *world, bool was_sound);
