/* One vote after another. In round r a rank tells the rank 2^r after it all that it knows, so after log W rounds every
 * rank has the same tally. A tally holds only minima and maxima, which it does no harm to hear twice or early. */
#pragma once

#include "actors/actor.h"
#include "actors/sequencer/task.h"

typedef struct zc_vote_tally {
    zc_ballot least, greatest;
    uint64_t nearest, furthest; /* of the ranks' positions in the schedule */
    /* Maxima. If some rank waits in a GROUP, they are each rank's group or 0, and otherwise a request's numbers. */
    int64_t *numbers;
    size_t number_count;
    bool has_groups;
    bool has_ballots;
    uint32_t rounds_heard; /* a bit for each */
    uint64_t halted_at;    /* the least position at which a rank has stopped replaying, or UINT64_MAX */
} zc_vote_tally;

typedef struct zc_votes {
    const zc_actor *actor;
    int rank, ranks, rounds;
    uint64_t number; /* of the next or open one */
    bool is_open;
    int round;
    zc_vote_tally tallies[2]; /* a peer is at most one vote ahead */
} zc_votes;

zc_status zc_votes_init(zc_votes *votes, const zc_actor *actor, int rank, int ranks);
void zc_votes_free(zc_votes *votes);

static inline zc_vote_tally *zc_votes_tally(zc_votes *votes) {
    return &votes->tallies[votes->number % 2];
}

/* `request` may be NULL. */
void zc_votes_enter(zc_votes *votes, zc_ballot ballot, uint64_t position, const zc_request *request);
/* Tells all ranks that this one replays no further before the next vote. */
void zc_votes_halt(zc_votes *votes, uint64_t position);
/* Takes a VOTE or a HALT. False if it cannot be. */
bool zc_votes_hear(zc_votes *votes, const zc_message *message);
/* Passes on what it can. True once the tally of the open vote is complete. */
bool zc_votes_count(zc_votes *votes);
void zc_votes_close(zc_votes *votes);
