#include "engine/buffers.h"

#include <stdlib.h>

static void free_buffer(zc_buffer *buffer, zc_device *device) {
    if (buffer->own_bytes)
        device->release(device, buffer->memory, buffer->own_bytes);
    *buffer = (zc_buffer){0};
}

static void take_credit(void *context, const zc_message *answer) {
    zc_buffers *self = context;
    zc_buffer *buffer = &self->items[self->core->plan->own_buffers ? answer->credit.reduction : 0];
    while (buffer->memory != answer->credit.memory)
        buffer++;
    free_buffer(buffer, self->core->world->device);
    buffer->read = answer->credit.read;
}

zc_status zc_buffers_init(zc_buffers *self, zc_core *core) {
    int planned = core->plan->own_buffers ? core->plan->reduction_count : core->plan->buffer_count;
    *self = (zc_buffers){core, calloc((size_t)planned + 1, sizeof(zc_buffer))};
    if (!self->items)
        return ZC_NO_MEMORY();
    self->count = self->planned = planned;
    zc_core_listen(core, ZC_GRAD_BUCKETER, (zc_client){take_credit, self});
    return ZC_OK;
}

void zc_buffers_free(zc_buffers *self) {
    for (int i = self->planned; i < self->count; i++)
        free_buffer(&self->items[i], self->core->world->device);
    free(self->items);
}

static int unit_of(const zc_buffers *self, int reduction) {
    return self->core->plan->buckets[self->core->plan->reductions[reduction].first_bucket].unit;
}

/* A layer's small tensors, such as its norms, get their gradients all through its backward pass. Their buffer may wait
 * for them, if two others can take turns meanwhile. */
const zc_buffer *zc_buffers_overdue(const zc_buffers *self, int reduction) {
    const zc_buffer *next = &self->items[self->next];
    if (self->core->plan->own_buffers || next->state != ZC_BUFFER_FILLING)
        return NULL;
    int others = 0;
    for (int i = 0; i < self->planned; i++)
        others += self->items[i].state != ZC_BUFFER_FILLING;
    return others >= 2 && unit_of(self, next->reduction) == unit_of(self, reduction) ? NULL : next;
}

static zc_status reserve_extra(zc_buffers *self, int reduction, int *index) {
    const zc_core *core = self->core;
    for (*index = self->planned; *index < self->count && self->items[*index].state != ZC_BUFFER_FREE;)
        ++*index;
    if (*index == self->count) {
        zc_buffer *items = realloc(self->items, ((size_t)self->count + 1) * sizeof *items);
        if (!items)
            return ZC_NO_MEMORY();
        self->items = items;
        items[self->count++] = (zc_buffer){0};
    }
    zc_buffer *buffer = &self->items[*index];
    size_t bytes = core->plan->reductions[reduction].count * zc_dtype_size(core->settings.wire_dtype);
    ZC_TRY(core->world->device->reserve(core->world->device, bytes, &buffer->memory));
    buffer->own_bytes = bytes;
    return ZC_OK;
}

static zc_status await_planned(zc_buffers *self, int index, size_t at) {
    const zc_core *core = self->core;
    while (self->items[index].state != ZC_BUFFER_FREE)
        ZC_TRY(zc_await_answer(core->world));
    self->items[index].memory = zc_element(core->context.arenas[ZC_ARENA_BUFFERS], core->settings.wire_dtype, at);
    zc_caller_follows(core->world, self->items[index].read);
    return ZC_OK;
}

static zc_status choose(zc_buffers *self, int reduction, int *index) {
    const zc_plan *plan = self->core->plan;
    if (plan->own_buffers)
        return await_planned(self, *index = reduction, plan->reductions[reduction].whole_at);
    for (int tried = 0; tried < self->planned; tried++) {
        *index = self->next;
        self->next = (self->next + 1) % self->planned;
        if (self->items[*index].state != ZC_BUFFER_FILLING)
            return await_planned(self, *index, (size_t)*index * plan->buffer_elements);
    }
    return reserve_extra(self, reduction, index);
}

zc_status zc_buffers_take(zc_buffers *self, int reduction, int *buffer) {
    int index;
    zc_read_answers(self->core->world);
    ZC_TRY(choose(self, reduction, &index));
    self->items[index].state = ZC_BUFFER_FILLING;
    self->items[index].reduction = reduction;
    self->items[index].taken_at = ++self->takes;
    *buffer = index;
    return ZC_OK;
}
