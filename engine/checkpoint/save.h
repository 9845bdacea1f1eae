/* The caller's side of a save: all that can be refused at once, and then the outcome. */
#pragma once

#include "engine/engine.h"

void zc_saving_init(zc_engine *engine);
void zc_saving_free(zc_engine *engine);
/* Waits for a save in the background, and returns its outcome. */
zc_status zc_saving_finish(zc_engine *engine);
bool zc_saving_has_failed(const zc_engine *engine);
