#include "actors/param_owner/param_owner.h"

#include <limits.h>
#include <stdlib.h>

#include "actors/param_owner/gather.h"
#include "actors/param_owner/pool.h"
#include "actors/param_owner/trace.h"
#include "actors/sequencer/sequencer.h"

enum { DEEPEST_PREFETCH = 8, DEEPEST_READ_AHEAD = 32 };

typedef struct unit_state {
    void *memory;    /* NULL while absent */
    uint64_t ticket; /* counts its drops, so that news of an earlier gather is ignored */
    uint64_t walk;
    int proposals, stale_proposals; /* that await their turn; the oldest so many are for a place that it has lost */
    bool is_held, is_outside_pool, is_gathered;
} unit_state;

typedef struct param_owner {
    zc_actor actor;
    const zc_context *context;
    zc_trace trace;
    zc_unit_pool pool;
    zc_gatherer gatherer;
    zc_event pool_read; /* the caller is done with all that it has released */
    zc_event *updated;  /* for each bucket, its weights' last change; they are all of one stream */
    bool window_ends;
    uint64_t walks;
    /* What waits for the swapper: a gather, or else the export of a tied bucket. */
    zc_staging staging;
    int gathering;
    bool is_wanted;
    zc_publish_message publishing;
    int exported;
    unit_state units[];
} param_owner;

static uint32_t own_address(const param_owner *self) {
    return zc_address_of(self->context, ZC_PARAM_OWNER);
}

static size_t unit_elements(const param_owner *self, int unit) {
    return self->context->plan->units[unit].gathered;
}

static void grant(const param_owner *self, int unit, zc_event gathered) {
    zc_send(&self->actor, ZC_MESSAGE(GRANT, zc_client_of(own_address(self)), unit, self->units[unit].memory, gathered));
}

/* ---- The pool ---- */

static bool place_in_pool(param_owner *self, int unit) {
    if (!zc_unit_pool_add(&self->pool, unit))
        return false;
    self->units[unit].memory = zc_element(self->context->arenas[ZC_ARENA_GATHERED],
                                          self->context->plan->settings->dtype, self->pool.units[unit].at);
    return true;
}

/* A gather into this place may still be queued. It is harmless: whatever comes here next is queued behind it. */
static void drop(param_owner *self, int unit) {
    unit_state *state = &self->units[unit];
    zc_device *device = self->context->device;
    if (state->is_outside_pool)
        device->release(device, state->memory,
                        unit_elements(self, unit) * zc_dtype_size(self->context->plan->settings->dtype));
    else
        zc_unit_pool_remove(&self->pool, unit);
    *state =
        (unit_state){.ticket = state->ticket + 1, .proposals = state->proposals, .stale_proposals = state->proposals};
}

static bool evict_one(param_owner *self) {
    for (int unit = self->pool.first; unit != ZC_NO_UNIT; unit = self->pool.units[unit].next) {
        if (!self->units[unit].is_held) {
            drop(self, unit);
            grant(self, unit, (zc_event){0});
            return true;
        }
    }
    return false;
}

static void empty_pool(param_owner *self) {
    while (evict_one(self)) {
    }
}

/* ---- Looking ahead ---- */

static void propose_gather(param_owner *self, int unit) {
    const zc_plan *plan = self->context->plan;
    self->units[unit].proposals++;
    zc_send(&self->actor,
            ZC_PROPOSAL(ZC_TASK_GATHER, unit, own_address(self),
                        .name = zc_plan_name_of(plan, plan->units[unit].first_bucket), .after = self->pool_read));
}

static zc_shards weights_of(const param_owner *self, int unit) {
    const zc_plan *plan = self->context->plan;
    zc_shards shards = zc_weights_of_unit(plan, unit);
    for (int i = shards.first_bucket; i < shards.first_bucket + shards.bucket_count; i++) {
        const zc_event *updated = &self->updated[plan->buckets[i].imported ? i : plan->buckets[i].original];
        if (!plan->buckets[i].resident && updated->number > shards.after.number)
            shards.after = *updated;
    }
    return shards;
}

