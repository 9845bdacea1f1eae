/* A round takes five steps, on three streams:
 *
 *     uploads      P0  P1      U0 P2      U1 P3       the swapper packs this rank's parts, and unpacks its shards
 *     collectives      I0  I1  O0     I2  O1     I3   they go in to their owners, and the results go out
 *     kernels              W0  W1         W2          the owners work
 *
 * All ranks of a stage queue them in this one order, within the step, so they need no turns. An element goes in from
 * the rank that owns it, and comes back there. If a replica group keeps it too, that rank then passes it on, which
 * spares the tensor's owner a send to each. */
#include "actors/optimizer/rounds.h"

#include <stdlib.h>

#include "actors/optimizer/newton_schulz.h"

/* Of a tensor's arrays, the gradient is the first, and the result replaces the last. */
static size_t result_array(const zc_rounds *self) {
    return zc_whole_arrays(self->context->plan) - 1;
}

static size_t first_array(const zc_rounds *self, bool returns) {
    return returns || !self->has_gradients ? result_array(self) : 0;
}

/* Steps through those of a round that move, starting from NULL. */
static bool next_assignment(const zc_rounds *self, int round, const zc_assignment **its) {
    const zc_round *set = &self->sets[round % 2];
    for (*its = *its ? *its + 1 : set->first; *its < set->end && !self->rules[(*its)->tensor].updates;)
        ++*its;
    return *its < set->end;
}

/* ---- Where things lie. The arena has both sets' wholes, then their shards, and then Muon's workspace ---- */

static char *wholes_in(const zc_rounds *self, zc_arena_id arena, int round) {
    return (char *)self->context->arenas[arena] + (round % 2 ? zc_plan_rounds(self->context->plan)->whole_bytes[0] : 0);
}

static char *shards_of(const zc_rounds *self, int round) {
    const zc_stage_rounds *stage = zc_plan_rounds(self->context->plan);
    return wholes_in(self, ZC_ARENA_WHOLES, 1) + stage->whole_bytes[1] + (round % 2 ? stage->shard_bytes[0] : 0);
}

static char *workspace(const zc_rounds *self) {
    return shards_of(self, 1) + zc_plan_rounds(self->context->plan)->shard_bytes[1];
}

/* In the global order. */
static char *whole_array(const zc_rounds *self, zc_arena_id arena, const zc_assignment *its, size_t array) {
    return wholes_in(self, arena, its->round) + its->at +
           array * zc_whole_bytes(self->context->plan, zc_whole_count(its));
}

/* As it travels. */
static char *slice_array(const zc_rounds *self, const zc_assignment *its, size_t array, int slice) {
    const zc_plan *plan = self->context->plan;
    array += zc_whole_is_interleaved(plan, its) ? zc_whole_arrays(plan) : 0;
    return zc_element(whole_array(self, ZC_ARENA_WHOLES, its, array), zc_whole_dtype(plan),
                      (size_t)(slice - its->first_slice) * its->count);
}

/* This rank's shard of an assignment, and the room for it. */
typedef struct shard_room {
    zc_slice shard;
    char *memory;
} shard_room;

static shard_room take_room(const zc_rounds *self, const zc_assignment *its, char **next) {
    const zc_plan *plan = self->context->plan;
    int rank = self->context->rank;
    shard_room room = {zc_assignment_overlap(plan, its, rank, zc_plan_shard_slice(plan, its->tensor, rank)), *next};
    *next += zc_whole_arrays(plan) * zc_whole_bytes(plan, room.shard.count);
    return room;
}

static zc_slice part_of(const zc_rounds *self, const zc_assignment *its, int rank) {
    const zc_plan *plan = self->context->plan;
    return zc_assignment_overlap(plan, its, rank, zc_plan_owned_slice(plan, its->tensor, rank));
}

static void *place_in(const zc_rounds *self, shard_room room, size_t array, zc_slice part) {
    const zc_plan *plan = self->context->plan;
    return zc_element(room.memory + array * zc_whole_bytes(plan, room.shard.count), zc_whole_dtype(plan),
                      part.first - room.shard.first);
}

/* ---- Between the shards and the buffers ---- */

