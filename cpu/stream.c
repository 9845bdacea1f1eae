#include "cpu/stream.h"

#include <stdlib.h>
#include <sys/eventfd.h>

#include "base/machine.h"

typedef struct queued {
    struct queued *next;
    zc_cpu_task task;
    max_align_t payload[];
} queued;

struct zc_stream {
    pthread_t thread;
    pthread_mutex_t lock;
    pthread_cond_t task_added, task_finished;
    queued *first, **last;
    _Atomic uint64_t added, finished;
    bool stopping;
    zc_fault *fault;
};

/* A place in a stream. */
struct zc_event {
    zc_stream *stream;
    uint64_t tasks;
};

static void *run_tasks(void *context) {
    zc_stream *stream = context;
    zc_thread_prefer_latency();
    pthread_mutex_lock(&stream->lock);
    while (stream->first || !stream->stopping) {
        queued *item = stream->first;
        if (!item) {
            pthread_cond_wait(&stream->task_added, &stream->lock);
            continue;
        }
        stream->first = item->next;
        if (!stream->first)
            stream->last = &stream->first;
        pthread_mutex_unlock(&stream->lock);
        item->task(item->payload);
        free(item);
        pthread_mutex_lock(&stream->lock);
        stream->finished++;
        pthread_cond_broadcast(&stream->task_finished);
    }
    pthread_mutex_unlock(&stream->lock);
    return NULL;
}

zc_status zc_cpu_stream_new(zc_fault *fault, zc_stream **out) {
    zc_stream *stream = calloc(1, sizeof *stream);
    if (!stream)
        return ZC_NO_MEMORY();
    stream->fault = fault;
    stream->last = &stream->first;
    pthread_mutex_init(&stream->lock, NULL);
    pthread_cond_init(&stream->task_added, NULL);
    pthread_cond_init(&stream->task_finished, NULL);
    zc_status status = zc_thread_start(&stream->thread, "zc-stream", run_tasks, stream);
    if (status == ZC_OK)
        *out = stream;
    else
        free(stream);
    return status;
}

void zc_cpu_stream_destroy(zc_stream *stream) {
    pthread_mutex_lock(&stream->lock);
    stream->stopping = true;
    pthread_cond_signal(&stream->task_added);
    pthread_mutex_unlock(&stream->lock);
    pthread_join(stream->thread, NULL);
    pthread_cond_destroy(&stream->task_added);
    pthread_cond_destroy(&stream->task_finished);
    pthread_mutex_destroy(&stream->lock);
    free(stream);
}

void zc_cpu_enqueue(zc_stream *stream, zc_cpu_task task, const void *head, size_t head_size, const void *tail,
                    size_t tail_size) {
    queued *item = malloc(sizeof *item + head_size + tail_size);
    if (!item) {
        zc_fault_raise(stream->fault, ZC_ERR_MEMORY, "out of memory while queueing work");
        return;
    }
    *item = (queued){.task = task};
    memcpy(item->payload, head, head_size);
    if (tail_size)
        memcpy((char *)item->payload + head_size, tail, tail_size);
    pthread_mutex_lock(&stream->lock);
    *stream->last = item;
    stream->last = &item->next;
    stream->added++;
    pthread_mutex_unlock(&stream->lock);
    pthread_cond_signal(&stream->task_added);
}

static void reach(void *payload) {
    const zc_event *event = payload;
    pthread_mutex_lock(&event->stream->lock);
    while (event->stream->finished < event->tasks)
        pthread_cond_wait(&event->stream->task_finished, &event->stream->lock);
    pthread_mutex_unlock(&event->stream->lock);
}

void zc_cpu_stream_drain(zc_stream *stream) {
    reach(&(zc_event){stream, stream->added});
}

static zc_status event_new(zc_device *device, zc_event **event) {
    (void)device;
    *event = calloc(1, sizeof **event);
    return *event ? ZC_OK : ZC_NO_MEMORY();
}

static void event_destroy(zc_event *event) {
    free(event);
}

static void record(zc_event *event, zc_stream *stream) {
    *event = (zc_event){stream, stream ? stream->added : 0};
}

static bool is_done(const zc_event *event) {
    return !event->stream || event->stream->finished >= event->tasks;
}

static void wait_for(zc_stream *stream, const zc_event *event) {
    if (is_done(event))
        return;
    if (stream)
        zc_cpu_enqueue(stream, reach, event, sizeof *event, NULL, 0);
    else
        reach(&(zc_event){event->stream, event->tasks});
}

static void ring_now(void *payload) {
    eventfd_write(*(int *)payload, 1);
}

static void ring(zc_stream *stream, int bell) {
    zc_cpu_enqueue(stream, ring_now, &bell, sizeof bell, NULL, 0);
}

void zc_cpu_bind_events(zc_device *device) {
    device->event_new = event_new;
    device->event_destroy = event_destroy;
    device->record = record;
    device->is_done = is_done;
    device->wait = wait_for;
    device->ring = ring;
}
