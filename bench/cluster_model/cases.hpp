/* Small uses of the simulated CUDA, NCCL and ZeroMQ, whose times a test works out by hand. */
#pragma once

#include <string>

namespace model {

/* Prints the seconds that rank 0 took, and what it counted, as JSON. */
void run_case(const std::string &name, int ranks);

} // namespace model
