/* The three element types, sixteen bytes at a time. */
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "gpu/launch.cuh"
#include "trainer/cuda/kernels.h"

template <typename T> struct alignas(16) Pack {
    static constexpr unsigned SIZE = 16 / sizeof(T);
    T at[SIZE];

    static __device__ __forceinline__ Pack load(const void *array, size_t index) {
        return *(const Pack *)((const T *)array + index);
    }

    __device__ __forceinline__ void store(void *array, size_t index) const {
        *(Pack *)((T *)array + index) = *this;
    }

    __device__ __forceinline__ float operator[](unsigned i) const {
        return (float)at[i];
    }
};

#define EACH_IN_PACK(i) _Pragma("unroll") for (unsigned i = 0; i < Pack<T>::SIZE; i++)
#define FOR_TYPE(dtype, name) \
    ((dtype) == ZC_F32 ? name<float> : (dtype) == ZC_BF16 ? name<__nv_bfloat16> : name<__half>)

static __device__ __forceinline__ float warp_sum(float value) {
    for (unsigned distance = WARP / 2; distance > 0; distance /= 2)
        value += __shfl_xor_sync(WHOLE_WARP, value, distance);
    return value;
}
