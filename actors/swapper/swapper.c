#include "actors/swapper/swapper.h"

#include <errno.h>
#include <stdlib.h>
#include <sys/eventfd.h>

#include "actors/swapper/channel.h"
#include "actors/swapper/offload.h"
#include "actors/swapper/save.h"
#include "actors/swapper/snapshot.h"
#include "base/machine.h"

enum { MOVES_PER_PROGRESS = 256 };

typedef struct swapper {
    zc_actor actor;
    const zc_context *context;
    zc_swapping swapping;
    zc_saver saver;
    zc_snapshotter snapshotter;
    zc_mover *mover; /* NULL until a disk is needed */
    int disk_eventfd;
    uint64_t arrived[ZC_FENCED_LANES], ended;
    size_t moves;
    double busy_since;
    bool listens, drains;
} swapper;

static void end_move(swapper *self, const zc_move *move) {
    const zc_context *context = self->context;
    if (++self->ended % MOVES_PER_PROGRESS == 0)
        zc_send(&self->actor, ZC_MESSAGE(PROGRESS, ZC_TO_CALLER, 0));
    if (move->lane == ZC_SAVING_LANE) {
        zc_saver_end_move(&self->saver, move);
        return;
    }
    zc_gauges_count(context->gauges, context->engine, ZC_SWAPS, (zc_tally){1, move->bytes});
    if (move->error) {
        zc_fault_raise(context->fault, ZC_ERR_SYSTEM, "rank %d cannot %s the swap file %s: %s", context->rank,
                       move->writes ? "write" : "read", move->failed_file,
                       move->error == ENODATA ? "it is too short" : strerror(move->error));
        return;
    }
    uint64_t oldest = zc_mover_oldest(self->mover, move->lane);
    zc_fence_raise(&self->swapping.lanes.fences[move->lane], oldest ? oldest - 1 : self->arrived[move->lane]);
}

/* A disk counts as busy while it has any move to make. */
static void gauge_disk(swapper *self) {
    const zc_context *context = self->context;
    size_t moves = self->mover ? zc_mover_count(self->mover) : 0;
    context->gauges->backlog[ZC_SWAPPER][ZC_AWAITS_DISK] += (int)moves - (int)self->moves;
    if (moves && !self->moves)
        self->busy_since = zc_now();
    zc_span_sink sink = zc_gauges_sink(context->gauges, context->engine, ZC_SWAPS);
    if (!moves && self->moves)
        sink.take(sink.context, sink.tag, self->busy_since, zc_now() - self->busy_since);
    self->moves = moves;
}

static void advance(swapper *self) {
    const zc_context *context = self->context;
    gauge_disk(self);
    for (zc_move move; self->mover && !zc_fault_raised(context->fault) && zc_mover_advance(self->mover, &move);)
        end_move(self, &move);
    gauge_disk(self);
    if (zc_fault_raised(context->fault) || self->listens)
        return;
    if (self->moves) {
        self->listens = true;
        self->actor.post->when_readable(self->actor.post, self->disk_eventfd,
                                        ZC_MESSAGE(DISK_READY, zc_address_of(context, ZC_SWAPPER), 0));
    } else if (self->drains) {
        self->drains = false;
        zc_send(&self->actor, ZC_MESSAGE(DONE, ZC_TO_CALLER, 0));
    }
}

static void add_move(swapper *self, const zc_move_message *its) {
    zc_move move = {its->lane, its->ticket, its->writes, its->volume, its->offset, its->memory, its->bytes};
    ZC_ASSERT(self->context->fault, move.ticket == self->arrived[move.lane] + 1);
    self->arrived[move.lane] = move.ticket;
    if (!zc_mover_add(self->mover, &move))
        zc_fault_raise(self->context->fault, ZC_ERR_MEMORY, "rank %d is out of memory", self->context->rank);
}

static void copy(swapper *self, const zc_copy_message *its) {
    const zc_streams *streams = &self->context->streams;
    zc_stream *stream = its->is_inward ? streams->uploads : streams->downloads;
    for (int i = 0; i < its->count; i++)
        zc_swap_copy(&self->swapping, its->copies[i], its->is_inward, stream);
    zc_send_when_done(&self->actor, stream, ZC_MESSAGE(DONE, ZC_TO_CALLER, 0));
}

