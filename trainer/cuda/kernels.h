/* Launches the trainer's kernels. Activations are in the model's type, in matrices of [rows, width] whose width is a
 * multiple of 8. No kernel adds floats atomically, so a run repeats its bits. */
#pragma once

#include <cuda_runtime_api.h>

#include "base/numbers.h"
#include "zerocast.h"

#ifdef __cplusplus
extern "C" {
#endif

enum { ZC_SUM_PARTS = 256, ZC_LARGEST_HEAD = 64 };

/* The logits alone may have another width. Their rows are padded, with values that nothing reads. */
ZC_MATHS size_t zc_row_stride(size_t width) {
    return (width + 7) / 8 * 8;
}

typedef struct zc_grid {
    cudaStream_t stream;
    zc_dtype dtype;
    size_t rows, width;
} zc_grid;

/* What the kernels need to know of each row of a micro-batch. */
typedef struct zc_row {
    uint16_t token, target;
    int32_t first_of_token, next_of_token; /* chains the rows of one token; -1 ends it */
} zc_row;

/* Of a row, before its norm. */
typedef struct zc_moments {
    float mean, scale;
} zc_moments;

cudaError_t zc_launch_embed(zc_grid grid, void *x, const zc_row *rows, const void *tokens, const void *positions,
                            size_t sequence);
/* Writes the rows of `table` that the micro-batch's tokens name. */
cudaError_t zc_launch_token_grad(zc_grid grid, float *table, const zc_row *rows, const void *dx);

/* x = before + added, unless `added` is NULL; then its norm. */
cudaError_t zc_launch_norm(zc_grid grid, void *normed, zc_moments *moments, void *x, const void *before,
                           const void *added, const void *gain, const void *bias);
/* Adds to `dx`. */
cudaError_t zc_launch_norm_backward(zc_grid grid, void *dx, const void *dy, const void *x, const zc_moments *moments,
                                    const void *gain);
/* The sum of the rows of `dy`; with `x`, the gradient of a norm's gain follows it. `parts` has room for ZC_SUM_PARTS
 * such results; without it, a column is one thread's. */
cudaError_t zc_launch_column_sums(zc_grid grid, float *sums, float *parts, const void *dy, const void *x,
                                  const zc_moments *moments);

/* Forward, `out` gets GELU of `x`. Backward, it is multiplied by the slope. */
cudaError_t zc_launch_gelu(zc_grid grid, void *out, const void *x, bool backward);
/* Turns the logits into their gradient. */
cudaError_t zc_launch_loss(zc_grid grid, float *losses, void *logits, const zc_row *rows, float seed);

/* Causal attention, whose scores never leave shared memory. A head has 16, 32, 48 or 64 columns. */
typedef struct zc_attention {
    size_t sequence, heads;
    const void *qkv;
    void *out;
    float *log_sums; /* [batch, heads, sequence] */
    /* For backward. */
    const void *d_out;
    void *d_qkv;
    float *dots; /* like log_sums */
} zc_attention;

cudaError_t zc_launch_attention(zc_grid grid, const zc_attention *attention, bool backward);

#ifdef __cplusplus
}
#endif
