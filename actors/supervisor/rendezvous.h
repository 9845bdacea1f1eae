/* The supervisor's first job, done before any loop runs: all ranks meet at rank 0's address. */
#pragma once

#include "transport/channel.h"
#include "transport/comm.h"

enum { ZC_MAX_RANKS = 256 };

typedef struct zc_rendezvous {
    const zc_world_options *place; /* with nothing left at its default */
    int launcher;                  /* a descriptor that becomes readable when it ends, or -1 */
    bool has_gpu;
    uint64_t job_name;
    struct {
        zc_ticket ticket; /* given by rank 0, and learnt by the others */
        int64_t pids[ZC_MAX_RANKS];
    } roll;
} zc_rendezvous;

/* Ranks must arrive with one `network->key`, and leave with a new and secret one. */
zc_status zc_rendezvous_run(zc_rendezvous *meeting, zc_network *network);
