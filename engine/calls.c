/* Turns the host's calls into messages, and waits for the replies under a deadline. */
#include <math.h>
#include <stdio.h>

#include "base/machine.h"
#include "base/numbers.h"
#include "engine/world.h"

/* Seconds. A wait is summed from slices, so that time spent suspended counts as one slice at most. */
#define SLICE_S 0.25
#define FULL_MAILBOX_PAUSE_S 0.001

zc_status zc_call_claim(zc_world *world, const char *name) {
    const char *running = NULL, *alias = world->alias;
    name = alias ? alias : name;
    if (!atomic_compare_exchange_strong(&world->call, &running, name))
        return ZC_FAIL(ZC_ERR_USAGE, "%s was called during %s; a world takes one call at a time", name, running);
    world->waited = 0;
    return ZC_OK;
}

zc_status zc_call_begin(zc_world *world, const char *name) {
    ZC_TRY(zc_call_claim(world, name));
    return zc_fault_raised(&world->fault) ? zc_call_end(world, ZC_OK) : ZC_OK;
}

void zc_call_halt(zc_world *world) {
    zc_loop_stop(world->work);
    zc_stream_drain(world->stream);
}

zc_status zc_call_end(zc_world *world, zc_status status) {
    if (zc_fault_raised(&world->fault))
        zc_call_halt(world);
    status = status == ZC_OK ? zc_fault_check(&world->fault) : status;
    world->call = world->gauges.waits_in = NULL;
    return status;
}

static void take_done(zc_world *world, zc_mark mark) {
    world->done = true;
    world->done_mark = mark;
}

bool zc_read_replies(zc_world *world) {
    bool any = false;
    for (zc_message reply; zc_channel_receive(zc_loop_channel(world->work), NULL, &reply); any = true) {
        if (reply.type == ZC_MSG_GRANT)
            zc_engine_take_grant(world->engines[reply.arg[0]], (int)reply.arg[1], zc_arg_pointer(reply.arg[2]),
                                 reply.arg[3]);
        else if (reply.type == ZC_MSG_CREDIT)
            zc_engine_take_credit(world->engines[reply.arg[0]], (int)reply.arg[1], zc_arg_pointer(reply.arg[2]),
                                  reply.arg[3]);
        else if (reply.type == ZC_MSG_SHORTAGE)
            zc_engine_take_shortage(world->engines[reply.arg[0]], (int)reply.arg[1]);
        else if (reply.type == ZC_MSG_SAVED)
            zc_engine_take_outcome(world->engines[reply.arg[0]]);
        else if (reply.type == ZC_MSG_ANNOUNCED)
            zc_engine_take_shapes(world->engines[reply.arg[0]], &reply);
        else if (reply.type == ZC_MSG_TRANSFERRED)
            zc_engine_take_transfer(world->engines[reply.arg[0]], zc_arg_pointer(reply.arg[1]), reply.arg[2]);
        else if (reply.type == ZC_MSG_DONE)
            take_done(world, reply.arg[0]);
        world->waited = 0;
        world->gauges.waits_in = NULL;
    }
    return any;
}

static void report_overdue(zc_world *world, bool is_final, double seconds) {
    char sentence[ZC_FAULT_MAX / 2];
    zc_subject subject = zc_open_vote(&world->gauges);
    bool has_unit = subject.task == ZC_TASK_GATHER || subject.task == ZC_TASK_REDUCE;
    zc_message *message = ZC_MESSAGE(OVERDUE, ZC_TO_SUPERVISOR, is_final);
    message->bytes = sentence;
    message->size =
        (size_t)snprintf(sentence, sizeof sentence, "%s%.100s in step %llu\nrank %d waited %g s%s in %s",
                         !has_unit                        ? ""
                         : subject.task == ZC_TASK_GATHER ? "the gather of "
                                                          : "the reduction of ",
                         has_unit ? zc_engine_name_subject(world->engines[subject.engine], subject) : world->call,
                         (unsigned long long)zc_gauges_figures(&world->gauges).step + 1, world->place.rank, seconds,
                         is_final ? " (zerocast.op_timeout_s)" : "", world->call);
    world->overdue[is_final] = zc_channel_send(zc_loop_channel(world->watch), NULL, message);
}

