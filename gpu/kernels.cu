/* The runtime's kernels. Memory bounds them all, so each makes one pass, four elements to an access; the type and
 * the optimizer are branches that a whole grid takes alike. Build without fused multiply-adds. */
#include "gpu/kernels.h"
#include "gpu/launch.cuh"

/* Functions are static, because nvcc exports the launch stubs of kernels in an unnamed namespace. */

constexpr unsigned THREADS = 256, BLOCKS_PER_PROCESSOR = 16;
/* Four threads share a block of 128: each has four of zc_block_squares' lanes, in all of its rows. */
constexpr unsigned QUAD = 4, ROWS = ZC_BLOCK / ZC_SQUARE_LANES, BLOCKS_AT_ONCE = THREADS / QUAD;
/* As many as fit a kernel's 4 KiB of parameters. */
constexpr size_t MOST_SOURCES = 256, MOST_SPANS = 30;
constexpr size_t UPDATE_CHUNK = 2 * THREADS * QUAD, MEASURE_CHUNK = (size_t)BLOCKS_AT_ONCE * ZC_BLOCK;

struct alignas(16) Floats {
    float at[QUAD];
};

struct alignas(8) Halves {
    uint16_t at[QUAD];
};

static __device__ __forceinline__ Floats load(const void *array, zc_dtype dtype, size_t index) {
    if (dtype == ZC_F32)
        return *(const Floats *)((const float *)array + index);
    Halves narrow = *(const Halves *)((const uint16_t *)array + index);
    Floats wide;
    for (unsigned i = 0; i < QUAD; i++)
        wide.at[i] = dtype == ZC_BF16 ? zc_bf16_widen(narrow.at[i]) : zc_f16_widen(narrow.at[i]);
    return wide;
}

/* Returns the values as they were stored. */
static __device__ __forceinline__ Floats store(void *array, zc_dtype dtype, size_t index, Floats wide) {
    if (dtype == ZC_F32) {
        *(Floats *)((float *)array + index) = wide;
        return wide;
    }
    Halves narrow;
    for (unsigned i = 0; i < QUAD; i++) {
        narrow.at[i] = dtype == ZC_BF16 ? zc_bf16_narrow(wide.at[i]) : zc_f16_narrow(wide.at[i]);
        wide.at[i] = dtype == ZC_BF16 ? zc_bf16_widen(narrow.at[i]) : zc_f16_widen(narrow.at[i]);
    }
    *(Halves *)((uint16_t *)array + index) = narrow;
    return wide;
}

static __device__ __forceinline__ void add_squares(Floats &lanes, const Floats &values) {
    for (unsigned i = 0; i < QUAD; i++)
        lanes.at[i] += values.at[i] * values.at[i];
}

/* A thread block's share of an exact sum. All its threads make each call. */
struct Bins {
    unsigned long long words[ZC_EXACT_WORDS];

    __device__ void clear() {
        if (threadIdx.x < ZC_EXACT_WORDS)
            words[threadIdx.x] = 0;
        __syncthreads();
    }

    __device__ void add_block(Floats lanes) {
        for (unsigned distance = QUAD / 2; distance > 0; distance /= 2)
            for (unsigned i = 0; i < QUAD; i++)
                lanes.at[i] += __shfl_xor_sync(WHOLE_WARP, lanes.at[i], distance);
        zc_exact_term term = zc_exact_term_of((lanes.at[0] + lanes.at[2]) + (lanes.at[1] + lanes.at[3]));
        if (threadIdx.x % QUAD == 0 && term.amount)
            atomicAdd(&words[term.word], (unsigned long long)term.amount);
    }

    __device__ void add_to(zc_exact_sum *sum) {
        __syncthreads();
        if (threadIdx.x < ZC_EXACT_WORDS && words[threadIdx.x])
            atomicAdd((unsigned long long *)&sum->words[threadIdx.x], words[threadIdx.x]);
    }
};

static __device__ __forceinline__ size_t place_in_blocks() {
    return (size_t)(threadIdx.x / QUAD) * ZC_BLOCK + threadIdx.x % QUAD * QUAD;
}

