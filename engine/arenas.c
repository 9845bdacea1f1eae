/* Reserves the memory and the disk space that the plan asks for. */

#include "base/machine.h"
#include "base/numbers.h"
#include "engine/engine.h"
#include "plan/memory.h"

static uint64_t bytes_of(const zc_plan *plan) {
    return zc_plan_footprint(plan).by_tier[ZC_TIER_DEVICE] + plan->activations;
}

/* Ends the last error with the lowest stage that would fit in `room`. */
static zc_status advise(const zc_engine *engine, zc_site site, uint64_t room) {
    zc_settings settings = engine->settings;
    zc_plan *plan;
    site.rank = -1;
    while (++settings.zero_stage <= 3 && zc_plan_new(&settings, engine->model, site, &plan) == ZC_OK) {
        uint64_t need = bytes_of(plan);
        zc_plan_destroy(&plan);
        if (need <= room)
            return ZC_FAIL(ZC_ERR_MEMORY, "%s; zero_optimization.stage = %d would fit, at %s a rank", zc_last_error(),
                           (int)settings.zero_stage, zc_bytes_label(need).text);
    }
    return ZC_FAIL(ZC_ERR_MEMORY, "%s; no stage fits, and `zerocast plan --memory` says what would", zc_last_error());
}

zc_status zc_arenas_check_fit(const zc_engine *engine, zc_site site, uint64_t host_room) {
    zc_device *device = engine->rig.device;
    uint64_t need = bytes_of(engine->plan), limit = (uint64_t)engine->settings.memory_limit;
    uint64_t ranks = (uint64_t)engine->world->place.local_size, sharers = site.on_gpu ? 1 : ranks;
    uint64_t available = site.room * sharers, room = zc_min(limit ? limit : UINT64_MAX, site.room);
    uint64_t on_host = zc_plan_footprint(engine->plan).by_tier[ZC_TIER_HOST];
    if (on_host > host_room)
        return ZC_FAIL(ZC_ERR_MEMORY,
                       "the %d ranks of this node offload %s to host memory, but it has %s available; offload to nvme",
                       (int)ranks, zc_bytes_label(on_host * ranks).text, zc_bytes_label(host_room * ranks).text);
    int stage = (int)engine->settings.zero_stage;
    if (need <= room)
        return ZC_OK;
    if (limit && need > limit)
        zc_set_error("at stage %d a rank needs %s of memory (%llu bytes), but zerocast.memory_limit is %s", stage,
                     zc_bytes_label(need).text, (unsigned long long)need, zc_bytes_label(limit).text);
    else if (device->host_stream)
        zc_set_error("at stage %d a rank needs %s of device memory, but GPU %d has %s free", stage,
                     zc_bytes_label(need).text, device->index, zc_bytes_label(available).text);
    else
        zc_set_error("at stage %d the %d ranks of this node need %s of memory, but it has %s available", stage,
                     (int)sharers, zc_bytes_label(need * sharers).text, zc_bytes_label(available).text);
    if (engine->plan->activations)
        zc_set_error("%s; of that, the schedule keeps %s of activations on pipeline stage %d, which zerocast.recompute "
                     "can lower",
                     zc_last_error(), zc_bytes_label(engine->plan->activations).text, engine->plan->pipe_stage);
    return advise(engine, site, room);
}

static zc_status reserve_shared(zc_engine *engine, const zc_arena *arena, void **memory) {
    zc_reservation reservation = {.bytes = arena->bytes,
                                  .sharers = arena->sharing == ZC_COMMON ? engine->plan->ranks : 1};
    ZC_TRY(zc_meet(engine->world, ZC_TASK_NEW_ENGINE, 0, (zc_errand){.reservation = &reservation}));
    *memory = reservation.memory;
    if (reservation.error)
        return ZC_FAIL(
            ZC_ERR_MEMORY, "rank %d cannot have %s of shared memory: %s", reservation.failed_rank,
            zc_bytes_label(arena->bytes * (size_t)(engine->world->place.world_size / reservation.sharers)).text,
            strerror(reservation.error));
    return ZC_OK;
}

/* Copies to a GPU from a lane must not hold up the stream, whatever the config says. */
static bool is_pinned(const zc_plan *plan, zc_arena_id id) {
    return plan->arenas[id].tier == ZC_TIER_HOST && (plan->arenas[id].pinned || id >= ZC_ARENA_LANES);
}

static zc_status reserve_private(zc_engine *engine, zc_arena_id id) {
    const zc_arena *arena = &engine->plan->arenas[id];
    const zc_settings *settings = &engine->settings;
    zc_rig *rig = &engine->rig;
    if (arena->tier == ZC_TIER_DEVICE)
        return rig->device->reserve(rig->device, arena->bytes, &rig->arenas[id]);
    if (arena->tier == ZC_TIER_DISK) {
        const zc_offload_settings *offload =
            id == ZC_ARENA_DISK_STATE ? &settings->offload_optimizer : &settings->offload_param;
        return zc_disks_open_volume(engine, &offload->folders, arena->bytes, arena->pieces, &rig->volumes[id]);
    }
    void *memory;
    ZC_TRY(zc_pages_reserve(arena->bytes, &memory));
    zc_status status = is_pinned(engine->plan, id) ? rig->device->pin(rig->device, memory, arena->bytes) : ZC_OK;
    if (status == ZC_OK)
        rig->arenas[id] = memory;
    else
        zc_pages_release(memory, arena->bytes);
    return status;
}

zc_status zc_arenas_reserve(zc_engine *engine) {
    const zc_arena *arenas = engine->plan->arenas;
    bool swaps = false;
    for (zc_arena_id i = 0; i < ZC_ARENA_COUNT; i++)
        if (arenas[i].sharing != ZC_PRIVATE)
            ZC_TRY(reserve_shared(engine, &arenas[i], &engine->rig.arenas[i]));
    for (zc_arena_id i = 0; i < ZC_ARENA_COUNT; i++) {
        if (arenas[i].bytes && arenas[i].sharing == ZC_PRIVATE)
            ZC_TRY(reserve_private(engine, i));
        swaps |= arenas[i].bytes && arenas[i].tier == ZC_TIER_DISK;
    }
    return swaps ? zc_disks_start(engine) : ZC_OK;
}

void zc_arenas_release(zc_engine *engine) {
    zc_rig *rig = &engine->rig;
    for (zc_arena_id i = 0; i < ZC_ARENA_COUNT; i++) {
        zc_volume_close(&rig->volumes[i]);
        if (!rig->arenas[i])
            continue;
        const zc_arena *arena = &engine->plan->arenas[i];
        if (is_pinned(engine->plan, i)) {
            rig->device->unpin(rig->device, rig->arenas[i]);
            zc_stream_drain(rig->stream);
        }
        if (arena->sharing != ZC_PRIVATE)
            rig->comm->release(rig->comm, rig->arenas[i]);
        else if (arena->tier == ZC_TIER_HOST)
            zc_pages_release(rig->arenas[i], arena->bytes);
        else
            rig->device->release(rig->device, rig->arenas[i], arena->bytes);
    }
}
