/* The NCCL transport's communicators. All that is here runs on the stream's queue. */
#pragma once

#include "gpu/stream.h"
#include "transport/comm.h"
#include "transport/nccl/library.h"

enum { ZC_NCCL_MAX_GROUPS = 32 };

typedef struct zc_nccl_group {
    zc_nccl_handle handle;
    int *members; /* NULL for the world */
    int count, me;
} zc_nccl_group;

typedef struct zc_nccl {
    zc_comm interface;
    zc_nccl_functions call;
    zc_cuda_stream *stream;
    zc_fault *fault;
    zc_nccl_group groups[ZC_NCCL_MAX_GROUPS]; /* the world first */
    int group_count;
} zc_nccl;

/* Waits until the call that gave `result` has put its work on the stream. False once the job has failed. */
bool zc_nccl_await_launch(zc_nccl *nccl, const zc_nccl_group *group, zc_nccl_result result);

void zc_nccl_run_collectives(zc_nccl *nccl, const zc_collective *collectives, size_t count);
void zc_nccl_run_transfers(zc_nccl *nccl, const zc_transfer *transfers, size_t count);