struct Convert {
    void *out;
    const void *in;
    zc_dtype out_dtype, in_dtype;
    size_t count;
    bool aligned;
};

static __global__ void __launch_bounds__(THREADS) convert_kernel(Convert job) {
    size_t at = global_thread() * QUAD;
    if (job.aligned && at + QUAD <= job.count)
        store(job.out, job.out_dtype, at, load(job.in, job.in_dtype, at));
    else
        for (size_t i = at; i < at + QUAD && i < job.count; i++)
            zc_store(job.out, job.out_dtype, i, zc_load(job.in, job.in_dtype, i));
}

#include "gpu/small_state.cuh"

static __global__ void __launch_bounds__(THREADS) merge_kernel(zc_merge_job job) {
    if (global_thread() < job.count)
        zc_merge(&job, global_thread());
}

/* A thread block for each run of a row, so that no thread divides. */
struct Columns {
    zc_columns_job job;
    unsigned blocks_per_row;
    bool aligned;
};

static __global__ void __launch_bounds__(THREADS) columns_kernel(Columns columns) {
    const zc_columns_job &job = columns.job;
    size_t row = blockIdx.x / columns.blocks_per_row;
    size_t column = ((size_t)(blockIdx.x % columns.blocks_per_row) * THREADS + threadIdx.x) * QUAD;
    size_t from = row * job.stride + column;
    if (column >= job.width)
        return;
    Floats values = {};
    if (columns.aligned && from + QUAD <= job.in_count)
        values = load(job.in, job.in_dtype, from);
    else
#pragma unroll
        for (unsigned i = 0; i < QUAD; i++)
            values.at[i] = from + i < job.in_count ? zc_load(job.in, job.in_dtype, from + i) : 0;
    store(job.out, job.out_dtype, row * job.width + column, values);
}

struct Sum {
    zc_sum_job job;
    const void *sources[MOST_SOURCES];
};

static __global__ void __launch_bounds__(THREADS) sum_kernel(const __grid_constant__ Sum sum) {
    __shared__ Bins bins;
    const zc_sum_job &job = sum.job;
    bins.clear();
    for (size_t first = blockIdx.x * MEASURE_CHUNK; first < job.count; first += gridDim.x * MEASURE_CHUNK) {
        size_t at = first + place_in_blocks();
        Floats lanes = {};
        if (at < job.count) {
            Floats totals[ROWS] = {};
#pragma unroll
            for (unsigned row = 0; row < ROWS; row++)
                if (job.accumulate)
                    totals[row] = load(job.out, job.out_dtype, at + row * ZC_SQUARE_LANES);
            for (size_t source = 0; source < job.source_count; source++) {
#pragma unroll
                for (unsigned row = 0; row < ROWS; row++) {
                    Floats values = load(sum.sources[source], job.source_dtype, at + row * ZC_SQUARE_LANES);
                    for (unsigned i = 0; i < QUAD; i++)
                        totals[row].at[i] += values.at[i];
                }
            }
#pragma unroll
            for (unsigned row = 0; row < ROWS; row++)
                add_squares(lanes, store(job.out, job.out_dtype, at + row * ZC_SQUARE_LANES, totals[row]));
        }
        if (job.squares)
            bins.add_block(lanes);
    }
    if (job.squares)
        bins.add_to(job.squares);
}

struct Span {
    void *master, *state[2], *grad, *weights;
    zc_exact_sum *squares;
    size_t count, first;
    uint64_t key;
    zc_rule rule;
    unsigned first_block; /* of the grid */
};

struct Update {
    zc_rule_kind kind;
    zc_dtype grad_dtype, weight_dtype, master_dtype, state_dtypes[2];
    unsigned span_count;
    const zc_verdict *verdict;
    Span spans[MOST_SPANS];
};

static __device__ __forceinline__ const Span &span_of_block(const Update &update) {
    static_assert(MOST_SPANS <= 32, "five halvings find any");
    unsigned index = 0;
    for (unsigned step = 16; step > 0; step /= 2)
        if (index + step < update.span_count && update.spans[index + step].first_block <= blockIdx.x)
            index += step;
    return update.spans[index];
}

