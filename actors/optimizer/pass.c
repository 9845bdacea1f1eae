#include "actors/optimizer/pass.h"

#include <stdlib.h>

zc_status zc_update_pass_init(zc_update_pass *self, const zc_actor *actor, const zc_context *context) {
    const zc_model *model = context->plan->model;
    const zc_optimizer_settings *optimizer = &context->plan->settings->optimizer;
    *self = (zc_update_pass){actor, context, calloc((size_t)model->tensor_count, sizeof(zc_update_span)),
                             .job = {.grad_dtype = context->plan->settings->sum_dtype,
                                     .custom = model->optimizer,
                                     .custom_context = model->optimizer_context,
                                     .custom_takes_device_memory = model->promises & ZC_OPTIMIZES_ON_DEVICE,
                                     .state_dtypes = {zc_state_dtype(optimizer, 0), zc_state_dtype(optimizer, 1)}},
                             calloc((size_t)model->tensor_count, sizeof(zc_update_span))};
    self->job.spans = self->spans;
    self->staging = (zc_staging){ZC_SWAP_UPDATE, .addresses = &self->addresses};
    return self->rules && self->spans ? ZC_OK : ZC_NO_MEMORY();
}

void zc_update_pass_free(zc_update_pass *self) {
    free(self->rules);
    free(self->spans);
}

bool zc_update_is_offloaded(const zc_plan *plan) {
    return plan->arenas[ZC_ARENA_HOST_SHARDS].bytes || plan->arenas[ZC_ARENA_DISK_SHARDS].bytes ||
           plan->arenas[ZC_ARENA_HOST_SUMS].bytes || plan->arenas[ZC_ARENA_DISK_SUMS].bytes ||
           plan->arenas[ZC_ARENA_DISK_STATE].bytes;
}

/* Forward downloads nothing, so that stream can wait for the others without holding up any work. */
zc_stream *zc_update_stream(const zc_context *context) {
    return context->plan->on_gpu && zc_update_is_offloaded(context->plan) ? context->streams.downloads
                                                                          : context->streams.kernels;
}

/* ---- The order of the pieces ---- */

static bool is_over(const zc_plan *plan, zc_pass_cursor at) {
    return at.bucket == plan->bucket_count;
}

/* The first piece from `at` on. It stops at the end of the resident buckets too. */
static zc_pass_cursor first_piece(const zc_plan *plan, zc_pass_cursor at) {
    for (; at.bucket < plan->bucket_count; at.bucket++, at.first = 0) {
        const zc_bucket *bucket = &plan->buckets[at.bucket];
        if (bucket->trainable && bucket->primary && bucket->resident != at.is_past_resident && at.first < bucket->shard)
            break;
    }
    return at;
}

static zc_rule_kind kind_for(zc_rule_kind kind, const zc_bucket *bucket) {
    return kind == ZC_RULE_FOLLOW && !bucket->goes_whole ? ZC_RULE_ADAM : kind;
}

typedef struct uses {
    unsigned reads, writes;
} uses;

static uses uses_of(zc_rule_kind kind, const zc_bucket *bucket) {
    unsigned master = ZC_PART(zc_master_part(bucket)), state = ((1U << bucket->states) - 1) << ZC_PART_STATE0;
    unsigned sums = ZC_PART(ZC_PART_SUMS), weights = ZC_PART(ZC_PART_WEIGHTS);
    switch (kind_for(kind, bucket)) {
    case ZC_RULE_LAMB_MEASURE:
        return (uses){master | state | sums, state};
    case ZC_RULE_LAMB_APPLY:
        return (uses){master | state, master | weights};
    case ZC_RULE_BLEND:
        return bucket->goes_whole ? (uses){state | sums, state | sums} : (uses){0};
    case ZC_RULE_FOLLOW:
        return (uses){master | sums, master | weights};
    case ZC_RULE_RECAST:
        return master == weights ? (uses){0} : (uses){master, weights};
    default:
        return (uses){master | state | sums, master | state | weights};
    }
}

