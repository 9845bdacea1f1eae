/* Joining and leaving a job. */
#pragma once

#include "engine/world/world.h"

/* The rest of zc_world_leave, once the engines have ended. It frees the world. */
zc_status zc_world_end(zc_world *world);
