/* Causal self-attention on fp32 values, whose products may round them to `dtype`. A row of `qkv` is a token's queries,
 * then its keys, then its values. */
#pragma once

#include "base/dtype.h"
#include "trainer/shape.h"

/* Positions [first, end) of each of `batch` sequences. The rows of earlier positions must be in place. */
typedef struct zc_span {
    size_t batch, first, end;
} zc_span;

/* Floats, for one sequence. */
size_t zc_attention_saved(const zc_shape *shape);
zc_status zc_attention_forward(const zc_shape *shape, zc_dtype dtype, zc_span span, const float *qkv, float *saved,
                               float *out);
/* For whole sequences. */
zc_status zc_attention_backward(const zc_shape *shape, zc_dtype dtype, size_t batch, const float *qkv,
                                const float *saved, const float *d_out, float *d_qkv);
