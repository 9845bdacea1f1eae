/* Opens the network and the node's shared memory, and queues operations on CPU streams. */
#include "transport/cluster/session.h"
#include "transport/shm/shm.h"

#include <stdio.h>
#include <stdlib.h>

#include "base/numbers.h"

enum { ALL_REDUCE_BYTES = 4 << 20 };

typedef struct queued {
    zc_cluster *cluster;
    union {
        zc_collective collective;
        zc_reservation *reservation;
        size_t count; /* of the transfers that follow */
    };
} queued;

static void collective_now(void *payload) {
    zc_cluster_run_collective(((queued *)payload)->cluster, &((queued *)payload)->collective);
}

static void run(zc_comm *comm, zc_stream *stream, const zc_collective *collectives, size_t count) {
    for (size_t i = 0; i < count; i++)
        zc_queue_add(stream->queue, collective_now, &(queued){(zc_cluster *)comm, .collective = collectives[i]},
                     sizeof(queued), NULL, 0);
}

static void transfers_now(void *payload) {
    queued *item = payload;
    zc_cluster_run_transfers(item->cluster, (zc_transfer *)(item + 1), item->count);
}

static void transfer(zc_comm *comm, zc_stream *stream, const zc_transfer *transfers, size_t count) {
    zc_queue_add(stream->queue, transfers_now, &(queued){(zc_cluster *)comm, .count = count}, sizeof(queued), transfers,
                 count * sizeof *transfers);
}

static void form_group(zc_comm *comm, zc_stream *stream, zc_ranks mine) {
    (void)comm, (void)stream, (void)mine;
}

static void share_outcome_now(void *payload) {
    zc_cluster *cluster = ((queued *)payload)->cluster;
    zc_reservation *reservation = ((queued *)payload)->reservation;
    int64_t rank = cluster->interface.rank - cluster->node->rank + reservation->failed_rank,
            worst = reservation->error ? rank << 32 | reservation->error : 0;
    zc_cluster_run_collective(cluster, &(zc_collective){ZC_ALL_REDUCE, {0}, &worst, &worst, 1, ZC_I64, ZC_MAX});
    reservation->error = (int)(worst & INT32_MAX);
    reservation->failed_rank = (int)(worst >> 32);
}

static void reserve(zc_comm *comm, zc_stream *stream, zc_reservation *reservation) {
    zc_cluster *cluster = (zc_cluster *)comm;
    cluster->node->reserve(cluster->node, stream, reservation);
    zc_queue_add(stream->queue, share_outcome_now, &(queued){cluster, .reservation = reservation}, sizeof(queued), NULL,
                 0);
}

static void release(zc_comm *comm, void *memory) {
    ((zc_cluster *)comm)->node->release(((zc_cluster *)comm)->node, memory);
}

static void destroy(zc_comm *comm) {
    zc_cluster *cluster = (zc_cluster *)comm;
    if (cluster->network)
        cluster->network->destroy(cluster->network);
    if (cluster->node)
        cluster->node->destroy(cluster->node);
    free(cluster->sources);
    free(cluster->parts);
    free(cluster);
}

/* The network may not reach within a node, so a node's ticket goes by way of the next node. */
static void pass_ticket(zc_cluster *cluster, zc_region_ticket *ticket) {
    int rank = cluster->interface.rank, ranks = cluster->interface.size, size = cluster->node_size;
    int first = rank - rank % size, next = (first + size) % ranks, previous = (first + ranks - size) % ranks;
    zc_transfer transfers[ZC_SHM_MAX_RANKS];
    zc_region_ticket theirs = {0};
    if (rank != first) {
        zc_cluster_run_transfers(cluster, &(zc_transfer){false, next, ticket, sizeof *ticket, ZC_U8}, 1);
        return;
    }
    transfers[0] = (zc_transfer){false, previous, &theirs, sizeof theirs, ZC_U8};
    transfers[1] = (zc_transfer){true, next, ticket, sizeof *ticket, ZC_U8};
    zc_cluster_run_transfers(cluster, transfers, 2);
    for (int other = 1; other < size; other++)
        transfers[other - 1] = (zc_transfer){true, previous + other, &theirs, sizeof theirs, ZC_U8};
    zc_cluster_run_transfers(cluster, transfers, (size_t)size - 1);
}

static zc_status open_node(zc_cluster *cluster) {
    int local_rank = cluster->interface.rank % cluster->node_size;
    zc_fault *fault = cluster->cpu->fault;
    zc_region_ticket ticket = {.fd = -1};
    int error = local_rank ? 0 : zc_region_make(zc_shm_board_bytes(cluster->node_size), &ticket);
    if (error)
        return ZC_FAIL(ZC_ERR_MEMORY, "rank %d cannot have shared memory: %s", cluster->interface.rank,
                       strerror(error));
    pass_ticket(cluster, &ticket);
    zc_status status = zc_fault_raised(fault)
                           ? ZC_OK
                           : zc_shm_open(&ticket, local_rank, cluster->node_size, cluster->cpu, fault, &cluster->node);
    if (cluster->node)
        zc_shm_run_collective((zc_shm *)cluster->node, &(zc_collective){ZC_BARRIER});
    if (!local_rank)
        zc_region_close_ticket(&ticket);
    return status;
}

static void start_now(void *payload) {
    zc_cluster *cluster = ((queued *)payload)->cluster;
    if (cluster->network->connect)
        cluster->network->connect(cluster->network);
    zc_status status = cluster->node_size > 1 ? open_node(cluster) : ZC_OK;
    if (status != ZC_OK)
        zc_fault_raise(cluster->cpu->fault, status, "%s", zc_last_error());
}

void zc_cluster_start(zc_comm *comm, zc_stream *stream, zc_p2p *network) {
    zc_cluster *cluster = (zc_cluster *)comm;
    cluster->network = network;
    snprintf(cluster->name, sizeof cluster->name, "%s%s", cluster->node_size > 1 ? "shm+" : "", network->name);
    zc_queue_add(stream->queue, start_now, &(queued){cluster}, sizeof(queued), NULL, 0);
}

zc_status zc_cluster_new(int rank, int ranks, int node_size, zc_device *cpu, zc_comm **comm) {
    zc_cluster *cluster = calloc(1, sizeof *cluster);
    if (!cluster)
        return ZC_NO_MEMORY();
    cluster->interface =
        (zc_comm){cluster->name, rank, ranks, node_size > 1, destroy, run, transfer, form_group, reserve, release};
    cluster->cpu = cpu;
    cluster->node_size = node_size;
    cluster->room = zc_max(ALL_REDUCE_BYTES, (size_t)ranks * ZC_BLOCK * sizeof(double));
    cluster->sources = calloc((size_t)ranks, sizeof *cluster->sources);
    cluster->parts = malloc(2 * cluster->room);
    if (!cluster->sources || !cluster->parts) {
        destroy(&cluster->interface);
        return ZC_NO_MEMORY();
    }
    cluster->totals = cluster->parts + cluster->room;
    *comm = &cluster->interface;
    return ZC_OK;
}
