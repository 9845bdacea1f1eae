/* The param-owner gathers units into a pool, ahead of the host where it can, and grants them to the host.
 *
 * A grant lets the host acquire a unit without waiting for this thread. It lasts until the unit's release,
 * and is taken back earlier only while the host is known to be waiting, so the two never race. */
#include <stdlib.h>

#include "actors/param_owner/trace.h"
#include "actors/rig.h"
#include "base/numbers.h"

enum { NONE = -1, DEEPEST_PREFETCH = 8, DEEPEST_READ_AHEAD = 32 };

typedef struct unit_state {
    void *memory; /* NULL while absent */
    size_t at;    /* in the pool */
    int next;     /* the pool's units form a list, by address */
    uint64_t ticket, walk;
    bool held, outside_pool, gathered;
} unit_state;

typedef struct param_owner {
    zc_actor actor;
    zc_rig *rig;
    zc_trace trace;
    int first_pooled;
    uint64_t walks;
    bool *has_second_copy; /* for each bucket, of its present weights; the same on all replicas */
    unit_state units[];
} param_owner;

static uint32_t own_address(const param_owner *self) {
    return zc_address(self->rig->engine, ZC_PARAM_OWNER);
}

static size_t unit_elements(const param_owner *self, int unit) {
    return self->rig->plan->units[unit].gathered;
}

static size_t unit_bytes(const param_owner *self, int unit) {
    return unit_elements(self, unit) * zc_dtype_size(self->rig->plan->settings->dtype);
}

static void grant(const param_owner *self, int unit, zc_mark gathered) {
    zc_send(&self->actor, ZC_MESSAGE(GRANT, ZC_TO_HOST, (uint64_t)self->rig->engine, (uint64_t)unit,
                                     zc_pointer_arg(self->units[unit].memory), gathered));
}

static bool place_in_pool(param_owner *self, int unit) {
    const zc_plan *plan = self->rig->plan;
    size_t at = 0, elements = unit_elements(self, unit);
    int *link = &self->first_pooled;
    for (; *link != NONE && self->units[*link].at - at < elements; link = &self->units[*link].next)
        at = self->units[*link].at + unit_elements(self, *link);
    if (at + elements > plan->pool_elements)
        return false;
    unit_state *state = &self->units[unit];
    state->memory = zc_element(self->rig->arenas[ZC_ARENA_GATHERED], plan->settings->dtype, at);
    state->at = at;
    state->next = *link;
    *link = unit;
    return true;
}

/* A gather into this place may still be queued. It is harmless: whatever comes here next is queued behind it. */
static void drop(param_owner *self, int unit) {
    unit_state *state = &self->units[unit];
    if (state->outside_pool) {
        self->rig->device->release(self->rig->device, state->memory, unit_bytes(self, unit));
    } else {
        int *link = &self->first_pooled;
        while (*link != unit)
            link = &self->units[*link].next;
        *link = state->next;
    }
    *state = (unit_state){.ticket = state->ticket + 1};
}

static bool evict_one(param_owner *self) {
    for (int unit = self->first_pooled; unit != NONE; unit = self->units[unit].next) {
        if (!self->units[unit].held) {
            drop(self, unit);
            grant(self, unit, 0);
            return true;
        }
    }
    return false;
}

static void ask_for_gather(const param_owner *self, int unit) {
    zc_propose(&self->actor, zc_proposal(ZC_TASK_GATHER, unit, own_address(self), 0, zc_rig_signature(self->rig),
                                         self->units[unit].ticket));
}

static zc_wish wish_for_weights(const param_owner *self, int index) {
    const zc_bucket *bucket = &self->rig->plan->buckets[index];
    return (zc_wish){bucket->imported ? index : bucket->original, 0, bucket->shard, ZC_PART(ZC_PART_WEIGHTS)};
}

