/* The caller's side of an optimizer that takes whole tensors. It runs on the caller's thread, while that waits. */
#pragma once

#include "engine/engine.h"

void zc_owned_listen(zc_engine *engine);
