/* WMMA for the simulated GPU. A fragment's layout is unspecified, so here a warp's first thread holds all of it. */
#pragma once

#include <type_traits>

#include "tests/gpu/sim/device_code.hpp"

namespace nvcuda::wmma {

struct matrix_a;
struct matrix_b;
struct accumulator;
struct row_major;
struct col_major;
enum layout_t { mem_row_major };

template <typename Use, int M, int N, int K, typename T, typename Layout = void> struct fragment {
    static_assert(M == 16 && N == 16 && K == 16);
    float at[16][16];
};

inline bool holds_fragments() {
    return threadIdx.x % 32 == 0;
}

template <typename T> void expect_aligned(const T *memory, unsigned stride) {
    if ((uintptr_t)memory % 32 || stride * sizeof(T) % 16)
        sim::report("a WMMA operand is not aligned");
}

template <typename Fragment> void fill_fragment(Fragment &out, float value) {
    for (unsigned i = 0; holds_fragments() && i < 256; i++)
        out.at[i / 16][i % 16] = value;
}

template <typename Use, typename T, typename Layout>
void load_matrix_sync(fragment<Use, 16, 16, 16, T, Layout> &out, const T *memory, unsigned stride) {
    expect_aligned(memory, stride);
    for (unsigned i = 0; holds_fragments() && i < 256; i++)
        (std::is_same_v<Layout, row_major> ? out.at[i / 16][i % 16] : out.at[i % 16][i / 16]) =
            (float)memory[i / 16 * stride + i % 16];
}

template <typename Fragment> void store_matrix_sync(float *memory, const Fragment &in, unsigned stride, layout_t) {
    expect_aligned(memory, stride);
    for (unsigned i = 0; holds_fragments() && i < 256; i++)
        memory[i / 16 * stride + i % 16] = in.at[i / 16][i % 16];
}

template <typename C, typename A, typename B> void mma_sync(C &out, const A &a, const B &b, const C &c) {
    if (!holds_fragments())
        return;
    C sum = c;
    for (unsigned m = 0; m < 16; m++)
        for (unsigned k = 0; k < 16; k++)
            for (unsigned n = 0; n < 16; n++)
                sum.at[m][n] += a.at[m][k] * b.at[k][n];
    out = sum;
}

} // namespace nvcuda::wmma
