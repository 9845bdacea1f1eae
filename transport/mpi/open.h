/* The transport between CPU ranks on several nodes: Open MPI, which is loaded at run time. */
#pragma once

#include "transport/comm.h"

/* Whether a launcher or the host has made this process one of an MPI job. */
bool zc_mpi_is_launched(void);
/* Collective, and it blocks. Runs of `node_size` ranks use shared memory among themselves. */
zc_status zc_mpi_open(int rank, int ranks, int node_size, zc_device *cpu, zc_comm **comm);