/* A bucket that lies on the device is one piece. */
static zc_shards piece_at(const zc_plan *plan, zc_rule_kind kind, zc_pass_cursor at) {
    const zc_bucket *bucket = &plan->buckets[at.bucket];
    uses parts = uses_of(kind, bucket);
    zc_shards piece = {
        at.bucket, 1, at.first, plan->piece, parts.reads, parts.writes, zc_plan_updates_on_host(plan, bucket)};
    piece.count = zc_shards_are_offloaded(plan, &piece) ? plan->piece : bucket->shard;
    return piece;
}

static zc_pass_cursor after(const zc_plan *plan, zc_pass_cursor at, const zc_shards *piece) {
    at.first += piece->count;
    return first_piece(plan, at);
}

static zc_slice slice_of(const zc_update_pass *self, const zc_shards *piece, int tensor) {
    const zc_bucket *bucket = &self->context->plan->buckets[piece->first_bucket];
    return zc_plan_slice(self->context->plan, tensor, zc_shard_start(bucket, self->context->rank) + piece->first,
                         zc_shards_count(piece, bucket));
}

/* False if no tensor in the piece moves. Where only some do, the weights of the others must survive. */
static bool narrow(const zc_update_pass *self, zc_shards *piece) {
    const zc_plan *plan = self->context->plan;
    const zc_bucket *bucket = &plan->buckets[piece->first_bucket];
    bool moves = false;
    for (int i = 0; piece->writes && i < bucket->member_count; i++) {
        int tensor = plan->members[bucket->first_member + i];
        if (!slice_of(self, piece, tensor).count)
            continue;
        moves |= self->rules[tensor].updates > 0;
        piece->reads |= self->rules[tensor].updates ? 0 : piece->writes;
    }
    return moves;
}

/* With a NULL `pieces`, it only counts. */
static size_t list_pieces(const zc_update_pass *self, zc_rule_kind kind, bool has_gradients, zc_shards *pieces) {
    const zc_plan *plan = self->context->plan;
    size_t count = 0;
    for (int is_past_resident = 0; is_past_resident < 2; is_past_resident++) {
        zc_shards piece;
        for (zc_pass_cursor at = first_piece(plan, (zc_pass_cursor){is_past_resident}); !is_over(plan, at);
             at = after(plan, at, &piece)) {
            piece = piece_at(plan, kind, at);
            if (!zc_shards_are_offloaded(plan, &piece) || (pieces && has_gradients && !narrow(self, &piece)))
                continue;
            if (pieces)
                pieces[count] = piece;
            count++;
        }
    }
    return count;
}

static void read_ahead(const zc_update_pass *self, zc_rule_kind kind, bool has_gradients) {
    const zc_arena *arenas = self->context->plan->arenas;
    if (!arenas[ZC_ARENA_DISK_STATE].bytes && !arenas[ZC_ARENA_DISK_SUMS].bytes && !arenas[ZC_ARENA_DISK_SHARDS].bytes)
        return;
    zc_shards *pieces = calloc(list_pieces(self, kind, has_gradients, NULL) + 1, sizeof *pieces);
    if (pieces)
        zc_read_ahead(self->actor, self->context, ZC_SWAP_UPDATE, pieces,
                      list_pieces(self, kind, has_gradients, pieces),
                      has_gradients ? ZC_ALL_PARTS : ZC_ALL_PARTS & ~ZC_PART(ZC_PART_SUMS));
    free(pieces);
}

void zc_update_pass_anticipate(const zc_update_pass *self, zc_rule_kind kind) {
    read_ahead(self, kind, false);
}

/* ---- Kernels ---- */

static void list_spans(zc_update_pass *self) {
    const zc_plan *plan = self->context->plan;
    const zc_bucket *bucket = &plan->buckets[self->staging.shards.first_bucket];
    zc_part master = zc_master_part(bucket);
    self->job.kind = kind_for(self->kind, bucket);
    self->job.weight_dtype = bucket->dtype;
    self->job.master_dtype = zc_plan_dtype(plan, bucket, master);
    for (int i = 0; i < bucket->member_count; i++) {
        int tensor = plan->members[bucket->first_member + i];
        zc_slice slice = slice_of(self, &self->staging.shards, tensor);
        if (!slice.count || !self->rules[tensor].updates)
            continue;
        void *of[ZC_PART_COUNT];
        for (zc_part part = 0; part < ZC_PART_COUNT; part++)
            of[part] = self->addresses.of[part]
                           ? zc_element(self->addresses.of[part], zc_plan_dtype(plan, bucket, part), slice.at)
                           : NULL;
        zc_update_span *span = &self->spans[self->job.span_count++];
        *span = self->rules[tensor];
        span->master = of[master];
        span->grad = of[ZC_PART_SUMS] ? of[ZC_PART_SUMS] : of[master]; /* which is then not used */
        for (int state = 0; state < bucket->states; state++)
            span->state[state] = of[ZC_PART_STATE0 + state];
        span->weights = master == ZC_PART_WEIGHTS ? NULL : of[ZC_PART_WEIGHTS];
        span->count = slice.padded;
        span->real_count = slice.count;
        span->first = slice.first;
    }
}

