/* A GPU's arenas are freed, and reserved anew; a CPU's keep their addresses and lose their pages. */
#include "engine/offload.h"

#include <stdio.h>
#include <stdlib.h>

#include "base/machine.h"
#include "engine/arenas.h"
#include "engine/disks.h"
#include "engine/layers/runner.h"
#include "engine/world/agreement.h"

enum { LARGEST_PAGE = 64 << 10 };

static const unsigned kind_of[ZC_ARENA_COUNT] = {[ZC_ARENA_RESIDENT] = ZC_MODEL_WEIGHTS,
                                                 [ZC_ARENA_SHARDS] = ZC_MODEL_WEIGHTS,
                                                 [ZC_ARENA_MASTERS] = ZC_MASTER_WEIGHTS,
                                                 [ZC_ARENA_STATE] = ZC_OPTIMIZER_STATES,
                                                 [ZC_ARENA_SUMS] = ZC_GRADIENTS,
                                                 [ZC_ARENA_PARTIAL_SUMS] = ZC_GRADIENTS,
                                                 [ZC_ARENA_BUFFERS] = ZC_GRADIENT_BUFFERS,
                                                 [ZC_ARENA_WHOLES] = ZC_GRADIENT_BUFFERS,
                                                 [ZC_ARENA_SECOND_COPY] = ZC_MODEL_WEIGHTS,
                                                 [ZC_ARENA_RESIDUALS] = ZC_OPTIMIZER_STATES};

static zc_status empty_pool(zc_engine *engine) {
    ZC_TRY(zc_units_check_released(&engine->units));
    zc_runner_free(engine);
    if (!engine->core.context.arenas[ZC_ARENA_GATHERED])
        return ZC_OK;
    ZC_TRY(zc_tell(engine->core.world, ZC_MESSAGE(EMPTY_POOL, zc_core_address(&engine->core, ZC_PARAM_OWNER), 0)));
    ZC_TRY(zc_run_request(engine->core.world, (zc_request){.drains = true}));
    zc_arena_drop(&engine->core, ZC_ARENA_GATHERED);
    zc_stream_drain(engine->core.world->streams.collectives);
    return ZC_OK;
}

static void free_buffer(const zc_engine *engine, zc_offloaded_buffer *buffer) {
    if (buffer->pinned) {
        engine->core.world->device->unpin(engine->core.world->device, buffer->copy);
        zc_stream_drain(engine->core.world->streams.collectives);
    }
    zc_pages_release(buffer->copy, buffer->bytes);
    zc_volume_close(&buffer->volume);
    *buffer = (zc_offloaded_buffer){0};
}

void zc_offload_tidy(zc_engine *engine) {
    for (zc_arena_id id = 0; id < ZC_ARENA_COUNT; id++)
        if (engine->offloaded[id].bytes && !(kind_of[id] & engine->core.offloaded))
            free_buffer(engine, &engine->offloaded[id]);
}

void zc_offload_count(const zc_engine *engine, zc_memory *memory) {
    for (zc_arena_id id = 0; id < ZC_ARENA_COUNT; id++) {
        const zc_offloaded_buffer *buffer = &engine->offloaded[id];
        if (kind_of[id] & engine->core.offloaded && buffer->kept)
            *(buffer->volume.file_count ? &memory->on_disk : &memory->on_host) += buffer->bytes;
    }
}

