/* The swapper owns the disk. It carries out the lanes' moves, opens their gates as these end, and writes checkpoints.
 */
#include <errno.h>
#include <stdlib.h>
#include <sys/eventfd.h>

#include "actors/swapper/parking.h"
#include "actors/swapper/save.h"
#include "base/machine.h"

enum { MOVES_PER_PROGRESS = 256 };

typedef struct swapper {
    zc_actor actor;
    zc_rig *rig;
    uint64_t arrived[ZC_GATE_COUNT], ended;

    size_t moves;
    double busy_since;
    bool listens, drains;
    zc_saver saver;
} swapper;

static uint32_t own_address(const swapper *self) {
    return zc_address(self->rig->engine, ZC_SWAPPER);
}

static void end_move(swapper *self, const zc_move *move) {
    zc_rig *rig = self->rig;
    if (++self->ended % MOVES_PER_PROGRESS == 0)
        zc_send(&self->actor, ZC_MESSAGE(PROGRESS, ZC_TO_HOST, 0));
    if (move->lane == ZC_LANE_SAVING) {
        zc_saver_end_move(&self->saver, move);
        return;
    }
    zc_gauges_count(rig->gauges, rig->engine, ZC_SWAPS, (zc_tally){1, move->bytes});
    if (move->error) {
        zc_fault_raise(rig->fault, ZC_ERR_SYSTEM, "rank %d cannot %s the swap file %s: %s", rig->comm->rank,
                       move->writes ? "write" : "read", move->failed_file,
                       move->error == ENODATA ? "it is too short" : strerror(move->error));
        return;
    }
    uint64_t oldest = zc_mover_oldest(rig->mover, move->lane);
    zc_gate_raise(&rig->lanes[move->lane].gate, oldest ? oldest - 1 : self->arrived[move->lane]);
}

/* A disk counts as busy while it has any move to make. */
static void gauge_disk(swapper *self, size_t moves) {
    zc_rig *rig = self->rig;
    rig->gauges->backlog[ZC_SWAPPER][ZC_AWAITS_DISK] += (int)moves - (int)self->moves;
    if (moves && !self->moves)
        self->busy_since = zc_now();
    zc_span_sink sink = zc_gauges_sink(rig->gauges, rig->engine, ZC_SWAPS);
    if (!moves && self->moves)
        sink.take(sink.context, sink.tag, self->busy_since, zc_now() - self->busy_since);
    self->moves = moves;
}

static void advance(swapper *self) {
    zc_mover *mover = self->rig->mover;
    gauge_disk(self, mover ? zc_mover_count(mover) : 0);
    for (zc_move move; mover && !zc_fault_raised(self->rig->fault) && zc_mover_advance(mover, &move);)
        end_move(self, &move);
    gauge_disk(self, mover ? zc_mover_count(mover) : 0);
    if (zc_fault_raised(self->rig->fault) || self->listens)
        return;
    if (self->moves) {
        self->listens = true;
        self->actor.post->when_readable(self->actor.post, self->rig->disk_bell,
                                        ZC_MESSAGE(DISK_RANG, own_address(self), 0));
    } else if (self->drains) {
        self->drains = false;
        zc_send(&self->actor, ZC_MESSAGE(DONE, ZC_TO_HOST, 0));
    }
}

static void add_move(swapper *self, const uint64_t *arg) {
    zc_move move = {(int)arg[0], arg[1], arg[2], zc_arg_pointer(arg[3]), arg[4], zc_arg_pointer(arg[5]), arg[6]};
    self->arrived[move.lane] = move.ticket;
    if (!zc_mover_add(self->rig->mover, &move))
        zc_fault_raise(self->rig->fault, ZC_ERR_MEMORY, "rank %d is out of memory", self->rig->comm->rank);
}

static void park(const swapper *self, zc_parcel *parcels, uint64_t moving, bool back, bool awaited) {
    for (int i = 0; i < ZC_ARENA_COUNT; i++)
        if (moving >> i & 1)
            (back ? zc_parcel_bring_back : zc_parcel_send_away)(&parcels[i], &self->rig->lanes[ZC_LANE_PARKING]);
    if (awaited)
        zc_send_when_done(&self->actor, self->rig->stream, ZC_MESSAGE(DONE, ZC_TO_HOST, 0));
    else
        zc_send(&self->actor, ZC_MESSAGE(DONE, ZC_TO_HOST, 0));
}

static bool handle(zc_actor *actor, const zc_message *message) {
    swapper *self = (swapper *)actor;
    const uint64_t *arg = message->arg;
    switch (message->type) {
    case ZC_MSG_MOVE:
        add_move(self, arg);
        break;
    case ZC_MSG_DISK_RANG:
        eventfd_read(self->rig->disk_bell, &(eventfd_t){0});
        self->listens = false;
        break;
    case ZC_MSG_DRAIN:
        self->drains = arg[0];
        if (!arg[0])
            zc_send_when_done(actor, self->rig->stream, ZC_MESSAGE(DRAIN, own_address(self), true));
        break;
    case ZC_MSG_PARK:
        park(self, zc_arg_pointer(arg[0]), arg[1], arg[2], arg[3]);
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
    for (int i = 0; i < ZC_GATE_COUNT; i++)
        zc_gate_destroy(&self->rig->lanes[i].gate);
    free(self);
}

zc_status zc_swapper_new(zc_rig *rig, zc_actor **actor) {
    swapper *self = malloc(sizeof *self);
    if (!self)
        return ZC_NO_MEMORY();
    *self = (swapper){.actor = {.handle = handle, .destroy = destroy}, .rig = rig, .saver = {&self->actor, rig}};
    for (int i = 0; i < ZC_GATE_COUNT; i++) {
        rig->lanes[i].rig = rig;
        rig->lanes[i].sender = &self->actor;
        rig->lanes[i].id = i;
        zc_gate_init(&rig->lanes[i].gate, rig->fault);
    }
    *actor = &self->actor;
    return ZC_OK;
}
