#include "engine/disks.h"

#include "storage/mover.h"

static bool is_first_time(const zc_world *world, bool *noted) {
    bool first = !*noted && world->place.local_rank == 0;
    *noted = true;
    return first;
}

zc_status zc_disks_start(zc_core *core) {
    zc_world *world = core->world;
    if (core->has_disk)
        return ZC_OK;
    zc_disk_options options = {.depth = zc_mover_depth(&core->settings.io), .fault = &world->fault};
    for (int channel = 0; channel < ZC_CHANNEL_COUNT; channel++) {
        const zc_arena *arena = &core->plan->arenas[ZC_ARENA_HOST_STAGING + channel];
        options.registered[channel] =
            (zc_span){core->context.arenas[ZC_ARENA_HOST_STAGING + channel], arena->pinned ? arena->bytes : 0};
    }
    zc_disk *disk;
    ZC_TRY(world->open_disk(&options, &disk));
    if (disk->refusal && is_first_time(world, &world->noted_threads))
        zc_log("note: io_uring is not available (%s), so threads read and write instead", strerror(disk->refusal));
    zc_message *message = ZC_MESSAGE(USE_DISK, zc_core_address(core, ZC_SWAPPER), .eventfd = disk->event_fd);
    ZC_TRY(zc_mover_new(disk, &core->settings.io, &message->use_disk.mover));
    zc_status status = zc_fault_raised(&world->fault) ? zc_fault_check(&world->fault) : zc_tell(world, message);
    core->has_disk = status == ZC_OK;
    if (!core->has_disk)
        zc_mover_destroy(message->use_disk.mover);
    return status;
}

zc_status zc_disks_open_volume(const zc_core *core, const zc_folders *folders, uint64_t bytes, size_t pieces,
                               zc_volume *volume) {
    ZC_TRY(zc_volume_open_scratch(folders, bytes, pieces, volume));
    if (volume->buffered && is_first_time(core->world, &core->world->noted_buffering))
        zc_log("note: %s allows no direct I/O, so it passes through the page cache", volume->buffered);
    return ZC_OK;
}
