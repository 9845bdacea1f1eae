/* State that the caller has offloaded for a while, to have the memory between phases. */
#pragma once

#include "engine/engine.h"

/* Frees the copies of state that is back. The streams must have finished with them. */
void zc_offload_tidy(zc_engine *engine);
void zc_offload_count(const zc_engine *engine, zc_memory *memory);
/* Moves what is offloaded to its tier, in figures for each kind of memory. */
void zc_offload_shift(const zc_engine *engine, zc_tiers *const *kinds);
