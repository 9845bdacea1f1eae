#include "engine/gradients.h"

#include <stdlib.h>
#define XXH_INLINE_ALL
#include <xxhash.h>

enum { NONE = -1, PASS_SHIFT = 28 };

typedef struct zc_reduction_filling {
    int buffer, missing, open;
    int position; /* in the shared order */
    uint64_t completed_in;
} reduction_filling;

typedef struct zc_tensor_filling {
    uint64_t filling, pass; /* in which it was last handed in */
    bool open;
} tensor_filling;

static void index_order(zc_gradients *self) {
    for (int position = 0; position < self->core->plan->reduction_count; position++)
        self->reductions[self->order[position]].position = position;
}

zc_status zc_gradients_init(zc_gradients *self, zc_core *core) {
    size_t count = (size_t)core->plan->reduction_count, tensors = (size_t)core->model->tensor_count;
    *self = (zc_gradients){core,
                           .reductions = calloc(count + 1, sizeof(reduction_filling)),
                           calloc(tensors, sizeof(tensor_filling)),
                           calloc(count + 1, sizeof(int)),
                           calloc(count + 1, sizeof(int)),
                           .pass = 1,
                           .first_pass = 1,
                           .merged_bytes = count * sizeof(int32_t) + tensors};
    self->offered_order = calloc(1, self->merged_bytes);
    if (!self->reductions || !self->tensors || !self->order || !self->seen || !self->offered_order)
        return ZC_NO_MEMORY();
    self->has_gradient = (uint8_t *)(self->offered_order + count);
    for (size_t i = 0; i < count; i++) {
        self->reductions[i].buffer = NONE;
        self->order[i] = (int)(count - 1 - i);
    }
    index_order(self);
    return zc_buffers_init(&self->buffers, core);
}

void zc_gradients_free(zc_gradients *self) {
    zc_buffers_free(&self->buffers);
    free(self->reductions);
    free(self->tensors);
    free(self->order);
    free(self->seen);
    free(self->offered_order);
}

static zc_buffer *buffer_of(const zc_gradients *self, int reduction) {
    return &self->buffers.items[self->reductions[reduction].buffer];
}

static bool counts(const zc_gradients *self, int tensor) {
    return zc_plan_counts_gradient(self->core->plan, tensor, self->core->context.rank);
}

/* ---- Sending ---- */

static void zero_range(const zc_gradients *self, const zc_buffer *buffer, size_t begin, size_t end) {
    zc_device *device = self->core->world->device;
    zc_dtype dtype = self->core->settings.wire_dtype;
    device->zero(device, device->caller_stream, zc_element(buffer->memory, dtype, begin),
                 (end - begin) * zc_dtype_size(dtype));
}

/* A piece is written whole, with its padding, or not at all. */
static void zero_the_gaps(const zc_gradients *self, int index) {
    const zc_plan *plan = self->core->plan;
    const zc_reduction *reduction = &plan->reductions[index];
    const zc_buffer *buffer = buffer_of(self, index);
    const int *members = plan->members + plan->buckets[reduction->first_bucket].first_member;
    size_t clean = reduction->width && !self->reductions[index].missing ? reduction->count : 0;
    for (int i = 0; !reduction->width && i < reduction->tensor_count; i++) {
        size_t at = zc_plan_bucket_of(plan, members[i])->buffer_at + plan->places[members[i]].at;
        if (self->tensors[members[i]].filling != buffer->taken_at || !counts(self, members[i]))
            continue;
        zero_range(self, buffer, clean, at);
        clean = at + plan->model->tensors[members[i]].count;
    }
    zero_range(self, buffer, clean, reduction->count);
}

static zc_status send_buffer(zc_gradients *self, int index, bool window_ends) {
    const zc_core *core = self->core;
    zc_buffer *buffer = buffer_of(self, index);
    zc_gauges_note(&core->world->gauges, "handed in gradients of %s",
                   zc_plan_name_of(core->plan, core->plan->reductions[index].first_bucket));
    zero_the_gaps(self, index);
    buffer->state = ZC_BUFFER_SENT;
    self->reductions[index].buffer = NONE;
    uint64_t priority = (self->pass - self->first_pass) << PASS_SHIFT | (uint64_t)self->reductions[index].position;
    return zc_tell(core->world, ZC_MESSAGE(BUFFER, zc_core_address(core, ZC_GRAD_BUCKETER), index, window_ends,
                                           buffer->memory, priority, zc_record_caller(core->world)));
}

static zc_status send_in_order(zc_gradients *self, bool even_if_partial, bool window_ends) {
    for (; self->next < self->core->plan->reduction_count; self->next++) {
        int index = self->order[self->next];
        if (!even_if_partial && self->reductions[index].completed_in != self->pass)
            break;
        if (self->reductions[index].buffer != NONE)
            ZC_TRY(send_buffer(self, index, window_ends));
    }
    return ZC_OK;
}

