/* Streams and events, and the choice of what runs when. */
#include <chrono>
#include <unistd.h>

#include <list>

#include "races.hpp"

using namespace sim;

struct CUevent_st {
    cudaStream_t stream = nullptr; /* until it is recorded */
    uint64_t position = 0;
    Clock clock = {};
    bool asked = false;
    std::chrono::steady_clock::time_point recorded = std::chrono::steady_clock::now();
};

namespace {

constexpr unsigned POLL_US = 50;

/* Never erased, since work and events may outlive a stream's handle. The first is the default stream. */
std::list<CUstream_st> streams(1);

bool advance(cudaStream_t stream, uint64_t position) {
    if (stream->done >= position || sticky_error)
        return true;
    Access access;
    for (; stream->done < position && !sticky_error; stream->done++) {
        if (!stream->waiting.front()())
            return false;
        stream->waiting.pop_front();
    }
    return true;
}

void let_some_streams_run_ahead() {
    static const bool never = setting("ZC_SIM_LAZY", 0);
    for (CUstream_st &stream : streams)
        if (!never && !stream.waiting.empty() && draw(3) == 0)
            advance(&stream, stream.queued);
}

bool run_all() {
    std::lock_guard<Lock> guard(lock);
    bool idle = true;
    for (CUstream_st &stream : streams)
        idle &= advance(&stream, stream.queued);
    for (CUstream_st &stream : streams)
        host_clock[&stream] = idle ? stream.queued : host_clock[&stream];
    return idle;
}

void expect_settled(cudaStream_t stream) {
    if (stream->launch_pending)
        report("a stream was used before the NCCL call on it had left ncclInProgress");
}

} // namespace

cudaStream_t sim::resolve(cudaStream_t stream) {
    return stream ? stream : &streams.front();
}

void sim::queue(cudaStream_t stream, Work work) {
    expect_settled(resolve(stream));
    resolve(stream)->waiting.push_back(std::move(work));
    resolve(stream)->clock[resolve(stream)] = ++resolve(stream)->queued;
}

bool sim::run_stream(cudaStream_t stream) {
    return advance(resolve(stream), resolve(stream)->queued);
}

void sim::set_launch_pending(cudaStream_t stream, bool pending) {
    resolve(stream)->launch_pending = pending;
}

cudaError_t cudaDeviceSynchronize() {
    {
        Call call(__func__);
        let_some_streams_run_ahead();
    }
    while (!run_all())
        usleep(POLL_US);
    return cudaGetLastError();
}

cudaError_t cudaDeviceGetStreamPriorityRange(int *least, int *greatest) {
    *least = 0;
    *greatest = -5;
    return cudaSuccess;
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t *stream, unsigned flags, int) {
    Call call(__func__);
    if (flags != cudaStreamNonBlocking)
        report("a blocking stream, which would be ordered with the default one");
    *stream = &streams.emplace_back();
    return sticky_error;
}

cudaError_t cudaStreamDestroy(cudaStream_t) {
    return cudaGetLastError();
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t *event, unsigned) {
    Call call(__func__);
    *event = new CUevent_st;
    return sticky_error;
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
    std::lock_guard<Lock> guard(lock);
    delete event;
    return sticky_error;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
    Call call(__func__);
    expect_settled(resolve(stream));
    *event = {resolve(stream), resolve(stream)->queued, resolve(stream)->clock};
    return sticky_error;
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned) {
    Call call(__func__);
    if (!event->stream)
        report("a wait for an event that was never recorded");
    queue(stream, [from = event->stream, position = event->position] { return advance(from, position); });
    merge(resolve(stream)->clock, event->clock);
    return sticky_error;
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
    Call call(__func__);
    if (!event->stream)
        report("a query of an event that was never recorded");
    if (!event->asked)
        let_some_streams_run_ahead();
    event->asked = true;
    bool done = advance(event->stream, event->position);
    if (done)
        merge(host_clock, event->clock);
    return sticky_error ? sticky_error : done ? cudaSuccess : cudaErrorNotReady;
}

/* Unlike a query, it lets no stream go on, so it hides no missing wait. */
cudaError_t cudaEventElapsedTime(float *milliseconds, cudaEvent_t start, cudaEvent_t end) {
    std::lock_guard<Lock> guard(lock);
    if (!start->stream || !end->stream)
        report("the time of an event that was never recorded");
    *milliseconds = std::chrono::duration<float, std::milli>(end->recorded - start->recorded).count();
    return end->stream->done >= end->position ? cudaSuccess : cudaErrorNotReady;
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
    cudaError_t state;
    while ((state = cudaEventQuery(event)) == cudaErrorNotReady)
        usleep(POLL_US);
    return state;
}
