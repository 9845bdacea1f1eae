/* A job that saves and loads as it is told: saver FOLDER CONFIG. Each line of input gets one line of output.
 *
 *   save TAG NUMBER   steps, sets every weight to the number, and saves; the tag "-" is the automatic one
 *   resume TAG, warm TAG   loads all, or the weights alone
 *
 * The answer has "ok" or "no", the steps, the weights' number, and any error. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/status.h"

enum { COUNT = 3000, LINE_BYTES = 256 };

static zc_status obey(zc_engine *engine, const char *folder, char *line, float *values) {
    const char *verb = strtok(line, " \n"), *tag = strtok(NULL, " \n"), *path;
    if (strcmp(verb, "save") != 0) {
        bool is_warm = strcmp(verb, "warm") == 0;
        ZC_TRY(zc_load_checkpoint(
            engine, &(zc_load_options){sizeof(zc_load_options), folder, tag, .without_optimizer = is_warm}, &path));
        return zc_tensor_read(engine, 0, ZC_WEIGHTS, values, COUNT);
    }
    values[0] = strtof(strtok(NULL, " \n"), NULL);
    for (int i = 1; i < COUNT; i++)
        values[i] = values[0];
    ZC_TRY(zc_step(engine, NULL, NULL));
    ZC_TRY(zc_tensor_write(engine, 0, ZC_WEIGHTS, values, COUNT));
    ZC_TRY(zc_save_checkpoint(engine, &(zc_save_options){sizeof(zc_save_options), folder, *tag == '-' ? NULL : tag}));
    return zc_await_checkpoint(engine);
}

static zc_status serve(zc_world *world, zc_engine *engine, const char *folder) {
    zc_world_info place = {.size = sizeof place};
    ZC_TRY(zc_world_describe(world, &place));
    for (;;) {
        char line[LINE_BYTES] = "";
        float values[COUNT] = {0};
        zc_engine_info info = {.size = sizeof info};
        if (place.rank == 0 && !fgets(line, sizeof line, stdin))
            line[0] = '\0';
        ZC_TRY(zc_broadcast(world, line, sizeof line, 0));
        if (!line[0])
            return ZC_OK;
        zc_status status = obey(engine, folder, line, values);
        ZC_TRY(zc_engine_describe(engine, &info));
        if (place.rank == 0)
            printf("%s %llu %.0f %s\n", status != ZC_OK || values[0] != values[COUNT - 1] ? "no" : "ok",
                   (unsigned long long)info.steps, values[0], status == ZC_OK ? "" : zc_last_error());
        fflush(stdout);
    }
}

static zc_status run(char **argv) {
    zc_world *world;
    zc_config *config;
    zc_model *model;
    zc_engine *engine;
    ZC_TRY(zc_world_join(&(zc_world_options){sizeof(zc_world_options), .device = "cpu"}, &world));
    ZC_TRY(zc_config_parse(argv[2], &config));
    ZC_TRY(zc_model_new(&model));
    ZC_TRY(zc_model_add_unit(model, "all", NULL));
    ZC_TRY(
        zc_model_add_tensor(model, &(zc_tensor_spec){sizeof(zc_tensor_spec), "w", .dims = 1, .shape = {COUNT}}, NULL));
    ZC_TRY(zc_engine_new(world, config, model, &engine));
    zc_model_destroy(&model);
    zc_config_destroy(&config);
    ZC_TRY(serve(world, engine, argv[1]));
    return zc_world_leave(&world);
}

int main(int argc, char **argv) {
    if (argc == 3 && run(argv) == ZC_OK)
        return 0;
    fprintf(stderr, "saver: %s\n", zc_last_error());
    return 1;
}
