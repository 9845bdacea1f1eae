/* The MPI transport's state. All that is here runs on the stream's queue, or before there is any work for it. */
#pragma once

#include "transport/mpi/library.h"
#include "transport/shm/board.h"

/* MPI's counts have 31 bits, so longer data goes in pieces. */
enum { ZC_MPI_MAX_GROUPS = 32, ZC_MPI_PIECE_BYTES = 1 << 30, ZC_MPI_WIDENED = 1 << 18 };

typedef struct zc_mpi_group {
    zc_mpi_handle handle;
    int *members; /* NULL for the world */
    int count, me;
} zc_mpi_group;

typedef struct zc_mpi {
    zc_comm interface;
    zc_mpi_library call;
    zc_device *cpu;
    zc_comm *node; /* shared memory, or NULL */
    int node_size;
    zc_mpi_group groups[ZC_MPI_MAX_GROUPS]; /* the world first */
    int group_count;
    zc_mpi_handle *requests;
    size_t request_count, request_room;
    const void **sources; /* room for a pointer to each rank's part */
    float widened[ZC_MPI_WIDENED];
} zc_mpi;

/* Raises the fault on an error. False once the fault is raised, whoever raised it. */
bool zc_mpi_check(const zc_mpi *mpi, int error);
/* Starts a send or a receive of bytes; `peer` is a rank of the world. */
void zc_mpi_post(zc_mpi *mpi, bool is_send, int peer, const void *data, size_t bytes);
/* Waits for all that has been started. False once the job has failed. */
bool zc_mpi_settle(zc_mpi *mpi);

void zc_mpi_run_collective(zc_mpi *mpi, const zc_collective *collective);
void zc_mpi_run_transfers(zc_mpi *mpi, zc_transfer *transfers, size_t count);