static void ask_swapper(zc_rounds *self, int round, bool returns, zc_event after) {
    const zc_context *context = self->context;
    char *next = shards_of(self, round);
    int count = 0;
    for (const zc_assignment *its = NULL; next_assignment(self, round, &its);) {
        int bucket = context->plan->places[its->tensor].bucket;
        shard_room room = take_room(self, its, &next);
        zc_slice part = returns ? room.shard : part_of(self, its, context->rank);
        for (size_t array = first_array(self, returns); part.count && array <= result_array(self); array++)
            self->copies[count++] = (zc_copy){bucket,
                                              array ? zc_master_part(&context->plan->buckets[bucket]) : ZC_PART_SUMS,
                                              part.at,
                                              part.count,
                                              place_in(self, room, array, part),
                                              zc_whole_dtype(context->plan),
                                              .on_device = true};
    }
    self->waits_in = returns ? ZC_ROUNDS_UNPACKING : ZC_ROUNDS_PACKING;
    zc_send(self->actor, ZC_MESSAGE(QUEUE_COPY, zc_address_of(context, ZC_SWAPPER), self->copies, count, returns,
                                    zc_address_of(context, ZC_OPTIMIZER), after));
}

/* ---- Between ranks ---- */

static void add_transfer(zc_rounds *self, bool is_send, int peer, void *data, size_t count) {
    self->transfers[self->transfer_count++] =
        (zc_transfer){is_send, peer, data, count, zc_whole_dtype(self->context->plan)};
}

static void queue_transfers(zc_rounds *self) {
    const zc_context *context = self->context;
    if (self->transfer_count)
        context->comm->transfer(context->comm, context->streams.collectives, self->transfers, self->transfer_count);
    self->transfer_count = 0;
}

static void exchange_as_owner(zc_rounds *self, const zc_assignment *its, shard_room room, size_t array, bool returns) {
    const zc_context *context = self->context;
    const zc_plan *plan = context->plan;
    zc_dtype dtype = zc_whole_dtype(plan);
    int slices = zc_slice_count(zc_plan_bucket_of(plan, its->tensor)), first = plan->pipe_stage * plan->stage_ranks;
    for (int rank = first + its->first_slice; rank < first + plan->stage_ranks; rank += slices / its->slice_count) {
        zc_slice part = part_of(self, its, rank);
        if (!part.count)
            continue;
        void *whole = zc_element(slice_array(self, its, array, rank % slices), dtype, part.first);
        if (rank != context->rank) {
            add_transfer(self, returns, rank, whole, part.count);
            continue;
        }
        void *own = place_in(self, room, array, part);
        context->device->convert(context->device, context->streams.collectives, returns ? own : whole, dtype,
                                 returns ? whole : own, dtype, part.count);
    }
}

static void exchange(zc_rounds *self, int round, bool returns) {
    char *next = shards_of(self, round);
    for (const zc_assignment *its = NULL; next_assignment(self, round, &its);) {
        shard_room room = take_room(self, its, &next);
        zc_slice mine = part_of(self, its, self->context->rank);
        for (size_t array = first_array(self, returns); array <= result_array(self); array++)
            if (its->owner == self->context->rank)
                exchange_as_owner(self, its, room, array, returns);
            else if (mine.count)
                add_transfer(self, !returns, its->owner, place_in(self, room, array, mine), mine.count);
    }
    queue_transfers(self);
}

static void pass_on_to_replicas(zc_rounds *self, int round) {
    int rank = self->context->rank;
    char *next = shards_of(self, round);
    for (const zc_assignment *its = NULL; next_assignment(self, round, &its);) {
        zc_axis replicas = zc_plan_bucket_of(self->context->plan, its->tensor)->placement->replica_group;
        shard_room room = take_room(self, its, &next);
        zc_slice mine = part_of(self, its, rank);
        for (int member = 0; room.shard.count && member < replicas.size; member++) {
            int peer = zc_axis_member(replicas, rank, member);
            zc_slice theirs = part_of(self, its, peer);
            if (peer != rank && mine.count)
                add_transfer(self, true, peer, place_in(self, room, result_array(self), mine), mine.count);
            if (peer != rank && theirs.count)
                add_transfer(self, false, peer, place_in(self, room, result_array(self), theirs), theirs.count);
        }
    }
    queue_transfers(self);
}

/* ---- The owner's work ---- */

