/* The buffers that the caller fills with gradients. One goes to the grad-bucketer, and comes back as a credit. They are
 * taken in turn, so the one that is waited for is the one that was sent longest ago. */
#pragma once

#include "engine/core.h"

typedef struct zc_buffer {
    void *memory;
    size_t own_bytes; /* if it was reserved on the spot, beyond the plan */
    int reduction;
    enum { ZC_BUFFER_FREE, ZC_BUFFER_FILLING, ZC_BUFFER_SENT } state;
    uint64_t taken_at;
    zc_event read; /* its last contents have been */
} zc_buffer;

typedef struct zc_buffers {
    zc_core *core;
    zc_buffer *items; /* the planned ones first; where each reduction has its own, by reduction */
    int count, planned, next;
    uint64_t takes;
} zc_buffers;

zc_status zc_buffers_init(zc_buffers *buffers, zc_core *core);
void zc_buffers_free(zc_buffers *buffers);
/* The buffer that must be sent off half filled before `reduction` takes one, or NULL. */
const zc_buffer *zc_buffers_overdue(const zc_buffers *buffers, int reduction);
/* Waits for a credit if it must. If the caller is filling them all, it reserves one more. */
zc_status zc_buffers_take(zc_buffers *buffers, int reduction, int *buffer);