static zc_status take_buffer(zc_gradients *self, int index, bool window_ends) {
    const zc_core *core = self->core;
    const zc_buffer *overdue =
        core->settings.reproducible || core->follows_list ? NULL : zc_buffers_overdue(&self->buffers, index);
    if (overdue && !self->reductions[overdue->reduction].open)
        ZC_TRY(send_buffer(self, overdue->reduction, window_ends));
    self->reductions[index].missing = core->plan->reductions[index].tensor_count;
    return zc_buffers_take(&self->buffers, index, &self->reductions[index].buffer);
}

/* After one more of its tensors has been written. */
static zc_status send_if_full(zc_gradients *self, int index, bool window_ends) {
    if (--self->reductions[index].missing || self->core->follows_list)
        return ZC_OK;
    self->seen_count = self->seen_in == self->pass ? self->seen_count : 0;
    self->seen_in = self->pass;
    if (self->reductions[index].completed_in != self->pass)
        self->seen[self->seen_count++] = index;
    self->reductions[index].completed_in = self->pass;
    return self->core->settings.reproducible ? send_in_order(self, false, window_ends)
                                             : send_buffer(self, index, window_ends);
}

/* ---- The caller's gradients ---- */

static zc_status check_gradient(const zc_gradients *self, int tensor) {
    const zc_core *core = self->core;
    const zc_tensor_spec *spec = &core->model->tensors[tensor].spec;
    ZC_TRY(zc_core_check_trains(core));
    ZC_TRY(zc_core_check_present(core, ZC_GRADIENTS | ZC_GRADIENT_BUFFERS));
    if (spec->frozen)
        return ZC_FAIL(ZC_ERR_USAGE, "%s is frozen, and takes no gradient", spec->name);
    if (self->tensors[tensor].open)
        return ZC_FAIL(ZC_ERR_USAGE, "the gradient of %s is already open; commit it first", spec->name);
    if ((core->settings.reproducible || core->follows_list) && self->tensors[tensor].pass == self->pass)
        return ZC_FAIL(ZC_ERR_USAGE,
                       "%s has two gradients in one micro-batch, which %s cannot order; "
                       "add them up, or declare the second use with zc_model_tie",
                       spec->name, core->follows_list ? "a list of passes" : "zerocast.reproducible");
    return ZC_OK;
}

zc_status zc_gradients_open(zc_gradients *self, int tensor, bool window_ends, void **grad) {
    const zc_core *core = self->core;
    ZC_TRY(check_gradient(self, tensor));
    const zc_bucket *bucket = zc_plan_bucket_of(core->plan, tensor);
    int index = bucket->first_reduction;
    reduction_filling *filling = &self->reductions[index];
    if (filling->buffer != NONE && self->tensors[tensor].filling == buffer_of(self, index)->taken_at) {
        if (filling->open)
            return ZC_FAIL(ZC_ERR_USAGE, "commit the open gradients before handing in a second one for %s",
                           core->model->tensors[tensor].spec.name);
        ZC_TRY(send_buffer(self, index, window_ends));
    }
    if (filling->buffer == NONE)
        ZC_TRY(take_buffer(self, index, window_ends));
    const zc_buffer *buffer = buffer_of(self, index);
    self->tensors[tensor] = (tensor_filling){buffer->taken_at, self->pass, true};
    filling->open++;
    self->open++;
    *grad = zc_element(buffer->memory, core->settings.wire_dtype, bucket->buffer_at + core->plan->places[tensor].at);
    return ZC_OK;
}

zc_status zc_gradients_commit(zc_gradients *self, int tensor, bool window_ends) {
    const zc_tensor *its = &self->core->model->tensors[tensor];
    if (!self->tensors[tensor].open)
        return ZC_FAIL(ZC_ERR_USAGE, "the gradient of %s is not open", its->spec.name);
    int index = zc_plan_bucket_of(self->core->plan, tensor)->first_reduction;
    self->has_gradient[its->original] = 1;
    self->tensors[tensor].open = false;
    self->reductions[index].open--;
    self->open--;
    return send_if_full(self, index, window_ends);
}

/* From the last piece to the first, as the first guess at the shared order has them. */
static zc_status put_in_pieces(zc_gradients *self, int tensor, bool window_ends, const void *grad, zc_dtype dtype) {
    const zc_core *core = self->core;
    zc_device *device = core->world->device;
    const zc_tensor *its = &core->model->tensors[tensor];
    const zc_bucket *bucket = zc_plan_bucket_of(core->plan, tensor);
    ZC_TRY(check_gradient(self, tensor));
    self->has_gradient[its->original] = 1;
    self->tensors[tensor].pass = self->pass;
    for (int index = bucket->first_reduction + bucket->reduction_count - 1; index >= bucket->first_reduction; index--) {
        const zc_reduction *piece = &core->plan->reductions[index];
        size_t first = zc_min(piece->first, its->count);
        ZC_TRY(take_buffer(self, index, window_ends));
        if (!counts(self, tensor))
            zero_range(self, buffer_of(self, index), 0, piece->count);
        else
            device->take_columns(device, device->caller_stream,
                                 &(zc_columns_job){buffer_of(self, index)->memory, zc_element(grad, dtype, first),
                                                   core->settings.wire_dtype, dtype,
                                                   (size_t)bucket->placement->owners.size, piece->width, bucket->owned,
                                                   its->count - first});
        ZC_TRY(send_if_full(self, index, window_ends));
    }
    return ZC_OK;
}

