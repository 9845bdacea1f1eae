#include "trainer/cpu/rows.h"

#include <math.h>
#include <omp.h>

#include "base/dtype.h"
#include "base/numbers.h"

#if defined(__x86_64__)
#define VECTORISED __attribute__((target_clones("avx512f", "avx2", "default")))
#else
#define VECTORISED
#endif
#define EACH_ROW _Pragma("omp parallel for if (rows * width > 1 << 15)") for (size_t row = 0; row < rows; row++)

enum { COLUMN_BLOCK = 128 };
#define NORM_EPS 1e-5F
#define GELU_SLOPE 1.5957691216F /* 2 sqrt(2 / pi) */
#define GELU_CUBE 0.044715F

/* exp, to 3e-7, in a form that compilers vectorise. The limits keep later products away from subnormals. */
static inline __attribute__((always_inline)) float quick_exp(float x) {
    const float rounder = 0x1.8p23F;
    x = x < -50 ? -50 : x;
    x = x > 50 ? 50 : x;
    float shifted = x * 1.442695041F + rounder, twos = shifted - rounder;
    float r = (x - twos * 0.693359375F) + twos * 2.12194440e-4F;
    float series = 1 + r * (1 + r * (1.F / 2 + r * (1.F / 6 + r * (1.F / 24 + r * (1.F / 120 + r * (1.F / 720))))));
    return series * zc_bits_float((zc_float_bits(shifted) + 127) << 23);
}

VECTORISED static void add_row(float *out, const float *a, const float *bias, const float *b, size_t width) {
#pragma omp simd
    for (size_t i = 0; i < width; i++)
        out[i] = a[i] + bias[i];
    for (size_t i = 0; b && i < width; i++)
        out[i] += b[i];
}

void zc_rows_add(float *out, const float *a, const float *bias, const float *b, size_t rows, size_t width) {
    EACH_ROW add_row(out + row * width, a + row * width, bias, b ? b + row * width : NULL, width);
}

VECTORISED static void sum_columns(float *restrict out, const float *a, const float *b, size_t rows, size_t count,
                                   size_t stride) {
    memset(out, 0, count * sizeof *out);
    for (size_t at = 0; at < rows * stride; at += stride) {
        if (b)
            for (size_t i = 0; i < count; i++)
                out[i] += a[at + i] * b[at + i];
        else
            for (size_t i = 0; i < count; i++)
                out[i] += a[at + i];
    }
}

void zc_rows_sum(float *out, const float *a, const float *b, size_t rows, size_t width) {
    size_t block = zc_round_up(width / (size_t)omp_get_max_threads() + 1, COLUMN_BLOCK);
#pragma omp parallel for if (rows * width > 1 << 15)
    for (size_t at = 0; at < width; at += block)
        sum_columns(out + at, a + at, b ? b + at : NULL, rows, zc_min(block, width - at), width);
}

VECTORISED static float normalize_row(float *restrict unit, const float *x, size_t width) {
    float sum = 0, squares = 0;
#pragma omp simd reduction(+ : sum)
    for (size_t i = 0; i < width; i++)
        sum += x[i];
    float mean = sum / (float)width;
#pragma omp simd reduction(+ : squares)
    for (size_t i = 0; i < width; i++)
        squares += (x[i] - mean) * (x[i] - mean);
    float scale = 1 / sqrtf(squares / (float)width + NORM_EPS);
    for (size_t i = 0; i < width; i++)
        unit[i] = (x[i] - mean) * scale;
    return scale;
}

void zc_rows_normalize(float *unit, float *scales, const float *x, size_t rows, size_t width) {
    EACH_ROW scales[row] = normalize_row(unit + row * width, x + row * width, width);
}

VECTORISED static void affine_row(float *restrict out, const float *unit, const float *gain, const float *bias,
                                  size_t width) {
    for (size_t i = 0; i < width; i++)
        out[i] = unit[i] * gain[i] + bias[i];
}

void zc_rows_affine(float *out, const float *unit, const float *gain, const float *bias, size_t rows, size_t width) {
    EACH_ROW affine_row(out + row * width, unit + row * width, gain, bias, width);
}

VECTORISED static void norm_backward_row(float *restrict dx, const float *dy, const float *unit, float scale,
                                         const float *gain, size_t width) {
    float sum = 0, along = 0;
#pragma omp simd reduction(+ : sum, along)
    for (size_t i = 0; i < width; i++) {
        sum += dy[i] * gain[i];
        along += dy[i] * gain[i] * unit[i];
    }
    sum /= (float)width;
    along /= (float)width;
    for (size_t i = 0; i < width; i++)
        dx[i] += (dy[i] * gain[i] - sum - unit[i] * along) * scale;
}

void zc_rows_norm_backward(float *dx, const float *dy, const float *unit, const float *scales, const float *gain,
                           size_t rows, size_t width) {
    EACH_ROW norm_backward_row(dx + row * width, dy + row * width, unit + row * width, scales[row], gain, width);
}

/* GPT-2's tanh form of GELU is x times this. */
static inline __attribute__((always_inline)) float gelu_gate(float x) {
    return 1 / (1 + quick_exp(-GELU_SLOPE * x * (1 + GELU_CUBE * x * x)));
}

VECTORISED static void gelu_row(float *restrict out, float *restrict x, const float *bias, size_t width) {
    for (size_t i = 0; i < width; i++) {
        x[i] += bias[i];
        out[i] = x[i] * gelu_gate(x[i]);
    }
}

void zc_rows_gelu(float *out, float *x, const float *bias, size_t rows, size_t width) {
    EACH_ROW gelu_row(out + row * width, x + row * width, bias, width);
}

VECTORISED static void gelu_backward_row(float *restrict grad, float *restrict out, const float *x, size_t width) {
    for (size_t i = 0; i < width; i++) {
        float gate = gelu_gate(x[i]);
        out[i] = x[i] * gate;
        grad[i] *= gate + out[i] * (1 - gate) * GELU_SLOPE * (1 + 3 * GELU_CUBE * x[i] * x[i]);
    }
}

void zc_rows_gelu_backward(float *grad, float *out, const float *x, size_t rows, size_t width) {
    EACH_ROW gelu_backward_row(grad + row * width, out + row * width, x + row * width, width);
}

/* Masks instead of shorter loops, because whole vectors are faster than their scalar tails. */
VECTORISED static void softmax(float *row, int count, int width) {
    float top = row[0], sum = 0;
#pragma omp simd reduction(max : top)
    for (int i = 0; i < width; i++) {
        float value = row[i];
        value = i < count ? value : -INFINITY;
        top = value > top ? value : top;
    }
#pragma omp simd reduction(+ : sum)
    for (int i = 0; i < width; i++) {
        float weight = quick_exp(row[i] - top);
        row[i] = i < count ? weight : 0;
        sum += row[i];
    }
    float share = 1 / sum;
    for (int i = 0; i < width; i++)
        row[i] *= share;
}

void zc_row_softmax(float *row, size_t count, size_t width) {
    softmax(row, (int)count, (int)width);
}

VECTORISED static void softmax_backward(float *restrict grad, const float *probabilities, size_t width) {
    float along = 0;
#pragma omp simd reduction(+ : along)
    for (size_t i = 0; i < width; i++)
        along += grad[i] * probabilities[i];
    for (size_t i = 0; i < width; i++)
        grad[i] = probabilities[i] * (grad[i] - along);
}

void zc_row_softmax_backward(float *grad, const float *probabilities, size_t width) {
    softmax_backward(grad, probabilities, width);
}
