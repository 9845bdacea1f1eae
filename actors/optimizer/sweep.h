/* One pass of an update over this rank's shards, a piece at a time. While one piece is updated, later ones are read
 * and earlier ones written. Pieces that lie on the device go to it together, as one job. */
#pragma once

#include "actors/rig.h"

typedef struct zc_cursor {
    int bucket;
    size_t first;
} zc_cursor;

typedef struct zc_sweep {
    zc_rig *rig;
    /* The caller's to fill in, for each tensor: all but its memory and extent. `updates` is 0 if it stands still. */
    zc_update_span *rules;
    zc_rule_kind kind;
    zc_cursor next, ahead;
    zc_update_span *spans;
    size_t span_count, queued;
    zc_dtype weight_dtype; /* of the spans that are not queued yet */
} zc_sweep;

zc_status zc_sweep_init(zc_sweep *sweep, zc_rig *rig);
void zc_sweep_free(zc_sweep *sweep);
/* Starts reading the first pieces, before their gradients are known. */
void zc_sweep_anticipate(zc_sweep *sweep, zc_rule_kind kind);
void zc_sweep_start(zc_sweep *sweep, zc_rule_kind kind);
/* Queues some more pieces. True if that was all. */
bool zc_sweep_continue(zc_sweep *sweep);
