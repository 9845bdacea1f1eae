/* Opens an engine's disk and its swap files, and says once where it has to do with less. */
#include "engine/engine.h"
#include "storage/mover.h"

static bool is_first_time(const zc_world *world, bool *noted) {
    bool first = !*noted && world->place.local_rank == 0;
    *noted = true;
    return first;
}

zc_status zc_disks_start(zc_engine *engine) {
    zc_world *world = engine->world;
    zc_rig *rig = &engine->rig;
    if (rig->mover)
        return ZC_OK;
    zc_disk_options options = {.depth = zc_mover_depth(&engine->settings.io), .fault = &world->fault};
    for (int lane = 0; lane < ZC_LANE_COUNT; lane++) {
        const zc_arena *arena = &engine->plan->arenas[ZC_ARENA_LANES + lane];
        options.registered[lane] = (zc_span){rig->arenas[ZC_ARENA_LANES + lane], arena->pinned ? arena->bytes : 0};
    }
    zc_disk *disk;
    ZC_TRY(world->open_disk(&options, &disk));
    if (disk->refusal && is_first_time(world, &world->noted_threads))
        zc_log("note: io_uring is not available (%s), so threads read and write instead", strerror(disk->refusal));
    rig->disk_bell = disk->bell;
    return zc_mover_new(disk, &engine->settings.io, &rig->mover);
}

zc_status zc_disks_open_volume(zc_engine *engine, const zc_folders *folders, uint64_t bytes, size_t pieces,
                               zc_volume *volume) {
    ZC_TRY(zc_volume_open_scratch(folders, bytes, pieces, volume));
    if (volume->buffered && is_first_time(engine->world, &engine->world->noted_buffering))
        zc_log("note: %s allows no direct I/O, so it passes through the page cache", volume->buffered);
    return ZC_OK;
}