/* Without small state the types are constants, and no random bits are made. */
template <bool is_small>
static __global__ void __launch_bounds__(THREADS) update_kernel(const __grid_constant__ Update update) {
    zc_dtype w_type = is_small ? update.master_dtype : ZC_F32, m_type = is_small ? update.state_dtypes[0] : ZC_F32,
             v_type = is_small ? update.state_dtypes[1] : ZC_F32;
    bool blends = update.kind == ZC_RULE_BLEND;
    const Span &span = span_of_block(update);
    zc_rule rule = span.rule;
    if (update.verdict && update.verdict->skips)
        return;
    if (update.verdict)
        rule.grad_scale = update.verdict->grad_scale;
    size_t first = (blockIdx.x - span.first_block) * UPDATE_CHUNK;
    for (size_t at = first + threadIdx.x * QUAD; at < first + UPDATE_CHUNK && at < span.count; at += THREADS * QUAD) {
        Floats w = {}, g = {}, m = {}, v = {};
        uint64_t seed = is_small ? zc_block_seed(span.key, span.first + at) : 0;
        if (!blends)
            w = load(span.master, w_type, at);
        if (update.kind != ZC_RULE_RECAST)
            g = load(span.grad, update.grad_dtype, at);
        if (span.state[0])
            m = load_small(span.state[0], m_type, at);
        if (span.state[1])
            v = load_small(span.state[1], v_type, at);
#pragma unroll
        for (unsigned i = 0; i < QUAD; i++)
            w.at[i] = blends ? zc_rule_blend(&rule, g.at[i], &m.at[i])
                             : zc_rule_apply(update.kind, &rule, w.at[i], g.at[i], &m.at[i], &v.at[i]);
        w = blends ? store(span.grad, update.grad_dtype, at, w) : store_small(span.master, w_type, at, w, seed, 0);
        if (span.state[0] && update.kind != ZC_RULE_LAMB_APPLY)
            store_small(span.state[0], m_type, at, m, seed, 1);
        if (span.state[1] && update.kind != ZC_RULE_LAMB_APPLY)
            store_small(span.state[1], v_type, at, v, seed, 2);
        if (span.weights && !blends)
            store(span.weights, update.weight_dtype, at, w);
    }
}

static __global__ void __launch_bounds__(THREADS) measure_kernel(const __grid_constant__ Update update) {
    __shared__ Bins bins[2];
    const Span &span = span_of_block(update);
    size_t first = (blockIdx.x - span.first_block) * MEASURE_CHUNK + place_in_blocks();
    Floats weight_lanes = {}, direction_lanes = {};
    for (size_t at = first; first < span.count && at < first + ZC_BLOCK; at += ZC_SQUARE_LANES) {
        Floats w = load(span.master, ZC_F32, at), g = load(span.grad, update.grad_dtype, at), direction;
        Floats m = load(span.state[0], ZC_F32, at), v = load(span.state[1], ZC_F32, at);
#pragma unroll
        for (unsigned i = 0; i < QUAD; i++) {
            zc_rule_moments(&span.rule, g.at[i] * span.rule.grad_scale, &m.at[i], &v.at[i]);
            direction.at[i] = zc_rule_lamb_direction(&span.rule, w.at[i], m.at[i], v.at[i]);
        }
        store(span.state[0], ZC_F32, at, m);
        store(span.state[1], ZC_F32, at, v);
        add_squares(weight_lanes, w);
        add_squares(direction_lanes, direction);
    }
    for (unsigned i = 0; i < 2; i++) {
        bins[i].clear();
        bins[i].add_block(i ? direction_lanes : weight_lanes);
        bins[i].add_to(&span.squares[i]);
    }
}

