/* Device memory is unreadable except while simulated work runs, and full of NaNs when fresh or freed. */
#include <sys/mman.h>

#include <csignal>
#include <cstring>
#include <map>

#include "races.hpp"

using namespace sim;

namespace {

constexpr size_t GAP = 256, PAGE = 2 << 20, POISON = 0xff;
using Blocks = std::map<char *, size_t>;

const size_t capacity = (size_t)setting("ZC_SIM_MEBIBYTES", 2048) << 20;
/* On huge pages, whose protection is quick to change. */
char *const arena = [] {
    void *memory = mmap(nullptr, capacity + 2 * PAGE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    madvise(memory, capacity + 2 * PAGE, MADV_HUGEPAGE);
    return (char *)memory + PAGE - (uintptr_t)memory % PAGE;
}();
size_t extent = 0, used = 0;
int accesses = 0;
/* Never destroyed, since a framework frees tensors as the process ends. */
Blocks &on_device = *new Blocks, &pinned = *new Blocks;

bool holds(const Blocks &blocks, const void *memory, size_t bytes) {
    auto block = blocks.upper_bound((char *)memory);
    return block-- != blocks.begin() && (const char *)memory + bytes <= block->first + block->second;
}

void on_fault(int number, siginfo_t *info, void *) {
    if ((size_t)((char *)info->si_addr - arena) < capacity)
        report("the host touched device memory");
    signal(number, SIG_DFL);
}

void expect_quiet(const char *name) {
    if (collectives_in_flight && !sticky_error)
        report("%s with a collective in flight, which can deadlock", name);
}

void expect_copyable(const void *memory, size_t bytes) {
    if (!holds(on_device, memory, bytes) && !holds(pinned, memory, bytes))
        report("cudaMemcpyAsync on memory that is pageable or freed, or past an allocation's end");
}

} // namespace

Access::Access() {
    if (accesses++ == 0)
        mprotect(arena, extent, PROT_READ | PROT_WRITE);
}

Access::~Access() {
    if (--accesses == 0)
        mprotect(arena, extent, PROT_NONE);
}

bool sim::is_device_memory(const void *memory, size_t bytes) {
    return holds(on_device, memory, bytes);
}

void sim::expect_device_memory(const void *memory, size_t bytes, const char *use) {
    if (bytes && !holds(on_device, memory, bytes))
        report("%s on %zu bytes that are not within one device allocation", use, bytes);
}

void *sim::allocate(size_t bytes) {
    struct sigaction action = {};
    action.sa_sigaction = on_fault;
    action.sa_flags = SA_SIGINFO;
    sigaction(SIGSEGV, &action, nullptr);
    size_t span = (bytes + GAP - 1) / GAP * GAP + GAP;
    char *at = arena;
    for (auto block = on_device.begin(); block != on_device.end() && at + span > block->first; ++block)
        at = block->first + (block->second + GAP - 1) / GAP * GAP + GAP;
    if (fault_strikes("oom") || span > (size_t)(arena + capacity - at))
        return nullptr;
    extent = std::max(extent, ((size_t)(at - arena) + span + PAGE - 1) / PAGE * PAGE);
    Access access;
    mprotect(arena, extent, PROT_READ | PROT_WRITE); /* it may have grown within another access */
    memset(at, POISON, span);
    used += on_device[at] = bytes;
    return at;
}

void sim::deallocate(void *memory) {
    auto block = on_device.find((char *)memory);
    if (block == on_device.end())
        report("cudaFree of memory that is not allocated");
    Access access;
    if ((unsigned char)block->first[block->second] != POISON)
        report("a kernel wrote past the end of an allocation");
    memset(memory, POISON, block->second);
    used -= block->second;
    on_device.erase(block);
}

cudaError_t cudaMalloc(void **memory, size_t bytes) {
    Call call(__func__);
    expect_quiet(__func__);
    if (sticky_error)
        return sticky_error;
    *memory = allocate(bytes);
    return *memory ? cudaSuccess : cudaErrorMemoryAllocation;
}

cudaError_t cudaFree(void *memory) {
    Call call(__func__);
    if (!memory)
        return cudaSuccess;
    expect_quiet(__func__);
    deallocate(memory);
    return sticky_error;
}

cudaError_t cudaHostAlloc(void **memory, size_t bytes, unsigned) {
    Call call(__func__);
    expect_quiet(__func__);
    if (fault_strikes("oom"))
        return cudaErrorMemoryAllocation;
    *memory = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    pinned[(char *)*memory] = bytes;
    return sticky_error;
}

cudaError_t cudaFreeHost(void *memory) {
    Call call(__func__);
    if (memory) {
        expect_quiet(__func__);
        munmap(memory, pinned.at((char *)memory));
        pinned.erase((char *)memory);
    }
    return sticky_error;
}

cudaError_t cudaHostRegister(void *memory, size_t bytes, unsigned) {
    Call call(__func__);
    expect_quiet(__func__);
    if (holds(pinned, memory, 1))
        report("cudaHostRegister of memory that is pinned already");
    if (fault_strikes("oom"))
        return cudaErrorMemoryAllocation;
    pinned[(char *)memory] = bytes;
    return sticky_error;
}

cudaError_t cudaHostUnregister(void *memory) {
    Call call(__func__);
    expect_quiet(__func__);
    if (!pinned.erase((char *)memory))
        report("cudaHostUnregister of memory that is not pinned");
    return sticky_error;
}

cudaError_t cudaMemGetInfo(size_t *free_bytes, size_t *total) {
    Call call(__func__);
    *free_bytes = capacity - used;
    *total = capacity;
    return sticky_error;
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes *attributes, const void *memory) {
    Call call(__func__);
    attributes->type = holds(on_device, memory, 1) ? cudaMemoryTypeDevice
                       : holds(pinned, memory, 1)  ? cudaMemoryTypeHost
                                                   : cudaMemoryTypeUnregistered;
    return sticky_error;
}

cudaError_t cudaMemcpyAsync(void *out, const void *in, size_t bytes, cudaMemcpyKind, cudaStream_t stream) {
    Call call(__func__);
    expect_copyable(out, bytes);
    expect_copyable(in, bytes);
    note_use(stream, in, bytes, Use::READ, "a copy");
    note_use(stream, out, bytes, Use::WRITE, "a copy");
    queue(stream, [=] { return memcpy(out, in, bytes), true; });
    return sticky_error;
}

cudaError_t cudaMemsetAsync(void *memory, int value, size_t bytes, cudaStream_t stream) {
    Call call(__func__);
    expect_device_memory(memory, bytes, __func__);
    note_use(stream, memory, bytes, Use::WRITE, "cudaMemsetAsync");
    queue(stream, [=] { return memset(memory, value, bytes), true; });
    return sticky_error;
}
