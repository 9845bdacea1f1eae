/* growth TENSORS ELEMENTS STEPS: a caller without computation, at stage 3 without shortcuts, with 100 tensors to a
 * unit. Rank 0 prints the seconds of start-up, of the steps, and of a save and a load in the working folder. */
#include <stdio.h>
#include <stdlib.h>

#include "base/machine.h"

enum { UNIT = 100 };

static int tensors, steps;
static int64_t elements;

static zc_status make_engine(zc_world *world, zc_engine **engine) {
    zc_config *config;
    zc_model *model;
    ZC_TRY(zc_config_parse("optimizer.type: 'AdamW', zerocast: {shortcuts: false, checkpoint.overwrite: true},"
                           "zero_optimization: {stage: 3, param_persistence_threshold: 0, max_reuse_distance: 0}",
                           &config));
    ZC_TRY(zc_model_new(&model));
    for (int i = 0; i < tensors; i++) {
        char name[16];
        snprintf(name, sizeof name, "t%d", i);
        ZC_TRY(i % UNIT ? ZC_OK : zc_model_add_unit(model, name, NULL));
        ZC_TRY(zc_model_add_tensor(
            model, &(zc_tensor_spec){sizeof(zc_tensor_spec), name, i / UNIT, .dims = 1, .shape = {elements}}, NULL));
    }
    zc_status status = zc_engine_new(world, config, model, engine);
    zc_model_destroy(&model);
    zc_config_destroy(&config);
    return status;
}

static zc_status take_step(zc_engine *engine, const float *gradient) {
    for (int unit = 0; unit < tensors / UNIT; unit++) {
        ZC_TRY(zc_acquire(engine, unit, NULL));
        ZC_TRY(zc_release(engine, unit, NULL));
    }
    for (int unit = tensors / UNIT - 1; unit >= 0; unit--) {
        ZC_TRY(zc_acquire(engine, unit, NULL));
        for (int i = UNIT - 1; i >= 0; i--)
            ZC_TRY(zc_grad_put(engine, unit * UNIT + i, gradient, ZC_F32, NULL));
        ZC_TRY(zc_release(engine, unit, NULL));
    }
    return zc_step(engine, NULL, NULL);
}

static zc_status measure(const float *gradient) {
    zc_world *world;
    zc_engine *engine;
    zc_world_info place = {.size = sizeof place};
    const char *path;
    ZC_TRY(zc_world_join(NULL, &world));
    ZC_TRY(zc_world_describe(world, &place));
    double began = zc_now();
    ZC_TRY(make_engine(world, &engine));
    ZC_TRY(take_step(engine, gradient));
    double started = zc_now();
    for (int step = 0; step < steps; step++)
        ZC_TRY(take_step(engine, gradient));
    double trained = zc_now();
    ZC_TRY(zc_save_checkpoint(engine, &(zc_save_options){sizeof(zc_save_options), ".", "growth"}));
    ZC_TRY(zc_load_checkpoint(engine, &(zc_load_options){sizeof(zc_load_options), "."}, &path));
    if (place.rank == 0)
        printf("%f %f %f\n", started - began, trained - started, zc_now() - trained);
    return zc_world_leave(&world);
}

int main(int argc, char **argv) {
    if (argc != 4) {
        fprintf(stderr, "usage: growth TENSORS ELEMENTS STEPS\n");
        return 2;
    }
    tensors = (int)strtol(argv[1], NULL, 10) / UNIT * UNIT;
    elements = strtoll(argv[2], NULL, 10);
    steps = (int)strtol(argv[3], NULL, 10);
    float *gradient = malloc((size_t)elements * sizeof *gradient);
    for (int64_t i = 0; gradient && i < elements; i++)
        gradient[i] = (float)(i % 251) - 125;
    zc_status status = gradient ? measure(gradient) : ZC_NO_MEMORY();
    if (status != ZC_OK)
        fprintf(stderr, "growth: %s\n", zc_last_error());
    free(gradient);
    return status != ZC_OK;
}
