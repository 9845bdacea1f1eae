/* How the ranks that are left agree on the next view. It is a state machine without threads, sockets or a clock.
 *
 * Each member reports to the earliest one that it does not take for lost, the *leader*. Once that has heard from all or
 * given them up, it chooses the next view and answers with it. Every answer says which view its sender has, so whoever
 * has missed one catches up, and a rank that was given up learns it. While the ranks form their new world they go on
 * reporting, and a further loss begins the next change.
 *
 * Ranks that are only silent may be going on by themselves, so a view needs half of the ranks that are not known to
 * have ended. A rank that was itself suspended cannot know what happened meanwhile, and counts only towards a true
 * majority. */
#pragma once

#include "actors/recovery/view.h"

typedef enum zc_view_phase {
    ZC_RUNNING,
    ZC_CHANGING,
    ZC_FORMING,
    ZC_DISMISSED, /* the job goes on without this rank, which it has let go */
    ZC_FAILED
} zc_view_phase;

/* A question asks for the briefing, and is no part of a change. */
typedef enum zc_view_word { ZC_REPORT, ZC_ANSWER, ZC_DISMISSAL, ZC_REFUSAL, ZC_QUESTION } zc_view_word;

#define ZC_NOBODY_ANSWERS "no rank of the job answers: it has ended, or has another ZEROCAST_JOB_KEY"

/* What a joiner must have in common with the job. The version comes first in every release. */
typedef struct zc_credentials {
    char version[32];
    uint64_t secret; /* a digest of the job's key, or 0 */
    uint64_t config, model, has_gpu;
} zc_credentials;

/* It travels as it is, followed by the sender's view if the other side lacks that. */
typedef struct zc_view_message {
    zc_credentials credentials;
    uint32_t word, phase, presence, was_suspended;
    uint32_t status;      /* of a refusal */
    int32_t rank, cohort; /* of an applicant */
    int32_t is_leading;
    uint64_t epoch, view_id;
    zc_member sender;
    char sentence[256];
} zc_view_message;

typedef struct zc_view_post zc_view_post;
struct zc_view_post {
    /* An answer goes back the way that the member's last report came. Either may be lost. `view` may be NULL. */
    void (*send)(zc_view_post *post, const zc_member *to, const zc_view_message *message, const zc_view *view);
    /* True only if the member's process is known to be gone. */
    bool (*has_ended)(zc_view_post *post, const zc_member *member);
    uint64_t (*draw_id)(zc_view_post *post);
};

typedef struct zc_view_change {
    zc_view_post *post;
    /* Its owner sets these, and may change them at any time. */
    zc_member self;
    zc_view_rules rules;
    zc_credentials credentials;
    double timeout_s, op_timeout_s;
    int first_rank, cohort; /* as an applicant */
    bool wants_to_leave, was_suspended;

    zc_view_phase phase;
    zc_view *view;
    bool is_ready;
    bool wants_growth; /* on a leader: applicants wait who would make the job larger */
    zc_status failure;
    char sentence[256]; /* why it has failed, or why this change began */

    uint64_t run_epoch; /* of the last view that this rank has run in */
    struct zc_standing *standings;
    zc_applicant *applicants;
    int applicant_count;
    double since_report, waited;
    int called_on; /* the member that this rank, as leader, has last written to */
    bool has_asked_again;
} zc_view_change;

/* Takes the first view over. For an applicant it lists some members, under epoch 0 and with any ids. */
zc_status zc_view_change_start(zc_view_change *change, zc_view *view);
void zc_view_change_free(zc_view_change *change);

/* This rank's world has failed. `silent_rank` is one that has been silent for the whole timeout already, or -1. */
void zc_view_change_begin(zc_view_change *change, int silent_rank);
/* Its caller has left that world, and waits for ZC_FORMING. */
void zc_view_change_get_ready(zc_view_change *change);
/* The world of the view stands. */
void zc_view_change_run(zc_view_change *change);
void zc_view_change_fail(zc_view_change *change, zc_status status, const char *format, ...) ZC_PRINTF(3, 4);
void zc_view_change_hear(zc_view_change *change, const zc_view_message *message, const zc_view *view);
void zc_view_change_tick(zc_view_change *change, double seconds);
