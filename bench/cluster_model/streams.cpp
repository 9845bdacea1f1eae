#include "bench/cluster_model/streams.hpp"

#include <cstring>
#include <deque>

#include "bench/cluster_model/memory.hpp"
#include "bench/cluster_model/trace.hpp"

using namespace model;

struct CUstream_st {
    int rank, track;
    std::deque<std::pair<const char *, Operation>> queued;
    bool is_busy = false, is_advancing = false;
    const char *name = nullptr; /* of the operation that runs */
    Time start = 0;
};

struct CUevent_st {
    std::shared_ptr<Point> point;
};

/* Of an H100. */
constexpr int ARCHITECTURE = 9, PROCESSORS = 132;

static cudaStream_t add_stream(std::vector<cudaStream_t> &streams) {
    return streams.emplace_back(new CUstream_st{this_rank(), (int)streams.size() + 1});
}

/* This rank's, with its default stream first. */
static std::vector<cudaStream_t> &own_streams() {
    static std::deque<std::vector<cudaStream_t>> of_ranks;
    if ((size_t)this_rank() >= of_ranks.size())
        of_ranks.resize((size_t)this_rank() + 1);
    std::vector<cudaStream_t> &streams = of_ranks[(size_t)this_rank()];
    if (streams.empty())
        add_stream(streams);
    return streams;
}

/* Many operations end at once, so this is a loop and never calls itself. */
static void advance(cudaStream_t stream) {
    if (stream->is_advancing)
        return;
    stream->is_advancing = true;
    while (!stream->is_busy && !stream->queued.empty()) {
        auto [name, operation] = std::move(stream->queued.front());
        stream->queued.pop_front();
        stream->is_busy = true;
        stream->name = name;
        stream->start = now();
        operation([stream] {
            if (stream->name)
                trace(stream->rank, stream->track, stream->name, stream->start);
            stream->is_busy = false;
            advance(stream);
        });
    }
    stream->is_advancing = false;
}

void model::enqueue(cudaStream_t stream, const char *name, Operation operation) {
    stream = stream ? stream : own_streams().front();
    stream->queued.emplace_back(name, std::move(operation));
    advance(stream);
}

void model::enqueue_work(cudaStream_t stream, const char *name, const Work &work, Action effect) {
    enqueue(stream, name, [rank = this_rank(), work, effect](Action done) {
        if (effect)
            effect();
        start_work(rank, work, std::move(done));
    });
}

std::shared_ptr<Point> model::enqueue_point(cudaStream_t stream) {
    auto point = std::make_shared<Point>();
    enqueue(stream, nullptr, [point](const Action &done) {
        point->reached = now();
        for (const Action &action : point->waiting)
            action();
        done();
    });
    return point;
}

void model::enqueue_wait(cudaStream_t stream, const std::shared_ptr<Point> &point) {
    if (point && point->reached == NEVER)
        enqueue(stream, nullptr, [point](Action done) {
            if (point->reached == NEVER)
                point->waiting.push_back(std::move(done));
            else
                done();
        });
}

void model::launch_work(cudaStream_t stream, const char *name, const Work &work, Action effect) {
    spend(costs.launch);
    counts_of(this_rank()).kernels++;
    enqueue_work(stream, name, work, std::move(effect));
}

static cudaError_t await(const std::shared_ptr<Point> &point) {
    if (point && point->reached == NEVER) {
        point->waiting.push_back([thread = this_thread()] { wake(thread); });
        wait();
    }
    return cudaSuccess;
}

static bool is_pending(cudaEvent_t event) {
    return event->point && event->point->reached == NEVER;
}

extern "C" {

cudaError_t cudaMemcpyAsync(void *out, const void *in, size_t bytes, cudaMemcpyKind, cudaStream_t stream) {
    bool to_device = place_of(out) == Place::DEVICE, from_device = place_of(in) == Place::DEVICE;
    Work work = work_on(DEVICE_MEMORY, (double)bytes * (to_device + from_device));
    work.bytes[HOST_MEMORY] = (double)bytes * (!to_device + !from_device);
    if (to_device != from_device)
        work.bytes[to_device ? UPLOAD : DOWNLOAD] = (double)bytes;
    launch_work(stream,
                to_device == from_device ? "copy"
                : to_device              ? "upload"
                                         : "download",
                work, bytes <= LARGEST_CARRIED ? [=] { memmove(out, in, bytes); } : Action());
    /* As in CUDA, only pinned memory lets the caller go on. */
    bool is_pageable = place_of(out) == Place::PAGEABLE || place_of(in) == Place::PAGEABLE;
    return is_pageable ? cudaStreamSynchronize(stream) : cudaSuccess;
}

cudaError_t cudaMemsetAsync(void *out, int value, size_t bytes, cudaStream_t stream) {
    launch_work(stream, "memset", work_on(DEVICE_MEMORY, (double)bytes),
                bytes <= LARGEST_CARRIED ? [=] { memset(out, value, bytes); } : Action());
    return cudaSuccess;
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t *stream, unsigned, int) {
    *stream = add_stream(own_streams());
    return cudaSuccess;
}

/* It stays, since work may still be queued on it. */
cudaError_t cudaStreamDestroy(cudaStream_t) {
    return cudaSuccess;
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
    return await(enqueue_point(stream));
}

cudaError_t cudaDeviceSynchronize() {
    for (cudaStream_t stream : std::vector(own_streams()))
        cudaStreamSynchronize(stream);
    return cudaSuccess;
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned) {
    spend(costs.cuda_call);
    enqueue_wait(stream, event->point);
    return cudaSuccess;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t *event, unsigned) {
    *event = new CUevent_st;
    return cudaSuccess;
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
    delete event;
    return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
    spend(costs.cuda_call);
    event->point = enqueue_point(stream);
    return cudaSuccess;
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
    spend(costs.cuda_call);
    return is_pending(event) ? cudaErrorNotReady : cudaSuccess;
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
    return await(event->point);
}

cudaError_t cudaEventElapsedTime(float *milliseconds, cudaEvent_t start, cudaEvent_t end) {
    if (is_pending(start) || is_pending(end))
        return cudaErrorNotReady;
    *milliseconds = (float)(seconds(end->point->reached - start->point->reached) * 1000);
    return cudaSuccess;
}

cudaError_t cudaGetDeviceCount(int *count) {
    *count = (int)costs.node_gpus;
    return cudaSuccess;
}

cudaError_t cudaDriverGetVersion(int *version) {
    *version = CUDART_VERSION;
    return cudaSuccess;
}

cudaError_t cudaRuntimeGetVersion(int *version) {
    return cudaDriverGetVersion(version);
}

/* A thread's rank already says which GPU it uses. */
cudaError_t cudaSetDevice(int) {
    return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int *value, cudaDeviceAttr attribute, int) {
    *value = attribute == cudaDevAttrComputeCapabilityMajor ? ARCHITECTURE
             : attribute == cudaDevAttrMultiProcessorCount  ? PROCESSORS
                                                            : 0;
    return cudaSuccess;
}

cudaError_t cudaDeviceGetStreamPriorityRange(int *least, int *greatest) {
    *least = *greatest = 0;
    return cudaSuccess;
}

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes *attributes, const void *) {
    *attributes = {};
    return cudaSuccess;
}

cudaError_t cudaGetLastError() {
    return cudaSuccess;
}

const char *cudaGetErrorString(cudaError_t error) {
    return error == cudaErrorMemoryAllocation ? "out of memory" : "an error of the simulated GPU";
}
}
