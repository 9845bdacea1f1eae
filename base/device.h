/* The device interface: memory, streams, events and kernels.
 *
 * Work is queued and runs later, in its stream's order. A NULL stream is the host's own: on the CPU the work
 * is done when the call returns. Queueing cannot fail; trouble is raised on the device's fault, and is final.
 * A job struct is copied when queued; the memory and tables that it points to must outlive the work. */
#pragma once

#include "base/exact_sum.h"
#include "base/update_rule.h"

typedef struct zc_device zc_device;
typedef struct zc_stream zc_stream;
typedef struct zc_event zc_event;

/* out = (accumulate ? out : 0) + sources[0] + sources[1] + ..., in fp32 and in that order. */
typedef struct zc_sum_job {
    void *out;
    zc_dtype out_dtype, source_dtype;
    const void *const *sources; /* copied when queued */
    size_t source_count;
    size_t count; /* whole blocks */
    bool accumulate;
    zc_exact_sum *squares; /* if given, gains the squares of the result */
} zc_sum_job;

/* The part of one tensor that this rank updates. */
typedef struct zc_update_span {
    float *master;
    const void *grad;
    float *state[2];
    void *weights; /* the 16-bit copy to refresh, or NULL */
    size_t count;  /* whole blocks */
    zc_rule rule;
    zc_exact_sum *squares; /* two, for ZC_RULE_LAMB_MEASURE: of the weights and of the direction */
    /* For ZC_RULE_CUSTOM, which must not see the padding. */
    size_t real_count;
    int group;
    uint64_t updates;
    double lr, weight_decay;
} zc_update_span;

typedef struct zc_update_job {
    zc_rule_kind kind;
    zc_dtype grad_dtype, weight_dtype;
    const zc_update_span *spans;
    size_t span_count;
    zc_optimizer custom;
    void *custom_context;
} zc_update_job;

struct zc_device {
    const char *name;
    void (*destroy)(zc_device *device);

    /* Zeroed, resident and page-aligned. */
    zc_status (*reserve)(zc_device *device, size_t bytes, void **memory);
    void (*release)(zc_device *device, void *memory, size_t bytes);

    zc_status (*stream_new)(zc_device *device, zc_stream **stream);
    /* Both wait for the queued work. Handlers never call them. */
    void (*stream_destroy)(zc_stream *stream);
    void (*stream_drain)(zc_stream *stream);

    /* An event that was never recorded counts as done. A wait binds to the latest record before it. */
    zc_status (*event_new)(zc_device *device, zc_event **event);
    void (*event_destroy)(zc_event *event);
    void (*record)(zc_event *event, zc_stream *stream);
    bool (*is_done)(const zc_event *event);
    void (*wait)(zc_stream *stream, const zc_event *event);
    /* Writes to an eventfd once the stream gets here. */
    void (*ring)(zc_stream *stream, int bell);

    void (*zero)(zc_device *device, zc_stream *stream, void *memory, size_t bytes);
    /* Any count. Either side may be host memory. */
    void (*convert)(zc_device *device, zc_stream *stream, void *out, zc_dtype out_dtype, const void *in,
                    zc_dtype in_dtype, size_t count);
    void (*sum)(zc_device *device, zc_stream *stream, const zc_sum_job *job);
    void (*update)(zc_device *device, zc_stream *stream, const zc_update_job *job);
    /* Sets `total` to the sum of `parts`, and clears them. */
    void (*collect)(zc_device *device, zc_stream *stream, zc_exact_sum *total, zc_exact_sum *parts,
                    size_t count);
};
