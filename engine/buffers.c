#include "engine/buffers.h"

#include <stdlib.h>

zc_status zc_buffers_init(zc_buffers *buffers, const zc_engine *engine) {
    int planned = engine->plan->bucket_homes ? engine->plan->bucket_count : engine->plan->buffer_count;
    *buffers = (zc_buffers){.items = calloc((size_t)planned + 1, sizeof(zc_buffer))};
    if (!buffers->items)
        return ZC_NO_MEMORY();
    buffers->count = buffers->planned = planned;
    return ZC_OK;
}

static void free_buffer(zc_buffer *buffer, zc_device *device) {
    if (buffer->own_bytes)
        device->release(device, buffer->memory, buffer->own_bytes);
    *buffer = (zc_buffer){0};
}

void zc_buffers_free(zc_buffers *buffers, const zc_engine *engine) {
    for (int i = buffers->planned; i < buffers->count; i++)
        free_buffer(&buffers->items[i], engine->rig.device);
    free(buffers->items);
}

bool zc_buffers_exhausted(const zc_buffers *buffers, const zc_engine *engine) {
    return !engine->plan->bucket_homes && buffers->filling == buffers->planned;
}

static int first_free(const zc_buffers *buffers, int from, int to) {
    while (from < to && buffers->items[from].state != ZC_BUFFER_FREE)
        from++;
    return from;
}

static zc_status reserve_extra(zc_buffers *buffers, const zc_engine *engine, int bucket, int *index) {
    *index = first_free(buffers, buffers->planned, buffers->count);
    if (*index == buffers->count) {
        zc_buffer *items = realloc(buffers->items, ((size_t)buffers->count + 1) * sizeof *items);
        if (!items)
            return ZC_NO_MEMORY();
        buffers->items = items;
        items[buffers->count++] = (zc_buffer){0};
    }
    zc_buffer *buffer = &buffers->items[*index];
    size_t bytes = engine->plan->buckets[bucket].count * zc_dtype_size(engine->settings.wire_dtype);
    ZC_TRY(engine->rig.device->reserve(engine->rig.device, bytes, &buffer->memory));
    buffer->own_bytes = bytes;
    return ZC_OK;
}

static zc_status await_planned(zc_buffers *buffers, zc_engine *engine, int bucket, int *index) {
    const zc_plan *plan = engine->plan;
    int from = plan->bucket_homes ? bucket : 0, to = plan->bucket_homes ? bucket + 1 : buffers->planned;
    zc_read_replies(engine->world);
    while ((*index = first_free(buffers, from, to)) == to)
        ZC_TRY(zc_await_reply(engine->world));
    size_t at = plan->bucket_homes ? plan->buckets[bucket].whole_at : (size_t)*index * plan->buffer_elements;
    buffers->items[*index].memory = zc_element(engine->rig.arenas[ZC_ARENA_BUCKETS], engine->settings.wire_dtype, at);
    buffers->filling++;
    zc_host_follows(engine->world, buffers->items[*index].read);
    return ZC_OK;
}

zc_status zc_buffers_take(zc_buffers *buffers, zc_engine *engine, int bucket, int *index) {
    ZC_TRY(zc_buffers_exhausted(buffers, engine) ? reserve_extra(buffers, engine, bucket, index)
                                                 : await_planned(buffers, engine, bucket, index));
    zc_buffer *buffer = &buffers->items[*index];
    buffer->state = ZC_BUFFER_FILLING;
    buffer->bucket = bucket;
    buffer->taken_at = ++buffers->takes;
    return ZC_OK;
}

void zc_buffers_mark_sent(zc_buffers *buffers, int index) {
    buffers->items[index].state = ZC_BUFFER_SENT;
    buffers->filling -= index < buffers->planned;
}

void zc_buffers_return(zc_buffers *buffers, const zc_engine *engine, int bucket, const void *memory, zc_mark read) {
    zc_buffer *buffer = &buffers->items[engine->plan->bucket_homes ? bucket : 0];
    while (buffer->memory != memory)
        buffer++;
    free_buffer(buffer, engine->rig.device);
    buffer->read = read;
}
