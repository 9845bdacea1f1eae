/* Attention in tiles of 64 queries by 64 keys. Forward keeps a running softmax, and saves only the logarithm of each
 * query's sum. Backward computes the scores again, once for the queries' gradients and once for the keys' and values',
 * so that each result has one writer.
 *
 * A thread block owns 64 rows, a warp 16 of them, and two threads a row: each holds every other column. */
#include "trainer/cuda/strip.cuh"

namespace {

constexpr unsigned TILE = STRIP_COLUMNS, THREADS = 2 * TILE, HELD = TILE / 2;
/* Rows are padded by 16 bytes, against bank conflicts. */
constexpr unsigned SCORE_STRIDE = TILE + 4;
template <typename T> constexpr unsigned STRIDE = TILE + 16 / sizeof(T);

#define EACH_HELD(i) _Pragma("unroll") for (unsigned i = 0; i < HELD; i++)

struct Job {
    zc_attention at;
    size_t width;
};

template <typename T> struct Block {
    zc_attention job;
    size_t width;
    unsigned size, sequence; /* of a head */
    size_t first_row, column, first_statistic;
    float scale;
    float *scores; /* this warp's strip */

    __device__ explicit Block(const Job &launched)
        : job(launched.at), width(launched.width), size((unsigned)(width / job.heads)),
          sequence((unsigned)job.sequence), first_row(blockIdx.x / job.heads * job.sequence),
          column(blockIdx.x % job.heads * size), first_statistic(blockIdx.x * job.sequence),
          scale(1 / sqrtf((float)size)),
          scores((float *)dynamic_shared + threadIdx.x / WARP * STRIP_ROWS * SCORE_STRIDE) {
    }

    static __device__ unsigned held_column(unsigned i) {
        return 2 * i + threadIdx.x % 2;
    }

    static __device__ T *tile(unsigned index) {
        return (T *)(dynamic_shared + TILE * SCORE_STRIDE * sizeof(float)) + index * TILE * STRIDE<T>;
    }

    /* Part 0, 1 or 2 of qkv, or 3 for the output's gradient. Rows past the sequence are zero. */
    __device__ void fetch(unsigned index, unsigned part, unsigned first) const {
        const T *from = (part < 3 ? (const T *)job.qkv + part * width : (const T *)job.d_out) + column;
        size_t stride = part < 3 ? 3 * width : width;
        for (unsigned at = threadIdx.x * Pack<T>::SIZE; at < TILE * size; at += THREADS * Pack<T>::SIZE) {
            unsigned row = at / size;
            Pack<T> values;
            EACH_IN_PACK(i) values.at[i] = (T)0.F;
            if (first + row < sequence)
                values = Pack<T>::load(from, (first_row + first + row) * stride + at % size);
            values.store(tile(index), row * STRIDE<T> + at % size);
        }
    }

    __device__ __forceinline__ void read(const Strip<T> &strip, float (&held)[HELD]) const {
        __syncwarp();
        strip.store(scores, SCORE_STRIDE);
        __syncwarp();
        EACH_HELD(i) held[i] = scores[threadIdx.x % WARP / 2 * SCORE_STRIDE + held_column(i)];
    }

    /* The dot product of each of this warp's rows of one tile with each row of another. */
    __device__ __forceinline__ void compare(unsigned own, unsigned other, float (&held)[HELD]) const {
        Strip<T> strip;
        const T *rows = tile(own) + threadIdx.x / WARP * STRIP_ROWS * STRIDE<T>;
        strip.template add<true>(rows, STRIDE<T>, tile(other), STRIDE<T>, size, TILE);
        read(strip, held);
    }

    /* Adds the rows of a tile, by these weights. They pass through the scores' memory. */
    __device__ __forceinline__ void mix(Strip<T> &strip, const float (&weights)[HELD], unsigned other) const {
        constexpr unsigned stride = SCORE_STRIDE * sizeof(float) / sizeof(T);
        __syncwarp();
        EACH_HELD(i)((T *)scores)[threadIdx.x % WARP / 2 * stride + held_column(i)] = (T)weights[i];
        __syncwarp();
        strip.template add<false>((const T *)scores, stride, tile(other), STRIDE<T>, TILE, size);
    }

    __device__ __forceinline__ void write(T *out, size_t stride, unsigned row, const float (&held)[HELD],
                                          float factor) const {
        EACH_HELD(i) {
            if (row < sequence && held_column(i) < size)
                out[(first_row + row) * stride + column + held_column(i)] = (T)(held[i] * factor);
        }
    }
};

template <typename T> __global__ void __launch_bounds__(THREADS) attend(Job job) {
    Block<T> block(job);
    unsigned first = (gridDim.y - 1 - blockIdx.y) * TILE, query = first + threadIdx.x / 2; /* the longest go first */
    float top = -1e30F, sum = 0, out[HELD] = {}, held[HELD];
    block.fetch(0, 0, first);
    for (unsigned keys = 0; keys <= first; keys += TILE) {
        __syncthreads();
        block.fetch(1, 1, keys);
        block.fetch(2, 2, keys);
        __syncthreads();
        block.compare(0, 1, held);
        float higher = top;
        EACH_HELD(i) {
            held[i] = keys + block.held_column(i) <= query ? held[i] * block.scale : -1e30F;
            higher = fmaxf(higher, held[i]);
        }
        higher = fmaxf(higher, __shfl_xor_sync(WHOLE_WARP, higher, 1));
        float fading = __expf(top - higher);
        top = higher;
        sum *= fading;
        EACH_HELD(i) sum += held[i] = __expf(held[i] - top);
        Strip<T> mixed;
        block.mix(mixed, held, 2);
        block.read(mixed, held);
        EACH_HELD(i) out[i] = out[i] * fading + held[i];
    }
    sum += __shfl_xor_sync(WHOLE_WARP, sum, 1);
    block.write((T *)job.at.out, job.width, query, out, 1 / sum);
    if (query < block.sequence && threadIdx.x % 2 == 0)
        job.at.log_sums[block.first_statistic + query] = top + logf(sum);
}

/* Each query's output times its gradient, which the softmax's gradient needs. */
template <typename T> __global__ void __launch_bounds__(THREADS) take_dots(Job job) {
    Block<T> block(job);
    unsigned query = blockIdx.y * TILE + threadIdx.x / 2;
    size_t start = (block.first_row + query) * job.width + block.column;
    float dot = 0;
    for (unsigned at = threadIdx.x % 2 * Pack<T>::SIZE; query < block.sequence && at < block.size;
         at += 2 * Pack<T>::SIZE) {
        auto out = Pack<T>::load(job.at.out, start + at), grad = Pack<T>::load(job.at.d_out, start + at);
        EACH_IN_PACK(i) dot += out[i] * grad[i];
    }
    dot += __shfl_xor_sync(WHOLE_WARP, dot, 1);
    if (query < block.sequence && threadIdx.x % 2 == 0)
        job.at.dots[block.first_statistic + query] = dot;
}

/* Queries come with the output's gradient, and keys with values. A block owns one pair, and passes over the other. */
template <typename T, bool OWNS_KEYS> __device__ __forceinline__ void backward(const Job &job) {
    Block<T> block(job);
    unsigned first = (OWNS_KEYS ? blockIdx.y : gridDim.y - 1 - blockIdx.y) * TILE, own = first + threadIdx.x / 2;
    Strip<T> gradient, values_gradient;
    float weights[HELD], held[HELD];
    block.fetch(0, OWNS_KEYS ? 1 : 0, first);
    block.fetch(1, OWNS_KEYS ? 2 : 3, first);
    for (unsigned others = OWNS_KEYS ? first : 0; others < (OWNS_KEYS ? block.sequence : first + 1); others += TILE) {
        __syncthreads();
        block.fetch(2, OWNS_KEYS ? 0 : 1, others);
        block.fetch(3, OWNS_KEYS ? 3 : 2, others);
        __syncthreads();
        block.compare(0, 2, weights);
        block.compare(1, 3, held);
        EACH_HELD(i) {
            unsigned other = others + block.held_column(i), query = OWNS_KEYS ? other : own,
                     key = OWNS_KEYS ? own : other;
            bool counts = key <= query && query < block.sequence;
            size_t statistic = block.first_statistic + (query < block.sequence ? query : 0);
            weights[i] = counts ? __expf(weights[i] * block.scale - job.at.log_sums[statistic]) : 0;
            held[i] = weights[i] * (held[i] - job.at.dots[statistic]);
        }
        block.mix(gradient, held, 2);
        if (OWNS_KEYS)
            block.mix(values_gradient, weights, 3);
    }
    block.read(gradient, held);
    block.write((T *)job.at.d_qkv + (OWNS_KEYS ? job.width : 0), 3 * job.width, own, held, block.scale);
    if (OWNS_KEYS) {
        block.read(values_gradient, held);
        block.write((T *)job.at.d_qkv + 2 * job.width, 3 * job.width, own, held, 1);
    }
}

template <typename T> __global__ void __launch_bounds__(THREADS) query_gradients(Job job) {
    backward<T, false>(job);
}

template <typename T> __global__ void __launch_bounds__(THREADS) key_gradients(Job job) {
    backward<T, true>(job);
}

cudaError_t launch_tiles(void (*kernel)(Job), size_t tiles, zc_grid grid, const zc_attention *at) {
    size_t row_bytes = grid.dtype == ZC_F32 ? STRIDE<float> * sizeof(float) : STRIDE<__half> * sizeof(__half);
    size_t bytes = tiles ? TILE * (SCORE_STRIDE * sizeof(float) + tiles * row_bytes) : 0;
    cudaError_t error =
        cudaFuncSetAttribute((const void *)kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, (int)bytes);
    dim3 blocks((unsigned)(grid.rows / at->sequence * at->heads), blocks_for(at->sequence, TILE));
    return error == cudaSuccess ? launch(kernel, blocks, THREADS, bytes, grid.stream, Job{*at, grid.width}) : error;
}

} // namespace

cudaError_t zc_launch_attention(zc_grid grid, const zc_attention *at, bool backward) {
    if (!backward)
        return launch_tiles(FOR_TYPE(grid.dtype, attend), 3, grid, at);
    cudaError_t error = launch_tiles(FOR_TYPE(grid.dtype, take_dots), 0, grid, at);
    error = error == cudaSuccess ? launch_tiles(FOR_TYPE(grid.dtype, query_gradients), 4, grid, at) : error;
    return error == cudaSuccess ? launch_tiles(FOR_TYPE(grid.dtype, key_gradients), 4, grid, at) : error;
}
