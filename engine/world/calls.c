#include "engine/world/calls.h"

#include <math.h>
#include <stdio.h>

#include "actors/sequencer/sequencer.h"
#include "base/machine.h"
#include "base/numbers.h"

/* Seconds. A wait is summed from slices, so that time spent suspended counts as one slice at most. */
#define SLICE_S 0.25
#define FULL_MAILBOX_PAUSE_S 0.001

zc_status zc_call_claim(zc_world *world, const char *name) {
    const char *running = NULL, *alias = world->alias;
    name = alias ? alias : zc_call_names_find(&world->call_names, name);
    if (!atomic_compare_exchange_strong(&world->call, &running, name))
        return ZC_FAIL(ZC_ERR_USAGE, "%s was called during %s; a world takes one call at a time", name, running);
    world->waited = 0;
    return ZC_OK;
}

zc_status zc_call_begin(zc_world *world, const char *name) {
    ZC_TRY(zc_call_claim(world, name));
    if (world->is_in_own_collective && !zc_fault_raised(&world->fault))
        return zc_call_end(world,
                           ZC_FAIL(ZC_ERR_USAGE, "%s was called between zc_collective_begin and _end", world->call));
    return zc_fault_raised(&world->fault) ? zc_call_end(world, ZC_OK) : ZC_OK;
}

void zc_call_halt(zc_world *world) {
    zc_loop_stop(world->work);
    for (int i = 0; i < ZC_STREAM_COUNT && zc_stream_at(&world->streams, i); i++)
        zc_stream_drain(zc_stream_at(&world->streams, i));
}

zc_status zc_call_end(zc_world *world, zc_status status) {
    zc_status verdict = world->fault.status;
    if (verdict != ZC_OK)
        zc_call_halt(world);
    world->sound_calls += verdict == ZC_OK;
    /* Any other error may only be what the loss of a rank has led to. */
    if (verdict == ZC_ERR_RECOVER || (verdict != ZC_OK && status == ZC_OK))
        status = zc_fault_check(&world->fault);
    world->call = world->gauges.waits_in = NULL;
    return status;
}

bool zc_read_answers(zc_world *world) {
    bool any = false;
    for (zc_message answer; zc_loop_hear(world->work, &answer); any = true) {
        uint32_t actor = answer.to & ~ZC_FOR_CALLER;
        const zc_client *client = answer.to & ZC_FOR_CALLER
                                      ? &world->clients[actor / ZC_ADDRESS_STRIDE - 1][actor % ZC_ADDRESS_STRIDE]
                                      : NULL;
        if (client && client->take)
            client->take(client->context, &answer);
        zc_mailbox_discard(&answer);
        world->done |= answer.type == ZC_MSG_DONE;
        world->waited = 0;
        world->gauges.waits_in = NULL;
    }
    return any;
}

void zc_set_op_timeout(zc_world *world, double seconds) {
    world->gauges.op_timeout_s = world->place.op_timeout_s = seconds;
}

static void report_overdue(zc_world *world, bool is_final, double seconds) {
    zc_wait_report report = zc_gauges_describe_wait(&world->gauges, world->call, is_final, seconds);
    zc_message *message = ZC_MESSAGE(OVERDUE, ZC_TO_SUPERVISOR, is_final);
    message->bytes = report.text;
    message->size = strlen(report.text);
    world->overdue[is_final] = zc_loop_tell(world->watch, message);
}

static zc_status await_within(zc_world *world, double slice) {
    ZC_TRY(zc_fault_check(&world->fault));
    if (zc_read_answers(world))
        return ZC_OK;
    world->overdue[false] &= world->waited > 0;
    bool is_final = world->waited >= world->place.op_timeout_s;
    if ((is_final || world->waited >= world->place.timeout_s) && !world->overdue[is_final])
        report_overdue(world, is_final, is_final ? world->place.op_timeout_s : world->place.timeout_s);
    double start = zc_now();
    world->gauges.waits_in = world->call;
    zc_loop_await(world->work, slice);
    double seconds = zc_now() - start;
    world->waited += fmin(seconds, 2 * SLICE_S);
    world->waited_in_all += seconds;
    zc_gauges_trace(&world->gauges, ZC_CALLER_TRACK, world->call, start, seconds);
    if (!zc_read_answers(world) && world->waited > SLICE_S / 2 && world->place.interrupted &&
        world->place.interrupted(world->place.context))
        zc_fault_raise(&world->fault, ZC_ERR_INTERRUPTED, "rank %d was interrupted in %s", world->place.rank,
                       world->call);
    return ZC_OK;
}

zc_status zc_await_answer(zc_world *world) {
    return await_within(world, fmin(SLICE_S, world->place.op_timeout_s));
}

zc_status zc_tell(zc_world *world, const zc_message *message) {
    while (!zc_loop_tell(world->work, message))
        ZC_TRY(await_within(world, FULL_MAILBOX_PAUSE_S));
    return ZC_OK;
}

zc_status zc_check_outside_pass(const zc_world *world) {
    return world->is_in_pass ? ZC_FAIL(ZC_ERR_USAGE, "%s cannot be called within a layer's pass", world->call) : ZC_OK;
}

zc_status zc_check_has_joined(const zc_world *world) {
    return world->member.is_new
               ? ZC_FAIL(ZC_ERR_RECOVER, "%s: this rank is new, and has yet to join the job", world->call)
               : ZC_OK;
}

zc_status zc_ask(zc_world *world, const zc_message *message) {
    ZC_TRY(zc_check_outside_pass(world));
    return zc_ask_in_any_pass(world, message);
}

zc_status zc_ask_in_any_pass(zc_world *world, const zc_message *message) {
    ZC_TRY(zc_fault_check(&world->fault));
    world->done = false;
    zc_gauges_note(&world->gauges, "called %s", world->call);
    ZC_TRY(zc_tell(world, message));
    while (!world->done) {
        zc_status status = zc_await_answer(world);
        if (status != ZC_OK) {
            zc_call_halt(world); /* the message may point into the caller's frame */
            return status;
        }
    }
    return ZC_OK;
}

zc_status zc_call_together(zc_world *world, zc_task task, uint64_t signature, zc_request request) {
    return zc_ask(world, ZC_PROPOSAL(task, 0, ZC_TO_SEQUENCER, .signature = signature, .payload = &request));
}

zc_status zc_call_collective(zc_world *world, zc_task task, zc_collective collective) {
    uint64_t signature =
        zc_mix(zc_mix(zc_mix(collective.count, collective.dtype), collective.op), (uint64_t)collective.root);
    return zc_call_together(world, task, signature, (zc_request){.collectives = &collective, 1});
}

zc_status zc_call_together_idle(zc_world *world, zc_task task, uint64_t signature) {
    return zc_call_together(world, task, signature, (zc_request){.drains = true, world->caller_event});
}

zc_status zc_run_request(zc_world *world, zc_request request) {
    return zc_ask(world, ZC_MESSAGE(RUN, ZC_TO_SEQUENCER, &request));
}
