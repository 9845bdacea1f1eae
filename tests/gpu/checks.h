/* The parts of gpu-checks, which runs on a real GPU and on the simulated one alike. */
#pragma once

#include <cuda_runtime_api.h>

#include "tests/support/job.h"

#define CUDA_OK(call) EXPECT((call) == cudaSuccess)

static inline void await_stream(cudaStream_t stream) {
    cudaEvent_t done;
    CUDA_OK(cudaEventCreateWithFlags(&done, cudaEventDisableTiming));
    CUDA_OK(cudaEventRecord(done, stream));
    CUDA_OK(cudaEventSynchronize(done));
    CUDA_OK(cudaEventDestroy(done));
}

void check_kernels(test_rank *me);
void check_collectives(test_rank *me);
/* The context is two longs: the first seed, and how many. */
void check_training(test_rank *me);
void check_strays(test_rank *me);
void check_offload(test_rank *me);
void check_snapshots(test_rank *me); /* only for races */
void check_pipelines(test_rank *me);
void check_whole_tensors(test_rank *me);
void check_optimizers(test_rank *me);
/* Prints a digest of the weights of a reproducible run, which must not depend on the layout or the device. With a
 * context, one for each way to save traffic, which must not depend on the device. */
void print_digest(test_rank *me);
/* The context names a mistake for the simulator to report. */
void make_mistake(test_rank *me);
