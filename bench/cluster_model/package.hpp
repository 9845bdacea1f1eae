/* The calls that the PyTorch package makes to zerocast.h while it trains a Llama. A test compares them with the real
 * package's, so a change there needs one here. */
#pragma once

#include "bench/cluster_model/llama.hpp"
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
    /* The most bytes of weights that it has held in PyTorch's memory. */
    double peak_copied_bytes = 0;

  private:
    enum class Home { SHARDED, RESIDENT, POOL, COPY };

    struct Slot {
        Home home;
        size_t bytes;
        const void *weights;
    };

    void load(int tensor);
    void enter(int unit);
    void release();

    zc_world *world;
    const Llama &llama;
    std::vector<Slot> slots;
    zc_dtype dtype;
    void *scratch; /* stands for all of PyTorch's tensors */
    int acquired = -1;
    bool is_in_forward = false;
    double copied_bytes = 0;
};

} // namespace model
