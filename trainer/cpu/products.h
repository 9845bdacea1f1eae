/* Matrix products, on oneDNN. Operands are bf16 where the model is and the CPU has the instructions for it;
 * otherwise they are widened, and multiplied in fp32. Matrices are row-major. */
#pragma once

#include "trainer/gpt2.h"

typedef struct zc_products zc_products;

typedef struct zc_products_options {
    zc_dtype dtype; /* of the model */
    bool in_bf16;
    int threads;
    size_t largest_activation, largest_matrix; /* elements */
} zc_products_options;

bool zc_cpu_multiplies_bf16(void);
zc_status zc_products_new(const zc_products_options *options, zc_products **products);
void zc_products_destroy(zc_products **products);

zc_status zc_linear_forward(zc_products *products, const zc_linear *layer, const float *x, float *y);
/* The next two work on this gradient of the output. */
void zc_linear_take_grad(zc_products *products, const zc_linear *layer, const float *dy);
zc_status zc_linear_input_grad(zc_products *products, const zc_linear *layer, float *dx);
zc_status zc_linear_weight_grad(zc_products *products, const zc_linear *layer, const float *x, void *dw,
                                zc_dtype dtype);
