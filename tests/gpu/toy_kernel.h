/* The toy's gradient, computed on a GPU from the weights that are there when the kernel runs. */
#pragma once

#include "tests/support/toy_gradient.h"

#ifdef __cplusplus
extern "C" {
#endif

/* Returns a cudaError_t. */
int launch_toy_gradient(void *stream, const toy_pass *pass, const void *weights, float *grad);

#ifdef __cplusplus
}
#endif
