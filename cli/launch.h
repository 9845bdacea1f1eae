/* Starts the ranks of a job on this node, and sees that none outlives it. */
#pragma once

#include <stdint.h>

#include "cli/ranks.h"

typedef struct zc_launch_plan {
    int64_t ranks, max_restarts;
    int64_t nodes, node; /* with fewer than 2, the job has this node alone */
    /* Only where the nodes differ in size: the ranks of all, and of those before this one. */
    int64_t uneven_size, uneven_first;
    const char *join; /* the running job that these ranks are for, or NULL */
} zc_launch_plan;

/* Each rank is a forked process that finds its place in the environment, and exits with what `rank_main`
 * returns. The result is the job's exit status, and signals stay blocked. Call it while this process has one thread,
 * and has not started CUDA. */
int zc_launch(const zc_launch_plan *plan, int (*rank_main)(void *context), void *context);

#define ZC_JOIN_FLAG(plan)                                                                              \
    {                                                                                                   \
        "--join", "JOB", "starts new ranks for a running job with zerocast.recovery, which prints JOB", \
            .text = &(plan).join                                                                        \
    }

#define ZC_RESTARTS_FLAG(plan)                                                                                        \
    {                                                                                                                 \
        "--max-restarts", "N", "times to start the job again after a failure (0)", .number = &(plan).max_restarts, 0, \
                                                                                   INT32_MAX                          \
    }
