/* Reserves the memory that the plan asks for, and gives this rank's shards their first values. */
#include "base/machine.h"
#include "base/numbers.h"
#include "engine/engine.h"
#include "plan/memory.h"

enum { INITIAL_RUN = 4096 };

zc_status zc_arenas_check_fit(const zc_engine *engine) {
    zc_footprint footprint = zc_plan_footprint(engine->plan);
    uint64_t need = 0, limit = (uint64_t)engine->settings.memory_limit, available = zc_available_memory();
    for (int kind = 0; kind < ZC_KIND_COUNT; kind++)
        need += footprint.by_kind[kind];
    int ranks = engine->world->place.local_size, stage = (int)engine->settings.zero_stage;
    if (limit && need > limit)
        return ZC_FAIL(
            ZC_ERR_MEMORY,
            "at stage %d a rank needs %s of memory, but zerocast.memory_limit is %s; `zerocast plan "
            "--memory` says what would fit",
            stage, zc_bytes_label(need).text, zc_bytes_label(limit).text);
    if (need * (uint64_t)ranks > available)
        return ZC_FAIL(
            ZC_ERR_MEMORY,
            "at stage %d the %d ranks of this node need %s of memory, but it has %s available; `zerocast "
            "plan --memory` says what would fit",
            stage, ranks, zc_bytes_label(need * (uint64_t)ranks).text, zc_bytes_label(available).text);
    return ZC_OK;
}

static zc_status reserve_shared(zc_engine *engine, const zc_arena *arena, void **memory) {
    zc_reservation reservation = {.bytes = arena->bytes, .common = arena->sharing == ZC_COMMON};
    ZC_TRY(
        zc_meet(engine->world, ZC_TASK_NEW_ENGINE, arena->bytes, (zc_errand){.reservation = &reservation}));
    *memory = reservation.memory;
    if (reservation.error)
        return ZC_FAIL(
            ZC_ERR_MEMORY, "rank %d cannot have %s of shared memory: %s", reservation.failed_rank,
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

static void initialize_tensor(const zc_engine *engine, int tensor) {
    const zc_rig *rig = &engine->rig;
    const zc_bucket *bucket = zc_rig_bucket_of(rig, tensor);
    zc_slice slice = zc_plan_shard_slice(engine->plan, tensor, rig->comm->rank);
    zc_shard copies[] = {zc_rig_weights(rig, bucket), zc_rig_masters(rig, bucket)};
    for (size_t done = 0; done < slice.count; done += INITIAL_RUN) {
        float values[INITIAL_RUN];
        size_t count = zc_min(INITIAL_RUN, slice.count - done);
        memset(values, 0, count * sizeof values[0]);
        engine->model->initializer(engine->model->initializer_context, tensor, slice.first + done, count,
                                   values);
        for (size_t i = copies[0].data == copies[1].data; i < ZC_COUNT_OF(copies); i++)
            rig->device->convert(rig->device, NULL,
                                 zc_element(copies[i].data, copies[i].dtype, slice.at + done),
                                 copies[i].dtype, values, ZC_F32, count);
    }
}

void zc_arenas_initialize(const zc_engine *engine) {
    for (int tensor = 0; engine->model->initializer && tensor < engine->model->tensor_count; tensor++)
        if (engine->model->tensors[tensor].original == tensor)
            initialize_tensor(engine, tensor);
}
