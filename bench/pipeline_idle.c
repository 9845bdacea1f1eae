/* pipeline-idle SCHEDULE, under a launcher: a stage for each rank, 8 micro-batches, and layers that only sleep.
 * Prints idle over useful time, as the median of some steps. */
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#include "base/machine.h"

enum { LAYERS_PER_STAGE = 2, STEPS = 5, THIRD_NS = 10000000, ACTIVATION_BYTES = 1 << 18 };

static zc_status sleep_through(void *slept, zc_engine *engine, zc_pass *pass) {
    double start = zc_now();
    nanosleep(&(struct timespec){0, pass->kind == ZC_BACKWARD ? 2 * THIRD_NS : THIRD_NS}, NULL);
    *(double *)slept += zc_now() - start;
    if (pass->kind & ZC_BACKWARD_WEIGHTS)
        ZC_TRY(zc_grad_put(engine, pass->layer, &(float){1}, ZC_F32, NULL));
    return pass->kind == ZC_BACKWARD_WEIGHTS ? ZC_OK
                                             : zc_pass_emit(engine, &(zc_activation){.bytes = ACTIVATION_BYTES});
}

static zc_status make_engine(zc_world *world, int stages, const char *schedule, double *slept, zc_engine **engine) {
    char text[256];
    zc_config *config;
    zc_model *model;
    snprintf(text, sizeof text, "optimizer.type: 'SGD', gradient_accumulation_steps: 8, pipeline.stages: %d", stages);
    ZC_TRY(zc_config_parse(text, &config));
    ZC_TRY(zc_config_set(config, "pipeline.schedule", schedule));
    ZC_TRY(zc_model_new(&model));
    for (int layer = 0; layer < stages * LAYERS_PER_STAGE; layer++) {
        snprintf(text, sizeof text, "%d", layer);
        ZC_TRY(zc_model_add_unit(model, text, NULL));
        ZC_TRY(zc_model_add_tensor(model, &(zc_tensor_spec){sizeof(zc_tensor_spec), text, layer}, NULL));
    }
    ZC_TRY(zc_model_set_layers(model, sleep_through, slept));
    return zc_engine_new(world, config, model, engine);
}

static int by_size(const void *a, const void *b) {
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

static zc_status measure(const char *schedule) {
    zc_world *world;
    zc_world_info place = {.size = sizeof place};
    zc_engine *engine;
    double slept, shares[STEPS];
    ZC_TRY(zc_world_join(NULL, &world));
    ZC_TRY(zc_world_describe(world, &place));
    ZC_TRY(make_engine(world, place.world_size, schedule, &slept, &engine));
    for (int step = 0; step < STEPS; step++) {
        slept = 0;
        ZC_TRY(zc_barrier(world));
        double start = zc_now();
        ZC_TRY(zc_train_batch(engine, &(double){0}, NULL, NULL));
        double seconds = zc_now() - start;
        ZC_TRY(zc_all_reduce(world, &slept, 1, ZC_F64, ZC_SUM));
        shares[step] = seconds * place.world_size / slept - 1;
    }
    qsort(shares, STEPS, sizeof *shares, by_size);
    if (place.rank == 0)
        printf("%.4f\n", shares[STEPS / 2]);
    return zc_world_leave(&world);
}

int main(int argc, char **argv) {
    return measure(argc > 1 ? argv[1] : "1f1b") != ZC_OK && fprintf(stderr, "%s\n", zc_last_error());
}
