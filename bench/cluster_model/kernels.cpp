/* The runtime's own code launches its kernels, but they do not run. Each costs the bytes that it reads and writes, so
 * a new kernel needs a `cost_of` for its arguments here. */
#include <cstring>
#include <cuda_runtime.h>

#include "bench/cluster_model/streams.hpp"

/* Just enough of CUDA's language for a C++ compiler to get through the kernels. */
#undef __shared__
#undef __launch_bounds__
#undef __grid_constant__
#define __shared__
#define __launch_bounds__(...)
#define __grid_constant__
#define __syncthreads() (void)0
#define __shfl_xor_sync(mask, value, distance) (value)
#define atomicAdd(word, amount) (*(word) += (amount))
static const uint3 threadIdx = {}, blockIdx = {}, blockDim = {}, gridDim = {};

namespace {

struct KernelCost {
    const char *name;
    size_t bytes;
    model::Action effect;
};

} // namespace

template <typename Arguments>
static cudaError_t launch_timed(const cudaLaunchConfig_t *config, void (*)(Arguments), const Arguments &arguments) {
    KernelCost cost = cost_of(arguments);
    model::launch_work(config->stream, cost.name, model::work_on(model::DEVICE_MEMORY, (double)cost.bytes),
                       cost.effect);
    return cudaSuccess;
}

#define cudaLaunchKernelEx launch_timed
#include "gpu/kernels.cu"

static KernelCost cost_of(const Convert &job) {
    return {"convert", zc_bytes_of(job.in_dtype, job.count) + zc_bytes_of(job.out_dtype, job.count)};
}

static KernelCost cost_of(const Sum &sum) {
    const zc_sum_job &job = sum.job;
    return {"sum", job.count * (job.source_count * zc_dtype_size(job.source_dtype) +
                                (1 + job.accumulate) * zc_dtype_size(job.out_dtype))};
}

static KernelCost cost_of(const Update &update) {
    bool measures = update.kind == ZC_RULE_LAMB_MEASURE, applies = update.kind == ZC_RULE_LAMB_APPLY;
    size_t bytes = 0;
    for (const Span *span = update.spans; span < update.spans + update.span_count; span++) {
        size_t state = 0, master = span->master ? zc_bytes_of(update.master_dtype, span->count) : 0;
        for (size_t i = 0; i < 2 && span->state[i]; i++)
            state += zc_bytes_of(update.state_dtypes[i], span->count);
        bytes += (1 + !measures) * master + (1 + !applies) * state +
                 (1 + (update.kind == ZC_RULE_BLEND)) * zc_bytes_of(update.grad_dtype, span->count) +
                 (span->weights && !measures ? zc_bytes_of(update.weight_dtype, span->count) : 0);
    }
    return {"update", bytes};
}

static KernelCost cost_of(const Columns &columns) {
    const zc_columns_job &job = columns.job;
    return {"columns", job.rows * job.width * (zc_dtype_size(job.in_dtype) + zc_dtype_size(job.out_dtype))};
}

static KernelCost cost_of(const zc_matrix_job &job) {
    return {"matrix", job.rows * job.columns * (zc_dtype_size(job.in_dtype) + zc_dtype_size(job.out_dtype))};
}

static KernelCost cost_of(const zc_merge_job &job) {
    return {"merge", job.count * (2 * sizeof(float) + zc_dtype_size(job.dtype))};
}

/* The runtime reads the results of these two, and would skip the step for whatever lay there before. */
static KernelCost cost_of(const zc_collect_job &job) {
    return {"collect", 2 * job.count * sizeof(zc_exact_sum), [out = job.out] { *out = {}; }};
}

static KernelCost cost_of(const zc_judge_job &job) {
    return {"judge", sizeof(zc_exact_sum), [job] { *job.out = zc_judge(&job); }};
}

static KernelCost cost_of(const zc_encode_job &job) {
    return {"encode", job.count * (zc_dtype_size(job.dtype) + (job.residual ? 2 * sizeof(float) : 0)) +
                          zc_codec_bytes(job.codec, job.count)};
}

static KernelCost cost_of(const zc_decode_job &job) {
    return {"decode", job.sources * zc_codec_bytes(job.codec, job.count) +
                          (1 + job.accumulate) * job.count * zc_dtype_size(job.dtype)};
}
