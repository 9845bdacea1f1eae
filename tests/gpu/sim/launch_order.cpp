#include "launch_order.hpp"

#include "races.hpp"

using namespace sim;

namespace {

Board *shared;
int me;

struct {
    uint64_t communicator, position;
    cudaStream_t stream;
} last;

void expect_same_order(int peer, uint64_t communicator) {
    Board::Launches &mine = shared->launches[me][peer], &its = shared->launches[peer][me];
    uint64_t number = mine.count;
    mine.communicators[number % Board::LAUNCHES_KEPT] = communicator;
    mine.count++;
    if (its.count <= number)
        return;
    uint64_t chosen = its.communicators[number % Board::LAUNCHES_KEPT];
    if (chosen != communicator && its.count - number < Board::LAUNCHES_KEPT)
        report("no one launch order: rank %d has launched on two communicators in the other order", peer);
}

} // namespace

void sim::compare_launches_on(Board *board, int rank) {
    shared = board;
    me = rank;
}

void sim::stop_comparing_launches_on(const Board *board) {
    shared = shared == board ? nullptr : shared;
    last = {};
}

void sim::note_launch(cudaStream_t stream, uint64_t communicator, const std::vector<int> &peers) {
    static const bool host_order_counts = setting("NCCL_LAUNCH_ORDER_IMPLICIT", 0);
    if (communicator != last.communicator && !host_order_counts && !follows(stream, last.stream, last.position))
        report("no one launch order: no stream or event orders the kernels of two communicators");
    last = {communicator, resolve(stream)->queued + 1, stream};
    for (int peer : peers)
        if (shared && peer != me)
            expect_same_order(peer, communicator);
}
