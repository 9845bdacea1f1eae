#include "framework.h"

#include <unistd.h>

#include <memory>
#include <set>

#include "launch_order.hpp"
#include "races.hpp"

using namespace sim;

namespace {

constexpr size_t GRANULE = 512;
constexpr unsigned POLL_US = 50;

struct Block {
    size_t bytes;
    cudaStream_t stream;
    std::set<cudaStream_t> other_streams;
    Clock busy_until;
};

/* Never destroyed, since a framework frees tensors as the process ends. */
auto &blocks = *new std::map<void *, Block>;
auto &cached = *new std::multimap<std::pair<cudaStream_t, size_t>, void *>;
sim_memory counts;

thread_local int current_device = 0, depth = 0;
thread_local cudaStream_t current_stream = nullptr;
thread_local std::unique_ptr<Access> open_memory;

void *take_cached(size_t bytes, cudaStream_t stream) {
    auto [first, end] = cached.equal_range({stream, bytes});
    for (auto entry = first; entry != end; ++entry) {
        void *memory = entry->second;
        bool is_idle = true;
        for (auto [other, position] : blocks[memory].busy_until)
            is_idle &= follows(stream, other, position);
        if (is_idle)
            return cached.erase(entry), memory;
    }
    return nullptr;
}

} // namespace

void sim_framework_start() {
    checks_races = true;
}

void sim_seed(long number) {
    std::lock_guard<Lock> guard(lock);
    seed(number);
}

int sim_device_count() {
    int count = 0;
    cudaGetDeviceCount(&count);
    return count;
}

int sim_device() {
    return current_device;
}

void sim_set_device(int device) {
    cudaSetDevice(current_device = device);
}

void *sim_stream() {
    return current_stream;
}

void sim_set_stream(void *stream) {
    current_stream = (cudaStream_t)stream;
}

void *sim_stream_new() {
    cudaStream_t stream;
    cudaSetDevice(current_device);
    cudaStreamCreateWithPriority(&stream, cudaStreamNonBlocking, 0);
    return stream;
}

long sim_stream_length(void *stream) {
    std::lock_guard<Lock> guard(lock);
    return (long)resolve((cudaStream_t)stream)->queued;
}

void sim_event_record(void **event, void *stream) {
    cudaSetDevice(current_device);
    if (!*event)
        cudaEventCreateWithFlags((cudaEvent_t *)event, 0);
    cudaEventRecord((cudaEvent_t)*event, (cudaStream_t)stream);
}

void sim_event_wait(void *event, void *stream) {
    cudaSetDevice(current_device);
    if (event)
        cudaStreamWaitEvent((cudaStream_t)stream, (cudaEvent_t)event, 0);
}

bool sim_event_query(void *event) {
    cudaSetDevice(current_device);
    return !event || cudaEventQuery((cudaEvent_t)event) != cudaErrorNotReady;
}

float sim_event_milliseconds(void *start, void *end) {
    float milliseconds = 0;
    cudaEventElapsedTime(&milliseconds, (cudaEvent_t)start, (cudaEvent_t)end);
    return milliseconds;
}

void sim_event_destroy(void *event) {
    cudaEventDestroy((cudaEvent_t)event);
}

void sim_synchronize() {
    cudaSetDevice(current_device);
    cudaDeviceSynchronize();
}

void *sim_allocate(size_t wanted, void *given) {
    size_t bytes = (wanted + GRANULE - 1) / GRANULE * GRANULE;
    cudaStream_t stream = resolve((cudaStream_t)given);
    for (int tries = 0; tries < 2; tries++) {
        if (tries && !depth)
            sim_empty_cache();
        std::lock_guard<Lock> guard(lock);
        void *memory = take_cached(bytes, stream);
        if (!memory && (memory = allocate(bytes)))
            counts.most_reserved = std::max(counts.most_reserved, counts.reserved += bytes);
        if (memory) {
            blocks[memory] = {bytes, stream};
            counts.most_allocated = std::max(counts.most_allocated, counts.allocated += bytes);
            return memory;
        }
    }
    return nullptr;
}

void sim_free(void *memory) {
    std::lock_guard<Lock> guard(lock);
    auto found = blocks.find(memory);
    if (found == blocks.end())
        report("the framework frees memory that is not its own");
    Block &block = found->second;
    for (cudaStream_t other : block.other_streams)
        block.busy_until[other] = other->queued;
    counts.allocated -= block.bytes;
    cached.insert({{block.stream, block.bytes}, memory});
}

void sim_record_stream(void *memory, void *stream) {
    std::lock_guard<Lock> guard(lock);
    if (auto found = blocks.find(memory); found != blocks.end())
        found->second.other_streams.insert(resolve((cudaStream_t)stream));
}

/* Each cudaFree waits for the device. */
void sim_empty_cache() {
    std::unique_lock<Lock> guard(lock);
    auto idle = std::move(cached);
    cached.clear();
    guard.unlock();
    if (!idle.empty())
        sim_synchronize();
    guard.lock();
    Access access;
    for (auto [key, memory] : idle) {
        counts.reserved -= key.second;
        blocks.erase(memory);
        deallocate(memory);
    }
}

void sim_memory_now(sim_memory *memory) {
    cudaSetDevice(current_device);
    std::lock_guard<Lock> guard(lock);
    *memory = counts;
    cudaMemGetInfo(&memory->free, &memory->total);
}

void sim_reset_peaks() {
    std::lock_guard<Lock> guard(lock);
    counts.most_allocated = counts.allocated;
    counts.most_reserved = counts.reserved;
}

/* The host learns nothing from this wait, which a real operation would make on the GPU. */
void sim_operation_begin() {
    if (depth++)
        return;
    for (lock.lock(); !run_stream(current_stream); lock.lock()) {
        lock.unlock();
        usleep(POLL_US);
    }
    open_memory = std::make_unique<Access>();
}

void sim_operation_uses(const void *memory, size_t bytes, bool writes, const char *what) {
    expect_device_memory(memory, bytes, what);
    note_use(current_stream, memory, bytes, writes ? Use::WRITE : Use::READ, what, true);
}

void sim_operation_end() {
    if (--depth)
        return;
    queue(current_stream, [] { return true; });
    run_stream(current_stream);
    open_memory.reset();
    lock.unlock();
}

void sim_note_launch(uint64_t communicator, const int *members, int count) {
    std::lock_guard<Lock> guard(lock);
    note_launch(current_stream, communicator, {members, members + count});
    queue(current_stream, [] { return true; });
}
