/* The groups of ranks that a world's transports have, and the caller's collectives within those of the mesh. */
#pragma once

#include "engine/world/calls.h"

/* Collective. Has `comm` form the groups of an axis, unless it has them from before. */
zc_status zc_form_group(zc_world *world, zc_task task, zc_comm *comm, zc_axis axis, const zc_ranks *mine);
void zc_mesh_groups_free(zc_world *world);
/* A config is resolved for the size that the job began with. This fits it to the ranks that there are now. */
zc_status zc_fit_to_world(const zc_world *world, zc_settings *settings);
