/* GPT-2's tensors, under GPT-2's names, and the sizes that the trainer offers. */
#pragma once

#include "base/status.h"

typedef uint16_t zc_token;
enum { ZC_BYTE_TOKENS = 256 };

typedef struct zc_shape {
    const char *name;
    int layers, width, heads, sequence, micro_batch, vocabulary;
} zc_shape;

/* A block is two units, attention and then the MLP, with the same six tensors each. Matrices are [in, out]. */
enum { ZC_NORM_GAIN, ZC_NORM_BIAS, ZC_IN_MATRIX, ZC_IN_BIAS, ZC_OUT_MATRIX, ZC_OUT_BIAS, ZC_HALF_TENSORS };
enum { ZC_TOKEN_TABLE, ZC_POSITION_TABLE, ZC_FIRST_HALF_TENSOR };

/* The head counts as one more half: a norm, and the token table as its ZC_IN_MATRIX. */
static inline int zc_half_tensor(int half, int role) {
    return ZC_FIRST_HALF_TENSOR + half * ZC_HALF_TENSORS + role;
}

static inline int zc_half_unit(int half) {
    return half + 1;
}

enum { ZC_SHAPE_NAME_BYTES = 64 };

typedef struct zc_shape_tensor {
    char name[ZC_SHAPE_NAME_BYTES];
    int unit, dims;
    int64_t extents[2];
} zc_shape_tensor;

/* These leave out the head's use of the token table, which comes last. */
int zc_shape_tensor_count(const zc_shape *shape);
zc_shape_tensor zc_shape_describe(const zc_shape *shape, int tensor);

/* Of a token's forward and backward, by Kaplan's count, which llm.c's MFU uses too. */
static inline double zc_shape_flops(const zc_shape *shape) {
    return 6.0 * shape->width * (shape->layers * (12.0 * shape->width + shape->sequence) + shape->vocabulary);
}

/* NULL, with an error that lists the names, if there is none. */
const zc_shape *zc_shape_find(const char *name);
zc_status zc_shape_declare(const zc_shape *shape, zc_model *model);

typedef struct zc_shape_seed {
    const zc_shape *shape;
    uint64_t seed;
} zc_shape_seed;

/* A zc_initializer whose context is a zc_shape_seed. */
void zc_shape_initialize(void *context, int tensor, size_t first, size_t count, float *values);
/* What the trainer supplies where a config is silent. */
zc_status zc_shape_suggest(const zc_shape *shape, int64_t steps, zc_config *config);
