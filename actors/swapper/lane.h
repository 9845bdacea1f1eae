/* A lane brings offloaded state to where kernels can use it, and takes it home again.
 *
 * Nothing here waits. A lane queues its copies and checksums on the stream, has the swapper start each read or write
 * once the stream has come that far, and holds the stream at a gate until the data is there. Its buffers are loans
 * from a ring. A part that already lives where it is wanted is handed out in place, so actors need not know. */
#pragma once

#include "actors/actor.h"
#include "base/gate.h"
#include "plan/plan.h"
#include "storage/volume.h"

enum { ZC_MAX_LOANS = 128 };
/* Parking uses a lane's tickets and gate alone. A checkpoint's writes need neither, and yield to all others. */
enum { ZC_LANE_PARKING = ZC_LANE_COUNT, ZC_GATE_COUNT, ZC_LANE_SAVING = ZC_GATE_COUNT };

#define ZC_PART(part) (1U << (part))

typedef struct zc_wish {
    int bucket;
    size_t first, count; /* of this rank's shard: whole pieces */
    unsigned reads;      /* a bit for each part */
    unsigned writes;     /* a part that is not also read must be overwritten */
    bool on_host;        /* for the CPU's kernels, on a GPU rank */
} zc_wish;

typedef struct zc_loan {
    zc_wish wish;
    unsigned held, fetched, checked; /* parts that have room in it, that were asked for, and that are known good */
    uint64_t at;                     /* counts on past the ring's end */
    uint64_t ticket;                 /* the last move that uses its memory, or did so for an earlier loan */
    zc_mark copied;                  /* likewise the last copy */
    bool ahead;                      /* read ahead, and not yet borrowed */
} zc_loan;

typedef struct zc_lane {
    struct zc_rig *rig;
    const zc_actor *sender;
    int id;
    zc_gate gate;
    uint64_t tickets;
    zc_loan loans[ZC_MAX_LOANS];
    uint64_t first, end, head;
    zc_loan forgotten; /* the ticket and mark of the loans whose memory was given to others */
    zc_wish open;
    zc_loan *lent;
} zc_lane;

typedef struct zc_borrowed {
    void *of[ZC_PART_COUNT];
} zc_borrowed;

/* Starts the reads for a later borrowing, of the parts in `ready` alone. False if there is no room yet. */
bool zc_lane_read_ahead(zc_lane *lane, zc_wish wish, unsigned ready);
/* For the work that is queued next. One at a time, and only one part of it may need staging on a GPU. */
zc_borrowed zc_lane_borrow(zc_lane *lane, zc_wish wish);
void zc_lane_give_back(zc_lane *lane);
/* Whether borrowing this moves any data. */
bool zc_lane_is_needed(const zc_lane *lane, zc_wish wish);

/* Any range of a shard, wherever it lives, and host memory. */
typedef struct zc_copy {
    int bucket;
    zc_part part;
    size_t first, count;
    void *values;
    zc_dtype dtype;
    bool may_lag; /* outward: `values` need not be there before the stream is finished */
} zc_copy;

void zc_lane_copy_out(zc_lane *lane, zc_copy copy);
void zc_lane_copy_in(zc_lane *lane, zc_copy copy);

/* These three queue one step each. The first returns a ticket for the gate. */
uint64_t zc_lane_move(zc_lane *lane, bool writes, const zc_volume *volume, zc_piece range);
void zc_lane_seal(const zc_lane *lane, zc_volume *volume, zc_piece piece);
void zc_lane_check(const zc_lane *lane, zc_volume *volume, zc_piece piece);
