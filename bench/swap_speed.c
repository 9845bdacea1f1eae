/* swap-speed FOLDER: prints the bytes that an update reads, those that it writes, and its seconds, with the optimizer
 * of 250 M parameters on disk. The kernel counts the bytes, so what was read ahead during backward is left out. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/machine.h"

enum { TENSORS = 60, ELEMENTS = 4 << 20, STEPS = 4 };

static double io_count(const char *label) {
    char line[128];
    double count = 0;
    FILE *file = fopen("/proc/self/io", "re");
    while (file && fgets(line, sizeof line, file))
        if (strncmp(line, label, strlen(label)) == 0)
            count = strtod(line + strlen(label), NULL);
    if (file)
        fclose(file);
    return count;
}

static zc_status make_engine(zc_world *world, const char *folder, zc_engine **engine) {
    zc_config *config;
    zc_model *model;
    ZC_TRY(zc_config_parse(
        "optimizer.type: 'AdamW', bf16.enabled: true, zero_optimization: {stage: 2, offload_optimizer.device: 'nvme'}",
        &config));
    ZC_TRY(zc_config_set(config, "zero_optimization.offload_optimizer.nvme_path", folder));
    ZC_TRY(zc_model_new(&model));
    ZC_TRY(zc_model_add_unit(model, "all", NULL));
    for (int i = 0; i < TENSORS; i++) {
        char name[16];
        snprintf(name, sizeof name, "t%d", i);
        ZC_TRY(zc_model_add_tensor(
            model, &(zc_tensor_spec){sizeof(zc_tensor_spec), name, .dims = 1, .shape = {ELEMENTS}}, NULL));
    }
    zc_status status = zc_engine_new(world, config, model, engine);
    zc_model_destroy(&model);
    zc_config_destroy(&config);
    return status;
}

static zc_status measure(const char *folder) {
    static float gradient[ELEMENTS];
    zc_world *world;
    zc_engine *engine;
    for (int i = 0; i < ELEMENTS; i++)
        gradient[i] = (float)(i % 251) - 125;
    ZC_TRY(zc_world_join(NULL, &world));
    ZC_TRY(make_engine(world, folder, &engine));
    for (int step = 0; step < STEPS; step++) {
        for (int tensor = 0; tensor < TENSORS; tensor++)
            ZC_TRY(zc_grad_put(engine, tensor, gradient, ZC_F32, NULL));
        sleep(1); /* for the disk to come to rest */
        double start = zc_now(), read = io_count("read_bytes:"), written = io_count("write_bytes:");
        ZC_TRY(zc_step(engine, NULL, NULL));
        if (step)
            printf("%.0f %.0f %f\n", io_count("read_bytes:") - read, io_count("write_bytes:") - written,
                   zc_now() - start);
    }
    return zc_world_leave(&world);
}

int main(int argc, char **argv) {
    if (argc == 2 && measure(argv[1]) == ZC_OK)
        return 0;
    fprintf(stderr, "swap-speed: %s\n", argc == 2 ? zc_last_error() : "give it a folder");
    return 1;
}
