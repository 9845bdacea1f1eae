/* base/small_state.h for a block at a time. A level is the start of a bf16, so the work on codes is done in 16 bits,
 * with a pair of elements in each lane. */
#pragma once

#include "base/small_state.h"
#include "cpu/vector.h"

enum { HALF_SHIFT = ZC_LEVEL_SHIFT - 16, PAIRS = ZC_BLOCK / (2 * LANES) };

/* From a block of bf16 or of codes, as bf16, which holds those exactly. */
ALWAYS_INLINE vector_bits load_pairs(const void *block, size_t pair, zc_dtype dtype) {
    vector_bits pairs;
    if (dtype == ZC_BF16) {
        memcpy(&pairs, (const char *)block + pair * sizeof pairs, sizeof pairs);
        return pairs;
    }
    const zc_code_block *coded = block;
    vector_halves codes = (vector_halves)WIDEN_U8(coded->codes + pair * 2 * LANES);
    vector_halves distance = dtype == ZC_SIGNED_CODES ? codes & 0x7f : codes;
    vector_halves magnitude = (distance + (uint16_t)coded->base) << HALF_SHIFT;
    return (vector_bits)(dtype == ZC_SIGNED_CODES
                             ? (codes ^ distance) << 8 | (magnitude & ~(vector_halves)(distance == 0))
                             : magnitude);
}

ALWAYS_INLINE void decode_block(uint16_t *halves, const zc_code_block *block, zc_dtype dtype) {
    for (size_t pair = 0; pair < PAIRS; pair++) {
        vector_bits pairs = load_pairs(block, pair, dtype);
        memcpy(halves + pair * 2 * LANES, &pairs, sizeof pairs);
    }
}

/* From what zc_cut_short has made for ZC_LEVEL_SHIFT. */
ALWAYS_INLINE void encode_block(zc_code_block *restrict block, const uint16_t *restrict halves, bool is_signed) {
    const vector_halves zeros = {0};
    vector_halves levels[PAIRS], highest = zeros;
    for (size_t pair = 0; pair < PAIRS; pair++) {
        levels[pair] = ((vector_halves)load_pairs(halves, pair, ZC_BF16) & 0x7fff) >> HALF_SHIFT;
        highest = (vector_halves)LARGER_U16(highest, levels[pair]);
    }
    uint16_t base = (uint16_t)zc_base_level(LARGEST_U16(highest), is_signed);
    block->base = base;
    for (size_t pair = 0; pair < PAIRS; pair += 2) {
        vector_halves codes[2];
        for (size_t i = 0; i < 2; i++) {
            codes[i] = (vector_halves)EXCESS_U16(levels[pair + i], zeros + base);
            codes[i] |= is_signed ? (vector_halves)load_pairs(halves, pair + i, ZC_BF16) >> 8 & 0x80 : zeros;
        }
        NARROW_U8(block->codes + pair * 2 * LANES, codes[0], codes[1]);
    }
}

ALWAYS_INLINE void cut_block_short(uint16_t *restrict halves, const float *restrict values, uint64_t seed, int which,
                                   int dropped) {
    for (uint32_t i = 0; i < ZC_BLOCK; i++)
        halves[i] = zc_cut_short(values[i], zc_noise(seed, which, i), dropped);
}

/* ---- Adam with nothing in fp32, which has so little to read that arithmetic bounds it ----
 *
 * A vector of bf16 is taken apart into its even and its odd elements, which needs no shuffle. Only a weight that was a
 * NaN before can make one here, so none is looked for. */

/* What zc_noise gives for a seed of zero, moved down to be added to 16 bits, or to those below a level. */
typedef struct noise_patterns {
    vector_bits of[2][PAIRS][2];
} noise_patterns;

static void list_patterns(noise_patterns *patterns) {
    for (uint32_t i = 0; i < ZC_BLOCK; i++)
        for (size_t is_coded = 0; is_coded < 2; is_coded++)
            patterns->of[is_coded][i / 2 / LANES][i % 2][i / 2 % LANES] =
                zc_noise(0, 0, i) >> (is_coded ? 32 - ZC_LEVEL_SHIFT : 16);
}

ALWAYS_INLINE vector member_of(vector_bits pairs, size_t is_odd) {
    return (vector)(is_odd ? pairs & 0xffff0000 : pairs << 16);
}

ALWAYS_INLINE void store_pairs(uint16_t *halves, size_t pair, const vector values[2], const vector_bits patterns[2],
                               uint32_t seed) {
    vector_bits even = (vector_bits)values[0] + (patterns[0] ^ seed),
                odd = (vector_bits)values[1] + (patterns[1] ^ seed);
    vector_bits pairs = even >> 16 | (odd & 0xffff0000);
    memcpy(halves + pair * 2 * LANES, &pairs, sizeof pairs);
}

/* The operations of zc_rule_adam, in its order. */
ALWAYS_INLINE vector vector_adam(const zc_rule *rule, vector w, vector grad, vector *m, vector *v) {
    vector g = grad * rule->grad_scale + rule->l2 * w;
    *m = rule->beta1 * *m + rule->gain1 * g;
    *v = rule->beta2 * *v + rule->gain2 * (g * g);
    return w * rule->keep - rule->step * (*m / (ROOT(*v) * rule->root_scale + rule->eps));
}

ALWAYS_INLINE void small_adam(const zc_update_span *span, size_t begin, size_t end, bool is_coded) {
    const zc_rule rule = span->rule;
    zc_dtype m_type = is_coded ? ZC_SIGNED_CODES : ZC_BF16, v_type = is_coded ? ZC_POSITIVE_CODES : ZC_BF16;
    int shift = is_coded ? 32 - ZC_LEVEL_SHIFT : 16;
    noise_patterns patterns;
    list_patterns(&patterns);
    for (size_t at = begin; at < end; at += ZC_BLOCK) {
        _Alignas(64) uint16_t levels[2][ZC_BLOCK];
        uint16_t *masters = (uint16_t *)span->master + at;
        const uint16_t *grads = (const uint16_t *)span->grad + at;
        void *first = zc_element(span->state[0], m_type, at), *second = zc_element(span->state[1], v_type, at);
        uint64_t seed = zc_block_seed(span->key, span->first + at);
        for (size_t pair = 0; pair < PAIRS; pair++) {
            vector_bits ws = load_pairs(masters, pair, ZC_BF16), gs = load_pairs(grads, pair, ZC_BF16);
            vector_bits ms = load_pairs(first, pair, m_type), vs = load_pairs(second, pair, v_type);
            vector w[2], m[] = {member_of(ms, 0), member_of(ms, 1)}, v[] = {member_of(vs, 0), member_of(vs, 1)};
            for (size_t i = 0; i < 2; i++)
                w[i] = vector_adam(&rule, member_of(ws, i), member_of(gs, i), &m[i], &v[i]);
            store_pairs(masters, pair, w, patterns.of[0][pair], zc_noise(seed, 0, 0) >> 16);
            store_pairs(is_coded ? levels[0] : first, pair, m, patterns.of[is_coded][pair],
                        zc_noise(seed, 1, 0) >> shift);
            store_pairs(is_coded ? levels[1] : second, pair, v, patterns.of[is_coded][pair],
                        zc_noise(seed, 2, 0) >> shift);
        }
        if (is_coded) {
            encode_block(first, levels[0], true);
            encode_block(second, levels[1], false);
        }
        if (span->weights)
            memcpy((uint16_t *)span->weights + at, masters, ZC_BLOCK * sizeof *masters);
    }
}
