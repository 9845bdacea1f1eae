/* NCCL's kernels spin until their peers come, so all communicators of a GPU need one order that all ranks share. */
#pragma once

#include "wire.hpp"

namespace sim {

/* The ranks compare their orders on the board of the job's communicator, from its start to its end. */
void compare_launches_on(Board *board, int rank);
void stop_comparing_launches_on(const Board *board);
/* Of a kernel that is queued next on this stream. `peers` has a rank of the world for each send and each receive. */
void note_launch(cudaStream_t stream, uint64_t communicator, const std::vector<int> &peers);

} // namespace sim
