/* The caller's side of the snapshots for recovery. Without recovery, these do nothing. */
#pragma once

#include "engine/engine.h"

/* The verdict that ends a sound world. */
#define ZC_PLANNED_CHANGE "ranks have asked to join or leave"

/* All are collective. */
zc_status zc_snapshots_open(zc_engine *engine);
/* It returns once all ranks have the snapshot. */
zc_status zc_snapshots_take_now(zc_engine *engine);
/* Likewise, unless the caller takes the snapshots. */
zc_status zc_snapshots_after_writes(zc_engine *engine);
/* This one is whole by the next step's verdict, before which zc_snapshots_finish must follow that step's vote. */
zc_status zc_snapshots_after_step(zc_engine *engine);
zc_status zc_snapshots_finish(zc_engine *engine);
/* Ends a sound world for a change of its ranks, in which no step is lost. It returns the fault that this raises. */
zc_status zc_snapshots_regroup(zc_engine *engine);
