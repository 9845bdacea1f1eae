/* Makes and frees what it takes to run the layers of a batch. */
#pragma once

#include "engine/layers/cells.h"

zc_status zc_runner_prepare(zc_engine *engine, int micro_batches, bool trains, void *stream);
zc_tiers zc_runner_bytes(const zc_engine *engine);
void zc_runner_free(zc_engine *engine);
