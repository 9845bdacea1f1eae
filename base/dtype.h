/* Element types, and the conversions between them that every device must reproduce bit for bit. */
#pragma once

#include <string.h>

#include "base/numbers.h"
#include "zerocast.h"

/* Elements. Tensors start on a block, shards hold whole blocks, and norms are summed block by block. A block
 * of 16-bit values is also the 256 bytes to which GPU libraries want operands aligned. */
enum { ZC_BLOCK = 128 };

/* Two more types that only moments have: 8-bit codes in blocks, as base/small_state.h describes. */
#define ZC_SIGNED_CODES ((zc_dtype)(ZC_U8 + 1))
#define ZC_POSITIVE_CODES ((zc_dtype)(ZC_U8 + 2))
enum { ZC_CODE_BLOCK_BYTES = sizeof(uint32_t) + ZC_BLOCK };

ZC_MATHS bool zc_dtype_is_coded(zc_dtype dtype) {
    return dtype > ZC_U8;
}

/* Codes take a little more; see zc_bytes_of. */
static inline size_t zc_dtype_size(zc_dtype dtype) {
    static const size_t sizes[] = {4, 2, 2, 8, 8, 1, 1, 1};
    return sizes[dtype];
}

static inline size_t zc_bytes_of(zc_dtype dtype, size_t count) {
    return zc_dtype_is_coded(dtype) ? (count + ZC_BLOCK - 1) / ZC_BLOCK * ZC_CODE_BLOCK_BYTES
                                    : count * zc_dtype_size(dtype);
}

static inline const char *zc_dtype_name(zc_dtype dtype) {
    static const char *const names[] = {"fp32", "bf16", "fp16", "fp64", "int64", "uint8", "8 bits", "8 bits"};
    return names[dtype];
}

static inline bool zc_dtype_is_trainable(zc_dtype dtype) {
    return dtype == ZC_F32 || dtype == ZC_BF16 || dtype == ZC_F16;
}

/* The address of an element; among codes, it must start a block. Like strchr, it leaves constness to the caller. */
static inline void *zc_element(const void *array, zc_dtype dtype, size_t index) {
    return (char *)array + zc_bytes_of(dtype, index);
}

ZC_MATHS uint32_t zc_float_bits(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

ZC_MATHS float zc_bits_float(uint32_t bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

ZC_MATHS float zc_bf16_widen(uint16_t value) {
    return zc_bits_float((uint32_t)value << 16);
}

/* To nearest, ties to even. A NaN stays a NaN. */
ZC_MATHS uint16_t zc_bf16_narrow(float value) {
    uint32_t bits = zc_float_bits(value);
    uint32_t rounded = bits + 0x7fff + ((bits >> 16) & 1);
    return (uint16_t)(((int32_t)(bits & 0x7fffffff) > 0x7f800000 ? bits | 0x400000 : rounded) >> 16);
}

ZC_MATHS float zc_f16_widen(uint16_t value) {
    uint32_t sign = (uint32_t)(value & 0x8000) << 16, magnitude = value & 0x7fffU;
    if (magnitude >= 0x7c00)
        return zc_bits_float(sign | 0x7f800000 | magnitude << 13 | (magnitude > 0x7c00 ? 0x400000 : 0));
    if (magnitude < 0x400)
        return zc_bits_float(sign | zc_float_bits((float)magnitude * 0x1p-24F));
    return zc_bits_float(sign | ((magnitude << 13) + (112U << 23)));
}

ZC_MATHS uint16_t zc_f16_narrow(float value) {
    uint32_t bits = zc_float_bits(value), sign = (bits >> 16) & 0x8000, magnitude = bits & 0x7fffffff;
    if (magnitude > 0x7f800000)
        return (uint16_t)(sign | 0x7e00 | ((magnitude >> 13) & 0x3ff));
    if (magnitude >= 0x477ff000)
        return (uint16_t)(sign | 0x7c00);
    /* Adding one half lets the floating-point unit round a subnormal at the right bit. */
    if (magnitude < 0x38800000)
        return (uint16_t)(sign | (zc_float_bits(zc_bits_float(magnitude) + 0.5F) & 0x7ff));
    return (uint16_t)(sign | (magnitude - (112U << 23) + 0xfff + ((magnitude >> 13) & 1)) >> 13);
}

/* The conversions above make every NaN a quiet one, as hardware does. These two bring back each 16-bit pattern as it
 * was, for frozen tensors that hold packed codes rather than numbers. */
static inline float zc_widen_pattern(uint16_t value, zc_dtype dtype) {
    if (dtype == ZC_BF16)
        return zc_bf16_widen(value);
    if ((value & 0x7fff) <= 0x7c00)
        return zc_f16_widen(value);
    return zc_bits_float((uint32_t)(value & 0x8000) << 16 | 0x7f800000 | (uint32_t)(value & 0x3ff) << 13);
}

static inline uint16_t zc_narrow_pattern(float value, zc_dtype dtype) {
    uint32_t bits = zc_float_bits(value);
    if (dtype == ZC_BF16)
        return bits & 0xffff ? zc_bf16_narrow(value) : (uint16_t)(bits >> 16);
    if ((bits & 0x7fffffff) <= 0x7f800000 || bits & 0x1fff)
        return zc_f16_narrow(value);
    return (uint16_t)((bits >> 16 & 0x8000) | 0x7c00 | (bits >> 13 & 0x3ff));
}

ZC_MATHS float zc_load(const void *array, zc_dtype dtype, size_t index) {
    if (dtype == ZC_F32)
        return ((const float *)array)[index];
    uint16_t value = ((const uint16_t *)array)[index];
    return dtype == ZC_BF16 ? zc_bf16_widen(value) : zc_f16_widen(value);
}

ZC_MATHS void zc_store(void *array, zc_dtype dtype, size_t index, float value) {
    if (dtype == ZC_F32)
        ((float *)array)[index] = value;
    else
        ((uint16_t *)array)[index] = dtype == ZC_BF16 ? zc_bf16_narrow(value) : zc_f16_narrow(value);
}
