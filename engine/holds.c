/* The host's side of the param-owner: which units it holds, and which it has been granted. */
#include <stdlib.h>

#include "engine/engine.h"

enum { NONE = -1 };

typedef struct gathered_unit {
    void *granted;
    zc_mark gathered;
    int holds;
    bool lacks_room;
} gathered_unit;

struct zc_holds {
    int *counts; /* of each of the host's units */
    int total;
    /* A joined unit is released only when the host turns elsewhere, since its next part is likely to follow. */
    int lingering;
    gathered_unit units[];
};

zc_status zc_holds_new(zc_engine *engine) {
    zc_holds *holds = engine->holds =
        calloc(1, sizeof *holds + (size_t)engine->plan->unit_count * sizeof(gathered_unit));
    if (!holds)
        return ZC_NO_MEMORY();
    holds->lingering = NONE;
    holds->counts = calloc((size_t)engine->model->unit_count, sizeof *holds->counts);
    return holds->counts ? ZC_OK : ZC_NO_MEMORY();
}

void zc_holds_free(zc_engine *engine) {
    if (engine->holds)
        free(engine->holds->counts);
    free(engine->holds);
}

void zc_engine_take_grant(zc_engine *engine, int unit, void *memory, zc_mark gathered) {
    engine->holds->units[unit].gathered = gathered;
    engine->holds->units[unit].granted = memory;
}

void zc_engine_take_shortage(zc_engine *engine, int unit) {
    engine->holds->units[unit].lacks_room = true;
}

static zc_status give_back(zc_engine *engine, int unit) {
    engine->holds->units[unit].granted = NULL;
    ZC_TRY(zc_follow_host(engine->world));
    return zc_tell(engine->world, ZC_MESSAGE(RELEASE, zc_engine_address(engine, ZC_PARAM_OWNER), (uint64_t)unit));
}

static zc_status end_lingering(zc_engine *engine) {
    int unit = engine->holds->lingering;
    engine->holds->lingering = NONE;
    return unit == NONE ? ZC_OK : give_back(engine, unit);
}

zc_status zc_holds_settle(zc_engine *engine) {
    for (int unit = 0; engine->holds->total; unit++)
        if (engine->holds->counts[unit])
            return ZC_FAIL(ZC_ERR_USAGE, "%s: unit %s is still acquired; release it first", engine->world->call,
                           engine->model->unit_names[unit]);
    return end_lingering(engine);
}

zc_status zc_engine_check_unit(const zc_engine *engine, int unit) {
    if (unit < 0 || unit >= engine->model->unit_count)
        return ZC_FAIL(ZC_ERR_INPUT, "there is no unit %d; the model has %d", unit, engine->model->unit_count);
    return ZC_OK;
}

static zc_status ask_for(zc_engine *engine, int unit, const void *memory) {
    gathered_unit *state = &engine->holds->units[unit];
    state->lacks_room = false;
    ZC_TRY(zc_tell(engine->world, ZC_MESSAGE(ACQUIRE, zc_engine_address(engine, ZC_PARAM_OWNER), (uint64_t)unit,
                                             zc_pointer_arg(memory))));
    while (!state->granted && !state->lacks_room)
        ZC_TRY(zc_await_reply(engine->world));
    return ZC_OK;
}

/* The param-owner releases this memory. */
static zc_status ask_beyond_the_pool(zc_engine *engine, int unit) {
    size_t bytes = engine->plan->units[unit].gathered * zc_dtype_size(engine->settings.dtype);
    void *memory;
    if (engine->rig.device->reserve(engine->rig.device, bytes, &memory) != ZC_OK)
        return ZC_FAIL(ZC_ERR_MEMORY, "rank %d has no %s for one more unit; hold fewer at a time",
                       engine->world->place.rank, zc_bytes_label(bytes).text);
    return ask_for(engine, unit, memory);
}

