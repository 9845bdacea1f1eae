#include "engine/arenas.h"

#include "base/machine.h"
#include "base/numbers.h"
#include "engine/disks.h"
#include "plan/assignments.h"
#include "plan/memory.h"

static uint64_t bytes_of(const zc_plan *plan) {
    return zc_plan_footprint(plan).by_tier[ZC_TIER_DEVICE] + plan->activations;
}

/* Ends the last error with the lowest stage that would fit in `room`. */
static zc_status advise(const zc_core *core, zc_site site, uint64_t room) {
    zc_settings settings = core->settings;
    zc_plan *plan;
    site.rank = -1;
    while (++settings.zero_stage <= 3 && zc_plan_new(&settings, core->model, site, &plan) == ZC_OK) {
        uint64_t need = bytes_of(plan);
        zc_plan_destroy(&plan);
        if (need <= room)
            return ZC_FAIL(ZC_ERR_MEMORY, "%s; zero_optimization.stage = %d would fit, at %s a rank", zc_last_error(),
                           (int)settings.zero_stage, zc_bytes_label(need).text);
    }
    return ZC_FAIL(ZC_ERR_MEMORY, "%s; no stage fits, and `zerocast plan --memory` says what would", zc_last_error());
}

zc_status zc_arenas_check_fit(const zc_core *core, zc_site site, uint64_t host_room) {
    zc_device *device = core->world->device;
    uint64_t need = bytes_of(core->plan), limit = (uint64_t)core->settings.memory_limit;
    uint64_t ranks = (uint64_t)core->world->place.local_size, ranks_on_device = site.on_gpu ? 1 : ranks;
    uint64_t available = site.room * ranks_on_device, room = zc_min(limit ? limit : UINT64_MAX, site.room);
    uint64_t on_host = zc_plan_footprint(core->plan).by_tier[ZC_TIER_HOST];
    if (on_host > host_room)
        return ZC_FAIL(ZC_ERR_MEMORY,
                       "the %d ranks of this node offload %s to host memory, but it has %s available; offload to nvme",
                       (int)ranks, zc_bytes_label(on_host * ranks).text, zc_bytes_label(host_room * ranks).text);
    int stage = (int)core->settings.zero_stage;
    if (need <= room)
        return ZC_OK;
    if (limit && need > limit)
        zc_set_error("at stage %d a rank needs %s of memory (%llu bytes), but zerocast.memory_limit is %s", stage,
                     zc_bytes_label(need).text, (unsigned long long)need, zc_bytes_label(limit).text);
    else if (device->caller_stream)
        zc_set_error("at stage %d a rank needs %s of device memory, but GPU %d has %s free", stage,
                     zc_bytes_label(need).text, device->index, zc_bytes_label(available).text);
    else
        zc_set_error("at stage %d the %d ranks of this node need %s of memory, but it has %s available", stage,
                     (int)ranks_on_device, zc_bytes_label(need * ranks_on_device).text, zc_bytes_label(available).text);
    if (core->plan->activations)
        zc_set_error("%s; of that, the schedule keeps %s of activations on pipeline stage %d, which zerocast.recompute "
                     "can lower",
                     zc_last_error(), zc_bytes_label(core->plan->activations).text, core->plan->pipe_stage);
    uint64_t whole;
    const zc_assignment *largest = zc_plan_largest_assignment(core->plan, &whole);
    if (largest && (whole > room || need <= room + 2 * whole))
        zc_set_error("%s; the optimizer takes %s whole, for which its owner needs %s (%llu bytes)", zc_last_error(),
                     core->model->tensors[largest->tensor].spec.name, zc_bytes_label(whole).text,
                     (unsigned long long)whole);
    return advise(core, site, room);
}

static zc_status reserve_shared(zc_core *core, const zc_arena *arena, void **memory) {
    zc_reservation reservation = {.bytes = arena->bytes,
                                  .group_size =
                                      arena->sharing == ZC_COMMON ? core->plan->placements[0].shard_group.size : 1};
    ZC_TRY(zc_call_together(core->world, ZC_TASK_NEW_ENGINE, 0, (zc_request){.reservation = &reservation}));
    *memory = reservation.memory;
    if (reservation.error)
        return ZC_FAIL(
            ZC_ERR_MEMORY, "rank %d cannot have %s of shared memory: %s", reservation.failed_rank,
            zc_bytes_label(arena->bytes * (size_t)(core->world->place.world_size / reservation.group_size)).text,
            strerror(reservation.error));
    return ZC_OK;
}

/* Copies to a GPU from a staging buffer must not hold up the stream, whatever the config says. */
static bool is_pinned(const zc_plan *plan, zc_arena_id id) {
    return plan->arenas[id].tier == ZC_TIER_HOST && (plan->arenas[id].pinned || id >= ZC_ARENA_HOST_STAGING);
}

