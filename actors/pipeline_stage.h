/* The pipeline-stage moves activations between stages, in their place in the one order of collectives. Their shapes go
 * ahead as a message, from link to link, so that the receiver can make room without waiting for any stream. */
#pragma once

#include "actors/context.h"

/* Activations that travel together. */
typedef struct zc_bundle {
    zc_activation items[ZC_MAX_ACTIVATIONS];
    int count, peer;
    bool is_send;
} zc_bundle;

zc_status zc_pipeline_stage_new(const zc_context *context, zc_actor **actor);