/* From the disk, along the trace. It stops where a unit comes again, since a loan serves one gather. */
static void read_ahead(param_owner *self) {
    const zc_trace *trace = &self->trace;
    if (!self->rig->plan->arenas[ZC_ARENA_DISK_SHARDS].bytes)
        return;
    self->walks++;
    int end = trace->cursor + DEEPEST_READ_AHEAD;
    for (int at = trace->cursor - (trace->cursor > 0); at < end && at < trace->expected_count; at++) {
        unit_state *state = &self->units[trace->expected[at]];
        const zc_unit *unit = &self->rig->plan->units[trace->expected[at]];
        if (state->walk == self->walks && !state->gathered)
            return;
        state->walk = self->walks;
        bool wanted = !state->gathered && (at >= trace->cursor || state->memory);
        for (int i = 0; wanted && i < unit->bucket_count; i++)
            if (!self->has_second_copy[unit->first_bucket + i] &&
                !zc_lane_read_ahead(&self->rig->lanes[ZC_LANE_WEIGHTS], wish_for_weights(self, unit->first_bucket + i),
                                    ZC_PART(ZC_PART_WEIGHTS)))
                return;
    }
}

static void prefetch(param_owner *self) {
    const zc_settings *settings = self->rig->plan->settings;
    const zc_trace *trace = &self->trace;
    int end = trace->cursor + (int)zc_min((size_t)settings->prefetch_depth, DEEPEST_PREFETCH);
    size_t ahead = 0;
    for (int at = trace->cursor; at < end && at < trace->expected_count; at++) {
        int unit = trace->expected[at];
        ahead += unit_elements(self, unit);
        if (self->units[unit].memory)
            continue;
        if (ahead > (size_t)settings->prefetch_limit || !place_in_pool(self, unit))
            return;
        ask_for_gather(self, unit);
    }
}

/* What the host needs now is gathered whatever the limits say; if need be, into memory that the host reserves. */
static bool make_present(param_owner *self, int unit, void *memory) {
    self->units[unit].memory = memory;
    self->units[unit].outside_pool = memory != NULL;
    while (!memory && !place_in_pool(self, unit)) {
        if (!evict_one(self)) {
            zc_send(&self->actor, ZC_MESSAGE(SHORTAGE, ZC_TO_HOST, (uint64_t)self->rig->engine, (uint64_t)unit));
            return false;
        }
    }
    ask_for_gather(self, unit);
    return true;
}

static void acquire(param_owner *self, int unit, void *memory) {
    if (!self->units[unit].memory && !make_present(self, unit, memory))
        return;
    zc_trace_follow(&self->trace, unit);
    self->units[unit].held = true;
    prefetch(self);
    read_ahead(self);
}

static void release(param_owner *self, int unit) {
    const zc_plan *plan = self->rig->plan;
    size_t room = plan->pool_holds_all ? SIZE_MAX : plan->pool_elements - unit_elements(self, unit) + 1;
    bool keeps = !plan->settings->reshard_after_forward ||
                 zc_trace_returns_within(&self->trace, unit, zc_min((size_t)plan->settings->reuse_limit, room));
    self->units[unit].held = false;
    if (keeps && !self->units[unit].outside_pool)
        grant(self, unit, 0);
    else
        drop(self, unit);
    prefetch(self);
}

