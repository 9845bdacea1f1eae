#include "actors/swapper/parking.h"

#include "actors/rig.h"
#include "base/machine.h"

static char *in_host_memory(const zc_parcel *parcel) {
    return parcel->copy ? parcel->copy : parcel->memory;
}

static zc_piece piece_at(const zc_parcel *parcel, size_t at) {
    return (zc_piece){at / ZC_PARKED_PIECE, at, in_host_memory(parcel) + at,
                      zc_min(ZC_PARKED_PIECE, parcel->bytes - at)};
}

static void vacate_now(void *payload) {
    const zc_piece *all = payload;
    zc_pages_vacate((void *)all->memory, all->bytes);
}

void zc_parcel_send_away(zc_parcel *parcel, zc_lane *lane) {
    const zc_rig *rig = lane->rig;
    zc_piece all = {0, 0, in_host_memory(parcel), parcel->bytes};
    if (parcel->copy)
        rig->device->copy(rig->device, rig->stream, parcel->copy, parcel->memory, parcel->bytes);
    if (parcel->volume.file_count) {
        /* That copy has ended, since what goes on to a disk is not pinned. */
        uint64_t ticket = zc_lane_move(lane, true, &parcel->volume, all);
        for (size_t at = 0; at < parcel->bytes; at += ZC_PARKED_PIECE)
            zc_lane_seal(lane, &parcel->volume, piece_at(parcel, at));
        zc_gate_hold(&lane->gate, rig->stream->queue, ticket);
    }
    if (parcel->volume.file_count || !rig->plan->on_gpu)
        zc_queue_add(rig->stream->queue, vacate_now, &all, sizeof all, NULL, 0);
}

void zc_parcel_bring_back(zc_parcel *parcel, zc_lane *lane) {
    const zc_rig *rig = lane->rig;
    if (parcel->volume.file_count) {
        zc_piece all = {0, 0, in_host_memory(parcel), parcel->bytes};
        zc_gate_hold(&lane->gate, rig->stream->queue, zc_lane_move(lane, false, &parcel->volume, all));
        for (size_t at = 0; at < parcel->bytes; at += ZC_PARKED_PIECE)
            zc_lane_check(lane, &parcel->volume, piece_at(parcel, at));
    }
    if (parcel->copy)
        rig->device->copy(rig->device, rig->stream, parcel->memory, parcel->copy, parcel->bytes);
}
