/* How often a rank calls on its peers in a steady step. */
#pragma once

#include "plan/plan.h"

/* The order in which a trainer asks for units. */
typedef enum zc_caller {
    ZC_CALLER_PLAIN,  /* each in forward, and each again in backward */
    ZC_CALLER_PACKAGE /* the PyTorch package, whose first unit is the root; it also meets the others before a step */
} zc_caller;

typedef struct zc_calls {
    uint64_t launches; /* of NCCL; a group counts as one */
    uint64_t votes;
} zc_calls;

/* Not for a model whose layers the engine runs, such as a pipeline's. */
zc_status zc_plan_count_calls(const zc_plan *plan, zc_caller caller, zc_calls *calls);
