#include "engine/layers/pool.h"

#include <stdlib.h>

#include "base/machine.h"

/* A block serves sizes down to half its own, and has some to spare, so that shapes which wander need few. */
enum { SMALLEST_BLOCK = 4096, STEPS_PER_DOUBLING = 16 };

static size_t size_class(size_t bytes) {
    size_t step = SMALLEST_BLOCK;
    while (step * 2 * STEPS_PER_DOUBLING <= bytes)
        step *= 2;
    return zc_round_up(zc_max(bytes, 1), step);
}

static void release(zc_pool *pool, zc_block *block) {
    zc_device *device = pool->world->device;
    if (pool->is_pinned) {
        device->unpin(device, block->memory);
        zc_stream_drain(pool->world->streams.collectives);
        zc_pages_release(block->memory, block->bytes);
    } else {
        device->release(device, block->memory, block->bytes);
    }
    pool->bytes -= block->bytes;
    free(block);
}

static zc_status reserve(const zc_pool *pool, zc_block *block) {
    zc_device *device = pool->world->device;
    if (!pool->is_pinned)
        return device->reserve(device, block->bytes, &block->memory);
    ZC_TRY(zc_pages_reserve(block->bytes, &block->memory));
    zc_status status = device->pin(device, block->memory, block->bytes);
    if (status != ZC_OK)
        zc_pages_release(block->memory, block->bytes);
    return status;
}

/* When shapes grow, the block that a new one most likely replaces. */
static void drop_outgrown(zc_pool *pool, size_t bytes) {
    for (zc_block **link = &pool->free; *link; link = &(*link)->next_free) {
        zc_block *block = *link, **in_all = &pool->all;
        if (block->bytes >= bytes || 5 * block->bytes < 4 * bytes)
            continue;
        *link = block->next_free;
        while (*in_all != block)
            in_all = &(*in_all)->next;
        *in_all = block->next;
        release(pool, block);
        return;
    }
}

zc_status zc_pool_take(zc_pool *pool, size_t bytes, zc_block **out) {
    size_t size = size_class(bytes);
    zc_block **best = NULL;
    for (zc_block **link = &pool->free; *link && !(best && (*best)->bytes == size); link = &(*link)->next_free)
        if ((*link)->bytes >= size && (*link)->bytes < 2 * size && (!best || (*link)->bytes < (*best)->bytes))
            best = link;
    if (best) {
        *out = *best;
        *best = (*best)->next_free;
        zc_caller_follows(pool->world, (*out)->read);
        return ZC_OK;
    }
    drop_outgrown(pool, size);
    zc_block *block = malloc(sizeof *block);
    if (!block)
        return ZC_NO_MEMORY();
    *block = (zc_block){pool->all, .bytes = size};
    zc_status status = reserve(pool, block);
    if (status != ZC_OK) {
        free(block);
        return ZC_FAIL(status, "%s, for activations", zc_last_error());
    }
    *out = pool->all = block;
    pool->bytes += size;
    return ZC_OK;
}

void zc_pool_give(zc_pool *pool, zc_block *block, zc_event read) {
    if (!block)
        return;
    block->read = read;
    block->next_free = pool->free;
    pool->free = block;
}

void zc_pool_empty(zc_pool *pool) {
    for (zc_block *next; pool->all; pool->all = next) {
        next = pool->all->next;
        release(pool, pool->all);
    }
    pool->free = NULL;
}
