/* The collectives that a caller may use for itself, and the places of those that it queues itself. */
#include <stdlib.h>

#include "engine/world/calls.h"

zc_status zc_barrier(zc_world *world) {
    ZC_NEED(world);
    ZC_RETURN_CALL(world, zc_call_together(world, ZC_TASK_BARRIER, 0, (zc_request){0}));
}

zc_status zc_broadcast(zc_world *world, void *data, size_t bytes, int root) {
    ZC_NEED(world);
    if (bytes)
        ZC_NEED(data);
    ZC_TRY(zc_check_root(world, __func__, root));
    ZC_RETURN_CALL(world, zc_call_collective(world, ZC_TASK_BROADCAST, zc_broadcast_of(data, bytes, root)));
}

static zc_status run_on_device(zc_world *world, zc_task task, zc_collective collective) {
    if (collective.count && !world->device->reaches(world->device, collective.receive))
        return ZC_FAIL(ZC_ERR_INPUT, "%s: `data` is not the device's memory", world->call);
    collective.on_device = true;
    return zc_call_together(
        world, task, zc_mix(collective.count, (uint64_t)collective.root),
        (zc_request){.drains = true, zc_record_caller(world), .collectives = &collective, collective.count > 0});
}

zc_status zc_device_broadcast(zc_world *world, void *data, size_t bytes, int root, void *stream) {
    ZC_NEED(world);
    if (bytes)
        ZC_NEED(data);
    ZC_TRY(zc_check_root(world, __func__, root));
    ZC_RETURN_STREAM_CALL(world, stream,
                          run_on_device(world, ZC_TASK_DEVICE_BROADCAST, zc_broadcast_of(data, bytes, root)));
}

zc_status zc_device_all_gather(zc_world *world, void *data, size_t bytes, void *stream) {
    ZC_NEED(world);
    if (bytes)
        ZC_NEED(data);
    const void *own = bytes ? zc_element(data, ZC_U8, (size_t)world->place.rank * bytes) : NULL;
    zc_collective gather = {ZC_ALL_GATHER, .send = own, data, bytes, ZC_U8};
    ZC_RETURN_STREAM_CALL(world, stream, run_on_device(world, ZC_TASK_DEVICE_ALL_GATHER, gather));
}

/* A few maxima or minima of integers travel with the vote, and so wait for no work on the device. */
static zc_status all_reduce(zc_world *world, int64_t *data, size_t count, zc_dtype dtype, zc_reduce_op op) {
    int64_t numbers[ZC_MAX_NUMBERS], flip = op == ZC_MIN ? -1 : 0;
    if (dtype != ZC_I64 || op == ZC_SUM || count > ZC_MAX_NUMBERS)
        return zc_call_collective(world, ZC_TASK_ALL_REDUCE, zc_all_reduce_of(data, count, dtype, op));
    for (size_t i = 0; i < count; i++)
        numbers[i] = data[i] ^ flip;
    ZC_TRY(zc_call_together(world, ZC_TASK_ALL_REDUCE, zc_mix(count, op), (zc_request){numbers, count}));
    for (size_t i = 0; i < count; i++)
        data[i] = numbers[i] ^ flip;
    return ZC_OK;
}

zc_status zc_all_reduce(zc_world *world, void *data, size_t count, zc_dtype dtype, zc_reduce_op op) {
    ZC_NEED(world);
    if (count)
        ZC_NEED(data);
    if ((unsigned)dtype > ZC_U8 || (unsigned)op > ZC_MAX)
        return ZC_FAIL(ZC_ERR_INPUT, "zc_all_reduce: there is no type %d, or no operation %d", dtype, op);
    ZC_RETURN_CALL(world, all_reduce(world, data, count, dtype, op));
}

/* The same for the same members in any order. A list of all ranks is a group too, since it may overlap others. */
static zc_status name_group(const zc_world *world, const int *ranks, int count, uint64_t *name) {
    int size = world->place.world_size, rank = 0;
    uint64_t digest = 0;
    bool *is_member = calloc((size_t)size, sizeof *is_member);
    if (!is_member)
        return ZC_NO_MEMORY();
    int listed = 0;
    for (; listed < count && (rank = ranks[listed]) >= 0 && rank < size && !is_member[rank]; listed++) {
        is_member[rank] = true;
        digest += zc_mix(0, (uint64_t)rank);
    }
    bool has_own = is_member[world->place.rank];
    free(is_member);
    if (listed < count)
        return ZC_FAIL(ZC_ERR_INPUT, "%s: rank %d is listed twice, or is not among the job's %d", world->call, rank,
                       size);
    if (!has_own)
        return ZC_FAIL(ZC_ERR_INPUT, "%s: rank %d is not among the ranks that it lists", world->call,
                       world->place.rank);
    if (count < size && size > ZC_MAX_RANKS_WITH_GROUPS)
        return ZC_FAIL(ZC_ERR_INPUT, "%s: in a job of over %d ranks, all must take part", world->call,
                       ZC_MAX_RANKS_WITH_GROUPS);
    *name = size <= ZC_MAX_RANKS_WITH_GROUPS ? zc_group_name(digest, count) : 0;
    return ZC_OK;
}

static zc_status begin_own(zc_world *world, const int *ranks, int count, void *stream) {
    zc_event place = {0};
    zc_stream *guest;
    uint64_t group = 0;
    ZC_TRY(world->device->adopt_guest(world->device, stream, &guest));
    if (ranks && !world->member.is_new)
        ZC_TRY(name_group(world, ranks, count, &group));
    ZC_TRY(
        zc_call_together(world, group ? ZC_TASK_GROUP : ZC_TASK_OWN, 0, (zc_request){.group = group, .place = &place}));
    /* While it waited, this thread may have queued the freeing of a buffer, which must not meet its collective. */
    zc_queue_await(place.stream->queue, zc_queue_position(place.stream->queue));
    zc_wait(guest, place);
    world->is_in_own_collective = true;
    return ZC_OK;
}

zc_status zc_collective_begin(zc_world *world, const int *ranks, int count, void *stream) {
    ZC_NEED(world);
    ZC_RETURN_CALL(world, begin_own(world, ranks, count, stream));
}

zc_status zc_collective_end(zc_world *world, void *stream) {
    ZC_NEED(world);
    ZC_TRY(zc_call_claim(world, __func__));
    zc_stream *guest = NULL;
    zc_status status = world->is_in_own_collective
                           ? world->device->adopt_guest(world->device, stream, &guest)
                           : ZC_FAIL(ZC_ERR_USAGE, "zc_collective_end needs a zc_collective_begin before it");
    if (status == ZC_OK) {
        world->is_in_own_collective = false;
        status = zc_tell(world, ZC_MESSAGE(RESUME, ZC_TO_SEQUENCER, zc_record(guest)));
    }
    return zc_call_end(world, status);
}
