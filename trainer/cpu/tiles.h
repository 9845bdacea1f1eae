/* Products of few rows in bf16, for CPUs with AVX-512's bf16 instructions and without AMX. oneDNN stands still while it
 * fetches and repacks weights; this fetches the next block while it multiplies, and rounds fp32 operands as it packs.
 * Each sum runs in one order, so the thread count never changes a result. */
#pragma once

#include <stdbool.h>

#include "base/dtype.h"

/* Row-major, in fp32 or bf16. */
typedef struct zc_matrix {
    const void *data;
    zc_dtype dtype;
    size_t stride;
    bool transposed;
} zc_matrix;

typedef struct zc_result {
    void *data;
    zc_dtype dtype;
    size_t stride;
} zc_result;

/* out[m, n] = scale a[m, k] b[k, n]. Only one in fp32 can be added to. */
typedef struct zc_product {
    size_t m, n, k;
    float scale;
    zc_matrix a, b;
    zc_result out;
    bool adds;
} zc_product;

bool zc_tiles_usable(void);
/* False without memory. */
bool zc_tiles_multiply(const zc_product *product, int threads);
