#pragma once

#include "engine/core.h"

/* Whether there is such a tensor, with so many elements and such a part. */
zc_status zc_check_tensor_part(const zc_core *core, int tensor, zc_tensor_part part, size_t count);