/* From the disk, along the trace. It stops where a unit comes again, since a staging buffer serves one gather. */
static void read_ahead(param_owner *self) {
    const zc_trace *trace = &self->trace;
    zc_shards wanted[DEEPEST_READ_AHEAD + 1];
    size_t count = 0;
    if (!self->context->plan->arenas[ZC_ARENA_DISK_SHARDS].bytes)
        return;
    self->walks++;
    for (int at = trace->cursor - (trace->cursor > 0);
         at < trace->cursor + DEEPEST_READ_AHEAD && at < trace->expected_count; at++) {
        int unit = trace->expected[at];
        unit_state *state = &self->units[unit];
        if (state->walk == self->walks && !state->is_gathered)
            break;
        state->walk = self->walks;
        if (!state->is_gathered && (at >= trace->cursor || state->memory) &&
            zc_gather_reads_shards(&self->gatherer, unit))
            wanted[count++] = weights_of(self, unit);
    }
    zc_read_ahead(&self->actor, self->context, ZC_SWAP_WEIGHTS, wanted, count, ZC_PART(ZC_PART_WEIGHTS));
}

/* The next unit, and more as far as the limits allow. Unless an update lies between, that goes on into the next pass.
 */
static void prefetch(param_owner *self) {
    const zc_plan *plan = self->context->plan;
    const zc_trace *trace = &self->trace;
    int end = trace->cursor + (int)zc_min((size_t)plan->settings->prefetch_depth, DEEPEST_PREFETCH);
    int last = trace->expected_count * (self->window_ends || !trace->repeats ? 1 : 2);
    size_t ahead = 0, limit = zc_min((size_t)plan->settings->prefetch_limit, (size_t)plan->settings->live_limit);
    for (int at = trace->cursor; zc_plan_prefetches(plan) && at < end && at < last; at++) {
        int unit = trace->expected[at % trace->expected_count];
        bool is_next = !ahead;
        ahead += self->units[unit].is_held ? 0 : unit_elements(self, unit);
        if (self->units[unit].memory)
            continue;
        if ((ahead > limit && !is_next) || !place_in_pool(self, unit))
            return;
        propose_gather(self, unit);
    }
}

/* ---- The caller's calls ---- */

/* What the caller needs now is gathered whatever the limits say; if need be, into memory that its side reserves. */
static bool make_present(param_owner *self, const zc_acquire_message *request) {
    self->units[request->unit].memory = request->memory;
    self->units[request->unit].is_outside_pool = request->memory != NULL;
    while (!request->memory && !place_in_pool(self, request->unit)) {
        if (!evict_one(self)) {
            zc_send(&self->actor, ZC_MESSAGE(SHORTAGE, zc_client_of(own_address(self)), request->unit));
            return false;
        }
    }
    self->pool_read = request->after;
    propose_gather(self, request->unit);
    return true;
}

static void acquire(param_owner *self, const zc_acquire_message *request) {
    ZC_ASSERT(self->context->fault, !self->units[request->unit].is_held);
    self->window_ends = request->window_ends;
    if (!self->units[request->unit].memory && !make_present(self, request))
        return;
    zc_trace_follow(&self->trace, request->unit);
    self->units[request->unit].is_held = true;
    prefetch(self);
    read_ahead(self);
}

static void release(param_owner *self, int unit, zc_event read) {
    const zc_plan *plan = self->context->plan;
    size_t room = plan->pool_holds_all ? SIZE_MAX : plan->pool_elements - unit_elements(self, unit) + 1;
    bool keeps = !plan->settings->reshard_after_forward ||
                 zc_trace_returns_within(&self->trace, unit, zc_min((size_t)plan->settings->reuse_limit, room));
    ZC_ASSERT(self->context->fault, self->units[unit].is_held);
    self->units[unit].is_held = false;
    self->pool_read = read;
    if (keeps && !self->units[unit].is_outside_pool)
        grant(self, unit, (zc_event){0});
    else
        drop(self, unit);
    prefetch(self);
}

static void expect(param_owner *self, const int *units, int count) {
    /* A replica that evaluated alone may have other units gathered, and would then ask for others. */
    empty_pool(self);
    if (zc_trace_expect(&self->trace, units, count) != ZC_OK)
        zc_fault_raise(self->context->fault, ZC_ERR_MEMORY, "rank %d is out of memory", self->context->rank);
    prefetch(self);
    zc_send(&self->actor, ZC_MESSAGE(DONE, ZC_TO_CALLER, 0));
}

