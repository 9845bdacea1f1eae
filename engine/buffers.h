/* The buffers that the host fills with gradients. One goes to the grad-bucketer, and comes back as a credit. */
#pragma once

#include "engine/engine.h"

typedef struct zc_buffer {
    void *memory;
    size_t own_bytes; /* if it was reserved on the spot, beyond the plan */
    int bucket;
    enum { ZC_BUFFER_FREE, ZC_BUFFER_FILLING, ZC_BUFFER_SENT } state;
    uint64_t taken_at;
    zc_mark read; /* its last contents have been, at this point of the actors' stream */
} zc_buffer;

typedef struct zc_buffers {
    zc_buffer *items; /* the planned ones first; with homes, one for each bucket */
    int count, planned, filling;
    uint64_t takes;
} zc_buffers;

zc_status zc_buffers_init(zc_buffers *buffers, const zc_engine *engine);
void zc_buffers_free(zc_buffers *buffers, const zc_engine *engine);
/* Whether no credit could help, because the host itself is filling every planned buffer. */
bool zc_buffers_exhausted(const zc_buffers *buffers, const zc_engine *engine);
/* Waits for a credit if it must. When they are exhausted, it reserves one more. */
zc_status zc_buffers_take(zc_buffers *buffers, zc_engine *engine, int bucket, int *buffer);
void zc_buffers_mark_sent(zc_buffers *buffers, int buffer);
void zc_buffers_return(zc_buffers *buffers, const zc_engine *engine, int bucket, const void *memory, zc_mark read);
