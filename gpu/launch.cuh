/* What all kernels share. Each takes one struct, by value. */
#pragma once

#include <cuda_runtime.h>

constexpr unsigned WARP = 32, WHOLE_WARP = 0xffffffffU;

extern __shared__ __align__(128) unsigned char dynamic_shared[];

template <typename Arguments>
static cudaError_t launch(void (*kernel)(Arguments), dim3 grid, unsigned threads, size_t shared_bytes,
                          cudaStream_t stream, const Arguments &arguments) {
    cudaLaunchConfig_t config = {};
    config.gridDim = grid;
    config.blockDim = dim3(threads);
    config.dynamicSmemBytes = shared_bytes;
    config.stream = stream;
    return grid.x ? cudaLaunchKernelEx(&config, kernel, arguments) : cudaSuccess;
}

static inline unsigned blocks_for(size_t count, size_t per_block) {
    return (unsigned)((count + per_block - 1) / per_block);
}

static __device__ __forceinline__ size_t global_thread() {
    return (size_t)blockIdx.x * blockDim.x + threadIdx.x;
}
