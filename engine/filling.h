/* Gives this rank's shards new values, a piece at a time, which the caller's thread makes and the swapper stores. No
 * other work may be using them. */
#pragma once

#include "engine/engine.h"

/* `values` is zero at first. */
typedef zc_status (*zc_source)(void *context, int tensor, zc_part part, size_t first, size_t count, float *values);

typedef struct zc_filling {
    zc_source source; /* NULL gives zeros */
    void *context;
    const bool *spared; /* for each tensor, whether it keeps its values; may be NULL */
} zc_filling;

/* The elements of a tensor that this rank asks its source for. */
zc_slice zc_filled_slice(const zc_core *core, int tensor, zc_part part);
zc_status zc_fill_bucket(zc_core *core, int bucket, zc_part part, zc_filling filling);
zc_status zc_fill_initial_values(zc_core *core);
/* Collective, once all ranks have filled their master weights, and perhaps their state. Brings every copy up to date.
 */
zc_status zc_fill_copies(zc_engine *engine, zc_task task, bool with_state);
