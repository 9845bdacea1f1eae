#include "actors/optimizer/sweep.h"

#include <stdlib.h>

/* Offloaded pieces that are queued at a time, which bounds the queue and the time in a handler. */
enum { BATCH = 32 };

static bool is_updated(const zc_plan *plan, int index) {
    return plan->buckets[index].trainable && plan->buckets[index].primary;
}

static zc_cursor settled(const zc_plan *plan, zc_cursor at) {
    while (at.bucket < plan->bucket_count &&
           (!is_updated(plan, at.bucket) || at.first >= zc_plan_updated_count(plan, &plan->buckets[at.bucket])))
        at = (zc_cursor){at.bucket + 1, 0};
    return at;
}

static zc_cursor following(const zc_plan *plan, zc_cursor at) {
    return settled(plan, (zc_cursor){at.bucket, at.first + plan->piece});
}

zc_status zc_sweep_init(zc_sweep *sweep, zc_rig *rig) {
    const zc_plan *plan = rig->plan;
    size_t tensors = (size_t)plan->model->tensor_count, spans = tensors;
    for (zc_cursor at = settled(plan, (zc_cursor){0}); at.bucket < plan->bucket_count; at = following(plan, at))
        spans++;
    *sweep = (zc_sweep){rig, calloc(tensors, sizeof(zc_update_span)), .spans = calloc(spans, sizeof(zc_update_span))};
    return sweep->rules && sweep->spans ? ZC_OK : ZC_NO_MEMORY();
}

void zc_sweep_free(zc_sweep *sweep) {
    free(sweep->rules);
    free(sweep->spans);
}

static zc_wish wish_for(const zc_sweep *sweep, zc_cursor at) {
    const zc_plan *plan = sweep->rig->plan;
    const zc_bucket *bucket = &plan->buckets[at.bucket];
    unsigned master = ZC_PART(zc_master_part(bucket)), state = ((1U << plan->states) - 1) << ZC_PART_STATE0;
    bool applies = sweep->kind == ZC_RULE_LAMB_APPLY, measures = sweep->kind == ZC_RULE_LAMB_MEASURE;
    return (zc_wish){.bucket = at.bucket,
                     .first = at.first,
                     .count = zc_min(plan->piece, zc_plan_updated_count(plan, bucket) - at.first),
                     .reads = master | state | (applies ? 0 : ZC_PART(ZC_PART_SUMS)),
                     .writes = (applies ? 0 : state) | (measures ? 0 : master | ZC_PART(ZC_PART_WEIGHTS)),
                     .on_host = zc_plan_updates_on_host(plan, bucket)};
}

static zc_slice slice_of(const zc_sweep *sweep, const zc_wish *wish, int tensor) {
    const zc_plan *plan = sweep->rig->plan;
    size_t start = zc_plan_updates_all(plan) ? 0 : (size_t)sweep->rig->shard * plan->buckets[wish->bucket].shard;
    return zc_plan_slice(plan, tensor, start + wish->first, wish->count);
}

/* False if no tensor in the piece moves. Where only some do, the weights of the others must survive. */
static bool narrow(const zc_sweep *sweep, zc_wish *wish) {
    const zc_plan *plan = sweep->rig->plan;
    const zc_bucket *bucket = &plan->buckets[wish->bucket];
    bool moves = false;
    for (int i = 0; i < bucket->member_count; i++) {
        int tensor = plan->members[bucket->first_member + i];
        if (!slice_of(sweep, wish, tensor).count)
            continue;
        moves |= sweep->rules[tensor].updates > 0;
        wish->reads |= sweep->rules[tensor].updates ? 0 : wish->writes;
    }
    return moves;
}

static void read_ahead(zc_sweep *sweep, bool has_gradients) {
    const zc_plan *plan = sweep->rig->plan;
    unsigned ready = has_gradients ? ~0U : ~ZC_PART(ZC_PART_SUMS);
    if (!plan->arenas[ZC_ARENA_LANES + ZC_LANE_UPDATE].bytes)
        return;
    for (; sweep->ahead.bucket < plan->bucket_count; sweep->ahead = following(plan, sweep->ahead)) {
        zc_wish wish = wish_for(sweep, sweep->ahead);
        if ((!has_gradients || narrow(sweep, &wish)) &&
            !zc_lane_read_ahead(&sweep->rig->lanes[ZC_LANE_UPDATE], wish, ready))
            return;
    }
}

