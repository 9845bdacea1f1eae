/* Matrix products from cuBLASLt, which is loaded only for an engine that needs them. */
#pragma once

#include "gpu/stream.h"

/* Fills in the device's functions. */
void zc_cuda_bind_products(zc_device *device);
void zc_cuda_close_products(zc_cuda_device *gpu);
