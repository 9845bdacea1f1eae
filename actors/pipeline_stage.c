/* The pipeline-stage moves activations between stages, in their place in the one order of collectives. Their shapes go
 * ahead as a message, from link to link, so that the receiver can make room without waiting for any stream. */
#include <stdlib.h>

#include "actors/rig.h"

typedef struct stage {
    zc_actor actor;
    const zc_rig *rig;
} stage;

static uint32_t own_address(const stage *self) {
    return zc_address(self->rig->engine, ZC_PIPELINE_STAGE);
}

static bool pass_on(const stage *self, zc_message shapes) {
    const zc_comm *comm = self->rig->comm;
    if (shapes.arg[0] >= (uint64_t)comm->size)
        return false;
    unsigned distance = (unsigned)(((int)shapes.arg[0] - comm->rank + comm->size) % comm->size);
    shapes.type = distance ? ZC_MSG_SHAPES : ZC_MSG_ANNOUNCED;
    if (distance) {
        self->actor.post->send_peer(self->actor.post, __builtin_ctz(distance), &shapes);
        return true;
    }
    shapes.to = ZC_TO_HOST;
    shapes.arg[0] = (uint64_t)self->rig->engine;
    zc_send(&self->actor, &shapes);
    return true;
}

static void transfer(const stage *self, const zc_bundle *bundle) {
    const zc_rig *rig = self->rig;
    zc_transfer transfers[ZC_MAX_ACTIVATIONS];
    size_t count = 0;
    for (const zc_activation *item = bundle->items; item < bundle->items + bundle->count; item++)
        if (item->bytes)
            transfers[count++] = (zc_transfer){bundle->is_send, bundle->peer, item->data, item->bytes, ZC_U8};
    zc_rig_begin_work(rig);
    if (count)
        rig->comm->transfer(rig->comm, rig->stream, transfers, count);
    zc_rig_end_work(rig, ZC_TRANSFERS, 0);
    zc_send_when_passed(
        &self->actor, rig->stream,
        ZC_MESSAGE(TRANSFERRED, ZC_TO_HOST, (uint64_t)rig->engine, zc_pointer_arg(bundle), zc_rig_mark(rig)));
}

static bool handle(zc_actor *actor, const zc_message *message) {
    const stage *self = (stage *)actor;
    if (message->type == ZC_MSG_ANNOUNCE || message->type == ZC_MSG_SHAPES)
        return pass_on(self, *message);
    if (message->type == ZC_MSG_TRANSFER)
        zc_propose(actor, zc_proposal(ZC_TASK_LOCAL, 0, own_address(self), 0, 0, message->arg[0]));
    else if (message->type == ZC_MSG_TURN)
        transfer(self, zc_arg_pointer(message->arg[3]));
    else
        return false;
    return true;
}

static void destroy(zc_actor *actor) {
    free(actor);
}

zc_status zc_pipeline_stage_new(zc_rig *rig, zc_actor **actor) {
    stage *self = malloc(sizeof *self);
    if (!self)
        return ZC_NO_MEMORY();
    *self = (stage){{.handle = handle, .destroy = destroy}, rig};
    *actor = &self->actor;
    return ZC_OK;
}
