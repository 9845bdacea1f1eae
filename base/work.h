/* What a device's kernels are asked to do. GPU code includes this too. */
#pragma once

#include "base/exact_sum.h"
#include "base/small_state.h"
#include "base/update_rule.h"

/* out = (accumulate ? out : 0) + sources[0] + sources[1] + ..., in fp32 and in that order.
 * On the CPU, `out` may be one of the sources. */
typedef struct zc_sum_job {
    void *out;
    zc_dtype out_dtype, source_dtype;
    const void *const *sources; /* copied when queued */
    size_t source_count;
    size_t count; /* whole blocks */
    bool accumulate;
    zc_exact_sum *squares; /* if given, gains the squares of the result */
} zc_sum_job;

/* Copies the first `width` elements of each row into one run. Whatever lies past `in_count` reads as zero. */
typedef struct zc_columns_job {
    void *out;
    const void *in;
    zc_dtype out_dtype, in_dtype;
    size_t rows, width, stride; /* `width` and `stride` are whole blocks */
    size_t in_count;
} zc_columns_job;

/* An edit in a 16-bit type replaces a master weight only where it differs from that weight's cast. */
typedef struct zc_merge_job {
    float *masters;
    const uint16_t *edits;
    zc_dtype dtype;
    size_t count; /* any */
} zc_merge_job;

ZC_MATHS void zc_merge(const zc_merge_job *job, size_t index) {
    float master = job->masters[index];
    if (job->edits[index] != (job->dtype == ZC_BF16 ? zc_bf16_narrow(master) : zc_f16_narrow(master)))
        job->masters[index] = zc_load(job->edits, job->dtype, index);
}

/* What ranks add up at a step, as one run of integers. */
enum { ZC_LOSS_WORDS = 4 };
typedef struct zc_totals {
    zc_exact_sum squares;
    int64_t loss[ZC_LOSS_WORDS];
} zc_totals;

/* Sets `out` to the sum of `parts`, which it clears, and to this loss. */
typedef struct zc_collect_job {
    zc_totals *out;
    zc_exact_sum *parts;
    size_t count;
    int64_t loss[ZC_LOSS_WORDS];
} zc_collect_job;

typedef struct zc_verdict {
    double norm;      /* unscaled, before clipping */
    float grad_scale; /* undoes the scale, and clips */
    bool skips;
} zc_verdict;

typedef struct zc_judge_job {
    zc_verdict *out;
    const zc_exact_sum *squares;
    double scale;    /* that the gradients carry */
    double clipping; /* the largest norm, or 0 */
} zc_judge_job;

ZC_MATHS zc_verdict zc_judge(const zc_judge_job *job) {
    double norm = sqrt(zc_exact_value(job->squares)) / job->scale;
    double excess = job->clipping > 0 ? (norm + 1e-6) / job->clipping : 1;
    zc_verdict verdict = {norm, (float)(1 / (job->scale * (excess > 1 ? excess : 1))), !(norm < HUGE_VAL)};
    return verdict;
}

/* The part of one tensor that this rank updates. */
typedef struct zc_update_span {
    void *master, *grad; /* ZC_RULE_BLEND needs no master, and ZC_RULE_RECAST no gradient */
    void *state[ZC_MAX_STATES];
    void *weights; /* the copy to refresh, or NULL */
    size_t count;  /* whole blocks */
    zc_rule rule;
    zc_exact_sum *squares; /* two, for ZC_RULE_LAMB_MEASURE: of the weights and of the direction */
    uint64_t key;          /* for zc_block_seed */
    size_t first;          /* in the tensor */
    /* For ZC_RULE_CUSTOM, which must not see the padding. */
    size_t real_count;
    int tensor, group;
    uint64_t updates;
    double lr, weight_decay;
} zc_update_span;

typedef struct zc_update_job {
    zc_rule_kind kind;
    zc_dtype grad_dtype, weight_dtype;
    const zc_update_span *spans; /* copied when queued */
    size_t span_count;
    zc_optimizer custom;
    void *custom_context;
    /* If given, it is read when the kernel runs, and replaces each rule's `grad_scale`, or skips the update. */
    const zc_verdict *verdict;
    /* fp32 or bf16, and for the state also codes. LAMB's and the caller's rules take only fp32. */
    zc_dtype master_dtype, state_dtypes[2];
    bool custom_takes_device_memory;
} zc_update_job;

ZC_MATHS bool zc_update_is_small(const zc_update_job *job) {
    return job->master_dtype != ZC_F32 || job->state_dtypes[0] != ZC_F32 || job->state_dtypes[1] != ZC_F32;
}

/* Copies a matrix between two strides and types. Anything that it computes is in fp32. */
typedef struct zc_matrix_job {
    void *out; /* it may be `in` */
    const void *in;
    zc_dtype out_dtype, in_dtype;
    size_t rows, columns, out_stride, in_stride;
    const zc_exact_sum *squares; /* if given, it divides by their root, or by `least_norm` if that is larger */
    float least_norm;
    float diagonal; /* is added there */
} zc_matrix_job;

ZC_MATHS float zc_matrix_factor(const zc_matrix_job *job) {
    double norm = job->squares ? fmax(sqrt(zc_exact_value(job->squares)), (double)job->least_norm) : 1;
    return (float)(1 / norm);
}

ZC_MATHS void zc_copy_matrix_element(const zc_matrix_job *job, float factor, size_t row, size_t column) {
    float value = zc_load(job->in, job->in_dtype, row * job->in_stride + column) * factor;
    zc_store(job->out, job->out_dtype, row * job->out_stride + column,
             row == column && job->diagonal != 0 ? value + job->diagonal : value);
}

/* Bytes that a GPU's library may use for a product. */
enum { ZC_PRODUCT_WORKSPACE = 4 << 20 };

/* out[rows, columns] = alpha a[rows, depth] b[depth, columns] + beta addend, all stored row by row without gaps. Sums
 * are in fp32. Only `a` and `b` may overlap, or one of them and the addend. */
typedef struct zc_product_job {
    void *out;
    const void *a, *b, *addend; /* the last may be NULL */
    size_t rows, columns, depth;
    float alpha, beta;
    bool a_is_transposed, b_is_transposed;
    bool is_symmetric; /* the result, but for rounding; a device may compute half of it */
    zc_dtype dtype;    /* fp32 on a CPU */
    void *workspace;
} zc_product_job;
