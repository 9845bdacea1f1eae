/* Which work is known to come before which, and the accesses to device memory that nothing orders. */
#pragma once

#include "sim.hpp"

namespace sim {

/* All that the host has seen end. Whatever is queued afterwards comes after it. */
extern Clock host_clock;
void merge(Clock &into, const Clock &other);
/* Whether work that is queued on this stream now comes after that position of another. */
bool follows(cudaStream_t stream, cudaStream_t other, uint64_t position);

/* A framework's operations run at once, and so cannot show a race by running late. This checks their order instead. */
extern bool checks_races;
enum class Use { READ, WRITE };
/* For the work that is queued next on this stream. `has_run` says that its effect is there already. */
void note_use(cudaStream_t stream, const void *memory, size_t bytes, Use use, const char *what, bool has_run = false);
/* For a kernel that is queued next, whose accesses are not known. It sees NaNs where a framework's operation that it
 * does not follow has written, and must not change what such an operation has used. */
Work shielded(cudaStream_t stream, Work kernel);

} // namespace sim