static zc_stream *queue_spans(zc_update_pass *self, bool on_host) {
    const zc_context *context = self->context;
    zc_device *device = on_host ? context->cpu : context->device;
    zc_stream *stream = on_host ? context->streams.host : context->streams.kernels;
    if (self->job.span_count)
        device->update(device, stream, &self->job);
    self->job.span_count = 0;
    return stream;
}

static void end_batch(zc_update_pass *self) {
    zc_stream *stream = zc_update_stream(self->context);
    zc_stream *kernels = queue_spans(self, false);
    if (stream != kernels)
        zc_wait(stream, zc_record(kernels));
    if (self->batch_elements && self->kind != ZC_RULE_LAMB_MEASURE && self->kind != ZC_RULE_BLEND)
        zc_send(self->actor, ZC_MESSAGE(UPDATED, zc_address_of(self->context, ZC_PARAM_OWNER), self->batch_start,
                                        self->next.bucket, !self->next.is_past_resident, zc_record(stream)));
    self->batch_start = self->next.bucket;
    self->batch_elements = 0;
}

/* The batches are the same on all replicas, since each ends in a collective. */
static void step_past_piece(zc_update_pass *self) {
    const zc_plan *plan = self->context->plan;
    const zc_bucket *bucket = &plan->buckets[self->next.bucket];
    self->batch_elements += self->next.first ? 0 : bucket->count;
    self->next = after(plan, self->next, &self->staging.shards);
    if (is_over(plan, self->next) ||
        (self->batch_elements >= ZC_SMALLEST_UPDATE_BATCH && plan->buckets[self->next.bucket].unit != bucket->unit))
        end_batch(self);
}

static bool queue_pieces(zc_update_pass *self) {
    const zc_plan *plan = self->context->plan;
    while (!is_over(plan, self->next) || !self->next.is_past_resident) {
        if (is_over(plan, self->next)) {
            self->next = first_piece(plan, (zc_pass_cursor){true});
            self->batch_start = 0;
            continue;
        }
        zc_shards *piece = &self->staging.shards;
        *piece = piece_at(plan, self->kind, self->next);
        if (narrow(self, piece)) {
            const zc_bucket *bucket = &plan->buckets[piece->first_bucket];
            if (zc_shards_are_offloaded(plan, piece) || bucket->dtype != self->job.weight_dtype ||
                kind_for(self->kind, bucket) != self->job.kind)
                queue_spans(self, false);
            if (!zc_stage(self->actor, self->context, ZC_OPTIMIZER, &self->staging))
                return false;
            list_spans(self);
        }
        step_past_piece(self);
    }
    return true;
}

bool zc_update_pass_start(zc_update_pass *self, zc_rule_kind kind, const zc_verdict *verdict) {
    self->kind = kind;
    self->job.verdict = verdict;
    self->next = first_piece(self->context->plan, (zc_pass_cursor){0});
    self->batch_start = 0;
    read_ahead(self, kind, true);
    return queue_pieces(self);
}

bool zc_update_pass_continue(zc_update_pass *self, const zc_message *answer) {
    const zc_context *context = self->context;
    if (answer->type == ZC_MSG_STORED) {
        zc_wait(zc_update_stream(context), answer->stored.event);
        step_past_piece(self);
        return queue_pieces(self);
    }
    bool on_host = self->staging.shards.on_host;
    if (!on_host)
        zc_wait(context->streams.kernels, answer->staged.ready);
    list_spans(self);
    zc_store_staged(self->actor, context, ZC_OPTIMIZER, &self->staging, zc_record(queue_spans(self, on_host)));
    return false;
}