static zc_status await_within(zc_world *world, double slice) {
    ZC_TRY(zc_fault_check(&world->fault));
    if (zc_read_replies(world))
        return ZC_OK;
    world->overdue[false] &= world->waited > 0;
    bool is_final = world->waited >= world->place.op_timeout_s;
    if ((is_final || world->waited >= world->place.timeout_s) && !world->overdue[is_final])
        report_overdue(world, is_final, is_final ? world->place.op_timeout_s : world->place.timeout_s);
    double start = zc_now();
    world->gauges.waits_in = world->call;
    zc_channel_await(zc_loop_channel(world->work), world->fault.bell, slice);
    double seconds = zc_now() - start;
    world->waited += fmin(seconds, 2 * SLICE_S);
    world->waited_in_all += seconds;
    zc_gauges_trace(&world->gauges, ZC_HOST_TRACK, world->call, start, seconds);
    if (!zc_read_replies(world) && world->waited > SLICE_S / 2 && world->place.interrupted &&
        world->place.interrupted(world->place.context))
        zc_fault_raise(&world->fault, ZC_ERR_INTERRUPTED, "rank %d was interrupted in %s", world->place.rank,
                       world->call);
    return ZC_OK;
}

zc_status zc_await_reply(zc_world *world) {
    return await_within(world, fmin(SLICE_S, world->place.op_timeout_s));
}

zc_status zc_tell(zc_world *world, const zc_message *message) {
    while (!zc_channel_send(zc_loop_channel(world->work), NULL, message))
        ZC_TRY(await_within(world, FULL_MAILBOX_PAUSE_S));
    return ZC_OK;
}

zc_status zc_check_outside_pass(const zc_world *world) {
    return world->is_in_pass ? ZC_FAIL(ZC_ERR_USAGE, "%s cannot be called within a layer's pass", world->call) : ZC_OK;
}

zc_status zc_ask(zc_world *world, const zc_message *message) {
    ZC_TRY(zc_check_outside_pass(world));
    ZC_TRY(zc_fault_check(&world->fault));
    world->done = false;
    zc_gauges_note(&world->gauges, "called %s", world->call);
    ZC_TRY(zc_tell(world, message));
    while (!world->done) {
        zc_status status = zc_await_reply(world);
        if (status != ZC_OK) {
            zc_call_halt(world); /* the message may point into the caller's frame */
            return status;
        }
    }
    return ZC_OK;
}

zc_status zc_meet(zc_world *world, zc_task task, uint64_t signature, zc_errand errand) {
    zc_message proposal = zc_proposal(task, 0, ZC_TO_SEQUENCER, 0, signature, zc_pointer_arg(&errand));
    return zc_ask(world, &proposal);
}

zc_status zc_meet_for(zc_world *world, zc_task task, zc_collective collective) {
    uint64_t signature = zc_mix(zc_mix(collective.count, collective.dtype), collective.op);
    return zc_meet(world, task, zc_mix(signature, (uint64_t)collective.root), (zc_errand){.collective = &collective});
}

void zc_mark_host(zc_world *world) {
    world->host_mark = world->device->mark(world->device->host_stream);
}

zc_status zc_follow_host(zc_world *world) {
    zc_message proposal = zc_proposal(ZC_TASK_FOLLOW, 0, ZC_TO_SEQUENCER, 0, 0, world->host_mark);
    return world->host_mark ? zc_tell(world, &proposal) : ZC_OK;
}

void zc_host_follows(const zc_world *world, zc_mark mark) {
    world->device->wait(world->device->host_stream, world->stream, mark);
}
