/* Lossy forms of a block of 128 values, for the wire. CPU and GPU share the maths, and give the same bytes.
 *
 * Quantised: an fp32 scale, then whole numbers of 8 bits, or of 4 with the even element in a byte's low half.
 * Top-k: the k largest, first as bf16 values and then as one-byte indices. An Inf or NaN survives either. */
#pragma once

#include "base/dtype.h"

typedef enum zc_codec_kind { ZC_LOSSLESS, ZC_EIGHT_BITS, ZC_FOUR_BITS, ZC_TOP_K } zc_codec_kind;

typedef struct zc_codec {
    zc_codec_kind kind;
    int k;
} zc_codec;

typedef struct zc_encode_job {
    zc_codec codec;
    void *wire;
    const void *in;
    zc_dtype dtype;
    size_t count; /* whole blocks */
    /* Top-k adds a share, `feedback`, of what was left out, and keeps what it leaves out, without the loss scale. */
    float *residual;
    float loss_scale, feedback;
} zc_encode_job;

/* out = (accumulate ? out : 0) + each source, in fp32. The sources follow each other in `wire`. */
typedef struct zc_decode_job {
    zc_codec codec;
    const void *wire;
    void *out;
    zc_dtype dtype;
    size_t count, sources;
    bool accumulate;
} zc_decode_job;

ZC_MATHS size_t zc_codec_block_bytes(zc_codec codec) {
    return codec.kind == ZC_TOP_K ? (3 * (size_t)codec.k + 3) / 4 * 4
                                  : sizeof(float) + ZC_BLOCK / (codec.kind == ZC_FOUR_BITS ? 2 : 1);
}

ZC_MATHS size_t zc_codec_bytes(zc_codec codec, size_t count) {
    return count / ZC_BLOCK * zc_codec_block_bytes(codec);
}

/* It orders as the magnitude does, with NaN above all. */
ZC_MATHS int32_t zc_magnitude_bits(float value) {
    return (int32_t)(zc_float_bits(value) & 0x7fffffff);
}

/* Values too small for a scale with a finite inverse count as zero. */
ZC_MATHS float zc_codec_scale(zc_codec codec, int32_t largest) {
    return largest >= 0x7f800000  ? zc_bits_float(0x7fc00000)
           : largest < 0x08000000 ? 0
                                  : zc_bits_float((uint32_t)largest) / (codec.kind == ZC_FOUR_BITS ? 7.0F : 127.0F);
}

/* To nearest, by the floating-point unit. `inverse` is 0 for a scale that is 0 or NaN. */
ZC_MATHS uint8_t zc_quantize(float value, float inverse) {
    return inverse > 0 ? (uint8_t)zc_float_bits(value * inverse + 12582912.0F) : 0;
}

ZC_MATHS float zc_dequantize(zc_codec codec, const uint8_t *block, size_t index) {
    const uint8_t *levels = block + sizeof(float);
    int level =
        codec.kind == ZC_FOUR_BITS ? ((levels[index / 2] >> index % 2 * 4 & 15) ^ 8) - 8 : (levels[index] ^ 128) - 128;
    return *(const float *)block * (float)level;
}

/* No two in a block are equal, and the index can be read back. */
ZC_MATHS int32_t zc_top_key(float value, size_t index) {
    return (zc_magnitude_bits(value) & ~(ZC_BLOCK - 1)) | (int32_t)index;
}

/* What is left of a value once `sent` has gone. An overflow must not outlive its step. */
ZC_MATHS float zc_top_residual(float value, float sent, float loss_scale) {
    return zc_magnitude_bits(value - sent) >= 0x7f800000 ? 0 : (value - sent) / loss_scale;
}
