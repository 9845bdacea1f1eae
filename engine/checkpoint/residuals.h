/* What top-k has not sent yet, in a checkpoint. */
#pragma once

#include "engine/core.h"
#include "storage/checkpoint/reader.h"

/* NULL if this rank has none. */
const float *zc_residual_of(const zc_core *core, int tensor);
/* Without `stores`, it reads and checks them, and changes nothing. */
zc_status zc_residuals_load(const zc_core *core, zc_checkpoint *checkpoint, bool stores);
