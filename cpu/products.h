/* Matrix products in fp32, from a library that is found at run time. */
#pragma once

#include "base/status.h"
#include "base/work.h"

typedef struct zc_blas {
    /* One of these two is set: oneDNN's, or else that of any BLAS. */
    int (*dnnl_sgemm)(char, char, int64_t, int64_t, int64_t, float, const float *, int64_t, const float *, int64_t,
                      float, float *, int64_t);
    void (*sgemm)(const char *, const char *, const int *, const int *, const int *, const float *, const float *,
                  const int *, const float *, const int *, const float *, float *, const int *, size_t, size_t);
    /* Those that the library has of the calls that limit the calling thread's helpers. */
    void (*limit_openmp)(int);
    int (*limit_own[2])(int);
} zc_blas;

zc_status zc_blas_load(zc_blas *blas);
/* A product is cut into tiles by its shape alone, and one thread computes each, so the number of threads changes no
 * bit of it. */
size_t zc_product_tiles(const zc_product_job *job);
/* False if the library has failed. */
bool zc_multiply_tile(const zc_blas *blas, const zc_product_job *job, size_t tile);
