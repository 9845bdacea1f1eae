/* CUDA's streams in simulated time. A stream runs one operation at a time, each as soon as it can. */
#pragma once

#include <cuda_runtime_api.h>
#include <memory>

#include "bench/cluster_model/machine.hpp"

namespace model {

/* A point in a stream. */
struct Point {
    Time reached = NEVER;
    std::vector<Action> waiting;
};

/* It starts something, and sees to it that `done` is called at its end. */
using Operation = std::function<void(Action done)>;

/* These four cost the calling thread nothing. An operation with a name shows in the trace. */
void enqueue(cudaStream_t stream, const char *name, Operation operation);
void enqueue_work(cudaStream_t stream, const char *name, const Work &work, Action effect = nullptr);
std::shared_ptr<Point> enqueue_point(cudaStream_t stream);
void enqueue_wait(cudaStream_t stream, const std::shared_ptr<Point> &point);

/* A kernel or a copy, with the cost of its launch. */
void launch_work(cudaStream_t stream, const char *name, const Work &work, Action effect = nullptr);

} // namespace model
