/* What a rank and its launcher know of each other. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

/* The status of a rank that has saved and stopped because it was told to. It is EX_TEMPFAIL. */
enum { ZC_EXIT_PREEMPTED = 75 };

/* It names a file of the launcher's. That has the last step that ended, in 8 bytes, and then in 4 for each local
 * rank twice the joins that it has begun. A rank that waits for the others on its way to a join adds one. */
#define ZC_PROGRESS_FILE "ZEROCAST_PROGRESS_FILE"
enum { ZC_JOINS_AT = 8, ZC_RECOVERY_AT = 2048 };

/* A new rank finds the job by it: the number of ranks that the job began with, and endpoints, each after a comma. */
#define ZC_JOIN_VARIABLE "ZEROCAST_JOIN"
enum { ZC_MAX_LOCAL_RANKS = 256, ZC_MAX_JOIN = 640 };

typedef enum zc_job_state { ZC_LOSS_IS_FATAL, ZC_JOB_SHRINKS, ZC_JOB_REPLACES, ZC_JOB_HAS_FINISHED } zc_job_state;

/* In place of a member's id, which is odd. */
enum { ZC_MEMBER_HAS_LEFT = 2 };

/* The file has it at ZC_RECOVERY_AT. Ranks write its fields one by one. */
typedef struct zc_launcher_notes {
    uint64_t state;
    /* The launcher sets it when a rank has ended that it will not replace, because the job was told to stop. */
    uint64_t has_vacancy;
    /* For each local rank, the id under which it is a member of the job; and an id that the job has given up. */
    uint64_t members[ZC_MAX_LOCAL_RANKS], given_up[ZC_MAX_LOCAL_RANKS];
    char join[ZC_MAX_JOIN];
} zc_launcher_notes;

/* `file` may be -1, where there is no launcher of ours. */
zc_launcher_notes zc_launcher_read(int file);
void zc_launcher_set_state(int file, zc_job_state state);
void zc_launcher_set_vacancy(int file);
void zc_launcher_set_member(int file, int slot, uint64_t id);
void zc_launcher_set_join(int file, const char join[ZC_MAX_JOIN]);
/* It also wakes the launcher, whose process `watch` is. */
void zc_launcher_give_up(int file, int watch, int slot, uint64_t id);
