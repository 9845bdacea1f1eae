/* Everything between the matrix products, but attention. */
#include "trainer/cuda/elements.cuh"

namespace {

constexpr unsigned THREADS = 256, WARPS = THREADS / WARP;
constexpr float NORM_EPS = 1e-5F, GELU_SLOPE = 1.5957691216F, GELU_CUBE = 0.044715F;

unsigned blocks_for_packs(zc_grid grid, size_t rows) {
    return blocks_for(rows * grid.width, THREADS * (grid.dtype == ZC_F32 ? 4 : 8));
}

struct Embedding {
    zc_grid grid;
    void *out;
    const zc_row *rows;
    const void *tokens, *positions;
    size_t sequence;
};

template <typename T> __global__ void embed(Embedding job) {
    size_t at = global_thread() * Pack<T>::SIZE, width = job.grid.width, row = at / width, column = at % width;
    if (row >= job.grid.rows)
        return;
    auto x = Pack<T>::load(job.tokens, job.rows[row].token * width + column);
    auto position = Pack<T>::load(job.positions, row % job.sequence * width + column);
    EACH_IN_PACK(i) x.at[i] = (T)(x[i] + position[i]);
    x.store(job.out, at);
}

template <typename T> __global__ void token_grad(Embedding job) {
    size_t at = global_thread() * Pack<T>::SIZE, width = job.grid.width, first = at / width, column = at % width;
    if (first >= job.grid.rows || job.rows[first].first_of_token != (int32_t)first)
        return;
    float sums[Pack<T>::SIZE] = {};
    for (int32_t row = (int32_t)first; row >= 0; row = job.rows[row].next_of_token) {
        auto dx = Pack<T>::load(job.tokens, row * width + column);
        EACH_IN_PACK(i) sums[i] += dx[i];
    }
    EACH_IN_PACK(i)((float *)job.out)[job.rows[first].token * width + column + i] = sums[i];
}

struct Norm {
    zc_grid grid;
    void *out, *x;
    zc_moments *moments;
    const void *in, *added, *gain, *bias;
};

#define EACH_COLUMN(column) \
    for (size_t column = threadIdx.x % WARP * Pack<T>::SIZE; column < job.grid.width; column += WARP * Pack<T>::SIZE)

/* A warp for each row, which stays in the first cache between the passes. */
template <typename T> __global__ void norm_forward(Norm job) {
    size_t row = global_thread() / WARP, start = row * job.grid.width;
    if (row >= job.grid.rows)
        return;
    float sum = 0, squares = 0;
    EACH_COLUMN(column) {
        auto x = Pack<T>::load(job.added ? job.in : job.x, start + column);
        if (job.added) {
            auto added = Pack<T>::load(job.added, start + column);
            EACH_IN_PACK(i) x.at[i] = (T)(x[i] + added[i]);
            x.store(job.x, start + column);
        }
        EACH_IN_PACK(i) sum += x[i];
    }
    float mean = warp_sum(sum) / (float)job.grid.width;
    EACH_COLUMN(column) {
        auto x = Pack<T>::load(job.x, start + column);
        EACH_IN_PACK(i) squares += (x[i] - mean) * (x[i] - mean);
    }
    float scale = 1 / sqrtf(warp_sum(squares) / (float)job.grid.width + NORM_EPS);
    EACH_COLUMN(column) {
        auto x = Pack<T>::load(job.x, start + column);
        auto gain = Pack<T>::load(job.gain, column), bias = Pack<T>::load(job.bias, column);
        EACH_IN_PACK(i) x.at[i] = (T)((x[i] - mean) * scale * gain[i] + bias[i]);
        x.store(job.out, start + column);
    }
    if (threadIdx.x % WARP == 0)
        job.moments[row] = {mean, scale};
}

template <typename T> __global__ void norm_backward(Norm job) {
    size_t row = global_thread() / WARP, start = row * job.grid.width;
    if (row >= job.grid.rows)
        return;
    zc_moments moments = job.moments[row];
    float sum = 0, along = 0;
    EACH_COLUMN(column) {
        auto dy = Pack<T>::load(job.in, start + column), x = Pack<T>::load(job.x, start + column);
        auto gain = Pack<T>::load(job.gain, column);
        EACH_IN_PACK(i) {
            sum += dy[i] * gain[i];
            along += dy[i] * gain[i] * (x[i] - moments.mean) * moments.scale;
        }
    }
    sum = warp_sum(sum) / (float)job.grid.width;
    along = warp_sum(along) / (float)job.grid.width * moments.scale;
    EACH_COLUMN(column) {
        auto dy = Pack<T>::load(job.in, start + column), x = Pack<T>::load(job.x, start + column);
        auto gain = Pack<T>::load(job.gain, column), dx = Pack<T>::load(job.out, start + column);
        EACH_IN_PACK(i) dx.at[i] = (T)(dx[i] + (dy[i] * gain[i] - sum - (x[i] - moments.mean) * along) * moments.scale);
        dx.store(job.out, start + column);
    }
}

struct Columns {
    zc_grid grid;
    float *sums, *parts;
    size_t part_count, outputs;
    const void *dy, *x;
    const zc_moments *moments;
};

template <typename T> __global__ void sum_parts(Columns job) {
    size_t at = global_thread() * Pack<T>::SIZE, width = job.grid.width, part = at / width, column = at % width;
    if (part >= job.part_count)
        return;
    float plain[Pack<T>::SIZE] = {}, weighted[Pack<T>::SIZE] = {};
#pragma unroll 4
    for (size_t row = part; row < job.grid.rows; row += job.part_count) {
        auto dy = Pack<T>::load(job.dy, row * width + column);
        EACH_IN_PACK(i) plain[i] += dy[i];
        if (job.x) {
            auto x = Pack<T>::load(job.x, row * width + column);
            zc_moments moments = job.moments[row];
            EACH_IN_PACK(i) weighted[i] += dy[i] * (x[i] - moments.mean) * moments.scale;
        }
    }
    float *out = job.parts + part * job.outputs + column;
    EACH_IN_PACK(i) {
        out[i] = plain[i];
        if (job.x)
            out[width + i] = weighted[i];
    }
}

__global__ void join_parts(Columns job) {
    size_t column = global_thread() / WARP;
    if (column >= job.outputs)
        return;
    float sum = 0;
    for (size_t part = threadIdx.x % WARP; part < job.part_count; part += WARP)
        sum += job.parts[part * job.outputs + column];
    sum = warp_sum(sum);
    if (threadIdx.x % WARP == 0)
        job.sums[column] = sum;
}

struct Gelu {
    size_t count;
    void *out;
    const void *x;
    bool backward;
};

template <typename T> __global__ void gelu(Gelu job) {
    size_t at = global_thread() * Pack<T>::SIZE;
    if (at >= job.count)
        return;
    auto x = Pack<T>::load(job.x, at), out = job.backward ? Pack<T>::load(job.out, at) : x;
    EACH_IN_PACK(i) {
        float square = x[i] * x[i], gate = 1 / (1 + expf(-GELU_SLOPE * x[i] * (1 + GELU_CUBE * square)));
        float slope = gate + x[i] * gate * (1 - gate) * GELU_SLOPE * (1 + 3 * GELU_CUBE * square);
        out.at[i] = (T)(out[i] * (job.backward ? slope : gate));
    }
    out.store(job.out, at);
}

struct Loss {
    size_t width;
    float *losses;
    void *logits;
    const zc_row *rows;
    float seed;
};

/* A sum of exponentials, as sum * exp(top). */
struct Mass {
    float top, sum;

