#include "cli/ranks.h"

#include <math.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/launcher.h"
#include "base/machine.h"
#include "base/numbers.h"
#include "base/text.h"
#include "cli/cli.h"
#include "cli/witness.h"

/* Seconds that ranks get to end by themselves and say why, and then to obey SIGTERM. */
#define GRACE_S 2.0
/* Seconds that they get after the user's signal, for a last checkpoint. A second signal cuts that short. */
#define SIGNALLED_GRACE_S 600.0
/* Seconds that they get to exit once that checkpoint is saved. */
#define SAVED_GRACE_S 30.0
/* A signal that comes again within this time is the same one: timeout(1) signals its child, and then its group. */
#define ECHO_S 1.0
#define SILENCE_S 10.0

enum { DELIVERY_US = 100000, POLL_NS = 50000000 };

sigset_t zc_ranks_signals(void) {
    static const int passed_on[] = {SIGINT, SIGTERM, SIGHUP, SIGUSR1, SIGUSR2};
    sigset_t signals;
    sigemptyset(&signals);
    sigaddset(&signals, SIGCHLD);
    for (size_t i = 0; i < ZC_COUNT_OF(passed_on); i++) {
        struct sigaction action;
        if (sigaction(passed_on[i], NULL, &action) == 0 && action.sa_handler != SIG_IGN)
            sigaddset(&signals, passed_on[i]);
    }
    return signals;
}

void zc_ranks_fail(zc_local_ranks *ranks, int status, int next_signal) {
    if (ranks->status)
        return;
    ranks->status = status;
    ranks->deadline = zc_now() + (status == ZC_EXIT_PREEMPTED ? SAVED_GRACE_S : GRACE_S);
    ranks->next_signal = next_signal;
}

/* Under recovery a rank's end is not the job's. */
static bool absorb_end(zc_local_ranks *ranks, int rank, int outcome) {
    zc_launcher_notes notes = zc_launcher_read(ranks->progress);
    zc_end end = ranks->status ? ZC_END_COUNTS : zc_losses_judge(&ranks->losses, &notes, rank, outcome);
    if (end == ZC_END_COUNTS)
        return false;
    if (end == ZC_RANK_IS_LOST)
        zc_log(WIFSIGNALED(outcome) ? "rank %d (process %d) was ended by signal %d"
                                    : "rank %d (process %d) exited with status %d",
               ranks->first + rank, ranks->pids[rank], WIFSIGNALED(outcome) ? WTERMSIG(outcome) : WEXITSTATUS(outcome));
    zc_launcher_set_member(ranks->progress, rank, 0);
    bool has_members = ranks->has_other_nodes;
    for (int other = 0; other < ranks->count; other++)
        has_members |= other != rank && ranks->pids[other] > 0 && notes.members[other] % 2;
    bool replaces = end != ZC_RANK_IS_DONE && notes.state == ZC_JOB_REPLACES && has_members;
    ranks->pids[rank] = replaces ? ranks->start(ranks->context, rank, notes.join) : 0;
    ranks->running -= ranks->pids[rank] <= 0;
    return true;
}

static void note_end(zc_local_ranks *ranks, int rank, int outcome) {
    if (absorb_end(ranks, rank, outcome))
        return;
    bool is_news = WIFSIGNALED(outcome) && ranks->next_signal != SIGKILL;
    int code = WIFEXITED(outcome) ? WEXITSTATUS(outcome) : ZC_EXIT_FAILED;
    bool speaks_for_itself = code == ZC_EXIT_BAD_INPUT || code == ZC_EXIT_PREEMPTED;
    ranks->killer = is_news && !ranks->killer ? WTERMSIG(outcome) : ranks->killer;
    if (is_news)
        zc_log("rank %d (process %d) was ended by signal %d (%s)", ranks->first + rank, ranks->pids[rank],
               WTERMSIG(outcome), strsignal(WTERMSIG(outcome)));
    else if (code && !speaks_for_itself && !ranks->status)
        zc_log("rank %d (process %d) exited with status %d", ranks->first + rank, ranks->pids[rank], code);
    if (code)
        zc_ranks_fail(ranks, speaks_for_itself ? code : ZC_EXIT_FAILED, SIGTERM);
    if (code == ZC_EXIT_PREEMPTED && ranks->interrupted_by)
        ranks->status = code;
    /* With other nodes, the signal may be for this one alone, and new ranks may come from elsewhere. */
    if (ranks->interrupted_by && !ranks->has_other_nodes)
        zc_launcher_set_vacancy(ranks->progress);
    ranks->pids[rank] = 0;
    ranks->running--;
}

static void reap(zc_local_ranks *ranks) {
    for (int rank = 0, outcome; rank < ranks->count; rank++) {
        if (ranks->pids[rank] <= 0 || waitpid(ranks->pids[rank], &outcome, WNOHANG | WUNTRACED | WCONTINUED) <= 0)
            continue;
        ranks->is_stopped[rank] = WIFSTOPPED(outcome);
        if (!WIFSTOPPED(outcome) && !WIFCONTINUED(outcome))
            note_end(ranks, rank, outcome);
    }
}

static void signal_all(const zc_local_ranks *ranks, int signal, bool spares_own_group) {
    for (int rank = 0; rank < ranks->count; rank++)
        if (ranks->pids[rank] > 0 && !(spares_own_group && getpgid(ranks->pids[rank]) == getpgrp()))
            kill(ranks->pids[rank], signal);
}

