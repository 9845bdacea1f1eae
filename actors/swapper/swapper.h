/* The swapper owns all movement between the device, host memory and the disk. It also writes checkpoints. */
#pragma once

#include "actors/swapper/staging.h"
#include "storage/volume.h"

/* `volumes` has one for each arena, and is the swapper's to use until it is destroyed. */
zc_status zc_swapper_new(const zc_context *context, zc_volume *volumes, zc_actor **actor);
