/* The toy's made-up gradients, which GPU code shares. */
#pragma once

#include "base/dtype.h"

ZC_MATHS double toy_noise(uint64_t key) {
    return (double)(key >> 40) * 0x1p-23 - 1;
}

ZC_MATHS uint64_t toy_key(int step, int micro_batch, int tensor) {
    return zc_mix(zc_mix((uint64_t)step, (uint64_t)micro_batch), (uint64_t)tensor);
}

/* Of one micro-batch's loss. */
ZC_MATHS double toy_gradient(int step, int micro_batch, int tensor, size_t index, double weight) {
    return 0.5 * weight + 0.02 * toy_noise(zc_mix(toy_key(step, micro_batch, tensor), index));
}

typedef struct toy_pass {
    int step, micro_batch, tensor;
    size_t count;
    zc_dtype dtype;
    double scale;
} toy_pass;

ZC_MATHS float toy_scaled_gradient(const toy_pass *pass, const void *weights, size_t index) {
    double weight = zc_load(weights, pass->dtype, index);
    return (float)(toy_gradient(pass->step, pass->micro_batch, pass->tensor, index, weight) * pass->scale);
}