/* A thread block for each word. */
static __global__ void __launch_bounds__(WARP) collect_kernel(const __grid_constant__ zc_collect_job job) {
    long long total = 0;
    for (size_t part = threadIdx.x; part < job.count; part += WARP) {
        total += job.parts[part].words[blockIdx.x];
        job.parts[part].words[blockIdx.x] = 0;
    }
    for (unsigned distance = WARP / 2; distance > 0; distance /= 2)
        total += __shfl_xor_sync(WHOLE_WARP, total, distance);
    if (threadIdx.x == 0)
        job.out->squares.words[blockIdx.x] = total;
    if (blockIdx.x == 0 && threadIdx.x < ZC_LOSS_WORDS)
        job.out->loss[threadIdx.x] = job.loss[threadIdx.x];
}

static __global__ void __launch_bounds__(WARP) judge_kernel(zc_judge_job job) {
    if (threadIdx.x == 0)
        *job.out = zc_judge(&job);
}

/* A thread block takes runs of a row in turn, so that the norm is worked out only so often. */
static __global__ void __launch_bounds__(THREADS) matrix_kernel(const __grid_constant__ zc_matrix_job job) {
    __shared__ float factor;
    if (threadIdx.x == 0)
        factor = zc_matrix_factor(&job);
    __syncthreads();
    size_t runs_per_row = (job.columns + UPDATE_CHUNK - 1) / UPDATE_CHUNK;
    for (size_t run = blockIdx.x; run < job.rows * runs_per_row; run += gridDim.x) {
        size_t row = run / runs_per_row, first = run % runs_per_row * UPDATE_CHUNK;
        for (size_t column = first + threadIdx.x; column < first + UPDATE_CHUNK && column < job.columns;
             column += THREADS)
            zc_copy_matrix_element(&job, factor, row, column);
    }
}

#include "gpu/codecs.cuh"

static bool follows(const void *last, zc_dtype dtype, size_t count, const void *next) {
    return (last ? zc_element(last, dtype, count) : nullptr) == next;
}

/* Neighbouring tensors of one rule are one run of memory, in every array alike, unless each has its own random bits. */
static bool continues(const Span &last, const zc_update_span &next, const zc_update_job *job) {
    return !last.squares && !zc_update_is_small(job) && !memcmp(&last.rule, &next.rule, sizeof next.rule) &&
           follows(last.master, ZC_F32, last.count, next.master) &&
           follows(last.grad, job->grad_dtype, last.count, next.grad) &&
           follows(last.state[0], ZC_F32, last.count, next.state[0]) &&
           follows(last.state[1], ZC_F32, last.count, next.state[1]) &&
           follows(last.weights, job->weight_dtype, last.count, next.weights);
}

cudaError_t zc_cuda_load_kernels(void) {
    const void *kernels[] = {
        (const void *)convert_kernel, (const void *)sum_kernel,          (const void *)update_kernel<false>,
        (const void *)measure_kernel, (const void *)collect_kernel,      (const void *)encode_kernel,
        (const void *)decode_kernel,  (const void *)columns_kernel,      (const void *)judge_kernel,
        (const void *)merge_kernel,   (const void *)update_kernel<true>, (const void *)convert_coded_kernel,
        (const void *)matrix_kernel};
    cudaError_t error = cudaSuccess;
    for (const void *kernel : kernels) {
        cudaFuncAttributes attributes;
        error = error == cudaSuccess ? cudaFuncGetAttributes(&attributes, kernel) : error;
    }
    return error;
}

cudaError_t zc_cuda_convert(zc_cuda_lane lane, void *out, zc_dtype out_dtype, const void *in, zc_dtype in_dtype,
                            size_t count) {
    bool aligned = (uintptr_t)out % (QUAD * zc_dtype_size(out_dtype)) == 0 &&
                   (uintptr_t)in % (QUAD * zc_dtype_size(in_dtype)) == 0;
    bool is_coded = zc_dtype_is_coded(out_dtype) || zc_dtype_is_coded(in_dtype);
    return launch(is_coded ? convert_coded_kernel : convert_kernel, blocks_for(count, THREADS * QUAD), THREADS, 0,
                  lane.stream, Convert{out, in, out_dtype, in_dtype, count, aligned});
}

