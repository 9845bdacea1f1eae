/* An event loop: one thread that carries messages among its actors, the caller and other ranks. */
#pragma once

#include "actors/monitor/gauges.h"
#include "base/fault.h"
#include "transport/link.h"

typedef struct zc_loop zc_loop;

typedef struct zc_loop_options {
    const char *name;               /* of the thread */
    zc_inbox *inbox;                /* for other ranks' loops; it is taken over */
    char (*peers)[ZC_MAX_ENDPOINT]; /* their inboxes, by link */
    bool watches_links;             /* the supervisor gets CLOSED when a peer on TCP no longer listens */
    int rank, ranks;
    zc_network *network;

    zc_fault *fault;
    zc_gauges *gauges; /* NULL if its actors are not to be watched */
} zc_loop_options;

/* `actor` is in place before the first message from another rank arrives. It stays the caller's to destroy. */
zc_status zc_loop_start(const zc_loop_options *options, uint32_t address, zc_actor *actor, zc_loop **loop);
/* The caller's end: messages sent here reach the actors, and those for the caller come out. */
zc_channel *zc_loop_channel(const zc_loop *loop);
/* Delivers what the caller has sent, tells each actor to stop, and joins the thread. May be repeated. */
void zc_loop_stop(zc_loop *loop);
/* Only once the streams that its actors used are drained. */
void zc_loop_destroy(zc_loop **loop);
