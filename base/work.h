/* What a device's kernels are asked to do. GPU code includes this too. */
#pragma once

#include "base/exact_sum.h"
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

/* The part of one tensor that this rank updates. */
typedef struct zc_update_span {
    float *master;
    const void *grad;
    float *state[ZC_MAX_STATES];
    void *weights; /* the copy to refresh, or NULL */
    size_t count;  /* whole blocks */
    zc_rule rule;
    zc_exact_sum *squares; /* two, for ZC_RULE_LAMB_MEASURE: of the weights and of the direction */
    /* For ZC_RULE_CUSTOM, which must not see the padding. */
    size_t real_count, first;
    int tensor, group;
    uint64_t updates;
    double lr, weight_decay;
} zc_update_span;

typedef struct zc_update_job {
    zc_rule_kind kind;
    zc_dtype grad_dtype, weight_dtype;
    const zc_update_span *spans;
    size_t span_count;
    zc_optimizer custom;
    void *custom_context;
} zc_update_job;
