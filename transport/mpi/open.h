/* MPI as the cluster transport's network. It is loaded at run time, and never linked. */
#pragma once

#include "transport/p2p.h"

/* Whether a launcher or the caller has made this process one of an MPI job. */
bool zc_mpi_is_launched(void);
/* Whether that job's ranks are this job's. Those of torchrun within mpirun are not. */
bool zc_mpi_is_this_job(int ranks);
/* Loads the job's MPI, and waits for no peer. */
zc_status zc_mpi_load(int ranks);
/* Collective, and it blocks. It starts MPI unless the caller has, and then ends it when the process exits with 0. */
zc_status zc_mpi_open(int rank, int ranks, zc_fault *fault, zc_p2p **p2p);
