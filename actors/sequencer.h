/* The sequencer gives all ranks one order of collectives. An actor sends PROPOSE, and issues collectives only
 * when it gets a TURN. It also gets the turns that other ranks proposed, and then lends its part. */
#pragma once

#include "actors/monitor/gauges.h"
#include "base/fault.h"
#include "transport/comm.h"

/* X(name, the host's call, what ranks can disagree on). From STEP on, a task is a meeting: every rank
 * proposes it, and its host waits. So until DONE, the actors may issue further collectives without another
 * turn. */
#define ZC_TASKS(X)                                                                           \
    X(FOLLOW, "", "") /* the stream waits for a mark of the host's, which is the cargo */     \
    X(LOCAL, "", "")  /* like FOLLOW, it keeps its place in line but needs no vote */         \
    X(GATHER, "", "")                                                                         \
    X(REDUCE, "", "")                                                                         \
    X(STEP, "zc_step", "engines, batch sizes, decays or learning rates")                      \
    X(ZERO_GRADS, "zc_zero_grads", "engines")                                                 \
    X(GRADIENT, "zc_tensor_read or _write of a gradient", "engines, tensors or calls")        \
    X(READ, "zc_tensor_read", "engines, tensors or parts")                                    \
    X(WRITE, "zc_tensor_write", "engines, tensors or parts")                                  \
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
    X(LEAVE, "zc_world_leave", "arguments")

typedef enum zc_task {
#define ZC_ENUMERATE_TASK(name, call, arguments) ZC_TASK_##name,
    ZC_TASKS(ZC_ENUMERATE_TASK) ZC_TASK_COUNT
} zc_task;

/* A meeting that belongs to no engine. Propose it with the sequencer as its actor and this as its cargo. */
typedef struct zc_errand {
    const zc_collective *collective;
    zc_reservation *reservation;
    const zc_ranks *new_group;
    zc_comm *comm; /* for that group */
} zc_errand;

zc_status zc_sequencer_new(zc_comm *comm, zc_stream *stream, zc_fault *fault, zc_gauges *gauges, zc_actor **actor);

typedef struct zc_subject {
    zc_task task;
    int engine, index; /* of a gather or a reduction */
} zc_subject;

/* What this rank's open vote is about; ZC_TASK_FOLLOW if there is none. */
zc_subject zc_open_vote(const zc_gauges *gauges);

/* Of two reductions, the lower `priority` goes first. A meeting's `signature` must be the same on all ranks. A
 * gather or reduction with the signature ZC_AGREED needs no vote: its ranks follow one list. */
enum { ZC_AGREED = 1 };

static inline zc_message zc_proposal(zc_task task, int index, uint32_t actor, uint64_t priority, uint64_t signature,
                                     uint64_t cargo) {
    return *ZC_MESSAGE(PROPOSE, ZC_TO_SEQUENCER, task, (uint64_t)index, actor, priority, signature, cargo);
}

static inline void zc_propose(const zc_actor *from, zc_message proposal) {
    zc_send(from, &proposal);
}