/* What is offloaded passes through the stream of the CPU's kernels. */
static void queue_copy(swapper *self, const zc_queue_copy_message *its) {
    const zc_context *context = self->context;
    zc_wait(context->streams.uploads, its->after);
    for (const zc_copy *copy = its->copies; copy < its->copies + its->count; copy++) {
        if (zc_plan_tier(context->plan, &context->plan->buckets[copy->bucket], copy->part) != ZC_TIER_DEVICE)
            zc_wait(context->streams.host, its->after);
        zc_swap_copy(&self->swapping, *copy, its->is_inward, context->streams.uploads);
    }
    zc_send(&self->actor, ZC_MESSAGE(COPY_QUEUED, its->actor, zc_record(context->streams.uploads)));
}

static void offload(swapper *self, const zc_offload_message *its) {
    const zc_streams *streams = &self->context->streams;
    for (int i = 0; i < ZC_ARENA_COUNT; i++)
        if (its->arenas >> i & 1)
            (its->comes_back ? zc_reload_buffer : zc_offload_buffer)(&its->buffers[i], &self->swapping.lanes,
                                                                     streams->host);
    zc_event moved = zc_record(streams->host);
    for (int i = 0; its->comes_back && i < ZC_STREAM_COUNT; i++)
        zc_wait(zc_stream_at(streams, i), moved);
    if (its->is_awaited)
        zc_send_when_done(&self->actor, streams->host, ZC_MESSAGE(DONE, ZC_TO_CALLER, 0));
    else
        zc_send(&self->actor, ZC_MESSAGE(DONE, ZC_TO_CALLER, 0));
}

static bool handle(zc_actor *actor, const zc_message *message) {
    swapper *self = (swapper *)actor;
    switch (message->type) {
    case ZC_MSG_READ_AHEAD:
        zc_swap_read_ahead(&self->swapping, message);
        return true;
    case ZC_MSG_STAGE:
        zc_send(actor,
                ZC_MESSAGE(STAGED, message->stage.actor, zc_swap_stage(&self->swapping, message->stage.staging)));
        return true;
    case ZC_MSG_STORE:
        zc_send(actor, ZC_MESSAGE(STORED, message->store.actor,
                                  zc_swap_store(&self->swapping, (zc_swap_channel)message->store.channel,
                                                message->store.used)));
        return true;
    case ZC_MSG_COPY:
        copy(self, &message->copy);
        return true;
    case ZC_MSG_QUEUE_COPY:
        queue_copy(self, &message->queue_copy);
        return true;
    case ZC_MSG_OFFLOAD:
        offload(self, &message->offload);
        return true;
    case ZC_MSG_SNAPSHOT:
        zc_snapshotter_begin(&self->snapshotter, &message->snapshot);
        return true;
    case ZC_MSG_MIRROR:
        zc_snapshotter_mirror(&self->snapshotter, message->mirror.finishes);
        return true;
    case ZC_MSG_USE_DISK:
        self->mover = self->saver.mover = message->use_disk.mover;
        self->disk_eventfd = message->use_disk.eventfd;
        return true;
    case ZC_MSG_MOVE:
        add_move(self, &message->move);
        break;
    case ZC_MSG_DISK_READY:
        eventfd_read(self->disk_eventfd, &(eventfd_t){0});
        self->listens = false;
        break;
    case ZC_MSG_DRAIN:
        self->drains = true;
        break;
    default:
        if (!zc_saver_handle(&self->saver, message))
            return false;
    }
    advance(self);
    return true;
}

static void destroy(zc_actor *actor) {
    swapper *self = (swapper *)actor;
    zc_mover_destroy(self->mover);
    zc_swapping_free(&self->swapping);
    free(self);
}

zc_status zc_swapper_new(const zc_context *context, zc_volume *volumes, zc_actor **actor) {
    swapper *self = calloc(1, sizeof *self);
    if (!self)
        return ZC_NO_MEMORY();
    self->actor = (zc_actor){handle, destroy};
    self->context = context;
    self->saver = (zc_saver){&self->actor, context, &self->swapping};
    self->snapshotter = (zc_snapshotter){context, &self->swapping};
    zc_swapping_init(&self->swapping, &self->actor, context, volumes);
    *actor = &self->actor;
    return ZC_OK;
}
