/* A real disk on which one completion goes wrong. One rank at a time may have it. */
#pragma once

#include "storage/disk.h"

/* The last strikes every transfer of more than a sector. */
typedef enum mishap { FAILS_OUTRIGHT, ENDS_EARLY, IS_CORRUPT, IS_SHORT } mishap;

extern struct sabotage {
    mishap kind;
    _Atomic int countdown; /* completions until it strikes */
    bool struck;
} saboteur;

/* For a world's `open_disk`. */
zc_status open_bad_disk(const zc_disk_options *options, zc_disk **disk);
