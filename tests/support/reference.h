/* The toy's training, unsharded, in double precision, straight from each optimizer's formula. */
#pragma once

#include "conf/settings.h"
#include "tests/support/toy.h"

typedef struct reference_recipe {
    int micro_batches; /* in the global batch */
    double clipping, loss_factor;
    zc_optimizer_settings optimizer;
} reference_recipe;

typedef struct reference_errors {
    double gradients, change, norm; /* relative */
} reference_errors;

reference_errors compare_with_reference(const toy_run *run, const reference_recipe *recipe);
