/* The inside of the CUDA device, which the NCCL transport shares.
 *
 * Each stream has a thread, its queue, which issues all its work, and may wait where a handler may not. Only that of
 * the first stream calls NCCL. Functions that end in _now run on that thread. */
#pragma once

#include <cuda_runtime_api.h>

#include "base/device.h"

enum { ZC_CUDA_STREAMS = 8, ZC_CUDA_EVENTS = 512, ZC_CUDA_SPANS = 512, ZC_CUDA_STAGING_BYTES = 4 << 20 };

typedef struct zc_cuda_span {
    cudaEvent_t events[2];
    double start;
    zc_span_sink sink;
} zc_cuda_span;

typedef struct zc_cuda_stream {
    zc_stream base;
    cudaStream_t handle;
    int index; /* in the device's list */
    /* A ring. To wait for an event that has been overwritten is to wait for a later point, which is safe. */
    cudaEvent_t events[ZC_CUDA_EVENTS];
    uint64_t recorded_at[ZC_CUDA_EVENTS]; /* the queue's position */
    uint64_t last_event;
    uint64_t awaited[ZC_CUDA_STREAMS + 1]; /* the latest event that this one follows of each stream, and of the guest */

    /* The caller's streams have none of the rest. */
    cudaEvent_t event;
    void *pinned, *staging;       /* on the host, and on the device */
    void (*watch)(void *context); /* called while the queue waits or idles */
    void *watch_context;
    zc_cuda_span spans[ZC_CUDA_SPANS]; /* a ring */
    uint64_t spans_ended, spans_read;
} zc_cuda_stream;

typedef struct zc_cuda_device {
    zc_device interface;
    int rank, processors;
    zc_cuda_stream caller, guest;
    /* The caller's, and then in the order of making. Memory comes and goes in the order of the first that was made. */
    zc_cuda_stream *streams[ZC_CUDA_STREAMS];
    struct zc_cuda_products *products;
} zc_cuda_device;

static inline zc_cuda_device *zc_cuda_of(const zc_cuda_stream *stream) {
    return (zc_cuda_device *)stream->base.device;
}

/* Raises the fault on an error. False once the fault is raised, whoever raised it. */
bool zc_cuda_check(const zc_cuda_device *gpu, cudaError_t error, const char *what);
#define ZC_CUDA(stream, call) zc_cuda_check(zc_cuda_of(stream), call, #call)

/* Runs `task` in the stream's order: on its queue, or at once on the caller's stream. */
void zc_cuda_submit(zc_stream *stream, zc_queue_task task, void *payload, size_t size);
/* A short sleep between two polls; `polls` counts them. */
void zc_cuda_pause(unsigned polls);
bool zc_cuda_reaches(const void *memory);

void zc_cuda_finish_now(zc_cuda_stream *stream);
/* Before an allocation: also for the caller's own collectives. The caller's thread must be waiting. */
void zc_cuda_await_collectives_now(zc_cuda_stream *stream);
/* Until another stream's thread has come so far. */
void zc_cuda_await_queue_now(zc_cuda_stream *stream, zc_queue *other, uint64_t position);
/* Between any two kinds of memory. Host memory has been read or written when it returns. */
void zc_cuda_copy_now(zc_cuda_stream *stream, void *out, const void *in, size_t bytes);

/* Fill in the device's functions. */
void zc_cuda_bind_streams(zc_device *device);
void zc_cuda_bind_kernels(zc_device *device);
void zc_cuda_bind_spans(zc_device *device);
/* Hands the spans that are done to their sinks, and waits for none. */
void zc_cuda_read_spans_now(zc_cuda_stream *stream);
cudaError_t zc_cuda_make_events(zc_cuda_stream *stream);
void zc_cuda_destroy_events(zc_cuda_stream *stream);
