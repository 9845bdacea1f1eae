/* The reference cluster, in seconds, bytes and bytes a second. docs/cluster-model.md explains each figure. */
#pragma once

namespace model {

#define MODEL_COSTS(X)              \
    X(node_gpus, 8)                 \
    X(device_capacity, 80 * 0x1p30) \
    X(host_capacity, 2048 * 0x1p30) \
    X(device_memory, 3000e9)        \
    X(host_memory, 40e9)            \
    X(host_link, 25e9)              \
    X(node_link, 360e9)             \
    X(nic, 45e9)                    \
    X(nccl_version, 22907)          \
    X(launch, 20e-6)                \
    X(cuda_call, 1e-6)              \
    X(nonblocking_launch, 80e-6)    \
    X(hop, 5e-6)                    \
    X(far_message, 100e-6)          \
    X(near_message, 50e-6)          \
    X(own_message, 2e-6)            \
    X(wake_up, 10e-6)               \
    X(package_call, 100e-6)         \
    X(forward_launches, 4)          \
    X(backward_launches, 8)         \
    X(memory_bound_share, 0.25)     \
    X(product_bandwidth_share, 0.25)

struct Costs {
#define MODEL_DECLARE_COST(name, value) double name = value;
    MODEL_COSTS(MODEL_DECLARE_COST)
};

inline Costs costs;

inline int node_of(int rank) {
    return rank / (int)costs.node_gpus;
}

} // namespace model
