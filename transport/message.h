/* Control messages, and their form on the wire: the msgpack array
 *
 *     [version, job key, type, addressee, [arguments...], bytes]
 *
 * Each type fixes its number of arguments, whether it has bytes, and whether it may come from another
 * process. */
#pragma once

#include "base/status.h"

enum { ZC_PROTOCOL_VERSION = 1, ZC_MAX_ARGUMENTS = 10, ZC_MAX_MESSAGE = 32 << 10 };

/* X(name, arguments, has bytes, between processes). The numbers are on the wire, so add at the end. */
#define ZC_MESSAGE_TYPES(X)                                                                                           \
    X(HELLO, 1, true, true)         /* rank; its card */                                                              \
    X(WELCOME, 0, true, true)       /* a zc_welcome */                                                                \
    X(REFUSED, 1, true, true)       /* status; sentence */                                                            \
    X(HEARTBEAT, 1, false, true)    /* rank */                                                                        \
    X(INQUIRY, 4, true, true)       /* whether it is final, round, side, key; claim */                                \
    X(VERDICT, 1, true, true)       /* status; sentence */                                                            \
    X(GOODBYE, 1, false, true)      /* rank */                                                                        \
    X(VOTE, 10, false, true)        /* vote, round, least ballot, greatest ballot */                                  \
    X(START, 1, false, false)       /* to an optimizer: the task that filled its shards */                            \
    X(STOP, 0, false, false)        /* to a loop, and from it to its actors */                                        \
    X(ATTACH, 2, false, false)      /* address, actor or 0 to detach */                                               \
    X(DONE, 1, false, false)        /* to the host, whose call is over: mark */                                       \
    X(TICK, 0, false, false)        /* a heartbeat is due */                                                          \
    X(FAULT, 0, false, false)       /* the world's fault was raised */                                                \
    X(EXITED, 1, false, false)      /* which of the watched processes */                                              \
    X(MOURN, 1, false, false)       /* the same, once its last messages had time to arrive */                         \
    X(OVERDUE, 1, true, false)      /* whether it is final; what the host waits for, a newline, and how long */       \
    X(CONCLUDE, 2, false, false)    /* whether it is final, round: an inquiry has had its time */                     \
    X(LEAVE, 0, false, false)       /* all ranks have agreed to */                                                    \
    X(SET_TIMEOUT, 1, false, false) /* seconds */                                                                     \
    X(PROPOSE, 6, false, false)     /* task, index, actor, priority, signature, cargo */                              \
    X(TURN, 4, false, false)        /* task, index, whether this rank proposed it, cargo */                           \
    X(ACQUIRE, 2, false, false)     /* unit, memory for it after a SHORTAGE */                                        \
    X(RELEASE, 1, false, false)     /* unit */                                                                        \
    X(PASS_OVER, 0, false, false)   /* the micro-batch has ended */                                                   \
    X(GATHERED, 3, false, false)    /* unit, ticket, mark */                                                          \
    X(GRANT, 4, false, false)       /* engine, unit, memory or 0 to take it back, mark */                             \
    X(PUBLISH, 2, false, false)     /* which weights changed; the tensor, if one */                                   \
    X(BUCKET, 4, false, false)      /* bucket, memory, whether the window ends, priority */                           \
    X(CREDIT, 4, false, false)      /* engine, bucket, memory, mark */                                                \
    X(SETTLE, 4, false, false)      /* task, signature, cargo, next bucket */                                         \
    X(ACCESS, 2, false, false)      /* signature, request */                                                          \
    X(GRADS_READY, 1, false, false) /* ledger */                                                                      \
    X(MEASURED, 0, false, false)    /* LAMB has its norms */                                                          \
    X(SHORTAGE, 2, false, false)    /* engine, unit for which the pool has no room */                                 \
    X(EMPTY_POOL, 0, false, false)  /* of all gathered units */                                                       \
    X(BACKWARD, 0, false, false)    /* a window has its first gradients */                                            \
    X(CONTINUE, 0, false, false)    /* the stream is running out of pieces to update */                               \
    X(STORE, 1, false, false)       /* values for a piece */                                                          \
    X(MOVE, 7, false, false)        /* lane, ticket, whether it writes, volume, offset, memory, bytes */              \
    X(DISK_RANG, 0, false, false)   /* it has completions */                                                          \
    X(PROGRESS, 0, false, false)    /* to the host, whose long wait is not in vain */                                 \
    X(DRAIN, 1, false, false)       /* whether the stream has passed; DONE follows when the disk is idle */           \
    X(SAVE, 1, false, false)        /* job; DONE follows when the state has been copied */                            \
    X(FILLED, 1, false, false)      /* blocks so far */                                                               \
    X(SUMMED, 2, false, false)      /* first and end of the blocks that have checksums */                             \
    X(CHORE_DONE, 0, false, false)  /* a save's sync, commit or clean-up */                                           \
    X(SAVE_WORD, 3, true, true)     /* phase, round, whether it is committed; failure */                              \
    X(SAVED, 1, false, false)       /* engine, whose job is over */                                                   \
    X(FOLLOW_LIST, 2, false,                                                                                          \
      false)                     /* the units that the host will acquire, or 0 when it is free again; their count */  \
    X(ANNOUNCE, 2, true, false)  /* rank, cell; the shapes of what will be sent there */                              \
    X(SHAPES, 2, true, true)     /* the same, on its way */                                                           \
    X(ANNOUNCED, 2, true, false) /* engine, cell; shapes */                                                           \
    X(TRANSFER, 1, false, false) /* bundle */                                                                         \
    X(TRANSFERRED, 3, false, false) /* engine, bundle, mark */                                                        \
    X(REPORT, 4, true, true)        /* rank, route, ballots, its busy seconds; figures */                             \
    X(NOTICE, 4, true, true)        /* rank, route, ballots, kind; sentence */                                        \
    X(REQUESTS, 0, false, false)    /* a monitor may have sent some */                                                \
    X(CLOSED, 1, false, false)      /* link, whose peer stopped listening */                                          \
    X(PARK, 4, false, false) /* parcels, a bit for each that moves, whether they come back, whether the host waits */ \
    X(LOOK_UP, 2, false, false) /* a table that has this rank's entry, and gets the others'; an entry's size */       \
    X(ENTRY, 2, true, true)     /* round, rank; its entry */

typedef enum zc_message_type {
#define ZC_ENUMERATE(name, arguments, has_bytes, remote) ZC_MSG_##name,
    ZC_MESSAGE_TYPES(ZC_ENUMERATE) ZC_MESSAGE_TYPE_COUNT
} zc_message_type;

const char *zc_message_name(zc_message_type type);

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
