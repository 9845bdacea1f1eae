/* The activations that a rank receives in a step from its tensor, sequence and expert groups. */
#pragma once

#include "cli/plan/micro_batch.h"
#include "plan/plan.h"

typedef struct zc_exchanges {
    uint64_t tensor, sequence, expert;
    uint64_t between_nodes; /* the part of all three that comes from other nodes */
} zc_exchanges;

/* `recomputed` is the share of the layers that run forward twice. */
zc_exchanges zc_count_exchanges(const zc_micro_batch *batch, const zc_plan *plan, double recomputed);
