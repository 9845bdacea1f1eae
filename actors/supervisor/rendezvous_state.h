/* What a rank brings to the rendezvous, and what it leaves with. */
#pragma once

#include "actors/supervisor/membership.h"
#include "transport/address.h"
#include "transport/link.h"

typedef struct zc_rendezvous {
    const zc_world_options *place; /* with no default left but the threads; a local size of 0 is to be found */
    int launcher;                  /* a descriptor that becomes readable when it ends, or -1 */
    zc_rank_info info;             /* the caller fills in the digests, and what it has */
    zc_port_range ports;
    const zc_fault *fault; /* it ends the wait */
    /* Rank 0 calls it to fill in the ticket, once its own welcome says what nodes there are. */
    zc_status (*make_ticket)(void *context, zc_welcome *welcome);
    void *context;
    zc_welcome welcome;

    /* For each loop. The caller closes the inboxes, also on failure. */
    zc_inbox inboxes[ZC_MESHES];
    char peers[ZC_MESHES][ZC_MAX_LINKS][ZC_MAX_ENDPOINT];
} zc_rendezvous;
