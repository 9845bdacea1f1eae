#include "engine/world/agreement.h"

#include <stdio.h>

static zc_status find_least(zc_world *world, int64_t *number) {
    *number = -*number;
    ZC_TRY(zc_call_together(world, ZC_TASK_NEW_ENGINE, 1, (zc_request){number, 1}));
    *number = -*number;
    return ZC_OK;
}

zc_status zc_agree_with_first(zc_world *world, void *data, size_t bytes) {
    return zc_call_collective(world, ZC_TASK_NEW_ENGINE, zc_broadcast_of(data, bytes, 0));
}

zc_status zc_agree_on_status(zc_world *world, zc_status mine) {
    char sentence[ZC_ERROR_MAX] = "";
    snprintf(sentence, sizeof sentence, "%s", zc_last_error());
    int64_t first = mine == ZC_OK ? INT64_MAX : (int64_t)world->place.rank << 8 | mine;
    ZC_TRY(find_least(world, &first));
    if (first == INT64_MAX)
        return mine;
    int culprit = (int)(first >> 8);
    ZC_TRY(zc_call_collective(world, ZC_TASK_NEW_ENGINE, zc_broadcast_of(sentence, sizeof sentence, culprit)));
    if (mine != ZC_OK)
        return mine;
    return ZC_FAIL((zc_status)(first & 0xff), "on rank %d: %s", culprit, sentence);
}

zc_status zc_agree_on_windows(zc_world *world, bool *all_have_them) {
    int64_t least = world->comm->open_window != NULL;
    ZC_TRY(find_least(world, &least));
    *all_have_them = least;
    return ZC_OK;
}

zc_status zc_agree_on_room(zc_world *world, zc_device *device, uint64_t *room) {
    uint64_t ranks_on_device = device->caller_stream ? 1 : (uint64_t)world->place.local_size;
    int64_t least = (int64_t)zc_max(1, zc_min(device->available(device) / ranks_on_device, INT64_MAX));
    ZC_TRY(find_least(world, &least));
    *room = (uint64_t)least;
    return ZC_OK;
}