/* Under hpZ, the first gather after a change leaves each rank its part of a second copy, which serves the others. */
static size_t gather_bucket(param_owner *self, int index, void *place) {
    zc_rig *rig = self->rig;
    const zc_bucket *bucket = &rig->plan->buckets[index];
    zc_dtype dtype = bucket->dtype;
    zc_lane *lane = &rig->lanes[ZC_LANE_WEIGHTS];
    int neighbours = rig->plan->neighbours;
    size_t part = neighbours ? bucket->count / (size_t)neighbours : 0;
    void *second = neighbours
                       ? zc_element(rig->arenas[ZC_ARENA_SECOND_COPY], rig->plan->settings->dtype, bucket->second_at)
                       : NULL;
    if (self->has_second_copy[index]) {
        zc_rig_run_among(rig, ZC_NEIGHBOURS, (zc_collective){ZC_ALL_GATHER, .send = second, place, part, dtype});
        return bucket->count * zc_dtype_size(dtype);
    }
    place = place || !neighbours ? place : rig->arenas[ZC_ARENA_EXCHANGE];
    size_t bytes =
        zc_wire_gather(rig, bucket, zc_lane_borrow(lane, wish_for_weights(self, index)).of[ZC_PART_WEIGHTS], place);
    zc_lane_give_back(lane);
    if (neighbours)
        rig->device->convert(rig->device, rig->stream, second, dtype,
                             zc_element(place, dtype, (size_t)(rig->shard % neighbours) * part), dtype, part);
    self->has_second_copy[index] = neighbours;
    return bytes;
}

static void gather(param_owner *self, int unit, bool wanted) {
    const zc_rig *rig = self->rig;
    const zc_unit *layout = &rig->plan->units[unit];
    size_t bytes = 0;
    zc_rig_begin_work(rig);
    for (int i = layout->first_bucket; i < layout->first_bucket + layout->bucket_count; i++)
        if (!rig->plan->buckets[i].resident)
            bytes += gather_bucket(self, i,
                                   wanted ? zc_element(self->units[unit].memory, rig->plan->settings->dtype,
                                                       rig->plan->buckets[i].gathered_at)
                                          : NULL);
    zc_rig_end_work(rig, ZC_GATHERS, bytes);
    if (!wanted)
        return;
    zc_send_when_passed(
        &self->actor, rig->stream,
        ZC_MESSAGE(GATHERED, own_address(self), (uint64_t)unit, self->units[unit].ticket, zc_rig_mark(rig)));
    self->units[unit].gathered = true;
    read_ahead(self);
}

static void empty_pool(param_owner *self) {
    while (evict_one(self)) {
    }
}

/* In the order of buckets, which all stages share. */
static void export_tied_weights(const param_owner *self, zc_change change, int tensor) {
    zc_rig *rig = self->rig;
    const zc_plan *plan = rig->plan;
    zc_lane *lane = &rig->lanes[ZC_LANE_WEIGHTS];
    for (int i = 0; i < plan->bucket_count; i++) {
        const zc_bucket *use = &plan->buckets[i], *original = &plan->buckets[use->original];
        bool changed = change == ZC_CHANGED_ONE ? use->original == plan->places[tensor].bucket
                                                : change == ZC_CHANGED_ALL || use->trainable;
        if (!changed || use->pipe_stage == original->pipe_stage || !(use->imported || original->primary))
            continue;
        zc_wish wish = use->imported ? (zc_wish){i, 0, use->shard, 0, ZC_PART(ZC_PART_WEIGHTS)}
                                     : wish_for_weights(self, use->original);
        zc_transfer transfer = {!use->imported, zc_rig_twin(rig, (use->imported ? original : use)->pipe_stage),
                                zc_lane_borrow(lane, wish).of[ZC_PART_WEIGHTS], use->shard, use->dtype};
        rig->comm->transfer(rig->comm, rig->stream, &transfer, 1);
        zc_lane_give_back(lane);
        if (use->imported)
            zc_rig_replicate(rig, use, ZC_PART_WEIGHTS);
    }
}

static void follow_list(param_owner *self, const int *units, int count) {
    self->rig->follows_list = units != NULL;
    if (!units)
        return;
    /* A replica that evaluated alone may have other units gathered, and would then ask for others. */
    empty_pool(self);
    if (zc_trace_expect(&self->trace, units, count) != ZC_OK)
        zc_fault_raise(self->rig->fault, ZC_ERR_MEMORY, "rank %d is out of memory", self->rig->comm->rank);
    prefetch(self);
    zc_send(&self->actor, ZC_MESSAGE(DONE, ZC_TO_HOST, 0));
}

