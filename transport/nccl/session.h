/* The NCCL transport's communicators. All that is here runs on the stream's queue. */
#pragma once

#include <string.h>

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
    const char *advice; /* for an error of NCCL's in what is under way */
} zc_nccl;

/* NULL, and the fault is raised, if it was never formed. */
static inline const zc_nccl_group *zc_nccl_find_group(const zc_nccl *nccl, zc_ranks ranks) {
    static const zc_nccl_group alone = {.count = 1};
    if (ranks.count <= 1)
        return ranks.count ? &alone : &nccl->groups[0];
    for (const zc_nccl_group *group = nccl->groups + 1; group < nccl->groups + nccl->group_count; group++)
        if (group->count == ranks.count &&
            memcmp(group->members, ranks.members, (size_t)ranks.count * sizeof(int)) == 0)
            return group;
    zc_fault_raise(nccl->fault, ZC_ERR_USAGE, "rank %d began a collective in a group that was never formed",
                   nccl->interface.rank);
    return NULL;
}

static inline zc_nccl_result zc_nccl_first_error(zc_nccl_result earlier, zc_nccl_result later) {
    return earlier == ZC_NCCL_SUCCESS || earlier == ZC_NCCL_IN_PROGRESS ? later : earlier;
}

/* Waits until the call that gave `result` has put its work on the stream. False once the job has failed. */
bool zc_nccl_await_launch(zc_nccl *nccl, const zc_nccl_group *group, zc_nccl_result result);

void zc_nccl_run_collectives(zc_nccl *nccl, const zc_collective *collectives, size_t count);
void zc_nccl_run_transfers(zc_nccl *nccl, const zc_transfer *transfers, size_t count);

void zc_nccl_open_window(zc_nccl *nccl, zc_window *window);
void zc_nccl_close_window(zc_nccl *nccl, zc_window *window);
/* One launch for each time that they fill the window, which they all have in common. */
void zc_nccl_gather_through_window(zc_nccl *nccl, const zc_nccl_group *group, const zc_collective *ops, size_t count);
