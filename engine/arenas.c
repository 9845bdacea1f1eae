/* Reserves the memory that the plan asks for, and gives this rank's shards their first values. */
#include <stdlib.h>

#include "base/numbers.h"
#include "engine/engine.h"
#include "plan/memory.h"

enum { INITIAL_RUN = 1 << 16 };

static uint64_t bytes_of(const zc_plan *plan) {
    return zc_plan_footprint(plan).by_tier[ZC_TIER_DEVICE];
}

/* Ends the last error with the lowest stage that would fit in `room`. */
static zc_status advise(const zc_engine *engine, uint64_t room) {
    zc_settings settings = engine->settings;
    zc_plan *plan;
    while (++settings.zero_stage <= 3 &&
           zc_plan_new(&settings, engine->model, engine->plan->ranks, engine->plan->one_memory, &plan) == ZC_OK) {
        uint64_t need = bytes_of(plan);
        zc_plan_destroy(&plan);
        if (need <= room)
            return ZC_FAIL(ZC_ERR_MEMORY, "%s; zero_optimization.stage = %d would fit, at %s a rank", zc_last_error(),
                           (int)settings.zero_stage, zc_bytes_label(need).text);
    }
    return ZC_FAIL(ZC_ERR_MEMORY, "%s; no stage fits, and `zerocast plan --memory` says what would", zc_last_error());
}

zc_status zc_arenas_check_fit(const zc_engine *engine) {
    zc_device *device = engine->rig.device;
    uint64_t need = bytes_of(engine->plan), limit = (uint64_t)engine->settings.memory_limit;
    uint64_t sharers = device->host_stream ? 1 : (uint64_t)engine->world->place.local_size;
    uint64_t available = device->available(device), room = zc_min(limit ? limit : UINT64_MAX, available / sharers);
    int stage = (int)engine->settings.zero_stage;
    if (need <= room)
        return ZC_OK;
    if (limit && need > limit)
        zc_set_error("at stage %d a rank needs %s of memory, but zerocast.memory_limit is %s", stage,
                     zc_bytes_label(need).text, zc_bytes_label(limit).text);
    else if (device->host_stream)
        zc_set_error("at stage %d a rank needs %s of device memory, but GPU %d has %s free", stage,
                     zc_bytes_label(need).text, device->index, zc_bytes_label(available).text);
    else
        zc_set_error("at stage %d the %d ranks of this node need %s of memory, but it has %s available", stage,
                     (int)sharers, zc_bytes_label(need * sharers).text, zc_bytes_label(available).text);
    return advise(engine, room);
}

static zc_status reserve_shared(zc_engine *engine, const zc_arena *arena, void **memory) {
    zc_reservation reservation = {.bytes = arena->bytes, .common = arena->sharing == ZC_COMMON};
    ZC_TRY(zc_meet(engine->world, ZC_TASK_NEW_ENGINE, arena->bytes, (zc_errand){.reservation = &reservation}));
    *memory = reservation.memory;
    if (reservation.error)
        return ZC_FAIL(ZC_ERR_MEMORY, "rank %d cannot have %s of shared memory: %s", reservation.failed_rank,
                       zc_bytes_label(arena->bytes * (reservation.common ? 1 : (size_t)engine->plan->ranks)).text,
                       strerror(reservation.error));
    return ZC_OK;
}

zc_status zc_arenas_reserve(zc_engine *engine) {
    const zc_arena *arenas = engine->plan->arenas;
    zc_rig *rig = &engine->rig;
    for (int i = 0; i < ZC_ARENA_COUNT; i++)
        if (arenas[i].bytes && arenas[i].sharing != ZC_PRIVATE)
            ZC_TRY(reserve_shared(engine, &arenas[i], &rig->arenas[i]));
    for (int i = 0; i < ZC_ARENA_COUNT; i++)
        if (arenas[i].bytes && arenas[i].sharing == ZC_PRIVATE)
            ZC_TRY(rig->device->reserve(rig->device, arenas[i].bytes, &rig->arenas[i]));
    return ZC_OK;
}

void zc_arenas_release(zc_engine *engine) {
    zc_rig *rig = &engine->rig;
    for (int i = 0; i < ZC_ARENA_COUNT; i++) {
        if (rig->arenas[i] && engine->plan->arenas[i].sharing == ZC_PRIVATE)
            rig->device->release(rig->device, rig->arenas[i], engine->plan->arenas[i].bytes);
        else if (rig->arenas[i])
            rig->comm->release(rig->comm, rig->arenas[i]);
    }
}

static void initialize_tensor(const zc_engine *engine, int tensor, float *values) {
    const zc_rig *rig = &engine->rig;
    const zc_bucket *bucket = zc_rig_bucket_of(rig, tensor);
    zc_slice slice = zc_plan_shard_slice(engine->plan, tensor, rig->comm->rank);
    zc_shard copies[] = {zc_rig_weights(rig, bucket), zc_rig_masters(rig, bucket)};
    for (size_t done = 0; done < slice.count; done += INITIAL_RUN) {

        size_t count = zc_min(INITIAL_RUN, slice.count - done);
        memset(values, 0, count * sizeof values[0]);
        engine->model->initializer(engine->model->initializer_context, tensor, slice.first + done, count, values);
        for (size_t i = copies[0].data == copies[1].data; i < ZC_COUNT_OF(copies); i++)
            rig->device->convert(rig->device, rig->stream, zc_element(copies[i].data, copies[i].dtype, slice.at + done),
                                 copies[i].dtype, values, ZC_F32, count);
        zc_queue_await(rig->stream->queue, zc_queue_position(rig->stream->queue));
    }
}

zc_status zc_arenas_initialize(const zc_engine *engine) {
    float *values = malloc(INITIAL_RUN * sizeof *values);
    if (!values)
        return ZC_NO_MEMORY();
    for (int tensor = 0; engine->model->initializer && tensor < engine->model->tensor_count; tensor++)
        if (engine->model->tensors[tensor].original == tensor)
            initialize_tensor(engine, tensor, values);
    free(values);
    return ZC_OK;
}
