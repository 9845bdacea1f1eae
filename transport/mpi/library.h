/* What we use of Open MPI's binary interface, libmpi.so.40. Its handles are pointers, so no header is needed. */
#pragma once

#include "base/status.h"

typedef void *zc_mpi_handle;

typedef struct zc_mpi_library {
    int (*Initialized)(int *flag), (*Finalized)(int *flag), (*Query_thread)(int *level), (*Finalize)(void);
    int (*Init_thread)(int *argc, char ***argv, int wanted, int *level);
    int (*Comm_size)(zc_mpi_handle comm, int *size);
    int (*Comm_split)(zc_mpi_handle comm, int colour, int key, zc_mpi_handle *part);
    int (*Comm_free)(zc_mpi_handle *comm);
    int (*Comm_set_errhandler)(zc_mpi_handle comm, zc_mpi_handle handler);
    int (*Error_string)(int error, char *text, int *length);
    int (*Isend)(const void *data, int count, zc_mpi_handle type, int peer, int tag, zc_mpi_handle comm,
                 zc_mpi_handle *request);
    int (*Irecv)(void *data, int count, zc_mpi_handle type, int peer, int tag, zc_mpi_handle comm,
                 zc_mpi_handle *request);
    int (*Ibcast)(void *data, int count, zc_mpi_handle type, int root, zc_mpi_handle comm, zc_mpi_handle *request);
    int (*Iallreduce)(const void *send, void *receive, int count, zc_mpi_handle type, zc_mpi_handle op,
                      zc_mpi_handle comm, zc_mpi_handle *request);
    int (*Testall)(int count, zc_mpi_handle *requests, int *done, void *statuses);
    zc_mpi_handle comm_world, errors_return, float32, float64, int64, uint8, operations[3];
} zc_mpi_library;

enum { ZC_MPI_LONGEST_ERROR = 256 };

/* Starts MPI unless the host has, and then ends it when the process exits with 0. */
zc_status zc_mpi_start(int ranks, zc_mpi_library *mpi);
