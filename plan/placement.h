/* Which ranks keep what of a tensor. ZeRO's stages, MiCS and hpZ are values of this, and the actors know no others.
 *
 * A tensor may be cut into slices for neighbouring ranks, along the tensor or expert axis. The ranks of a stage that
 * have the same slice are its owners: owner = copy * shard group's size + shard. The slice's
 * state is cut into one shard for each member of the shard group. A shard is cut again, into one part for each member
 * of the replica group, which all keep that shard. So each element has one owner, who adds up its gradient and counts
 * it in the norm. Stage 0 has a shard group of one, and the later stages a replica group of one, except under MiCS. */
#pragma once

#include <stdbool.h>

/* An axis of the mesh: groups of `size` ranks that are `stride` apart. */
typedef struct zc_axis {
    int size, stride;
} zc_axis;

typedef struct zc_placement {
    zc_axis shard_group, replica_group;
    zc_axis owners;    /* both together; its stride is the number of slices */
    zc_axis hpz_group; /* shares a second copy of the weights; its size is 0 if there is none */
    /* Unless its size is 0, micro-batches are summed within the first group, which may be one rank. Those partial sums
     * go to their owners once a window, within the second. */
    zc_axis first_group, second_group;
} zc_placement;

enum { ZC_MAX_PLACEMENTS = 8 };

static inline int zc_axis_index(zc_axis axis, int rank) {
    return rank / axis.stride % axis.size;
}

/* A member of the group that `rank` is in. */
static inline int zc_axis_member(zc_axis axis, int rank, int index) {
    return rank + (index - zc_axis_index(axis, rank)) * axis.stride;
}

static inline bool zc_axis_fits_a_node(zc_axis axis, int node_size) {
    return axis.size == 1 || node_size % (axis.size * axis.stride) == 0;
}

/* A group's members on one node, if it has as many on each of several. Otherwise a group of one. */
static inline zc_axis zc_axis_on_node(zc_axis axis, int node_size) {
    int span = axis.size * axis.stride;
    bool is_even = span > node_size && span % node_size == 0 && node_size % axis.stride == 0;
    return (zc_axis){is_even ? node_size / axis.stride : 1, axis.stride};
}
