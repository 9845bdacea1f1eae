/* Takes gradients in any order, packs them into buckets, and sends each bucket off when it is full.
 *
 * When the buffers run out, the oldest bucket goes off as it is, with zeros for what it lacks; the rest
 * follows in a second filling. A reproducible engine may not split a bucket's sum like that. It sends buckets
 * in one order that all ranks share, and reserves extra buffers until it has learnt the host's order. */
#include <stdlib.h>

#include "engine/buffers.h"

enum { NONE = -1, PASS_SHIFT = 24 };

typedef struct bucket_intake {
    int buffer, missing, open;
    int position; /* in the shared order */
    uint64_t completed_in;
} bucket_intake;

typedef struct tensor_intake {
    uint64_t filling, pass; /* in which it was last handed in */
    bool open;
} tensor_intake;

struct zc_intake {
    zc_buffers buffers;
    bucket_intake *buckets;
    tensor_intake *tensors;
    int *order, *seen;
    int next, seen_count, open;
    uint64_t pass, first_pass, seen_in; /* a pass ends with each flush */
};

static void index_order(zc_intake *intake, int count) {
    for (int position = 0; position < count; position++)
        intake->buckets[intake->order[position]].position = position;
}

zc_status zc_intake_new(zc_engine *engine) {
    zc_intake *intake = engine->intake = calloc(1, sizeof *intake);
    if (!intake)
        return ZC_NO_MEMORY();
    int count = engine->plan->bucket_count;
    intake->buckets = calloc((size_t)count, sizeof *intake->buckets);
    intake->tensors = calloc((size_t)engine->model->tensor_count, sizeof *intake->tensors);
    intake->order = calloc((size_t)count, sizeof *intake->order);
    intake->seen = calloc((size_t)count, sizeof *intake->seen);
    if (!intake->buckets || !intake->tensors || !intake->order || !intake->seen)
        return ZC_NO_MEMORY();
    for (int i = 0; i < count; i++) {
        intake->buckets[i].buffer = NONE;
        intake->order[i] = count - 1 - i;
    }
    index_order(intake, count);
    intake->pass = intake->first_pass = 1;
    return zc_buffers_init(&intake->buffers, engine);
}

void zc_intake_free(zc_engine *engine) {
    zc_intake *intake = engine->intake;
    if (!intake)
        return;
    zc_buffers_free(&intake->buffers, engine);
    free(intake->buckets);
    free(intake->tensors);
    free(intake->order);
    free(intake->seen);
    free(intake);
}

void zc_engine_take_credit(zc_engine *engine, int bucket, void *memory, zc_mark read) {
    zc_buffers_return(&engine->intake->buffers, engine, bucket, memory, read);
}

static const zc_buffer *buffer_of(const zc_intake *intake, int bucket) {
    return &intake->buffers.items[intake->buckets[bucket].buffer];
}

static void zero_the_gaps(const zc_engine *engine, int index) {
    const zc_plan *plan = engine->plan;
    const zc_bucket *bucket = &plan->buckets[index];
    const zc_buffer *buffer = buffer_of(engine->intake, index);
    zc_dtype dtype = engine->settings.wire_dtype;
    size_t clean = 0;
    for (int i = 0; i <= bucket->member_count; i++) {
        int tensor = i < bucket->member_count ? plan->members[bucket->first_member + i] : NONE;
        if (tensor != NONE && engine->intake->tensors[tensor].filling != buffer->taken_at)
            continue;
        size_t at = tensor == NONE ? bucket->count : plan->places[tensor].at;
        engine->rig.device->zero(engine->rig.device, engine->rig.device->host_stream,
                                 zc_element(buffer->memory, dtype, clean), (at - clean) * zc_dtype_size(dtype));
        clean = at + (tensor == NONE ? 0 : plan->model->tensors[tensor].count);
    }
}

static zc_status send_bucket(zc_engine *engine, int index) {
    zc_intake *intake = engine->intake;
    bucket_intake *bucket = &intake->buckets[index];
    zc_gauges_note(&engine->world->gauges, "handed in gradients of %s",
                   zc_engine_name_subject(engine, (zc_subject){ZC_TASK_REDUCE, .index = index}));
    zero_the_gaps(engine, index);
    zc_mark_host(engine->world);
    ZC_TRY(zc_follow_host(engine->world));
    const void *memory = buffer_of(intake, index)->memory;
    zc_buffers_mark_sent(&intake->buffers, bucket->buffer);
    bucket->buffer = NONE;
    uint64_t priority = (intake->pass - intake->first_pass) << PASS_SHIFT | (uint64_t)bucket->position;
    return zc_tell(engine->world, ZC_MESSAGE(BUCKET, zc_engine_address(engine, ZC_GRAD_BUCKETER), (uint64_t)index,
                                             zc_pointer_arg(memory), zc_engine_window_ends(engine), priority));
}

