/* Whole arenas that the host has asked to have out of the device's memory for a while. */
#pragma once

#include "actors/swapper/lane.h"

enum { ZC_PARKED_PIECE = 8 << 20 };

typedef struct zc_parcel {
    char *memory; /* this rank's part of the arena */
    size_t bytes;
    bool kept;  /* its contents matter */
    char *copy; /* in host memory, on a GPU rank */
    bool pinned;
    zc_volume volume; /* if it goes to disk */
} zc_parcel;

/* These queue all that it takes. A GPU's memory is the caller's to release and reserve. */
void zc_parcel_send_away(zc_parcel *parcel, zc_lane *lane);
void zc_parcel_bring_back(zc_parcel *parcel, zc_lane *lane);
