/* Linear regression on GPUs. The caller passes its stream at each call, gets device pointers, and never waits for
 * the GPU itself until it wants to see a result.
 *
 *     build/zerocast run --ranks 2 -- build/example-regression-cuda */
#include <cuda_runtime.h>
#include <stdio.h>
#include <stdlib.h>
#include <zerocast.h>

constexpr int FEATURES = 1024, THREADS = 256, STEPS = 200;

static const char config_text[] = "{ zero_optimization: { stage: 3, stage3_param_persistence_threshold: 0 },"
                                  "  optimizer: { type: 'AdamW', params: { lr: 0.05 } } }";

static void check(bool good, const char *cause) {
    if (!good) {
        fprintf(stderr, "%s\n", cause);
        exit(1);
    }
}

static void check(zc_status status) {
    check(status == ZC_OK, zc_last_error());
}

static void check(cudaError_t error) {
    check(error == cudaSuccess, cudaGetErrorString(error));
}

/* With one-hot samples, each weight has a squared error of its own. The true weights are -1, 0, 1, ... */
static __global__ void backward(const float *weights, float *grad, float seed) {
    int i = blockIdx.x * THREADS + threadIdx.x;
    grad[i] = seed * 2 * (weights[i] - (float)(i % 3 - 1)) / FEATURES;
}

int main() {
    zc_world *world;
    zc_world_options options = {};
    options.size = sizeof options;
    options.device = "cuda";
    check(zc_world_join(&options, &world)); /* also makes the rank's GPU this thread's device */
    cudaLaunchConfig_t launch = {};
    launch.gridDim = FEATURES / THREADS;
    launch.blockDim = THREADS;
    check(cudaStreamCreateWithPriority(&launch.stream, cudaStreamNonBlocking, 0));

    zc_model *model;
    int tensor;
    zc_tensor_spec spec = {sizeof spec, "weights", 0, 0, 1, {FEATURES}};
    check(zc_model_new(&model));
    check(zc_model_add_unit(model, "linear", &spec.unit));
    check(zc_model_add_tensor(model, &spec, &tensor));

    zc_config *config;
    zc_engine *engine;
    check(zc_config_parse(config_text, &config));
    check(zc_engine_new(world, config, model, &engine));
    zc_config_destroy(&config);
    zc_model_destroy(&model);

    for (int step = 0; step < STEPS; step++) {
        const void *weights;
        void *grad;
        check(zc_acquire(engine, spec.unit, launch.stream));
        check(zc_weights(engine, tensor, &weights));
        check(zc_grad_open(engine, tensor, &grad, launch.stream));
        check(cudaLaunchKernelEx(&launch, backward, (const float *)weights, (float *)grad,
                                 (float)zc_backward_seed(engine)));
        check(zc_grad_commit(engine, tensor, launch.stream));
        check(zc_release(engine, spec.unit, launch.stream));
        check(zc_step(engine, NULL, launch.stream));
    }

    static float learnt[FEATURES];
    check(zc_tensor_read(engine, tensor, ZC_WEIGHTS, learnt, FEATURES));
    printf("the first weights are %.2f, %.2f, %.2f\n", learnt[0], learnt[1], learnt[2]);
    check(zc_world_leave(&world));
    check(cudaStreamDestroy(launch.stream));
    return 0;
}
