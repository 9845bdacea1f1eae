/* Sends and receives between CPU ranks: all that the cluster transport needs of a network library.
 *
 * Those between two ranks pair up in order. One thread uses it at a time, and data moves only within its calls. Trouble
 * is raised on the world's fault, after which only `destroy` is called. */
#pragma once

#include "base/fault.h"

typedef struct zc_p2p zc_p2p;
struct zc_p2p {
    const char *name;
    bool reaches_own_node; /* through shared memory of its own; otherwise it is given only peers on other nodes */
    /* Collective, and it blocks. NULL if there is nothing to do. */
    void (*connect)(zc_p2p *p2p);
    /* Starts a send or a receive of one byte or more. */
    void (*post)(zc_p2p *p2p, bool is_send, int peer, void *data, size_t bytes);
    /* Moves what it can without sleeping. True if all that was posted is done. */
    bool (*test)(zc_p2p *p2p);
    /* Until all that was posted is done, or the fault is raised. */
    void (*wait)(zc_p2p *p2p);
    void (*destroy)(zc_p2p *p2p);
};

/* Raises the fault, after a pause: most such errors mean that a peer has ended, and the supervisor can say why. */
void zc_p2p_fail(zc_fault *fault, const char *format, ...) ZC_PRINTF(2, 3);
