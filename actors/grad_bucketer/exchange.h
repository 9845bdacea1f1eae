/* A reduce-scatter whose sums are in fp32, and in an order that no topology changes.
 *
 * NCCL's own round to the wire's type at each hop. So the members exchange their parts, which moves the same bytes, and
 * each adds up its own, taking the squares for the norm in the same pass. CPU ranks of one node read the parts where
 * they lie. A group on several nodes first adds within each node, so that only a node's sum crosses the network.
 * Only `in_switch_reduction` leaves the sum within a node to NCCL. */
#pragma once

#include "actors/context.h"

/* One bucket's share. */
typedef struct zc_scatter {
    const void *send; /* a part for each member; NULL stands for zeros */
    void *receive;    /* in the type of the sums */
    size_t count;     /* in a part */
} zc_scatter;

typedef struct zc_exchange {
    zc_axis group;
    int interleave; /* see zc_part_for */
    zc_dtype dtype;
    const zc_scatter *items;
    int count;
    bool accumulate;
    zc_exact_sum *squares; /* if given, it gets those of the new sums */
    bool has_old_squares;
    zc_event sums_ready;
    zc_encode_job lossy; /* its codec, residual, scale and feedback; the items then follow each other in memory */
} zc_exchange;

typedef struct zc_exchanger {
    const zc_context *context;
    zc_transfer *transfers;
    zc_collective *collectives;
    zc_scatter *items;
    const void **sources;
} zc_exchanger;

zc_status zc_exchanger_init(zc_exchanger *exchanger, const zc_context *context);
void zc_exchanger_free(zc_exchanger *exchanger);
/* The stream for collectives must follow the parts, and the last result of this. Within a node it is one launch, and
 * between nodes two. The result is the end of the sums. */
zc_event zc_reduce_scatter(zc_exchanger *exchanger, const zc_exchange *exchange);
