/* Trains `tiny` on given samples, and writes what PyTorch can check: gpt2-probe CONFIG SAMPLES STEPS FOLDER DEVICE.
 * The folder gets each tensor as raw floats, in NAME.start, NAME.grad and NAME.end; the losses are printed. */
#include <stdio.h>
#include <stdlib.h>

#include "storage/files.h"
#include "trainer/gpt2.h"

static void check(zc_status status) {
    if (status != ZC_OK) {
        fprintf(stderr, "%s\n", zc_last_error());
        exit(1);
    }
}

static void save(const char *folder, const char *name, const char *ending, const float *values, size_t count) {
    char path[4096];
    snprintf(path, sizeof path, "%s/%s%s", folder, name, ending);
    FILE *file = fopen(path, "we");
    if (!file || fwrite(values, sizeof *values, count, file) != count || fclose(file) != 0)
        check(ZC_FAIL(ZC_ERR_SYSTEM, "cannot write %s", path));
}

static void dump(zc_engine *engine, int tensors, zc_tensor_part part, const char *folder, const char *ending) {
    for (int tensor = 0; tensor < tensors; tensor++) {
        static float values[1 << 16];
        zc_tensor_spec spec = {.size = sizeof spec};
        check(zc_tensor_describe(engine, tensor, &spec));
        size_t count = (size_t)(spec.shape[0] * (spec.dims > 1 ? spec.shape[1] : 1));
        check(zc_tensor_read(engine, tensor, part, values, count));
        if (folder)
            save(folder, spec.name, ending, values, count);
    }
}

int main(int argc, char **argv) {
    if (argc != 6)
        return 2;
    zc_shape_seed start = {zc_shape_find("tiny"), 0};
    zc_world *world;
    zc_model *model;
    zc_config *config;
    zc_engine *engine;
    zc_gpt2 *gpt2;
    zc_text samples = {0};
    zc_world_info place = {.size = sizeof place};
    zc_engine_info info = {.size = sizeof info};
    check(zc_world_join(&(zc_world_options){sizeof(zc_world_options), .device = argv[5]}, &world));
    check(zc_world_describe(world, &place));
    check(zc_model_new(&model));
    check(zc_shape_declare(start.shape, model));
    check(zc_model_set_initializer(model, zc_shape_initialize, &start));
    check(zc_config_parse(argv[1], &config));
    check(zc_engine_new(world, config, model, &engine));
    check(zc_engine_describe(engine, &info));
    check(zc_gpt2_new(start.shape, ZC_WHOLE, world, engine, &gpt2));
    check(zc_file_load(argv[2], SIZE_MAX / 2, &samples));

    const char *folder = place.rank == 0 ? argv[4] : NULL;
    int64_t micro_bytes = info.micro_batch_size * (start.shape->sequence + 1);
    dump(engine, info.tensor_count, ZC_WEIGHTS, folder, ".start");
    for (int64_t round = 0; round < strtol(argv[3], NULL, 10) * info.accumulation_steps; round++) {
        double loss;
        static zc_token text[1 << 12];
        for (int64_t i = 0; i < micro_bytes; i++)
            text[i] = (uint8_t)samples.data[(round * place.world_size + place.rank) * micro_bytes + i];
        check(gpt2->learn(gpt2, text, &loss));
        if (round + 1 == info.accumulation_steps)
            dump(engine, info.tensor_count, ZC_GRADIENT, folder, ".grad");
        check(gpt2->step(gpt2, NULL));
        check(gpt2->await_losses(gpt2));
        check(zc_all_reduce(world, &loss, 1, ZC_F64, ZC_SUM));
        if (folder)
            printf("%.9g\n", loss / place.world_size);
    }
    dump(engine, info.tensor_count, ZC_WEIGHTS, folder, ".end");

    if (folder) {
        float logits[ZC_BYTE_TOKENS];
        check(gpt2->predict(gpt2, (zc_token[]){7, 99, 7}, 0, 3, logits));
        save(folder, "logits", "", logits, ZC_BYTE_TOKENS);
    }
    zc_text_free(&samples);
    zc_config_destroy(&config);
    zc_model_destroy(&model);
    check(zc_world_leave(&world));
    gpt2->destroy(gpt2);
    return 0;
}
