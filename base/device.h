/* The device interface: memory, streams, events and kernels.
 *
 * Work is queued and runs later, in its stream's order. Queueing cannot fail; trouble is raised on the device's
 * fault, and is final. A job struct is copied when queued; the memory and tables that it points to must outlive
 * the work. */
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

/* An event: a point in a stream, which others can wait for. 0 is the beginning. */
typedef uint64_t zc_mark;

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
    /* Stands for the stream that the host gave last, and has no queue. On the CPU it is NULL, and work is done
     * when the call returns. */
    zc_stream *host_stream;
    void (*destroy)(zc_device *device);

    /* Zeroed, and aligned to 256 bytes at least. On a GPU it waits for all queued work, so no handler calls it. */
    zc_status (*reserve)(zc_device *device, size_t bytes, void **memory);
    /* On a GPU it is queued, behind all work. */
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
    /* Makes `handle` the host's stream, behind the last mark of the one before. */
    zc_status (*adopt)(zc_device *device, void *handle);
    zc_mark (*mark)(zc_stream *stream);
    /* On a GPU, `from` must have passed the mark. */
    void (*wait)(zc_stream *stream, zc_stream *from, zc_mark mark);
    /* The queue passes this only when all before it is done. */
    void (*finish)(zc_stream *stream);
    /* Likewise for the work before one of its own marks. */
    void (*finish_up_to)(zc_stream *stream, zc_mark mark);
    /* Time the work between them, and do not nest. The sink is called later, on the queue's thread. */
    void (*begin_span)(zc_stream *stream);
    void (*end_span)(zc_stream *stream, zc_span_sink sink);

    /* On a stream with a queue, `memory`, `out`, `in` and `total` below may be host memory. */
    void (*zero)(zc_device *device, zc_stream *stream, void *memory, size_t bytes);
    /* Between the device and host memory. If that is pinned, leave it alone until the copy is done. */
    void (*copy)(zc_device *device, zc_stream *stream, void *out, const void *in, size_t bytes);
    /* Any count. */
    void (*convert)(zc_device *device, zc_stream *stream, void *out, zc_dtype out_dtype, const void *in,
                    zc_dtype in_dtype, size_t count);
    void (*sum)(zc_device *device, zc_stream *stream, const zc_sum_job *job);
    void (*update)(zc_device *device, zc_stream *stream, const zc_update_job *job);
    void (*encode)(zc_device *device, zc_stream *stream, const zc_encode_job *job);
    void (*decode)(zc_device *device, zc_stream *stream, const zc_decode_job *job);
    /* Sets `total` to the sum of `parts`, and clears them. */
    void (*collect)(zc_device *device, zc_stream *stream, zc_exact_sum *total, zc_exact_sum *parts, size_t count);

    zc_allocator allocator; /* if it is set, `reserve` and `release` use it on a GPU */
};

/* A CPU device's kernels need only a queue, so they can run on a GPU's stream too, between the calls that feed it. */

/* Waits until the queued work is done. Handlers never call it. */
static inline void zc_stream_drain(zc_stream *stream) {
    stream->device->finish(stream);
    zc_queue_await(stream->queue, zc_queue_position(stream->queue));
}
