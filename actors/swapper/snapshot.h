/* The swapper's work on a snapshot for recovery. The state is copied to this rank's image while the next forward runs.
 * Where images are mirrored, their pieces follow the reductions of the next backward. A stamp says that a section is
 * whole. The next step's norm waits for the stamps, so its verdict proves that all ranks have theirs. */
#pragma once

#include "actors/swapper/channel.h"
#include "plan/images.h"

typedef struct zc_image {
    int origin; /* the rank whose state it has */
    char *sections[ZC_SECTIONS];
    size_t bytes[ZC_SECTIONS];
    _Atomic uint64_t *stamps; /* for each section the version that it has, or 0 */
} zc_image;

typedef struct zc_images {
    zc_image own;
    int guardian;    /* the rank that keeps the mirror of this one's, or -1 */
    int ward_number; /* this rank's place among that one's wards */
    zc_image *wards; /* the mirrors that this rank keeps */
    int ward_count;
    const char *note; /* the caller's, for the next snapshot */
    uint64_t note_bytes;
} zc_images;

typedef struct zc_snapshotter {
    const zc_context *context;
    zc_swapping *swapping;
    zc_snapshot_message job; /* without images while there is none */
    size_t next_piece, pieces;
    uint64_t launches;
    zc_event copied, sent[ZC_MIRROR_SLOTS], landed[ZC_MIRROR_SLOTS];
} zc_snapshotter;

/* Once the update has been queued. */
void zc_snapshotter_begin(zc_snapshotter *snapshotter, const zc_snapshot_message *job);
/* All ranks must do it at the same place in the order of collectives. */
void zc_snapshotter_mirror(zc_snapshotter *snapshotter, bool finishes);
