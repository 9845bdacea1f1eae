/* The calls that the PyTorch package makes to zerocast.h while it trains a Llama. A test compares them with the real
 * package's, so a change there needs one here. */
#pragma once

#include "bench/cluster_model/llama.hpp"
#include "bench/cluster_model/streams.hpp"
#include "zerocast.h"

namespace model {

/* Ends the run with the runtime's sentence, unless all is well. */
void check(zc_status status);

class Package {
  public:
    Package(zc_world *world, const zc_config *config, const Llama &llama);

    void forward();
    void backward();
    /* True if it has updated. */
    bool step();

    zc_engine *engine = nullptr;

  private:
    void switch_unit(int wanted);
    void load(int tensor);

    zc_world *world;
    const Llama &llama;
    std::vector<std::vector<int>> sharded; /* the tensors of each unit that are not resident */
    zc_dtype dtype;
    void *scratch, *pinned_loss;     /* the first stands for all of PyTorch's tensors on the GPU */
    std::vector<cudaEvent_t> losses; /* where each of this window's has reached the host */
    int acquired = -1;
};

} // namespace model