cudaError_t zc_cuda_take_columns(zc_cuda_lane lane, const zc_columns_job *job) {
    Columns columns = {*job, blocks_for(job->width, THREADS * QUAD),
                       (uintptr_t)job->in % (QUAD * zc_dtype_size(job->in_dtype)) == 0};
    return launch(columns_kernel, columns.blocks_per_row * (unsigned)job->rows, THREADS, 0, lane.stream, columns);
}

cudaError_t zc_cuda_merge(zc_cuda_lane lane, const zc_merge_job *job) {
    return launch(merge_kernel, blocks_for(job->count, THREADS), THREADS, 0, lane.stream, *job);
}

cudaError_t zc_cuda_sum(zc_cuda_lane lane, const zc_sum_job *job) {
    unsigned blocks = blocks_for(job->count, MEASURE_CHUNK), most = BLOCKS_PER_PROCESSOR * (unsigned)lane.processors;
    cudaError_t error;
    size_t done = 0;
    do {
        Sum sum = {*job, {}};
        sum.job.source_count = job->source_count - done < MOST_SOURCES ? job->source_count - done : MOST_SOURCES;
        sum.job.accumulate |= done > 0;
        for (size_t i = 0; i < sum.job.source_count; i++)
            sum.sources[i] = job->sources[done++];
        sum.job.squares = done == job->source_count ? job->squares : nullptr;
        error = launch(sum_kernel, blocks < most ? blocks : most, THREADS, 0, lane.stream, sum);
    } while (error == cudaSuccess && done < job->source_count);
    return error;
}

cudaError_t zc_cuda_update(zc_cuda_lane lane, const zc_update_job *job) {
    bool measures = job->kind == ZC_RULE_LAMB_MEASURE;
    cudaError_t error = cudaSuccess;
    for (const zc_update_span *next = job->spans, *end = next + job->span_count; next < end && error == cudaSuccess;) {
        Update update = {job->kind,
                         job->grad_dtype,
                         job->weight_dtype,
                         job->master_dtype,
                         {job->state_dtypes[0], job->state_dtypes[1]},
                         0,
                         job->verdict,
                         {}};
        unsigned blocks = 0;
        while (next < end && update.span_count < MOST_SPANS) {
            Span &span = update.spans[update.span_count++];
            span = {next->master,  {next->state[0], next->state[1]},
                    next->grad,    next->weights,
                    next->squares, next->count,
                    next->first,   next->key,
                    next->rule,    blocks};
            for (next++; next < end && continues(span, *next, job); next++)
                span.count += next->count;
            blocks += blocks_for(span.count, measures ? MEASURE_CHUNK : UPDATE_CHUNK);
        }
        error = launch(measures                  ? measure_kernel
                       : zc_update_is_small(job) ? update_kernel<true>
                                                 : update_kernel<false>,
                       blocks, THREADS, 0, lane.stream, update);
    }
    return error;
}

cudaError_t zc_cuda_collect(zc_cuda_lane lane, const zc_collect_job *job) {
    return launch(collect_kernel, ZC_EXACT_WORDS, WARP, 0, lane.stream, *job);
}

cudaError_t zc_cuda_judge(zc_cuda_lane lane, const zc_judge_job *job) {
    return launch(judge_kernel, 1, WARP, 0, lane.stream, *job);
}

cudaError_t zc_cuda_copy_matrix(zc_cuda_lane lane, const zc_matrix_job *job) {
    size_t runs = job->rows * blocks_for(job->columns, UPDATE_CHUNK);
    return launch(matrix_kernel, (unsigned)zc_min(runs, BLOCKS_PER_PROCESSOR * (size_t)lane.processors), THREADS, 0,
                  lane.stream, *job);
}

cudaError_t zc_cuda_encode(zc_cuda_lane lane, const zc_encode_job *job) {
    return launch(encode_kernel, blocks_for(job->count, THREADS * QUAD), THREADS, 0, lane.stream, *job);
}

cudaError_t zc_cuda_decode(zc_cuda_lane lane, const zc_decode_job *job) {
    return launch(decode_kernel, blocks_for(job->count, THREADS * QUAD), THREADS, 0, lane.stream, *job);
}