/* SIGUSR1 and SIGUSR2 mean what the program makes of them, so they set no deadline. */
static void take_signal(zc_local_ranks *ranks, int signal) {
    bool is_echo = signal == ranks->last_signal && zc_now() < ranks->last_signal_at + ECHO_S;
    usleep(DELIVERY_US);
    bool ranks_have_it = zc_witness_has_got(ranks->witness, signal);
    if (ranks_have_it) {
        zc_witness_stop(ranks->witness);
        ranks->witness = zc_witness_start();
    }
    if (is_echo)
        return;
    ranks->last_signal = signal;
    ranks->last_signal_at = zc_now();
    signal_all(ranks, signal, ranks_have_it);
    if (signal == SIGUSR1 || signal == SIGUSR2)
        return;
    /* A closed terminal sends SIGHUP more than once, and no one is there to insist. */
    if (signal == SIGHUP && ranks->interrupted_by)
        return;
    bool is_first = !ranks->status;
    ranks->interrupted_by = signal;
    zc_ranks_fail(ranks, ZC_EXIT_FAILED, SIGKILL);
    ranks->deadline = is_first ? zc_now() + SIGNALLED_GRACE_S : fmin(ranks->deadline, zc_now() + GRACE_S);
    ranks->speaks_at = is_first ? zc_now() + SILENCE_S : 0;
}

/* After a signal a stopped rank gets one chance to run, since the others cannot save without it. */
static void end_stopped_ones(zc_local_ranks *ranks) {
    for (int rank = 0; rank < ranks->count; rank++) {
        if (ranks->pids[rank] <= 0 || !ranks->is_stopped[rank])
            continue;
        bool continues = ranks->interrupted_by && !ranks->was_continued[rank];
        if (ranks->interrupted_by)
            zc_log("rank %d (process %d) is stopped, and gets %s", ranks->first + rank, ranks->pids[rank],
                   continues ? "SIGCONT so that it can end" : "SIGKILL");
        kill(ranks->pids[rank], continues ? SIGCONT : SIGKILL);
        ranks->is_stopped[rank] = false;
        ranks->was_continued[rank] = true;
    }
}

/* A rank that has begun more joins than one that is gone can never end the last of them. */
static void check_no_one_waits_to_join(zc_local_ranks *ranks) {
    uint32_t joins[ZC_MAX_LOCAL_RANKS] = {0};
    int gone = -1, waiting = -1;
    if (ranks->status || ranks->losses.has_any || pread(ranks->progress, joins, sizeof joins, ZC_JOINS_AT) <= 0)
        return;
    for (int rank = 0; rank < ranks->count; rank++) {
        if (ranks->pids[rank] <= 0 && (gone < 0 || joins[rank] < joins[gone]))
            gone = rank;
        if (ranks->pids[rank] > 0 && (waiting < 0 || joins[rank] > joins[waiting]))
            waiting = rank;
    }
    if (gone < 0 || waiting < 0 || joins[waiting] <= joins[gone])
        return;
    zc_log("rank %d has exited, and rank %d waits for it to join", ranks->first + gone, ranks->first + waiting);
    zc_ranks_fail(ranks, ZC_EXIT_FAILED, SIGTERM);
    ranks->deadline = zc_now();
}

static void name_the_awaited(zc_local_ranks *ranks) {
    int rank = 0;
    while (ranks->pids[rank] <= 0)
        rank++;
    zc_log("waiting up to %.0f s for rank %d (process %d)%s to end; a second signal cuts that short",
           ranks->deadline - zc_now(), ranks->first + rank, ranks->pids[rank], ranks->running > 1 ? " and others" : "");
    ranks->speaks_at = 0;
}

/* Those that the job has given up or has no more use for. True if it may soon have to look again. */
static bool end_useless_ones(zc_local_ranks *ranks) {
    zc_launcher_notes notes = zc_launcher_read(ranks->progress);
    bool any_works = false, any_is_due = false;
    for (int rank = 0; rank < ranks->count; rank++)
        any_works |= ranks->pids[rank] > 0 && !ranks->is_stopped[rank];
    for (int rank = 0; !ranks->status && rank < ranks->count; rank++) {
        bool is_stopped = ranks->is_stopped[rank];
        double due = ranks->pids[rank] > 0 ? zc_losses_end_due(&ranks->losses, &notes, rank, is_stopped) : INFINITY;
        if (ranks->pids[rank] > 0 && is_stopped && !any_works && ranks->losses.has_failures && !ranks->has_other_nodes)
            due = 0;
        if (due <= zc_now())
            kill(ranks->pids[rank], SIGKILL);
        any_is_due |= isfinite(due);
    }
    return any_is_due;
}

void zc_ranks_supervise(zc_local_ranks *ranks, const sigset_t *signals) {
    ranks->witness = zc_witness_start();
    for (bool polls = false; ranks->running;) {
        polls |= ranks->status || ranks->running < ranks->count;
        int signal = sigtimedwait(signals, NULL, polls ? &(struct timespec){0, POLL_NS} : NULL);
        if (signal > 0 && signal != SIGCHLD)
            take_signal(ranks, signal);
        reap(ranks);
        polls = end_useless_ones(ranks);
        check_no_one_waits_to_join(ranks);
        if (ranks->status)
            end_stopped_ones(ranks);
        if (ranks->running && ranks->speaks_at && zc_now() > ranks->speaks_at)
            name_the_awaited(ranks);
        if (ranks->status && zc_now() > ranks->deadline) {
            signal_all(ranks, ranks->next_signal, false);
            ranks->next_signal = SIGKILL;
            ranks->deadline = zc_now() + GRACE_S;
        }
    }
    zc_witness_stop(ranks->witness);
    ranks->status = ranks->status ? ranks->status : zc_losses_status(&ranks->losses);
}
