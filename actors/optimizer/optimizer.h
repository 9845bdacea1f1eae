/* The optimizer judges a window's gradients, and updates this rank's master weights and state in one pass. It keeps the
 * schedule and the loss scale. As in PyTorch, a tensor that no rank gave a gradient stands still. */
#pragma once

#include "actors/context.h"
#include "actors/optimizer/progress.h"

/* The caller's side lends it from END_WINDOW until DONE. The update may go on after that. */
typedef struct zc_step_request {
    zc_event after;              /* the caller reads no old weight later */
    const uint8_t *has_gradient; /* for each tensor, from any rank */
    int64_t divisor;             /* of the gradients, besides the loss scale */
    zc_progress *progress;       /* gets a copy of the optimizer's */
    bool progress_is_edited;     /* and first replaces that */
    int64_t loss[ZC_LOSS_WORDS]; /* replaced by their sums over the ranks */
    /* Results. */
    zc_verdict verdict;
    double update_began;
} zc_step_request;

zc_status zc_optimizer_new(const zc_context *context, zc_actor **actor);
