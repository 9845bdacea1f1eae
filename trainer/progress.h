/* What rank 0 tells the user: a progress line, and one JSON line for each event. */
#pragma once

#include "trainer/event_log.h"

typedef struct zc_progress {
    zc_event_log log;
    int64_t steps, timed_steps;
    double tokens_per_step;
    double typical_s, shown_at;
    bool line_is_open;
} zc_progress;

/* `recovery` is NULL for the first start. */
void zc_progress_start(zc_progress *progress, const int64_t *pids, const zc_world_info *place,
                       const zc_recovery *recovery);
void zc_progress_step(zc_progress *progress, const zc_step_report *report, double loss, double seconds);
/* Moves a terminal past the progress line. */
void zc_progress_pause(zc_progress *progress);
void zc_progress_saved(zc_progress *progress, uint64_t step);
void zc_progress_end(zc_progress *progress, uint64_t weights_hash);
