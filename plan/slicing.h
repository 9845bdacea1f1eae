/* How a global tensor is cut into the equal slices of a tensor or expert group.
 *
 * Along one dimension the tensor has one or more sections, which may repeat, and each is cut evenly. So a slice is a
 * series of rows, and a row has one run of elements from each section. */
#pragma once

#include "base/status.h"

typedef struct zc_slicing {
    int parts, dim, sections;     /* with one part, the rest does not count */
    int64_t lengths[ZC_MAX_DIMS]; /* of the sections in a slice, along `dim` */
    uint64_t inner, row;          /* a slice's elements for one index of `dim`, and in a row */
} zc_slicing;

/* An element, and how many from it on follow each other in both the slice and the global tensor. */
typedef struct zc_sliced_run {
    int part;
    uint64_t local, global, count;
} zc_sliced_run;

/* `shape` is the slice's, and `sections` ends at a zero; if it starts with one, there is a single section. */
zc_slicing zc_slicing_of(int parts, int dim, int dims, const int64_t *shape, const int64_t *sections);
zc_sliced_run zc_run_at_local(const zc_slicing *slicing, int part, uint64_t local);
zc_sliced_run zc_run_at_global(const zc_slicing *slicing, uint64_t global);