void zc_offload_shift(const zc_engine *engine, zc_tiers *const *kinds) {
    for (zc_arena_id id = 0; id < ZC_ARENA_COUNT; id++) {
        const zc_offloaded_buffer *buffer = &engine->offloaded[id];
        zc_tiers *tiers = kinds[engine->core.plan->arenas[id].kind];
        if (!(kind_of[id] & engine->core.offloaded))
            continue;
        tiers->device -= zc_min(tiers->device, buffer->bytes);
        *(buffer->volume.file_count ? &tiers->disk : &tiers->host) += buffer->kept ? buffer->bytes : 0;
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
    const zc_arena *arena = &engine->core.plan->arenas[id];
    size_t begin = 0, end = arena->bytes, ranks = (size_t)engine->core.plan->placements[0].shard_group.size,
           rank = (size_t)engine->core.context.rank % ranks;
    if (arena->sharing == ZC_COMMON) {
        size_t part = zc_round_up((end + ranks - 1) / ranks, LARGEST_PAGE);
        begin = zc_min(end, part * rank);
        end = zc_min(end, begin + part);
    }
    if (begin == end)
        return ZC_OK;
    zc_offloaded_buffer *buffer = &engine->offloaded[id];
    *buffer = (zc_offloaded_buffer){
        .memory = (char *)engine->core.context.arenas[id] + begin, .bytes = end - begin, .kept = kept};
    bool on_gpu = engine->core.plan->on_gpu;
    if (kept && on_gpu)
        ZC_TRY(zc_pages_reserve(buffer->bytes, (void **)&buffer->copy));
    if (kept && (!on_gpu || options->to_disk)) {
        zc_folders temporary;
        ZC_TRY(zc_disks_start(&engine->core));
        return zc_disks_open_volume(&engine->core, choose_folders(&engine->core.settings, &temporary),
                                    zc_round_up(buffer->bytes, ZC_SECTOR), buffer->bytes / ZC_OFFLOADED_PIECE + 1,
                                    &buffer->volume);
    }
    if (buffer->copy && options->pin_memory) {
        ZC_TRY(engine->core.world->device->pin(engine->core.world->device, buffer->copy, buffer->bytes));
        buffer->pinned = true;
    }
    return ZC_OK;
}

static zc_status pack_all(zc_engine *engine, unsigned kinds, const zc_offload_options *options, bool has_gradients) {
    for (zc_arena_id id = 0; id < ZC_ARENA_COUNT; id++)
        if (kind_of[id] & kinds)
            ZC_TRY(pack(engine, id, options,
                        kind_of[id] == ZC_GRADIENTS ? has_gradients : kind_of[id] != ZC_GRADIENT_BUFFERS));
    return ZC_OK;
}

static zc_status hand_over(zc_engine *engine, unsigned kinds, bool back, bool awaited) {
    uint64_t arenas = 0;
    for (zc_arena_id id = 0; id < ZC_ARENA_COUNT; id++)
        arenas |= (uint64_t)(kind_of[id] & kinds && engine->offloaded[id].bytes) << id;
    return zc_ask(engine->core.world, ZC_MESSAGE(OFFLOAD, zc_core_address(&engine->core, ZC_SWAPPER), engine->offloaded,
                                                 arenas, back, awaited));
}

static zc_status offload(zc_engine *engine, const zc_offload_options *given) {
    zc_world *world = engine->core.world;
    zc_offload_options options = {0};
    if (given)
        ZC_TRY(zc_struct_read(&options, sizeof options, given, "zc_offload_options"));
    if (options.include & ~(unsigned)ZC_ALL_STATES)
        return ZC_FAIL(ZC_ERR_INPUT, "zc_offload_states: %#x is no set of zc_state_kind", options.include);
    unsigned kinds = (options.include ? options.include : ZC_ALL_STATES) & ~engine->core.offloaded;
    ZC_TRY(kinds & ZC_MODEL_WEIGHTS ? empty_pool(engine) : zc_units_check_released(&engine->units));
    ZC_TRY(zc_gradients_end_pass(&engine->gradients, zc_engine_window_ends(engine)));
    int64_t has_gradients = zc_gradients_any(&engine->gradients);
    ZC_TRY(zc_call_together(world, ZC_TASK_OFFLOAD, zc_mix((uint64_t)engine->core.context.engine, kinds),
                            (zc_request){&has_gradients, 1, .drains = true}));
    zc_offload_tidy(engine);
    zc_status status = zc_agree_on_status(world, pack_all(engine, kinds, &options, has_gradients));
    if (status != ZC_OK) {
        zc_offload_tidy(engine);
        return status;
    }
    engine->core.offloaded |= kinds;
    ZC_TRY(hand_over(engine, kinds, false, !options.non_blocking));
    for (zc_arena_id id = 0; engine->core.plan->on_gpu && id < ZC_ARENA_COUNT; id++)
        if (kind_of[id] & kinds)
            zc_arena_drop(&engine->core, id);
    if (!options.non_blocking)
        zc_stream_drain(world->streams.collectives);
    return ZC_OK;
}

static zc_status make_room(zc_engine *engine) {
    for (zc_arena_id id = 0; id < ZC_ARENA_COUNT; id++) {
        zc_offloaded_buffer *buffer = &engine->offloaded[id];
        if (!(kind_of[id] & engine->core.offloaded) || !buffer->bytes)
            continue;
        if (engine->core.plan->on_gpu) {
            ZC_TRY(zc_arena_restore(&engine->core, id));
            buffer->memory = engine->core.context.arenas[id];
        } else if (!zc_pages_populate(buffer->memory, buffer->bytes)) {
            return ZC_FAIL(ZC_ERR_MEMORY, "the system refused %s of memory", zc_bytes_label(buffer->bytes).text);
        }
    }
    return ZC_OK;
}

static zc_status reload(zc_engine *engine, bool non_blocking) {
    zc_world *world = engine->core.world;
    unsigned kinds = engine->core.offloaded;
    ZC_TRY(
        zc_call_together(world, ZC_TASK_RELOAD, (uint64_t)engine->core.context.engine, (zc_request){.drains = true}));
    ZC_TRY(zc_agree_on_status(world, make_room(engine)));
    /* The caller reads resident weights without a word to the stream, and its peers' too. */
    bool awaited = !non_blocking || kinds & ZC_MODEL_WEIGHTS;
    ZC_TRY(hand_over(engine, kinds, true, awaited));
    engine->core.offloaded = 0;
    if (!awaited)
        return ZC_OK;
    zc_offload_tidy(engine);
    return zc_call_together(world, ZC_TASK_RELOAD, 0, (zc_request){0});
}

zc_status zc_offload_states(zc_engine *engine, const zc_offload_options *options) {
    ZC_NEED(engine);
    ZC_RETURN_CALL(engine->core.world, offload(engine, options));
}

zc_status zc_reload_states(zc_engine *engine, bool non_blocking) {
    ZC_NEED(engine);
    ZC_RETURN_CALL(engine->core.world, reload(engine, non_blocking));
}

zc_status zc_empty_partition_cache(zc_engine *engine) {
    ZC_NEED(engine);
    ZC_RETURN_CALL(engine->core.world, empty_pool(engine));
}