static void rewind_to_start(zc_sweep *sweep, zc_rule_kind kind) {
    sweep->kind = kind;
    sweep->next = sweep->ahead = settled(sweep->rig->plan, (zc_cursor){0});
    sweep->span_count = sweep->queued = 0;
}

void zc_sweep_anticipate(zc_sweep *sweep, zc_rule_kind kind) {
    rewind_to_start(sweep, kind);
    read_ahead(sweep, false);
}

void zc_sweep_start(zc_sweep *sweep, zc_rule_kind kind) {
    rewind_to_start(sweep, kind);
    read_ahead(sweep, true);
}

static void list_spans(zc_sweep *sweep, const zc_wish *wish, const zc_borrowed *piece) {
    const zc_plan *plan = sweep->rig->plan;
    const zc_bucket *bucket = &plan->buckets[wish->bucket];
    /* A lane counts from this rank's shard, which at stage 0 lies within what it updates. */
    size_t own = zc_plan_updates_all(plan) ? (size_t)sweep->rig->shard * bucket->shard : 0;
    zc_part master = zc_master_part(bucket);
    for (int i = 0; i < bucket->member_count; i++) {
        int tensor = plan->members[bucket->first_member + i];
        zc_slice slice = slice_of(sweep, wish, tensor);
        if (!slice.count || !sweep->rules[tensor].updates)
            continue;
        void *of[ZC_PART_COUNT] = {NULL};
        for (zc_part part = 0; part < ZC_PART_COUNT; part++) {
            size_t item = zc_dtype_size(zc_plan_dtype(plan, bucket, part));
            of[part] = piece->of[part] ? (char *)piece->of[part] - own * item + slice.at * item : NULL;
        }
        zc_update_span *span = &sweep->spans[sweep->span_count++];
        *span = sweep->rules[tensor];
        span->master = of[master];
        span->grad = of[ZC_PART_SUMS] ? of[ZC_PART_SUMS] : of[master]; /* LAMB's second pass does not use it */
        for (int state = 0; state < plan->states; state++)
            span->state[state] = of[ZC_PART_STATE0 + state];
        span->weights = master == ZC_PART_WEIGHTS ? NULL : of[ZC_PART_WEIGHTS];
        span->count = slice.padded;
        span->real_count = slice.count;
        span->first = slice.first;
    }
}

static void queue_spans(zc_sweep *sweep, zc_device *device) {
    const zc_plan *plan = sweep->rig->plan;
    if (sweep->queued < sweep->span_count)
        device->update(device, sweep->rig->stream,
                       &(zc_update_job){.kind = sweep->kind,
                                        .grad_dtype = plan->settings->sum_dtype,
                                        .weight_dtype = sweep->weight_dtype,
                                        .spans = sweep->spans + sweep->queued,
                                        .span_count = sweep->span_count - sweep->queued,
                                        .custom = plan->model->optimizer,
                                        .custom_context = plan->model->optimizer_context});
    sweep->queued = sweep->span_count;
}

bool zc_sweep_continue(zc_sweep *sweep) {
    zc_rig *rig = sweep->rig;
    zc_lane *lane = &rig->lanes[ZC_LANE_UPDATE];
    for (int offloaded = 0; sweep->next.bucket < rig->plan->bucket_count && offloaded < BATCH;) {
        zc_wish wish = wish_for(sweep, sweep->next);
        bool was_read_ahead = sweep->ahead.bucket != sweep->next.bucket || sweep->ahead.first != sweep->next.first;
        sweep->next = following(rig->plan, sweep->next);
        sweep->ahead = was_read_ahead ? sweep->ahead : sweep->next;
        if (!narrow(sweep, &wish))
            continue;
        bool travels = zc_lane_is_needed(lane, wish);
        zc_dtype dtype = rig->plan->buckets[wish.bucket].dtype;
        if (travels || dtype != sweep->weight_dtype)
            queue_spans(sweep, rig->device);
        sweep->weight_dtype = dtype;
        zc_borrowed piece = zc_lane_borrow(lane, wish);
        list_spans(sweep, &wish, &piece);
        if (travels)
            queue_spans(sweep, wish.on_host ? rig->cpu : rig->device);
        zc_lane_give_back(lane);
        read_ahead(sweep, true);
        offloaded += travels;
    }
    queue_spans(sweep, rig->device);
    return sweep->next.bucket == rig->plan->bucket_count;
}