/* A caller without an initializer has the weights in memory of its own until it has written them. With these arenas
 * on top, that would be a CPU rank's peak. */
static bool starts_vacant(const zc_core *core, zc_arena_id id) {
    return !core->plan->on_gpu && !core->model->initializer && (id == ZC_ARENA_STATE || id == ZC_ARENA_SUMS);
}

static zc_status reserve_private(zc_core *core, zc_arena_id id) {
    const zc_arena *arena = &core->plan->arenas[id];
    const zc_settings *settings = &core->settings;
    zc_context *context = &core->context;
    if (starts_vacant(core, id)) {
        core->has_vacant_arenas = true;
        return zc_pages_reserve_vacant(arena->bytes, &context->arenas[id]);
    }
    if (arena->tier == ZC_TIER_DEVICE)
        return context->device->reserve(context->device, arena->bytes, &context->arenas[id]);
    if (arena->tier == ZC_TIER_DISK) {
        const zc_offload_settings *offload =
            id == ZC_ARENA_DISK_STATE ? &settings->offload_optimizer : &settings->offload_param;
        return zc_disks_open_volume(core, &offload->folders, arena->bytes, arena->pieces, &core->volumes[id]);
    }
    void *memory;
    ZC_TRY(zc_pages_reserve(arena->bytes, &memory));
    zc_status status = is_pinned(core->plan, id) ? context->device->pin(context->device, memory, arena->bytes) : ZC_OK;
    if (status == ZC_OK)
        context->arenas[id] = memory;
    else
        zc_pages_release(memory, arena->bytes);
    return status;
}

/* All ranks come here, also those of a pipeline stage whose units are too small for one. */
static zc_status open_window(zc_core *core) {
    zc_context *context = &core->context;
    context->window =
        (zc_window){zc_group_on(context, core->plan->window_group), core->plan->arenas[ZC_ARENA_WINDOW].bytes};
    return zc_call_together(core->world, ZC_TASK_NEW_ENGINE, 0, (zc_request){.new_window = &context->window});
}

zc_status zc_arenas_reserve(zc_core *core) {
    const zc_arena *arenas = core->plan->arenas;
    ZC_TRY(core->plan->window_group.size ? open_window(core) : ZC_OK);
    for (zc_arena_id i = 0; i < ZC_ARENA_COUNT; i++)
        if (arenas[i].sharing != ZC_PRIVATE)
            ZC_TRY(reserve_shared(core, &arenas[i], &core->context.arenas[i]));
    for (zc_arena_id i = 0; i < ZC_ARENA_COUNT; i++)
        if (arenas[i].bytes && arenas[i].sharing == ZC_PRIVATE && i != ZC_ARENA_WINDOW)
            ZC_TRY(reserve_private(core, i));
    return ZC_OK;
}

zc_status zc_arenas_populate(zc_core *core) {
    if (!core->has_vacant_arenas || core->offloaded)
        return ZC_OK;
    for (zc_arena_id i = 0; i < ZC_ARENA_COUNT; i++) {
        size_t bytes = core->plan->arenas[i].bytes;
        if (bytes && starts_vacant(core, i) && !zc_pages_populate(core->context.arenas[i], bytes))
            return ZC_FAIL(ZC_ERR_MEMORY, "the system refused rank %d %s for gradients or the optimizer's state",
                           core->context.rank, zc_bytes_label(bytes).text);
    }
    core->has_vacant_arenas = false;
    return ZC_OK;
}

void zc_arenas_release(zc_core *core) {
    zc_context *context = &core->context;
    if (context->window.bytes) {
        context->comm->close_window(context->comm, context->streams.collectives, &context->window);
        zc_stream_drain(context->streams.collectives);
    }
    for (zc_arena_id i = 0; i < ZC_ARENA_COUNT; i++) {
        zc_volume_close(&core->volumes[i]);
        if (!context->arenas[i])
            continue;
        const zc_arena *arena = &core->plan->arenas[i];
        if (is_pinned(core->plan, i)) {
            context->device->unpin(context->device, context->arenas[i]);
            zc_stream_drain(context->streams.collectives);
        }
        if (arena->sharing != ZC_PRIVATE)
            context->comm->release(context->comm, context->arenas[i]);
        else if (arena->tier == ZC_TIER_HOST)
            zc_pages_release(context->arenas[i], arena->bytes);
        else
            context->device->release(context->device, context->arenas[i], arena->bytes);
    }
}

void zc_arena_drop(zc_core *core, zc_arena_id id) {
    core->world->device->release(core->world->device, core->context.arenas[id], core->plan->arenas[id].bytes);
    core->context.arenas[id] = NULL;
}

zc_status zc_arena_restore(zc_core *core, zc_arena_id id) {
    void **arena = &core->context.arenas[id];
    return *arena ? ZC_OK : core->world->device->reserve(core->world->device, core->plan->arenas[id].bytes, arena);
}
