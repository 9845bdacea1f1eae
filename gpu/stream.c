#include "gpu/stream.h"

#include <stdlib.h>
#include <time.h>

#include "base/numbers.h"

#define WATCH_PERIOD_S 0.05

enum { BUSY_POLLS = 50, SHORT_PAUSE_NS = 20000 };

typedef struct event_task {
    zc_cuda_stream *stream;
    cudaEvent_t event;
    zc_queue *recorder; /* which has recorded the event once it has passed this position */
    uint64_t position;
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

void zc_cuda_read_spans_now(zc_cuda_stream *stream) {
    for (; stream->spans_read < stream->spans_ended && !zc_fault_raised(stream->base.device->fault);
         stream->spans_read++) {
        const zc_cuda_span *span = &stream->spans[stream->spans_read % ZC_CUDA_SPANS];
        float milliseconds;
        cudaError_t state = cudaEventElapsedTime(&milliseconds, span->events[0], span->events[1]);
        if (state == cudaErrorNotReady)
            cudaGetLastError();
        if (state != cudaSuccess)
            return;
        span->sink.take(span->sink.context, span->sink.tag, span->start, milliseconds / 1000.0);
    }
}

static void watch(void *context) {
    zc_cuda_stream *stream = context;
    zc_cuda_read_spans_now(stream);
    if (stream->watch)
        stream->watch(stream->watch_context);
}

/* It polls, because a failed collective may never complete. */
static bool await_work(zc_cuda_stream *stream) {
    cudaError_t state = cudaEventRecord(stream->event, stream->handle);
    for (unsigned polls = 0; state == cudaSuccess || state == cudaErrorNotReady; polls++) {
        state = cudaEventQuery(stream->event);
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

void zc_cuda_finish_now(zc_cuda_stream *stream) {
    await_work(stream);
}

static bool copy_piece(zc_cuda_stream *stream, void *out, const void *in, size_t bytes) {
    return ZC_CUDA(stream, cudaMemcpyAsync(out, in, bytes, cudaMemcpyDefault, stream->handle)) && await_work(stream);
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
        if (!(to_device ? copy_piece(stream, (char *)out + at, stream->pinned, piece)
                        : copy_piece(stream, stream->pinned, (const char *)in + at, piece)))
            return;
        if (from_device)
            memcpy((char *)out + at, stream->pinned, piece);
    }
}

static void record_now(void *payload) {
    event_task *task = payload;
    ZC_CUDA(task->stream, cudaEventRecord(task->event, task->stream->handle));
}

static zc_event record(zc_stream *base) {
    zc_cuda_stream *stream = (zc_cuda_stream *)base;
    size_t slot = ++stream->last_event % ZC_CUDA_EVENTS;
    zc_cuda_submit(base, record_now, &(event_task){stream, stream->events[slot]}, sizeof(event_task));
    stream->recorded_at[slot] = base->queue ? zc_queue_position(base->queue) : 0;
    return (zc_event){base, stream->last_event};
}

/* It goes on watching, since the other thread may be stuck behind a collective that only an abort ends. */
void zc_cuda_await_queue_now(zc_cuda_stream *stream, zc_queue *other, uint64_t position) {
    while (!zc_queue_has_passed(other, position) && !zc_queue_await_for(other, position, WATCH_PERIOD_S))
        watch(stream);
}

/* CUDA takes an event that is yet to be recorded for one that has been reached. */
static void wait_now(void *payload) {
    const event_task *task = payload;
    if (task->recorder)
        zc_cuda_await_queue_now(task->stream, task->recorder, task->position);
    if (!zc_fault_raised(task->stream->base.device->fault))
        ZC_CUDA(task->stream, cudaStreamWaitEvent(task->stream->handle, task->event, 0));
}

static void wait_for(zc_stream *base, zc_event event) {
    zc_cuda_stream *stream = (zc_cuda_stream *)base;
    const zc_cuda_stream *from = (const zc_cuda_stream *)event.stream;
    if (event.number <= stream->awaited[from->index])
        return;
    stream->awaited[from->index] = event.number;
    event_task task = {stream, from->events[event.number % ZC_CUDA_EVENTS]};
    if (base->queue && from->base.queue) {
        /* In the place of an overwritten event, an old one that is left. */
        size_t slot = zc_max(event.number + ZC_CUDA_EVENTS / 2, from->last_event) - ZC_CUDA_EVENTS / 2;
        slot %= ZC_CUDA_EVENTS;
        task = (event_task){stream, from->events[slot], from->base.queue, from->recorded_at[slot]};
    }
    zc_cuda_submit(base, wait_now, &task, sizeof task);
}

static void finish_now(void *payload) {
    zc_cuda_finish_now(((event_task *)payload)->stream);
}

static void finish(zc_stream *stream) {
    zc_cuda_submit(stream, finish_now, &(event_task){(zc_cuda_stream *)stream}, sizeof(event_task));
}

static zc_status stand_for(zc_cuda_stream *caller, void *handle) {
    const zc_device *device = caller->base.device;
    /* The per-thread default stream is another stream on each thread. */
    bool changes = handle != caller->handle || handle == cudaStreamPerThread;
    caller->handle = handle;
    ZC_CUDA(caller, cudaSetDevice(device->index));
    if (changes && caller->last_event)
        wait_now(&(event_task){caller, caller->events[caller->last_event % ZC_CUDA_EVENTS]});
    return zc_fault_check(device->fault);
}

static zc_status adopt(zc_device *device, void *handle) {
    return stand_for(&((zc_cuda_device *)device)->caller, handle);
}

static zc_status adopt_guest(zc_device *device, void *handle, zc_stream **guest) {
    *guest = &((zc_cuda_device *)device)->guest.base;
    return stand_for((zc_cuda_stream *)*guest, handle);
}

cudaError_t zc_cuda_make_events(zc_cuda_stream *stream) {
    cudaError_t error = cudaSuccess;
    for (size_t i = 0; i < ZC_CUDA_EVENTS && error == cudaSuccess; i++)
        error = cudaEventCreateWithFlags(&stream->events[i], cudaEventDisableTiming);
    return error;
}

void zc_cuda_destroy_events(zc_cuda_stream *stream) {
    for (size_t i = 0; i < ZC_CUDA_EVENTS && stream->events[i]; i++)
        cudaEventDestroy(stream->events[i]);
}

static void open_now(void *payload) {
    zc_cuda_stream *stream = ((event_task *)payload)->stream;
    int least = 0, greatest = 0;
    ZC_CUDA(stream, cudaSetDevice(stream->base.device->index));
    ZC_CUDA(stream, cudaDeviceGetStreamPriorityRange(&least, &greatest));
    /* A collective or a sum that queues behind the caller's kernels holds up every other rank. */
    ZC_CUDA(stream, cudaStreamCreateWithPriority(&stream->handle, cudaStreamNonBlocking, greatest));
    ZC_CUDA(stream, zc_cuda_make_events(stream));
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
    zc_cuda_destroy_events(stream);
    for (size_t i = 0; i < 2 * (size_t)ZC_CUDA_SPANS; i++)
        if (stream->spans[i / 2].events[i % 2])
            cudaEventDestroy(stream->spans[i / 2].events[i % 2]);
    stream->spans_read = stream->spans_ended;
    if (stream->handle)
        cudaStreamDestroy(stream->handle);
}

static void stream_destroy(zc_stream *base) {
    zc_cuda_submit(base, close_now, &(event_task){(zc_cuda_stream *)base}, sizeof(event_task));
    zc_queue_destroy(base->queue);
    ((zc_cuda_device *)base->device)->streams[((zc_cuda_stream *)base)->index] = NULL;
    free(base);
}

static zc_status stream_new(zc_device *device, zc_stream **out) {
    zc_cuda_device *gpu = (zc_cuda_device *)device;
    int index = 0;
    while (index < ZC_CUDA_STREAMS && gpu->streams[index])
        index++;
    zc_cuda_stream *stream = index < ZC_CUDA_STREAMS ? calloc(1, sizeof *stream) : NULL;
    if (!stream)
        return ZC_NO_MEMORY();
    stream->base.device = device;
    stream->index = index;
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
    gpu->streams[index] = stream;
    *out = &stream->base;
    return ZC_OK;
}

void zc_cuda_bind_streams(zc_device *device) {
    device->stream_new = stream_new;
    device->stream_destroy = stream_destroy;
    device->adopt = adopt;
    device->adopt_guest = adopt_guest;
    device->record = record;
    device->wait = wait_for;
    device->finish = finish;
}
