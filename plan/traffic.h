/* What a plan costs each rank in a steady step: the bytes that it receives, and the launches and votes that they take.
 */
#pragma once

#include "plan/plan.h"

typedef struct zc_traffic {
    uint64_t gradients, parameters, activations;
    uint64_t between_nodes; /* the part of all three that comes from other nodes */
    uint64_t images;        /* for recovery; all of it comes from another node */
} zc_traffic;

zc_traffic zc_plan_traffic(const zc_plan *plan);

/* The order in which a trainer asks for units. */
typedef enum zc_caller {
    ZC_CALLER_PLAIN, /* each in forward, and each again in backward */
    /* The PyTorch package. It keeps the last unit for backward, which needs no embedding, and meets before a step. */
    ZC_CALLER_PACKAGE,
    ZC_CALLER_PACKAGE_TIED /* the same, where the head is the first unit again */
} zc_caller;

typedef struct zc_calls {
    uint64_t launches; /* of NCCL; a group counts as one */
    uint64_t votes;
} zc_calls;

/* Not for a model whose layers the engine runs, such as a pipeline's. */
zc_status zc_plan_count_calls(const zc_plan *plan, zc_caller caller, zc_calls *calls);