    __device__ void add(Mass other) {
        float higher = fmaxf(top, other.top);
        sum = sum * __expf(top - higher) + other.sum * __expf(other.top - higher);
        top = higher;
    }
};

/* A thread block for each row: one pass to weigh it, and one to overwrite it. */
template <typename T> __global__ void loss(Loss job) {
    __shared__ Mass masses[WARPS];
    size_t start = blockIdx.x * zc_row_stride(job.width), first = threadIdx.x * Pack<T>::SIZE,
           step = THREADS * Pack<T>::SIZE;
    Mass mass = {-1e30F, 0};
    for (size_t column = first; column < job.width; column += step) {
        auto logits = Pack<T>::load(job.logits, start + column);
        Mass part = {logits[0], 0};
        EACH_IN_PACK(i) part.top = column + i < job.width ? fmaxf(part.top, logits[i]) : part.top;
        EACH_IN_PACK(i) part.sum += column + i < job.width ? __expf(logits[i] - part.top) : 0;
        mass.add(part);
    }
    for (unsigned distance = WARP / 2; distance > 0; distance /= 2)
        mass.add({__shfl_xor_sync(WHOLE_WARP, mass.top, distance), __shfl_xor_sync(WHOLE_WARP, mass.sum, distance)});
    if (threadIdx.x % WARP == 0)
        masses[threadIdx.x / WARP] = mass;
    __syncthreads();
    mass = masses[0];
    for (unsigned warp = 1; warp < WARPS; warp++)
        mass.add(masses[warp]);
    float log_sum = mass.top + logf(mass.sum);
    size_t target = job.rows[blockIdx.x].target;
    for (size_t column = first; column < job.width; column += step) {
        auto logits = Pack<T>::load(job.logits, start + column);
        EACH_IN_PACK(i) {
            if (column + i == target)
                job.losses[blockIdx.x] = log_sum - logits[i];
            logits.at[i] = (T)((__expf(logits[i] - log_sum) - (column + i == target)) * job.seed);
        }
        logits.store(job.logits, start + column);
    }
}

} // namespace

