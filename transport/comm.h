/* The interface for bulk traffic, which every transport implements.
 *
 * Operations are queued on a stream, like kernels, and their structs are copied. All members of a group issue
 * its operations in one order, from one thread. Trouble is raised on the world's fault, after which queued
 * operations return at once and leave their buffers undefined. Buffers are the device's memory; those of a
 * broadcast or an all-reduce may be the host's. */
#pragma once

#include "base/device.h"

typedef struct zc_comm zc_comm;

/* What rank 0 tells the others, so that they can open the transport. */
typedef struct zc_ticket {
    char bytes[128];
} zc_ticket;

/* A list of ranks, which must outlive the operation. {0} is the whole world. */
typedef struct zc_ranks {
    const int *members;
    int count;
} zc_ranks;

typedef enum zc_collective_kind {
    ZC_BARRIER,
    ZC_BROADCAST,      /* `count` from the root's `send` to every `receive` */
    ZC_ALL_GATHER,     /* `count` from each member; a NULL `receive` only gives */
    ZC_REDUCE_SCATTER, /* `count` to each member; a NULL `send` only takes. Only within a node that has `one_memory` */
    ZC_ALL_REDUCE,
    ZC_ALL_TO_ALL,              /* `count` from each member to each; not in place */
    ZC_REDUCE_SCATTER_IN_SWITCH /* NCCL's own, with sums in `dtype` and in any order. Only between GPUs */
} zc_collective_kind;

/* Memory that a group of GPUs has registered together, so that their copy engines can gather into it. */
typedef struct zc_window {
    zc_ranks group;
    size_t bytes; /* the same on all members; a multiple of 4,096, and 256 for each member at least. 0 makes none */
    void *memory, *handle;
} zc_window;

typedef struct zc_collective {
    zc_collective_kind kind;
    zc_ranks group;
    const void *send;
    void *receive;
    size_t count;
    zc_dtype dtype;
    zc_reduce_op op; /* of an all-reduce */
    int root;        /* an index into the group */
    /* A reduce-scatter is the owner's zc_sum_job over the members' parts, in the group's order. */
    int interleave; /* see zc_part_for */
    zc_dtype receive_dtype;
    bool accumulate;
    zc_exact_sum *squares;
    bool overlaps; /* with the caller's work, from which a CPU rank's wait must take no time */
    /* Unless the members can map each other's memory: room for all members' parts, for a NULL `receive`. */
    void *scratch;
    bool on_device;          /* all members of a broadcast bring the device's memory, so it need not go in pieces */
    const zc_window *window; /* of its group; an all-gather goes through it, and then needs no scratch */
} zc_collective;

/* The part of a reduce-scatter's `send` that a member gets. Members that are `interleave` apart get neighbouring parts;
 * with 0, each gets the part of its own number. */
static inline int zc_part_for(int member, int members, int interleave) {
    return interleave ? member % interleave * (members / interleave) + member / interleave : member;
}

static inline zc_collective zc_all_reduce_of(void *data, size_t count, zc_dtype dtype, zc_reduce_op op) {
    return (zc_collective){
        .kind = ZC_ALL_REDUCE, .send = data, .receive = data, .count = count, .dtype = dtype, .op = op};
}

static inline zc_collective zc_broadcast_of(void *data, size_t bytes, int root) {
    return (zc_collective){
        .kind = ZC_BROADCAST, .send = data, .receive = data, .count = bytes, .dtype = ZC_U8, .root = root};
}

/* One send or receive. Those between two ranks pair up in order, and a send ends only when it is received. */
typedef struct zc_transfer {
    bool is_send;
    int peer;
    void *data;
    size_t count;
    zc_dtype dtype;
} zc_transfer;

/* Zeroed memory that collectives send from without a copy. The outcome is valid once the stream has passed. */
typedef struct zc_reservation {
    size_t bytes;   /* it may differ between copies */
    int group_size; /* neighbouring ranks that have one copy; 0 counts as 1 */
    void *memory;
    int error, failed_rank; /* an errno; the same on all ranks */
} zc_reservation;

struct zc_comm {
    const char *name;
    int rank, size;
    bool one_memory; /* the ranks of a node can map each other's memory */
    void (*destroy)(zc_comm *comm);
    /* All-gathers that come in one call are one launch, and may run at the same time. Others run in their order. */
    void (*run)(zc_comm *comm, zc_stream *stream, const zc_collective *collectives, size_t count);
    /* The transfers of one call progress together, so they may cross. */
    void (*transfer)(zc_comm *comm, zc_stream *stream, const zc_transfer *transfers, size_t count);
    /* Collective over the world, before a group is used: each rank names the one that it is in, or {0}. */
    void (*form_group)(zc_comm *comm, zc_stream *stream, zc_ranks mine);
    /* `reserve` and `release` exist only with `one_memory`. `reserve` is collective over the world. */
    void (*reserve)(zc_comm *comm, zc_stream *stream, zc_reservation *reservation);
    /* Only while no operation is queued. */
    void (*release)(zc_comm *comm, void *memory);
    /* Collective over the window's group, and NULL in a transport without windows. The caller's thread must wait for
     * each of these two, and the struct stay in place until the second is done. */
    void (*open_window)(zc_comm *comm, zc_stream *stream, zc_window *window);
    void (*close_window)(zc_comm *comm, zc_stream *stream, zc_window *window);
};
