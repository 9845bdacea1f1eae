#include "engine/owned.h"

#include "actors/optimizer/optimizer.h"

static void run_optimizer(void *context, const zc_message *message) {
    const zc_core *core = context;
    const zc_model *model = core->model;
    zc_world *world = core->world;
    zc_caller_follows(world, message->owned.ready);
    for (int i = 0; i < message->owned.count && !zc_fault_raised(&world->fault); i++) {
        zc_owned_tensor tensor = message->owned.tensors[i];
        tensor.stream = world->caller_handle;
        const char *failure = model->tensor_optimizer(model->optimizer_context, &tensor);
        if (failure)
            zc_fault_raise(&world->fault, ZC_ERR_INPUT, "the optimizer failed on rank %d, for %s: %s",
                           core->context.rank, model->tensors[tensor.tensor].spec.name, failure);
    }
    if (!zc_fault_raised(&world->fault))
        zc_tell(world,
                ZC_MESSAGE(WORKED, zc_core_address(core, ZC_OPTIMIZER), message->owned.round, zc_record_caller(world)));
}

void zc_owned_listen(zc_engine *engine) {
    zc_core_listen(&engine->core, ZC_OPTIMIZER, (zc_client){run_optimizer, &engine->core});
}

static zc_status visit(zc_engine *engine) {
    zc_core *core = &engine->core;
    if (!core->model->tensor_optimizer)
        return ZC_FAIL(ZC_ERR_USAGE, "%s needs an optimizer from zc_model_set_tensor_optimizer", core->world->call);
    ZC_TRY(zc_check_outside_pass(core->world));
    ZC_TRY(zc_core_check_present(core, ZC_ALL_STATES));
    ZC_TRY(zc_units_check_released(&engine->units));
    zc_record_caller(core->world);
    ZC_TRY(zc_call_together_idle(core->world, ZC_TASK_VISIT, (uint64_t)core->context.engine));
    ZC_TRY(zc_units_expect_update(&engine->units));
    ZC_TRY(zc_ask(core->world, ZC_MESSAGE(VISIT, zc_core_address(core, ZC_OPTIMIZER), &engine->progress)));
    return zc_units_await_update(&engine->units);
}

zc_status zc_visit_owned(zc_engine *engine, void *stream) {
    ZC_NEED(engine);
    ZC_RETURN_STREAM_CALL(engine->core.world, stream, visit(engine));
}
