/* The device interface: memory, streams, events and kernels.
 *
 * Work is queued and runs later, in its stream's order. Queueing cannot fail; trouble is raised on the device's
 * fault, and is final. A job struct is copied when queued; the memory that it points to must outlive the
 * work. */
#pragma once

#include "base/codec.h"
#include "base/queue.h"
#include "base/work.h"

typedef struct zc_device zc_device;

/* Once a stream's queue has *passed* some work, the work is done on a CPU, and under way on a GPU. */
typedef struct zc_stream {
    zc_device *device;
    zc_queue *queue;
    double span_start; /* the queue's own */
} zc_stream;

/* A point in a stream, which other streams can wait for. {0} has always been reached. */
typedef struct zc_event {
    zc_stream *stream;
    uint64_t number; /* it rises within a stream */
} zc_event;

/* Learns when some work began, on the clock of zc_now, and how long it took. On a GPU the start is when it was issued.
 */
typedef struct zc_span_sink {
    void (*take)(void *context, uint64_t tag, double start, double seconds);
    void *context;
    uint64_t tag;
} zc_span_sink;

/* The trainer's, for a GPU's memory. */
typedef struct zc_allocator {
    void *(*allocate)(void *context, size_t bytes);
    void (*deallocate)(void *context, void *memory);
    void *context;
} zc_allocator;

struct zc_device {
    const char *name;
    int index;
    zc_fault *fault;
    /* Stands for the stream that the caller gave last, and has no queue. On the CPU it is NULL, and work is done
     * when the call returns. */
    zc_stream *caller_stream;
    void (*destroy)(zc_device *device);

    /* Zeroed, and aligned to 256 bytes at least. On a GPU it waits for all queued work, so no handler calls it. */
    zc_status (*reserve)(zc_device *device, size_t bytes, void **memory);
    /* On a GPU it is queued on the first stream, behind the work of all streams. */
    void (*release)(zc_device *device, void *memory, size_t bytes);
    uint64_t (*available)(zc_device *device);
    /* Whether kernels can use this address. */
    bool (*reaches)(zc_device *device, const void *memory);
    /* Lets copies to and from this host memory run beside the queue. Unpinning is queued like a release. */
    zc_status (*pin)(zc_device *device, void *memory, size_t bytes);
    void (*unpin)(zc_device *device, void *memory);

    zc_status (*stream_new)(zc_device *device, zc_stream **stream);
    /* Waits for the queued work. */
    void (*stream_destroy)(zc_stream *stream);
    /* Makes `handle` the caller's stream, behind the last event of the one before. */
    zc_status (*adopt)(zc_device *device, void *handle);
    /* Stands for the stream of one of the caller's own collectives, which the caller's stream does not follow. */
    zc_status (*adopt_guest)(zc_device *device, void *handle, zc_stream **guest);
    /* See zc_record and zc_wait. */
    zc_event (*record)(zc_stream *stream);
    void (*wait)(zc_stream *stream, zc_event event);
    /* The queue passes this only when all before it is done. */
    void (*finish)(zc_stream *stream);
    /* Time the work between them, and do not nest. The sink is called later, on the queue's thread. */
    void (*begin_span)(zc_stream *stream);
    void (*end_span)(zc_stream *stream, zc_span_sink sink);

    /* On a stream with a queue, `memory`, `out` and `in` of the next three may be host memory. */
    void (*zero)(zc_device *device, zc_stream *stream, void *memory, size_t bytes);
    /* Between the device and host memory. If that is pinned, leave it alone until the copy is done. */
    void (*copy)(zc_device *device, zc_stream *stream, void *out, const void *in, size_t bytes);
    /* Any count. Codes start on a block. */
    void (*convert)(zc_device *device, zc_stream *stream, void *out, zc_dtype out_dtype, const void *in,
                    zc_dtype in_dtype, size_t count);
    void (*take_columns)(zc_device *device, zc_stream *stream, const zc_columns_job *job);
    void (*merge)(zc_device *device, zc_stream *stream, const zc_merge_job *job);
    void (*sum)(zc_device *device, zc_stream *stream, const zc_sum_job *job);
    void (*update)(zc_device *device, zc_stream *stream, const zc_update_job *job);
    void (*encode)(zc_device *device, zc_stream *stream, const zc_encode_job *job);
    void (*decode)(zc_device *device, zc_stream *stream, const zc_decode_job *job);
    void (*collect)(zc_device *device, zc_stream *stream, const zc_collect_job *job);
    void (*judge)(zc_device *device, zc_stream *stream, const zc_judge_job *job);
    void (*copy_matrix)(zc_device *device, zc_stream *stream, const zc_matrix_job *job);
    /* Loads the library that `multiply` needs, or says what is missing. */
    zc_status (*load_products)(zc_device *device);
    void (*multiply)(zc_device *device, zc_stream *stream, const zc_product_job *job);

    /* As zc_figures has them. It waits for no work. */
    void (*measure_memory)(zc_device *device, uint64_t *used, uint64_t *total);
    double peak_flops; /* of dense 16-bit products, a second; 0 if that is not known */

    zc_allocator allocator; /* if it is set, `reserve` and `release` use it on a GPU */
};

/* A CPU device's kernels need only a queue, so they can run on a GPU's stream too, between the calls that feed it. */

static inline zc_event zc_record(zc_stream *stream) {
    return stream ? stream->device->record(stream) : (zc_event){0};
}

/* Later work on `stream` follows the event. The caller's stream takes only an event that its queue has passed. */
static inline void zc_wait(zc_stream *stream, zc_event event) {
    if (event.stream && event.stream != stream)
        event.stream->device->wait(stream, event);
}

/* Waits until the queued work is done. Handlers never call it. */
static inline void zc_stream_drain(zc_stream *stream) {
    stream->device->finish(stream);
    zc_queue_await(stream->queue, zc_queue_position(stream->queue));
}
