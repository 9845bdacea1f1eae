/* A caller without activations: memory-probe CONFIG. It steps `wide`, and prints by how many bytes the system
 * says that its ranks grew, on average. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/dtype.h"
#include "trainer/shape.h"

static double proportional_bytes(void) {
    char line[256] = "";
    FILE *file = fopen("/proc/self/smaps_rollup", "re");
    while (file && strncmp(line, "Pss:", strlen("Pss:")) != 0 && fgets(line, sizeof line, file)) {
    }
    if (file)
        fclose(file);
    return 1024 * strtod(line + strlen("Pss:"), NULL);
}

static zc_status touch_tensor(zc_engine *engine, int tensor, zc_dtype dtype) {
    zc_tensor_spec spec = {.size = sizeof spec};
    const void *weights;
    ZC_TRY(zc_tensor_describe(engine, tensor, &spec));
    ZC_TRY(zc_acquire(engine, spec.unit, NULL));
    ZC_TRY(zc_weights(engine, tensor, &weights));
    ZC_TRY(zc_grad_put(engine, tensor, weights, dtype, NULL));
    return zc_release(engine, spec.unit, NULL);
}

static zc_status measure(zc_world *world, const zc_config *config, const zc_model *model) {
    zc_engine *engine;
    zc_world_info place = {.size = sizeof place};
    zc_engine_info info = {.size = sizeof info};
    ZC_TRY(zc_world_describe(world, &place));
    double before = proportional_bytes();
    ZC_TRY(zc_engine_new(world, config, model, &engine));
    ZC_TRY(zc_engine_describe(engine, &info));
    for (int tensor = info.tensor_count - 1; tensor >= 0; tensor--)
        ZC_TRY(touch_tensor(engine, tensor, info.dtype));
    ZC_TRY(zc_step(engine, NULL, NULL));
    ZC_TRY(zc_barrier(world));
    double growth = proportional_bytes() - before;
    ZC_TRY(zc_all_reduce(world, &growth, 1, ZC_F64, ZC_SUM));
    if (place.rank == 0)
        printf("%.0f\n", growth / place.world_size);
    return ZC_OK;
}

int main(int argc, char **argv) {
    zc_world *world = NULL;
    zc_model *model = NULL;
    zc_config *config = NULL;
    bool failed = argc != 2 || zc_world_join(NULL, &world) || zc_model_new(&model) ||
                  zc_shape_declare(zc_shape_find("wide"), model) || zc_config_load(argv[1], &config) ||
                  measure(world, config, model) || zc_world_leave(&world);
    if (failed)
        fprintf(stderr, "%s\n", zc_last_error());
    zc_config_destroy(&config);
    zc_model_destroy(&model);
    return failed;
}
