/* What can have a place in the one order of collectives. */
#pragma once

#include "plan/mesh.h"
#include "transport/comm.h"
#include "transport/message.h"

/* X(name, the call, what ranks can disagree on). From STEP on, a task is a blocking collective: every rank proposes it,
 * and its caller waits. So from its vote until the caller's next proposal, collectives need no turn. */
#define ZC_TASKS(X)                                                                           \
    X(LOCAL, "", "") /* it keeps its place in line, and concerns no other rank */             \
    X(GATHER, "", "")                                                                         \
    X(REDUCE, "", "")                                                                         \
    X(REDUCE_PARTIAL, "", "")                                                                 \
    X(GROUP, "", "") /* the caller's own collective, among some ranks */                      \
    X(MESH, "", "")  /* one within each group of an axis of the mesh */                       \
    X(STEP, "zc_step", "engines, batch sizes, decays or learning rates")                      \
    X(ZERO_GRADS, "zc_zero_grads", "engines")                                                 \
    X(GRADIENT, "zc_tensor_read or _write of a gradient", "engines, tensors or calls")        \
    X(READ, "zc_tensor_read", "engines, tensors or parts")                                    \
    X(WRITE, "zc_tensor_write", "engines, tensors or parts")                                  \
    X(READ_MANY, "zc_tensors_read", "engines, tensors, types or parts")                       \
    X(WRITE_MANY, "zc_tensors_write", "engines, tensors, types, parts or roots")              \
    X(VISIT, "zc_visit_owned", "engines")                                                     \
    X(OFFLOAD, "zc_offload_states", "engines or kinds of state")                              \
    X(RELOAD, "zc_reload_states", "engines")                                                  \
    X(SAVE, "zc_save_checkpoint", "engines or options")                                       \
    X(LOAD, "zc_load_checkpoint", "engines or options")                                       \
    X(BATCH, "zc_train_batch or zc_eval_batch", "engines, calls or numbers of micro-batches") \
    X(JOIN, "zc_world_join", "options")                                                       \
    X(NEW_ENGINE, "zc_engine_new", "plans")                                                   \
    X(DESTROY_ENGINE, "zc_engine_destroy", "engines")                                         \
    X(BARRIER, "zc_barrier", "arguments")                                                     \
    X(BROADCAST, "zc_broadcast", "sizes or roots")                                            \
    X(ALL_REDUCE, "zc_all_reduce", "counts, types or operations")                             \
    X(DEVICE_BROADCAST, "zc_device_broadcast", "sizes or roots")                              \
    X(DEVICE_ALL_GATHER, "zc_device_all_gather", "sizes")                                     \
    X(NEW_GROUP, "zc_mesh_group", "axes or degrees")                                          \
    X(SNAPSHOT, "zc_snapshot", "engines")                                                     \
    X(RECOVER, "zc_recover", "engines")                                                       \
    X(OWN, "zc_collective_begin", "ranks")                                                    \
    X(LEAVE, "zc_world_leave", "arguments")

typedef enum zc_task {
#define ZC_ENUMERATE_TASK(name, call, arguments) ZC_TASK_##name,
    ZC_TASKS(ZC_ENUMERATE_TASK) ZC_TASK_COUNT
} zc_task;

/* A ballot's subject says which actor does what to which unit or reduction. */
enum { ZC_ACTOR_SHIFT = 40, ZC_TASK_SHIFT = 32 };

static inline zc_task zc_task_of(uint64_t subject) {
    return (zc_task)(subject >> ZC_TASK_SHIFT & 0xff);
}

static inline bool zc_task_blocks(zc_task task) {
    return task >= ZC_TASK_STEP;
}

/* So many numbers fit a vote: those of a blocking collective, and one for each rank. */
enum { ZC_MAX_NUMBERS = 64, ZC_MAX_RANKS_WITH_GROUPS = 4000 };

/* The payload of a task from GROUP on, which the sequencer carries out itself. */
typedef struct zc_request {
    /* Replaced by their maxima over all ranks. They travel with the vote, so they wait for no stream. */
    int64_t *numbers;
    size_t number_count;
    /* DONE comes only when all work so far has ended, that on the caller's stream up to `after` included. */
    bool drains;
    zc_event after;
    zc_comm *comm; /* for the next four; NULL is the world's */
    const zc_collective *collectives;
    size_t collective_count;
    zc_reservation *reservation;
    const zc_ranks *new_group;
    zc_window *new_window;
    uint64_t group;  /* from zc_group_name, for GROUP and MESH */
    zc_event *place; /* for GROUP and OWN: it gets the end of the collectives so far. No turn is given until RESUME. */
    /* For MESH. DONE comes when the stream has been given the work, and on a CPU has done it. */
    const zc_transfer *transfers;
    size_t transfer_count;
    uint64_t signature; /* never 0; what neighbouring ranks must agree on */
    zc_event *end;
} zc_request;

/* A MESH's index says which axis it is on. A group, and those that take one path with it, lie within `size` x `stride`
 * neighbouring ranks, its span. */
enum { ZC_MESH_AXIS_BITS = 3 };
static inline int zc_mesh_index(zc_mesh_axis name, zc_axis axis) {
    return axis.size * axis.stride << ZC_MESH_AXIS_BITS | (int)name;
}

static inline zc_mesh_axis zc_axis_of_index(uint64_t subject) {
    return (zc_mesh_axis)(subject & ((1 << ZC_MESH_AXIS_BITS) - 1));
}

static inline int zc_span_of_index(uint64_t subject) {
    return (int)((subject & UINT32_MAX) >> ZC_MESH_AXIS_BITS);
}

/* Never 0. The size is in the low bits, so that any rank can tell whether all members have come. */
enum { ZC_GROUP_SIZE_BITS = 20 };
static inline uint64_t zc_group_name(uint64_t digest_of_members, int size) {
    return digest_of_members >> (ZC_GROUP_SIZE_BITS + 1) << ZC_GROUP_SIZE_BITS | (uint64_t)size;
}
