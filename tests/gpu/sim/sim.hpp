/* A simulated GPU: stand-ins for the calls that Zerocast makes to the CUDA runtime, NCCL and cuBLASLt.
 *
 * Work runs only when someone asks for its result. At such a moment, each other stream is either left standing or run
 * first as far as it can go, as a seed decides. Whatever would be a race, a hang or undefined on hardware ends the
 * process with a report. The environment describes the machine:
 *
 *     ZC_SIM_SEED, ZC_SIM_GPUS, ZC_SIM_DRIVER (as 13000; 0 is none), ZC_SIM_NCCL (as 22800), ZC_SIM_MEBIBYTES,
 *     ZC_SIM_FUSED_GELU
 *     ZC_SIM_FAULT=KIND:RANK:NTH, where KIND is oom, sticky, async, stall or swap (with the next collective) */
#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>
#include <deque>
#include <functional>
#include <map>
#include <mutex>

namespace sim {

/* False while it must wait for another rank. */
using Work = std::function<bool()>;
/* For each stream, the position up to which its work comes before something. */
using Clock = std::map<cudaStream_t, uint64_t>;

/* A thread that waits for it gives up Python's lock meanwhile, since PyTorch may take that within an operation. */
struct Lock : std::recursive_mutex {
    void lock();
};

extern Lock lock;
extern cudaError_t sticky_error;
extern int collectives_in_flight;

[[noreturn]] void report(const char *format, ...) __attribute__((format(printf, 1, 2)));
long setting(const char *name, long otherwise);
void seed(long number);
uint64_t draw(uint64_t limit);
/* Counts one more occasion of this kind of fault. True if it is the one to fail. */
bool fault_strikes(const char *kind);

/* Every call that uses the device starts with one of these. */
struct Call {
    std::lock_guard<Lock> guard{lock};
    explicit Call(const char *name);
};

/* NULL is the default stream. */
cudaStream_t resolve(cudaStream_t stream);
void queue(cudaStream_t stream, Work work);
/* Runs all that is queued on a stream, or as much as can run. */
bool run_stream(cudaStream_t stream);
/* While NCCL has yet to put its kernel on a stream, nothing else may be queued there. */
void set_launch_pending(cudaStream_t stream, bool pending);

/* Device memory can be touched only while one of these lives. */
struct Access {
    Access();
    ~Access();
};
/* cudaMalloc and cudaFree without their checks. NULL is out of memory. */
void *allocate(size_t bytes);
void deallocate(void *memory);
bool is_device_memory(const void *memory, size_t bytes);
void expect_device_memory(const void *memory, size_t bytes, const char *use);

cudaError_t launch(const cudaLaunchConfig_t *config, const void *kernel, std::function<void()> thread);
void block_barrier();
void warp_barrier();
uint64_t shuffle(uint64_t value, unsigned lane_mask);

} // namespace sim

struct CUstream_st {
    std::deque<sim::Work> waiting;
    uint64_t queued = 0, done = 0;
    bool launch_pending = false;
    sim::Clock clock; /* of the work that is queued next */
};
