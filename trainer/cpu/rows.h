/* Everything between the matrix products, in fp32, on matrices of [rows, width]. A row or a column is always
 * one thread's, so the thread count never changes a result. */
#pragma once

#include <stddef.h>
#include <stdint.h>

/* out = a + bias + b, where `b` may be NULL and `out` may be `a`. */
void zc_rows_add(float *out, const float *a, const float *bias, const float *b, size_t rows, size_t width);
/* out[j] = the sum over the rows of a[j] * b[j], where `b` may be NULL. */
void zc_rows_sum(float *out, const float *a, const float *b, size_t rows, size_t width);

/* `unit` gets each row at mean 0 and variance 1, and `scales` the factor that it took. */
void zc_rows_normalize(float *unit, float *scales, const float *x, size_t rows, size_t width);
void zc_rows_affine(float *out, const float *unit, const float *gain, const float *bias, size_t rows, size_t width);
/* Adds to `dx`. */
void zc_rows_norm_backward(float *dx, const float *dy, const float *unit, const float *scales, const float *gain,
                           size_t rows, size_t width);

/* Adds the bias to `x` in place first. */
void zc_rows_gelu(float *out, float *x, const float *bias, size_t rows, size_t width);
/* Turns the gradient of the output into that of `x`, and computes the output again. */
void zc_rows_gelu_backward(float *grad, float *out, const float *x, size_t rows, size_t width);

/* Both work in place on one row. The probabilities from `count` to `width` are zero. */
void zc_row_softmax(float *row, size_t count, size_t width);
void zc_row_softmax_backward(float *grad, const float *probabilities, size_t width);
