/* What a rank's threads note of their work. The supervisor and the monitor read it here, and do not ask, so that they
 * can tell of a thread that is stuck. */
#pragma once

#include <pthread.h>

#include "actors/actor.h"
#include "base/text.h"

/* The working actors by their roles, then the sequencer; a trace has four more tracks. */
enum {
    ZC_SEQUENCER_TRACK = ZC_ROLE_COUNT,
    ZC_ACTOR_TRACKS,
    ZC_CALLER_TRACK = ZC_ACTOR_TRACKS,
    ZC_STREAM_TRACK,
    ZC_UPDATE_TRACK,
    ZC_DISK_TRACK,
    ZC_TRACK_COUNT
};
typedef enum zc_awaited { ZC_AWAITS_DISK, ZC_AWAITS_VOTE, ZC_AWAITS_STREAM, ZC_AWAITED_COUNT } zc_awaited;
typedef enum zc_work_kind { ZC_GATHERS, ZC_REDUCTIONS, ZC_UPDATES, ZC_SWAPS, ZC_TRANSFERS, ZC_WORK_KINDS } zc_work_kind;
enum { ZC_JOURNAL_LINES = 6, ZC_JOURNAL_LINE = 128, ZC_STEPS_KEPT = 256, ZC_SUBJECTS_KEPT = 256 };
enum { ZC_RECOVERIES_KEPT = 32 };

/* A gather or a reduction, for an error message. */
typedef struct zc_subject {
    zc_work_kind kind;
    char unit[104]; /* empty if there is no subject */
} zc_subject;

typedef struct zc_wait_report {
    char text[384];
} zc_wait_report;

typedef struct zc_step_event {
    uint64_t step, skipped_steps, samples;
    double loss, grad_norm, lr, loss_scale, step_s;
} zc_step_event;

/* The tokens that a rank has routed to each expert in a step. */
typedef struct zc_expert_load {
    int experts;
    uint64_t tokens[ZC_MAX_EXPERTS];
} zc_expert_load;

typedef struct zc_journal {
    char lines[ZC_JOURNAL_LINES][ZC_JOURNAL_LINE]; /* a ring */
    uint64_t count;
} zc_journal;

typedef struct zc_recovery_event {
    uint64_t step, repeated_steps, ranks;
    double lost_s; /* from the end of that step to the end of the recovery */
    char cause[160];
} zc_recovery_event;

typedef struct zc_recoveries {
    uint64_t count;
    double began_at, lost_s;                      /* the first is a calendar time, or 0 if recovery is off */
    zc_recovery_event events[ZC_RECOVERIES_KEPT]; /* a ring */
} zc_recoveries;

typedef struct zc_gauges {
    int rank;
    double calendar_offset;    /* from zc_now, which nodes do not share */
    _Atomic uint64_t progress; /* turns that this rank has taken, and one for an open vote; it shows who lags */
    _Atomic uint64_t votes;
    _Atomic uint64_t group_collectives, group_bytes;
    _Atomic uint64_t collectives_queued, collectives_ended; /* gathers and reductions */
    _Atomic(const char *) waits_in;                         /* the call, while its caller waits */
    _Atomic double op_timeout_s;
    _Atomic int backlog[ZC_ACTOR_TRACKS][ZC_AWAITED_COUNT];
    _Atomic bool traces;
    _Atomic uint64_t silent; /* one more than the rank whose silence is the verdict, or 0 */
    _Atomic bool regroups;   /* this rank's loops end, but the job goes on */

    pthread_mutex_t lock; /* for the rest */
    zc_tally tallies[ZC_MAX_ENGINES][ZC_WORK_KINDS];
    int engine; /* the last that stepped, or else was made */
    zc_figures figures;
    zc_expert_load expert_load;
    zc_journal journal;
    zc_subject vote, collectives[ZC_SUBJECTS_KEPT]; /* the open one; and a ring of the last that were queued */
    zc_step_event steps[ZC_STEPS_KEPT];             /* a ring */
    uint64_t step_count;
    zc_recoveries recoveries;
    zc_text trace;
} zc_gauges;

/* Of zeroed memory. */
void zc_gauges_init(zc_gauges *gauges, int rank);
void zc_gauges_destroy(zc_gauges *gauges);
/* Forgets what was under way, while no loop runs. */
void zc_gauges_restart(zc_gauges *gauges);
void zc_gauges_set_recoveries(zc_gauges *gauges, const zc_recoveries *recoveries);
zc_recoveries zc_gauges_recoveries(zc_gauges *gauges);
/* All is zero, or not known. */
zc_figures zc_blank_figures(void);

static inline int zc_track_of(uint32_t address) {
    return address < ZC_ADDRESS_STRIDE ? ZC_SEQUENCER_TRACK : (int)(address % ZC_ADDRESS_STRIDE);
}

/* What the caller did: "acquired h.4". */
void zc_gauges_note(zc_gauges *gauges, const char *format, ...) ZC_PRINTF(2, 3);
zc_journal zc_gauges_journal(zc_gauges *gauges);
void zc_gauges_count(zc_gauges *gauges, int engine, zc_work_kind kind, zc_tally more);
/* Before a gather or a reduction is queued, within a span. Its sink counts it as ended. */
void zc_gauges_note_collective(zc_gauges *gauges, zc_work_kind kind, const char *unit);
/* With a NULL `unit`, no vote on a gather or a reduction is open. */
void zc_gauges_note_vote(zc_gauges *gauges, zc_work_kind kind, const char *unit);
/* The bytes of an OVERDUE. */
zc_wait_report zc_gauges_describe_wait(zc_gauges *gauges, const char *call, bool is_final, double seconds);
/* Adds a span's time to the tally, and the span to the trace. */
zc_span_sink zc_gauges_sink(zc_gauges *gauges, int engine, zc_work_kind kind);
/* For a new engine, or after a step of it. */
void zc_gauges_publish(zc_gauges *gauges, int engine, const zc_figures *figures, bool is_step);
/* It empties `load` for the next step. */
void zc_gauges_publish_expert_load(zc_gauges *gauges, zc_expert_load *load);
void zc_gauges_expert_load(zc_gauges *gauges, zc_expert_load *load);
/* Fills in the tallies and the actors. */
void zc_gauges_complete(zc_gauges *gauges, int engine, zc_figures *figures);
/* The last that were published. */
zc_figures zc_gauges_figures(zc_gauges *gauges);

/* Events are lines of Chrome's JSON format. The caller of the last frees them. */
void zc_gauges_start_trace(zc_gauges *gauges);
void zc_gauges_trace(zc_gauges *gauges, int track, const char *name, double start, double seconds);
zc_text zc_gauges_take_trace(zc_gauges *gauges);
