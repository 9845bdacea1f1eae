/* GPT-2 as layers for the engine to run: the embedding, each half of a block, and the head. */
#pragma once

#include "trainer/gpt2.h"

enum { ZC_EMBEDDING_LAYER, ZC_ATTENTION_LAYER, ZC_MLP_LAYER, ZC_HEAD_LAYER, ZC_LAYER_TYPES };

typedef struct zc_layering {
    zc_gpt2_way way;
    zc_dtype dtype;
    size_t micro_batch;
    bool on_gpu, is_timed;
    double seconds[ZC_LAYER_TYPES]; /* if they are 0, it goes by the number of operations */
} zc_layering;

/* `model` has the units of zc_shape_declare. */
zc_status zc_layers_describe(const zc_shape *shape, const zc_layering *layering, zc_model *model);
/* Collective. Runs a model of one block, and gives all ranks the same seconds. */
zc_status zc_layers_time(const zc_shape *shape, zc_world *world, zc_layering *layering);
