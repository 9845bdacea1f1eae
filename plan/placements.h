/* Chooses each tensor's placement, from the config and the tensor's own description. */
#pragma once

#include "plan/plan.h"

/* For tensors of so many slices. With `shards` 0, the config gives the size of the shard group. */
zc_placement zc_placement_for(const zc_plan *plan, int slices, int shards);
/* Its number in the plan, which gets it if it is new. */
zc_status zc_plan_find_placement(zc_plan *plan, const zc_tensor_spec *spec, int *index);
/* Refuses an axis of the config that the model makes no use of. */
zc_status zc_plan_check_axes(const zc_plan *plan);
