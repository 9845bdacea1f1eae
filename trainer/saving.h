/* The trainer's checkpoints: when they are made, what it adds to them, and resuming from one. */
#pragma once

#include "trainer/progress.h"
#include "trainer/training.h"

typedef struct zc_saves {
    const zc_training *training;
    zc_engine *engine;
    zc_progress *progress; /* rank 0's; NULL elsewhere */
    uint64_t seed;
    uint64_t last_step; /* that was saved or loaded */
    uint64_t reported;
} zc_saves;

/* From now on the signals that people and schedulers send, and a closed pipe, only ask for a stop, unless they are
 * ignored. */
void zc_saves_catch_signals(bool only_notices);
/* A notice is a scheduler's signal, with which one rank may be asked to go. */
typedef enum zc_stop { ZC_NO_STOP, ZC_NOTICE, ZC_FULL_STOP } zc_stop;
zc_stop zc_saves_wanted_stop(void);

/* Takes the checkpoint's seed, unless the user gave one. */
zc_status zc_saves_resume(zc_saves *saves);
/* Saves if that is due. After the last step it also waits for the disk. */
zc_status zc_saves_after_step(zc_saves *saves, uint64_t step, bool is_last);
/* Collective. If any rank has failed, all get ZC_ERR_INPUT with its sentence. */
zc_status zc_share_failure(zc_world *world, int rank, zc_status own);
/* Collective. So that a folder which the nodes do not share is refused before any training. */
zc_status zc_saves_check_folder(const char *folder, zc_world *world, int rank);
