/* Lends an engine's memory to the host between phases. A GPU's arenas are freed, and reserved anew; a CPU's keep their
 * addresses and lose their pages. */
#include <stdio.h>
#include <stdlib.h>

#include "base/machine.h"
#include "engine/engine.h"

enum { LARGEST_PAGE = 64 << 10 };

static const unsigned kind_of[ZC_ARENA_COUNT] = {[ZC_ARENA_RESIDENT] = ZC_MODEL_WEIGHTS,
                                                 [ZC_ARENA_SHARDS] = ZC_MODEL_WEIGHTS,
                                                 [ZC_ARENA_MASTERS] = ZC_MASTER_WEIGHTS,
                                                 [ZC_ARENA_STATE] = ZC_OPTIMIZER_STATES,
                                                 [ZC_ARENA_SUMS] = ZC_GRADIENTS,
                                                 [ZC_ARENA_LOCAL_SUMS] = ZC_GRADIENTS,
                                                 [ZC_ARENA_BUCKETS] = ZC_GRADIENT_BUFFERS,
                                                 [ZC_ARENA_SECOND_COPY] = ZC_MODEL_WEIGHTS,
                                                 [ZC_ARENA_RESIDUALS] = ZC_OPTIMIZER_STATES};

zc_status zc_parking_check_present(const zc_engine *engine, unsigned kinds) {
    static const char *const names[] = {"optimizer's state", "master weights", "model's weights", "gradients",
                                        "gradient buffers"};
    if (engine->parked & kinds)
        return ZC_FAIL(ZC_ERR_USAGE, "%s needs the %s, which offload_states has taken away; call reload_states first",
                       engine->world->call, names[__builtin_ctz(engine->parked & kinds)]);
    return ZC_OK;
}

static void drop_arena(zc_engine *engine, zc_arena_id id) {
    engine->rig.device->release(engine->rig.device, engine->rig.arenas[id], engine->plan->arenas[id].bytes);
    engine->rig.arenas[id] = NULL;
}

static zc_status restore_arena(zc_engine *engine, zc_arena_id id) {
    zc_rig *rig = &engine->rig;
    return rig->arenas[id] ? ZC_OK
                           : rig->device->reserve(rig->device, engine->plan->arenas[id].bytes, &rig->arenas[id]);
}

static zc_status empty_pool(zc_engine *engine) {
    ZC_TRY(zc_holds_settle(engine));
    zc_runner_free(engine);
    if (!engine->rig.arenas[ZC_ARENA_GATHERED])
        return ZC_OK;
    ZC_TRY(zc_ask(engine->world, ZC_MESSAGE(EMPTY_POOL, zc_engine_address(engine, ZC_PARAM_OWNER), 0)));
    drop_arena(engine, ZC_ARENA_GATHERED);
    zc_stream_drain(engine->rig.stream);
    return ZC_OK;
}

zc_status zc_parking_restore_pool(zc_engine *engine) {
    return restore_arena(engine, ZC_ARENA_GATHERED);
}

static void free_parcel(const zc_engine *engine, zc_parcel *parcel) {
    if (parcel->pinned) {
        engine->rig.device->unpin(engine->rig.device, parcel->copy);
        zc_stream_drain(engine->rig.stream);
    }
    zc_pages_release(parcel->copy, parcel->bytes);
    zc_volume_close(&parcel->volume);
    *parcel = (zc_parcel){0};
}

void zc_parking_tidy(zc_engine *engine) {
    for (zc_arena_id id = 0; id < ZC_ARENA_COUNT; id++)
        if (engine->parcels[id].bytes && !(kind_of[id] & engine->parked))
            free_parcel(engine, &engine->parcels[id]);
}

void zc_parking_count(const zc_engine *engine, zc_memory *memory) {
    for (zc_arena_id id = 0; id < ZC_ARENA_COUNT; id++) {
        const zc_parcel *parcel = &engine->parcels[id];
        if (kind_of[id] & engine->parked && parcel->kept)
            *(parcel->volume.file_count ? &memory->on_disk : &memory->on_host) += parcel->bytes;
    }
}

