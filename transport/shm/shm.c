/* Opens the board, queues operations on CPU streams, and reserves the regions that peers read in place. */
#include "transport/shm/shm.h"

#include <errno.h>
#include <stdlib.h>

#include "base/machine.h"
#include "base/numbers.h"
#include "base/text.h"
#include "transport/shm/board.h"

enum { LARGEST_PAGE = 64 << 10, HUGE_PAGE = 2 << 20 };

typedef struct queued {
    zc_shm *shm;
    union {
        zc_collective collective;
        size_t transfer_count; /* the transfers follow */
        zc_reservation *reservation;
    };
} queued;

static size_t header_bytes(int ranks) {
    return zc_round_up((size_t)ranks * (sizeof(zc_doorbell) + (size_t)ranks * sizeof(zc_line)), LARGEST_PAGE);
}

size_t zc_shm_board_bytes(int ranks) {
    return header_bytes(ranks) + (size_t)ranks * zc_board_staging_stride(ranks);
}

static void run_collective(void *payload) {
    queued *item = payload;
    zc_shm_run_collective(item->shm, &item->collective);
}

static void run(zc_comm *comm, zc_stream *stream, const zc_collective *collectives, size_t count) {
    for (size_t i = 0; i < count; i++)
        zc_queue_add(stream->queue, run_collective, &(queued){(zc_shm *)comm, .collective = collectives[i]},
                     sizeof(queued), NULL, 0);
}

static void run_transfers(void *payload) {
    queued *item = payload;
    zc_shm_run_transfers(item->shm, (const zc_transfer *)(item + 1), item->transfer_count, NULL);
}

static void transfer(zc_comm *comm, zc_stream *stream, const zc_transfer *transfers, size_t count) {
    queued item = {.shm = (zc_shm *)comm, .transfer_count = count};
    zc_queue_add(stream->queue, run_transfers, &item, sizeof item, transfers, count * sizeof *transfers);
}

/* On the board, any ranks can meet as they are. */
static void form_group(zc_comm *comm, zc_stream *stream, zc_ranks mine) {
    (void)comm, (void)stream, (void)mine;
}

/* Gives all ranks the error of the highest rank that has one. */
static void share_outcome(zc_shm *shm, zc_reservation *reservation, int error) {
    int64_t worst = error ? (int64_t)shm->interface.rank << 32 | error : 0;
    zc_shm_run_collective(
        shm, &(zc_collective){
                 .kind = ZC_ALL_REDUCE, .send = &worst, .receive = &worst, .count = 1, .dtype = ZC_I64, .op = ZC_MAX});
    reservation->error = zc_fault_raised(shm->fault) ? ECANCELED : (int)(worst & INT32_MAX);
    reservation->failed_rank = (int)(worst >> 32);
}

static void run_reservation(void *payload) {
    zc_shm *shm = ((queued *)payload)->shm;
    zc_reservation *reservation = ((queued *)payload)->reservation;
    size_t ranks = (size_t)shm->interface.size, rank = (size_t)shm->interface.rank;
    size_t group_size = zc_max(1, (size_t)reservation->group_size),
           own = (reservation->bytes + group_size - 1) / group_size;
    own = zc_round_up(own, own > (size_t)16 * HUGE_PAGE ? HUGE_PAGE : LARGEST_PAGE);
    /* Every rank gets the largest part, and pages only for its own. */
    size_t part = own;
    zc_shm_run_collective(shm, &(zc_collective){ZC_ALL_REDUCE, {0}, &part, &part, 1, ZC_I64, ZC_MAX});
    if (!part)
        return;

    /* All ranks reserve and release in one order, so they pick the same slot. */
    int slot = 0;
    while (slot < shm->region_count && shm->regions[slot].base)
        slot++;
    int error = slot == ZC_SHM_MAX_REGIONS ? EMFILE : 0;
    zc_region_ticket ticket = {.fd = -1};
    if (rank == 0 && !error)
        error = zc_region_make(part * ranks, &ticket);
    zc_shm_run_collective(
        shm, &(zc_collective){
                 .kind = ZC_BROADCAST, .send = &ticket, .receive = &ticket, .count = sizeof ticket, .dtype = ZC_U8});
    void *base = NULL;
    if (ticket.fd >= 0 && !zc_fault_raised(shm->fault))
        error = zc_region_map(&ticket, part * ranks, &base);
    size_t copy = part * (rank - rank % group_size);
    if (base && own)
        error = zc_region_populate((char *)base + copy + own * (rank % group_size), own);
    share_outcome(shm, reservation, error);
    if (rank == 0)
        zc_region_close_ticket(&ticket);
    if (reservation->error) {
        if (base)
            zc_region_unmap(base, part * ranks);
        return;
    }
    reservation->memory = (char *)base + copy;
    shm->regions[slot] = (zc_shm_region){base, part * ranks, reservation->memory};
    shm->region_count += slot == shm->region_count;
}

static void reserve(zc_comm *comm, zc_stream *stream, zc_reservation *reservation) {
    queued item = {.shm = (zc_shm *)comm, .reservation = reservation};
    zc_queue_add(stream->queue, run_reservation, &item, sizeof item, NULL, 0);
}

static void release(zc_comm *comm, void *memory) {
    zc_shm *shm = (zc_shm *)comm;
    for (int i = 0; memory && i < shm->region_count; i++) {
        if (shm->regions[i].mine == memory) {
            zc_region_unmap(shm->regions[i].base, shm->regions[i].bytes);
            shm->regions[i] = (zc_shm_region){0};
        }
    }
}

static void destroy(zc_comm *comm) {
    zc_shm *shm = (zc_shm *)comm;
    for (int i = 0; i < shm->region_count; i++)
        release(comm, shm->regions[i].mine);
    zc_region_unmap(shm->board, zc_shm_board_bytes(comm->size));
    free(shm);
}

zc_status zc_shm_open(const zc_region_ticket *ticket, int rank, int ranks, zc_device *cpu, zc_fault *fault,
                      zc_comm **comm) {
    void *board;
    int error = zc_region_map(ticket, zc_shm_board_bytes(ranks), &board);
    if (error)
        return ZC_FAIL(error == ENOMEM ? ZC_ERR_MEMORY : ZC_ERR_SYSTEM,
                       "rank %d cannot map the %s of shared memory of rank 0 (process %lld): %s; "
                       "the ranks must run as one user, in one process namespace",
                       rank, zc_bytes_label(zc_shm_board_bytes(ranks)).text, (long long)ticket->pid, strerror(error));
    zc_shm *shm = calloc(1, sizeof *shm + ZC_STAGING_BYTES);
    if (!shm) {
        zc_region_unmap(board, zc_shm_board_bytes(ranks));
        return ZC_NO_MEMORY();
    }
    shm->interface = (zc_comm){"shm", rank, ranks, true, destroy, run, transfer, form_group, reserve, release};
    shm->cpu = cpu;
    shm->fault = fault;
    shm->has_a_core = ranks <= zc_usable_cores();
    shm->board = board;
    shm->doorbells = board;
    shm->lines = (zc_line *)(shm->doorbells + ranks);
    shm->staging = shm->board + header_bytes(ranks);
    shm->scratch = (char *)(shm + 1);
    for (int i = 0; i < ranks; i++)
        shm->everyone[i] = i;
    *comm = &shm->interface;
    return ZC_OK;
}
