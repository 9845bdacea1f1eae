/* Matrix products on cuBLASLt, which is loaded at run time. All operands have the model's type, and are row-major. */
#pragma once

#include "trainer/cuda/kernels.h"
#include "trainer/gpt2.h"

#define CUDA_TRY(call)                                                                                    \
    do {                                                                                                  \
        cudaError_t failure = (call);                                                                     \
        if (failure != cudaSuccess)                                                                       \
            return ZC_FAIL(failure == cudaErrorMemoryAllocation ? ZC_ERR_MEMORY : ZC_ERR_SYSTEM,          \
                           "the GPU failed: %s (CUDA error %d, seen in %s)", cudaGetErrorString(failure), \
                           (int)failure, __func__);                                                       \
    } while (0)

enum { ZC_LT_WORKSPACE_BYTES = 32 << 20 };

typedef struct zc_lt zc_lt;

/* The caller destroys `*lt` also on failure. */
zc_status zc_lt_new(cudaStream_t stream, zc_dtype dtype, void *workspace, zc_lt **lt);
void zc_lt_destroy(zc_lt *lt);

/* `bias` may be NULL. With `before_gelu`, that gets x w + bias, and `y` its GELU. */
zc_status zc_lt_forward(zc_lt *lt, const zc_linear *layer, const void *x, const void *bias, void *before_gelu, void *y);
/* With `before_gelu`, the gradient goes back through the GELU that gave the input. */
zc_status zc_lt_input_grad(zc_lt *lt, const zc_linear *layer, const void *dy, void *before_gelu, void *dx);
zc_status zc_lt_weight_grad(zc_lt *lt, const zc_linear *layer, const void *x, const void *dy, void *dw);
