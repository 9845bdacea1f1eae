/* Times work on the GPU with pairs of events. */
#include "base/machine.h"
#include "gpu/stream.h"

typedef struct span_task {
    zc_cuda_stream *stream;
    zc_span_sink sink;
} span_task;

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

static void time_now(void *payload) {
    const span_task *task = payload;
    zc_cuda_stream *stream = task->stream;
    zc_cuda_span *span = &stream->spans[stream->spans_ended % ZC_CUDA_SPANS];
    bool ends = task->sink.take;
    if (!ends) {
        zc_cuda_read_spans_now(stream);
        stream->spans_read += stream->spans_ended - stream->spans_read == ZC_CUDA_SPANS;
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

void zc_cuda_destroy_spans(zc_cuda_stream *stream) {
    for (size_t i = 0; i < 2 * (size_t)ZC_CUDA_SPANS; i++)
        if (stream->spans[i / 2].events[i % 2])
            cudaEventDestroy(stream->spans[i / 2].events[i % 2]);
    stream->spans_read = stream->spans_ended;
}

void zc_cuda_bind_spans(zc_device *device) {
    device->begin_span = begin_span;
    device->end_span = end_span;
}