cudaError_t zc_launch_embed(zc_grid grid, void *x, const zc_row *rows, const void *tokens, const void *positions,
                            size_t sequence) {
    return launch(FOR_TYPE(grid.dtype, embed), blocks_for_packs(grid, grid.rows), THREADS, 0, grid.stream,
                  Embedding{grid, x, rows, tokens, positions, sequence});
}

cudaError_t zc_launch_token_grad(zc_grid grid, float *table, const zc_row *rows, const void *dx) {
    return launch(FOR_TYPE(grid.dtype, token_grad), blocks_for_packs(grid, grid.rows), THREADS, 0, grid.stream,
                  Embedding{grid, table, rows, dx, nullptr, 0});
}

cudaError_t zc_launch_norm(zc_grid grid, void *normed, zc_moments *moments, void *x, const void *before,
                           const void *added, const void *gain, const void *bias) {
    return launch(FOR_TYPE(grid.dtype, norm_forward), blocks_for(grid.rows, WARPS), THREADS, 0, grid.stream,
                  Norm{grid, normed, x, moments, before, added, gain, bias});
}

cudaError_t zc_launch_norm_backward(zc_grid grid, void *dx, const void *dy, const void *x, const zc_moments *moments,
                                    const void *gain) {
    return launch(FOR_TYPE(grid.dtype, norm_backward), blocks_for(grid.rows, WARPS), THREADS, 0, grid.stream,
                  Norm{grid, dx, (void *)x, (zc_moments *)moments, dy, nullptr, gain, nullptr});
}

cudaError_t zc_launch_column_sums(zc_grid grid, float *sums, float *parts, const void *dy, const void *x,
                                  const zc_moments *moments) {
    size_t part_count = !parts ? 1 : grid.rows < ZC_SUM_PARTS ? grid.rows : (size_t)ZC_SUM_PARTS;
    Columns job = {grid, sums, parts ? parts : sums, part_count, (x ? 2 : 1) * grid.width, dy, x, moments};
    cudaError_t error =
        launch(FOR_TYPE(grid.dtype, sum_parts), blocks_for_packs(grid, part_count), THREADS, 0, grid.stream, job);
    return error == cudaSuccess && parts
               ? launch(join_parts, blocks_for(job.outputs, WARPS), THREADS, 0, grid.stream, job)
               : error;
}

cudaError_t zc_launch_gelu(zc_grid grid, void *out, const void *x, bool backward) {
    return launch(FOR_TYPE(grid.dtype, gelu), blocks_for_packs(grid, grid.rows), THREADS, 0, grid.stream,
                  Gelu{grid.rows * grid.width, out, x, backward});
}

cudaError_t zc_launch_loss(zc_grid grid, float *losses, void *logits, const zc_row *rows, float seed) {
    return launch(FOR_TYPE(grid.dtype, loss), (unsigned)grid.rows, THREADS, 0, grid.stream,
                  Loss{grid.width, losses, logits, rows, seed});
}
