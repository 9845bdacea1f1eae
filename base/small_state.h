/* Master weights and moments in fewer bits. A value is cut short after random bits have been added to it, so it is
 * right on average, and many changes that are each below its last bit still add up.
 *
 * An 8-bit moment is a float with three bits of mantissa, whose bits we call its level. A block stores one base level,
 * and a byte for each element's distance above that. So it spans 16 octaves below its largest value if it needs a sign,
 * and otherwise 32. Below those, a signed value becomes zero. A square becomes the base instead, since the update
 * divides by it. It is all done on integers, so decoding a block and encoding it again gives the same values. */
#pragma once

#include "base/dtype.h"

typedef struct zc_code_block {
    uint32_t base;
    uint8_t codes[ZC_BLOCK];
} zc_code_block;

enum { ZC_LEVEL_SHIFT = 20 };
/* In the place of random bits, this rounds to the nearest. */
#define ZC_NO_NOISE 0x80000000U

/* `key` stands for a tensor and an update, and `index` is that of any of the block's elements in the tensor. */
ZC_MATHS uint64_t zc_block_seed(uint64_t key, size_t index) {
    return zc_mix(key, index / ZC_BLOCK);
}

/* For the master weight (0) or a moment (1 and 2); the highest bits count. Each element of a block has its own fixed
 * pattern, which one random number flips. So its bits are as evenly spread as that number's, for one instruction. */
ZC_MATHS uint32_t zc_noise(uint64_t seed, int which, uint32_t place_in_block) {
    return (uint32_t)(seed >> 16 * which) ^ (place_in_block * 0x9e3779b9U);
}

/* The upper half of a float, once `noise` has been added to its lowest `dropped` bits. A NaN stays one. */
ZC_MATHS uint16_t zc_cut_short(float value, uint32_t noise, int dropped) {
    uint32_t bits = zc_float_bits(value);
    return (uint16_t)((value != value ? 0x7fc00000 : bits + (noise >> (32 - dropped))) >> 16);
}

ZC_MATHS uint16_t zc_bf16_round(float value, uint32_t noise) {
    return zc_cut_short(value, noise, 16);
}

ZC_MATHS int32_t zc_level_of(float value, uint32_t noise) {
    return (zc_cut_short(value, noise, ZC_LEVEL_SHIFT) & 0x7fff) >> (ZC_LEVEL_SHIFT - 16);
}

ZC_MATHS int32_t zc_base_level(int32_t highest_in_block, bool is_signed) {
    int32_t base = highest_in_block - (is_signed ? 0x7f : 0xff);
    return base > 0 ? base : 0;
}

ZC_MATHS uint32_t zc_code_of(float value, int32_t level, int32_t base, bool is_signed) {
    uint32_t distance = (uint32_t)(level > base ? level - base : 0);
    return is_signed && value == value ? distance | (zc_float_bits(value) >> 24 & 0x80) : distance;
}

ZC_MATHS float zc_code_value(uint32_t code, uint32_t base, bool is_signed) {
    if (!is_signed)
        return zc_bits_float((base + code) << ZC_LEVEL_SHIFT);
    return zc_bits_float((code & 0x80) << 24 | (code & 0x7f ? (base + (code & 0x7f)) << ZC_LEVEL_SHIFT : 0));
}

/* ---- Whole blocks, one element at a time ---- */

/* From the block that starts at element `at` of an array of any of these types. */
static inline void zc_load_block(float values[ZC_BLOCK], const void *array, zc_dtype dtype, size_t at) {
    const zc_code_block *block = (const zc_code_block *)zc_element(array, dtype, at);
    for (size_t i = 0; i < ZC_BLOCK; i++)
        values[i] = zc_dtype_is_coded(dtype) ? zc_code_value(block->codes[i], block->base, dtype == ZC_SIGNED_CODES)
                                             : zc_load(array, dtype, at + i);
}

static inline void zc_store_block(void *array, zc_dtype dtype, size_t at, const float values[ZC_BLOCK],
                                  const uint32_t noise[ZC_BLOCK]) {
    if (!zc_dtype_is_coded(dtype)) {
        for (size_t i = 0; i < ZC_BLOCK; i++)
            if (dtype == ZC_BF16)
                ((uint16_t *)array)[at + i] = zc_bf16_round(values[i], noise[i]);
            else
                zc_store(array, dtype, at + i, values[i]);
        return;
    }
    zc_code_block *block = (zc_code_block *)zc_element(array, dtype, at);
    int32_t highest = 0;
    for (size_t i = 0; i < ZC_BLOCK; i++)
        highest = zc_level_of(values[i], noise[i]) > highest ? zc_level_of(values[i], noise[i]) : highest;
    int32_t base = zc_base_level(highest, dtype == ZC_SIGNED_CODES);
    block->base = (uint32_t)base;
    for (size_t i = 0; i < ZC_BLOCK; i++)
        block->codes[i] =
            (uint8_t)zc_code_of(values[i], zc_level_of(values[i], noise[i]), base, dtype == ZC_SIGNED_CODES);
}

/* Between codes and floats, to the nearest. It starts on a block, and fills the last one up with zeros. */
static inline void zc_convert_coded(void *out, zc_dtype out_dtype, const void *in, zc_dtype in_dtype, size_t count) {
    uint32_t noise[ZC_BLOCK];
    for (size_t i = 0; i < ZC_BLOCK; i++)
        noise[i] = ZC_NO_NOISE;
    for (size_t at = 0; at < count; at += ZC_BLOCK) {
        float values[ZC_BLOCK] = {0};
        size_t present = zc_min(count - at, ZC_BLOCK);
        if (zc_dtype_is_coded(in_dtype)) {
            zc_load_block(values, in, in_dtype, at);
            for (size_t i = 0; i < present; i++)
                zc_store(out, out_dtype, at + i, values[i]);
            continue;
        }
        for (size_t i = 0; i < present; i++)
            values[i] = zc_load(in, in_dtype, at + i);
        zc_store_block(out, out_dtype, at, values, noise);
    }
}
