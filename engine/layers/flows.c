#include "engine/layers/flows.h"

#include <stdlib.h>

zc_status zc_flow_new(zc_flow **owner) {
    *owner = calloc(1, sizeof **owner);
    if (!*owner)
        return ZC_NO_MEMORY();
    (*owner)->owner = owner;
    return ZC_OK;
}

static void drop_after(zc_runner *runner, zc_flow **flow, zc_event read) {
    for (int i = 0; *flow && i < (*flow)->bundle.count; i++)
        zc_pool_give((*flow)->is_on_host ? &runner->pinned : &runner->pool, (*flow)->blocks[i], read);
    free(*flow);
    *flow = NULL;
}

void zc_flow_drop(zc_runner *runner, zc_flow **flow) {
    drop_after(runner, flow, (zc_event){0});
}

zc_status zc_flow_announce(const zc_runner *runner, zc_flow **flow, int pipe_stage) {
    const zc_engine *engine = runner->engine;
    size_t cell = (size_t)((char *)flow - (char *)runner->cells) / sizeof(zc_cell);
    zc_message *message = ZC_MESSAGE(SHAPES, zc_core_address(&engine->core, ZC_PIPELINE_STAGE),
                                     (uint64_t)zc_twin_on(&engine->core.context, pipe_stage),
                                     2 * cell + (flow == &runner->cells[cell].flows[1]));
    message->bytes = (const char *)(*flow)->bundle.items;
    message->size = (size_t)(*flow)->bundle.count * sizeof(zc_activation);
    return zc_tell(engine->core.world, message);
}

static void take_shapes(zc_engine *engine, const zc_message *message) {
    zc_runner *runner = engine->runner;
    size_t cell = message->shapes.cell / 2, count = message->size / sizeof(zc_activation);
    zc_flow **flow = runner && cell < runner->cell_count ? &runner->cells[cell].flows[message->shapes.cell % 2] : NULL;
    if (!flow || *flow || count > ZC_MAX_ACTIVATIONS) {
        engine->core.world->network.dropped++;
    } else if (zc_flow_new(flow) != ZC_OK) {
        zc_fault_raise(&engine->core.world->fault, ZC_ERR_MEMORY, "rank %d is out of memory",
                       engine->core.world->place.rank);
    } else if (count) {
        (*flow)->bundle.count = (int)count;
        memcpy((*flow)->bundle.items, message->bytes, count * sizeof(zc_activation));
    }
}

static void take_answer(void *context, const zc_message *answer) {
    zc_engine *engine = context;
    if (answer->type == ZC_MSG_SHAPES) {
        take_shapes(engine, answer);
        return;
    }
    zc_flow *flow = (zc_flow *)answer->transferred.bundle;
    flow->is_in_flight = false;
    flow->arrived = answer->transferred.event;
    if (flow->bundle.is_send)
        drop_after(engine->runner, flow->owner, flow->arrived);
}

void zc_flows_listen(zc_engine *engine) {
    zc_core_listen(&engine->core, ZC_PIPELINE_STAGE, (zc_client){take_answer, engine});
}

zc_status zc_flow_transfer(zc_runner *runner, const zc_action *action) {
    zc_engine *engine = runner->engine;
    zc_flow **owner = &zc_cell_at(runner, action->layer, action->micro_batch)->flows[action->pass != ZC_FORWARD];
    while (!*owner)
        ZC_TRY(zc_await_answer(engine->core.world));
    zc_flow *flow = *owner;
    flow->bundle.is_send = action->kind == ZC_DO_SEND;
    flow->bundle.peer = zc_twin_on(&engine->core.context, zc_action_peer(&engine->core.plan->pipeline, action));
    for (int i = 0; !flow->bundle.is_send && i < flow->bundle.count; i++) {
        ZC_TRY(zc_pool_take(&runner->pool, flow->bundle.items[i].bytes, &flow->blocks[i]));
        flow->bundle.items[i].data = flow->blocks[i]->memory;
    }
    flow->is_in_flight = true;
    return zc_tell(engine->core.world, ZC_MESSAGE(TRANSFER, zc_core_address(&engine->core, ZC_PIPELINE_STAGE),
                                                  &flow->bundle, zc_record_caller(engine->core.world)));
}

/* On the caller's stream, which orders it with the passes. */
static zc_status change_sides(zc_runner *runner, zc_flow *flow) {
    zc_device *device = runner->engine->core.world->device;
    zc_pool *from = flow->is_on_host ? &runner->pinned : &runner->pool,
            *to = flow->is_on_host ? &runner->pool : &runner->pinned;
    for (int i = 0; i < flow->bundle.count; i++) {
        zc_activation *item = &flow->bundle.items[i];
        zc_block *block;
        ZC_TRY(zc_pool_take(to, item->bytes, &block));
        device->copy(device, device->caller_stream, block->memory, item->data, item->bytes);
        zc_pool_give(from, flow->blocks[i], (zc_event){0});
        flow->blocks[i] = block;
        item->data = block->memory;
    }
    flow->is_on_host = !flow->is_on_host;
    return ZC_OK;
}

zc_status zc_flow_await(zc_runner *runner, zc_flow *flow) {
    while (flow && flow->is_in_flight)
        ZC_TRY(zc_await_answer(runner->engine->core.world));
    if (!flow)
        return ZC_OK;
    zc_caller_follows(runner->engine->core.world, flow->arrived);
    flow->arrived = (zc_event){0};
    return flow->is_on_host ? change_sides(runner, flow) : ZC_OK;
}

zc_status zc_flow_offload(zc_runner *runner, zc_flow *flow) {
    return flow && runner->engine->core.plan->pipeline.offloads_inputs ? change_sides(runner, flow) : ZC_OK;
}
