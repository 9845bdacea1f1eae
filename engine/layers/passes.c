#include "engine/layers/passes.h"

#include "base/machine.h"
#include "engine/layers/flows.h"

static zc_status check_within_pass(const zc_engine *engine, size_t bytes) {
    if (!engine->pass)
        return ZC_FAIL(ZC_ERR_USAGE, "%s is for a layer's pass", engine->core.world->call);
    return bytes > ZC_MAX_ELEMENTS
               ? ZC_FAIL(ZC_ERR_INPUT, "%s gives at most %llu bytes", engine->core.world->call, ZC_MAX_ELEMENTS)
               : ZC_OK;
}

static zc_status emit(zc_engine *engine, zc_activation *activation) {
    ZC_TRY(check_within_pass(engine, activation->bytes));
    zc_runner *runner = engine->runner;
    zc_bundle *bundle = &runner->emitted->bundle;
    if (bundle->count == ZC_MAX_ACTIVATIONS || activation->dims < 0 || activation->dims > ZC_MAX_DIMS ||
        engine->pass->pass == ZC_BACKWARD_WEIGHTS)
        return ZC_FAIL(ZC_ERR_INPUT,
                       "a pass emits at most %d tensors of at most %d dimensions, and one for weights alone emits none",
                       ZC_MAX_ACTIVATIONS, ZC_MAX_DIMS);
    zc_block **block = &runner->emitted->blocks[bundle->count];
    ZC_TRY(zc_pool_take(&runner->pool, activation->bytes, block));
    activation->data = (*block)->memory;
    bundle->items[bundle->count++] = *activation;
    return ZC_OK;
}

zc_status zc_pass_emit(zc_engine *engine, zc_activation *activation) {
    ZC_NEED(engine);
    ZC_NEED(activation);
    ZC_RETURN_CALL(engine->core.world, emit(engine, activation));
}

static zc_status keep(zc_engine *engine, size_t bytes, void **memory) {
    ZC_TRY(check_within_pass(engine, bytes));
    const zc_action *action = engine->pass;
    zc_cell *cell = zc_cell_at(engine->runner, action->layer, action->micro_batch);
    if (action->pass != ZC_FORWARD || cell->kept)
        return ZC_FAIL(ZC_ERR_USAGE, "zc_pass_keep is for a forward pass, and once in it");
    ZC_TRY(zc_pool_take(&engine->runner->pool, bytes, &cell->kept));
    *memory = cell->kept->memory;
    return ZC_OK;
}

zc_status zc_pass_keep(zc_engine *engine, size_t bytes, void **memory) {
    ZC_NEED(engine);
    ZC_NEED(memory);
    ZC_RETURN_CALL(engine->core.world, keep(engine, bytes, memory));
}

/* While the caller computes, it counts as behind all ranks that wait, so an inquiry finds it. */
static zc_status call_layer(zc_runner *runner, const zc_action *action, zc_pass *pass) {
    static const char *const names[] = {"forward", "backward", "backward", "backward"};
    zc_engine *engine = runner->engine;
    zc_world *world = engine->core.world;
    const char *call = world->call;
    engine->pass = action;
    world->is_in_pass = true;
    world->gauges.progress--;
    world->call = NULL;
    zc_set_error("no reason given");
    zc_meter_enter(&engine->meter, action->pass == ZC_FORWARD && !action->replays ? ZC_IN_FORWARD : ZC_IN_BACKWARD);
    zc_gauges_note(&world->gauges, "began the %s pass of micro-batch %d through %s", names[action->pass],
                   action->micro_batch, engine->core.model->unit_names[action->layer]);
    double start = zc_now();
    zc_status status = engine->core.model->layer_call(engine->core.model->layer_context, engine, pass);
    double seconds = zc_now() - start;
    runner->busy_s += seconds;
    zc_gauges_trace(&world->gauges, ZC_CALLER_TRACK, engine->core.model->unit_names[action->layer], start, seconds);
    zc_status claimed = zc_call_claim(world, call);
    world->gauges.progress++;
    world->is_in_pass = false;
    engine->pass = NULL;
    if (status == ZC_OK && claimed == ZC_OK)
        status = world->device->adopt(world->device, runner->stream);
    if (status != ZC_OK || claimed != ZC_OK)
        zc_fault_raise(
            &world->fault, status != ZC_OK ? status : claimed,
            "rank %d, on pipeline stage %d, failed in the %s pass of micro-batch %d through layer %d (%.100s): %s",
            world->place.rank, engine->core.plan->pipe_stage, names[action->pass], action->micro_batch, action->layer,
            engine->core.model->unit_names[action->layer], pass->failure ? pass->failure : zc_last_error());
    return zc_fault_check(&world->fault);
}

