/* Starts the ranks of a job on this node, and sees that none outlives it. */
#pragma once

enum { ZC_MAX_LOCAL_RANKS = 256 };

/* Each rank is a forked process that finds its place in the environment, and exits with what `rank_main`
 * returns. The result is the job's exit status. Call it while this process has one thread, and has not started CUDA. */
int zc_launch(int ranks, int (*rank_main)(void *context), void *context);
