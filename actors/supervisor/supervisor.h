/* The supervisor watches this rank's neighbours, and gives all ranks one verdict when the job fails. */
#pragma once

#include "actors/monitor/gauges.h"
#include "actors/supervisor/membership.h"
#include "base/fault.h"

typedef struct zc_supervisor_options {
    int rank, ranks;
    const zc_welcome *welcome; /* it is copied */
    int launcher;              /* a descriptor from zc_process_watch, or -1; it stays the caller's */
    double timeout_s;
    zc_fault *fault;
    zc_gauges *gauges;
} zc_supervisor_options;

/* It begins its work on START. */
zc_status zc_supervisor_new(const zc_supervisor_options *options, zc_actor **actor);
