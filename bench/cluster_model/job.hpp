/* One training job, from the join to the figures of its steady steps. */
#pragma once

#include "bench/cluster_model/llama.hpp"

namespace model {

struct Job {
    Shape shape;
    int ranks = 8, warm_up_steps = 3, steps = 1;
    std::vector<std::pair<std::string, std::string>> settings; /* of the config */
};

/* Prints the figures as JSON. */
void run_job(const Job &job);

} // namespace model
