#include "gpu/stream.h"

#include <stdlib.h>
#include <time.h>

#include "base/numbers.h"

enum { BUSY_POLLS = 50, SHORT_PAUSE_NS = 20000 };

typedef struct event_task {
    zc_cuda_stream *stream;
    cudaEvent_t event;
} event_task;

bool zc_cuda_check(const zc_cuda_device *gpu, cudaError_t error, const char *what) {
    if (error != cudaSuccess)
        zc_fault_raise(gpu->interface.fault, error == cudaErrorMemoryAllocation ? ZC_ERR_MEMORY : ZC_ERR_SYSTEM,
                       "the GPU of rank %d failed: %s (CUDA error %d, seen in %.*s)", gpu->rank,
                       cudaGetErrorString(error), (int)error, (int)strcspn(what, "("), what);
    return !zc_fault_raised(gpu->interface.fault);
}

void zc_cuda_submit(zc_stream *stream, zc_queue_task task, void *payload, size_t size) {
    if (stream->queue)
        zc_queue_add(stream->queue, task, payload, size, NULL, 0);
    else
        task(payload);
}

void zc_cuda_pause(unsigned polls) {
    if (polls >= BUSY_POLLS)
        nanosleep(&(struct timespec){0, SHORT_PAUSE_NS}, NULL);
}

bool zc_cuda_reaches(const void *memory) {
    struct cudaPointerAttributes attributes;
    return cudaPointerGetAttributes(&attributes, memory) == cudaSuccess &&
           (attributes.type == cudaMemoryTypeDevice || attributes.type == cudaMemoryTypeManaged);
}

static void watch(void *context) {
    zc_cuda_stream *stream = context;
    zc_cuda_read_spans_now(stream);
    if (stream->watch)
        stream->watch(stream->watch_context);
}

/* It polls, because a failed collective may never complete. */
static bool await_event(zc_cuda_stream *stream, cudaEvent_t event, cudaError_t state) {
    for (unsigned polls = 0; state == cudaSuccess || state == cudaErrorNotReady; polls++) {
        state = cudaEventQuery(event);
        if (state == cudaErrorNotReady)
            cudaGetLastError(); /* or a later check could take it for a failure */
        if (state != cudaErrorNotReady || zc_fault_raised(stream->base.device->fault))
            break;
        watch(stream);
        zc_cuda_pause(polls);
    }
    zc_cuda_check(zc_cuda_of(stream), state == cudaErrorNotReady ? cudaSuccess : state, "a wait for its work");
    watch(stream);
    return !zc_fault_raised(stream->base.device->fault);
}

static bool await_handle(zc_cuda_stream *stream, cudaStream_t handle) {
    return await_event(stream, stream->event, cudaEventRecord(stream->event, handle));
}

void zc_cuda_finish_now(zc_cuda_stream *stream) {
    await_handle(stream, stream->handle);
}

static bool copy_beside(zc_cuda_stream *stream, cudaStream_t lane, void *out, const void *in, size_t bytes) {
    ZC_CUDA(stream, cudaEventRecord(stream->event, stream->handle));
    ZC_CUDA(stream, cudaStreamWaitEvent(lane, stream->event, 0));
    return ZC_CUDA(stream, cudaMemcpyAsync(out, in, bytes, cudaMemcpyDefault, lane)) && await_handle(stream, lane);
}

void zc_cuda_copy_now(zc_cuda_stream *stream, void *out, const void *in, size_t bytes) {
    if (!bytes || out == in || zc_fault_raised(stream->base.device->fault))
        return;
    bool to_device = zc_cuda_reaches(out), from_device = zc_cuda_reaches(in);
    if (to_device && from_device)
        ZC_CUDA(stream, cudaMemcpyAsync(out, in, bytes, cudaMemcpyDefault, stream->handle));
    else if (!to_device && !from_device && ZC_CUDA(stream, cudaGetLastError()))
        memcpy(out, in, bytes);
    for (size_t at = 0, piece; to_device != from_device && at < bytes; at += piece) {
        piece = zc_min(bytes - at, ZC_CUDA_STAGING_BYTES);
        if (to_device)
            memcpy(stream->pinned, (const char *)in + at, piece);
        if (!(to_device ? copy_beside(stream, stream->uploads, (char *)out + at, stream->pinned, piece)
                        : copy_beside(stream, stream->downloads, stream->pinned, (const char *)in + at, piece)))
            return;
        if (from_device)
            memcpy((char *)out + at, stream->pinned, piece);
    }
}

static void record_now(void *payload) {
    event_task *task = payload;
    ZC_CUDA(task->stream, cudaEventRecord(task->event, task->stream->handle));
}

static zc_mark mark(zc_stream *base) {
    zc_cuda_stream *stream = (zc_cuda_stream *)base;
    event_task task = {stream, stream->marks[++stream->last_mark % ZC_CUDA_MARKS]};
    zc_cuda_submit(base, record_now, &task, sizeof task);
    return stream->last_mark;
}

static void wait_now(void *payload) {
    event_task *task = payload;
    if (!zc_fault_raised(task->stream->base.device->fault))
        ZC_CUDA(task->stream, cudaStreamWaitEvent(task->stream->handle, task->event, 0));
}

