/* Runs a kernel's threads as fibers, one block at a time. A thread runs until it must wait for another, and the order
 * of threads is drawn, so that a missing barrier shows. */
#undef _FORTIFY_SOURCE /* it forbids a jump to another stack */
#include <setjmp.h>
#include <ucontext.h>

#include <cstring>
#include <map>
#include <vector>

#include "races.hpp"

constexpr size_t DEFAULT_SHARED_BYTES = 48 << 10, MOST_SHARED_BYTES = 99 << 10;

uint3 threadIdx, blockIdx;
dim3 blockDim, gridDim;
alignas(128) thread_local unsigned char dynamic_shared[MOST_SHARED_BYTES];

using namespace sim;

namespace {

constexpr unsigned MOST_THREADS = 1024, WARP = 32, STACK_BYTES = 96 << 10;

struct Barrier {
    unsigned arrived, passed;
};

struct Fiber {
    jmp_buf place;
    std::vector<char> stack;
    bool finished;
    const Barrier *awaited;
    unsigned awaited_pass, shuffles;
    uint64_t offered[2];
};

Fiber fibers[MOST_THREADS];
Barrier whole_block, warps[MOST_THREADS / WARP];
jmp_buf scheduler;
const std::function<void()> *body;
std::map<const void *, size_t> shared_limits;

void yield() {
    if (!_setjmp(fibers[threadIdx.x].place))
        _longjmp(scheduler, 1);
}

void fiber_main() {
    for (;;) {
        (*body)();
        fibers[threadIdx.x].finished = true;
        yield();
    }
}

__attribute__((noinline)) void resume(Fiber &fiber) {
    if (_setjmp(scheduler))
        return;
    if (!fiber.stack.empty())
        _longjmp(fiber.place, 1);
    fiber.stack.resize(STACK_BYTES);
    ucontext_t context;
    getcontext(&context);
    context.uc_stack = {fiber.stack.data(), 0, STACK_BYTES};
    makecontext(&context, fiber_main, 0);
    setcontext(&context);
}

void await(Barrier &barrier, unsigned members) {
    Fiber &fiber = fibers[threadIdx.x];
    fiber.awaited = &barrier;
    fiber.awaited_pass = barrier.passed;
    if (++barrier.arrived == members)
        barrier = {0, barrier.passed + 1};
    yield();
}

void run_block() {
    for (unsigned i = 0; i < blockDim.x; i++) {
        fibers[i].finished = false;
        fibers[i].awaited = nullptr;
        fibers[i].shuffles = 0;
    }
    bool backwards = draw(2);
    for (unsigned left = blockDim.x; left;) {
        bool moved = false;
        for (unsigned i = 0; i < blockDim.x; i++) {
            threadIdx.x = backwards ? blockDim.x - 1 - i : i;
            Fiber &fiber = fibers[threadIdx.x];
            if (fiber.finished || (fiber.awaited && fiber.awaited->passed == fiber.awaited_pass))
                continue;
            resume(fiber);
            left -= fiber.finished;
            moved = true;
        }
        if (!moved)
            report("some of a kernel's threads never reach a barrier or shuffle that others wait at");
    }
}

} // namespace

void sim::block_barrier() {
    await(whole_block, blockDim.x);
}

void sim::warp_barrier() {
    await(warps[threadIdx.x / WARP], WARP);
}

uint64_t sim::shuffle(uint64_t value, unsigned lane_mask) {
    unsigned slot = fibers[threadIdx.x].shuffles++ % 2;
    fibers[threadIdx.x].offered[slot] = value;
    warp_barrier();
    return fibers[threadIdx.x ^ lane_mask].offered[slot];
}

cudaError_t sim::launch(const cudaLaunchConfig_t *given, const void *kernel, std::function<void()> thread) {
    Call call("a kernel launch");
    cudaLaunchConfig_t config = *given;
    auto limit = shared_limits.find(kernel);
    if (!config.gridDim.x || !config.gridDim.y || config.gridDim.y > 65535 || config.blockDim.x > MOST_THREADS ||
        config.dynamicSmemBytes > (limit == shared_limits.end() ? DEFAULT_SHARED_BYTES : limit->second))
        report("a launch with too many or too few threads, or too much shared memory");
    queue(config.stream, shielded(config.stream, [config, thread = std::move(thread)] {
              if (fault_strikes("sticky"))
                  return sticky_error = cudaErrorIllegalAddress, true;
              body = &thread;
              gridDim = config.gridDim;
              blockDim = config.blockDim;
              for (blockIdx.y = 0; blockIdx.y < gridDim.y; blockIdx.y++) {
                  for (blockIdx.x = 0; blockIdx.x < gridDim.x; blockIdx.x++) {
                      memset(dynamic_shared, 0xff, config.dynamicSmemBytes + 1);
                      run_block();
                      if (dynamic_shared[config.dynamicSmemBytes] != 0xff)
                          report("a kernel wrote past its shared memory");
                  }
              }
              return true;
          }));
    return sticky_error;
}

cudaError_t cudaFuncSetAttribute(const void *kernel, cudaFuncAttribute, int bytes) {
    Call call(__func__);
    shared_limits[kernel] = (size_t)bytes;
    return (size_t)bytes < MOST_SHARED_BYTES ? sticky_error : cudaErrorInvalidValue;
}

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes *, const void *) {
    return cudaGetLastError();
}
