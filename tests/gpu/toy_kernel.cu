#include "gpu/launch.cuh"
#include "tests/gpu/toy_kernel.h"

namespace {

struct Job {
    toy_pass pass;
    const void *weights;
    float *grad;
};

__global__ void gradient(Job job) {
    if (global_thread() < job.pass.count)
        job.grad[global_thread()] = toy_scaled_gradient(&job.pass, job.weights, global_thread());
}

} // namespace

int launch_toy_gradient(void *stream, const toy_pass *pass, const void *weights, float *grad) {
    return launch(gradient, blocks_for(pass->count, 128), 128, 0, (cudaStream_t)stream, Job{*pass, weights, grad});
}
