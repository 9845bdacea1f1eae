/* Reads many whole tensors. Think of a bucket as a table with a row for each shard. A round gathers some columns of
 * some buckets, in one launch. In a pipeline they are of one stage, whose first rank then hands them to all. */
#include <stdlib.h>

#include "engine/whole/access.h"

/* All-gathers in one launch. */
enum { MOST_WINDOWS = 1024 };

/* Columns of a bucket, for a run of its tensors that travel in one type. */
typedef struct window {
    const zc_whole *wholes, *end;
    zc_part part;
    zc_dtype dtype;
    size_t first, width; /* whole blocks */
    char *memory;
} window;

typedef struct reading {
    zc_access access;
    window windows[MOST_WINDOWS];
    zc_collective collectives[MOST_WINDOWS + 1];
    size_t window_count, used;
} reading;

static size_t column_bytes(const window *its) {
    return (size_t)its->wholes->bucket->placement->shard_group.size * zc_dtype_size(its->dtype);
}

/* All that the tensors from `wholes` on need, as far as they are of one bucket and type. */
static window window_at(const zc_access *access, const zc_whole *wholes) {
    const zc_bucket *bucket = wholes->bucket;
    window its = {wholes, wholes + 1, zc_access_part(access, bucket)};
    while (its.end < access->wholes + access->count && its.end->bucket == bucket && its.end->dtype == wholes->dtype)
        its.end++;
    zc_dtype kept = zc_plan_dtype(access->core->plan, bucket, its.part);
    its.dtype = !zc_dtype_is_coded(kept) && zc_dtype_size(kept) < zc_dtype_size(wholes->dtype) ? kept : wholes->dtype;
    size_t span = zc_round_up(its.end[-1].at + its.end[-1].count, ZC_BLOCK) - wholes->at;
    bool is_in_one_row = wholes->at % bucket->shard + span <= bucket->shard;
    its.first = is_in_one_row ? wholes->at % bucket->shard : 0;
    its.width = is_in_one_row ? span : bucket->shard;
    return its;
}

static bool is_whole_here(const zc_access *access, const window *its) {
    const zc_bucket *bucket = its->wholes->bucket;
    return access->core->plan->pipeline.stages == 1 &&
           (bucket->placement->shard_group.size == 1 || (bucket->resident && its->part == ZC_PART_WEIGHTS));
}

static zc_status read_here(const zc_access *access, const window *its) {
    const zc_core *core = access->core;
    const zc_bucket *bucket = its->wholes->bucket;
    for (const zc_whole *whole = its->wholes; whole < its->end; whole++) {
        if (whole->values && bucket->resident && its->part == ZC_PART_WEIGHTS)
            zc_access_convert(access, whole->values, whole->dtype,
                              zc_element(zc_part_start(&core->context, bucket, its->part), bucket->dtype, whole->at),
                              bucket->dtype, whole->count);
        else if (whole->values)
            ZC_TRY(zc_access_copy(access,
                                  (zc_copy){core->plan->places[whole->tensor].bucket, its->part, whole->at,
                                            whole->count, whole->values, whole->dtype},
                                  false));
    }
    return ZC_OK;
}

static void unpack(const zc_access *access, const window *its, const zc_whole *whole) {
    size_t shard = whole->bucket->shard, end = whole->at + whole->count;
    if (its->width == shard) {
        zc_access_convert(access, whole->values, whole->dtype, zc_element(its->memory, its->dtype, whole->at),
                          its->dtype, whole->count);
        return;
    }
    for (size_t row = whole->at / shard; row * shard < end; row++) {
        size_t start = row * shard + its->first, from = zc_max(start, whole->at), to = zc_min(start + its->width, end);
        if (from < to)
            zc_access_convert(access, zc_element(whole->values, whole->dtype, from - whole->at), whole->dtype,
                              zc_element(its->memory, its->dtype, row * its->width + from - start), its->dtype,
                              to - from);
    }
}

