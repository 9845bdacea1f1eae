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

#define TOY_MATCH 1e-4

typedef struct toy_optimizer {
    const char *config;
    zc_optimizer_settings settings;
} toy_optimizer;

/* The last is the caller's own. */
enum { TOY_OPTIMIZERS = 11 };
extern const toy_optimizer toy_optimizers[TOY_OPTIMIZERS];
#define toy_adamw (&toy_optimizers[0])
#define toy_sgd (&toy_optimizers[1])

typedef struct toy_layout {
    int ranks, stage, micro_batches, bucket;
    bool shortcuts;
    const char *more; /* keys at the top of the config */
} toy_layout;

/* At stage 3, nothing persists or is kept for reuse. */
void toy_configure(toy_run *run, toy_layout l, const toy_optimizer *optimizer);
