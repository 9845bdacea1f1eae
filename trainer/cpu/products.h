/* Matrix products. Operands are bf16 where the model is and the CPU has the instructions for it; otherwise they are
 * widened, and multiplied in fp32. Matrices are row-major. */
#pragma once

#include "trainer/cpu/tiles.h"
#include "trainer/gpt2.h"

typedef enum zc_multiplier { ZC_ONEDNN_FP32, ZC_ONEDNN_BF16, ZC_TILES } zc_multiplier;

typedef struct zc_products zc_products;

typedef struct zc_products_options {
    zc_dtype dtype; /* of the model */
    zc_multiplier multiplier;
    int threads;
    size_t largest_activation, largest_matrix; /* elements */
} zc_products_options;

static inline zc_result zc_floats_at(void *data, size_t stride) {
    return (zc_result){data, ZC_F32, stride};
}

zc_multiplier zc_best_multiplier(zc_dtype dtype, size_t rows);
/* For fp32 matrices, from within a parallel region. False without memory. */
bool zc_multiply_activations(zc_multiplier multiplier, const zc_product *product);

zc_status zc_products_new(const zc_products_options *options, zc_products **products);
void zc_products_destroy(zc_products **products);

zc_status zc_linear_forward(zc_products *products, const zc_linear *layer, const float *x, float *y);
/* The next two work on this gradient of the output. */
void zc_linear_take_grad(zc_products *products, const zc_linear *layer, const float *dy);
zc_status zc_linear_input_grad(zc_products *products, const zc_linear *layer, float *dx);
zc_status zc_linear_weight_grad(zc_products *products, const zc_linear *layer, const float *x, void *dw,
                                zc_dtype dtype);
