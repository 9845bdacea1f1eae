/* MPIs differ in their binary interfaces, so p2p.c is compiled once for each mpi.h that the build finds. */
#pragma once

#include "transport/p2p.h"

/* `library` is from dlopen. */
typedef struct zc_mpi_build {
    /* The ranks of the MPI that this process has started, or 0. */
    int (*started_ranks)(void *library);
    zc_status (*open)(void *library, int rank, int ranks, zc_fault *fault, zc_p2p **p2p);
} zc_mpi_build;

extern const zc_mpi_build zc_open_mpi, zc_mpich;
