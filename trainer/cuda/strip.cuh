/* A warp's strip of a matrix product: 16 rows by up to 64 columns, from operands in shared memory. The 16-bit types
 * use tensor cores, through WMMA; fp32 keeps its precision, and uses plain loops. */
#pragma once

#include <mma.h>

#include <type_traits>

#include "trainer/cuda/elements.cuh"

constexpr unsigned STRIP_ROWS = 16, STRIP_COLUMNS = 64;

template <typename T> struct Strip {
    nvcuda::wmma::fragment<nvcuda::wmma::accumulator, 16, 16, 16, float> parts[STRIP_COLUMNS / 16];

    __device__ __forceinline__ Strip() {
#pragma unroll
        for (auto &part : parts)
            nvcuda::wmma::fill_fragment(part, 0.F);
    }

    /* Adds a[16, depth] b[depth, columns], where b is stored as [columns, depth] if it is transposed. */
    template <bool TRANSPOSED>
    __device__ __forceinline__ void add(const T *a, unsigned a_stride, const T *b, unsigned b_stride, unsigned depth,
                                        unsigned columns) {
        namespace wmma = nvcuda::wmma;
        wmma::fragment<wmma::matrix_a, 16, 16, 16, T, wmma::row_major> left;
        wmma::fragment<wmma::matrix_b, 16, 16, 16, T, std::conditional_t<TRANSPOSED, wmma::col_major, wmma::row_major>>
            right;
        for (unsigned k = 0; k < depth; k += 16) {
            wmma::load_matrix_sync(left, a + k, a_stride);
#pragma unroll
            for (unsigned n = 0; n < STRIP_COLUMNS; n += 16) {
                if (n < columns) {
                    wmma::load_matrix_sync(right, b + (TRANSPOSED ? n * b_stride + k : k * b_stride + n), b_stride);
                    wmma::mma_sync(parts[n / 16], left, right, parts[n / 16]);
                }
            }
        }
    }

    __device__ __forceinline__ void store(float *out, unsigned stride) const {
#pragma unroll
        for (unsigned n = 0; n < STRIP_COLUMNS; n += 16)
            nvcuda::wmma::store_matrix_sync(out + n, parts[n / 16], stride, nvcuda::wmma::mem_row_major);
    }
};

/* Two threads share a row, and take every other column. */
template <> struct Strip<float> {
    float sums[STRIP_COLUMNS / 2] = {};

    template <bool TRANSPOSED>
    __device__ __forceinline__ void add(const float *a, unsigned a_stride, const float *b, unsigned b_stride,
                                        unsigned depth, unsigned columns) {
#pragma unroll 1
        for (unsigned k = 0; k < depth; k++) {
            float left = a[threadIdx.x % WARP / 2 * a_stride + k];
#pragma unroll
            for (unsigned i = 0; i < STRIP_COLUMNS / 2; i++) {
                unsigned n = 2 * i + threadIdx.x % 2;
                if (n < columns)
                    sums[i] += left * b[TRANSPOSED ? n * b_stride + k : k * b_stride + n];
            }
        }
    }

    __device__ __forceinline__ void store(float *out, unsigned stride) const {
#pragma unroll
        for (unsigned i = 0; i < STRIP_COLUMNS / 2; i++)
            out[threadIdx.x % WARP / 2 * stride + 2 * i + threadIdx.x % 2] = sums[i];
    }
};