/* Ends a meeting in which owners changed their shards. */
static void publish(param_owner *self, zc_change change, int tensor) {
    const zc_rig *rig = self->rig;
    const zc_plan *plan = rig->plan;
    empty_pool(self);
    for (int i = 0; i < plan->bucket_count; i++)
        self->has_second_copy[i] &= change == ZC_CHANGED_TRAINABLE && !plan->buckets[i].trainable;
    bool copies_are_stale = change == ZC_CHANGED_ALL || (change == ZC_CHANGED_TRAINABLE && !zc_plan_updates_all(plan));
    for (int i = 0; copies_are_stale && i < plan->bucket_count; i++) {
        const zc_bucket *bucket = &plan->buckets[i];
        if (bucket->primary && (bucket->trainable || change == ZC_CHANGED_ALL))
            zc_rig_replicate(rig, bucket, ZC_PART_WEIGHTS);
    }
    export_tied_weights(self, change, tensor);
    if (plan->arenas[ZC_ARENA_RESIDENT].sharing == ZC_COMMON)
        zc_rig_run(rig, (zc_collective){.kind = ZC_BARRIER});
    if (change == ZC_CHANGED_TRAINABLE)
        zc_send_when_passed(&self->actor, rig->stream, ZC_MESSAGE(DONE, ZC_TO_HOST, zc_rig_mark(rig)));
    else
        zc_send_when_done(&self->actor, rig->stream, ZC_MESSAGE(DONE, ZC_TO_HOST, 0));
}

static bool handle(zc_actor *actor, const zc_message *message) {
    param_owner *self = (param_owner *)actor;
    const uint64_t *arg = message->arg;
    switch (message->type) {
    case ZC_MSG_ACQUIRE:
        acquire(self, (int)arg[0], zc_arg_pointer(arg[1]));
        return true;
    case ZC_MSG_RELEASE:
        release(self, (int)arg[0]);
        return true;
    case ZC_MSG_PASS_OVER:
        zc_trace_end_pass(&self->trace);
        return true;
    case ZC_MSG_TURN:
        gather(self, (int)arg[1], arg[2] && arg[3] == self->units[arg[1]].ticket);
        return true;
    case ZC_MSG_GATHERED:
        if (arg[1] == self->units[arg[0]].ticket)
            grant(self, (int)arg[0], arg[2]);
        return true;
    case ZC_MSG_FOLLOW_LIST:
        follow_list(self, zc_arg_pointer(arg[0]), (int)arg[1]);
        return true;
    case ZC_MSG_EMPTY_POOL:
        empty_pool(self);
        zc_send_when_done(actor, self->rig->stream, ZC_MESSAGE(DONE, ZC_TO_HOST, 0));
        return true;
    case ZC_MSG_PUBLISH:
        publish(self, (zc_change)arg[0], (int)arg[1]);
        return true;
    default:
        return false;
    }
}

static void destroy(zc_actor *actor) {
    param_owner *self = (param_owner *)actor;
    for (int unit = 0; unit < self->rig->plan->unit_count; unit++)
        if (self->units[unit].outside_pool)
            drop(self, unit);
    zc_trace_free(&self->trace);
    free(self->has_second_copy);
    free(self);
}

zc_status zc_param_owner_new(zc_rig *rig, zc_actor **actor) {
    param_owner *self = calloc(1, sizeof *self + (size_t)rig->plan->unit_count * sizeof self->units[0]);
    if (!self)
        return ZC_NO_MEMORY();
    self->actor = (zc_actor){.handle = handle, .destroy = destroy};
    self->rig = rig;
    self->first_pooled = NONE;
    *actor = &self->actor;
    self->has_second_copy = calloc((size_t)rig->plan->bucket_count, sizeof *self->has_second_copy);
    return self->has_second_copy ? zc_trace_init(&self->trace, rig->plan) : ZC_NO_MEMORY();
}
