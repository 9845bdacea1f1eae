#include "actors/pipeline_stage.h"

#include <stdlib.h>

#include "actors/sequencer/sequencer.h"

typedef struct stage {
    zc_actor actor;
    const zc_context *context;
} stage;

static uint32_t own_address(const stage *self) {
    return zc_address_of(self->context, ZC_PIPELINE_STAGE);
}

static bool pass_on(const stage *self, zc_message message) {
    const zc_comm *comm = self->context->comm;
    if (message.shapes.rank >= (uint64_t)comm->size)
        return false;
    unsigned distance = (unsigned)(((int)message.shapes.rank - comm->rank + comm->size) % comm->size);
    if (distance) {
        self->actor.post->send_peer(self->actor.post, __builtin_ctz(distance), &message);
        return true;
    }
    message.to = zc_client_of(own_address(self));
    zc_send(&self->actor, &message);
    return true;
}

static void transfer(const stage *self, zc_bundle *bundle, zc_event after) {
    const zc_context *context = self->context;
    zc_stream *stream = context->streams.collectives;
    zc_transfer transfers[ZC_MAX_ACTIVATIONS];
    size_t count = 0;
    for (const zc_activation *item = bundle->items; item < bundle->items + bundle->count; item++)
        if (item->bytes)
            transfers[count++] = (zc_transfer){bundle->is_send, bundle->peer, item->data, item->bytes, ZC_U8};
    zc_wait(stream, after);
    zc_begin_collective(context, ZC_TRANSFERS, NULL);
    if (count)
        context->comm->transfer(context->comm, stream, transfers, count);
    zc_end_collective(context, ZC_TRANSFERS, 0);
    zc_send_when_passed(&self->actor, stream,
                        ZC_MESSAGE(TRANSFERRED, zc_client_of(own_address(self)), bundle, zc_record(stream)));
    zc_end_turn(&self->actor);
}

static bool handle(zc_actor *actor, const zc_message *message) {
    const stage *self = (stage *)actor;
    if (message->type == ZC_MSG_SHAPES)
        return pass_on(self, *message);
    if (message->type == ZC_MSG_TRANSFER)
        zc_send(actor, ZC_PROPOSAL(ZC_TASK_LOCAL, .actor = own_address(self), .payload = message->transfer.bundle,
                                   message->transfer.after));
    else if (message->type == ZC_MSG_TURN)
        transfer(self, message->turn.payload, message->turn.after);
    else
        return false;
    return true;
}

static void destroy(zc_actor *actor) {
    free(actor);
}

zc_status zc_pipeline_stage_new(const zc_context *context, zc_actor **actor) {
    stage *self = malloc(sizeof *self);
    if (!self)
        return ZC_NO_MEMORY();
    *self = (stage){{handle, destroy}, context};
    *actor = &self->actor;
    return ZC_OK;
}