static zc_status send_in_order(zc_engine *engine, bool even_if_partial) {
    zc_intake *intake = engine->intake;
    for (; intake->next < engine->plan->bucket_count; intake->next++) {
        int index = intake->order[intake->next];
        const bucket_intake *bucket = &intake->buckets[index];
        if (!even_if_partial && engine->plan->buckets[index].trainable && bucket->completed_in != intake->pass)
            break;
        if (bucket->buffer != NONE)
            ZC_TRY(send_bucket(engine, index));
    }
    return ZC_OK;
}

static zc_status send_oldest(zc_engine *engine) {
    const zc_intake *intake = engine->intake;
    const zc_buffer *oldest = NULL;
    for (int i = 0; i < intake->buffers.planned; i++) {
        const zc_buffer *buffer = &intake->buffers.items[i];
        if (!intake->buckets[buffer->bucket].open && (!oldest || buffer->taken_at < oldest->taken_at))
            oldest = buffer;
    }
    return oldest ? send_bucket(engine, oldest->bucket) : ZC_OK;
}

static zc_status check_gradient(const zc_engine *engine, int tensor) {
    ZC_TRY(zc_engine_check_tensor(engine, tensor));
    ZC_TRY(zc_engine_check_trains(engine));
    ZC_TRY(zc_parking_check_present(engine, ZC_GRADIENTS | ZC_GRADIENT_BUFFERS));
    const zc_tensor_spec *spec = &engine->model->tensors[tensor].spec;
    const tensor_intake *state = &engine->intake->tensors[tensor];
    ZC_TRY(zc_runner_check_unit(engine, spec->unit, true));
    if (spec->frozen)
        return ZC_FAIL(ZC_ERR_USAGE, "%s is frozen, and takes no gradient", spec->name);
    if (state->open)
        return ZC_FAIL(ZC_ERR_USAGE, "the gradient of %s is already open; commit it first", spec->name);
    if ((engine->settings.reproducible || engine->follows_list) && state->pass == engine->intake->pass)
        return ZC_FAIL(ZC_ERR_USAGE,
                       "%s has two gradients in one micro-batch, which %s cannot order; "
                       "add them up, or declare the second use with zc_model_tie",
                       spec->name, engine->follows_list ? "a list of passes" : "zerocast.reproducible");
    return ZC_OK;
}

static zc_status open_gradient(zc_engine *engine, int tensor, void **grad) {
    ZC_TRY(check_gradient(engine, tensor));
    zc_meter_enter(engine, ZC_IN_BACKWARD);
    zc_intake *intake = engine->intake;
    int index = engine->plan->places[tensor].bucket;
    bucket_intake *bucket = &intake->buckets[index];
    if (bucket->buffer != NONE && intake->tensors[tensor].filling == buffer_of(intake, index)->taken_at) {
        if (bucket->open)
            return ZC_FAIL(ZC_ERR_USAGE, "commit the open gradients before handing in a second one for %s",
                           engine->model->tensors[tensor].spec.name);
        ZC_TRY(send_bucket(engine, index));
    }
    if (bucket->buffer == NONE) {
        int buffer;
        if (!engine->settings.reproducible && zc_buffers_exhausted(&intake->buffers, engine))
            ZC_TRY(send_oldest(engine));
        ZC_TRY(zc_buffers_take(&intake->buffers, engine, index, &buffer));
        bucket->buffer = buffer;
        bucket->missing = engine->plan->buckets[index].member_count;
    }
    const zc_buffer *buffer = buffer_of(intake, index);
    intake->tensors[tensor] = (tensor_intake){buffer->taken_at, intake->pass, true};
    bucket->open++;
    intake->open++;
    *grad = zc_element(buffer->memory, engine->settings.wire_dtype, engine->plan->places[tensor].at);
    return ZC_OK;
}

static void note_completion(zc_intake *intake, int index) {
    if (intake->seen_in != intake->pass)
        intake->seen_count = 0;
    intake->seen_in = intake->pass;
    if (intake->buckets[index].completed_in != intake->pass)
        intake->seen[intake->seen_count++] = index;
    intake->buckets[index].completed_in = intake->pass;
}

