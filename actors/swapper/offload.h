/* Whole arenas that the caller has asked to have out of the device's memory for a while. */
#pragma once

#include "actors/swapper/disk_lanes.h"

enum { ZC_OFFLOADED_PIECE = 8 << 20 };

typedef struct zc_offloaded_buffer {
    char *memory; /* this rank's part of the arena */
    size_t bytes;
    bool kept;  /* its contents matter */
    char *copy; /* in host memory, on a GPU rank */
    bool pinned;
    zc_volume volume; /* if it goes to disk */
} zc_offloaded_buffer;

/* These queue all that it takes. A GPU's memory is for the caller's side to release and reserve. */
void zc_offload_buffer(zc_offloaded_buffer *buffer, zc_disk_lanes *lanes, zc_stream *stream);
void zc_reload_buffer(zc_offloaded_buffer *buffer, zc_disk_lanes *lanes, zc_stream *stream);
