/* A rank's share of the cluster: its memories and links, the work that shares them, and the counts of a run. */
#pragma once

#include <array>
#include <cstddef>
#include <string>

#include "bench/cluster_model/clock.hpp"
#include "bench/cluster_model/costs.hpp"

namespace model {

enum Resource { DEVICE_MEMORY, HOST_MEMORY, UPLOAD, DOWNLOAD, NODE_OUT, NODE_IN, NIC_OUT, NIC_IN, RESOURCE_COUNT };

/* Alone, it takes as long as its slowest resource needs for its bytes, and at least `least_s`. */
struct Work {
    std::array<double, RESOURCE_COUNT> bytes = {};
    double least_s = 0;
};

inline Work work_on(Resource resource, double bytes) {
    Work work;
    work.bytes[resource] = bytes;
    return work;
}

void start_work(int rank, const Work &work, Action when_done);
/* On the calling thread, which waits for it. */
void do_work(const Work &work);

/* Of one rank, since the start. */
struct Counts {
    double launches, kernels, vote_messages, messages, nic_bytes;
    double device_bytes, peak_device_bytes;
};

Counts &counts_of(int rank);

} // namespace model
