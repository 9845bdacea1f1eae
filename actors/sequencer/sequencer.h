/* The sequencer gives all ranks one order of collectives. An actor sends PROPOSE, issues the collective when it gets
 * the TURN, and answers TURN_OVER. It also gets the turns that only other ranks proposed, and then lends its part. */
#pragma once

#include "actors/monitor/gauges.h"
#include "actors/sequencer/task.h"
#include "actors/streams.h"
#include "base/fault.h"

typedef struct zc_sequencer_options {
    zc_comm *comm;
    zc_streams streams;
    zc_fault *fault;
    zc_gauges *gauges;
    bool is_alone; /* a new rank votes by itself until it has joined */
} zc_sequencer_options;

zc_status zc_sequencer_new(const zc_sequencer_options *options, zc_actor **actor);

/* Of two reductions, the lower `priority` goes first. A blocking collective's `signature` must be the same on all
 * ranks. With `needs_vote`, it is never replayed. `payload` and `after` come back with this rank's own turn. */
#define ZC_PROPOSAL(...) ZC_MESSAGE(PROPOSE, ZC_TO_SEQUENCER, __VA_ARGS__)

static inline void zc_end_turn(const zc_actor *actor) {
    zc_send(actor, ZC_MESSAGE(TURN_OVER, ZC_TO_SEQUENCER, 0));
}
