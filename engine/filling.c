#include "engine/filling.h"

#include <stdlib.h>

#include "actors/swapper/swapper.h"

/* Whether each member of a replica group fills only what it owns, and gets the rest from the others. */
static bool is_shared_out(const zc_plan *plan, const zc_bucket *bucket, zc_part part) {
    return bucket->placement->replica_group.size > 1 && zc_plan_tier(plan, bucket, part) == ZC_TIER_DEVICE &&
           zc_plan_tier(plan, bucket, ZC_PART_WEIGHTS) == ZC_TIER_DEVICE;
}

zc_slice zc_filled_slice(const zc_core *core, int tensor, zc_part part) {
    bool is_shared = is_shared_out(core->plan, zc_plan_bucket_of(core->plan, tensor), part);
    return (is_shared ? zc_plan_owned_slice : zc_plan_shard_slice)(core->plan, tensor, core->context.rank);
}

/* Frozen weights are narrowed here, in place, because a device's conversion would change some of their patterns. */
static zc_status store(zc_core *core, zc_copy run) {
    const zc_bucket *bucket = &core->plan->buckets[run.bucket];
    zc_dtype kept = zc_plan_dtype(core->plan, bucket, run.part);
    run.dtype = zc_dtype_is_coded(kept) ? ZC_F32 : kept;
    for (size_t i = 0; run.dtype != ZC_F32 && i < run.count; i++) {
        uint16_t pattern = zc_narrow_pattern(((const float *)run.values)[i], run.dtype);
        memcpy(zc_element(run.values, run.dtype, i), &pattern, sizeof pattern);
    }
    zc_copy copies[] = {run, run};
    copies[1].part = ZC_PART_WEIGHTS;
    return zc_ask(core->world,
                  ZC_MESSAGE(COPY, zc_core_address(core, ZC_SWAPPER), copies, 1 + (run.part == ZC_PART_MASTERS), true));
}

static zc_status fill_piece(zc_core *core, zc_copy piece, const zc_filling *filling) {
    const zc_plan *plan = core->plan;
    const zc_bucket *bucket = &plan->buckets[piece.bucket];
    const int *members = plan->members + bucket->first_member;
    size_t start = zc_shard_start(bucket, core->context.rank) + piece.first;
    bool whole = true;
    for (int i = 0; filling->spared && i < bucket->member_count; i++)
        whole &= !filling->spared[members[i]];
    memset(piece.values, 0, piece.count * sizeof(float));
    for (int i = 0; i < bucket->member_count; i++) {
        zc_slice slice = zc_plan_slice(plan, members[i], start, piece.count);
        float *values = (float *)piece.values + slice.at;
        if (!slice.count || (!whole && filling->spared[members[i]]))
            continue;
        if (filling->source)
            ZC_TRY(filling->source(filling->context, members[i], piece.part, slice.first, slice.count, values));
        if (!whole)
            ZC_TRY(
                store(core, (zc_copy){piece.bucket, piece.part, piece.first + slice.at, slice.count, values, ZC_F32}));
    }
    return whole ? store(core, piece) : ZC_OK;
}

zc_status zc_fill_bucket(zc_core *core, int bucket, zc_part part, zc_filling filling) {
    const zc_bucket *its = &core->plan->buckets[bucket];
    bool is_shared = is_shared_out(core->plan, its, part);
    size_t first = is_shared ? zc_owned_start(its, core->context.rank) : 0,
           end = is_shared ? first + its->owned : its->shard;
    size_t piece = zc_min(core->plan->piece, end - first);
    float *values = malloc(piece * sizeof *values);
    zc_status status = values ? ZC_OK : ZC_NO_MEMORY();
    for (; status == ZC_OK && first < end; first += piece)
        status = fill_piece(core, (zc_copy){bucket, part, first, zc_min(piece, end - first), values, ZC_F32}, &filling);
    free(values);
    return status;
}

static zc_status initialize(void *context, int tensor, zc_part part, size_t first, size_t count, float *values) {
    const zc_core *core = context;
    zc_slicing slicing = zc_plan_slicing(core->plan, tensor);
    (void)part;
    for (size_t done = 0, length; done < count; done += length) {
        zc_sliced_run run = zc_run_at_local(&slicing, core->context.rank % slicing.parts, first + done);
        length = zc_min(run.count, count - done);
        core->model->initializer(core->model->initializer_context, tensor, run.global, length, values + done);
    }
    return ZC_OK;
}

/* Writing the empty state tries the drive out, and spares the first step a file's slow first writes. */
zc_status zc_fill_initial_values(zc_core *core) {
    const zc_plan *plan = core->plan;
    for (int i = 0; i < plan->bucket_count; i++) {
        const zc_bucket *bucket = &plan->buckets[i];
        if (!bucket->primary)
            continue;
        if (core->model->initializer)
            ZC_TRY(zc_fill_bucket(core, i, zc_master_part(bucket), (zc_filling){initialize, core}));
        for (zc_part part = ZC_PART_STATE0; part < ZC_PART_SUMS; part++)
            if (zc_plan_tier(plan, bucket, part) == ZC_TIER_DISK && !core->settings.offload_optimizer.fast_init)
                ZC_TRY(zc_fill_bucket(core, i, part, (zc_filling){0}));
    }
    return ZC_OK;
}

zc_status zc_fill_copies(zc_engine *engine, zc_task task, bool with_state) {
    const zc_core *core = &engine->core;
    const zc_context *context = &core->context;
    ZC_TRY(zc_call_together(core->world, task, 0, (zc_request){0}));
    for (const zc_bucket *bucket = core->plan->buckets; bucket < core->plan->buckets + core->plan->bucket_count;
         bucket++) {
        zc_collective gathers[ZC_PART_COUNT];
        size_t count = 0;
        for (zc_part part = 0; bucket->primary && part < (with_state ? ZC_PART_SUMS : ZC_PART_STATE0); part++)
            if (bucket->locations[part].arena &&
                is_shared_out(core->plan, bucket, part == ZC_PART_WEIGHTS ? zc_master_part(bucket) : part))
                gathers[count++] = zc_all_gather_in_place(
                    context, bucket->placement->replica_group, zc_shard_address(context, bucket, part, 0),
                    zc_bytes_of(zc_plan_dtype(core->plan, bucket, part), bucket->owned), ZC_U8);
        if (count)
            ZC_TRY(zc_run_request(core->world, (zc_request){.comm = context->comm, gathers, count}));
    }
    return zc_units_publish(&engine->units, ZC_CHANGED_ALL, 0);
}
