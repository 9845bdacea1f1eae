/* Queries go a block at a time, against only the keys up to the block's end, which nearly halves the work. */
#include "trainer/cpu/attention.h"

#include <math.h>
#include <stdlib.h>

#include "base/numbers.h"
#include "trainer/cpu/products.h"
#include "trainer/cpu/rows.h"

enum { QUERY_BLOCK = 64 };

/* One head of one sequence. */
typedef struct head {
    size_t size, width, length;
    size_t qkv_at, out_at, saved_at;
    float scale;
    zc_multiplier multiplier;
} head;

static zc_matrix straight(const float *data, size_t stride) {
    return (zc_matrix){data, ZC_F32, stride, false};
}

static zc_matrix turned(const float *data, size_t stride) {
    return (zc_matrix){data, ZC_F32, stride, true};
}

static bool multiply(head h, zc_product product) {
    return zc_multiply_activations(h.multiplier, &product);
}

size_t zc_attention_saved(const zc_shape *shape) {
    return (size_t)shape->heads * (size_t)shape->sequence * (size_t)shape->sequence;
}

static head head_at(const zc_shape *shape, zc_dtype dtype, size_t index) {
    size_t heads = (size_t)shape->heads, width = (size_t)shape->width, length = (size_t)shape->sequence;
    size_t size = width / heads, first_row = index / heads * length, column = index % heads * size;
    return (head){size,
                  width,
                  length,
                  first_row * 3 * width + column,
                  first_row * width + column,
                  index * length * length,
                  1 / sqrtf((float)size),
                  zc_best_multiplier(dtype, QUERY_BLOCK)};
}

static bool forward_head(head h, zc_span span, const float *qkv, float *saved, float *out) {
    const float *q = qkv + h.qkv_at, *k = q + h.width, *v = k + h.width;
    size_t stride = 3 * h.width;
    bool good = true;
    for (size_t first = span.first; first < span.end; first += QUERY_BLOCK) {
        size_t end = zc_min(first + QUERY_BLOCK, span.end), rows = end - first;
        float *p = saved + h.saved_at + first * h.length; /* [rows, end] */
        good &= multiply(h, (zc_product){rows, end, h.size, h.scale, straight(q + first * stride, stride),
                                         turned(k, stride), zc_floats_at(p, end)});
        for (size_t row = 0; row < rows; row++)
            zc_row_softmax(p + row * end, first + row + 1, end);
        good &= multiply(h, (zc_product){rows, h.size, end, 1, straight(p, end), straight(v, stride),
                                         zc_floats_at(out + h.out_at + first * h.width, h.width)});
    }
    return good;
}

/* The last block goes first: it reaches every key, so it can overwrite their gradients. */
static bool backward_head(head h, const float *qkv, const float *saved, const float *d_out, float *d_qkv) {
    const float *q = qkv + h.qkv_at, *k = q + h.width, *v = k + h.width;
    float *dq = d_qkv + h.qkv_at, *dk = dq + h.width, *dv = dk + h.width;
    float *dp = aligned_alloc(QUERY_BLOCK, QUERY_BLOCK * h.length * sizeof *dp);
    size_t stride = 3 * h.width;
    bool good = dp != NULL;
    for (size_t end = h.length, first; good && end > 0; end = first) {
        first = (end - 1) / QUERY_BLOCK * QUERY_BLOCK;
        size_t rows = end - first;
        bool adds = end < h.length;
        const float *p = saved + h.saved_at + first * h.length;
        zc_matrix d_rows = straight(d_out + h.out_at + first * h.width, h.width);
        good &= multiply(h, (zc_product){end, h.size, rows, 1, turned(p, end), d_rows, zc_floats_at(dv, stride), adds});
        good &= multiply(h, (zc_product){rows, end, h.size, 1, d_rows, turned(v, stride), zc_floats_at(dp, end)});
        for (size_t row = 0; row < rows; row++)
            zc_row_softmax_backward(dp + row * end, p + row * end, end);
        good &= multiply(h, (zc_product){rows, h.size, end, h.scale, straight(dp, end), straight(k, stride),
                                         zc_floats_at(dq + first * stride, stride)});
        good &= multiply(h, (zc_product){end, h.size, rows, h.scale, turned(dp, end),
                                         straight(q + first * stride, stride), zc_floats_at(dk, stride), adds});
    }
    free(dp);
    return good;
}

zc_status zc_attention_forward(const zc_shape *shape, zc_dtype dtype, zc_span span, const float *qkv, float *saved,
                               float *out) {
    int failures = 0;
#pragma omp parallel for reduction(+ : failures)
    for (size_t index = 0; index < span.batch * (size_t)shape->heads; index++)
        failures += !forward_head(head_at(shape, dtype, index), span, qkv, saved, out);
    return failures ? ZC_NO_MEMORY() : ZC_OK;
}

zc_status zc_attention_backward(const zc_shape *shape, zc_dtype dtype, size_t batch, const float *qkv,
                                const float *saved, const float *d_out, float *d_qkv) {
    int failures = 0;
#pragma omp parallel for reduction(+ : failures)
    for (size_t index = 0; index < batch * (size_t)shape->heads; index++)
        failures += !backward_head(head_at(shape, dtype, index), qkv, saved, d_out, d_qkv);
    return failures ? ZC_NO_MEMORY() : ZC_OK;
}
