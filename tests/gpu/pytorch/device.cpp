/* Gives a PyTorch that was built without CUDA the simulated GPU as its CUDA device: streams, events and memory. */
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/CachingDeviceAllocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <unistd.h>

#include "tests/gpu/sim/framework.h"

using namespace c10;

namespace {

constexpr unsigned POLL_US = 50;

Device this_device() {
    return {kCUDA, (DeviceIndex)sim_device()};
}

void *handle_of(const Stream &stream) {
    return (void *)stream.id();
}

Stream stream_of(void *handle, Device device) {
    return Stream(Stream::UNSAFE, device.has_index() ? device : this_device(), (StreamId)handle);
}

struct Guard : impl::DeviceGuardImplInterface {
    DeviceType type() const override {
        return kCUDA;
    }
    DeviceIndex deviceCount() const noexcept override {
        return (DeviceIndex)sim_device_count();
    }
    Device getDevice() const override {
        return this_device();
    }
    void uncheckedSetDevice(Device device) const noexcept override {
        sim_set_device(device.index());
    }
    void setDevice(Device device) const override {
        TORCH_CHECK(device.index() < deviceCount(), "CUDA error: invalid device ordinal");
        sim_set_device(device.index());
    }
    Device exchangeDevice(Device device) const override {
        Device former = this_device();
        setDevice(device);
        return former;
    }

    Stream getStream(Device device) const override {
        return stream_of(sim_stream(), device);
    }
    Stream getDefaultStream(Device device) const override {
        return stream_of(nullptr, device);
    }
    Stream getNewStream(Device device, int) const override {
        return stream_of(sim_stream_new(), device);
    }
    Stream exchangeStream(Stream stream) const override {
        Stream former = getStream(stream.device());
        sim_set_stream(handle_of(stream));
        return former;
    }
    bool queryStream(const Stream &stream) const override {
        void *event = nullptr;
        sim_event_record(&event, handle_of(stream));
        bool is_idle = sim_event_query(event);
        sim_event_destroy(event);
        return is_idle;
    }
    void synchronizeStream(const Stream &stream) const override {
        while (!queryStream(stream))
            usleep(POLL_US);
    }
    void synchronizeDevice(DeviceIndex) const override {
        sim_synchronize();
    }

    void record(void **event, const Stream &stream, DeviceIndex, EventFlag) const override {
        sim_event_record(event, handle_of(stream));
    }
    void block(void *event, const Stream &stream) const override {
        sim_event_wait(event, handle_of(stream));
    }
    bool queryEvent(void *event) const override {
        return sim_event_query(event);
    }
    void synchronizeEvent(void *event) const override {
        while (!sim_event_query(event))
            usleep(POLL_US);
    }
    double elapsedTime(void *start, void *end, DeviceIndex) const override {
        return sim_event_milliseconds(start, end);
    }
    void destroyEvent(void *event, DeviceIndex) const noexcept override {
        sim_event_destroy(event);
    }
    void recordDataPtrOnStream(const DataPtr &memory, const Stream &stream) const override {
        sim_record_stream(memory.get(), handle_of(stream));
    }
};

struct CachingAllocator : DeviceAllocator {
    DataPtr allocate(size_t bytes) override {
        void *memory = bytes ? sim_allocate(bytes, sim_stream()) : nullptr;
        TORCH_CHECK_WITH(OutOfMemoryError, memory || !bytes, "CUDA out of memory. Tried to allocate ", bytes, " bytes");
        return {memory, memory, sim_free, this_device()};
    }
    void copy_data(void *out, const void *in, size_t bytes) const override {
        sim_operation_begin();
        sim_operation_uses(in, bytes, false, "a storage's copy");
        sim_operation_uses(out, bytes, true, "a storage's copy");
        default_copy_data(out, in, bytes);
        sim_operation_end();
    }
    bool initialized() override {
        return true;
    }
    void emptyCache(MempoolId_t) override {
        sim_empty_cache();
    }
    void recordStream(const DataPtr &memory, Stream stream) override {
        sim_record_stream(memory.get(), handle_of(stream));
    }
    CachingDeviceAllocator::DeviceStats getDeviceStats(DeviceIndex) override {
        sim_memory now;
        sim_memory_now(&now);
        CachingDeviceAllocator::DeviceStats stats;
        stats.allocated_bytes[0].current = (int64_t)now.allocated;
        stats.allocated_bytes[0].peak = (int64_t)now.most_allocated;
        stats.reserved_bytes[0].current = (int64_t)now.reserved;
        stats.reserved_bytes[0].peak = (int64_t)now.most_reserved;
        stats.active_bytes = stats.allocated_bytes;
        return stats;
    }
    void resetAccumulatedStats(DeviceIndex) override {
    }
    void resetPeakStats(DeviceIndex) override {
        sim_reset_peaks();
    }
    std::pair<size_t, size_t> getMemoryInfo(DeviceIndex) override {
        sim_memory now;
        sim_memory_now(&now);
        return {now.free, now.total};
    }
};

/* The device draws its random numbers from the CPU's generator, and pinned memory is ordinary memory. */
struct CUDAHooks : at::CUDAHooksInterface {
    explicit CUDAHooks(at::CUDAHooksArgs) {
    }
    void init() const override {
    }
    bool isBuilt() const override {
        return true;
    }
    bool isAvailable() const override {
        return hasCUDA();
    }
    bool hasCUDA() const override {
        return sim_device_count() > 0;
    }
    bool hasPrimaryContext(DeviceIndex) const override {
        return true;
    }
    DeviceIndex deviceCount() const override {
        return (DeviceIndex)sim_device_count();
    }
    DeviceIndex getCurrentDevice() const override {
        return this_device().index();
    }
    Device getDeviceFromPtr(void *) const override {
        return this_device();
    }
    const at::Generator &getDefaultGenerator(DeviceIndex) const override {
        return at::detail::getDefaultCPUGenerator();
    }
    at::Generator getNewGenerator(DeviceIndex) const override {
        return at::detail::createCPUGenerator();
    }
    Allocator *getPinnedMemoryAllocator() const override {
        return GetCPUAllocator();
    }
    Allocator *getCUDADeviceAllocator() const override {
        return GetAllocator(kCUDA);
    }
};

} // namespace

C10_REGISTER_GUARD_IMPL(CUDA, Guard);
REGISTER_ALLOCATOR(kCUDA, new CachingAllocator)

namespace at {
REGISTER_CUDA_HOOKS(CUDAHooks) /* PyTorch looks for this name */
}
