/* One vector of floats, and its 16-bit loads and stores, for the instruction set being compiled. */
#pragma once

#include "base/dtype.h"

#if defined(__AVX512F__)
#include <immintrin.h>
#define VECTOR_TABLE zc_kernels_avx512
#define VECTOR_NAME "avx512"
enum { LANES = 16 };
typedef __m512 vector;
#define STREAM(to, v) _mm512_stream_ps((float *)(to), v)
#define END_STREAM() _mm_sfence()
#define ROOT(v) _mm512_sqrt_ps(v)
#define WIDEN_U8(from) _mm512_cvtepu8_epi16(_mm256_loadu_si256((const void *)(from)))
#define NARROW_U8(to, a, b)                                                 \
    (_mm256_storeu_si256((void *)(to), _mm512_cvtepi16_epi8((__m512i)(a))), \
     _mm256_storeu_si256((void *)((to) + 32), _mm512_cvtepi16_epi8((__m512i)(b))))
#define LARGER_U16(a, b) _mm512_max_epu16((__m512i)(a), (__m512i)(b))
#define EXCESS_U16(a, b) _mm512_subs_epu16((__m512i)(a), (__m512i)(b))
#define LARGEST_U16(v)  \
    largest_of_sixteen( \
        _mm256_max_epu16(_mm512_castsi512_si256((__m512i)(v)), _mm512_extracti64x4_epi64((__m512i)(v), 1)))
#define WIDEN_F16(from) _mm512_cvtph_ps(_mm256_loadu_si256((const void *)(from)))
#define NARROW_F16(to, v) _mm256_storeu_si256((void *)(to), _mm512_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT))
#define WIDEN_U16(from) _mm512_cvtepu16_epi32(_mm256_loadu_si256((const void *)(from)))
#define NARROW_U16(to, v) _mm256_storeu_si256((void *)(to), _mm512_cvtepi32_epi16((__m512i)(v)))
#elif defined(__AVX2__)
#include <immintrin.h>
#define VECTOR_TABLE zc_kernels_avx2
#define VECTOR_NAME "avx2"
enum { LANES = 8 };
typedef __m256 vector;
#define STREAM(to, v) _mm256_stream_ps((float *)(to), v)
#define END_STREAM() _mm_sfence()
#define ROOT(v) _mm256_sqrt_ps(v)
#define WIDEN_U8(from) _mm256_cvtepu8_epi16(_mm_loadu_si128((const void *)(from)))
#define NARROW_U8(to, a, b) \
    _mm256_storeu_si256((void *)(to), _mm256_permute4x64_epi64(_mm256_packus_epi16((__m256i)(a), (__m256i)(b)), 0xd8))
#define LARGER_U16(a, b) _mm256_max_epu16((__m256i)(a), (__m256i)(b))
#define EXCESS_U16(a, b) _mm256_subs_epu16((__m256i)(a), (__m256i)(b))
#define LARGEST_U16(v) largest_of_sixteen((__m256i)(v))
#define WIDEN_F16(from) _mm256_cvtph_ps(_mm_loadu_si128((const void *)(from)))
#define NARROW_F16(to, v) _mm_storeu_si128((void *)(to), _mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT))
#define WIDEN_U16(from) _mm256_cvtepu16_epi32(_mm_loadu_si128((const void *)(from)))
#define NARROW_U16(to, v)                                                                 \
    _mm_storeu_si128((void *)(to), _mm_packus_epi32(_mm256_castsi256_si128((__m256i)(v)), \
                                                    _mm256_extracti128_si256((__m256i)(v), 1)))
#else
#include <arm_neon.h>
#define VECTOR_TABLE zc_kernels_neon
#define VECTOR_NAME "neon"
enum { LANES = 4 };
typedef float32x4_t vector;
/* These cores see for themselves when whole lines are being overwritten. */
#define STREAM(to, v) vst1q_f32((float *)(to), v)
#define END_STREAM() ((void)0)
#define ROOT(v) vsqrtq_f32(v)
#define WIDEN_U8(from) vmovl_u8(vld1_u8(from))
#define NARROW_U8(to, a, b) vst1q_u8(to, vcombine_u8(vmovn_u16((uint16x8_t)(a)), vmovn_u16((uint16x8_t)(b))))
#define LARGER_U16(a, b) vmaxq_u16((uint16x8_t)(a), (uint16x8_t)(b))
#define EXCESS_U16(a, b) vqsubq_u16((uint16x8_t)(a), (uint16x8_t)(b))
#define LARGEST_U16(v) vmaxvq_u16((uint16x8_t)(v))
#define WIDEN_F16(from) vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(from)))
#define NARROW_F16(to, v) vst1_u16(to, vreinterpret_u16_f16(vcvt_f16_f32(v)))
#define WIDEN_U16(from) vmovl_u16(vld1_u16(from))
#define NARROW_U16(to, v) vst1_u16(to, vmovn_u32((uint32x4_t)(v)))
#endif

#define ALWAYS_INLINE static inline __attribute__((always_inline))

#if defined(__AVX2__)
/* x86 has an instruction only for the least. */
ALWAYS_INLINE uint16_t largest_of_sixteen(__m256i halves) {
    __m128i eight = _mm_max_epu16(_mm256_castsi256_si128(halves), _mm256_extracti128_si256(halves, 1));
    return (uint16_t)~_mm_cvtsi128_si32(_mm_minpos_epu16(~eight));
}
#endif

typedef uint32_t vector_bits __attribute__((vector_size(4 * LANES)));
typedef uint16_t vector_halves __attribute__((vector_size(4 * LANES)));
typedef int32_t vector_signed __attribute__((vector_size(4 * LANES)));

ALWAYS_INLINE vector vector_load(const void *array, zc_dtype dtype, size_t index) {
    const uint16_t *halves = (const uint16_t *)array + index;
    if (dtype == ZC_F16)
        return WIDEN_F16(halves);
    if (dtype == ZC_BF16)
        return (vector)((vector_bits)WIDEN_U16(halves) << 16);
    vector value;
    memcpy(&value, (const float *)array + index, sizeof value);
    return value;
}

/* The bf16 instructions of x86 flush subnormals, so the rounding is done on the bits. */
ALWAYS_INLINE void vector_store(void *array, zc_dtype dtype, size_t index, vector value) {
    uint16_t *halves = (uint16_t *)array + index;
    if (dtype == ZC_F16) {
        NARROW_F16(halves, value);
    } else if (dtype == ZC_BF16) {
        vector_bits bits = (vector_bits)value, rounded = bits + 0x7fff + ((bits >> 16) & 1);
        vector_bits is_nan = (vector_bits)((vector_signed)(bits & 0x7fffffff) > 0x7f800000);
        vector_bits result = ((is_nan & (bits | 0x400000)) | (~is_nan & rounded)) >> 16;
        NARROW_U16(halves, result);
    } else {
        memcpy((float *)array + index, &value, sizeof value);
    }
}
