/* Keeps a disk's queue full. It cuts moves into requests, takes the most urgent first, and holds a move back while an
 * earlier one uses the same memory or the same bytes on disk. */
#pragma once

#include "storage/disk.h"
#include "storage/volume.h"

/* Addresses, offsets and lengths are whole sectors. */
typedef struct zc_move {
    int lane; /* a lower one is more urgent */
    uint64_t ticket;
    bool writes;
    const zc_volume *volume;
    uint64_t offset;
    char *memory;
    size_t bytes;
    /* Once it has ended: an errno or 0, and where it struck. */
    int error;
    const char *failed_file;
} zc_move;

typedef struct zc_mover zc_mover;

unsigned zc_mover_depth(const zc_io_settings *settings);
/* It takes over the disk, also on failure. */
zc_status zc_mover_new(zc_disk *disk, const zc_io_settings *settings, zc_mover **mover);
/* Waits for the requests in flight, and drops the rest. */
void zc_mover_destroy(zc_mover *mover);

/* Tickets rise within a lane. False if memory ran out. */
bool zc_mover_add(zc_mover *mover, const zc_move *move);
/* Takes in completions and starts what can start. Call it until no more moves have ended, after each addition and
 * whenever the disk's eventfd is readable. */
bool zc_mover_advance(zc_mover *mover, zc_move *ended);
/* Moves that have not ended. */
size_t zc_mover_count(const zc_mover *mover);
/* The lowest ticket of a lane that has not ended, or 0. */
uint64_t zc_mover_oldest(const zc_mover *mover, int lane);
