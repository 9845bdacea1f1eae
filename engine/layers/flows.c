/* Activations, from the pass that emits them to the last that needs them. */

#include <stdlib.h>

#include "engine/layers/runner.h"

zc_status zc_flow_new(zc_flow **owner) {
    *owner = calloc(1, sizeof **owner);
    if (!*owner)
        return ZC_NO_MEMORY();
    (*owner)->owner = owner;
    return ZC_OK;
}

static void drop_after(zc_runner *runner, zc_flow **flow, zc_mark read) {
    for (int i = 0; *flow && i < (*flow)->bundle.count; i++)
        zc_pool_give((*flow)->is_on_host ? &runner->pinned : &runner->pool, (*flow)->blocks[i], read);
    free(*flow);
    *flow = NULL;
}

void zc_flow_drop(zc_runner *runner, zc_flow **flow) {
    drop_after(runner, flow, 0);
}

zc_status zc_flow_announce(const zc_runner *runner, zc_flow **flow, int pipe_stage) {
    const zc_engine *engine = runner->engine;
    size_t cell = (size_t)((char *)flow - (char *)runner->cells) / sizeof(zc_cell);
    zc_message *message =
        ZC_MESSAGE(ANNOUNCE, zc_engine_address(engine, ZC_PIPELINE_STAGE),
                   (uint64_t)zc_rig_twin(&engine->rig, pipe_stage), 2 * cell + (flow == &runner->cells[cell].flows[1]));
    message->bytes = (const char *)(*flow)->bundle.items;
    message->size = (size_t)(*flow)->bundle.count * sizeof(zc_activation);
    return zc_tell(engine->world, message);
}

void zc_engine_take_shapes(zc_engine *engine, const zc_message *message) {
    zc_runner *runner = engine->runner;
    size_t cell = message->arg[1] / 2, count = message->size / sizeof(zc_activation);
    zc_flow **flow = runner && cell < runner->cell_count ? &runner->cells[cell].flows[message->arg[1] % 2] : NULL;
    if (!flow || *flow || count > ZC_MAX_ACTIVATIONS) {
        engine->world->network.dropped++;
    } else if (zc_flow_new(flow) != ZC_OK) {
        zc_fault_raise(&engine->world->fault, ZC_ERR_MEMORY, "rank %d is out of memory", engine->world->place.rank);
    } else if (count) {
        (*flow)->bundle.count = (int)count;
        memcpy((*flow)->bundle.items, message->bytes, count * sizeof(zc_activation));
    }
}

void zc_engine_take_transfer(zc_engine *engine, void *bundle, zc_mark mark) {
    zc_flow *flow = bundle;
    flow->is_in_flight = false;
    flow->arrived = mark;
    if (flow->bundle.is_send)
        drop_after(engine->runner, flow->owner, mark);
}

zc_status zc_flow_transfer(zc_runner *runner, const zc_action *action) {
    zc_engine *engine = runner->engine;
    zc_flow **owner = &zc_cell_at(runner, action->layer, action->micro_batch)->flows[action->pass != ZC_FORWARD];
    while (!*owner)
        ZC_TRY(zc_await_reply(engine->world));
    zc_flow *flow = *owner;
    flow->bundle.is_send = action->kind == ZC_DO_SEND;
    flow->bundle.peer = zc_rig_twin(&engine->rig, zc_action_peer(&engine->plan->pipeline, action));
    for (int i = 0; !flow->bundle.is_send && i < flow->bundle.count; i++) {
        ZC_TRY(zc_pool_take(&runner->pool, flow->bundle.items[i].bytes, &flow->blocks[i]));
        flow->bundle.items[i].data = flow->blocks[i]->memory;
    }
    flow->is_in_flight = true;
    zc_mark_host(engine->world);
    ZC_TRY(zc_follow_host(engine->world));
    return zc_tell(engine->world,
                   ZC_MESSAGE(TRANSFER, zc_engine_address(engine, ZC_PIPELINE_STAGE), zc_pointer_arg(flow)));
}

/* On the host's stream, which orders it with the passes. */
static zc_status change_sides(zc_runner *runner, zc_flow *flow) {
    zc_device *device = runner->engine->rig.device;
    zc_pool *from = flow->is_on_host ? &runner->pinned : &runner->pool,
            *to = flow->is_on_host ? &runner->pool : &runner->pinned;
    for (int i = 0; i < flow->bundle.count; i++) {
        zc_activation *item = &flow->bundle.items[i];
        zc_block *block;
        ZC_TRY(zc_pool_take(to, item->bytes, &block));
        device->copy(device, device->host_stream, block->memory, item->data, item->bytes);
        zc_pool_give(from, flow->blocks[i], 0);
        flow->blocks[i] = block;
        item->data = block->memory;
    }
    flow->is_on_host = !flow->is_on_host;
    return ZC_OK;
}

zc_status zc_flow_await(zc_runner *runner, zc_flow *flow) {
    while (flow && flow->is_in_flight)
        ZC_TRY(zc_await_reply(runner->engine->world));
    if (!flow)
        return ZC_OK;
    zc_host_follows(runner->engine->world, flow->arrived);
    flow->arrived = 0;
    return flow->is_on_host ? change_sides(runner, flow) : ZC_OK;
}

zc_status zc_flow_offload(zc_runner *runner, zc_flow *flow) {
    return flow && runner->engine->plan->pipeline.offloads_inputs ? change_sides(runner, flow) : ZC_OK;
}
