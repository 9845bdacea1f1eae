#include "wire.hpp"

#include <sched.h>

#include <cstring>

using namespace sim;

namespace {

/* Tries before the caller gets to poll again, which costs far more. */
constexpr int PATIENCE = 20;

bool move_piece(Board &board, int me, Transfer &transfer) {
    Board::Link &link = transfer.is_send ? board.links[me][transfer.peer] : board.links[transfer.peer][me];
    if ((link.taken == link.offered) != transfer.is_send)
        return false;
    if (transfer.is_send && transfer.offered && transfer.done == transfer.bytes)
        return transfer.finished = true;
    size_t bytes = std::min(sizeof link.piece, transfer.bytes - transfer.done);
    if (transfer.is_send) {
        link.signature = transfer.signature;
        memcpy(link.piece, transfer.data + transfer.done, bytes);
        transfer.offered = true;
    } else if (link.signature == transfer.signature) {
        memcpy(transfer.data + transfer.done, link.piece, bytes);
        transfer.finished = transfer.done + bytes == transfer.bytes;
    } else {
        report("mismatched collectives: rank %d is in another call, or has another count, type or root", transfer.peer);
    }
    transfer.done += bytes;
    /* First, so that this rank does not count as stalled while the move becomes visible. */
    board.stalled_at[me] = 0;
    (transfer.is_send ? link.offered : link.taken)++;
    board.moves++;
    return true;
}

void expect_no_cycle(const Board &board, int me, uint64_t moves) {
    unsigned reached = 1U << me;
    for (int round = 0; round < MOST_RANKS * MOST_RANKS; round++) {
        int rank = round % MOST_RANKS;
        if (!(reached >> rank & 1))
            continue;
        if (board.stalled_at[rank] != moves + 1)
            return;
        reached |= board.waits_for[rank];
    }
    if (board.moves == moves)
        report("a wait cycle among the ranks 0x%x", reached);
}

} // namespace

bool Board::advance(int me, std::vector<Transfer> &transfers) {
    for (int tries = 0;;) {
        uint64_t seen = moves;
        unsigned busy[2] = {};
        bool moved = false;
        for (Transfer &transfer : transfers) {
            if (!transfer.finished && !(busy[transfer.is_send] >> transfer.peer & 1))
                moved |= move_piece(*this, me, transfer);
            busy[transfer.is_send] |= (unsigned)!transfer.finished << transfer.peer;
        }
        bool finished = !(busy[0] | busy[1]);
        stalled_at[me] = 0;
        waits_for[me] = busy[0] | busy[1];
        if (finished)
            return true;
        if (moved)
            continue;
        stalled_at[me] = seen + 1;
        expect_no_cycle(*this, me, seen);
        if (++tries == PATIENCE)
            return false;
        sched_yield();
    }
}

bool Board::someone_waits_for(int me) const {
    for (const auto &mask : waits_for)
        if (mask >> me & 1)
            return true;
    return false;
}