/* From the order in which the slices travel to the global one, or back. */
static void reorder(const zc_rounds *self, const zc_assignment *its, size_t array, bool returns) {
    const zc_context *context = self->context;
    zc_slicing slicing = zc_plan_slicing(context->plan, its->tensor);
    zc_dtype dtype = zc_whole_dtype(context->plan);
    size_t strides[] = {slicing.row, slicing.row * (size_t)slicing.parts};
    for (int slice = 0; zc_whole_is_interleaved(context->plan, its) && slice < slicing.parts; slice++) {
        for (zc_sliced_run run = {0}; run.local + run.count < slicing.row;) {
            run = zc_run_at_local(&slicing, slice, run.local + run.count);
            void *ends[] = {zc_element(slice_array(self, its, array, slice), dtype, run.local),
                            zc_element(whole_array(self, ZC_ARENA_WHOLES, its, array), dtype, run.global)};
            context->device->copy_matrix(context->device, context->streams.kernels,
                                         &(zc_matrix_job){ends[!returns], ends[returns], dtype, dtype,
                                                          its->count / slicing.row, run.count, strides[!returns],
                                                          strides[returns]});
        }
    }
}

static void cross_to_host(const zc_rounds *self, const zc_assignment *its, bool returns) {
    const zc_context *context = self->context;
    if (!zc_wholes_go_to_host(context->plan))
        return;
    for (size_t array = first_array(self, returns); array <= result_array(self); array++) {
        void *ends[] = {whole_array(self, ZC_ARENA_WHOLES, its, array),
                        whole_array(self, ZC_ARENA_HOST_WHOLES, its, array)};
        context->device->copy(context->device, context->streams.kernels, ends[!returns], ends[returns],
                              zc_whole_count(its) * sizeof(float));
    }
}

static zc_owned_tensor prepare_for_caller(const zc_rounds *self, const zc_assignment *its) {
    const zc_context *context = self->context;
    const zc_update_span *rule = &self->rules[its->tensor];
    zc_tensor_spec spec = zc_plan_global_spec(context->plan, its->tensor);
    zc_arena_id arena = zc_wholes_go_to_host(context->plan) ? ZC_ARENA_HOST_WHOLES : ZC_ARENA_WHOLES;
    zc_update_span scaling = {.grad = whole_array(self, ZC_ARENA_WHOLES, its, 0),
                              .count = zc_round_up(zc_whole_count(its), ZC_BLOCK),
                              .rule = {.grad_scale = rule->rule.grad_scale, .grad_share = 1}};
    size_t count = zc_whole_count(its);
    if (self->has_gradients && rule->rule.grad_scale != 1) {
        context->device->zero(context->device, context->streams.kernels, (float *)scaling.grad + count,
                              (scaling.count - count) * sizeof(float));
        context->device->update(context->device, context->streams.kernels,
                                &(zc_update_job){ZC_RULE_BLEND, .spans = &scaling, 1});
    }
    cross_to_host(self, its, false);
    zc_owned_tensor owned = {.size = sizeof owned,
                             .tensor = its->tensor,
                             .group = rule->group,
                             .dims = spec.dims,
                             .count = count,
                             .weights = (float *)whole_array(self, arena, its, 1),
                             .grad = self->has_gradients ? (float *)whole_array(self, arena, its, 0) : NULL,
                             .on_host = !context->plan->on_gpu || arena == ZC_ARENA_HOST_WHOLES,
                             .updates = rule->updates - !self->has_gradients,
                             .lr = rule->lr,
                             .weight_decay = rule->weight_decay};
    memcpy(owned.shape, spec.shape, sizeof owned.shape);
    return owned;
}

static void end_work(zc_rounds *self, int round) {
    for (const zc_assignment *its = NULL; next_assignment(self, round, &its);) {
        if (its->owner != self->context->rank)
            continue;
        cross_to_host(self, its, true);
        reorder(self, its, result_array(self), true);
    }
    self->sets[round % 2].worked = zc_record(self->context->streams.kernels);
    self->sets[round % 2].is_with_caller = false;
}

static void begin_work(zc_rounds *self, int round) {
    const zc_context *context = self->context;
    const zc_plan *plan = context->plan;
    zc_stream *kernels = context->streams.kernels;
    zc_round *set = &self->sets[round % 2];
    int count = 0;
    zc_wait(kernels, zc_record(context->streams.collectives));
    for (const zc_assignment *its = NULL; next_assignment(self, round, &its);) {
        if (its->owner != context->rank)
            continue;
        for (size_t array = first_array(self, false); array <= result_array(self); array++)
            reorder(self, its, array, false);
        if (zc_plan_has_muon(plan))
            zc_orthogonalise(context->device, kernels, &plan->settings->optimizer.muon,
                             zc_plan_muon_shape(plan, its->tensor), whole_array(self, ZC_ARENA_WHOLES, its, 0),
                             workspace(self));
        else
            set->owned[count++] = prepare_for_caller(self, its);
    }
    if (!count) {
        end_work(self, round);
        return;
    }
    set->is_with_caller = true;
    if (zc_wholes_go_to_host(plan))
        context->device->finish(kernels);
    zc_send_when_passed(self->actor, kernels,
                        ZC_MESSAGE(OWNED, zc_client_of(zc_address_of(context, ZC_OPTIMIZER)), round, count, set->owned,
                                   zc_record(kernels)));
}

