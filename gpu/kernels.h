/* Launches the runtime's kernels. They give the bits of the CPU's plain ones. */
#pragma once

#include <cuda_runtime_api.h>

#include "base/codec.h"
#include "base/work.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef struct zc_cuda_lane {
    cudaStream_t stream;
    int processors;
} zc_cuda_lane;

/* A kernel's first launch may wait for the whole device, unless it has been loaded. */
cudaError_t zc_cuda_load_kernels(void);
cudaError_t zc_cuda_convert(zc_cuda_lane lane, void *out, zc_dtype out_dtype, const void *in, zc_dtype in_dtype,
                            size_t count);
cudaError_t zc_cuda_take_columns(zc_cuda_lane lane, const zc_columns_job *job);
cudaError_t zc_cuda_merge(zc_cuda_lane lane, const zc_merge_job *job);
cudaError_t zc_cuda_sum(zc_cuda_lane lane, const zc_sum_job *job);
cudaError_t zc_cuda_update(zc_cuda_lane lane, const zc_update_job *job);
cudaError_t zc_cuda_encode(zc_cuda_lane lane, const zc_encode_job *job);
cudaError_t zc_cuda_decode(zc_cuda_lane lane, const zc_decode_job *job);
cudaError_t zc_cuda_collect(zc_cuda_lane lane, const zc_collect_job *job);
cudaError_t zc_cuda_judge(zc_cuda_lane lane, const zc_judge_job *job);
cudaError_t zc_cuda_copy_matrix(zc_cuda_lane lane, const zc_matrix_job *job);

#ifdef __cplusplus
}
#endif
