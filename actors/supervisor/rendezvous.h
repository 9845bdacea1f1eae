/* The supervisor's first job, done before any loop runs: all ranks meet at rank 0's address. */
#pragma once

#include "transport/channel.h"
#include "transport/shm/shm.h"

typedef struct zc_rendezvous {
    const zc_world_options *place; /* with nothing left at its default */
    int launcher;                  /* a descriptor that becomes readable when it ends, or -1 */
    zc_region_ticket board;        /* given by rank 0, and learnt by the others */
    uint64_t job_name;
    int64_t pids[ZC_SHM_MAX_RANKS];
} zc_rendezvous;

/* Ranks must arrive with one `network->key`, and leave with a new and secret one. */
zc_status zc_rendezvous_run(zc_rendezvous *meeting, zc_network *network);