/* ---- The order ---- */

static const zc_assignment *end_of_round(const zc_stage_rounds *stage, const zc_assignment *first, int round) {
    while (first < stage->end && first->round == round)
        first++;
    return first;
}

static bool go_on(zc_rounds *self) {
    const zc_context *context = self->context;
    const zc_stage_rounds *stage = zc_plan_rounds(context->plan);
    zc_stream *collectives = context->streams.collectives;
    zc_round *oldest = &self->sets[self->returned % 2];
    self->waits_in = ZC_ROUNDS_WITH_CALLER;
    if (self->returned == stage->round_count) {
        self->waits_in = ZC_ROUNDS_IDLE;
        zc_wait(context->streams.kernels, self->copied);
        return true;
    }
    if (self->sent < stage->round_count && self->sent < self->returned + 2) {
        zc_round *set = &self->sets[self->sent % 2];
        set->first = self->sent ? self->sets[(self->sent - 1) % 2].end : stage->first;
        set->end = end_of_round(stage, set->first, self->sent);
        ask_swapper(self, self->sent, false, self->copied);
    } else if (!oldest->is_with_caller) {
        zc_wait(collectives, oldest->worked);
        exchange(self, self->returned, true);
        pass_on_to_replicas(self, self->returned);
        ask_swapper(self, self->returned, true, zc_record(collectives));
    }
    return false;
}

bool zc_rounds_start(zc_rounds *self, bool has_gradients, zc_event after) {
    self->has_gradients = has_gradients;
    self->sent = self->returned = 0;
    self->copied = after;
    return go_on(self);
}

bool zc_rounds_continue(zc_rounds *self, const zc_message *answer) {
    const zc_context *context = self->context;
    if (answer->type == ZC_MSG_WORKED) {
        zc_wait(context->streams.kernels, answer->worked.event);
        end_work(self, answer->worked.round);
        return self->waits_in == ZC_ROUNDS_WITH_CALLER && go_on(self);
    }
    self->copied = answer->copy_queued.event;
    if (self->waits_in == ZC_ROUNDS_UNPACKING) {
        self->returned++;
        return go_on(self);
    }
    zc_wait(context->streams.collectives, self->copied);
    exchange(self, self->sent, false);
    begin_work(self, self->sent++);
    return go_on(self);
}

zc_status zc_rounds_init(zc_rounds *self, const zc_actor *actor, const zc_context *context,
                         const zc_update_span *rules) {
    const zc_plan *plan = context->plan;
    const zc_stage_rounds *stage = zc_plan_rounds(plan);
    size_t most_assignments = 0, most_transfers = 0;
    for (const zc_assignment *first = stage->first, *end; first < stage->end; first = end) {
        size_t transfers = 0;
        end = end_of_round(stage, first, first->round);
        for (const zc_assignment *its = first; its < end; its++)
            transfers += (size_t)zc_plan_bucket_of(plan, its->tensor)->placement->replica_group.size +
                         (its->owner == context->rank ? (size_t)plan->stage_ranks : 0);
        most_assignments = zc_max(most_assignments, (size_t)(end - first));
        most_transfers = zc_max(most_transfers, transfers);
    }
    *self = (zc_rounds){actor, context, rules, .copies = calloc(2 * most_assignments + 1, sizeof(zc_copy)),
                        .transfers = calloc(2 * most_transfers + 1, sizeof(zc_transfer))};
    for (size_t i = 0; i < ZC_COUNT_OF(self->sets); i++)
        self->sets[i].owned = calloc(most_assignments + 1, sizeof(zc_owned_tensor));
    if (!self->copies || !self->transfers || !self->sets[0].owned || !self->sets[1].owned)
        return ZC_NO_MEMORY();
    return zc_plan_has_muon(plan) && plan->assignments.count ? context->device->load_products(context->device) : ZC_OK;
}

void zc_rounds_free(zc_rounds *self) {
    free(self->copies);
    free(self->transfers);
    for (size_t i = 0; i < ZC_COUNT_OF(self->sets); i++)
        free(self->sets[i].owned);
}
