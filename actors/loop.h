/* An event loop: one thread that carries messages among its actors, the caller and other ranks. */
#pragma once

#include "actors/mailbox.h"
#include "actors/monitor/gauges.h"
#include "actors/streams.h"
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
    const zc_streams *streams; /* that its actors use, or NULL */
    zc_fault *fault;
    zc_gauges *gauges; /* NULL if its actors are not to be watched */
} zc_loop_options;

/* `actor` is in place before the first message from another rank arrives. It stays the caller's to destroy. */
zc_status zc_loop_start(const zc_loop_options *options, uint32_t address, zc_actor *actor, zc_loop **loop);
/* For the caller's thread. zc_loop_tell is false if the mailbox is full, and zc_loop_hear if there is no answer. */
bool zc_loop_tell(zc_loop *loop, const zc_message *message);
bool zc_loop_hear(zc_loop *loop, zc_message *answer);
/* Once zc_loop_hear is false: sleeps until there may be an answer, a fault or a signal comes, or the time is up. */
void zc_loop_await(zc_loop *loop, double seconds);
/* Delivers what the caller has sent, tells each actor to stop, and joins the thread. May be repeated. */
void zc_loop_stop(zc_loop *loop);
/* Only once the streams that its actors used are drained. */
void zc_loop_destroy(zc_loop **loop);
