#include "bench/cluster_model/memory.hpp"

#include <cstring>
#include <cuda_runtime_api.h>
#include <map>
#include <sys/mman.h>

#include "bench/cluster_model/machine.hpp"
#include "bench/cluster_model/seams.h"
#include "zerocast.h"

using namespace model;

namespace {

struct Region {
    size_t bytes;
    Place place;
};

using Regions = std::map<const char *, Region, std::greater<>>;

} // namespace

static Regions reserved, registered;

static const Region *find(const Regions &regions, const void *memory) {
    auto below = regions.lower_bound((const char *)memory);
    return below != regions.end() && memory < below->first + below->second.bytes ? &below->second : nullptr;
}

void *model::reserve(size_t bytes, Place place) {
    void *memory = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (memory == MAP_FAILED)
        fail("the system refused %zu bytes of addresses; see `ulimit -v` and vm.overcommit_memory", bytes);
    madvise(memory, bytes, MADV_NOHUGEPAGE);
    reserved[(const char *)memory] = {bytes, place};
    return memory;
}

Place model::place_of(const void *memory) {
    const Region *region = find(registered, memory);
    region = region ? region : find(reserved, memory);
    return region ? region->place : Place::PAGEABLE;
}

static size_t release(void *memory) {
    if (!memory)
        return 0;
    size_t bytes = reserved.at((const char *)memory).bytes;
    reserved.erase((const char *)memory);
    munmap(memory, bytes);
    return bytes;
}

static bool is_hollow(const void *memory, size_t bytes) {
    return bytes > LARGEST_CARRIED && find(reserved, memory);
}

extern "C" {

cudaError_t cudaMemGetInfo(size_t *available, size_t *total) {
    *total = (size_t)costs.device_capacity;
    *available = *total - (size_t)counts_of(this_rank()).device_bytes;
    return cudaSuccess;
}

cudaError_t cudaMalloc(void **memory, size_t bytes) {
    Counts &counts = counts_of(this_rank());
    if (counts.device_bytes + (double)bytes > costs.device_capacity)
        return cudaErrorMemoryAllocation;
    counts.device_bytes += (double)bytes;
    counts.peak_device_bytes = std::max(counts.peak_device_bytes, counts.device_bytes);
    *memory = reserve(bytes, Place::DEVICE);
    return cudaSuccess;
}

cudaError_t cudaFree(void *memory) {
    counts_of(this_rank()).device_bytes -= (double)release(memory);
    return cudaSuccess;
}

cudaError_t cudaHostAlloc(void **memory, size_t bytes, unsigned) {
    *memory = reserve(bytes, Place::PINNED);
    return cudaSuccess;
}

cudaError_t cudaFreeHost(void *memory) {
    release(memory);
    return cudaSuccess;
}

cudaError_t cudaHostRegister(void *memory, size_t bytes, unsigned) {
    registered[(const char *)memory] = {bytes, Place::PINNED};
    return cudaSuccess;
}

cudaError_t cudaHostUnregister(void *memory) {
    registered.erase((const char *)memory);
    return cudaSuccess;
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes *attributes, const void *memory) {
    Place place = place_of(memory);
    *attributes = {place == Place::DEVICE   ? cudaMemoryTypeDevice
                   : place == Place::PINNED ? cudaMemoryTypeHost
                                            : cudaMemoryTypeUnregistered};
    return cudaSuccess;
}

uint64_t __wrap_zc_available_memory() {
    return (uint64_t)costs.host_capacity;
}

zc_status __wrap_zc_pages_reserve(size_t bytes, void **memory) {
    *memory = bytes ? reserve(bytes, Place::PAGEABLE) : nullptr;
    return ZC_OK;
}

void __wrap_zc_pages_release(void *memory, size_t) {
    release(memory);
}

void model_pass_over_host_memory(double bytes) {
    do_work(work_on(HOST_MEMORY, bytes));
}

void *__real_memcpy(void *out, const void *in, size_t bytes);
void *__real_memset(void *out, int value, size_t bytes);

/* Offload to memory that is not pinned goes through here. */
void *__wrap_memcpy(void *out, const void *in, size_t bytes) {
    if (!is_hollow(out, bytes) && !is_hollow(in, bytes))
        return __real_memcpy(out, in, bytes);
    model_pass_over_host_memory(2 * (double)bytes);
    return out;
}

void *__wrap_memset(void *out, int value, size_t bytes) {
    if (!is_hollow(out, bytes))
        return __real_memset(out, value, bytes);
    model_pass_over_host_memory((double)bytes);
    return out;
}
}
