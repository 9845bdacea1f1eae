/* Both operands are packed into panels: for each pair of steps along k, a word for each of 32 rows of a, or columns of
 * b. A tile of the result is 8 such rows by a whole panel of columns, and stays in registers for all of k. */
#include "trainer/cpu/tiles.h"

#if defined(__x86_64__)
#include <immintrin.h>
#include <omp.h>
#include <stdlib.h>

#include "base/numbers.h"

#define KERNEL __attribute__((target("avx512bw,avx512vl,avx512bf16,prfchw"))) static
#define UNROLLED _Pragma("GCC unroll 16")

enum { LANES = 16, PANEL = 32, TILE_ROWS = 8, LINE = 64, BLOCK_BYTES = 256 << 10 };
/* The next block comes from memory a line at a time, and the panels from the second cache a little ahead. */
enum { PAIRS_PER_FETCH = 4, PAIRS_AHEAD = 12 };

/* An operand, as `count` runs of `depth` values that the product sums over. */
typedef struct runs {
    zc_matrix matrix;
    size_t count, depth;
    bool lie_in_rows;
} runs;

typedef struct fetcher {
    const char *row;
    size_t at, row_bytes, stride, rows;
} fetcher;

static size_t panel_vectors(size_t depth) {
    return zc_round_up(depth, PANEL);
}

static __mmask32 first_lanes(size_t count) {
    return count >= PANEL ? ~0U : (1U << count) - 1;
}

/* 32 values of a row as bf16, with zeros outside the matrix. */
KERNEL inline __m512i load(const zc_matrix *matrix, size_t row, size_t rows, size_t column, size_t columns) {
    if (row >= rows)
        return _mm512_setzero_si512();
    const void *from = zc_element(matrix->data, matrix->dtype, row * matrix->stride + column);
    __mmask32 mask = first_lanes(columns - column);
    if (matrix->dtype == ZC_BF16)
        return _mm512_maskz_loadu_epi16(mask, from);
    return (__m512i)_mm512_cvtne2ps_pbh(_mm512_maskz_loadu_ps((__mmask16)(mask >> LANES), (const float *)from + LANES),
                                        _mm512_maskz_loadu_ps((__mmask16)mask, from));
}

KERNEL inline __m512i lane_numbers(void) {
    return _mm512_set_epi32(15, 14, 13, 12, 11, 10, 9, 8, 7, 6, 5, 4, 3, 2, 1, 0);
}

KERNEL void pack_columns(runs from, size_t first, size_t end, __m512i *panels) {
    __m512i low = _mm512_add_epi32(_mm512_mullo_epi32(lane_numbers(), _mm512_set1_epi32(0x10001)),
                                   _mm512_set1_epi32(PANEL << 16));
    __m512i high = _mm512_add_epi16(low, _mm512_set1_epi16(LANES));
    size_t vectors = panel_vectors(from.depth);
    for (size_t step = 0; step < vectors; step += 2) {
        __m512i *to = panels + step;
        for (size_t run = first; run < end; run += PANEL, to += vectors) {
            __m512i even = load(&from.matrix, step, from.depth, run, end);
            __m512i odd = load(&from.matrix, step + 1, from.depth, run, end);
            to[0] = _mm512_permutex2var_epi16(even, low, odd);
            to[1] = _mm512_permutex2var_epi16(even, high, odd);
        }
    }
}

/* Four perfect shuffles transpose 16 by 16 words. */
KERNEL void pack_rows(runs from, size_t first, size_t end, __m512i *panels) {
    __m512i low = _mm512_set_epi32(23, 7, 22, 6, 21, 5, 20, 4, 19, 3, 18, 2, 17, 1, 16, 0);
    __m512i high = _mm512_add_epi32(low, _mm512_set1_epi32(LANES / 2));
    size_t vectors = panel_vectors(from.depth);
    for (size_t run = 0; run < zc_round_up(end - first, PANEL); run += LANES) {
        __m512i *to = panels + run / PANEL * vectors + run / LANES % 2;
        for (size_t step = 0; step < vectors; step += PANEL) {
            __m512i words[2][LANES];
            UNROLLED
            for (size_t i = 0; i < LANES; i++)
                words[0][i] = load(&from.matrix, first + run + i, end, step, from.depth);
            UNROLLED
            for (size_t round = 0; round < 4; round++) {
                UNROLLED
                for (size_t i = 0; i < LANES; i++)
                    words[1 - round % 2][i] = _mm512_permutex2var_epi32(words[round % 2][i / 2], i % 2 ? high : low,
                                                                        words[round % 2][i / 2 + LANES / 2]);
            }
            UNROLLED
            for (size_t i = 0; i < LANES; i++)
                to[step + 2 * i] = words[0][i];
        }
    }
}

static void pack(runs from, size_t first, size_t end, __m512i *panels) {
    (from.lie_in_rows ? pack_rows : pack_columns)(from, first, end, panels);
}

static fetcher fetcher_of(runs from, size_t first, size_t end) {
    size_t item = zc_dtype_size(from.matrix.dtype), stride = from.matrix.stride * item;
    const char *data = from.matrix.data;
    if (first >= end)
        return (fetcher){0};
    return from.lie_in_rows ? (fetcher){data + first * stride, 0, from.depth * item, stride, end - first}
                            : (fetcher){data + first * item, 0, (end - first) * item, stride, from.depth};
}

static inline void fetch_a_line(fetcher *ahead) {
    if (!ahead->rows)
        return;
    __builtin_prefetch(ahead->row + ahead->at, 0, 2);
    ahead->at += LINE;
    if (ahead->at >= ahead->row_bytes)
        *ahead = (fetcher){ahead->row + ahead->stride, 0, ahead->row_bytes, ahead->stride, ahead->rows - 1};
}

