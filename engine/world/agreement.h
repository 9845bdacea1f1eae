/* Blocking collectives through which ranks come to one view. */
#pragma once

#include "engine/world/calls.h"

/* One rank's failure becomes an error on all, and leaves the world usable. */
zc_status zc_agree_on_status(zc_world *world, zc_status mine);
/* The least memory that any rank can have of a device. */
zc_status zc_agree_on_room(zc_world *world, zc_device *device, uint64_t *room);
zc_status zc_agree_with_first(zc_world *world, void *data, size_t bytes);
/* Nodes may differ in their NCCL. */
zc_status zc_agree_on_windows(zc_world *world, bool *all_have_them);
