/* Times work on the GPU with pairs of events. */
#include "base/machine.h"
#include "gpu/stream.h"

typedef struct span_task {
    zc_cuda_stream *stream;
    zc_span_sink sink;
} span_task;

static void time_now(void *payload) {
    const span_task *task = payload;
    zc_cuda_stream *stream = task->stream;
    zc_cuda_span *span = &stream->spans[stream->spans_ended % ZC_CUDA_SPANS];
    bool ends = task->sink.take;
    if (!ends) {
        zc_cuda_read_spans_now(stream);
        if (stream->spans_ended - stream->spans_read >= ZC_CUDA_SPANS)
            zc_cuda_finish_now(stream); /* which reads them all */
        span->start = zc_now();
    }
    if (span->events[ends] || ZC_CUDA(stream, cudaEventCreateWithFlags(&span->events[ends], cudaEventDefault)))
        ZC_CUDA(stream, cudaEventRecord(span->events[ends], stream->handle));
    span->sink = task->sink;
    stream->spans_ended += ends;
}

static void end_span(zc_stream *stream, zc_span_sink sink) {
    zc_cuda_submit(stream, time_now, &(span_task){(zc_cuda_stream *)stream, sink}, sizeof(span_task));
}

static void begin_span(zc_stream *stream) {
    end_span(stream, (zc_span_sink){0});
}

void zc_cuda_bind_spans(zc_device *device) {
    device->begin_span = begin_span;
    device->end_span = end_span;
}
