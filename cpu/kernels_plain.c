/* The plain twin of the vector kernels: one element at a time. Also the choice among the tables. */
#define XXH_INLINE_ALL
#include <xxhash.h>

#include "cpu/kernels.h"

#if defined(__x86_64__)
#include <cpuid.h>
#endif

static void convert(void *out, zc_dtype out_dtype, const void *in, zc_dtype in_dtype, size_t count) {
    if (out_dtype == in_dtype) {
        memcpy(out, in, count * zc_dtype_size(in_dtype));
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

static void update(const zc_update_job *job, const zc_update_span *span, size_t begin, size_t end,
                   zc_exact_sum squares[2]) {
    float direction[ZC_BLOCK] = {0};
    for (size_t i = begin; i < end; i++) {
        float grad = zc_load(span->grad, job->grad_dtype, i), unused = 0;
        float *m = span->state[0] ? &span->state[0][i] : &unused, *v = span->state[1] ? &span->state[1][i] : &unused;
        if (job->kind != ZC_RULE_LAMB_MEASURE) {
            span->master[i] = zc_rule_apply(job->kind, &span->rule, span->master[i], grad, m, v);
            if (span->weights)
                zc_store(span->weights, job->weight_dtype, i, span->master[i]);
            continue;
        }

        zc_rule_moments(&span->rule, grad * span->rule.grad_scale, m, v);
        direction[i % ZC_BLOCK] = zc_rule_lamb_direction(&span->rule, span->master[i], *m, *v);
        if ((i + 1) % ZC_BLOCK == 0) {
            zc_exact_add(&squares[0], zc_block_squares(span->master + i + 1 - ZC_BLOCK));
            zc_exact_add(&squares[1], zc_block_squares(direction));
        }
    }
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