static zc_status commit_gradient(zc_engine *engine, int tensor) {
    ZC_TRY(zc_engine_check_tensor(engine, tensor));
    zc_intake *intake = engine->intake;
    if (!intake->tensors[tensor].open)
        return ZC_FAIL(ZC_ERR_USAGE, "the gradient of %s is not open", engine->model->tensors[tensor].spec.name);
    int index = engine->plan->places[tensor].bucket;
    engine->ledger.has_gradient[engine->model->tensors[tensor].original] = 1;
    intake->tensors[tensor].open = false;
    intake->buckets[index].open--;
    intake->open--;
    if (--intake->buckets[index].missing || engine->follows_list)
        return ZC_OK;
    note_completion(intake, index);
    return engine->settings.reproducible ? send_in_order(engine, false) : send_bucket(engine, index);
}

static zc_status put_gradient(zc_engine *engine, int tensor, const void *grad, zc_dtype dtype) {
    void *place;
    ZC_TRY(zc_engine_check_tensor(engine, tensor));
    if (engine->model->tensors[tensor].count && !engine->rig.device->reaches(engine->rig.device, grad))
        return ZC_FAIL(ZC_ERR_INPUT, "the gradient of %s is not in device memory",
                       engine->model->tensors[tensor].spec.name);
    ZC_TRY(open_gradient(engine, tensor, &place));
    engine->rig.device->convert(engine->rig.device, engine->rig.device->host_stream, place, engine->settings.wire_dtype,
                                grad, dtype, engine->model->tensors[tensor].count);
    return commit_gradient(engine, tensor);
}

static zc_status check_none_open(const zc_engine *engine) {
    for (int tensor = 0; engine->intake->open; tensor++)
        if (engine->intake->tensors[tensor].open)
            return ZC_FAIL(ZC_ERR_USAGE, "%s: the gradient of %s is still open; commit it first", engine->world->call,
                           engine->model->tensors[tensor].spec.name);
    return ZC_OK;
}

zc_status zc_intake_send_unit(zc_engine *engine, int unit) {
    zc_intake *intake = engine->intake;
    const zc_unit *layout = &engine->plan->units[unit];
    ZC_TRY(check_none_open(engine));
    for (int index = layout->first_bucket + layout->bucket_count - 1; index >= layout->first_bucket; index--) {
        if (!engine->plan->buckets[index].trainable)
            continue;
        if (intake->buckets[index].buffer == NONE)
            ZC_TRY(zc_buffers_take(&intake->buffers, engine, index, &intake->buckets[index].buffer));
        ZC_TRY(send_bucket(engine, index));
    }
    intake->pass++;
    return ZC_OK;
}

zc_status zc_intake_flush(zc_engine *engine) {
    zc_intake *intake = engine->intake;
    ZC_TRY(zc_check_outside_pass(engine->world));
    ZC_TRY(check_none_open(engine));
    ZC_TRY(send_in_order(engine, true));
    intake->next = 0;
    intake->pass++;
    return ZC_OK;
}

void zc_intake_offer_order(const zc_engine *engine) {
    const zc_intake *intake = engine->intake;
    int32_t *order = engine->ledger.order;
    if (engine->world->place.rank != 0)
        return;
    for (int i = 0; i < intake->seen_count; i++)
        *order++ = intake->seen[i];
    for (int i = 0; i < engine->plan->bucket_count; i++)
        if (!intake->seen_count || intake->buckets[intake->order[i]].completed_in != intake->seen_in)
            *order++ = intake->order[i];
}

void zc_intake_adopt_order(zc_engine *engine) {
    memcpy(engine->intake->order, engine->ledger.order, (size_t)engine->plan->bucket_count * sizeof(int));
    index_order(engine->intake, engine->plan->bucket_count);
}

void zc_intake_start_window(zc_engine *engine) {
    memset(engine->ledger.order, 0, engine->ledger.merged_bytes);
    engine->intake->first_pass = engine->intake->pass;
    engine->micro_batches = 0;
}

zc_status zc_grad_open(zc_engine *engine, int tensor, void **grad, void *stream) {
    ZC_NEED(engine);
    ZC_NEED(grad);
    ZC_RETURN_STREAM_CALL(engine->world, stream, open_gradient(engine, tensor, grad));
}

zc_status zc_grad_commit(zc_engine *engine, int tensor, void *stream) {
    ZC_NEED(engine);
    ZC_RETURN_STREAM_CALL(engine->world, stream, commit_gradient(engine, tensor));
}

zc_status zc_grad_put(zc_engine *engine, int tensor, const void *grad, zc_dtype dtype, void *stream) {
    ZC_NEED(engine);
    ZC_NEED(grad);
    if (!zc_dtype_is_trainable(dtype))
        return ZC_FAIL(ZC_ERR_INPUT, "zc_grad_put: a gradient is fp32, bf16 or fp16, not type %d", dtype);
    ZC_RETURN_STREAM_CALL(engine->world, stream, put_gradient(engine, tensor, grad, dtype));
}
