/* The param-owner gathers units into a pool, ahead of the caller where it can, and grants them to the caller. After an
 * update it brings every rank's copy of the resident weights up to date.
 *
 * A grant lets the caller acquire a unit without waiting for this thread. It lasts until the unit's release, and is
 * taken back earlier only while the caller is known to be waiting, so the two never race. */
#pragma once

#include "actors/context.h"

/* Whose weights the owners have changed. */
typedef enum zc_change { ZC_CHANGED_ONE, ZC_CHANGED_TRAINABLE, ZC_CHANGED_ALL } zc_change;

zc_status zc_param_owner_new(const zc_context *context, zc_actor **actor);
