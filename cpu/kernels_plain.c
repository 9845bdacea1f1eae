/* The plain twin of the vector kernels: one element at a time. Also the choice among the tables. */
#define XXH_INLINE_ALL
#include <xxhash.h>

#include "cpu/kernels.h"

#if defined(__x86_64__)
#include <cpuid.h>
#endif

static void convert(void *out, zc_dtype out_dtype, const void *in, zc_dtype in_dtype, size_t count) {
    if (out_dtype == in_dtype) {
        memcpy(out, in, zc_bytes_of(in_dtype, count));
        return;
    }
    if (zc_dtype_is_coded(out_dtype) || zc_dtype_is_coded(in_dtype)) {
        zc_convert_coded(out, out_dtype, in, in_dtype, count);
        return;
    }
    for (size_t i = 0; i < count; i++)
        zc_store(out, out_dtype, i, zc_load(in, in_dtype, i));
}

static void sum(const zc_sum_job *job, size_t begin, size_t end, zc_exact_sum *squares) {
    float block[ZC_BLOCK] = {0};
    for (size_t i = begin; i < end; i++) {
        float total = job->accumulate ? zc_load(job->out, job->out_dtype, i) : 0;
        for (size_t source = 0; source < job->source_count; source++)
            total += zc_load(job->sources[source], job->source_dtype, i);
        zc_store(job->out, job->out_dtype, i, total);
        block[i % ZC_BLOCK] = zc_load(job->out, job->out_dtype, i);
        if (squares && (i + 1) % ZC_BLOCK == 0)
            zc_exact_add(squares, zc_block_squares(block));
    }
}

/* One block of each array in fp32, or zeros for an array that is not there. */
typedef struct block {
    float w[ZC_BLOCK], g[ZC_BLOCK], state[2][ZC_BLOCK];
} block;

static void measure(const zc_rule *rule, block *its, zc_exact_sum squares[2]) {
    float direction[ZC_BLOCK];
    for (size_t i = 0; i < ZC_BLOCK; i++) {
        zc_rule_moments(rule, its->g[i] * rule->grad_scale, &its->state[0][i], &its->state[1][i]);
        direction[i] = zc_rule_lamb_direction(rule, its->w[i], its->state[0][i], its->state[1][i]);
    }
    zc_exact_add(&squares[0], zc_block_squares(its->w));
    zc_exact_add(&squares[1], zc_block_squares(direction));
}

static void store_rounded(void *array, zc_dtype dtype, size_t at, const float *values, uint64_t seed, int which) {
    uint32_t noise[ZC_BLOCK];
    for (uint32_t i = 0; i < ZC_BLOCK; i++)
        noise[i] = zc_noise(seed, which, i);
    zc_store_block(array, dtype, at, values, noise);
}

static void update_block(const zc_update_job *job, const zc_update_span *span, size_t at, zc_exact_sum squares[2]) {
    uint64_t seed = zc_block_seed(span->key, span->first + at);
    block its = {{0}};
    if (job->kind != ZC_RULE_BLEND)
        zc_load_block(its.w, span->master, job->master_dtype, at);
    if (job->kind != ZC_RULE_RECAST)
        zc_load_block(its.g, span->grad, job->grad_dtype, at);
    for (int i = 0; i < 2 && span->state[i]; i++)
        zc_load_block(its.state[i], span->state[i], job->state_dtypes[i], at);
    if (job->kind == ZC_RULE_LAMB_MEASURE) {
        measure(&span->rule, &its, squares);
    } else if (job->kind == ZC_RULE_BLEND) {
        for (size_t i = 0; i < ZC_BLOCK; i++)
            zc_store(span->grad, job->grad_dtype, at + i, zc_rule_blend(&span->rule, its.g[i], &its.state[0][i]));
    } else {
        for (size_t i = 0; i < ZC_BLOCK; i++)
            its.w[i] = zc_rule_apply(job->kind, &span->rule, its.w[i], its.g[i], &its.state[0][i], &its.state[1][i]);
        store_rounded(span->master, job->master_dtype, at, its.w, seed, 0);
        for (size_t i = 0; span->weights && i < ZC_BLOCK; i++)
            zc_store(span->weights, job->weight_dtype, at + i, zc_load(span->master, job->master_dtype, at + i));
    }
    for (int i = 0; i < 2 && span->state[i]; i++)
        store_rounded(span->state[i], job->state_dtypes[i], at, its.state[i], seed, 1 + i);
}

static void update(const zc_update_job *job, const zc_update_span *span, size_t begin, size_t end,
                   zc_exact_sum squares[2]) {
    for (size_t at = begin; at < end; at += ZC_BLOCK)
        update_block(job, span, at, squares);
}

const zc_kernels zc_kernels_plain = {"plain", convert, sum, update, XXH3_64bits_withSeed};

size_t zc_kernels_usable(const zc_kernels *tables[ZC_MAX_KERNEL_TABLES]) {
    size_t count = 0;
    tables[count++] = &zc_kernels_plain;
#if defined(__x86_64__)
    unsigned eax, ebx, ecx = 0, edx;
    __get_cpuid(1, &eax, &ebx, &ecx, &edx);
    if (__builtin_cpu_supports("avx2") && (ecx & bit_F16C))
        tables[count++] = &zc_kernels_avx2;
    if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl"))
        tables[count++] = &zc_kernels_avx512;
#elif defined(__aarch64__)
    tables[count++] = &zc_kernels_neon;
#endif
    return count;
}

const zc_kernels *zc_kernels_best(void) {
    const zc_kernels *tables[ZC_MAX_KERNEL_TABLES];
    return tables[zc_kernels_usable(tables) - 1];
}
