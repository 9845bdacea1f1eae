/* On one GPU: the update kernel beside a plain copy, and the trainer on GPT-2 124M beside the GPU's peak.
 * `gpu-speed quick` shrinks both, to try the program out. It prints its figures as ./dev gpu-test reads them. */
#include <cuda_runtime_api.h>
#include <stdio.h>

#include "base/machine.h"
#include "engine/world/world.h"
#include "trainer/gpt2.h"

/* The vocabulary is padded to a multiple of 128, as in llm.c. */
static const zc_shape gpt2_124m = {"gpt2", 12, 768, 12, 1024, 16, 50304}, toy = {"quick", 1, 32, 1, 16, 1, 64};
enum { WARM_UP_STEPS = 2, TIMED_STEPS = 8, ROUNDS = 10 };
/* fp32 gradient in; master weight and two moments in and out; bf16 weight out. */
enum { ADAM_BYTES = 4 + 3 * 8 + 2 };

static zc_status time_update(zc_world *world, size_t count) {
    zc_device *gpu = world->device;
    float *memory;
    ZC_TRY(gpu->reserve(gpu, 5 * count * sizeof *memory, (void **)&memory));
    zc_update_span span = {memory,
                           memory + count,
                           {memory + 2 * count, memory + 3 * count},
                           memory + 4 * count,
                           count,
                           {.grad_scale = 1, .keep = 1, .gain1 = 0.1F, .gain2 = 0.1F, .root_scale = 1, .eps = 1}};
    zc_update_span small = span;
    small.weights = NULL;
    zc_update_job small_job = {
        ZC_RULE_ADAM, ZC_BF16, ZC_BF16, &small, 1, .master_dtype = ZC_BF16, {ZC_SIGNED_CODES, ZC_POSITIVE_CODES}};
    /* Division takes a slow path on zeros, which real state is not. */
    cudaMemsetAsync(memory, 0x3c, 4 * count * sizeof *memory, NULL);
    cudaDeviceSynchronize();
    double seconds[3];
    for (int updates = 0; updates < 3; updates++) {
        double start = 0;
        /* A kernel's first launch loads it, so that round is not timed. */
        for (int round = -1; round < ROUNDS; round++) {
            if (round == 0) {
                zc_stream_drain(world->streams.collectives);
                start = zc_now();
            }
            if (updates == 2)
                gpu->update(gpu, world->streams.collectives, &small_job);
            else if (updates)
                gpu->update(gpu, world->streams.collectives, &(zc_update_job){ZC_RULE_ADAM, ZC_F32, ZC_BF16, &span, 1});
            else
                gpu->convert(gpu, world->streams.collectives, memory, ZC_F32, memory + 2 * count, ZC_F32, 2 * count);
        }
        zc_stream_drain(world->streams.collectives);
        seconds[updates] = (zc_now() - start) / ROUNDS;
    }
    gpu->release(gpu, memory, 0);
    printf("facts {\"update_gb_s\": %.0f, \"copy_gb_s\": %.0f, \"small_state_speedup\": %.2f}\n",
           1e-9 * (double)count * ADAM_BYTES / seconds[1], 1e-9 * (double)count * 16 / seconds[0],
           seconds[1] / seconds[2]);
    fflush(stdout);
    return zc_fault_check(&world->fault);
}

static zc_status time_steps(zc_gpt2 *gpt2, const zc_shape *shape, double *seconds) {
    static zc_token text[1 << 15];
    for (size_t i = 0; i < ZC_COUNT_OF(text); i++)
        text[i] = (zc_token)(zc_mix(0, i) % (uint64_t)shape->vocabulary);
    double start = 0, loss;
    for (int step = 0; step < WARM_UP_STEPS + TIMED_STEPS; step++) {
        start = step == WARM_UP_STEPS ? zc_now() : start;
        ZC_TRY(gpt2->learn(gpt2, text, &loss));
        ZC_TRY(gpt2->step(gpt2, NULL));
        ZC_TRY(gpt2->await_losses(gpt2));
    }
    *seconds = (zc_now() - start) / TIMED_STEPS;
    return ZC_OK;
}

static zc_status time_trainer(zc_world *world, const zc_shape *shape) {
    zc_shape_seed start = {shape, 0};
    zc_model *model = NULL;
    zc_config *config = NULL;
    zc_engine *engine;
    zc_gpt2 *gpt2 = NULL;
    double seconds = 0;
    bool failed = zc_model_new(&model) || zc_shape_declare(shape, model) ||
                  zc_model_set_initializer(model, zc_shape_initialize, &start) || zc_config_load("bf16", &config) ||
                  zc_shape_suggest(shape, 0, config) || zc_engine_new(world, config, model, &engine) ||
                  zc_gpt2_new(shape, ZC_WHOLE, world, engine, &gpt2) || time_steps(gpt2, shape, &seconds);
    if (gpt2)
        gpt2->destroy(gpt2);
    zc_config_destroy(&config);
    zc_model_destroy(&model);
    if (failed)
        return ZC_ERR_SYSTEM;
    double tokens = (double)shape->micro_batch * shape->sequence / seconds;
    double flops = tokens * zc_shape_flops(shape), peak = world->device->peak_flops;
    printf("facts {\"model\": \"%s\", \"tokens_s\": %.0f, \"tflop_s\": %.1f, \"mfu\": ", shape->name, tokens,
           flops * 1e-12);
    printf(peak > 0 ? "%.3f}\n" : "null}\n", peak > 0 ? flops / peak : 0);
    return ZC_OK;
}

int main(int argc, char **argv) {
    bool quick = argc > 1 && strcmp(argv[1], "quick") == 0;
    zc_world *world;
    bool failed = zc_world_join(&(zc_world_options){sizeof(zc_world_options), .device = "cuda"}, &world) ||
                  time_update(world, quick ? 1 << 12 : 1 << 27) || time_trainer(world, quick ? &toy : &gpt2_124m) ||
                  zc_world_leave(&world);
    if (failed)
        fprintf(stderr, "%s\n", zc_last_error());
    return failed;
}
