/* Opens a GPU, and reserves its memory. */
#include <stdlib.h>

#include "base/text.h"
#include "gpu/kernels.h"
#include "gpu/open.h"
#include "gpu/products.h"

enum { OLDEST_ARCHITECTURE = 8 };

typedef struct memory_task {
    zc_cuda_stream *stream;
    void **memory;
    size_t *bytes;
    cudaError_t *error;
} memory_task;

static cudaError_t allocate(const zc_device *device, void **memory, size_t bytes) {
    if (!device->allocator.allocate)
        return cudaMalloc(memory, bytes);
    *memory = device->allocator.allocate(device->allocator.context, bytes);
    return *memory ? cudaSuccess : cudaErrorMemoryAllocation;
}

static void deallocate(const zc_device *device, void *memory) {
    if (device->allocator.deallocate)
        device->allocator.deallocate(device->allocator.context, memory);
    else
        cudaFree(memory);
}

static void unregister(const zc_device *device, void *memory) {
    (void)device;
    cudaHostUnregister(memory);
}

/* Allocation may wait for the whole device, so it happens only while no collective is in flight, ours or the caller's.
 * The caller's thread waits for this task, and so leaves its stream alone. */
void zc_cuda_await_collectives_now(zc_cuda_stream *stream) {
    const zc_cuda_stream *guest = &zc_cuda_of(stream)->guest;
    if (guest->last_event)
        ZC_CUDA(stream, cudaStreamWaitEvent(stream->handle, guest->events[guest->last_event % ZC_CUDA_EVENTS], 0));
    zc_cuda_finish_now(stream);
}

static void reserve_now(void *payload) {
    memory_task *task = payload;
    zc_cuda_await_collectives_now(task->stream);
    *task->error = allocate(task->stream->base.device, task->memory, *task->bytes);
    if (*task->error != cudaSuccess) {
        cudaGetLastError(); /* a refusal need not be the end */
        return;
    }
    ZC_CUDA(task->stream, cudaMemsetAsync(*task->memory, 0, *task->bytes, task->stream->handle));
    zc_cuda_finish_now(task->stream);
}

typedef struct release_task {
    zc_cuda_stream *stream;
    void *memory;
    void (*call)(const zc_device *device, void *memory);
    zc_queue *others[ZC_CUDA_STREAMS];
    uint64_t positions[ZC_CUDA_STREAMS];
} release_task;

static zc_cuda_stream *first_stream(zc_device *device) {
    return ((zc_cuda_device *)device)->streams[1];
}

static void let_go_now(void *payload) {
    const release_task *task = payload;
    for (size_t i = 0; i < ZC_CUDA_STREAMS; i++)
        if (task->others[i])
            zc_cuda_await_queue_now(task->stream, task->others[i], task->positions[i]);
    zc_cuda_finish_now(task->stream);
    cudaDeviceSynchronize(); /* any stream's kernels may still be reading it */
    task->call(task->stream->base.device, task->memory);
}

static void let_go(zc_device *device, void *memory, void (*call)(const zc_device *device, void *memory)) {
    release_task task = {first_stream(device), memory, call};
    for (size_t i = 0; i < ZC_CUDA_STREAMS; i++) {
        const zc_cuda_stream *other = ((zc_cuda_device *)device)->streams[i];
        task.others[i] = other && other != task.stream ? other->base.queue : NULL;
        task.positions[i] = task.others[i] ? zc_queue_position(task.others[i]) : 0;
    }
    if (memory)
        zc_cuda_submit(&task.stream->base, let_go_now, &task, sizeof task);
}

static void pin_now(void *payload) {
    memory_task *task = payload;
    zc_cuda_await_collectives_now(task->stream);
    *task->error = cudaHostRegister(*task->memory, *task->bytes, cudaHostRegisterDefault);
    if (*task->error != cudaSuccess)
        cudaGetLastError();
}

static void measure_now(void *payload) {
    memory_task *task = payload;
    size_t total;
    ZC_CUDA(task->stream, cudaMemGetInfo(task->bytes, &total));
}

static cudaError_t on_lead_stream(zc_device *device, zc_queue_task run, void **memory, size_t *bytes) {
    zc_cuda_stream *lead = first_stream(device);
    cudaError_t error = cudaSuccess;
    zc_cuda_submit(&lead->base, run, &(memory_task){lead, memory, bytes, &error}, sizeof(memory_task));
    zc_queue_await(lead->base.queue, zc_queue_position(lead->base.queue));
    return error;
}

static uint64_t available(zc_device *device) {
    size_t bytes = 0;
    on_lead_stream(device, measure_now, NULL, &bytes);
    return bytes;
}

static void measure_memory(zc_device *device, uint64_t *used, uint64_t *total) {
    size_t unused = 0, all = 0;
    ZC_CUDA(&((zc_cuda_device *)device)->caller, cudaMemGetInfo(&unused, &all));
    *used = all - unused;
    *total = all;
}