static zc_status fetch(zc_engine *engine, int unit) {
    zc_holds *holds = engine->holds;
    if (holds->lingering == unit) {
        holds->lingering = NONE;
        return ZC_OK;
    }
    ZC_TRY(end_lingering(engine));
    ZC_TRY(zc_parking_restore_pool(engine));
    ZC_TRY(ask_for(engine, unit, NULL));
    if (holds->units[unit].lacks_room)
        ZC_TRY(ask_beyond_the_pool(engine, unit));
    zc_host_follows(engine->world, holds->units[unit].gathered);
    return ZC_OK;
}

zc_status zc_holds_acquire(zc_engine *engine, int host_unit) {
    ZC_TRY(zc_engine_check_unit(engine, host_unit));
    ZC_TRY(zc_runner_check_unit(engine, host_unit, false));
    ZC_TRY(zc_parking_check_present(engine, ZC_MODEL_WEIGHTS));
    zc_holds *holds = engine->holds;
    int unit = engine->plan->unit_of[host_unit];
    if (engine->plan->units[unit].gathered && holds->units[unit].holds == 0)
        ZC_TRY(fetch(engine, unit));
    holds->units[unit].holds++;
    holds->counts[host_unit]++;
    holds->total++;
    if (!engine->follows_list)
        zc_gauges_note(&engine->world->gauges, "acquired %s", engine->model->unit_names[host_unit]);
    return ZC_OK;
}

zc_status zc_holds_release(zc_engine *engine, int host_unit) {
    ZC_TRY(zc_engine_check_unit(engine, host_unit));
    ZC_TRY(zc_runner_check_unit(engine, host_unit, false));
    zc_holds *holds = engine->holds;
    /* Within a pass, one hold is the engine's own. */
    if (holds->counts[host_unit] <= engine->world->is_in_pass * engine->follows_list)
        return ZC_FAIL(ZC_ERR_USAGE, "zc_release: unit %s is not acquired", engine->model->unit_names[host_unit]);
    int unit = engine->plan->unit_of[host_unit];
    zc_mark_host(engine->world);
    holds->counts[host_unit]--;
    holds->total--;
    if (--holds->units[unit].holds || !engine->plan->units[unit].gathered)
        return ZC_OK;
    if (!engine->plan->units[unit].joined)
        return give_back(engine, unit);
    ZC_TRY(end_lingering(engine));
    holds->lingering = unit;
    return ZC_OK;
}

zc_status zc_acquire(zc_engine *engine, int unit, void *stream) {
    ZC_NEED(engine);
    ZC_RETURN_STREAM_CALL(engine->world, stream, zc_holds_acquire(engine, unit));
}

zc_status zc_release(zc_engine *engine, int unit, void *stream) {
    ZC_NEED(engine);
    ZC_RETURN_STREAM_CALL(engine->world, stream, zc_holds_release(engine, unit));
}

zc_status zc_weights(zc_engine *engine, int tensor, const void **weights) {
    ZC_NEED(engine);
    ZC_NEED(weights);
    ZC_TRY(zc_engine_check_tensor(engine, tensor));
    const zc_tensor_spec *spec = &engine->model->tensors[tensor].spec;
    if (!engine->holds->counts[spec->unit])
        return ZC_FAIL(ZC_ERR_USAGE, "zc_weights: acquire unit %s before reading %s",
                       engine->model->unit_names[spec->unit], spec->name);
    const zc_bucket *bucket = zc_rig_bucket_of(&engine->rig, tensor);
    void *start =
        bucket->resident
            ? zc_element(engine->rig.arenas[ZC_ARENA_RESIDENT], ZC_U8, bucket->homes[ZC_PART_WEIGHTS].at)
            : zc_element(engine->holds->units[bucket->unit].granted, engine->settings.dtype, bucket->gathered_at);
    *weights = zc_element(start, bucket->dtype, engine->plan->places[tensor].at);
    return ZC_OK;
}
