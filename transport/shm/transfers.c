/* Send and receive. As with NCCL at real sizes, nothing is buffered: a send ends when the receive has run, so
 * a schedule that would hang on GPUs hangs here too, at any size. */
#include <stdlib.h>

#include "base/numbers.h"
#include "transport/shm/board.h"

/* No thread can sleep on a futex and on sockets at once. */
enum { NETWORK_POLL_NS = 500 * 1000 };

typedef struct progress {
    size_t bytes_done;
    bool offered, finished;
} progress;

static size_t piece_bytes(const zc_notice *offer, size_t done) {
    size_t left = offer->count * zc_dtype_size((zc_dtype)offer->dtype) - done;
    return offer->region == ZC_STAGED ? zc_min(left, ZC_PAIR_STAGING_BYTES) : left;
}

static void count_piece(const zc_transfer *transfer, progress *state, size_t bytes) {
    state->bytes_done += bytes;
    state->finished = state->bytes_done == transfer->count * zc_dtype_size(transfer->dtype);
}

/* These two return whether they got anywhere. */
static bool advance_send(const zc_shm *shm, const zc_transfer *send, progress *state) {
    int me = shm->interface.rank;
    zc_line *line = zc_board_line(shm, me, send->peer);
    if (line->pieces_taken != line->pieces_offered)
        return false;
    if (state->offered)
        count_piece(send, state, piece_bytes(&line->offer, state->bytes_done));
    if (state->finished)
        return true;
    line->offer = (zc_notice){.count = send->count, .dtype = (int32_t)send->dtype};
    zc_board_locate(shm, send->data, send->count * zc_dtype_size(send->dtype), &line->offer);
    if (line->offer.region == ZC_STAGED)
        memcpy(zc_board_pair_staging(shm, me, send->peer), (char *)send->data + state->bytes_done,
               piece_bytes(&line->offer, state->bytes_done));
    state->offered = true;
    line->pieces_offered++;
    zc_board_ring(shm, send->peer);
    return true;
}

static bool advance_receive(const zc_shm *shm, const zc_transfer *receive, progress *state) {
    int me = shm->interface.rank;
    zc_line *line = zc_board_line(shm, receive->peer, me);
    if (line->pieces_taken == line->pieces_offered)
        return false;
    const zc_notice *offer = &line->offer;
    if (offer->count != receive->count || offer->dtype != (int32_t)receive->dtype) {
        zc_fault_raise(shm->fault, ZC_ERR_USAGE, "rank %d sends %zu %s, but rank %d expects %zu %s", receive->peer,
                       (size_t)offer->count, zc_dtype_name((zc_dtype)offer->dtype), me, receive->count,
                       zc_dtype_name(receive->dtype));
        return false;
    }
    size_t bytes = piece_bytes(offer, state->bytes_done);
    const char *from =
        offer->region == ZC_STAGED ? zc_board_pair_staging(shm, receive->peer, me) : zc_board_resolve(shm, offer);
    shm->cpu->convert(shm->cpu, NULL, (char *)receive->data + state->bytes_done, ZC_U8, from, ZC_U8, bytes);
    count_piece(receive, state, bytes);
    line->pieces_taken++;
    zc_board_ring(shm, receive->peer);
    return true;
}

void zc_shm_run_transfers(zc_shm *shm, const zc_transfer *transfers, size_t count, zc_p2p *network) {
    progress *states = calloc(count + 1, sizeof *states);
    if (!states) {
        zc_fault_raise(shm->fault, ZC_ERR_MEMORY, "out of memory in a send or receive");
        return;
    }
    for (size_t left = count; left && !zc_fault_raised(shm->fault);) {
        uint32_t rings = zc_board_rings(shm);
        bool moved = false, line_busy[2][ZC_SHM_MAX_RANKS] = {{false}};
        for (size_t i = 0; i < count; i++) {
            const zc_transfer *transfer = &transfers[i];
            bool *busy = &line_busy[transfer->is_send][transfer->peer];
            if (states[i].finished || *busy)
                continue;
            moved |= (transfer->is_send ? advance_send : advance_receive)(shm, transfer, &states[i]);
            *busy = !states[i].finished;
            left -= states[i].finished;
        }
        if (network && (zc_fault_raised(shm->fault) || network->test(network)))
            network = NULL;
        if (!moved)
            zc_board_sleep(shm, rings, network ? NETWORK_POLL_NS : ZC_FAULT_POLL_NS);
    }
    free(states);
}