static zc_status reserve(zc_device *device, size_t bytes, void **memory) {
    const zc_cuda_device *gpu = (zc_cuda_device *)device;
    *memory = NULL;
    cudaError_t error = bytes ? on_lead_stream(device, reserve_now, memory, &bytes) : cudaSuccess;
    if (error == cudaErrorMemoryAllocation)
        return ZC_FAIL(ZC_ERR_MEMORY, "GPU %d refused %s of memory; it has %s free", device->index,
                       zc_bytes_label(bytes).text, zc_bytes_label(available(device)).text);
    zc_cuda_check(gpu, error, "cudaMalloc");
    return zc_fault_check(gpu->interface.fault);
}

static void release(zc_device *device, void *memory, size_t bytes) {
    (void)bytes;
    let_go(device, memory, deallocate);
}

static zc_status pin(zc_device *device, void *memory, size_t bytes) {
    cudaError_t error = on_lead_stream(device, pin_now, &memory, &bytes);
    if (error != cudaSuccess)
        return ZC_FAIL(ZC_ERR_MEMORY, "the system refused to pin %s of memory for GPU %d (%s); set pin_memory to false",
                       zc_bytes_label(bytes).text, device->index, cudaGetErrorString(error));
    return ZC_OK;
}

static void unpin(zc_device *device, void *memory) {
    let_go(device, memory, unregister);
}

static bool reaches(zc_device *device, const void *memory) {
    (void)device;
    return zc_cuda_reaches(memory);
}

static void destroy(zc_device *device) {
    zc_cuda_close_products((zc_cuda_device *)device);
    zc_cuda_destroy_events(&((zc_cuda_device *)device)->caller);
    zc_cuda_destroy_events(&((zc_cuda_device *)device)->guest);
    free(device);
}

/* From the tensor cores' rate for each processor and clock, which is known for the GPUs of data centres. */
static double peak_flops(zc_cuda_device *gpu, int major) {
    int minor = 0, kilohertz = 0;
    ZC_CUDA(&gpu->caller, cudaDeviceGetAttribute(&minor, cudaDevAttrComputeCapabilityMinor, gpu->interface.index));
    ZC_CUDA(&gpu->caller, cudaDeviceGetAttribute(&kilohertz, cudaDevAttrClockRate, gpu->interface.index));
    double per_clock = major == 10 ? 8192 : major == 9 ? 4096 : major == 8 && minor == 0 ? 2048 : 0;
    return per_clock * gpu->processors * kilohertz * 1e3;
}

static zc_status open_gpu(zc_cuda_device *gpu) {
    int index = gpu->interface.index, architecture = 0;
    zc_cuda_stream *caller = &gpu->caller;
    if (!ZC_CUDA(caller, cudaSetDevice(index)) ||
        !ZC_CUDA(caller, cudaDeviceGetAttribute(&architecture, cudaDevAttrComputeCapabilityMajor, index)))
        return zc_fault_check(gpu->interface.fault);
    if (architecture < OLDEST_ARCHITECTURE)
        return ZC_FAIL(ZC_ERR_INPUT, "GPU %d has compute capability %d; Zerocast needs %d or more", index, architecture,
                       OLDEST_ARCHITECTURE);
    ZC_CUDA(caller, cudaDeviceGetAttribute(&gpu->processors, cudaDevAttrMultiProcessorCount, index));
    gpu->interface.peak_flops = peak_flops(gpu, architecture);
    ZC_CUDA(caller, zc_cuda_load_kernels());
    ZC_CUDA(caller, zc_cuda_make_events(caller));
    ZC_CUDA(caller, zc_cuda_make_events(&gpu->guest));
    return zc_fault_check(gpu->interface.fault);
}

zc_status zc_cuda_device_new(int index, int rank, zc_fault *fault, zc_device **device) {
    zc_cuda_device *gpu = calloc(1, sizeof *gpu);
    if (!gpu)
        return ZC_NO_MEMORY();
    gpu->interface =
        (zc_device){"cuda", index, fault, &gpu->caller.base, destroy, reserve, release, available, reaches, pin, unpin};
    gpu->interface.measure_memory = measure_memory;
    zc_cuda_bind_streams(&gpu->interface);
    zc_cuda_bind_spans(&gpu->interface);
    zc_cuda_bind_kernels(&gpu->interface);
    zc_cuda_bind_products(&gpu->interface);
    gpu->rank = rank;
    gpu->caller.base.device = gpu->guest.base.device = &gpu->interface;
    gpu->guest.index = ZC_CUDA_STREAMS;
    gpu->streams[0] = &gpu->caller;
    zc_status status = open_gpu(gpu);
    if (status == ZC_OK)
        *device = &gpu->interface;
    else
        destroy(&gpu->interface);
    return status;
}
