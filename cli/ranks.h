/* Watches the ranks that the launcher has started, passes signals on to them, and ends them when the job fails. */
#pragma once

#include <signal.h>
#include <stdbool.h>

#include "cli/losses.h"

typedef struct zc_local_ranks {
    int count, first, running;
    int progress; /* the file of base/launcher.h */
    pid_t pids[ZC_MAX_LOCAL_RANKS], witness;
    bool is_stopped[ZC_MAX_LOCAL_RANKS], was_continued[ZC_MAX_LOCAL_RANKS];
    int status, interrupted_by;
    int killer;      /* the signal that ended the first rank to fail, or 0 */
    double deadline; /* for `next_signal`; 0 while all is well */
    int next_signal, last_signal;
    double last_signal_at, speaks_at;
    zc_losses losses;
    /* Starts a rank anew, for the job that `join` names. Negative if it cannot. */
    pid_t (*start)(const void *context, int rank, const char *join);
    const void *context;
    bool has_other_nodes;
} zc_local_ranks;

/* SIGCHLD, and those that are passed on. One that the user's shell ignores, as under nohup, stays ignored. */
sigset_t zc_ranks_signals(void);
/* Unless they have failed already, they get a moment to end by themselves, and then `next_signal`. */
void zc_ranks_fail(zc_local_ranks *ranks, int status, int next_signal);
/* Until all have ended. The signals must be blocked. */
void zc_ranks_supervise(zc_local_ranks *ranks, const sigset_t *signals);
