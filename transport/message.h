/* Control messages, and their form on the wire: the msgpack array
 *
 *     [version, job key, type, addressee, [words...], bytes]
 *
 * Each type has a struct of its own, which travels as its 64-bit words. The type also fixes whether it has bytes, and
 * whether it may come from another process. One that may has only fields that any 64 bits are a value of. */
#pragma once

#include "base/device.h"
#include "base/status.h"

enum { ZC_PROTOCOL_VERSION = 1, ZC_MAX_WORDS = 14, ZC_MAX_MESSAGE = 32 << 10 };
enum { ZC_LOCAL = 0, ZC_REMOTE = 1, ZC_WITH_BYTES = 2 };

/* What a rank wants to do next. Ballots compare word by word; see actors/sequencer. */
typedef struct zc_ballot {
    uint64_t urgency, subject, signature, voter;
} zc_ballot;

#define ZC_NO_FIELDS uint64_t unused;

/* X(NAME, name, traits, fields). The numbers are on the wire, and ranks of other versions must understand the first
 * three. A message borrows what it points to, until the answer that its comment names. */
/* clang-format off */
#define ZC_MESSAGE_TYPES(X)                                                                                            \
    /* ---- Joining, and the supervisor ---- */                                                                        \
    X(HELLO, hello, ZC_REMOTE | ZC_WITH_BYTES, uint64_t rank;)          /* with its zc_rank_info */                    \
    X(WELCOME, welcome, ZC_REMOTE | ZC_WITH_BYTES, ZC_NO_FIELDS)        /* with a zc_welcome */                        \
    X(REFUSED, refused, ZC_REMOTE | ZC_WITH_BYTES, uint64_t status;)    /* with a sentence */                          \
    X(HEARTBEAT, heartbeat, ZC_REMOTE, uint64_t rank;)                                                                 \
    X(INQUIRY, inquiry, ZC_REMOTE | ZC_WITH_BYTES, uint64_t is_final, round, side, key;) /* with a claim */            \
    X(VERDICT, verdict, ZC_REMOTE | ZC_WITH_BYTES, uint64_t status, silent;) /* with a sentence; a rank plus one */    \
    X(GOODBYE, goodbye, ZC_REMOTE, uint64_t rank;)                                                                     \
    X(START, start, ZC_LOCAL, ZC_NO_FIELDS)                                                                            \
    X(TICK, tick, ZC_LOCAL, ZC_NO_FIELDS)                                                                              \
    X(FAULT, fault, ZC_LOCAL, ZC_NO_FIELDS)                             /* the world's fault was raised */             \
    X(EXITED, exited, ZC_LOCAL, int link;)                                                                             \
    X(CLOSED, closed, ZC_LOCAL, int link;)                              /* its peer has stopped listening */           \
    X(MOURN, mourn, ZC_LOCAL, int process;)                             /* its last messages had time to arrive */     \
    /* With what the caller waits for, a newline, and how long. */                                                     \
    X(OVERDUE, overdue, ZC_WITH_BYTES, bool is_final;)                                                                 \
    X(CONCLUDE, conclude, ZC_LOCAL, bool is_final; uint64_t round;)     /* an inquiry has had its time */              \
    X(LEAVE, leave, ZC_LOCAL, ZC_NO_FIELDS)                             /* all ranks have agreed to */                 \
    X(SET_TIMEOUT, set_timeout, ZC_LOCAL, double seconds;)                                                             \
    /* ---- The monitor, and the directory ---- */                                                                     \
    X(REPORT, report, ZC_REMOTE | ZC_WITH_BYTES, uint64_t rank, route, progress; double busy_s;) /* with figures */    \
    X(NOTICE, notice, ZC_REMOTE | ZC_WITH_BYTES, uint64_t rank, route, progress, kind;) /* with a sentence */          \
    X(REQUESTS, requests, ZC_LOCAL, ZC_NO_FIELDS)                       /* a monitor may have sent some */             \
    X(LOOK_UP, look_up, ZC_LOCAL, void *table; size_t entry_size;)      /* it gets the others' entries; DONE */        \
    X(ENTRY, entry, ZC_REMOTE | ZC_WITH_BYTES, uint64_t round, rank;)                                                  \
    /* ---- The loop ---- */                                                                                           \
    X(ATTACH, attach, ZC_LOCAL, uint32_t address; struct zc_actor *actor;) /* NULL detaches */                         \
    X(STOP, stop, ZC_LOCAL, ZC_NO_FIELDS)                               /* to a loop, and from it to its actors */     \
    X(DONE, done, ZC_LOCAL, ZC_NO_FIELDS)                               /* to the caller, whose wait is over */        \
    X(PROGRESS, progress, ZC_LOCAL, ZC_NO_FIELDS)                       /* or whose long wait is not in vain */        \
    /* ---- The sequencer ---- */                                                                                      \
    X(PROPOSE, propose, ZC_LOCAL, int task, index; uint32_t actor; bool needs_vote; uint64_t priority, signature;      \
      const char *name; void *payload; zc_event after;)                                                                \
    X(TURN, turn, ZC_LOCAL, int task, index; bool is_mine; void *payload; zc_event after;) /* TURN_OVER */             \
    X(TURN_OVER, turn_over, ZC_LOCAL, ZC_NO_FIELDS)                                                                    \
    X(RUN, run, ZC_LOCAL, const struct zc_request *request;)            /* with no vote of its own; DONE */            \
    X(FOLLOW_LIST, follow_list, ZC_LOCAL, bool follows;)                /* as do all replicas */                       \
    X(RESUME, resume, ZC_LOCAL, zc_event after;)                        /* the caller's own collective is queued */    \
    X(HALT, halt, ZC_REMOTE, uint64_t vote, position;)                  /* a rank has stopped replaying there */       \
    X(VOTE, vote, ZC_REMOTE | ZC_WITH_BYTES, uint64_t vote, round, nearest, furthest, has_groups;                      \
      zc_ballot least, greatest;)                                       /* with numbers */                             \
    X(PATH, path, ZC_REMOTE, uint64_t position, subject, signature;)    /* to the next rank of a group */              \
    /* ---- The param-owner ---- */                                                                                    \
    /* `memory` is for the unit, after a SHORTAGE. */                                                                  \
    X(ACQUIRE, acquire, ZC_LOCAL, int unit; bool window_ends; void *memory; zc_event after;)                           \
    X(RELEASE, release, ZC_LOCAL, int unit; zc_event read;)                                                            \
    X(PASS_OVER, pass_over, ZC_LOCAL, ZC_NO_FIELDS)                     /* the micro-batch has ended */                \
    X(EXPECT, expect, ZC_LOCAL, const int *units; int count;)           /* the caller will acquire these; DONE */      \
    X(GATHERED, gathered, ZC_LOCAL, int unit; uint64_t ticket; zc_event event;)                                        \
    X(GRANT, grant, ZC_LOCAL, int unit; void *memory; zc_event event;)  /* NULL takes it back */                       \
    X(SHORTAGE, shortage, ZC_LOCAL, int unit;)                          /* the pool has no room for it */              \
    X(EMPTY_POOL, empty_pool, ZC_LOCAL, ZC_NO_FIELDS)                                                                  \
    /* The new weights of the resident buckets in this range, or of the others, are there at the event. */             \
    X(UPDATED, updated, ZC_LOCAL, int first_bucket, end_bucket; bool are_resident; zc_event event;)                    \
    X(PUBLISH, publish, ZC_LOCAL, int change, tensor;)                  /* a zc_change is complete; REFRESHED */       \
    /* The resident buckets before this one are whole at the event. With INT_MAX, so is everything. */                 \
    X(REFRESHED, refreshed, ZC_LOCAL, int end_bucket; zc_event event;)                                                 \
    /* ---- The grad-bucketer ---- */                                                                                  \
    X(BUFFER, buffer, ZC_LOCAL, int reduction; bool window_ends; void *memory; uint64_t priority;                      \
      zc_event filled;)                                                 /* CREDIT */                                   \
    X(CREDIT, credit, ZC_LOCAL, int reduction; void *memory; zc_event read;)                                           \
    X(FLUSH, flush, ZC_LOCAL, int next_reduction;)                      /* what only partial sums hold */              \
    X(SET_SCALE, set_scale, ZC_LOCAL, uint64_t steps; double scale;)    /* of the gradients, for top-k */              \
    X(OPEN_SUMS, open_sums, ZC_LOCAL, int bucket;)                      /* for the caller to read or write */          \
    X(MEASURE_SUMS, measure_sums, ZC_LOCAL, int bucket;)                /* which it has written */                     \
    X(DROP_WINDOW, drop_window, ZC_LOCAL, ZC_NO_FIELDS)                                                                \
    X(END_WINDOW, end_window, ZC_LOCAL, struct zc_step_request *step;)  /* DONE, from the optimizer */                 \
    X(SUMS_FREE, sums_free, ZC_LOCAL, zc_event read;)                                                                  \
    /* ---- The optimizer ---- */                                                                                      \
    X(BACKWARD, backward, ZC_LOCAL, ZC_NO_FIELDS)                       /* a window has its first gradients */         \
    X(SUMS_READY, sums_ready, ZC_LOCAL, struct zc_step_request *step; zc_event event;)                                 \
    X(JUDGED, judged, ZC_LOCAL, ZC_NO_FIELDS)                           /* the verdict is in host memory */            \
    X(MEASURED, measured, ZC_LOCAL, ZC_NO_FIELDS)                       /* and so are LAMB's norms */                  \
    /* To the caller: whole tensors for its optimizer, which are there at the event. WORKED */                         \
    X(OWNED, owned, ZC_LOCAL, int round, count; const zc_owned_tensor *tensors; zc_event ready;)                       \
    X(WORKED, worked, ZC_LOCAL, int round; zc_event event;)                                                            \
    X(VISIT, visit, ZC_LOCAL, const struct zc_progress *progress;)      /* OWNED without gradients; DONE */            \
    /* ---- The swapper ---- */                                                                                        \
    /* With the zc_shards that will be staged next. It reads only the parts in `ready`. */                             \
    X(READ_AHEAD, read_ahead, ZC_WITH_BYTES, int channel; unsigned ready;)                                             \
    X(STAGE, stage, ZC_LOCAL, struct zc_staging *staging; uint32_t actor;) /* STAGED */                                \
    X(STAGED, staged, ZC_LOCAL, zc_event ready;)                                                                       \
    X(STORE, store, ZC_LOCAL, int channel; uint32_t actor; zc_event used;) /* what was staged; STORED */               \
    X(STORED, stored, ZC_LOCAL, zc_event event;)                                                                       \
    X(COPY, copy, ZC_LOCAL, const struct zc_copy *copies; int count; bool is_inward;) /* DONE */                       \
    /* The same for another actor, which need not wait for the copies. COPY_QUEUED */                                  \
    X(QUEUE_COPY, queue_copy, ZC_LOCAL, const struct zc_copy *copies; int count; bool is_inward; uint32_t actor;       \
      zc_event after;)                                                                                                 \
    X(COPY_QUEUED, copy_queued, ZC_LOCAL, zc_event event;)                                                             \
    X(MOVE, move, ZC_LOCAL, int lane; bool writes; uint64_t ticket, offset; const struct zc_volume *volume;            \
      char *memory; size_t bytes;)                                      /* its stream has come that far */             \
    X(DISK_READY, disk_ready, ZC_LOCAL, ZC_NO_FIELDS)                   /* it has completions */                       \
    X(USE_DISK, use_disk, ZC_LOCAL, struct zc_mover *mover; int eventfd;) /* it takes the mover over */                \
    X(DRAIN, drain, ZC_LOCAL, ZC_NO_FIELDS)                             /* DONE when the disk is idle */               \
    X(OFFLOAD, offload, ZC_LOCAL, struct zc_offloaded_buffer *buffers; uint64_t arenas; bool comes_back,               \
      is_awaited;)                                                      /* a bit for each that moves; DONE */          \
    X(SAVE, save, ZC_LOCAL, struct zc_save_job *job;)                   /* DONE when it is copied, and then SAVED */   \
    X(FILLED, filled, ZC_LOCAL, size_t blocks;)                                                                        \
    X(SUMMED, summed, ZC_LOCAL, size_t first, end;)                     /* these blocks have their checksums */        \
    X(CHORE_DONE, chore_done, ZC_LOCAL, ZC_NO_FIELDS)                   /* a save's sync, commit or clean-up */        \
    X(SAVE_WORD, save_word, ZC_REMOTE | ZC_WITH_BYTES, uint64_t phase, round, is_committed;) /* with a failure */      \
    X(SAVED, saved, ZC_LOCAL, ZC_NO_FIELDS)                                                                            \
    /* Copies the state to a section of this rank's image. MIRROR sends some of that on, or all that is left. */       \
    X(SNAPSHOT, snapshot, ZC_LOCAL, const struct zc_images *images; int section; uint64_t version;)                    \
    X(MIRROR, mirror, ZC_LOCAL, bool finishes;)                                                                        \
    /* ---- The pipeline-stage ---- */                                                                                 \
    X(SHAPES, shapes, ZC_REMOTE | ZC_WITH_BYTES, uint64_t rank, cell;)  /* of what will be sent there */               \
    X(TRANSFER, transfer, ZC_LOCAL, struct zc_bundle *bundle; zc_event after;) /* TRANSFERRED */                       \
    X(TRANSFERRED, transferred, ZC_LOCAL, struct zc_bundle *bundle; zc_event event;)
