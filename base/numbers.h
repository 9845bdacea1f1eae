/* Small integer helpers. */
#pragma once

#include <stddef.h>
#include <stdint.h>
#include <string.h>

/* Maths that GPU kernels share. */
#ifdef __CUDACC__
#define ZC_MATHS static inline __host__ __device__
#else
#define ZC_MATHS static inline
#endif

static inline size_t zc_min(size_t a, size_t b) {
    return a < b ? a : b;
}

static inline size_t zc_max(size_t a, size_t b) {
    return a > b ? a : b;
}

static inline size_t zc_round_up(size_t value, size_t multiple) {
    return (value + multiple - 1) / multiple * multiple;
}

/* The SplitMix64 finaliser: folds `value` into `state`, for signatures and for numbers keyed by an index. */
ZC_MATHS uint64_t zc_mix(uint64_t state, uint64_t value) {
    uint64_t x = state + 0x9e3779b97f4a7c15ULL * (value + 1);
    x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9ULL;
    x = (x ^ (x >> 27)) * 0x94d049bb133111ebULL;
    return x ^ (x >> 31);
}

static inline uint64_t zc_double_bits(double value) {
    uint64_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}
