/* Residuals in a checkpoint: the parts of the gradients that top-k compression has not sent yet. */
#pragma once

#include "engine/core.h"
#include "storage/checkpoint/reader.h"

/* NULL if this rank has none. */
const float *zc_residual_of(const zc_core *core, int tensor);
/* Loads this rank's residuals. With `stores` false, it only checks that they can be read, and changes nothing. */
zc_status zc_residuals_load(const zc_core *core, zc_checkpoint *checkpoint, bool stores);
