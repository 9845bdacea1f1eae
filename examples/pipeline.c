/* The smallest pipeline: a chain of layers that each scale their input, and together learn to triple it.
 *
 *     build/zerocast run --ranks 4 -- build/example-pipeline
 */
#include <stdio.h>
#include <stdlib.h>
#include <zerocast.h>

enum { LAYERS = 4, WIDTH = 256, STEPS = 100 };

static const char config_text[] =
    "{ pipeline: { stages: 2, schedule: 'zero-bubble' }, gradient_accumulation_steps: 4,"
    "  zero_optimization: { stage: 3 }, optimizer: { type: 'Adam', params: { lr: 0.02 } } }";

static void check(zc_status status) {
    if (status != ZC_OK) {
        fprintf(stderr, "%s\n", zc_last_error());
        exit(1);
    }
}

static float *emit(zc_engine *engine) {
    zc_activation out = {.bytes = sizeof(float[WIDTH])};
    check(zc_pass_emit(engine, &out));
    return out.data;
}

/* y = (1 + w) x. The last layer emits the squared errors instead. */
static zc_status run_layer(void *context, zc_engine *engine, zc_pass *pass) {
    (void)context;
    bool is_last = pass->layer == LAYERS - 1;
    float sample = 1 + (float)pass->micro_batch, grad[WIDTH];
    float *out = pass->kind == ZC_BACKWARD_WEIGHTS ? NULL : emit(engine);
    const void *weights;
    check(zc_weights(engine, pass->layer, &weights));
    for (int i = 0; i < WIDTH; i++) {
        float x = pass->layer ? ((const float *)pass->inputs[0].data)[i] : sample;
        float gain = 1 + ((const float *)weights)[i], error = gain * x - 3 * sample;
        if (pass->kind == ZC_FORWARD) {
            out[i] = is_last ? error * error : gain * x;
            continue;
        }
        float dy = is_last ? (float)zc_backward_seed(engine) * 2 * error / WIDTH
                           : ((const float *)pass->output_grads[0].data)[i];
        if (out)
            out[i] = dy * gain;
        grad[i] = dy * x;
    }
    return pass->kind & ZC_BACKWARD_WEIGHTS ? zc_grad_put(engine, pass->layer, grad, ZC_F32, NULL) : ZC_OK;
}

int main(void) {
    zc_world *world;
    zc_world_info place = {.size = sizeof place};
    check(zc_world_join(NULL, &world));
    check(zc_world_describe(world, &place));

    zc_model *model;
    check(zc_model_new(&model));
    for (int layer = 0; layer < LAYERS; layer++) {
        char name[32];
        snprintf(name, sizeof name, "gain.%d", layer);
        zc_tensor_spec spec = {.size = sizeof spec, .name = name, .dims = 1, .shape = {WIDTH}};
        check(zc_model_add_unit(model, name, &spec.unit));
        check(zc_model_add_tensor(model, &spec, NULL));
    }
    check(zc_model_set_layers(model, run_layer, NULL));

    zc_config *config;
    zc_engine *engine;
    check(zc_config_parse(config_text, &config));
    check(zc_engine_new(world, config, model, &engine));
    zc_config_destroy(&config);
    zc_model_destroy(&model);

    for (int step = 1; step <= STEPS; step++) {
        double loss;
        check(zc_train_batch(engine, &loss, NULL, NULL));
        if (place.rank == 0 && step % 20 == 0)
            printf("step %d  loss %.4f\n", step, loss);
    }
    check(zc_world_leave(&world));
    return 0;
}
