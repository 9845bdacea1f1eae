/* The links between simulated GPUs, in shared memory. Nothing is buffered: a send ends when its receive has run. */
#pragma once

#include <nccl.h>

#include <atomic>
#include <vector>

#include "sim.hpp"

namespace sim {

constexpr int MOST_RANKS = 8;

struct Transfer {
    bool is_send;
    int peer; /* in the world */
    char *data;
    size_t bytes;
    uint64_t signature; /* of the call, which both ends must share */
    size_t done = 0;
    bool offered = false, finished = false;
};

struct Board {
    struct Link {
        std::atomic<uint64_t> offered, taken;
        uint64_t signature;
        char piece[128 << 10];
    } links[MOST_RANKS][MOST_RANKS];
    std::atomic<uint64_t> moves, stalled_at[MOST_RANKS];
    std::atomic<unsigned> waits_for[MOST_RANKS];
    /* For splits, which take turns at two rows. */
    std::atomic<int> arrivals;
    int colours[2][MOST_RANKS], keys[2][MOST_RANKS];
    /* For each rank and peer, the communicators of its latest sends and receives. */
    static constexpr uint64_t LAUNCHES_KEPT = 1024;
    struct Launches {
        std::atomic<uint64_t> count, communicators[LAUNCHES_KEPT];
    } launches[MOST_RANKS][MOST_RANKS];

    /* True once all have finished. */
    bool advance(int me, std::vector<Transfer> &transfers);
    bool someone_waits_for(int me) const;
};

} // namespace sim