/* ---- Gathers ---- */

static zc_event gather(param_owner *self) {
    zc_stream *stream = self->context->streams.collectives;
    unit_state *state = &self->units[self->gathering];
    zc_gather_unit(&self->gatherer, self->gathering, self->staging.addresses, self->is_wanted ? state->memory : NULL);
    zc_event gathered = zc_record(stream);
    if (self->is_wanted)
        zc_send_when_passed(&self->actor, stream,
                            ZC_MESSAGE(GATHERED, own_address(self), self->gathering, state->ticket, gathered));
    state->is_gathered |= self->is_wanted;
    return gathered;
}

static void end_gather(param_owner *self) {
    self->gathering = ZC_NO_UNIT;
    if (self->is_wanted)
        read_ahead(self);
    zc_end_turn(&self->actor);
}

static void take_turn(param_owner *self, const zc_turn_message *turn) {
    unit_state *state = &self->units[turn->index];
    self->gathering = turn->index;
    self->is_wanted = turn->is_mine && !state->stale_proposals;
    state->proposals -= turn->is_mine;
    state->stale_proposals -= turn->is_mine && state->stale_proposals;
    self->staging.shards = weights_of(self, turn->index);
    zc_wait(self->context->streams.collectives, turn->after);
    if (zc_gather_reads_shards(&self->gatherer, turn->index) &&
        !zc_stage(&self->actor, self->context, ZC_PARAM_OWNER, &self->staging))
        return;
    zc_wait(self->context->streams.collectives, self->staging.shards.after);
    gather(self);
    end_gather(self);
}

/* ---- New weights ---- */

static void tell_refreshed(const param_owner *self, int end_bucket) {
    zc_stream *stream = self->context->streams.collectives;
    zc_send_when_passed(&self->actor, stream,
                        ZC_MESSAGE(REFRESHED, zc_client_of(own_address(self)), end_bucket, zc_record(stream)));
}

static void take_update(param_owner *self, const zc_updated_message *update) {
    for (int i = update->first_bucket; i < update->end_bucket; i++)
        if (self->context->plan->buckets[i].resident == update->are_resident)
            self->updated[i] = update->event;
    if (!update->are_resident)
        return;
    zc_wait(self->context->streams.collectives, update->event);
    zc_gather_resident(&self->gatherer, update->first_bucket, update->end_bucket, false);
    tell_refreshed(self, update->end_bucket);
}

static zc_event export_tied_bucket(const param_owner *self) {
    const zc_context *context = self->context;
    const zc_bucket *use = &context->plan->buckets[self->exported], *original = &context->plan->buckets[use->original];
    zc_transfer transfer = {!use->imported, zc_twin_on(context, (use->imported ? original : use)->pipe_stage),
                            self->staging.addresses->of[ZC_PART_WEIGHTS], use->shard, use->dtype};
    context->comm->transfer(context->comm, context->streams.collectives, &transfer, 1);
    if (use->imported)
        zc_gather_imported(&self->gatherer, use);
    return zc_record(context->streams.collectives);
}

/* A tied use on another pipeline stage gets a copy. They go in the order of buckets, which all stages share. */
static void export_tied_weights(param_owner *self) {
    const zc_plan *plan = self->context->plan;
    zc_change change = (zc_change)self->publishing.change;
    for (; self->exported < plan->bucket_count; self->exported++) {
        const zc_bucket *use = &plan->buckets[self->exported], *original = &plan->buckets[use->original];
        bool changed = change == ZC_CHANGED_ONE ? use->original == plan->places[self->publishing.tensor].bucket
                                                : change == ZC_CHANGED_ALL || use->trainable;
        if (!changed || use->pipe_stage == original->pipe_stage || !(use->imported || original->primary))
            continue;
        unsigned weights = ZC_PART(ZC_PART_WEIGHTS);
        self->staging.shards =
            use->imported ? (zc_shards){self->exported, 1, 0, SIZE_MAX, .writes = weights}
                          : (zc_shards){use->original, 1, 0, SIZE_MAX, weights, .after = self->updated[use->original]};
        if (!zc_stage(&self->actor, self->context, ZC_PARAM_OWNER, &self->staging))
            return;
        zc_wait(self->context->streams.collectives, self->staging.shards.after);
        export_tied_bucket(self);
    }
    if (change != ZC_CHANGED_TRAINABLE || plan->pipeline.stages > 1)
        zc_gather_resident(&self->gatherer, 0, 0, false);
    tell_refreshed(self, INT_MAX);
}

