/* A CPU stream is a queue, and an event is a position in it. */
#include <stdlib.h>

#include "base/machine.h"
#include "cpu/device.h"

static zc_status stream_new(zc_device *device, zc_stream **out) {
    zc_queue *queue;
    ZC_TRY(zc_queue_new(device->fault, NULL, NULL, &queue));
    *out = malloc(sizeof **out);
    if (!*out) {
        zc_queue_destroy(queue);
        return ZC_NO_MEMORY();
    }
    **out = (zc_stream){device, queue};
    return ZC_OK;
}

static void stream_destroy(zc_stream *stream) {
    zc_queue_destroy(stream->queue);
    free(stream);
}

static zc_status adopt(zc_device *device, void *handle) {
    (void)device;
    return handle ? ZC_FAIL(ZC_ERR_INPUT, "this world runs on the CPU, so `stream` must be NULL") : ZC_OK;
}

static zc_status adopt_guest(zc_device *device, void *handle, zc_stream **guest) {
    *guest = NULL;
    return adopt(device, handle);
}

static zc_event record(zc_stream *stream) {
    return (zc_event){stream, zc_queue_position(stream->queue)};
}

static void wait_now(void *payload) {
    const zc_event *event = payload;
    zc_queue_await(event->stream->queue, event->number);
}

static void wait_for(zc_stream *stream, zc_event event) {
    if (zc_queue_has_passed(event.stream->queue, event.number))
        return;
    if (stream)
        zc_queue_add(stream->queue, wait_now, &event, sizeof event, NULL, 0);
    else
        wait_now(&event);
}

/* Work that the queue has passed is done already. */
static void finish(zc_stream *stream) {
    (void)stream;
}

typedef struct span_task {
    zc_stream *stream;
    zc_span_sink sink;
} span_task;

static void time_now(void *payload) {
    const span_task *task = payload;
    double now = zc_now(), start = task->stream->span_start;
    task->stream->span_start = now;
    if (task->sink.take)
        task->sink.take(task->sink.context, task->sink.tag, start, now - start);
}

static void end_span(zc_stream *stream, zc_span_sink sink) {
    zc_queue_add(stream->queue, time_now, &(span_task){stream, sink}, sizeof(span_task), NULL, 0);
}

static void begin_span(zc_stream *stream) {
    end_span(stream, (zc_span_sink){0});
}

void zc_cpu_bind_streams(zc_device *device) {
    device->stream_new = stream_new;
    device->stream_destroy = stream_destroy;
    device->adopt = adopt;
    device->adopt_guest = adopt_guest;
    device->record = record;
    device->wait = wait_for;
    device->finish = finish;
    device->begin_span = begin_span;
    device->end_span = end_span;
}
