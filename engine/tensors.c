/* Whole tensors: finding, describing, reading and writing them. */
#include <stdlib.h>

#include "base/numbers.h"
#include "engine/engine.h"

zc_status zc_engine_check_tensor(const zc_engine *engine, int tensor) {
    if (tensor < 0 || tensor >= engine->model->tensor_count)
        return ZC_FAIL(ZC_ERR_INPUT, "there is no tensor %d; the model has %d", tensor, engine->model->tensor_count);
    return ZC_OK;
}

zc_status zc_tensor_describe(const zc_engine *engine, int tensor, zc_tensor_spec *spec) {
    ZC_NEED(engine);
    ZC_NEED(spec);
    ZC_TRY(zc_engine_check_tensor(engine, tensor));
    zc_tensor_spec ours = engine->model->tensors[tensor].spec;
    ours.resident = zc_rig_bucket_of(&engine->rig, tensor)->resident &&
                    zc_rig_bucket_of(&engine->rig, tensor)->pipe_stage == engine->plan->pipe_stage;
    ours.dtype = zc_rig_bucket_of(&engine->rig, tensor)->dtype;
    return zc_struct_write(spec, &ours, sizeof *spec, "zc_tensor_spec");
}

zc_status zc_tensor_find(const zc_engine *engine, const char *name, int *tensor) {
    ZC_NEED(engine);
    ZC_NEED(name);
    ZC_NEED(tensor);
    *tensor = zc_model_find(engine->model, name);
    return *tensor < 0 ? ZC_FAIL(ZC_ERR_INPUT, "the model has no tensor named %.512s", name) : ZC_OK;
}

static zc_status check_access(const zc_engine *engine, const zc_access *access, size_t count) {
    ZC_TRY(zc_engine_check_tensor(engine, access->tensor));
    const zc_tensor *tensor = &engine->model->tensors[access->tensor];
    if (count != tensor->count)
        return ZC_FAIL(ZC_ERR_INPUT, "%s has %zu elements, not %zu", tensor->spec.name, tensor->count, count);
    if ((unsigned)access->part >= ZC_FIRST_MOMENT + ZC_MAX_STATES)
        return ZC_FAIL(ZC_ERR_INPUT, "%s does not take part %d of a tensor", engine->world->call, access->part);
    if (access->part == ZC_WEIGHTS)
        return ZC_OK;
    ZC_TRY(zc_engine_check_trains(engine));
    if (access->part == ZC_GRADIENT && engine->plan->pipeline.stages > 1)
        return ZC_FAIL(ZC_ERR_USAGE, "a pipeline has no gradients between its batches");
    if (tensor->spec.frozen)
        return ZC_FAIL(ZC_ERR_USAGE, "%s is frozen, so it has weights only", tensor->spec.name);
    if ((int)access->part - ZC_FIRST_MOMENT >= engine->plan->states)
        return ZC_FAIL(ZC_ERR_USAGE, "this optimizer keeps %d values per weight, so %s has no such moment",
                       engine->plan->states, tensor->spec.name);
    return ZC_OK;
}

static zc_status ask_for(zc_engine *engine, const zc_access *access) {
    uint64_t signature = zc_mix(zc_mix((uint64_t)access->tensor, access->part), access->writes),
             request = zc_pointer_arg(access);
    signature = zc_mix(zc_mix(signature, access->dtype), access->is_slice);
    if (access->part == ZC_GRADIENT)
        return zc_ask(engine->world, ZC_MESSAGE(SETTLE, zc_engine_address(engine, ZC_GRAD_BUCKETER), ZC_TASK_GRADIENT,
                                                signature, request));
    return zc_ask(engine->world, ZC_MESSAGE(ACCESS, zc_engine_address(engine, ZC_OPTIMIZER), signature, request));
}

/* A reproducible engine keeps the sums of a tied tensor's uses apart until the step. Reading adds them to `total`,
 * and writing clears them. `room` is zero at first. */
static zc_status visit_tied_uses(zc_engine *engine, const zc_access *total, float *room, size_t count) {
    if (!engine->settings.reproducible || !engine->model->tensors[total->tensor].has_ties)
        return ZC_OK;
    for (int use = total->tensor + 1; use < engine->model->tensor_count; use++) {
        if (engine->model->tensors[use].original != total->tensor)
            continue;
        ZC_TRY(ask_for(engine, &(zc_access){use, ZC_GRADIENT, total->writes, room}));
        for (size_t i = 0; !total->writes && i < count; i++)
            ((float *)total->values)[i] += room[i];
    }
    return ZC_OK;
}