static void publish(param_owner *self, const zc_publish_message *its) {
    const zc_plan *plan = self->context->plan;
    empty_pool(self);
    for (int i = 0; i < plan->bucket_count; i++)
        self->gatherer.has_second_copy[i] &= its->change == ZC_CHANGED_TRAINABLE && !plan->buckets[i].trainable;
    if (its->change == ZC_CHANGED_ALL)
        zc_gather_resident(&self->gatherer, 0, plan->bucket_count, true);
    self->publishing = *its;
    self->exported = 0;
    export_tied_weights(self);
}

static void take_stored(param_owner *self, zc_event stored) {
    if (self->gathering != ZC_NO_UNIT) {
        end_gather(self);
        return;
    }
    /* An import is no update, so its event is not among theirs. Gathers and their reads follow it instead. */
    if (self->staging.shards.writes)
        zc_wait(self->context->streams.uploads, stored);
    self->exported++;
    export_tied_weights(self);
}

static bool handle(zc_actor *actor, const zc_message *message) {
    param_owner *self = (param_owner *)actor;
    switch (message->type) {
    case ZC_MSG_ACQUIRE:
        acquire(self, &message->acquire);
        return true;
    case ZC_MSG_RELEASE:
        release(self, message->release.unit, message->release.read);
        return true;
    case ZC_MSG_PASS_OVER:
        zc_trace_end_pass(&self->trace);
        return true;
    case ZC_MSG_EXPECT:
        expect(self, message->expect.units, message->expect.count);
        return true;
    case ZC_MSG_EMPTY_POOL:
        empty_pool(self);
        return true;
    case ZC_MSG_TURN:
        take_turn(self, &message->turn);
        return true;
    case ZC_MSG_STAGED:
        zc_wait(self->context->streams.collectives, message->staged.ready);
        zc_store_staged(actor, self->context, ZC_PARAM_OWNER, &self->staging,
                        self->gathering == ZC_NO_UNIT ? export_tied_bucket(self) : gather(self));
        return true;
    case ZC_MSG_STORED:
        take_stored(self, message->stored.event);
        return true;
    case ZC_MSG_GATHERED:
        if (message->gathered.ticket == self->units[message->gathered.unit].ticket)
            grant(self, message->gathered.unit, message->gathered.event);
        return true;
    case ZC_MSG_UPDATED:
        take_update(self, &message->updated);
        return true;
    case ZC_MSG_PUBLISH:
        publish(self, &message->publish);
        return true;
    default:
        return false;
    }
}

static void destroy(zc_actor *actor) {
    param_owner *self = (param_owner *)actor;
    for (int unit = 0; unit < self->context->plan->unit_count; unit++)
        if (self->units[unit].is_outside_pool)
            drop(self, unit);
    zc_trace_free(&self->trace);
    zc_unit_pool_free(&self->pool);
    zc_gatherer_free(&self->gatherer);
    free(self->updated);
    free(self->staging.addresses);
    free(self);
}

zc_status zc_param_owner_new(const zc_context *context, zc_actor **actor) {
    const zc_plan *plan = context->plan;
    param_owner *self = calloc(1, sizeof *self + (size_t)plan->unit_count * sizeof self->units[0]);
    if (!self)
        return ZC_NO_MEMORY();
    self->actor = (zc_actor){handle, destroy};
    self->context = context;
    self->gathering = ZC_NO_UNIT;
    self->updated = calloc((size_t)plan->bucket_count, sizeof *self->updated);
    self->staging =
        (zc_staging){ZC_SWAP_WEIGHTS, .addresses = calloc((size_t)plan->most_buckets, sizeof(zc_addresses))};
    *actor = &self->actor;
    if (!self->updated || !self->staging.addresses)
        return ZC_NO_MEMORY();
    ZC_TRY(zc_unit_pool_init(&self->pool, plan));
    ZC_TRY(zc_gatherer_init(&self->gatherer, context));
    return zc_trace_init(&self->trace, plan);
}
