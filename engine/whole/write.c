/* Writes many whole tensors. The root packs them end to end, and a round is one broadcast, which takes its link no
 * longer than sending each rank its own would. Every rank then has all values, so no copy needs a further gather. */
#include "engine/whole/access.h"

typedef struct writing {
    zc_access access;
    int root;
    size_t room;         /* of a round; 0 if nothing travels */
    const zc_whole *end; /* of the tensors that have as many slices as those of this round */
    float *masters;      /* a piece of those that are offloaded, while an edit is merged into them */
} writing;

/* Elements of a tensor, and where they are. */
typedef struct run {
    const zc_whole *whole;
    size_t first, count;
    void *values;
} run;

static bool merges(const zc_access *access, const zc_whole *whole) {
    return access->part == ZC_STORED_WEIGHTS && whole->bucket->trainable &&
           whole->dtype != zc_plan_dtype(access->core->plan, whole->bucket, ZC_PART_MASTERS);
}

static bool merges_elsewhere(const zc_access *access, const zc_whole *whole) {
    return merges(access, whole) && zc_access_is_here(access, whole->bucket) &&
           zc_plan_tier(access->core->plan, whole->bucket, ZC_PART_MASTERS) != ZC_TIER_DEVICE;
}

static zc_status merge(const writing *self, const zc_whole *whole, zc_copy edit) {
    const zc_core *core = self->access.core;
    zc_device *device = core->world->device;
    if (!merges_elsewhere(&self->access, whole)) {
        float *masters = zc_shard_address(&core->context, whole->bucket, ZC_PART_MASTERS, edit.first);
        device->merge(device, device->caller_stream, &(zc_merge_job){masters, edit.values, edit.dtype, edit.count});
        return ZC_OK;
    }
    for (size_t done = 0, piece = core->plan->piece; done < edit.count;) {
        size_t first = edit.first + done, count = zc_min(edit.count - done, piece - first % piece);
        zc_copy masters = {edit.bucket, ZC_PART_MASTERS, first, count, self->masters, ZC_F32};
        ZC_TRY(zc_access_copy(&self->access, masters, false));
        device->merge(device, device->caller_stream,
                      &(zc_merge_job){self->masters, zc_element(edit.values, edit.dtype, done), edit.dtype, count});
        ZC_TRY(zc_access_copy(&self->access, masters, true));
        done += count;
    }
    return ZC_OK;
}

static zc_status store(const writing *self, run its) {
    const zc_access *access = &self->access;
    const zc_core *core = access->core;
    const zc_whole *whole = its.whole;
    const zc_bucket *bucket = whole->bucket;
    if (!zc_access_is_here(access, bucket))
        return ZC_OK;
    size_t start = whole->at + its.first, shard = zc_shard_start(bucket, core->context.rank);
    size_t from = zc_max(start, shard), to = zc_min(start + its.count, shard + bucket->shard);
    bool are_weights = access->part == ZC_WEIGHTS || access->part == ZC_STORED_WEIGHTS;
    bool has_copy = are_weights && bucket->resident && !core->plan->common_weights;
    if (has_copy)
        zc_access_convert(access,
                          zc_element(zc_part_start(&core->context, bucket, ZC_PART_WEIGHTS), bucket->dtype, start),
                          bucket->dtype, its.values, whole->dtype, its.count);
    if (from >= to)
        return ZC_OK;
    zc_copy copy = {core->plan->places[whole->tensor].bucket,
                    are_weights ? zc_master_part(bucket) : zc_access_part(access, bucket),
                    from - shard,
                    to - from,
                    zc_element(its.values, whole->dtype, from - start),
                    whole->dtype};
    if (copy.part != ZC_PART_WEIGHTS)
        ZC_TRY(merges(access, whole) ? merge(self, whole, copy) : zc_access_copy(access, copy, true));
    copy.part = ZC_PART_WEIGHTS;
    return are_weights && !has_copy ? zc_access_copy(access, copy, true) : ZC_OK;
}

/* ---- Rounds ---- */

/* Each slice comes from the rank that has it in the root's group. */
static bool gives(const writing *self, const zc_whole *whole) {
    int slices = zc_slice_count(whole->bucket);
    return self->root == ZC_EVERY_RANK ? zc_access_is_here(&self->access, whole->bucket)
                                       : self->root / slices == self->access.core->context.rank / slices;
}

static bool travels(const writing *self, const zc_whole *whole) {
    return self->root != ZC_EVERY_RANK && self->access.core->context.comm->size > zc_slice_count(whole->bucket);
}

static size_t packed_bytes(size_t count, zc_dtype dtype) {
    return zc_round_up(count, ZC_BLOCK) * zc_dtype_size(dtype);
}

/* Goes on to the run after this one, at `*used` in the staging buffer. False if the round has none. */
static bool next_run(const writing *self, run *its, size_t *used) {
    bool is_done = its->first + its->count == its->whole->count;
    *its = is_done ? (run){its->whole + 1} : (run){its->whole, its->first + its->count};
    if (its->whole == self->end)
        return false;
    size_t free = (self->room - *used) / zc_dtype_size(its->whole->dtype) / ZC_BLOCK * ZC_BLOCK;
    its->count = zc_min(its->whole->count - its->first, free);
    its->values = self->access.staging + *used;
    *used += packed_bytes(its->count, its->whole->dtype);
    return its->count > 0;
}