static zc_status serve_gradient(zc_engine *engine, zc_access access, float *room, size_t count) {
    double scale = engine->ledger.report.loss_scale * (double)zc_plan_divisor(engine->plan);
    /* Where copies add their sums at the step, a written gradient goes to the first alone. */
    bool holds_it = engine->rig.replica < zc_plan_contributors(engine->plan);
    ZC_TRY(zc_intake_flush(engine));
    if (!access.writes)
        ZC_TRY(ask_for(engine, &access));
    ZC_TRY(visit_tied_uses(engine, &access, room, count));
    float *in = access.values, *out = access.writes ? room : in;
    for (size_t i = 0; i < count; i++)
        out[i] = (float)(access.writes ? in[i] * (holds_it ? scale : 0) : in[i] / scale);
    access.values = out;
    engine->ledger.has_gradient[access.tensor] |= access.writes;
    return access.writes ? ask_for(engine, &access) : ZC_OK;
}

static zc_status serve(zc_engine *engine, zc_access access, size_t count) {
    ZC_TRY(check_access(engine, &access, count));
    bool reads_weights = access.part == ZC_WEIGHTS && !access.writes;
    ZC_TRY(zc_parking_check_present(engine, reads_weights ? ZC_MODEL_WEIGHTS : ZC_ALL_STATES));
    access.without_masters |= (engine->parked & ZC_MASTER_WEIGHTS) != 0;
    access.tensor = engine->model->tensors[access.tensor].original;
    if (access.part == ZC_GRADIENT) {
        float *room = calloc(count + 1, sizeof *room);
        zc_status status = room ? serve_gradient(engine, access, room, count) : ZC_NO_MEMORY();
        free(room);
        return status;
    }
    if (access.writes) {
        ZC_TRY(zc_holds_settle(engine));
        ZC_TRY(zc_follow_host(engine->world));
    }
    return ask_for(engine, &access);
}

zc_status zc_tensor_read(zc_engine *engine, int tensor, zc_tensor_part part, float *values, size_t count) {
    ZC_NEED(engine);
    ZC_NEED(values);
    ZC_RETURN_CALL(engine->world, serve(engine, (zc_access){tensor, part, false, values}, count));
}

zc_status zc_tensor_write(zc_engine *engine, int tensor, zc_tensor_part part, const float *values, size_t count) {
    ZC_NEED(engine);
    ZC_NEED(values);
    ZC_RETURN_CALL(engine->world, serve(engine, (zc_access){tensor, part, true, (float *)values}, count));
}

static zc_status read_weights(zc_engine *engine, int tensor, void *values, size_t count) {
    ZC_TRY(zc_engine_check_tensor(engine, tensor));
    zc_dtype dtype = zc_rig_bucket_of(&engine->rig, tensor)->dtype;
    return serve(engine, (zc_access){tensor, ZC_WEIGHTS, false, values, dtype, .without_masters = true}, count);
}

zc_status zc_weights_read(zc_engine *engine, int tensor, void *values, size_t count) {
    ZC_NEED(engine);
    ZC_NEED(values);
    ZC_RETURN_CALL(engine->world, read_weights(engine, tensor, values, count));
}

static zc_status merge_into_masters(zc_engine *engine, const zc_access *edit, float *masters, size_t count) {
    zc_slice slice = zc_plan_shard_slice(engine->plan, edit->tensor, engine->rig.shard);
    zc_access own = {edit->tensor, ZC_WEIGHTS, false, masters, ZC_F32, .is_slice = true};
    const uint16_t *edited = zc_element(edit->values, edit->dtype, slice.first);
    ZC_TRY(serve(engine, own, count));
    for (size_t i = 0; i < slice.count; i++)
        if (edited[i] != (edit->dtype == ZC_BF16 ? zc_bf16_narrow(masters[i]) : zc_f16_narrow(masters[i])))
            masters[i] = zc_load(edited, edit->dtype, i);
    own.writes = true;
    return serve(engine, own, count);
}

static zc_status edit_weights(zc_engine *engine, int tensor, const void *values, size_t count) {
    ZC_TRY(zc_engine_check_tensor(engine, tensor));
    tensor = engine->model->tensors[tensor].original;
    const zc_bucket *bucket = zc_rig_bucket_of(&engine->rig, tensor);
    zc_access edit = {tensor, ZC_WEIGHTS, true, (void *)values, bucket->dtype};
    if (bucket->dtype == ZC_F32 || !bucket->trainable)
        return serve(engine, edit, count);
    float *masters = calloc(zc_plan_shard_slice(engine->plan, tensor, engine->rig.shard).count + 1, sizeof *masters);
    zc_status status = masters ? merge_into_masters(engine, &edit, masters, count) : ZC_NO_MEMORY();
    free(masters);
    return status;
}

zc_status zc_weights_edit(zc_engine *engine, int tensor, const void *values, size_t count) {
    ZC_NEED(engine);
    ZC_NEED(values);
    ZC_RETURN_CALL(engine->world, edit_weights(engine, tensor, values, count));
}
