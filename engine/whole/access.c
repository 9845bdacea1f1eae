#include "engine/whole/access.h"

#include <stdlib.h>

#include "engine/tensors.h"

/* Bytes. On a GPU a round must outlast its launches and waits; on a CPU it may as well stay in the cache. */
enum { GPU_ROUND = 256 << 20, CPU_ROUND = 8 << 20 };

static zc_status check(const zc_access *self, const zc_whole_tensor *given) {
    const zc_core *core = self->core;
    zc_device *device = core->world->device;
    ZC_TRY(zc_check_tensor_part(core, given->tensor, self->part == ZC_STORED_WEIGHTS ? ZC_WEIGHTS : self->part,
                                given->count));
    const char *name = core->model->tensors[given->tensor].spec.name;
    if (!zc_dtype_is_trainable(given->dtype))
        return ZC_FAIL(ZC_ERR_INPUT, "%s: the values of %s must be fp32, bf16 or fp16", core->world->call, name);
    if (given->values && given->count && !device->reaches(device, given->values))
        return ZC_FAIL(ZC_ERR_INPUT, "%s: the values of %s are not in the device's memory", core->world->call, name);
    return ZC_OK;
}

static int compare(const void *left, const void *right) {
    const zc_whole *a = left, *b = right;
    if (zc_slice_count(a->bucket) != zc_slice_count(b->bucket))
        return zc_slice_count(a->bucket) - zc_slice_count(b->bucket);
    if (a->bucket->pipe_stage != b->bucket->pipe_stage)
        return a->bucket->pipe_stage - b->bucket->pipe_stage;
    if (a->bucket->placement != b->bucket->placement)
        return a->bucket->placement < b->bucket->placement ? -1 : 1;
    if (a->bucket != b->bucket)
        return a->bucket < b->bucket ? -1 : 1;
    return a->at != b->at ? (a->at > b->at) - (a->at < b->at) : (int)a->dtype - (int)b->dtype;
}

zc_status zc_access_open(zc_access *self, zc_engine *engine, zc_tensor_part part, const zc_whole_tensor *tensors,
                         size_t count) {
    zc_core *core = &engine->core;
    *self = (zc_access){engine, core, part, .signature = zc_mix((uint64_t)core->context.engine, part)};
    ZC_TRY(zc_check_outside_pass(core->world));
    if (part == ZC_GRADIENT)
        return ZC_FAIL(ZC_ERR_INPUT, "%s takes no gradients; use zc_tensor_read or zc_tensor_write", core->world->call);
    if (count && !tensors)
        return ZC_FAIL(ZC_ERR_INPUT, "%s: `tensors` is NULL", core->world->call);
    if (!(self->wholes = calloc(zc_max(count, 1), sizeof *self->wholes)))
        return ZC_NO_MEMORY();
    for (size_t i = 0; i < count; i++) {
        zc_whole_tensor given;
        ZC_TRY(zc_struct_read(&given, sizeof given, (const char *)tensors + i * tensors->size, "zc_whole_tensor"));
        ZC_TRY(check(self, &given));
        int tensor = core->model->tensors[given.tensor].original;
        self->signature = zc_mix(zc_mix(self->signature, (uint64_t)tensor), given.dtype);
        if (given.count)
            self->wholes[self->count++] = (zc_whole){tensor,
                                                     zc_plan_bucket_of(core->plan, tensor),
                                                     core->plan->places[tensor].at,
                                                     given.count,
                                                     given.dtype,
                                                     given.values};
    }
    qsort(self->wholes, self->count, sizeof *self->wholes, compare);
    return ZC_OK;
}

zc_status zc_access_close(zc_access *self, zc_status status) {
    zc_device *device = self->core->world->device;
    status = status == ZC_OK ? zc_access_run(self, NULL, 0) : status;
    free(self->wholes);
    if (!self->staging)
        return status;
    /* On a GPU that is queued, and must not meet the caller's next collective. */
    device->release(device, self->staging, self->staging_bytes);
    return status == ZC_OK ? zc_access_run(self, NULL, 0) : status;
}

