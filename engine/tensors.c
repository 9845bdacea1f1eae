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
    return zc_struct_write(spec, &engine->model->tensors[tensor].spec, sizeof *spec, "zc_tensor_spec");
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
    if ((unsigned)access->part > ZC_SECOND_MOMENT || (access->writes && access->part == ZC_GRADIENT))
        return ZC_FAIL(ZC_ERR_INPUT, "%s does not take part %d of a tensor", engine->world->call, access->part);
    if (access->part == ZC_WEIGHTS)
        return ZC_OK;
    ZC_TRY(zc_engine_check_trains(engine));
    if (tensor->spec.frozen)
        return ZC_FAIL(ZC_ERR_USAGE, "%s is frozen, so it has weights only", tensor->spec.name);
    if ((int)access->part - ZC_FIRST_MOMENT >= engine->plan->states)
        return ZC_FAIL(ZC_ERR_USAGE, "this optimizer keeps %d values per weight, so %s has no such moment",
                       engine->plan->states, tensor->spec.name);
    return ZC_OK;
}

static zc_status ask_for(zc_engine *engine, const zc_access *access) {
    uint64_t signature = zc_mix((uint64_t)access->tensor, access->part), request = zc_pointer_arg(access);
    if (access->part == ZC_GRADIENT)
        return zc_ask(engine->world, ZC_MESSAGE(SETTLE, zc_engine_address(engine, ZC_GRAD_BUCKETER),
                                                ZC_TASK_READ_GRADIENT, signature, request));
    return zc_ask(engine->world, ZC_MESSAGE(ACCESS, zc_engine_address(engine, ZC_OPTIMIZER), signature, request));
}

/* A reproducible engine keeps the sums of a tied tensor's uses apart until the step. */
static zc_status add_tied_uses(zc_engine *engine, const zc_access *total, size_t count) {
    zc_access use = {.part = ZC_GRADIENT, .values = calloc(count + 1, sizeof(float))};
    zc_status status = use.values ? ZC_OK : ZC_NO_MEMORY();
    for (use.tensor = total->tensor + 1; status == ZC_OK && use.tensor < engine->model->tensor_count; use.tensor++) {
        if (engine->model->tensors[use.tensor].original != total->tensor)
            continue;
        status = ask_for(engine, &use);
        for (size_t i = 0; i < count; i++)
            total->values[i] += use.values[i];
    }
    free(use.values);
    return status;
}

static zc_status serve(zc_engine *engine, zc_access access, size_t count) {
    ZC_TRY(check_access(engine, &access, count));
    access.tensor = engine->model->tensors[access.tensor].original;
    if (access.writes) {
        ZC_TRY(zc_holds_settle(engine));
        ZC_TRY(zc_follow_host(engine->world));
    }
    if (access.part != ZC_GRADIENT)
        return ask_for(engine, &access);
    ZC_TRY(zc_intake_flush(engine));
    ZC_TRY(ask_for(engine, &access));
    if (engine->settings.reproducible && engine->model->tensors[access.tensor].has_ties)
        ZC_TRY(add_tied_uses(engine, &access, count));
    for (size_t i = 0; i < count; i++)
        access.values[i] = (float)(access.values[i] / engine->ledger.report.loss_scale);
    return ZC_OK;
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