KERNEL inline void store(const zc_product *product, void *to, __mmask32 mask, __m512 low, __m512 high) {
    __m512 halves[] = {low * product->scale, high * product->scale};
    if (product->out.dtype == ZC_BF16) {
        _mm512_mask_storeu_epi16(to, mask, (__m512i)_mm512_cvtne2ps_pbh(halves[1], halves[0]));
        return;
    }
    UNROLLED
    for (size_t half = 0; half < 2; half++) {
        float *at = (float *)to + half * LANES;
        __mmask16 lanes = (__mmask16)(mask >> half * LANES);
        if (product->adds)
            halves[half] += _mm512_maskz_loadu_ps(lanes, at);
        _mm512_mask_storeu_ps(at, lanes, halves[half]);
    }
}

typedef int32_t __attribute__((may_alias)) word;

KERNEL void multiply_tile(const zc_product *product, const word *a, const __m512i *b, size_t row, size_t column,
                          fetcher *fetch) {
    size_t rows = product->m - row, item = zc_dtype_size(product->out.dtype), stride = product->out.stride * item;
    char *out = zc_element(product->out.data, product->out.dtype, row * product->out.stride + column);
    __m512 sums[TILE_ROWS][2];
    UNROLLED
    for (size_t i = 0; i < TILE_ROWS; i++) {
        sums[i][0] = sums[i][1] = _mm512_setzero_ps();
        __builtin_prefetch(out + i * stride, 1);
        __builtin_prefetch(out + i * stride + LANES * item, 1);
    }
    fetcher ahead = *fetch;
    for (const __m512i *end = b + panel_vectors(product->k); b < end;) {
        fetch_a_line(&ahead);
        UNROLLED
        for (size_t pair = 0; pair < PAIRS_PER_FETCH; pair++, a += PANEL, b += 2) {
            __builtin_prefetch(a + (size_t)PAIRS_AHEAD * PANEL);
            __builtin_prefetch(b + (size_t)PAIRS_AHEAD * 2);
            __builtin_prefetch(b + (size_t)PAIRS_AHEAD * 2 + 1);
            UNROLLED
            for (size_t i = 0; i < TILE_ROWS; i++) {
                __m512bh both = (__m512bh)_mm512_set1_epi32(a[i]);
                sums[i][0] = _mm512_dpbf16_ps(sums[i][0], both, (__m512bh)b[0]);
                sums[i][1] = _mm512_dpbf16_ps(sums[i][1], both, (__m512bh)b[1]);
            }
        }
    }
    *fetch = ahead;
    UNROLLED
    for (size_t i = 0; i < TILE_ROWS; i++)
        if (i < rows)
            store(product, out + i * stride, first_lanes(product->n - column), sums[i][0], sums[i][1]);
}

static void multiply_block(const zc_product *product, const __m512i *a, const __m512i *b, size_t first, size_t end,
                           fetcher ahead) {
    size_t vectors = panel_vectors(product->k);
    for (size_t top = 0; top < product->m; top += PANEL, a += vectors)
        for (size_t column = first; column < end; column += PANEL)
            for (size_t row = top; row < zc_min(top + PANEL, product->m); row += TILE_ROWS)
                multiply_tile(product, (const word *)a + (row - top), b + (column - first) / PANEL * vectors, row,
                              column, &ahead);
}

static size_t share_start(size_t count, int part, int parts) {
    return zc_min(count, zc_round_up(count * (size_t)part / (size_t)parts, PANEL));
}

/* `room` has all panels of a, and then a block of b's for each part. */
static void multiply_share(const zc_product *product, __m512i *room, size_t block, int part, int parts) {
    runs a = {product->a, product->m, product->k, !product->a.transposed};
    runs b = {product->b, product->n, product->k, product->b.transposed};
    size_t vectors = panel_vectors(product->k), stop = share_start(b.count, part + 1, parts);
    __m512i *panels = room + (zc_round_up(a.count, PANEL) + (size_t)part * block) / PANEL * vectors;
    for (size_t first = share_start(a.count, part, parts), end; first < share_start(a.count, part + 1, parts);
         first = end) {
        end = zc_min(first + 8 * (size_t)PANEL, share_start(a.count, part + 1, parts));
        pack(a, first, end, room + first / PANEL * vectors);
    }
    if (parts > 1) {
#pragma omp barrier
    }
    for (size_t first = share_start(b.count, part, parts); first < stop; first += block) {
        size_t end = zc_min(first + block, stop);
        pack(b, first, end, panels);
        multiply_block(product, room, panels, first, end, fetcher_of(b, end, zc_min(end + block, stop)));
    }
}

bool zc_tiles_multiply(const zc_product *product, int threads) {
    size_t panel_bytes = zc_max(1, panel_vectors(product->k)) * sizeof(__m512i);
    size_t block = zc_min(zc_max(1, BLOCK_BYTES / panel_bytes) * PANEL, zc_round_up(product->n, PANEL));
    __m512i *room =
        aligned_alloc(LINE, (zc_round_up(product->m, PANEL) + (size_t)threads * block) / PANEL * panel_bytes);
    if (!room)
        return false;
    if (threads == 1) {
        multiply_share(product, room, block, 0, 1);
    } else {
#pragma omp parallel num_threads(threads)
        multiply_share(product, room, block, omp_get_thread_num(), omp_get_num_threads());
    }
    free(room);
    return true;
}

bool zc_tiles_usable(void) {
    return __builtin_cpu_supports("avx512bf16");
}
#else
bool zc_tiles_usable(void) {
    return false;
}

bool zc_tiles_multiply(const zc_product *product, int threads) {
    (void)product, (void)threads;
    return false;
}
#endif