void zc_parking_shift(const zc_engine *engine, zc_tiers *const *kinds) {
    for (zc_arena_id id = 0; id < ZC_ARENA_COUNT; id++) {
        const zc_parcel *parcel = &engine->parcels[id];
        zc_tiers *tiers = kinds[engine->plan->arenas[id].kind];
        if (!(kind_of[id] & engine->parked))
            continue;
        tiers->device -= zc_min(tiers->device, parcel->bytes);
        *(parcel->volume.file_count ? &tiers->disk : &tiers->host) += parcel->kept ? parcel->bytes : 0;
    }
}

/* /tmp is often memory itself. */
static const zc_folders *choose_folders(const zc_settings *settings, zc_folders *temporary) {
    const char *folder = getenv("TMPDIR");
    if (settings->offload_optimizer.folders.count || settings->offload_param.folders.count)
        return settings->offload_optimizer.folders.count ? &settings->offload_optimizer.folders
                                                         : &settings->offload_param.folders;
    temporary->count = 1;
    snprintf(temporary->names, sizeof temporary->names, "%s", folder && *folder ? folder : "/var/tmp");
    return temporary;
}

static zc_status pack(zc_engine *engine, zc_arena_id id, const zc_offload_options *options, bool kept) {
    const zc_arena *arena = &engine->plan->arenas[id];
    size_t begin = 0, end = arena->bytes, ranks = (size_t)engine->plan->ranks, rank = (size_t)engine->rig.shard;
    if (arena->sharing == ZC_COMMON) {
        size_t part = zc_round_up((end + ranks - 1) / ranks, LARGEST_PAGE);
        begin = zc_min(end, part * rank);
        end = zc_min(end, begin + part);
    }
    if (begin == end)
        return ZC_OK;
    zc_parcel *parcel = &engine->parcels[id];
    *parcel = (zc_parcel){.memory = (char *)engine->rig.arenas[id] + begin, .bytes = end - begin, .kept = kept};
    bool on_gpu = engine->plan->on_gpu;
    if (kept && on_gpu)
        ZC_TRY(zc_pages_reserve(parcel->bytes, (void **)&parcel->copy));
    if (kept && (!on_gpu || options->to_disk)) {
        zc_folders temporary;
        ZC_TRY(zc_disks_start(engine));
        return zc_disks_open_volume(engine, choose_folders(&engine->settings, &temporary),
                                    zc_round_up(parcel->bytes, ZC_SECTOR), parcel->bytes / ZC_PARKED_PIECE + 1,
                                    &parcel->volume);
    }
    if (parcel->copy && options->pin_memory) {
        ZC_TRY(engine->rig.device->pin(engine->rig.device, parcel->copy, parcel->bytes));
        parcel->pinned = true;
    }
    return ZC_OK;
}

static zc_status pack_all(zc_engine *engine, unsigned kinds, const zc_offload_options *options, bool has_gradients) {
    for (zc_arena_id id = 0; id < ZC_ARENA_COUNT; id++)
        if (kind_of[id] & kinds)
            ZC_TRY(pack(engine, id, options, kind_of[id] == ZC_GRADIENTS ? has_gradients : id != ZC_ARENA_BUCKETS));
    return ZC_OK;
}

static zc_status hand_over(zc_engine *engine, unsigned kinds, bool back, bool awaited) {
    uint64_t arenas = 0;
    for (zc_arena_id id = 0; id < ZC_ARENA_COUNT; id++)
        arenas |= (uint64_t)(kind_of[id] & kinds && engine->parcels[id].bytes) << id;
    return zc_ask(engine->world, ZC_MESSAGE(PARK, zc_engine_address(engine, ZC_SWAPPER),
                                            zc_pointer_arg(engine->parcels), arenas, back, awaited));
}

