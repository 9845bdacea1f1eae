/* A sum of non-negative floats that never rounds, so that no order, thread count or sharding can change it.
 *
 * Each float's mantissa is added, as an integer, to a bin chosen by its exponent. Two sums merge by adding
 * their words, which an integer all-reduce does. A bin takes 2^36 values before it overflows. */
#pragma once

#include <math.h>

#include "base/dtype.h"

enum { ZC_EXACT_BINS = 64, ZC_EXACT_WORDS = ZC_EXACT_BINS + 1, ZC_SQUARE_LANES = 16 };

typedef struct zc_exact_sum {
    int64_t words[ZC_EXACT_WORDS]; /* the last counts Infs and NaNs */
} zc_exact_sum;

typedef struct zc_exact_term {
    uint32_t word, amount;
} zc_exact_term;

ZC_MATHS zc_exact_term zc_exact_term_of(float value) {
    uint32_t bits = zc_float_bits(value), exponent = (bits >> 23) & 0xff, mantissa = bits & 0x7fffff;
    zc_exact_term term = {exponent / 4, exponent ? (mantissa | 0x800000) << (exponent % 4) : mantissa << 1};
    zc_exact_term not_finite = {ZC_EXACT_BINS, 1};
    return exponent == 0xff ? not_finite : term;
}

static inline void zc_exact_add(zc_exact_sum *sum, float value) {
    zc_exact_term term = zc_exact_term_of(value);
    sum->words[term.word] += term.amount;
}

/* Infinity if an Inf or NaN was added. */
ZC_MATHS double zc_exact_value(const zc_exact_sum *sum) {
    double total = sum->words[ZC_EXACT_BINS] ? HUGE_VAL : 0;
    for (int bin = 0; bin < ZC_EXACT_BINS; bin++)
        total += ldexp((double)sum->words[bin], 4 * bin - 150);
    return total;
}

/* The order of additions within a block is part of the result: 16 lanes, then halves folded together. */
static inline float zc_block_squares(const float *block) {
    float lanes[ZC_SQUARE_LANES] = {0};
    for (int row = 0; row < ZC_BLOCK; row += ZC_SQUARE_LANES)
        for (int i = 0; i < ZC_SQUARE_LANES; i++)
            lanes[i] += block[row + i] * block[row + i];
    for (int half = ZC_SQUARE_LANES / 2; half > 0; half /= 2)
        for (int i = 0; i < half; i++)
            lanes[i] += lanes[i + half];
    return lanes[0];
}