zc_status zc_gradients_put(zc_gradients *self, int tensor, bool window_ends, const void *grad, zc_dtype dtype) {
    const zc_core *core = self->core;
    zc_device *device = core->world->device;
    const zc_tensor *its = &core->model->tensors[tensor];
    const zc_bucket *bucket = zc_plan_bucket_of(core->plan, tensor);
    void *place;
    if (its->count && !device->reaches(device, grad))
        return ZC_FAIL(ZC_ERR_INPUT, "the gradient of %s is not in device memory", its->spec.name);
    if (bucket->trainable && core->plan->reductions[bucket->first_reduction].width)
        return put_in_pieces(self, tensor, window_ends, grad, dtype);
    ZC_TRY(zc_gradients_open(self, tensor, window_ends, &place));
    if (counts(self, tensor))
        device->convert(device, device->caller_stream, place, core->settings.wire_dtype, grad, dtype, its->count);
    return zc_gradients_commit(self, tensor, window_ends);
}

/* ---- The ends of passes and windows ---- */

static zc_status check_none_open(const zc_gradients *self) {
    for (int tensor = 0; self->open; tensor++)
        if (self->tensors[tensor].open)
            return ZC_FAIL(ZC_ERR_USAGE, "%s: the gradient of %s is still open; commit it first",
                           self->core->world->call, self->core->model->tensors[tensor].spec.name);
    return ZC_OK;
}

zc_status zc_gradients_send_unit(zc_gradients *self, int unit, bool window_ends) {
    const zc_plan *plan = self->core->plan;
    const zc_bucket *buckets = &plan->buckets[plan->units[unit].first_bucket];
    int end = 0;
    ZC_TRY(check_none_open(self));
    for (int i = 0; i < plan->units[unit].bucket_count && buckets[i].trainable; i++)
        end = buckets[i].first_reduction + buckets[i].reduction_count;
    for (int index = end - 1; end && index >= buckets->first_reduction; index--) {
        if (self->reductions[index].buffer == NONE)
            ZC_TRY(take_buffer(self, index, window_ends));
        ZC_TRY(send_buffer(self, index, window_ends));
    }
    self->pass++;
    return ZC_OK;
}

zc_status zc_gradients_end_pass(zc_gradients *self, bool window_ends) {
    ZC_TRY(zc_check_outside_pass(self->core->world));
    ZC_TRY(check_none_open(self));
    ZC_TRY(send_in_order(self, true, window_ends));
    self->next = 0;
    self->pass++;
    return ZC_OK;
}

zc_status zc_gradients_flush(zc_gradients *self) {
    const zc_core *core = self->core;
    return core->plan->arenas[ZC_ARENA_PARTIAL_SUMS].bytes
               ? zc_tell(core->world, ZC_MESSAGE(FLUSH, zc_core_address(core, ZC_GRAD_BUCKETER), 0))
               : ZC_OK;
}

int64_t zc_gradients_offer(zc_gradients *self) {
    int32_t *order = self->offered_order;
    for (int i = 0; i < self->seen_count; i++)
        *order++ = self->seen[i];
    for (int i = 0; i < self->core->plan->reduction_count; i++)
        if (!self->seen_count || self->reductions[self->order[i]].completed_in != self->seen_in)
            *order++ = self->order[i];
    return (int64_t)(XXH3_64bits(self->offered_order, self->merged_bytes) >> 1);
}

/* Rank 0's order counts, and any rank's gradient. */
zc_status zc_gradients_merge(zc_gradients *self, bool ranks_differ) {
    const zc_core *core = self->core;
    size_t order_bytes = (size_t)core->plan->reduction_count * sizeof(int32_t);
    zc_collective maximum = zc_all_reduce_of(self->offered_order, self->merged_bytes, ZC_U8, ZC_MAX);
    if (ranks_differ && core->context.rank)
        memset(self->offered_order, 0, order_bytes);
    if (ranks_differ)
        ZC_TRY(zc_run_request(core->world, (zc_request){.comm = core->context.comm, &maximum, 1}));
    memcpy(self->order, self->offered_order, order_bytes);
    index_order(self);
    return ZC_OK;
}

void zc_gradients_start_window(zc_gradients *self) {
    memset(self->has_gradient, 0, (size_t)self->core->model->tensor_count);
    self->first_pass = self->pass;
}
