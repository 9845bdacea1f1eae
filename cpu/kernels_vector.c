/* The fused kernels, compiled once for each instruction set. Each makes one pass over memory; what lies
 * between loading a block and storing it stays in registers or the first cache. */
#define XXH_INLINE_ALL
#include <xxhash.h>

#include "cpu/kernels.h"
#include "cpu/vector_small_state.h"

enum { VECTORS = ZC_BLOCK / LANES, SQUARE_VECTORS = ZC_SQUARE_LANES / LANES };

/* Calls `function` with a constant last argument, so that no test of the type is left in its loop. */
#define FOR_DTYPE(dtype, function, ...)     \
    do {                                    \
        if ((dtype) == ZC_F32)              \
            function(__VA_ARGS__, ZC_F32);  \
        else if ((dtype) == ZC_BF16)        \
            function(__VA_ARGS__, ZC_BF16); \
        else                                \
            function(__VA_ARGS__, ZC_F16);  \
    } while (0)

ALWAYS_INLINE void convert_from(void *out, zc_dtype out_dtype, const void *in, size_t count, zc_dtype dtype) {
    size_t whole = count - count % LANES;
    for (size_t i = 0; i < whole; i += LANES)
        vector_store(out, out_dtype, i, vector_load(in, dtype, i));
    for (size_t i = 0; i < count % LANES; i++)
        zc_store(out, out_dtype, whole + i, zc_load(in, dtype, whole + i));
}

ALWAYS_INLINE void convert_to(void *out, const void *in, zc_dtype in_dtype, size_t count, zc_dtype dtype) {
    FOR_DTYPE(in_dtype, convert_from, out, dtype, in, count);
}

static void stream_bytes(char *out, const char *in, size_t bytes) {
    size_t head = -(uintptr_t)out % sizeof(vector), end = bytes - (bytes - head) % sizeof(vector);
    memcpy(out, in, head);
    for (size_t at = head; at < end; at += sizeof(vector)) {
        vector value;
        memcpy(&value, in + at, sizeof value);
        STREAM(out + at, value);
    }
    END_STREAM();
    memcpy(out + end, in + end, bytes - end);
}

static void convert(void *out, zc_dtype out_dtype, const void *in, zc_dtype in_dtype, size_t count) {
    size_t bytes = zc_bytes_of(in_dtype, count);
    if (out_dtype == in_dtype && bytes > ZC_LARGEST_CACHED)
        stream_bytes(out, in, bytes);
    else if (out_dtype == in_dtype)
        memcpy(out, in, bytes);
    else if (zc_dtype_is_coded(out_dtype) || zc_dtype_is_coded(in_dtype))
        zc_convert_coded(out, out_dtype, in, in_dtype, count);
    else
        FOR_DTYPE(out_dtype, convert_to, out, in, in_dtype, count);
}

/* The additions of zc_block_squares, in its order. */
ALWAYS_INLINE float block_squares(const void *array, zc_dtype dtype, size_t at) {
    vector lanes[SQUARE_VECTORS] = {{0}};
    for (size_t i = 0; i < VECTORS; i++) {
        vector value = vector_load(array, dtype, at + i * LANES);
        lanes[i % SQUARE_VECTORS] += value * value;
    }
    typedef float quad __attribute__((vector_size(16)));
    quad quads[4];
    memcpy(quads, lanes, sizeof quads);
    quad folded = (quads[0] + quads[2]) + (quads[1] + quads[3]);
    return (folded[0] + folded[2]) + (folded[1] + folded[3]);
}

ALWAYS_INLINE void sum_from(const zc_sum_job *job, size_t begin, size_t end, zc_exact_sum *squares, zc_dtype out_dtype,
                            zc_dtype dtype) {
    enum { GROUP = 8 }; /* vectors that stay in registers while the sources pass */
    void *out = job->out;
    for (size_t block = begin; block < end; block += ZC_BLOCK) {
        for (size_t at = block; at < block + ZC_BLOCK; at += (size_t)GROUP * LANES) {
            vector totals[GROUP];
            for (size_t i = 0; i < GROUP; i++)
                totals[i] = job->accumulate ? vector_load(out, out_dtype, at + i * LANES) : (vector){0};
            for (size_t source = 0; source < job->source_count; source++)
                for (size_t i = 0; i < GROUP; i++)
                    totals[i] += vector_load(job->sources[source], dtype, at + i * LANES);
            for (size_t i = 0; i < GROUP; i++)
                vector_store(out, out_dtype, at + i * LANES, totals[i]);
        }
        if (squares)
            zc_exact_add(squares, block_squares(out, out_dtype, block));
    }
}

