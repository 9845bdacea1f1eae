#include "trainer/shape.h"

#include <math.h>
#include <stdio.h>

#include "base/numbers.h"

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

static const char *const half_names[2][4] = {{"attn", "ln_1", "attn.c_attn", "attn.c_proj"},
                                             {"mlp", "ln_2", "mlp.c_fc", "mlp.c_proj"}};

int zc_shape_tensor_count(const zc_shape *shape) {
    return zc_half_tensor(2 * shape->layers, ZC_IN_MATRIX);
}

zc_shape_tensor zc_shape_describe(const zc_shape *shape, int tensor) {
    int64_t width = shape->width;
    if (tensor < ZC_FIRST_HALF_TENSOR)
        return tensor == ZC_TOKEN_TABLE ? (zc_shape_tensor){"wte.weight", 0, 2, {shape->vocabulary, width}}
                                        : (zc_shape_tensor){"wpe.weight", 0, 2, {shape->sequence, width}};
    int half = (tensor - ZC_FIRST_HALF_TENSOR) / ZC_HALF_TENSORS, role = tensor - zc_half_tensor(half, 0);
    int64_t widened = (half % 2 ? 4 : 3) * width, mixed = (half % 2 ? 4 : 1) * width;
    const int64_t extents[ZC_HALF_TENSORS][2] = {{width},   {width},        {width, widened},
                                                 {widened}, {mixed, width}, {width}};
    zc_shape_tensor found = {"", zc_half_unit(half), extents[role][1] ? 2 : 1, {extents[role][0], extents[role][1]}};
    const char *suffix = role % 2 ? "bias" : "weight";
    if (half == 2 * shape->layers)
        snprintf(found.name, sizeof found.name, "ln_f.%s", suffix);
    else
        snprintf(found.name, sizeof found.name, "h.%d.%s.%s", half / 2, half_names[half % 2][1 + role / 2], suffix);
    return found;
}

zc_status zc_shape_declare(const zc_shape *shape, zc_model *model) {
    int head;
    ZC_TRY(zc_model_add_unit(model, "embedding", NULL));
    for (int half = 0; half < 2 * shape->layers; half++) {
        char name[ZC_SHAPE_NAME_BYTES];
        snprintf(name, sizeof name, "h.%d.%s", half / 2, half_names[half % 2][0]);
        ZC_TRY(zc_model_add_unit(model, name, NULL));
    }
    ZC_TRY(zc_model_add_unit(model, "head", &head));
    for (int i = 0; i < zc_shape_tensor_count(shape); i++) {
        zc_shape_tensor tensor = zc_shape_describe(shape, i);
        zc_tensor_spec spec = {sizeof spec, tensor.name, tensor.unit, .dims = tensor.dims,
                               .shape = {tensor.extents[0], tensor.extents[1]}};
        /* GPT-2's names for its two embeddings do not say what they are. */
        spec.update = tensor.unit == 0 ? ZC_UPDATE_ADAMW : ZC_UPDATE_DEFAULT;
        ZC_TRY(zc_model_add_tensor(model, &spec, NULL));
    }
    return zc_model_tie(model, "lm_head.weight", head, ZC_TOKEN_TABLE, NULL);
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
    char text[32];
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