static void wait_for(zc_stream *stream, zc_stream *from, zc_mark point) {
    event_task task = {(zc_cuda_stream *)stream, ((zc_cuda_stream *)from)->marks[point % ZC_CUDA_MARKS]};
    if (point)
        zc_cuda_submit(stream, wait_now, &task, sizeof task);
}

static void finish_now(void *payload) {
    zc_cuda_finish_now(((event_task *)payload)->stream);
}

static void finish(zc_stream *stream) {
    zc_cuda_submit(stream, finish_now, &(event_task){(zc_cuda_stream *)stream}, sizeof(event_task));
}

static void finish_event_now(void *payload) {
    event_task *task = payload;
    await_event(task->stream, task->event, cudaSuccess);
}

static void finish_up_to(zc_stream *base, zc_mark point) {
    zc_cuda_stream *stream = (zc_cuda_stream *)base;
    if (point)
        zc_cuda_submit(base, finish_event_now, &(event_task){stream, stream->marks[point % ZC_CUDA_MARKS]},
                       sizeof(event_task));
}

static zc_status adopt(zc_device *device, void *handle) {
    zc_cuda_stream *host = &((zc_cuda_device *)device)->host;
    /* The per-thread default stream is another stream on each thread. */
    bool changes = handle != host->handle || handle == cudaStreamPerThread;
    host->handle = handle;
    ZC_CUDA(host, cudaSetDevice(device->index));
    if (changes)
        device->wait(&host->base, &host->base, host->last_mark);
    return zc_fault_check(host->base.device->fault);
}

cudaError_t zc_cuda_make_marks(zc_cuda_stream *stream) {
    cudaError_t error = cudaSuccess;
    for (size_t i = 0; i < ZC_CUDA_MARKS && error == cudaSuccess; i++)
        error = cudaEventCreateWithFlags(&stream->marks[i], cudaEventDisableTiming);
    return error;
}

void zc_cuda_destroy_marks(zc_cuda_stream *stream) {
    for (size_t i = 0; i < ZC_CUDA_MARKS && stream->marks[i]; i++)
        cudaEventDestroy(stream->marks[i]);
}

static void open_now(void *payload) {
    zc_cuda_stream *stream = ((event_task *)payload)->stream;
    int least = 0, greatest = 0;
    ZC_CUDA(stream, cudaSetDevice(stream->base.device->index));
    ZC_CUDA(stream, cudaDeviceGetStreamPriorityRange(&least, &greatest));
    /* A collective that queues behind the host's kernels holds up every other rank. */
    cudaStream_t *handles[] = {&stream->handle, &stream->uploads, &stream->downloads};
    for (size_t i = 0; i < ZC_COUNT_OF(handles); i++)
        ZC_CUDA(stream, cudaStreamCreateWithPriority(handles[i], cudaStreamNonBlocking, greatest));
    ZC_CUDA(stream, zc_cuda_make_marks(stream));
    ZC_CUDA(stream, cudaEventCreateWithFlags(&stream->event, cudaEventDisableTiming));
    ZC_CUDA(stream, cudaHostAlloc(&stream->pinned, ZC_CUDA_STAGING_BYTES, cudaHostAllocDefault));
    ZC_CUDA(stream, cudaMalloc(&stream->staging, ZC_CUDA_STAGING_BYTES));
}

static void close_now(void *payload) {
    zc_cuda_stream *stream = ((event_task *)payload)->stream;
    cudaDeviceSynchronize();
    cudaFree(stream->staging);
    cudaFreeHost(stream->pinned);
    if (stream->event)
        cudaEventDestroy(stream->event);
    zc_cuda_destroy_marks(stream);
    zc_cuda_destroy_spans(stream);
    cudaStream_t handles[] = {stream->handle, stream->uploads, stream->downloads};
    for (size_t i = 0; i < ZC_COUNT_OF(handles) && handles[i]; i++)
        cudaStreamDestroy(handles[i]);
}

static void stream_destroy(zc_stream *base) {
    zc_cuda_submit(base, close_now, &(event_task){(zc_cuda_stream *)base}, sizeof(event_task));
    zc_queue_destroy(base->queue);
    free(base);
}

static zc_status stream_new(zc_device *device, zc_stream **out) {
    zc_cuda_device *gpu = (zc_cuda_device *)device;
    zc_cuda_stream *stream = calloc(1, sizeof *stream);
    if (!stream)
        return ZC_NO_MEMORY();
    stream->base.device = device;
    zc_status status = zc_queue_new(gpu->interface.fault, watch, stream, &stream->base.queue);
    if (status != ZC_OK) {
        free(stream);
        return status;
    }
    zc_cuda_submit(&stream->base, open_now, &(event_task){stream}, sizeof(event_task));
    zc_queue_await(stream->base.queue, 1);
    if (zc_fault_raised(gpu->interface.fault)) {
        stream_destroy(&stream->base);
        return zc_fault_check(gpu->interface.fault);
    }
    gpu->lead = gpu->lead ? gpu->lead : stream;
    *out = &stream->base;
    return ZC_OK;
}

void zc_cuda_bind_streams(zc_device *device) {
    device->stream_new = stream_new;
    device->stream_destroy = stream_destroy;
    device->adopt = adopt;
    device->mark = mark;
    device->wait = wait_for;
    device->finish = finish;
    device->finish_up_to = finish_up_to;
    zc_cuda_bind_spans(device);
}
