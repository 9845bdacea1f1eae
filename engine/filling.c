/* Gives this rank's shards new values, which the host's thread makes and the optimizer stores. */
#include <stdlib.h>

#include "engine/engine.h"

/* Frozen weights are narrowed here, in place, because a device's conversion would change some of their patterns. */
static zc_status store(zc_engine *engine, zc_copy run) {
    const zc_bucket *bucket = &engine->plan->buckets[run.bucket];
    run.dtype = zc_plan_dtype(engine->plan, bucket, run.part);
    for (size_t i = 0; run.dtype != ZC_F32 && i < run.count; i++) {
        uint16_t pattern = zc_narrow_pattern(((const float *)run.values)[i], run.dtype);
        memcpy(zc_element(run.values, run.dtype, i), &pattern, sizeof pattern);
    }
    return zc_ask(engine->world, ZC_MESSAGE(STORE, zc_engine_address(engine, ZC_OPTIMIZER), zc_pointer_arg(&run)));
}

static zc_status fill_piece(zc_engine *engine, zc_copy piece, const zc_filling *filling) {
    const zc_plan *plan = engine->plan;
    const zc_bucket *bucket = &plan->buckets[piece.bucket];
    const int *members = plan->members + bucket->first_member;
    size_t start = (size_t)engine->rig.shard * bucket->shard + piece.first;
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
            ZC_TRY(store(engine,
                         (zc_copy){piece.bucket, piece.part, piece.first + slice.at, slice.count, values, ZC_F32}));
    }
    return whole ? store(engine, piece) : ZC_OK;
}

zc_status zc_fill_bucket(zc_engine *engine, int bucket, zc_part part, zc_filling filling) {
    size_t shard = engine->plan->buckets[bucket].shard, piece = zc_min(engine->plan->piece, shard);
    float *values = malloc(piece * sizeof *values);
    zc_status status = values ? ZC_OK : ZC_NO_MEMORY();
    for (size_t first = 0; status == ZC_OK && first < shard; first += piece)
        status =
            fill_piece(engine, (zc_copy){bucket, part, first, zc_min(piece, shard - first), values, ZC_F32}, &filling);
    free(values);
    return status;
}

static zc_status initialize(void *context, int tensor, zc_part part, size_t first, size_t count, float *values) {
    const zc_model *model = context;
    (void)part;
    model->initializer(model->initializer_context, tensor, first, count, values);
    return ZC_OK;
}

/* Writing the empty state tries the drive out, and spares the first step a file's slow first writes. */
zc_status zc_fill_initial_values(zc_engine *engine) {
    const zc_plan *plan = engine->plan;
    for (int i = 0; i < plan->bucket_count; i++) {
        const zc_bucket *bucket = &plan->buckets[i];
        if (!bucket->primary)
            continue;
        if (engine->model->initializer)
            ZC_TRY(zc_fill_bucket(engine, i, zc_master_part(bucket), (zc_filling){initialize, engine->model}));
        for (zc_part part = ZC_PART_STATE0; part < ZC_PART_SUMS; part++)
            if (zc_plan_tier(plan, bucket, part) == ZC_TIER_DISK && !engine->settings.offload_optimizer.fast_init)
                ZC_TRY(zc_fill_bucket(engine, i, part, (zc_filling){0}));
    }
    return ZC_OK;
}