size_t zc_access_round_bytes(const zc_access *self) {
    const zc_plan *plan = self->core->plan;
    size_t most = (plan->on_gpu ? GPU_ROUND : CPU_ROUND) / sizeof(float);
    return zc_round_up(zc_max(zc_min(most, (size_t)plan->settings->bucket_limit), (size_t)plan->stage_ranks * ZC_BLOCK),
                       ZC_BLOCK) *
           sizeof(float);
}

zc_status zc_access_begin(zc_access *self, zc_task task, size_t staging_bytes) {
    zc_world *world = self->core->world;
    void *memory = NULL;
    int64_t lacking[2] = {0}; /* one more than a rank, and its bytes */
    ZC_TRY(zc_units_await_update(&self->engine->units));
    /* A GPU's reservation waits for the collectives in flight, and only this wait for them has a deadline. */
    if (staging_bytes && self->core->plan->on_gpu)
        ZC_TRY(zc_access_run(self, NULL, 0));
    if (staging_bytes && world->device->reserve(world->device, staging_bytes, &memory) != ZC_OK)
        lacking[0] = world->place.rank + 1, lacking[1] = (int64_t)staging_bytes;
    self->staging = lacking[0] ? NULL : memory;
    self->staging_bytes = staging_bytes;
    ZC_TRY(zc_call_together(world, task, self->signature,
                            (zc_request){lacking, ZC_COUNT_OF(lacking), .drains = true, zc_record_caller(world)}));
    if (lacking[0])
        return ZC_FAIL(ZC_ERR_MEMORY,
                       "%s: rank %d has no %s for whole tensors to pass through; free some memory, or "
                       "lower zero_optimization.reduce_bucket_size",
                       world->call, (int)lacking[0] - 1, zc_bytes_label((size_t)lacking[1]).text);
    return ZC_OK;
}

zc_part zc_access_part(const zc_access *self, const zc_bucket *bucket) {
    if (self->part == ZC_STORED_WEIGHTS || (self->part == ZC_WEIGHTS && self->core->offloaded & ZC_MASTER_WEIGHTS))
        return ZC_PART_WEIGHTS;
    /* Another stage's buckets have no locations here, and their type must be the same on all ranks. */
    if (self->part == ZC_WEIGHTS && !zc_access_is_here(self, bucket))
        return bucket->trainable ? ZC_PART_MASTERS : ZC_PART_WEIGHTS;
    return self->part == ZC_WEIGHTS ? zc_master_part(bucket) : (zc_part)(ZC_PART_STATE0 + self->part - ZC_FIRST_MOMENT);
}

void zc_access_convert(const zc_access *self, void *out, zc_dtype out_dtype, const void *in, zc_dtype in_dtype,
                       size_t count) {
    zc_device *device = self->core->world->device;
    if (count)
        device->convert(device, device->caller_stream, out, out_dtype, in, in_dtype, count);
}

zc_status zc_access_copy(const zc_access *self, zc_copy copy, bool is_inward) {
    const zc_core *core = self->core;
    const zc_bucket *bucket = &core->plan->buckets[copy.bucket];
    if (!copy.count)
        return ZC_OK;
    if (!bucket->locations[copy.part].arena || zc_plan_tier(core->plan, bucket, copy.part) != ZC_TIER_DEVICE) {
        copy.on_device = true;
        ZC_TRY(core->plan->on_gpu ? zc_access_run(self, NULL, 0) : ZC_OK);
        return zc_ask(core->world, ZC_MESSAGE(COPY, zc_core_address(core, ZC_SWAPPER), &copy, 1, is_inward));
    }
    void *shard = zc_shard_address(&core->context, bucket, copy.part, copy.first);
    zc_dtype dtype = zc_plan_dtype(core->plan, bucket, copy.part);
    if (is_inward)
        zc_access_convert(self, shard, dtype, copy.values, copy.dtype, copy.count);
    else
        zc_access_convert(self, copy.values, copy.dtype, shard, dtype, copy.count);
    return ZC_OK;
}

zc_status zc_access_run(const zc_access *self, const zc_collective *collectives, size_t count) {
    zc_world *world = self->core->world;
    return zc_run_request(
        world, (zc_request){.drains = true, zc_record_caller(world), self->core->context.comm, collectives, count});
}
