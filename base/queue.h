/* Tasks that one thread runs in order. A CPU stream is such a queue, and a GPU stream is fed by one. */
#pragma once

#include "base/fault.h"

typedef struct zc_queue zc_queue;
typedef void (*zc_queue_task)(void *payload);

/* `idle`, if given, runs some twenty times a second while the queue is empty. */
zc_status zc_queue_new(zc_fault *fault, zc_queue_task idle, void *idle_context, zc_queue **queue);
/* Runs what is left first. */
void zc_queue_destroy(zc_queue *queue);

/* Queues `task` on a copy of `head`, followed directly by a copy of `tail`. */
void zc_queue_add(zc_queue *queue, zc_queue_task task, const void *head, size_t head_size, const void *tail,
                  size_t tail_size);

/* While it is held, an idle queue is not woken for new tasks. The holder must not wait for them. */
void zc_queue_hold(zc_queue *queue, bool holds);

/* A position is the number of tasks that had been added. */
uint64_t zc_queue_position(const zc_queue *queue);
bool zc_queue_has_passed(const zc_queue *queue, uint64_t position);
void zc_queue_await(zc_queue *queue, uint64_t position);
/* False if the time has run out first. */
bool zc_queue_await_for(zc_queue *queue, uint64_t position, double seconds);
/* Writes to an eventfd once the queue has passed the position that it returns. */
uint64_t zc_queue_signal(zc_queue *queue, int event_fd);