/* The layer that takes what this pass emits; one past the last takes the loss. */
static int taker_of(const zc_action *action) {
    return action->layer + (action->pass == ZC_FORWARD ? 1 : -1);
}

static bool is_wanted(const zc_action *action) {
    return !action->discards && action->pass != ZC_BACKWARD_WEIGHTS && taker_of(action) >= 0;
}

static bool leaves(const zc_plan *plan, const zc_action *action) {
    return is_wanted(action) && taker_of(action) < plan->pipeline.layer_count &&
           zc_pipeline_stage(&plan->pipeline, taker_of(action)) != plan->pipe_stage;
}

static zc_status hand_on(zc_runner *runner, const zc_action *action) {
    const zc_plan *plan = runner->engine->core.plan;
    bool forward = action->pass == ZC_FORWARD;
    zc_flow **place = &zc_cell_at(runner, action->layer + forward, action->micro_batch)->flows[!forward];
    if (!is_wanted(action)) {
        zc_flow_drop(runner, &runner->emitted);
        return ZC_OK;
    }
    *place = runner->emitted;
    runner->emitted->owner = place;
    runner->emitted = NULL;
    return leaves(plan, action) ? zc_flow_announce(runner, place, zc_pipeline_stage(&plan->pipeline, taker_of(action)))
                                : ZC_OK;
}

zc_status zc_run_pass(zc_runner *runner, const zc_action *action, bool trains) {
    const zc_plan *plan = runner->engine->core.plan;
    bool forward = action->pass == ZC_FORWARD;
    zc_cell *cell = zc_cell_at(runner, action->layer, action->micro_batch);
    zc_flow *inputs = cell->flows[0], *grads = forward ? NULL : cell[1].flows[1];
    ZC_TRY(zc_flow_await(runner, inputs));
    ZC_TRY(zc_flow_await(runner, grads));
    ZC_TRY(zc_flow_new(&runner->emitted));
    zc_pass pass = {sizeof pass,
                    action->pass,
                    action->layer,
                    action->micro_batch,
                    action->keeps,
                    action->replays,
                    .splits = trains && plan->pipeline.schedule == ZC_ZERO_BUBBLE,
                    .leaves = leaves(plan, action),
                    .inputs = inputs ? inputs->bundle.items : NULL,
                    .output_grads = grads ? grads->bundle.items : NULL,
                    .input_count = inputs ? inputs->bundle.count : 0,
                    .output_grad_count = grads ? grads->bundle.count : 0,
                    .kept = cell->kept ? cell->kept->memory : NULL,
                    .stream = runner->stream};
    ZC_TRY(call_layer(runner, action, &pass));
    ZC_TRY(hand_on(runner, action));
    if (forward ? action->keeps : !(action->pass & ZC_BACKWARD_WEIGHTS))
        return ZC_OK;
    zc_pool_give(&runner->pool, cell->kept, (zc_event){0});
    cell->kept = NULL;
    if (action->holds_input)
        return zc_flow_offload(runner, inputs);
    zc_flow_drop(runner, &cell->flows[0]);
    if (!forward)
        zc_flow_drop(runner, &cell[1].flows[1]);
    return ZC_OK;
}
