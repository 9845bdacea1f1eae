#include "cpu/codecs.h"

static int32_t largest_of(const int32_t keys[ZC_BLOCK]) {
    int32_t largest = -1;
    for (size_t i = 0; i < ZC_BLOCK; i++)
        largest = keys[i] > largest ? keys[i] : largest;
    return largest;
}

static void quantize(zc_codec codec, const float values[ZC_BLOCK], uint8_t *block) {
    int32_t magnitudes[ZC_BLOCK];
    uint8_t levels[ZC_BLOCK];
    for (size_t i = 0; i < ZC_BLOCK; i++)
        magnitudes[i] = zc_magnitude_bits(values[i]);
    float scale = zc_codec_scale(codec, largest_of(magnitudes)), inverse = scale > 0 ? 1 / scale : 0;
    for (size_t i = 0; i < ZC_BLOCK; i++)
        levels[i] = zc_quantize(values[i], inverse);
    memcpy(block, &scale, sizeof scale);
    if (codec.kind == ZC_EIGHT_BITS)
        memcpy(block + sizeof scale, levels, sizeof levels);
    for (size_t i = 0; codec.kind == ZC_FOUR_BITS && i < ZC_BLOCK / 2; i++)
        block[sizeof scale + i] = (uint8_t)((levels[2 * i] & 15) | levels[2 * i + 1] << 4);
}

static void keep_largest(const zc_encode_job *job, float values[ZC_BLOCK], float *residual, uint8_t *block) {
    int32_t keys[ZC_BLOCK];
    uint16_t *kept = (uint16_t *)block;
    for (size_t i = 0; i < ZC_BLOCK; i++) {
        values[i] += residual[i] * (job->loss_scale * job->feedback);
        keys[i] = zc_top_key(values[i], i);
        residual[i] = zc_top_residual(values[i], 0, job->loss_scale);
    }
    for (int n = 0; n < job->codec.k; n++) {
        int index = largest_of(keys) & (ZC_BLOCK - 1);
        keys[index] = -1;
        kept[n] = zc_bf16_narrow(values[index]);
        block[2 * job->codec.k + n] = (uint8_t)index;
        residual[index] = zc_top_residual(values[index], zc_bf16_widen(kept[n]), job->loss_scale);
    }
}

void zc_cpu_encode(const zc_kernels *kernels, const zc_encode_job *job, size_t begin, size_t end) {
    for (size_t at = begin; at < end; at += ZC_BLOCK) {
        float values[ZC_BLOCK];
        uint8_t *block = (uint8_t *)job->wire + zc_codec_bytes(job->codec, at);
        kernels->convert(values, ZC_F32, zc_element(job->in, job->dtype, at), job->dtype, ZC_BLOCK);
        if (job->codec.kind == ZC_TOP_K)
            keep_largest(job, values, job->residual + at, block);
        else
            quantize(job->codec, values, block);
    }
}

/* The kinds are constants here, so that the compiler can vectorise. */
static void add_block(zc_codec codec, const uint8_t *block, float *restrict totals) {
    for (size_t i = 0; codec.kind == ZC_EIGHT_BITS && i < ZC_BLOCK; i++)
        totals[i] += zc_dequantize((zc_codec){ZC_EIGHT_BITS}, block, i);
    for (size_t i = 0; codec.kind == ZC_FOUR_BITS && i < ZC_BLOCK / 2; i++) {
        totals[2 * i] += zc_dequantize((zc_codec){ZC_FOUR_BITS}, block, 2 * i);
        totals[2 * i + 1] += zc_dequantize((zc_codec){ZC_FOUR_BITS}, block, 2 * i + 1);
    }
    for (int n = 0; codec.kind == ZC_TOP_K && n < codec.k; n++)
        totals[block[2 * codec.k + n] % ZC_BLOCK] += zc_bf16_widen(((const uint16_t *)block)[n]);
}

void zc_cpu_decode(const zc_kernels *kernels, const zc_decode_job *job, size_t begin, size_t end) {
    for (size_t at = begin; at < end; at += ZC_BLOCK) {
        float totals[ZC_BLOCK] = {0};
        void *out = zc_element(job->out, job->dtype, at);
        if (job->accumulate)
            kernels->convert(totals, ZC_F32, out, job->dtype, ZC_BLOCK);
        for (size_t source = 0; source < job->sources; source++)
            add_block(job->codec, (const uint8_t *)job->wire + zc_codec_bytes(job->codec, source * job->count + at),
                      totals);
        kernels->convert(out, job->dtype, totals, ZC_F32, ZC_BLOCK);
    }
}
