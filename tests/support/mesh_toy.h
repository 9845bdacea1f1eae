/* A small model for any mesh. Its gradients depend on global indices alone, and are dealt to the ranks in exact parts,
 * so that every mesh must end with the weights of one rank. Each unit also runs a collective on each axis. */
#pragma once

#include "tests/support/job.h"

enum { MESH_TENSORS = 7, MESH_UNITS = 3, MESH_MOST_ELEMENTS = 36 * 70 };

typedef struct mesh_toy {
    test_rank *me;
    zc_engine *engine;
    zc_group groups[ZC_AXIS_PIPELINE + 1];
    zc_tensor_spec specs[MESH_TENSORS];
    int step;
    bool is_layered;
} mesh_toy;

/* `settings` are keys of a config, without the braces. With a pipeline in them, the engine runs the layers. */
void mesh_toy_open(mesh_toy *toy, test_rank *me, const char *settings);
void mesh_toy_forward(mesh_toy *toy, int unit);
/* Returns the norm of the gradients. */
double mesh_toy_step(mesh_toy *toy);
size_t mesh_toy_count(const mesh_toy *toy, int tensor);
/* Where an element of this rank's slice is in the global tensor. It is the plain twin of plan/slicing.h. */
size_t mesh_toy_global(const mesh_toy *toy, int tensor, size_t local);
