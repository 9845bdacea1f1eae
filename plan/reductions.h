/* Chooses how many gradients travel at a time. */
#pragma once

#include "plan/plan.h"

/* In elements. */
typedef struct zc_reduction_sizes {
    size_t usual;   /* of the pieces of a large bucket */
    size_t largest; /* a little more, so that a layer which is larger than the others need not be cut */
} zc_reduction_sizes;

/* Sizing needs the plan's units to be laid out, and listing its buckets. */
zc_status zc_plan_size_reductions(const zc_plan *plan, zc_reduction_sizes *sizes);
zc_status zc_plan_list_reductions(zc_plan *plan, zc_reduction_sizes sizes);
