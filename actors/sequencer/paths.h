/* Finds the ranks of a tensor, sequence or expert group that have taken different paths.
 *
 * Such a group replays its collectives without a vote, and a group that has left the schedule skips them as a whole.
 * If only some of its ranks did, the others would wait for ever. So at each such turn a rank tells the next rank of its
 * group what it has done, and that one compares. Neither waits for the other. */
#pragma once

#include "actors/actor.h"
#include "base/fault.h"
#include "plan/plan.h"

typedef struct zc_noted_turn {
    uint64_t position, signature;
    bool is_waiting;
} zc_noted_turn;

typedef struct zc_paths {
    const zc_actor *actor;
    zc_fault *fault;
    int rank;
    /* By position, whichever of the two came first. Ranks are never further apart than one vote allows. */
    zc_noted_turn turns[2 * ZC_MOST_REPLAYED];
} zc_paths;

/* The signature is 0 for a turn that this rank skips. */
void zc_paths_take_turn(zc_paths *paths, zc_path_message turn);
/* False if it cannot be. */
bool zc_paths_hear(zc_paths *paths, zc_path_message turn);
