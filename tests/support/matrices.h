/* A model of matrices, for optimizers that see whole tensors or keep small state. It runs on any mesh and device. Its
 * gradients depend on global indices alone and add up exactly, so all layouts must end with the same bits. */
#pragma once

#include "tests/support/job.h"

enum { MATRICES = 13, MATRICES_STEPS = 4, MATRICES_SAVED_AT = 2, MATRICES_LARGE = 300001 };
enum { MATRIX_NORM = 1, MATRIX_WIDE = 2, MATRIX_SQUARE = 4 };

/* How a test reaches a GPU's memory. */
typedef struct matrices_gpu {
    void *stream;
    float *scratch; /* for MATRICES_LARGE values */
    /* Between any two kinds of memory, after the work on a stream. It waits. */
    void (*copy)(void *out, const void *in, size_t bytes, void *stream);
} matrices_gpu;

typedef enum matrices_optimizer {
    CONFIGS_OWN,
    FACTORED,    /* the caller's, on whole tensors; it divides by the sizes of a gradient's rows */
    ELEMENT_WISE /* the caller's: SGD with a momentum of one half */
} matrices_optimizer;

typedef struct matrices_run {
    char settings[900]; /* keys of a config, without the braces */
    const matrices_gpu *gpu;
    matrices_optimizer optimizer;
    const char *kind; /* of the caller's */
    bool has_large;   /* a vector of MATRICES_LARGE elements */
    bool visits;      /* after each step, the owners halve all weights */
    bool square_is_adams;
    const char *saves_to, *loads_from;
} matrices_run;

typedef struct matrices {
    test_rank *me;
    const matrices_run *run;
    zc_engine *engine;
    zc_group groups[ZC_AXIS_PIPELINE + 1];
    zc_tensor_spec specs[MATRICES];
    int step, calls[MATRICES]; /* of the caller's optimizer, on this rank */
    float rows[MATRICES][128]; /* its state */
    const char *failure;       /* that it returns */
} matrices;

/* Global tensors, in fp32. */
typedef struct matrices_weights {
    float of[MATRICES][MATRICES_LARGE];
} matrices_weights;

/* Returns what zc_engine_new does. */
zc_status matrices_open(matrices *toy, test_rank *me, const matrices_run *run);
zc_status matrices_step(matrices *toy);
zc_status matrices_load(matrices *toy, const zc_load_options *options);
/* Opens, loads, steps and saves as the run says, and closes. This rank's slices go to their places in `weights`. */
void matrices_train(test_rank *me, const matrices_run *run, matrices_weights *weights);
/* The same in plain loops: the caller's optimizer, or else Muon as MATRICES_MUON has it, with these two choices. */
void matrices_train_plainly(const matrices_run *run, bool nesterov, bool matches_adamw, matrices_weights *weights);
/* The largest relative L2 error, over the tensors, of the change in the weights. With a mesh, of this rank's slices
 * if the rest of `found` is NaN. */
double matrices_error(const matrices_run *run, const matrices_weights *found, const matrices_weights *expected);

#define MATRICES_MUON(more) \
    "optimizer: {type: 'Muon', params: {muon_lr: 0.05, adam_lr: 0.01, weight_decay: 0.1" more "}}, "
