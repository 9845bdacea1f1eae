/* A *view* lists the members of a job in rank order. Each recovery replaces it by one with a higher epoch. */
#pragma once

#include "conf/settings.h"

enum { ZC_MAX_VIEW = 4096, ZC_MEMBER_ENDPOINT = 72 };

/* It travels as it is, so any bits are a value of each field. */
typedef struct zc_member {
    uint64_t id;       /* random; 0 is a vacancy */
    uint64_t since;    /* the epoch of its first view. The earliest member leads a change */
    uint64_t node;     /* ranks that may be lost together have the same */
    uint64_t machine;  /* those that can see each other's processes have the same */
    uint64_t launcher; /* likewise for those that one launcher has started */
    int64_t pid;
    int32_t slot;         /* its local rank under that launcher */
    int32_t meeting_port; /* at which the others meet it, should it become rank 0 */
    int32_t is_new;       /* it has not yet run in a view */
    int32_t unused;
    char endpoint[ZC_MEMBER_ENDPOINT];
} zc_member;

typedef struct zc_view {
    uint64_t epoch, id;
    uint64_t tag; /* ends the name of the monitor's usual endpoint, whichever rank has that */
    int32_t size, stages;
    /* Since the last view that ran: members that were dropped for silence, and so may live on, and those that have
     * ended or left. */
    int32_t silent, ended;
    zc_member members[];
} zc_view;

/* What is fixed for a job. */
typedef struct zc_view_rules {
    zc_recovery_mode mode;
    int first_size, first_stages;
    bool keeps_place;
    int inner_ranks, expert_ranks; /* of a tensor and sequence group together, and of an expert group */
} zc_view_rules;

typedef enum zc_presence { ZC_UNHEARD, ZC_COMING, ZC_READY, ZC_LEAVING, ZC_SILENT, ZC_ENDED } zc_presence;

/* A process that waits to join. */
typedef struct zc_applicant {
    zc_member member;
    int rank;   /* whose part of the model it has made, in a job of the first size */
    int cohort; /* how many of its node have been started with it */
    double silence, waited;
} zc_applicant;

static inline size_t zc_view_bytes(int size) {
    return sizeof(zc_view) + (size_t)size * sizeof(zc_member);
}

/* Both give NULL if memory has run out. Views are freed with free. */
zc_view *zc_view_new(int size);
zc_view *zc_view_copy(const zc_view *view);
/* The member's rank, or -1. */
int zc_view_find(const zc_view *view, uint64_t id);
bool zc_view_is_later(const zc_view *view, uint64_t epoch, uint64_t id);
/* For each rank, the one on the next node that keeps the mirror of its image; -1 where there is one node. */
void zc_view_guardians(const zc_view *view, int *guardians);

/* The view that follows, but for its epoch, id and counts. `presences` has none that is unheard or coming. A member
 * that wants to leave stays if the job needs it, or the images that it has. */
zc_status zc_view_choose(const zc_view *view, const zc_view_rules *rules, const zc_presence *presences,
                         const zc_applicant *applicants, int applicant_count, zc_view **next);
