/* base/small_state.h for a block at a time, in vectors. */
#pragma once

#include "base/small_state.h"
#include "cpu/vector.h"

ALWAYS_INLINE void vector_noise(vector_bits noise[VECTORS], uint32_t seed) {
    static const uint32_t places[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    vector_bits x;
    memcpy(&x, places, sizeof x);
    x = seed + x * 0x9e3779b9U;
    for (size_t i = 0; i < VECTORS; i++, x += LANES * 0x9e3779b9U) {
        vector_bits mixed = (x ^ (x >> 16)) * 0x7feb352dU;
        noise[i] = mixed ^ (mixed >> 15);
    }
}

ALWAYS_INLINE vector_bits vector_noise_for(vector_bits noise, int which) {
    return which == 0 ? noise & 0xffff : (which == 1 ? noise * 0x846ca68bU : noise) >> 16;
}

ALWAYS_INLINE void vector_round_to_bf16(uint16_t *out, const float *values, const vector_bits *noise, int which) {
    for (size_t i = 0; i < VECTORS; i++) {
        vector_bits bits = (vector_bits)vector_load(values, ZC_F32, i * LANES);
        vector_bits is_nan = (vector_bits)((vector_signed)(bits & 0x7fffffff) > 0x7f800000);
        vector_bits result = ((bits | (is_nan & 0x400000)) + (~is_nan & vector_noise_for(noise[i], which))) >> 16;
        NARROW_U16(out + i * LANES, result);
    }
}

ALWAYS_INLINE void vector_decode(float *values, const zc_code_block *block, bool is_signed) {
    uint32_t base = block->base;
    for (size_t i = 0; i < VECTORS; i++) {
        vector_bits codes = (vector_bits)WIDEN_U8(block->codes + i * LANES),
                    distance = is_signed ? codes & 0x7f : codes;
        vector_bits bits = (base + distance) << ZC_LEVEL_SHIFT;
        if (is_signed)
            bits = (codes ^ distance) << 24 | (bits & ~(vector_bits)(distance == 0));
        vector_store(values, ZC_F32, i * LANES, (vector)bits);
    }
}

ALWAYS_INLINE void vector_encode(zc_code_block *block, const float *values, const vector_bits *noise, int which,
                                 bool is_signed) {
    const vector_signed zeros = {0};
    vector_signed levels[VECTORS], highest = zeros;
    for (size_t i = 0; i < VECTORS; i++) {
        vector_bits magnitude = (vector_bits)vector_load(values, ZC_F32, i * LANES) & 0x7fffffff;
        magnitude += vector_noise_for(noise[i], which) << (ZC_LEVEL_SHIFT - 16);
        levels[i] = (vector_signed)SMALLER(magnitude >> ZC_LEVEL_SHIFT, zeros + ZC_HIGHEST_LEVEL);
        highest = (vector_signed)LARGER(highest, levels[i]);
    }
    int32_t top = 0;
    for (size_t lane = 0; lane < LANES; lane++)
        top = highest[lane] > top ? highest[lane] : top;
    int32_t base = zc_base_level(top, is_signed);
    block->base = (uint32_t)base;
    for (size_t first = 0; first < VECTORS; first += 4) {
        vector_bits codes[4];
        for (size_t i = 0; i < 4; i++) {
            codes[i] = (vector_bits)LARGER(levels[first + i] - base, zeros);
            if (is_signed)
                codes[i] |= (vector_bits)vector_load(values, ZC_F32, (first + i) * LANES) >> 24 & 0x80;
        }
        NARROW_4_U8(block->codes + first * LANES, codes);
    }
}
