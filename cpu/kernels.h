/* The CPU's kernels, one table per instruction set. All tables give the same bits. */
#pragma once

#include "base/device.h"

/* `begin` and `end` are elements, on block boundaries. Squares are added to the caller's private sums. */
typedef struct zc_kernels {
    const char *name;
    void (*convert)(void *out, zc_dtype out_dtype, const void *in, zc_dtype in_dtype, size_t count);
    void (*sum)(const zc_sum_job *job, size_t begin, size_t end, zc_exact_sum *squares);
    void (*update)(const zc_update_job *job, const zc_update_span *span, size_t begin, size_t end,
                   zc_exact_sum squares[2]);
    /* XXH3, of 64 bits. */
    uint64_t (*checksum)(const void *data, size_t bytes, uint64_t seed);
} zc_kernels;

extern const zc_kernels zc_kernels_plain, zc_kernels_avx2, zc_kernels_avx512, zc_kernels_neon;

/* A result of more bytes than this is written past the caches, which saves reading each line before overwriting it. */
enum { ZC_LARGEST_CACHED = 1 << 20 };

enum { ZC_MAX_KERNEL_TABLES = 3 };

/* The tables that this CPU can run, from plain to fastest. Returns their number. */
size_t zc_kernels_usable(const zc_kernels *tables[ZC_MAX_KERNEL_TABLES]);
const zc_kernels *zc_kernels_best(void);