static zc_status run_round(reading *self) {
    const zc_access *access = &self->access;
    const zc_plan *plan = access->core->plan;
    const window *end = self->windows + self->window_count;
    size_t count = 0;
    if (!self->window_count)
        return ZC_OK;
    for (const window *its = self->windows; its < end && zc_access_is_here(access, its->wholes->bucket); its++) {
        const zc_bucket *bucket = its->wholes->bucket;
        zc_axis group = bucket->placement->shard_group;
        zc_collective gather =
            zc_all_gather_in_place(&access->core->context, group, its->memory, its->width, its->dtype);
        bool is_ready = bucket->locations[its->part].arena && zc_plan_tier(plan, bucket, its->part) == ZC_TIER_DEVICE &&
                        zc_plan_dtype(plan, bucket, its->part) == its->dtype;
        if (is_ready && group.size > 1)
            gather.send = zc_shard_address(&access->core->context, bucket, its->part, its->first);
        else
            ZC_TRY(zc_access_copy(access,
                                  (zc_copy){plan->places[its->wholes->tensor].bucket, its->part, its->first, its->width,
                                            (void *)gather.send, its->dtype},
                                  false));
        if (group.size > 1)
            self->collectives[count++] = gather;
    }
    if (plan->pipeline.stages > 1)
        self->collectives[count++] = zc_access_broadcast(access, self->windows->wholes->bucket, self->used,
                                                         self->windows->wholes->bucket->pipe_stage * plan->stage_ranks);
    ZC_TRY(zc_access_run(access, self->collectives, count));
    for (const window *its = self->windows; its < end; its++)
        for (const zc_whole *whole = its->wholes; whole < its->end; whole++)
            if (whole->values)
                unpack(access, its, whole);
    self->window_count = self->used = 0;
    return ZC_OK;
}

static bool travel_together(const zc_bucket *a, const zc_bucket *b) {
    return a->pipe_stage == b->pipe_stage && zc_slice_count(a) == zc_slice_count(b);
}

/* A window is cut only if no round can hold it, since it then takes a copy for each row. */
static zc_status add_to_rounds(reading *self, window rest) {
    size_t room = self->access.staging_bytes, most = room / column_bytes(&rest) / ZC_BLOCK * ZC_BLOCK;
    while (rest.width) {
        window its = rest;
        its.width = zc_min(rest.width, most);
        if (self->window_count == MOST_WINDOWS || self->used + its.width * column_bytes(&its) > room ||
            (self->window_count && !travel_together(self->windows->wholes->bucket, its.wholes->bucket)))
            ZC_TRY(run_round(self));
        its.memory = self->access.staging + self->used;
        self->windows[self->window_count++] = its;
        self->used += its.width * column_bytes(&its);
        rest.first += its.width;
        rest.width -= its.width;
    }
    return ZC_OK;
}

static zc_status read_all(reading *self) {
    zc_access *access = &self->access;
    const zc_whole *end = access->wholes + access->count;
    bool are_weights = access->part == ZC_WEIGHTS || access->part == ZC_STORED_WEIGHTS;
    size_t bytes = 0;
    ZC_TRY(zc_core_check_present(access->core, are_weights ? ZC_MODEL_WEIGHTS : ZC_ALL_STATES));
    for (window its = {.end = access->wholes}; its.end < end;) {
        its = window_at(access, its.end);
        bytes += is_whole_here(access, &its) ? 0 : its.width * column_bytes(&its);
    }
    ZC_TRY(zc_access_begin(access, ZC_TASK_READ_MANY, zc_min(bytes, zc_access_round_bytes(access))));
    for (window its = {.end = access->wholes}; its.end < end;) {
        its = window_at(access, its.end);
        ZC_TRY(is_whole_here(access, &its) ? read_here(access, &its) : add_to_rounds(self, its));
    }
    return run_round(self);
}

static zc_status serve(zc_engine *engine, zc_tensor_part part, const zc_whole_tensor *tensors, size_t count) {
    reading *self = malloc(sizeof *self);
    if (!self)
        return ZC_NO_MEMORY();
    self->window_count = self->used = 0;
    zc_status status = zc_access_open(&self->access, engine, part, tensors, count);
    status = zc_access_close(&self->access, status == ZC_OK ? read_all(self) : status);
    free(self);
    return status;
}

zc_status zc_tensors_read(zc_engine *engine, zc_tensor_part part, const zc_whole_tensor *tensors, size_t count,
                          void *stream) {
    ZC_NEED(engine);
    ZC_RETURN_STREAM_CALL(engine->core.world, stream, serve(engine, part, tensors, count));
}