static zc_status run_round(const writing *self, run *next) {
    const zc_access *access = &self->access;
    const zc_whole *any = self->end - 1;
    bool is_root = gives(self, any);
    size_t used = 0;
    for (run its = *next; next_run(self, &its, &used);)
        if (is_root)
            zc_access_convert(access, its.values, its.whole->dtype,
                              zc_element(its.whole->values, its.whole->dtype, its.first), its.whole->dtype, its.count);
    zc_collective broadcast = zc_access_broadcast(access, any->bucket, used, self->root);
    ZC_TRY(zc_access_run(access, &broadcast, 1));
    for (used = 0; next_run(self, next, &used);) {
        const zc_whole *whole = next->whole;
        ZC_TRY(store(self, *next));
        if (!is_root && whole->values)
            zc_access_convert(access, zc_element(whole->values, whole->dtype, next->first), whole->dtype, next->values,
                              whole->dtype, next->count);
    }
    return ZC_OK;
}

/* ---- The call ---- */

static zc_status check(const writing *self) {
    const zc_access *access = &self->access;
    const zc_core *core = access->core;
    const char *call = core->world->call;
    if (self->root != ZC_EVERY_RANK)
        ZC_TRY(zc_check_root(core->world, call, self->root));
    for (const zc_whole *whole = access->wholes; whole < access->wholes + access->count; whole++) {
        const char *name = core->model->tensors[whole->tensor].spec.name;
        if (gives(self, whole) && !whole->values)
            return ZC_FAIL(ZC_ERR_INPUT, "%s: rank %d gives no values for %s", call, core->context.rank, name);
        if (whole > access->wholes && whole[-1].tensor == whole->tensor)
            return ZC_FAIL(ZC_ERR_INPUT, "%s: %s is listed twice, perhaps under a tied name", call, name);
        if (access->part == ZC_STORED_WEIGHTS && whole->dtype != whole->bucket->dtype)
            return ZC_FAIL(ZC_ERR_INPUT, "%s: %s is stored in %s, so an edit of it cannot be in %s", call, name,
                           zc_dtype_name(whole->bucket->dtype), zc_dtype_name(whole->dtype));
    }
    ZC_TRY(zc_core_check_present(core, ZC_ALL_STATES));
    return zc_units_check_released(&access->engine->units);
}

/* Gathered units and second copies are out of date, and so is a tied tensor's copy on another stage. */
static zc_status publish(const zc_access *access) {
    const zc_core *core = access->core;
    ZC_TRY(zc_access_run(access, NULL, 0));
    for (size_t i = 0; i < access->count; i++) {
        int tensor = access->wholes[i].tensor;
        if (i == 0 || (core->plan->pipeline.stages > 1 && core->model->tensors[tensor].has_ties))
            ZC_TRY(zc_units_publish(&access->engine->units, ZC_CHANGED_ONE, tensor));
    }
    return ZC_OK;
}

static zc_status write_all(writing *self) {
    zc_access *access = &self->access;
    const zc_whole *end = access->wholes + access->count;
    size_t bytes = 0, masters = 0;
    ZC_TRY(check(self));
    for (const zc_whole *whole = access->wholes; whole < end; whole++) {
        bytes += travels(self, whole) ? packed_bytes(whole->count, whole->dtype) : 0;
        masters =
            zc_max(masters, merges_elsewhere(access, whole) ? zc_min(whole->count, access->core->plan->piece) : 0);
    }
    self->room = zc_min(bytes, zc_access_round_bytes(access));
    access->signature = zc_mix(access->signature, (uint64_t)self->root);
    ZC_TRY(zc_access_begin(access, ZC_TASK_WRITE_MANY, self->room + masters * sizeof(float)));
    for (const zc_whole *whole = access->wholes; whole < end; whole++)
        zc_snapshots_note_write(&access->engine->snapshots, whole->bucket);
    self->masters = masters ? zc_element(access->staging, ZC_U8, self->room) : NULL;
    for (const zc_whole *first = access->wholes; first < end; first = self->end) {
        for (self->end = first; self->end < end && zc_slice_count(self->end->bucket) == zc_slice_count(first->bucket);)
            self->end++;
        for (run next = {first}; travels(self, first) && next.whole < self->end;)
            ZC_TRY(run_round(self, &next));
        for (const zc_whole *whole = first; !travels(self, first) && whole < self->end; whole++)
            ZC_TRY(store(self, (run){whole, 0, whole->count, whole->values}));
    }
    return access->part == ZC_WEIGHTS || access->part == ZC_STORED_WEIGHTS ? publish(access) : ZC_OK;
}

static zc_status serve(zc_engine *engine, zc_tensor_part part, const zc_whole_tensor *tensors, size_t count, int root) {
    writing self = {.root = root};
    zc_status status = zc_access_open(&self.access, engine, part, tensors, count);
    return zc_access_close(&self.access, status == ZC_OK ? write_all(&self) : status);
}

zc_status zc_tensors_write(zc_engine *engine, zc_tensor_part part, const zc_whole_tensor *tensors, size_t count,
                           int root, void *stream) {
    ZC_NEED(engine);
    ZC_RETURN_STREAM_CALL(engine->core.world, stream, serve(engine, part, tensors, count, root));
}