/* clang-format on */

typedef enum zc_message_type {
#define ZC_ENUMERATE(NAME, name, traits, ...) ZC_MSG_##NAME,
    ZC_MESSAGE_TYPES(ZC_ENUMERATE) ZC_MESSAGE_TYPE_COUNT
} zc_message_type;

#define ZC_DECLARE_FIELDS(NAME, name, traits, ...) \
    typedef struct zc_##name##_message {           \
        __VA_ARGS__                                \
    } zc_##name##_message;
ZC_MESSAGE_TYPES(ZC_DECLARE_FIELDS)

typedef struct zc_message {
    zc_message_type type;
    uint32_t to;
    union {
        uint64_t words[ZC_MAX_WORDS];
        /* The second name lets ZC_MESSAGE check the fields against the type. */
#define ZC_DECLARE_MEMBER(NAME, name, traits, ...) zc_##name##_message name, as_##NAME;
        ZC_MESSAGE_TYPES(ZC_DECLARE_MEMBER)
    };
    const char *bytes; /* borrowed, and without a NUL */
    size_t size;
} zc_message;

#define ZC_MESSAGE(NAME, addressee, ...) \
    (&(zc_message){.type = ZC_MSG_##NAME, .to = (addressee), .as_##NAME = {__VA_ARGS__}})

const char *zc_message_name(zc_message_type type);
/* Returns the length, or 0 if the message is too long. */
size_t zc_message_encode(const zc_message *message, uint64_t key, char frame[ZC_MAX_MESSAGE]);
/* False unless the frame is exactly one well-formed message under `key`. `bytes` then points into the frame. */
bool zc_message_decode(const char *frame, size_t size, uint64_t key, bool remote, zc_message *message);
