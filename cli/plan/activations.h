/* The memory that PyTorch takes for a micro-batch of a decoder, as Transformers writes one. */
#pragma once

#include "cli/plan/micro_batch.h"
#include "plan/plan.h"

/* Says what each layer keeps, so that the plan chooses which to recompute, and plays a pipeline through. */
zc_status zc_describe_activations(const zc_micro_batch *batch, zc_model *model);

typedef struct zc_activations {
    uint64_t peak;
    uint64_t loss; /* what the logits and the loss take at their own peak */
} zc_activations;

/* Of a stage. `held` is the most that a pipeline's passes keep there. */
zc_activations zc_count_activations(const zc_micro_batch *batch, const zc_plan *plan, int stage, uint64_t held);
