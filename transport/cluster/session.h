/* The cluster transport's state. All that is here runs on the stream's queue. */
#pragma once

#include "transport/cluster/open.h"
#include "transport/shm/board.h"

typedef struct zc_cluster {
    zc_comm interface;
    char name[32];
    zc_device *cpu;
    zc_p2p *network;
    zc_comm *node; /* shared memory, or NULL */
    int node_size;
    zc_transfer local[2 * ZC_SHM_MAX_RANKS]; /* what a collective has posted within the node */
    size_t local_count;
    const void **sources; /* room for a pointer to each rank's part */
    char *parts, *totals; /* of an all-reduce; each has `room` bytes */
    size_t room;
} zc_cluster;

void zc_cluster_run_collective(zc_cluster *cluster, const zc_collective *collective);
void zc_cluster_run_transfers(zc_cluster *cluster, zc_transfer *transfers, size_t count);
