/* Whole tensors, Muon and small state on a GPU: against plain loops, and with the same bits on each layout. */
#include <math.h>
#include <stdio.h>
#include <string.h>

#include "tests/gpu/checks.h"
#include "tests/support/matrices.h"
#include "tests/support/offloads.h"

#define ZERO(stage) "zero_optimization.stage: " #stage ", "
#define MANY_ROUNDS "zero_optimization.reduce_bucket_size: 2500, "
#define SMALL "bf16.enabled: true, bf16.bf16_master_weights_and_grads: true, zerocast.eight_bit_moments: true, "

static void *pinned;

/* An upload is still under way when it returns, as a real optimizer's kernels are. */
static void copy(void *out, const void *in, size_t bytes, void *stream) {
    struct cudaPointerAttributes source;
    CUDA_OK(cudaPointerGetAttributes(&source, in));
    bool downloads = source.type == cudaMemoryTypeDevice;
    await_stream(stream);
    if (!downloads)
        memcpy(pinned, in, bytes);
    CUDA_OK(cudaMemcpyAsync(downloads ? pinned : out, downloads ? in : pinned, bytes, cudaMemcpyDefault, stream));
    if (downloads) {
        await_stream(stream);
        memcpy(out, pinned, bytes);
    }
}

/* The context is a number for the kind of optimizer, and how many layouts to try besides the first. */
void check_optimizers(test_rank *me) {
    static const struct {
        matrices_run run;
        double tolerance;
    } kinds[] = {{{"", .optimizer = FACTORED, .visits = true}, 1e-5},
                 {{MATRICES_MUON("")}, 0.06},
                 {{MATRICES_MUON(", ns_method: 'standard'") SMALL}, 0.12},
                 {{"bf16.enabled: true, ", .optimizer = ELEMENT_WISE}, 1e-5}};
    const char *const layouts[] = {
        ZERO(3) MANY_ROUNDS,
        ZERO(2) STATE_TO("cpu", "") SMALL_PIECES MANY_ROUNDS,
        me->ranks % 2 ? ZERO(1)
                      : ZERO(1) "tensor_parallel.autotp_size: 2, expert_parallel: {enabled: true, autoep_size: 2}, ",
        ZERO(0) MANY_ROUNDS,
        ZERO(3) ALL_ON_DISK MANY_ROUNDS,
        me->ranks % 2 ? ZERO(0) : ZERO(1) "pipeline.stages: 2, " STATE_TO("cpu", ", ratio: 0.5")};
    static matrices_weights plain, first, found;
    const long *choices = me->context;
    matrices_gpu gpu = {.copy = copy};
    matrices_run run = kinds[choices[0]].run;
    EXPECT(choices[1] < (long)ZC_COUNT_OF(layouts));
    CUDA_OK(cudaStreamCreateWithPriority((cudaStream_t *)&gpu.stream, cudaStreamNonBlocking, 0));
    CUDA_OK(cudaMalloc((void **)&gpu.scratch, sizeof plain.of[0]));
    CUDA_OK(cudaHostAlloc(&pinned, sizeof plain.of[0], cudaHostAllocDefault));
    run.gpu = &gpu;
    matrices_train_plainly(&run, true, false, &plain);
    for (long i = 0; i <= choices[1]; i++) {
        snprintf(run.settings, sizeof run.settings, "%s%s", layouts[i], kinds[choices[0]].run.settings);
        /* Random bits and blocks go by a tensor's slices. The first layout saves, and every other one resumes. */
        bool is_alike = !(strstr(run.settings, "autotp") && strstr(run.settings, SMALL));
        run.saves_to = i ? NULL : "optimizers";
        run.loads_from = i % 2 ? "optimizers" : NULL;
        matrices_train(me, &run, i ? &found : &first);
        if (!(matrices_error(&run, i ? &found : &first, &plain) <= kinds[choices[0]].tolerance))
            fail_rank(__FILE__, __LINE__, "the result differs from plain loops", run.settings);
        if (i && is_alike && matrices_error(&run, &found, &first) != 0)
            fail_rank(__FILE__, __LINE__, "the bits depend on the layout", run.settings);
    }
    CUDA_OK(cudaFreeHost(pinned));
    CUDA_OK(cudaFree(gpu.scratch));
}
