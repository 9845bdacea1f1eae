#include "base/queue.h"

#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>

#include "base/machine.h"

#define IDLE_PERIOD_S 0.05

typedef struct queued {
    struct queued *next;
    zc_queue_task task;
    max_align_t payload[];
} queued;

struct zc_queue {
    pthread_t thread;
    pthread_mutex_t lock;
    pthread_cond_t task_added, task_finished;
    queued *first, **last;
    _Atomic uint64_t added, finished;
    _Atomic bool is_held, is_owed_a_signal;
    bool stopping;
    zc_fault *fault;
    zc_queue_task idle;
    void *idle_context;
};

static void await_task(zc_queue *queue) {
    if (!queue->idle) {
        pthread_cond_wait(&queue->task_added, &queue->lock);
        return;
    }
    if (zc_wait_at_most(&queue->task_added, &queue->lock, IDLE_PERIOD_S))
        return;
    pthread_mutex_unlock(&queue->lock);
    queue->idle(queue->idle_context);
    pthread_mutex_lock(&queue->lock);
}

static void *run_tasks(void *context) {
    zc_queue *queue = context;
    zc_thread_prefer_latency();
    pthread_mutex_lock(&queue->lock);
    while (queue->first || !queue->stopping) {
        queued *item = queue->first;
        if (!item) {
            await_task(queue);
            continue;
        }
        queue->first = item->next;
        if (!queue->first)
            queue->last = &queue->first;
        pthread_mutex_unlock(&queue->lock);
        item->task(item->payload);
        free(item);
        pthread_mutex_lock(&queue->lock);
        queue->finished++;
        pthread_cond_broadcast(&queue->task_finished);
    }
    pthread_mutex_unlock(&queue->lock);
    return NULL;
}

zc_status zc_queue_new(zc_fault *fault, zc_queue_task idle, void *idle_context, zc_queue **out) {
    zc_queue *queue = malloc(sizeof *queue);
    if (!queue)
        return ZC_NO_MEMORY();
    *queue = (zc_queue){.last = &queue->first, .fault = fault, .idle = idle, .idle_context = idle_context};
    pthread_mutex_init(&queue->lock, NULL);
    pthread_cond_init(&queue->task_added, NULL);
    pthread_cond_init(&queue->task_finished, NULL);
    zc_status status = zc_thread_start(&queue->thread, "zc-stream", run_tasks, queue);
    if (status == ZC_OK)
        *out = queue;
    else
        free(queue);
    return status;
}

void zc_queue_destroy(zc_queue *queue) {
    if (!queue)
        return;
    pthread_mutex_lock(&queue->lock);
    queue->stopping = true;
    pthread_cond_signal(&queue->task_added);
    pthread_mutex_unlock(&queue->lock);
    pthread_join(queue->thread, NULL);
    pthread_cond_destroy(&queue->task_added);
    pthread_cond_destroy(&queue->task_finished);
    pthread_mutex_destroy(&queue->lock);
    free(queue);
}

static void wake(zc_queue *queue) {
    if (atomic_exchange(&queue->is_owed_a_signal, false))
        pthread_cond_signal(&queue->task_added);
}

void zc_queue_add(zc_queue *queue, zc_queue_task task, const void *head, size_t head_size, const void *tail,
                  size_t tail_size) {
    queued *item = malloc(sizeof *item + head_size + tail_size);
    if (!item) {
        zc_fault_raise(queue->fault, ZC_ERR_MEMORY, "out of memory while queueing work");
        return;
    }
    *item = (queued){.task = task};
    memcpy(item->payload, head, head_size);
    if (tail_size)
        memcpy((char *)item->payload + head_size, tail, tail_size);
    pthread_mutex_lock(&queue->lock);
    *queue->last = item;
    queue->last = &item->next;
    queue->added++;
    pthread_mutex_unlock(&queue->lock);
    queue->is_owed_a_signal = true;
    if (!queue->is_held)
        wake(queue);
}

void zc_queue_hold(zc_queue *queue, bool holds) {
    queue->is_held = holds;
    if (!holds)
        wake(queue);
}

uint64_t zc_queue_position(const zc_queue *queue) {
    return queue->added;
}

bool zc_queue_has_passed(const zc_queue *queue, uint64_t position) {
    return queue->finished >= position;
}

void zc_queue_await(zc_queue *queue, uint64_t position) {
    pthread_mutex_lock(&queue->lock);
    while (queue->finished < position)
        pthread_cond_wait(&queue->task_finished, &queue->lock);
    pthread_mutex_unlock(&queue->lock);
}

bool zc_queue_await_for(zc_queue *queue, uint64_t position, double seconds) {
    pthread_mutex_lock(&queue->lock);
    while (queue->finished < position && zc_wait_at_most(&queue->task_finished, &queue->lock, seconds)) {
    }
    pthread_mutex_unlock(&queue->lock);
    return zc_queue_has_passed(queue, position);
}

static void signal_now(void *payload) {
    eventfd_write(*(int *)payload, 1);
}

uint64_t zc_queue_signal(zc_queue *queue, int event_fd) {
    uint64_t position = queue->added;
    zc_queue_add(queue, signal_now, &event_fd, sizeof event_fd, NULL, 0);
    return position;
}
