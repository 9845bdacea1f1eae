/* Control messages, and their form on the wire: the msgpack array
 *
 *     [version, job key, type, addressee, [arguments...], bytes]
 *
 * Each type fixes its number of arguments, whether it has bytes, and whether it may come from another process. */
#pragma once

#include "base/status.h"

enum { ZC_PROTOCOL_VERSION = 1, ZC_MAX_ARGUMENTS = 10, ZC_MAX_MESSAGE = 32 << 10 };

/* X(name, arguments, has bytes, between processes). The numbers are on the wire, so add at the end. */
#define ZC_MESSAGE_TYPES(X)                                                                      \
    X(HELLO, 4, true, true)        /* rank, world size, pid, node; endpoints */                   \
    X(WELCOME, 4, true, true)      /* job key, the board's ticket; every rank's card */           \
    X(REFUSED, 1, true, true)      /* status; sentence */                                         \
    X(HEARTBEAT, 2, false, true)   /* rank, ballots cast */                                       \
    X(VERDICT, 1, true, true)      /* status; sentence */                                         \
    X(GOODBYE, 1, false, true)     /* rank */                                                     \
    X(VOTE, 10, false, true)       /* vote, round, least ballot, greatest ballot */               \
    X(START, 0, false, false)      /* to an actor that was just attached */                       \
    X(STOP, 0, false, false)       /* to a loop, and from it to its actors */                     \
    X(ATTACH, 2, false, false)     /* address, actor */                                           \
    X(DETACH, 1, false, false)     /* address */                                                  \
    X(DONE, 0, false, false)       /* to the host: its call is over */                            \
    X(TICK, 0, false, false)                                                                      \
    X(FAULT, 0, false, false)      /* the world's fault was raised */                             \
    X(EXITED, 1, false, false)     /* index of the watched process */                             \
    X(MOURN, 1, false, false)      /* the same, once its last messages had time to arrive */      \
    X(OVERDUE, 1, true, false)     /* seconds waited; the call */                                 \
    X(SET_TIMEOUT, 1, false, false) /* seconds */                                                 \
    X(PROPOSE, 6, false, false)    /* task, index, actor, priority, signature, cargo */           \
    X(TURN, 4, false, false)       /* task, index, whether this rank proposed it, cargo */        \
    X(ACQUIRE, 1, false, false)    /* unit */                                                     \
    X(RELEASE, 1, false, false)    /* unit */                                                     \
    X(PASS_OVER, 0, false, false)  /* the micro-batch has ended */                                \
    X(GATHERED, 2, false, false)   /* unit, ticket */                                             \
    X(GRANT, 3, false, false)      /* engine, unit, memory or 0 to take it back */                \
    X(PUBLISH, 2, false, false)    /* first bucket, bucket count */                               \
    X(BUCKET, 5, false, false)     /* bucket, buffer, memory, whether to reduce, priority */      \
    X(CREDIT, 2, false, false)     /* engine, buffer */                                           \
    X(GRADS_READY, 1, false, false) /* ledger */                                                  \
    X(MEASURED, 1, false, false)   /* ledger */                                                   \
    X(SET_LR, 2, false, false)     /* group, rate */

typedef enum zc_message_type {
#define ZC_ENUMERATE(name, arguments, has_bytes, remote) ZC_MSG_##name,
    ZC_MESSAGE_TYPES(ZC_ENUMERATE) ZC_MESSAGE_TYPE_COUNT
} zc_message_type;

typedef struct zc_message {
    zc_message_type type;
    uint32_t to;
    uint64_t arg[ZC_MAX_ARGUMENTS];
    const char *bytes; /* borrowed, and without a NUL */
    size_t size;
} zc_message;

/* Within a process, an argument may carry an address. */
static inline uint64_t zc_pointer_arg(const void *pointer) {
    return (uintptr_t)pointer;
}

static inline void *zc_arg_pointer(uint64_t argument) {
    return (void *)(uintptr_t)argument; /* NOLINT(performance-no-int-to-ptr) */
}

/* Returns the length, or 0 if the message is too long. */
size_t zc_message_encode(const zc_message *message, uint64_t key, char frame[ZC_MAX_MESSAGE]);
/* False unless the frame is exactly one well-formed message under `key`. `bytes` then points into the frame. */
bool zc_message_decode(const char *frame, size_t size, uint64_t key, bool remote, zc_message *message);
