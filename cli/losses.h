/* What the end of a rank means for its launcher, in a job that recovers. */
#pragma once

#include "base/launcher.h"

typedef struct zc_losses {
    bool has_any, has_failures, has_finished;
    int failed_starts[ZC_MAX_LOCAL_RANKS]; /* in a row, of new ranks that never joined */
    double given_up_at[ZC_MAX_LOCAL_RANKS];
} zc_losses;

typedef enum zc_end {
    ZC_END_COUNTS, /* as it would without recovery */
    ZC_RANK_IS_LOST,
    ZC_RANK_HAS_LEFT,
    ZC_RANK_IS_DONE
} zc_end;

/* `outcome` is from waitpid. */
zc_end zc_losses_judge(zc_losses *losses, const zc_launcher_notes *notes, int rank, int outcome);
/* When a running rank is to be killed, on the clock of zc_now; infinity if never. */
double zc_losses_end_due(zc_losses *losses, const zc_launcher_notes *notes, int rank, bool is_stopped);
/* The launcher's exit status, once all ranks have ended and none of those ends has counted. */
int zc_losses_status(const zc_losses *losses);
