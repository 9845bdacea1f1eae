/* What rank 0 tells the user: a progress line, and one JSON line for each event. */
#pragma once

#include <stdio.h>

#include "base/status.h"

typedef struct zc_progress {
    FILE *log; /* or NULL */
    int64_t steps, timed_steps;
    double tokens_per_step;
    double typical_s, shown_at;
    bool line_is_open;
} zc_progress;

zc_status zc_progress_start(const zc_progress *progress, const int64_t *pids, int ranks, const char *monitor);
zc_status zc_progress_step(zc_progress *progress, const zc_step_report *report, double loss, double seconds);
/* Moves a terminal past the progress line. */
void zc_progress_pause(zc_progress *progress);
zc_status zc_progress_saved(const zc_progress *progress, uint64_t step);
zc_status zc_progress_end(const zc_progress *progress, uint64_t weights_hash);
