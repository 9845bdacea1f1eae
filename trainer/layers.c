#include "trainer/layers.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/machine.h"

enum { TIMED_STEPS = 4 };
#define NOMINAL_OPERATIONS_PER_S 1e11

static double estimate_seconds(const zc_shape *shape, int type) {
    double width = shape->width, sequence = shape->sequence;
    const double products[] = {4, 4 * width + 2 * sequence, 8 * width, shape->vocabulary};
    return 6 * sequence * width * products[type] / NOMINAL_OPERATIONS_PER_S;
}

zc_status zc_layers_describe(const zc_shape *shape, const zc_layering *layering, zc_model *model) {
    static const char *const names[] = {"Embedding", "Attention", "MLP", "Head"};
    for (int unit = 0, last = 2 * shape->layers + 1; unit <= last; unit++) {
        int type = unit == 0      ? ZC_EMBEDDING_LAYER
                   : unit == last ? ZC_HEAD_LAYER
                   : unit % 2     ? ZC_ATTENTION_LAYER
                                  : ZC_MLP_LAYER;
        zc_layer_spec spec = {sizeof spec, names[type],
                              layering->seconds[type] > 0 ? layering->seconds[type] : estimate_seconds(shape, type)};
        zc_gpt2_size_layer_on_cpu(shape, layering->way, unit, &spec);
#ifdef ZC_HAS_CUDA
        if (layering->on_gpu)
            zc_gpt2_size_layer_on_cuda(shape, layering->way, layering->dtype, unit, &spec);
#endif
        ZC_TRY(zc_model_describe_layer(model, unit, &spec));
    }
    return ZC_OK;
}

typedef struct trial {
    zc_shape shape;
    zc_model *model;
    zc_config *config;
    zc_engine *engine;
    zc_gpt2 *gpt2;
    zc_token *text;
    double least[ZC_LAYER_TYPES][2];
} trial;

static zc_status time_pass(void *context, zc_engine *engine, zc_pass *pass) {
    trial *t = context;
    (void)engine;
    ZC_TRY(t->gpt2->drain(t->gpt2));
    double start = zc_now(), *least = &t->least[pass->layer][pass->kind != ZC_FORWARD];
    ZC_TRY(t->gpt2->run_pass(t->gpt2, t->text, pass));
    ZC_TRY(t->gpt2->drain(t->gpt2));
    *least = fmin(*least > 0 ? *least : INFINITY, zc_now() - start);
    return ZC_OK;
}

static zc_status run_trial(trial *t, zc_world *world, zc_layering *layering) {
    char config[256];
    snprintf(config, sizeof config,
             "optimizer.type: 'SGD', train_micro_batch_size_per_gpu: %zu, bf16.enabled: %d, fp16: {enabled: %d, "
             "loss_scale: 1}",
             layering->micro_batch, layering->dtype == ZC_BF16, layering->dtype == ZC_F16);
    ZC_TRY(zc_config_parse(config, &t->config));
    ZC_TRY(zc_model_new(&t->model));
    ZC_TRY(zc_shape_declare(&t->shape, t->model));
    ZC_TRY(zc_model_set_layers(t->model, time_pass, t));
    ZC_TRY(zc_engine_new(world, t->config, t->model, &t->engine));
    ZC_TRY(zc_gpt2_new(&t->shape, ZC_LAYERED, world, t->engine, &t->gpt2));
    for (int step = 0; step < TIMED_STEPS; step++)
        ZC_TRY(zc_train_batch(t->engine, &(double){0}, NULL, t->gpt2->stream));
    for (int type = 0; type < ZC_LAYER_TYPES; type++)
        layering->seconds[type] = t->least[type][0] + t->least[type][1];
    ZC_TRY(zc_all_reduce(world, layering->seconds, ZC_LAYER_TYPES, ZC_F64, ZC_MIN));
    return zc_engine_destroy(&t->engine);
}

zc_status zc_layers_time(const zc_shape *shape, zc_world *world, zc_layering *layering) {
    trial t = {*shape, .text = calloc(layering->micro_batch * ((size_t)shape->sequence + 1), sizeof(zc_token))};
    t.shape.layers = 1;
    zc_status status = t.text ? run_trial(&t, world, layering) : ZC_NO_MEMORY();
    if (status != ZC_OK && t.engine)
        zc_world_abort(world, zc_last_error());
    if (t.gpt2)
        t.gpt2->destroy(t.gpt2);
    zc_model_destroy(&t.model);
    zc_config_destroy(&t.config);
    free(t.text);
    return status;
}
