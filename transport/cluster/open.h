/* The transport of CPU ranks on several nodes: shared memory within each, and a network library between them. */
#pragma once

#include "transport/comm.h"
#include "transport/p2p.h"

/* Runs of `node_size` ranks use shared memory among themselves. */
zc_status zc_cluster_new(int rank, int ranks, int node_size, zc_device *cpu, zc_comm **comm);
/* Collective, and it takes over `network`. The transport can be used once the stream has passed. */
void zc_cluster_start(zc_comm *comm, zc_stream *stream, zc_p2p *network);
