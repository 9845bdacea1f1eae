/* Reads and writes of a disk as work of a stream. A move starts when its stream has come that far, and a stream waits
 * for its end at a fence. A lane is a series of moves whose tickets rise; a lower lane is more urgent. */
#pragma once

#include "actors/context.h"
#include "base/fence.h"
#include "storage/volume.h"

/* A swap channel has two, for reads and for writes. A checkpoint's writes need no fence, and yield to all others. */
enum { ZC_OFFLOAD_LANE = 2 * ZC_CHANNEL_COUNT, ZC_FENCED_LANES, ZC_SAVING_LANE = ZC_FENCED_LANES };

typedef struct zc_disk_lanes {
    const zc_actor *actor;
    const zc_context *context;
    uint64_t tickets[ZC_FENCED_LANES];
    zc_fence fences[ZC_FENCED_LANES];
} zc_disk_lanes;

/* Each queues one step. zc_disk_move returns the ticket that zc_disk_await takes. */
uint64_t zc_disk_move(zc_disk_lanes *lanes, zc_stream *stream, int lane, bool writes, const zc_volume *volume,
                      zc_piece range);
void zc_disk_await(zc_disk_lanes *lanes, zc_stream *stream, int lane, uint64_t ticket);
/* Takes a piece's checksum before it is written, and compares it after it was read. */
void zc_disk_seal(const zc_disk_lanes *lanes, zc_stream *stream, zc_volume *volume, zc_piece piece);
void zc_disk_check(const zc_disk_lanes *lanes, zc_stream *stream, zc_volume *volume, zc_piece piece);
