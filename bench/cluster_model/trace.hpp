/* Rank 0's streams and calls, as a trace that Perfetto opens. */
#pragma once

#include "bench/cluster_model/clock.hpp"

namespace model {

void open_trace(const char *path);
/* From `start` until now. Track 0 has the package's calls, and the others are streams. */
void trace(int rank, int track, const char *name, Time start, int subject = -1);
void close_trace();

} // namespace model
