#include "trainer/shape.h"

#include <math.h>
#include <stdio.h>

#include "base/numbers.h"

enum { NAME_MAX_BYTES = 64 };
#define INITIAL_DEVIATION 0.02F

static const zc_shape shapes[] = {{"tiny", 4, 128, 4, 128, 8, ZC_BYTE_TOKENS},
                                  {"small", 6, 384, 6, 256, 4, ZC_BYTE_TOKENS},
                                  {"wide", 12, 768, 12, 64, 1, ZC_BYTE_TOKENS},
                                  {"xl", 48, 1600, 25, 64, 1, ZC_BYTE_TOKENS}};

const zc_shape *zc_shape_find(const char *name) {
    for (size_t i = 0; i < ZC_COUNT_OF(shapes); i++)
        if (strcmp(shapes[i].name, name) == 0)
            return &shapes[i];
    zc_set_error("there is no model named \"%.200s\"; the models are", name);
    for (size_t i = 0; i < ZC_COUNT_OF(shapes); i++)
        zc_set_error("%s%s %s", zc_last_error(), i ? "," : "", shapes[i].name);
    return NULL;
}

/* A vector has no rows. */
static zc_status add(zc_model *model, int unit, const char *prefix, const char *suffix, int rows, int columns) {
    char name[2 * NAME_MAX_BYTES];
    snprintf(name, sizeof name, "%s.%s", prefix, suffix);
    zc_tensor_spec spec = {
        .size = sizeof spec, .name = name, .unit = unit, .dims = rows ? 2 : 1, .shape = {rows ? rows : columns}};
    spec.shape[1] = rows ? columns : 0;
    return zc_model_add_tensor(model, &spec, NULL);
}

static zc_status add_layer(zc_model *model, int unit, const char *name, int inputs, int outputs) {
    ZC_TRY(add(model, unit, name, "weight", inputs, outputs));
    return add(model, unit, name, "bias", 0, outputs);
}

static zc_status add_half(zc_model *model, int half, int width) {
    static const char *const names[2][4] = {{"attn", "ln_1", "attn.c_attn", "attn.c_proj"},
                                            {"mlp", "ln_2", "mlp.c_fc", "mlp.c_proj"}};
    char name[4][NAME_MAX_BYTES];
    for (int i = 0; i < 4; i++)
        snprintf(name[i], sizeof name[i], "h.%d.%s", half / 2, names[half % 2][i]);
    int unit;
    ZC_TRY(zc_model_add_unit(model, name[0], &unit));
    ZC_TRY(add_layer(model, unit, name[1], 0, width));
    ZC_TRY(add_layer(model, unit, name[2], width, (half % 2 ? 4 : 3) * width));
    return add_layer(model, unit, name[3], (half % 2 ? 4 : 1) * width, width);
}

zc_status zc_shape_declare(const zc_shape *shape, zc_model *model) {
    int unit;
    ZC_TRY(zc_model_add_unit(model, "embedding", &unit));
    ZC_TRY(add(model, unit, "wte", "weight", shape->vocabulary, shape->width));
    ZC_TRY(add(model, unit, "wpe", "weight", shape->sequence, shape->width));
    for (int half = 0; half < 2 * shape->layers; half++)
        ZC_TRY(add_half(model, half, shape->width));
    ZC_TRY(zc_model_add_unit(model, "head", &unit));
    ZC_TRY(add_layer(model, unit, "ln_f", 0, shape->width));
    return zc_model_tie(model, "lm_head.weight", unit, ZC_TOKEN_TABLE, NULL);
}

/* Box and Muller's transform, of two uniform numbers that the key alone decides. */
static float normal(uint64_t key) {
    float radius = (float)((key >> 40) + 1) * 0x1p-24F, angle = (float)(key & 0xffffff) * 0x1p-24F;
    return sqrtf(-2 * logf(radius)) * cosf(2 * (float)M_PI * angle);
}

void zc_shape_initialize(void *context, int tensor, size_t first, size_t count, float *values) {
    const zc_shape_seed *start = context;
    int role = tensor < ZC_FIRST_HALF_TENSOR ? ZC_IN_MATRIX : (tensor - ZC_FIRST_HALF_TENSOR) % ZC_HALF_TENSORS;
    float deviation = INITIAL_DEVIATION / (role == ZC_OUT_MATRIX ? sqrtf(2 * (float)start->shape->layers) : 1);
    uint64_t key = zc_mix(zc_mix(0, start->seed), (uint64_t)tensor);
    for (size_t i = 0; i < count; i++)
        values[i] = role == ZC_IN_MATRIX || role == ZC_OUT_MATRIX ? deviation * normal(zc_mix(key, first + i))
                                                                  : (float)(role == ZC_NORM_GAIN);
}

static zc_status suggest_number(zc_config *config, const char *key, int64_t number) {
    char text[NAME_MAX_BYTES];
    snprintf(text, sizeof text, "%lld", (long long)number);
    return number ? zc_config_suggest(config, key, text) : ZC_OK;
}

zc_status zc_shape_suggest(const zc_shape *shape, int64_t steps, zc_config *config) {
    ZC_TRY(zc_config_suggest(config, "optimizer.type", "AdamW"));
    ZC_TRY(zc_config_suggest(config, "gradient_clipping", "1"));
    ZC_TRY(suggest_number(config, "train_micro_batch_size_per_gpu", shape->micro_batch));
    ZC_TRY(suggest_number(config, "scheduler.params.total_num_steps", steps));
    return suggest_number(config, "zerocast.hidden_size", shape->width);
}
