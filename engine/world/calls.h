/* The caller's side of the conversation with the actors: calls become messages, and every wait has a deadline. */
#pragma once

#include "actors/sequencer/task.h"
#include "engine/world/world.h"

/* Both fail while another call is running. zc_call_begin also fails after a fault, and between zc_collective_begin and
 * zc_collective_end. */
zc_status zc_call_claim(zc_world *world, const char *name);
zc_status zc_call_begin(zc_world *world, const char *name);
/* After a fault: stops all work, so that none touches the caller's memory later. */
void zc_call_halt(zc_world *world);
zc_status zc_call_end(zc_world *world, zc_status status);

/* The body of a public function that talks to the actors. */
#define ZC_RETURN_CALL(world, work)             \
    do {                                        \
        ZC_TRY(zc_call_begin(world, __func__)); \
        return zc_call_end(world, (work));      \
    } while (0)

/* The same for a call that takes the caller's stream. */
#define ZC_RETURN_STREAM_CALL(world, stream, work)                           \
    do {                                                                     \
        ZC_TRY(zc_call_begin(world, __func__));                              \
        zc_status outcome = (world)->device->adopt((world)->device, stream); \
        (world)->caller_handle = (stream);                                   \
        outcome = outcome == ZC_OK ? (work) : outcome;                       \
        zc_record_caller(world);                                             \
        return zc_call_end(world, outcome);                                  \
    } while (0)

/* These two are for a call that takes the caller's stream, and make no thread wait. */
static inline zc_event zc_record_caller(zc_world *world) {
    return world->caller_event = zc_record(world->device->caller_stream);
}

static inline void zc_caller_follows(const zc_world *world, zc_event event) {
    zc_wait(world->device->caller_stream, event);
}

static inline zc_status zc_check_root(const zc_world *world, const char *call, int root) {
    if (root < 0 || root >= world->place.world_size)
        return ZC_FAIL(ZC_ERR_INPUT, "%s: the root is %d, but the job has %d ranks", call, root,
                       world->place.world_size);
    return ZC_OK;
}

/* A layer's pass runs on one stage alone, so it can make no collective call. */
zc_status zc_check_outside_pass(const zc_world *world);
/* A new rank may build its engine alone, but not train or save. */
zc_status zc_check_has_joined(const zc_world *world);
void zc_set_op_timeout(zc_world *world, double seconds);

zc_status zc_tell(zc_world *world, const zc_message *message);
/* Hands the actors' answers to their clients without waiting. True if there was one. */
bool zc_read_answers(zc_world *world);
/* Waits a while for an answer. Call it in a loop on the condition awaited; it fails once the wait is too long. */
zc_status zc_await_answer(zc_world *world);
/* Sends, and waits for DONE. */
zc_status zc_ask(zc_world *world, const zc_message *message);
/* As zc_ask, for a request that is also allowed within a layer's pass. */
zc_status zc_ask_in_any_pass(zc_world *world, const zc_message *message);

/* A blocking collective: waits until all ranks have come with this task and signature, and carries out the request. */
zc_status zc_call_together(zc_world *world, zc_task task, uint64_t signature, zc_request request);
/* The same for one collective on host memory. */
zc_status zc_call_collective(zc_world *world, zc_task task, zc_collective collective);
/* A blocking collective with no request. It returns when all work so far has ended, that on the caller's streams
 * too. */
zc_status zc_call_together_idle(zc_world *world, zc_task task, uint64_t signature);
/* A request that needs no vote: it has no collective, or follows a blocking one in the same call. */
zc_status zc_run_request(zc_world *world, zc_request request);
