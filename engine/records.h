/* What a config asks to have written down: series, the log of phases, and the trace. A file that fails during training
 * costs a warning, and not the run. */
#pragma once

#include "engine/core.h"
#include "storage/series.h"

typedef struct zc_records {
    const zc_core *core;
    zc_series series[2];
    int series_count;
    int64_t steps_to_trace;
    bool trace_has_failed;
} zc_records;

/* All but the third are collective. */
zc_status zc_records_open(zc_records *records, const zc_core *core);
zc_status zc_records_add_step(zc_records *records, const zc_figures *figures, double next_lr, bool has_loss);
void zc_records_add_evaluation(zc_records *records, uint64_t samples, double loss);
zc_status zc_records_close(zc_records *records);
