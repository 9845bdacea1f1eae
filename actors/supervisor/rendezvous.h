/* The supervisor's first job, done before any loop runs: all ranks meet at rank 0's address. */
#pragma once

#include "actors/supervisor/roll.h"
#include "transport/channel.h"

typedef struct zc_rendezvous {
    const zc_world_options *place; /* with nothing left at its default */
    int launcher;                  /* a descriptor that becomes readable when it ends, or -1 */
    zc_card card;                  /* the caller fills in the digests, and what it has */
    zc_welcome welcome;            /* rank 0 brings the ticket */

    /* For each loop. The caller closes the inboxes, also on failure. */
    zc_channel *inboxes[ZC_MESHES];
    char peers[ZC_MESHES][ZC_MAX_LINKS][ZC_MAX_ENDPOINT];
} zc_rendezvous;

/* Ranks leave with a new and secret `network->key`. */
zc_status zc_rendezvous_run(zc_rendezvous *meeting, zc_network *network);
