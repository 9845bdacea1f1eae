/* What the orthogonalisation of a matrix takes. actors/optimizer/newton_schulz.c does it. */
#pragma once

#include "base/work.h"
#include "conf/settings.h"

typedef struct zc_muon_shape {
    size_t rows, columns;
} zc_muon_shape;

/* A tensor of three dimensions is a stack of these. One of more is a convolution's filters, one to a row. */
static inline zc_muon_shape zc_muon_shape_of(int dims, const int64_t *shape) {
    zc_muon_shape matrix = {(size_t)shape[dims == 3], 1};
    for (int i = 1 + (dims == 3); i < dims; i++)
        matrix.columns *= (size_t)shape[i];
    return matrix;
}

/* The Gram form does most of its work on squares of the shorter side, which pays only for an oblong matrix. */
static inline bool zc_muon_takes_gram_form(const zc_muon_settings *settings, zc_muon_shape shape) {
    return settings->method == ZC_MUON_GRAM &&
           2 * zc_max(shape.rows, shape.columns) >= 3 * zc_min(shape.rows, shape.columns);
}

/* The Gram form squares the singular values, for which bf16 has too few bits. */
static inline zc_dtype zc_muon_dtype(const zc_muon_settings *settings, zc_muon_shape shape, bool on_gpu) {
    return !on_gpu ? ZC_F32 : zc_muon_takes_gram_form(settings, shape) ? ZC_F16 : ZC_BF16;
}

/* The workspace has these, in this order: the norm, the library's own, two of the matrix, and the squares. */
typedef struct zc_muon_workspace {
    size_t norm, library, matrix, square, squares, bytes;
} zc_muon_workspace;

static inline zc_muon_workspace zc_muon_workspace_for(const zc_muon_settings *settings, zc_muon_shape shape,
                                                      bool on_gpu) {
    size_t item = zc_dtype_size(zc_muon_dtype(settings, shape, on_gpu)), side = zc_min(shape.rows, shape.columns);
    zc_muon_workspace its = {zc_round_up(sizeof(zc_exact_sum), 256), on_gpu ? ZC_PRODUCT_WORKSPACE : 0,
                             zc_round_up(shape.rows * shape.columns, ZC_BLOCK) * item,
                             zc_round_up(side * side, ZC_BLOCK) * item,
                             zc_muon_takes_gram_form(settings, shape) ? 4 : 2};
    its.bytes = its.norm + its.library + 2 * its.matrix + its.squares * its.square;
    return its;
}

/* Multiplications in one step, roughly. */
static inline double zc_muon_cost(const zc_muon_settings *settings, zc_muon_shape shape) {
    double n = (double)zc_min(shape.rows, shape.columns), m = (double)zc_max(shape.rows, shape.columns);
    return n * n * (zc_muon_takes_gram_form(settings, shape) ? 0.8 * m + 2.8 * n : 2 * m + n);
}

/* The factor on the learning rate. */
static inline double zc_muon_rate_factor(const zc_muon_settings *settings, zc_muon_shape shape) {
    if (settings->adjustment == ZC_MUON_MATCH_ADAMW)
        return 0.2 * sqrt((double)zc_max(shape.rows, shape.columns));
    return shape.rows > shape.columns && shape.columns ? sqrt((double)shape.rows / (double)shape.columns) : 1;
}
