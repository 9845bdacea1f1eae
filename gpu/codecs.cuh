/* The lossy forms of base/codec.h, as a part of kernels.cu. A warp has a block, and each thread four of its values. */
#pragma once

static __device__ __forceinline__ int32_t largest_in_warp(const int32_t (&keys)[QUAD]) {
    int32_t largest = -1;
    for (unsigned i = 0; i < QUAD; i++)
        largest = keys[i] > largest ? keys[i] : largest;
    for (unsigned distance = WARP / 2; distance > 0; distance /= 2) {
        int32_t other = __shfl_xor_sync(WHOLE_WARP, largest, distance);
        largest = other > largest ? other : largest;
    }
    return largest;
}

static __device__ __forceinline__ void quantize(zc_codec codec, const Floats &values, unsigned first, uint8_t *block) {
    int32_t magnitudes[QUAD];
    for (unsigned i = 0; i < QUAD; i++)
        magnitudes[i] = zc_magnitude_bits(values.at[i]);
    float scale = zc_codec_scale(codec, largest_in_warp(magnitudes)), inverse = scale > 0 ? 1 / scale : 0;
    uint32_t levels = 0, bits = codec.kind == ZC_FOUR_BITS ? 4 : 8;
    for (unsigned i = 0; i < QUAD; i++)
        levels |= (zc_quantize(values.at[i], inverse) & ((1U << bits) - 1)) << i * bits;
    if (first == 0)
        *(float *)block = scale;
    if (codec.kind == ZC_FOUR_BITS)
        *(uint16_t *)(block + sizeof scale + first / 2) = (uint16_t)levels;
    else
        *(uint32_t *)(block + sizeof scale + first) = levels;
}

static __device__ __forceinline__ void keep_largest(const zc_encode_job &job, Floats values, size_t at,
                                                    uint8_t *block) {
    Floats residual = load(job.residual, ZC_F32, at);
    int32_t keys[QUAD];
    for (unsigned i = 0; i < QUAD; i++) {
        values.at[i] += residual.at[i] * (job.loss_scale * job.feedback);
        keys[i] = zc_top_key(values.at[i], at % ZC_BLOCK + i);
        residual.at[i] = zc_top_residual(values.at[i], 0, job.loss_scale);
    }
    for (int n = 0; n < job.codec.k; n++) {
        int32_t largest = largest_in_warp(keys);
        for (unsigned i = 0; i < QUAD; i++) {
            if (keys[i] != largest)
                continue;
            uint16_t kept = ((uint16_t *)block)[n] = zc_bf16_narrow(values.at[i]);
            block[2 * job.codec.k + n] = (uint8_t)(largest & (ZC_BLOCK - 1));
            residual.at[i] = zc_top_residual(values.at[i], zc_bf16_widen(kept), job.loss_scale);
            keys[i] = -1;
        }
    }
    store(job.residual, ZC_F32, at, residual);
}

static __global__ void __launch_bounds__(THREADS) encode_kernel(zc_encode_job job) {
    size_t at = global_thread() * QUAD;
    if (at >= job.count)
        return;
    uint8_t *block = (uint8_t *)job.wire + zc_codec_bytes(job.codec, at);
    if (job.codec.kind == ZC_TOP_K)
        keep_largest(job, load(job.in, job.dtype, at), at, block);
    else
        quantize(job.codec, load(job.in, job.dtype, at), at % ZC_BLOCK, block);
}

static __global__ void __launch_bounds__(THREADS) decode_kernel(zc_decode_job job) {
    size_t at = global_thread() * QUAD;
    if (at >= job.count)
        return;
    Floats totals = job.accumulate ? load(job.out, job.dtype, at) : Floats{};
    for (size_t source = 0; source < job.sources; source++) {
        const uint8_t *block = (const uint8_t *)job.wire + zc_codec_bytes(job.codec, source * job.count + at);
        for (unsigned i = 0; i < QUAD; i++) {
            if (job.codec.kind != ZC_TOP_K)
                totals.at[i] += zc_dequantize(job.codec, block, at % ZC_BLOCK + i);
            for (int n = 0; job.codec.kind == ZC_TOP_K && n < job.codec.k; n++)
                if (block[2 * job.codec.k + n] == at % ZC_BLOCK + i)
                    totals.at[i] += zc_bf16_widen(((const uint16_t *)block)[n]);
        }
    }
    store(job.out, job.dtype, at, totals);
}
