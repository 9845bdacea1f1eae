/* Streams and events on the CPU. A stream is a queue of tasks and the thread that runs them. */
#pragma once

#include "base/device.h"
#include "base/fault.h"

typedef void (*zc_cpu_task)(void *payload);

zc_status zc_cpu_stream_new(zc_fault *fault, zc_stream **stream);
void zc_cpu_stream_destroy(zc_stream *stream);
void zc_cpu_stream_drain(zc_stream *stream);

/* Queues `task` on a copy of `head`, followed directly by a copy of `tail`. */
void zc_cpu_enqueue(zc_stream *stream, zc_cpu_task task, const void *head, size_t head_size, const void *tail,
                    size_t tail_size);

/* Fills in the device's event and bell functions. */
void zc_cpu_bind_events(zc_device *device);
