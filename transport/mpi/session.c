/* Opens the communicators and the node's shared memory, and queues operations on CPU streams. */
#include "transport/mpi/session.h"

#include <stdlib.h>

#include "transport/mpi/open.h"

typedef struct queued {
    zc_mpi *mpi;
    union {
        zc_collective collective;
        zc_reservation *reservation;
        size_t count; /* of the transfers or members that follow */
    };
} queued;

static void collective_now(void *payload) {
    zc_mpi_run_collective(((queued *)payload)->mpi, &((queued *)payload)->collective);
}

static void run(zc_comm *comm, zc_stream *stream, const zc_collective *collective) {
    zc_queue_add(stream->queue, collective_now, &(queued){(zc_mpi *)comm, .collective = *collective}, sizeof(queued),
                 NULL, 0);
}

static void transfers_now(void *payload) {
    queued *item = payload;
    zc_mpi_run_transfers(item->mpi, (zc_transfer *)(item + 1), item->count);
}

static void transfer(zc_comm *comm, zc_stream *stream, const zc_transfer *transfers, size_t count) {
    zc_queue_add(stream->queue, transfers_now, &(queued){(zc_mpi *)comm, .count = count}, sizeof(queued), transfers,
                 count * sizeof *transfers);
}

/* MPI has no split that does not block, so the ranks meet first. */
static void split_now(void *payload) {
    const queued *item = payload;
    zc_mpi *mpi = item->mpi;
    const int *members = (const int *)(item + 1);
    int *copy = mpi->group_count < ZC_MPI_MAX_GROUPS ? calloc(item->count + 1, sizeof *copy) : NULL;
    if (!copy) {
        zc_fault_raise(mpi->cpu->fault, ZC_ERR_MEMORY, "a job forms at most %d groups of ranks", ZC_MPI_MAX_GROUPS - 1);
        return;
    }
    zc_mpi_group *group = &mpi->groups[mpi->group_count++];
    *group = (zc_mpi_group){.members = copy, .count = (int)item->count};
    for (int i = 0; i < group->count; i++) {
        copy[i] = members[i];
        group->me = members[i] == mpi->interface.rank ? i : group->me;
    }
    zc_mpi_run_collective(mpi, &(zc_collective){ZC_BARRIER});
    if (!zc_fault_raised(mpi->cpu->fault))
        zc_mpi_check(mpi, mpi->call.Comm_split(mpi->groups[0].handle, group->count ? members[0] : mpi->interface.rank,
                                               group->me, &group->handle));
}

static void form_group(zc_comm *comm, zc_stream *stream, zc_ranks mine) {
    queued item = {(zc_mpi *)comm, .count = (size_t)mine.count};
    zc_queue_add(stream->queue, split_now, &item, sizeof item, mine.members, item.count * sizeof(int));
}

static void share_outcome_now(void *payload) {
    zc_mpi *mpi = ((queued *)payload)->mpi;
    zc_reservation *reservation = ((queued *)payload)->reservation;
    int64_t rank = mpi->interface.rank - mpi->node->rank + reservation->failed_rank,
            worst = reservation->error ? rank << 32 | reservation->error : 0;
    zc_mpi_run_collective(mpi, &(zc_collective){ZC_ALL_REDUCE, {0}, &worst, &worst, 1, ZC_I64, ZC_MAX});
    reservation->error = (int)(worst & INT32_MAX);
    reservation->failed_rank = (int)(worst >> 32);
}

static void reserve(zc_comm *comm, zc_stream *stream, zc_reservation *reservation) {
    zc_mpi *mpi = (zc_mpi *)comm;
    mpi->node->reserve(mpi->node, stream, reservation);
    zc_queue_add(stream->queue, share_outcome_now, &(queued){mpi, .reservation = reservation}, sizeof(queued), NULL, 0);
}

static void release(zc_comm *comm, void *memory) {
    ((zc_mpi *)comm)->node->release(((zc_mpi *)comm)->node, memory);
}

static void destroy(zc_comm *comm) {
    zc_mpi *mpi = (zc_mpi *)comm;
    int has_ended = 1;
    if (mpi->group_count)
        mpi->call.Finalized(&has_ended);
    for (zc_mpi_group *group = mpi->groups; group < mpi->groups + mpi->group_count; group++) {
        if (group->handle && !has_ended && !zc_fault_raised(mpi->cpu->fault))
            mpi->call.Comm_free(&group->handle);
        free(group->members);
    }
    if (mpi->node)
        mpi->node->destroy(mpi->node);
    free(mpi->requests);
    free(mpi);
}

static zc_status open_node(zc_mpi *mpi) {
    int local_rank = mpi->interface.rank % mpi->node_size, first = mpi->interface.rank - local_rank;
    zc_region_ticket ticket = {.fd = -1};
    int error = local_rank ? 0 : zc_region_make(zc_shm_board_bytes(mpi->node_size), &ticket);
    if (error)
        return ZC_FAIL(ZC_ERR_MEMORY, "rank %d cannot have shared memory: %s", first, strerror(error));
    for (int other = 1; other < mpi->node_size; other++)
        if (!local_rank || other == local_rank)
            zc_mpi_post(mpi, !local_rank, local_rank ? first : first + other, &ticket, sizeof ticket);
    zc_status status = zc_mpi_settle(mpi)
                           ? zc_shm_open(&ticket, local_rank, mpi->node_size, mpi->cpu, mpi->cpu->fault, &mpi->node)
                           : ZC_OK;
    if (status == ZC_OK)
        zc_mpi_run_collective(mpi, &(zc_collective){ZC_BARRIER});
    if (!local_rank)
        zc_region_close_ticket(&ticket);
    return status;
}

static zc_status start(zc_mpi *mpi) {
    zc_mpi_group *world = &mpi->groups[0];
    ZC_TRY(zc_mpi_start(world->count, &mpi->call));
    mpi->group_count = 1;
    if (zc_mpi_check(mpi, mpi->call.Comm_split(mpi->call.comm_world, 0, world->me, &world->handle)) &&
        zc_mpi_check(mpi, mpi->call.Comm_set_errhandler(world->handle, mpi->call.errors_return)) && mpi->node_size > 1)
        ZC_TRY(open_node(mpi));
    return zc_fault_check(mpi->cpu->fault);
}

zc_status zc_mpi_open(int rank, int ranks, int node_size, zc_device *cpu, zc_comm **comm) {
    zc_mpi *mpi = calloc(1, sizeof *mpi + (size_t)ranks * sizeof(void *));
    if (!mpi)
        return ZC_NO_MEMORY();
    mpi->interface = (zc_comm){node_size > 1 ? "shm+mpi" : "mpi",
                               rank,
                               ranks,
                               node_size > 1,
                               destroy,
                               run,
                               transfer,
                               form_group,
                               reserve,
                               release};
    mpi->cpu = cpu;
    mpi->node_size = node_size;
    mpi->groups[0] = (zc_mpi_group){.count = ranks, .me = rank};
    mpi->sources = (const void **)(mpi + 1);
    zc_status status = start(mpi);
    if (status == ZC_OK)
        *comm = &mpi->interface;
    else
        destroy(&mpi->interface);
    return status;
}
