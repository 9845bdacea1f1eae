#include "cli/losses.h"

#include <math.h>
#include <sys/wait.h>

#include "base/machine.h"
#include "cli/cli.h"

enum { MOST_FAILED_STARTS = 5 };
/* Seconds in which a rank that the job has let go says so. One that does not is frozen. */
#define PARTING_S 2.0

zc_end zc_losses_judge(zc_losses *losses, const zc_launcher_notes *notes, int rank, int outcome) {
    uint64_t member = notes->members[rank];
    bool has_left = member == ZC_MEMBER_HAS_LEFT, succeeded = WIFEXITED(outcome) && !WEXITSTATUS(outcome);
    if (notes->state == ZC_LOSS_IS_FATAL)
        return ZC_END_COUNTS;
    losses->has_finished |= notes->state == ZC_JOB_HAS_FINISHED || (succeeded && member && !has_left);
    losses->failed_starts[rank] = member ? 0 : losses->failed_starts[rank] + 1;
    losses->given_up_at[rank] = 0;
    losses->has_any = true;
    if (losses->has_finished)
        return succeeded || WIFSIGNALED(outcome) || !member || has_left ? ZC_RANK_IS_DONE : ZC_END_COUNTS;
    losses->has_failures |= !has_left;
    return has_left                                           ? ZC_RANK_HAS_LEFT
           : losses->failed_starts[rank] < MOST_FAILED_STARTS ? ZC_RANK_IS_LOST
                                                              : ZC_END_COUNTS;
}

double zc_losses_end_due(zc_losses *losses, const zc_launcher_notes *notes, int rank, bool is_stopped) {
    uint64_t member = notes->members[rank];
    if (losses->has_finished && (!member || is_stopped))
        return 0;
    if (!member || notes->given_up[rank] != member)
        return INFINITY;
    losses->given_up_at[rank] = losses->given_up_at[rank] ? losses->given_up_at[rank] : zc_now();
    return is_stopped ? 0 : losses->given_up_at[rank] + PARTING_S;
}

int zc_losses_status(const zc_losses *losses) {
    if (!losses->has_any || losses->has_finished)
        return 0;
    return losses->has_failures ? ZC_EXIT_FAILED : ZC_EXIT_PREEMPTED;
}
