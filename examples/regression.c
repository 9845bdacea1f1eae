/* The smallest embedding: linear regression, with its weights sharded over the ranks.
 *
 *     build/zerocast run --ranks 2 -- build/example-regression */
#include <stdio.h>
#include <stdlib.h>
#include <zerocast.h>

enum { FEATURES = 500, SAMPLES = 64, STEPS = 300 };

static const char config_text[] = "{ zero_optimization: { stage: 3 }, train_micro_batch_size_per_gpu: 64,"
                                  "  optimizer: { type: 'AdamW', params: { lr: 0.02 } } }";

static void check(zc_status status) {
    if (status != ZC_OK) {
        fprintf(stderr, "%s\n", zc_last_error());
        exit(1);
    }
}

/* The mean squared error on fresh samples, and its gradient times `seed`. */
static double backward(const float *weights, float *grad, double seed, unsigned *random) {
    double loss = 0;
    for (int sample = 0; sample < SAMPLES; sample++) {
        float x[FEATURES], error = 0;
        for (int i = 0; i < FEATURES; i++) {
            *random = *random * 1664525 + 1013904223;
            x[i] = (float)(*random >> 8) * 0x1p-23F - 1;
            error += (weights[i] - (float)(i % 3 - 1)) * x[i]; /* the true weights are -1, 0, 1, ... */
        }
        loss += error * error / SAMPLES;
        for (int i = 0; i < FEATURES; i++)
            grad[i] += (float)(seed * 2 * error * x[i] / SAMPLES);
    }
    return loss;
}

int main(void) {
    zc_world *world;
    zc_world_info place = {.size = sizeof place};
    check(zc_world_join(NULL, &world));
    check(zc_world_describe(world, &place));

    zc_model *model;
    int tensor;
    zc_tensor_spec spec = {.size = sizeof spec, .name = "weights", .dims = 1, .shape = {FEATURES}};
    check(zc_model_new(&model));
    check(zc_model_add_unit(model, "linear", &spec.unit));
    check(zc_model_add_tensor(model, &spec, &tensor));

    zc_config *config;
    zc_engine *engine;
    check(zc_config_parse(config_text, &config));
    check(zc_engine_new(world, config, model, &engine));
    zc_config_destroy(&config);
    zc_model_destroy(&model);

    unsigned random = (unsigned)place.rank;
    for (int step = 1; step <= STEPS; step++) {
        const void *weights;
        float grad[FEATURES] = {0};
        check(zc_acquire(engine, spec.unit, NULL));
        check(zc_weights(engine, tensor, &weights));
        double loss = backward(weights, grad, zc_backward_seed(engine), &random);
        check(zc_release(engine, spec.unit, NULL));
        check(zc_grad_put(engine, tensor, grad, ZC_F32, NULL));
        check(zc_report_loss(engine, loss));
        check(zc_step(engine, NULL, NULL));

        check(zc_all_reduce(world, &loss, 1, ZC_F64, ZC_SUM));
        if (place.rank == 0 && step % 50 == 0)
            printf("step %d  loss %.4f\n", step, loss / place.world_size);
    }
    check(zc_world_leave(&world));
    return 0;
}
