/* Series of numbers in files, as DeepSpeed writes them: for TensorBoard, or a CSV file for each. */
#pragma once

#include "storage/files.h"

typedef struct zc_point {
    const char *name; /* the library's own, such as Train/Samples/lr */
    double value;
} zc_point;

typedef struct zc_series {
    zc_path folder, file; /* `file` is TensorBoard's, and empty for CSV */
} zc_series;

zc_status zc_series_open(const char *folder, const char *job, bool for_tensorboard, zc_series *series);
zc_status zc_series_append(const zc_series *series, uint64_t x, const zc_point *points, size_t count);
