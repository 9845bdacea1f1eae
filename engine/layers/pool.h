/* Memory for activations. It is reserved in the first step, or when shapes grow, and then used again. */
#pragma once

#include "engine/world/calls.h"

typedef struct zc_block {
    struct zc_block *next, *next_free;
    void *memory;
    size_t bytes;
    zc_event read; /* a send has read it */
} zc_block;

typedef struct zc_pool {
    zc_world *world;
    bool is_pinned; /* host memory for a GPU, and not the device's */
    zc_block *all, *free;
    uint64_t bytes;
} zc_pool;

/* For the work that the caller queues next. */
zc_status zc_pool_take(zc_pool *pool, size_t bytes, zc_block **block);
void zc_pool_give(zc_pool *pool, zc_block *block, zc_event read);
/* Frees every block, also those in use. */
void zc_pool_empty(zc_pool *pool);
