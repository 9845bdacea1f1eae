/* A Llama as PyTorch runs it: its tensors, the order in which each pass uses them, and the kernels that take the time.
 */
#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace model {

struct Shape {
    const char *name;
    int64_t layers, width, mlp_width, heads, kv_heads, vocabulary;
    bool is_tied;
    double pass_s; /* forward and backward alone */
};

/* Null if there is none of that name. */
const Shape *find_shape(const std::string &name);

struct Tensor {
    std::string name;
    int unit;
    int64_t rows, columns;
};

/* A module's use of its weight. */
struct Use {
    int tensor;
    double seconds; /* forward; backward takes twice as long */
    bool is_saved;  /* backward reads the weight */
    bool is_first;  /* so backward has the whole gradient after it */
    bool is_in_layer;
};

struct Llama {
    explicit Llama(const Shape &shape);

    std::vector<std::string> units; /* the embedding, the layers, and the last norm with the head unless that is tied */
    std::vector<Tensor> tensors;
    std::vector<Use> uses; /* in the order of forward */
};

/* Launches a use's kernels on the default stream. */
void compute(const Use &use, bool is_backward);

} // namespace model