/* The first sum of a window, in fp32. */
ALWAYS_INLINE void stream_sum(const zc_sum_job *job, size_t begin, size_t end, zc_exact_sum *squares, zc_dtype dtype) {
    for (size_t block = begin; block < end; block += ZC_BLOCK) {
        vector totals[VECTORS];
        for (size_t i = 0; i < VECTORS; i++)
            totals[i] = (vector){0} + vector_load(job->sources[0], dtype, block + i * LANES);
        for (size_t source = 1; source < job->source_count; source++)
            for (size_t i = 0; i < VECTORS; i++)
                totals[i] += vector_load(job->sources[source], dtype, block + i * LANES);
        for (size_t i = 0; i < VECTORS; i++)
            STREAM((float *)job->out + block + i * LANES, totals[i]);
        if (squares)
            zc_exact_add(squares, block_squares(totals, ZC_F32, 0));
    }
    END_STREAM();
}

ALWAYS_INLINE void sum_to(const zc_sum_job *job, size_t begin, size_t end, zc_exact_sum *squares, zc_dtype dtype) {
    FOR_DTYPE(job->source_dtype, sum_from, job, begin, end, squares, dtype);
}

static void sum(const zc_sum_job *job, size_t begin, size_t end, zc_exact_sum *squares) {
    bool streams = job->out_dtype == ZC_F32 && !job->accumulate && job->source_count &&
                   (end - begin) * sizeof(float) > ZC_LARGEST_CACHED && (uintptr_t)job->out % sizeof(vector) == 0;
    if (streams)
        FOR_DTYPE(job->source_dtype, stream_sum, job, begin, end, squares);
    else
        FOR_DTYPE(job->out_dtype, sum_to, job, begin, end, squares);
}

static void measure_block(zc_rule rule, const float *restrict w, const float *restrict g, float *restrict m,
                          float *restrict v, zc_exact_sum squares[2]) {
    float direction[ZC_BLOCK];
    for (size_t i = 0; i < ZC_BLOCK; i++) {
        zc_rule_moments(&rule, g[i] * rule.grad_scale, &m[i], &v[i]);
        direction[i] = zc_rule_lamb_direction(&rule, w[i], m[i], v[i]);
    }
    zc_exact_add(&squares[0], block_squares(w, ZC_F32, 0));
    zc_exact_add(&squares[1], block_squares(direction, ZC_F32, 0));
}

/* The compiler turns these loops into vector code. */
ALWAYS_INLINE void update_block(zc_rule_kind kind, const zc_rule *rule, float *restrict w, const float *restrict g,
                                float *restrict m, float *restrict v) {
#define EACH_WEIGHT(value)                \
    for (size_t i = 0; i < ZC_BLOCK; i++) \
    w[i] = (value)
    if (kind == ZC_RULE_ADAM)
        EACH_WEIGHT(zc_rule_adam(rule, w[i], g[i], &m[i], &v[i]));
    else if (kind == ZC_RULE_SGD)
        EACH_WEIGHT(zc_rule_sgd(rule, w[i], g[i]));
    else if (kind == ZC_RULE_MOMENTUM)
        EACH_WEIGHT(zc_rule_momentum(rule, w[i], g[i], &m[i]));
    else if (kind == ZC_RULE_ADAGRAD)
        EACH_WEIGHT(zc_rule_adagrad(rule, w[i], g[i], &m[i]));
    else if (kind == ZC_RULE_LION)
        EACH_WEIGHT(zc_rule_lion(rule, w[i], g[i], &m[i]));
    else if (kind == ZC_RULE_LAMB_APPLY)
        EACH_WEIGHT(w[i] - rule->step * zc_rule_lamb_direction(rule, w[i], m[i], v[i]));
    else if (kind == ZC_RULE_FOLLOW)
        EACH_WEIGHT(zc_rule_follow(rule, w[i], g[i]));
}

ALWAYS_INLINE void blend_block(const zc_rule *rule, float *restrict g, float *restrict m) {
    for (size_t i = 0; i < ZC_BLOCK; i++)
        g[i] = zc_rule_blend(rule, g[i], &m[i]);
}