static zc_status offload(zc_engine *engine, const zc_offload_options *given) {
    zc_world *world = engine->world;
    zc_offload_options options = {0};
    if (given)
        ZC_TRY(zc_struct_read(&options, sizeof options, given, "zc_offload_options"));
    if (options.include & ~(unsigned)ZC_ALL_STATES)
        return ZC_FAIL(ZC_ERR_INPUT, "zc_offload_states: %#x is no set of zc_state_kind", options.include);
    unsigned kinds = (options.include ? options.include : ZC_ALL_STATES) & ~engine->parked;
    ZC_TRY(kinds & ZC_MODEL_WEIGHTS ? empty_pool(engine) : zc_holds_settle(engine));
    ZC_TRY(zc_intake_flush(engine));

    uint8_t has_gradients = memchr(engine->ledger.has_gradient, 1, (size_t)engine->model->tensor_count) != NULL;
    zc_collective any = {ZC_ALL_REDUCE, {0}, &has_gradients, &has_gradients, 1, ZC_U8, ZC_MAX};
    ZC_TRY(
        zc_meet(world, ZC_TASK_OFFLOAD, zc_mix((uint64_t)engine->rig.engine, kinds), (zc_errand){.collective = &any}));
    zc_parking_tidy(engine);
    zc_status status = zc_agree_on_status(world, pack_all(engine, kinds, &options, has_gradients));
    if (status != ZC_OK) {
        zc_parking_tidy(engine);
        return status;
    }
    engine->parked |= kinds;
    ZC_TRY(hand_over(engine, kinds, false, !options.non_blocking));
    for (zc_arena_id id = 0; engine->plan->on_gpu && id < ZC_ARENA_COUNT; id++)
        if (kind_of[id] & kinds)
            drop_arena(engine, id);
    if (!options.non_blocking)
        zc_stream_drain(world->stream);
    return ZC_OK;
}

static zc_status make_room(zc_engine *engine) {
    for (zc_arena_id id = 0; id < ZC_ARENA_COUNT; id++) {
        zc_parcel *parcel = &engine->parcels[id];
        if (!(kind_of[id] & engine->parked) || !parcel->bytes)
            continue;
        if (engine->plan->on_gpu) {
            ZC_TRY(restore_arena(engine, id));
            parcel->memory = engine->rig.arenas[id];
        } else if (!zc_pages_populate(parcel->memory, parcel->bytes)) {
            return ZC_FAIL(ZC_ERR_MEMORY, "the system refused %s of memory", zc_bytes_label(parcel->bytes).text);
        }
    }
    return ZC_OK;
}

static zc_status reload(zc_engine *engine, bool non_blocking) {
    zc_world *world = engine->world;
    unsigned kinds = engine->parked;
    ZC_TRY(zc_meet(world, ZC_TASK_RELOAD, (uint64_t)engine->rig.engine, (zc_errand){0}));
    ZC_TRY(zc_agree_on_status(world, make_room(engine)));
    /* The host reads resident weights without a word to the stream, and its peers' too. */
    bool awaited = !non_blocking || kinds & ZC_MODEL_WEIGHTS;
    ZC_TRY(hand_over(engine, kinds, true, awaited));
    engine->parked = 0;
    if (!awaited)
        return ZC_OK;
    zc_parking_tidy(engine);
    return zc_meet(world, ZC_TASK_RELOAD, 0, (zc_errand){0});
}

zc_status zc_offload_states(zc_engine *engine, const zc_offload_options *options) {
    ZC_NEED(engine);
    ZC_RETURN_CALL(engine->world, offload(engine, options));
}

zc_status zc_reload_states(zc_engine *engine, bool non_blocking) {
    ZC_NEED(engine);
    ZC_RETURN_CALL(engine->world, reload(engine, non_blocking));
}

zc_status zc_empty_partition_cache(zc_engine *engine) {
    ZC_NEED(engine);
    ZC_RETURN_CALL(engine->world, empty_pool(engine));
}
