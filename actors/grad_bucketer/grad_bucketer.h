/* The grad-bucketer takes the buffers that the caller has filled, and adds them to their owners' sums while backward
 * goes on. At the end of a window it completes the sums, and has all ranks add up their squares for the optimizer. */
#pragma once

#include "actors/context.h"

zc_status zc_grad_bucketer_new(const zc_context *context, zc_actor **actor);