/* A block in fp32: where it lies, or else widened into `room`. */
ALWAYS_INLINE float *widen(void *array, zc_dtype dtype, size_t at, float *room) {
    void *block = array ? zc_element(array, dtype, at) : NULL;
    uint16_t halves[ZC_BLOCK];
    if (!block || dtype == ZC_F32)
        return block ? block : room;
    if (dtype == ZC_SIGNED_CODES)
        decode_block(halves, block, ZC_SIGNED_CODES);
    else if (dtype == ZC_POSITIVE_CODES)
        decode_block(halves, block, ZC_POSITIVE_CODES);
    if (dtype == ZC_F16)
        convert_from(room, ZC_F32, block, ZC_BLOCK, ZC_F16);
    else
        convert_from(room, ZC_F32, dtype == ZC_BF16 ? block : halves, ZC_BLOCK, ZC_BF16);
    return room;
}

/* The way back. `which` is as for zc_noise. */
ALWAYS_INLINE void narrow(void *array, zc_dtype dtype, size_t at, const float *values, uint64_t seed, int which) {
    uint16_t halves[ZC_BLOCK];
    if (!array || dtype == ZC_F32)
        return;
    if (dtype == ZC_BF16) {
        cut_block_short(zc_element(array, dtype, at), values, seed, which, 16);
        return;
    }
    cut_block_short(halves, values, seed, which, ZC_LEVEL_SHIFT);
    if (dtype == ZC_SIGNED_CODES)
        encode_block(zc_element(array, dtype, at), halves, true);
    else
        encode_block(zc_element(array, dtype, at), halves, false);
}

static void update_in_fp32(const zc_update_job *job, const zc_update_span *span, size_t begin, size_t end,
                           zc_exact_sum squares[2]) {
    const zc_rule rule = span->rule;
    _Alignas(64) float rooms[4][ZC_BLOCK] = {{0}};
    void *masters = job->kind == ZC_RULE_BLEND ? NULL : span->master;
    for (size_t at = begin; at < end; at += ZC_BLOCK) {
        float *w = widen(masters, job->master_dtype, at, rooms[0]);
        float *g = widen(job->kind == ZC_RULE_RECAST ? NULL : span->grad, job->grad_dtype, at, rooms[1]);
        float *m = widen(span->state[0], job->state_dtypes[0], at, rooms[2]);
        float *v = widen(span->state[1], job->state_dtypes[1], at, rooms[3]);
        if (job->kind == ZC_RULE_LAMB_MEASURE) {
            measure_block(rule, w, g, m, v, squares);
            continue;
        }
        if (job->kind == ZC_RULE_BLEND) {
            blend_block(&rule, g, m);
            if (job->grad_dtype != ZC_F32)
                convert(zc_element(span->grad, job->grad_dtype, at), job->grad_dtype, g, ZC_F32, ZC_BLOCK);
        } else {
            update_block(job->kind, &rule, w, g, m, v);
        }
        if (zc_update_is_small(job)) {
            uint64_t seed = zc_block_seed(span->key, span->first + at);
            narrow(masters, job->master_dtype, at, w, seed, 0);
            narrow(span->state[0], job->state_dtypes[0], at, m, seed, 1);
            narrow(span->state[1], job->state_dtypes[1], at, v, seed, 2);
        }
        if (span->weights && masters)
            FOR_DTYPE(job->weight_dtype, convert_to, zc_element(span->weights, job->weight_dtype, at),
                      widen(masters, job->master_dtype, at, rooms[0]), ZC_F32, ZC_BLOCK);
    }
}

static void update(const zc_update_job *job, const zc_update_span *span, size_t begin, size_t end,
                   zc_exact_sum squares[2]) {
    bool is_small_adam = job->kind == ZC_RULE_ADAM && job->master_dtype == ZC_BF16 && job->grad_dtype == ZC_BF16;
    if (is_small_adam && job->state_dtypes[0] == ZC_BF16)
        small_adam(span, begin, end, false);
    else if (is_small_adam && job->state_dtypes[0] == ZC_SIGNED_CODES)
        small_adam(span, begin, end, true);
    else
        update_in_fp32(job, span, begin, end, squares);
}

const zc_kernels VECTOR_TABLE = {VECTOR_NAME, convert, sum, update, XXH3_64bits_withSeed};
