/* The part of an update in which whole tensors go to their owners and come back; plan/assignments.h has who owns what.
 * Muon's directions come from the sums, and go back there. The caller's optimizer gets the sums and the master weights,
 * and what it makes of those goes back. */
#pragma once

#include "actors/swapper/staging.h"
#include "plan/assignments.h"

/* One of the two sets of buffers, and the round that is using it. */
typedef struct zc_round {
    const zc_assignment *first, *end;
    bool is_with_caller;
    zc_event worked;
    zc_owned_tensor *owned; /* lent to the caller */
} zc_round;

typedef struct zc_rounds {
    const zc_actor *actor;
    const zc_context *context;
    const zc_update_span *rules; /* for each tensor; `updates` is 0 if it stands still */
    bool has_gradients;
    zc_round sets[2];
    int sent, returned; /* rounds */
    enum { ZC_ROUNDS_IDLE, ZC_ROUNDS_PACKING, ZC_ROUNDS_WITH_CALLER, ZC_ROUNDS_UNPACKING } waits_in;
    zc_event copied;
    zc_copy *copies; /* lent to the swapper */
    zc_transfer *transfers;
    size_t transfer_count;
} zc_rounds;

zc_status zc_rounds_init(zc_rounds *rounds, const zc_actor *actor, const zc_context *context,
                         const zc_update_span *rules);
void zc_rounds_free(zc_rounds *rounds);
/* Both return true once all the work is queued, so that later kernels follow it. Until then, pass each answer from the
 * swapper or the caller to zc_rounds_continue. */
bool zc_rounds_start(zc_rounds *rounds, bool has_gradients, zc_event after);
bool zc_rounds_continue(zc_rounds *rounds, const zc_message *answer);
