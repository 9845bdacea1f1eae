/* The caller's side of the param-owner: which units it holds, which it has been granted, and which have new weights. */
#pragma once

#include "actors/param_owner/param_owner.h"
#include "engine/core.h"

typedef struct zc_units {
    zc_core *core;
    int *counts; /* how often the caller holds each of its own units */
    int total;
    /* A joined unit is released only when the caller turns elsewhere, since its next part is likely to follow. */
    int lingering;
    struct zc_gathered_unit *gathered; /* for each of the plan's units */
    int refreshed_end;                 /* the resident buckets before this one have their last update; see REFRESHED */
    zc_event *refreshed;               /* for each bucket, and then for all */
} zc_units;

zc_status zc_units_init(zc_units *units, zc_core *core);
void zc_units_free(zc_units *units);

/* Whether some of it, or all, needs no gather. */
bool zc_unit_has_resident(const zc_plan *plan, int unit);

/* These take the caller's number of a unit. */
zc_status zc_units_acquire(zc_units *units, int unit, bool window_ends);
zc_status zc_units_release(zc_units *units, int unit);
zc_status zc_units_find_weights(const zc_units *units, int tensor, const void **weights);
/* Fails if the caller still holds a unit. */
zc_status zc_units_check_released(zc_units *units);

/* Before an update. It takes back every grant. */
zc_status zc_units_expect_update(zc_units *units);
/* The caller's stream follows all of the last update of the resident weights. */
zc_status zc_units_await_update(zc_units *units);
/* Within a blocking collective in which owners have written their shards. Returns once every copy is up to date. */
zc_status zc_units_publish(zc_units *units, zc_change change, int tensor);
