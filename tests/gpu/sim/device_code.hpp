/* Included ahead of a .cu file, so that a C++ compiler builds its kernels for the simulated GPU. */
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <cmath>
#include <cstring>

#include "sim.hpp"

#undef __shared__
#undef __launch_bounds__
#undef __grid_constant__
#define __shared__ thread_local
#define __launch_bounds__(...)
#define __grid_constant__
#define __expf expf
#define __syncthreads sim::block_barrier
#define __syncwarp sim::warp_barrier
#define cudaLaunchKernelEx launch_simulated

extern uint3 threadIdx, blockIdx;
extern dim3 blockDim, gridDim;

template <typename T> T __shfl_xor_sync(unsigned, T value, unsigned lane_mask) {
    uint64_t bits = 0;
    memcpy(&bits, &value, sizeof value);
    bits = sim::shuffle(bits, lane_mask);
    memcpy(&value, &bits, sizeof value);
    return value;
}

inline void atomicAdd(unsigned long long *word, unsigned long long amount) {
    *word += amount;
}

template <typename... Wanted, typename... Given>
cudaError_t launch_simulated(const cudaLaunchConfig_t *config, void (*kernel)(Wanted...), Given... arguments) {
    static_assert((sizeof(Wanted) + ...) <= 4096, "a kernel has 4 KiB of parameters");
    return sim::launch(config, (const void *)kernel, [=] { kernel(arguments...); });
}
