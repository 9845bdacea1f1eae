/* The kernels for base/small_state.h. A warp holds one block, so its threads find the base by shuffles. */
#pragma once

static_assert(WARP * QUAD == ZC_BLOCK, "a warp holds a block");

struct alignas(4) Codes {
    uint8_t at[QUAD];
};

struct Noise {
    uint32_t at[QUAD];
};

static __device__ __forceinline__ Floats load_small(const void *array, zc_dtype dtype, size_t index) {
    if (!zc_dtype_is_coded(dtype))
        return load(array, dtype, index);
    const zc_code_block *block = (const zc_code_block *)array + index / ZC_BLOCK;
    Codes codes = *(const Codes *)(block->codes + index % ZC_BLOCK);
    Floats values;
#pragma unroll
    for (unsigned i = 0; i < QUAD; i++)
        values.at[i] = zc_code_value(codes.at[i], block->base, dtype == ZC_SIGNED_CODES);
    return values;
}

/* All threads of a warp call it. The shuffles also keep the new base from any thread that has yet to read the old. */
static __device__ __forceinline__ void store_codes(void *array, zc_dtype dtype, size_t index, Floats values,
                                                   Noise noise) {
    zc_code_block *block = (zc_code_block *)array + index / ZC_BLOCK;
    int32_t levels[QUAD], highest = 0;
    Codes codes;
#pragma unroll
    for (unsigned i = 0; i < QUAD; i++) {
        levels[i] = zc_level_of(values.at[i], noise.at[i]);
        highest = levels[i] > highest ? levels[i] : highest;
    }
    for (unsigned distance = WARP / 2; distance > 0; distance /= 2) {
        int32_t other = __shfl_xor_sync(WHOLE_WARP, highest, distance);
        highest = other > highest ? other : highest;
    }
    int32_t base = zc_base_level(highest, dtype == ZC_SIGNED_CODES);
#pragma unroll
    for (unsigned i = 0; i < QUAD; i++)
        codes.at[i] = (uint8_t)zc_code_of(values.at[i], levels[i], base, dtype == ZC_SIGNED_CODES);
    *(Codes *)(block->codes + index % ZC_BLOCK) = codes;
    if (index % ZC_BLOCK == 0)
        block->base = (uint32_t)base;
}

/* `which` is as for zc_noise. Returns a bf16 result as it was stored. */
static __device__ __forceinline__ Floats store_small(void *array, zc_dtype dtype, size_t index, Floats values,
                                                     uint64_t seed, int which) {
    if (dtype == ZC_F32)
        return store(array, dtype, index, values);
    Noise noise;
#pragma unroll
    for (unsigned i = 0; i < QUAD; i++)
        noise.at[i] = zc_noise(seed, which, (uint32_t)(index % ZC_BLOCK) + i);
    if (dtype != ZC_BF16) {
        store_codes(array, dtype, index, values, noise);
        return values;
    }
    Halves narrow;
#pragma unroll
    for (unsigned i = 0; i < QUAD; i++) {
        narrow.at[i] = zc_bf16_round(values.at[i], noise.at[i]);
        values.at[i] = zc_bf16_widen(narrow.at[i]);
    }
    *(Halves *)((uint16_t *)array + index) = narrow;
    return values;
}

static __global__ void __launch_bounds__(THREADS) convert_coded_kernel(Convert job) {
    size_t at = global_thread() * QUAD;
    bool decodes = zc_dtype_is_coded(job.in_dtype);
    if (at - at % ZC_BLOCK >= job.count)
        return;
    Floats values = decodes ? load_small(job.in, job.in_dtype, at) : Floats{};
#pragma unroll
    for (unsigned i = 0; i < QUAD; i++) {
        if (at + i < job.count && decodes)
            zc_store(job.out, job.out_dtype, at + i, values.at[i]);
        else if (at + i < job.count)
            values.at[i] = zc_load(job.in, job.in_dtype, at + i);
    }
    if (!decodes)
        store_codes(job.out, job.out_dtype, at, values, {{ZC_NO_NOISE, ZC_NO_NOISE, ZC_NO_NOISE, ZC_NO_NOISE}});
}
