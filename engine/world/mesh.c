#include "engine/world/mesh.h"

#include <stdlib.h>

#include "actors/sequencer/sequencer.h"
#include "base/numbers.h"
#include "conf/config.h"

zc_status zc_form_group(zc_world *world, zc_task task, zc_comm *comm, zc_axis axis, const zc_ranks *mine) {
    uint64_t name = (uint64_t)axis.size << 32 | (uint64_t)axis.stride << 1 | (comm != world->comm),
             *formed = world->formed;
    while (formed < world->formed + ZC_MAX_FORMED && *formed && *formed != name)
        formed++;
    if (mine->count <= 1)
        return ZC_OK;
    if (formed == world->formed + ZC_MAX_FORMED)
        return ZC_FAIL(ZC_ERR_USAGE, "a world's engines group its ranks in at most %d ways", ZC_MAX_FORMED);
    return *formed ? ZC_OK
                   : zc_call_together(world, task, *formed = name, (zc_request){.comm = comm, .new_group = mine});
}

/* ---- The caller's groups ---- */

static zc_axis axis_of(const zc_group *group) {
    return (zc_axis){group->ranks, group->stride};
}

/* That group, or the end of the list. */
static zc_mesh_ranks *find_group(zc_world *world, zc_axis axis) {
    zc_mesh_ranks *its = world->mesh_groups;
    while (its->members && (its->axis.size != axis.size || its->axis.stride != axis.stride))
        its++;
    return its;
}

static zc_ranks ranks_of(const zc_world *world, const zc_mesh_ranks *group) {
    return group->axis.size == world->place.world_size ? (zc_ranks){0} : (zc_ranks){group->members, group->axis.size};
}

static zc_status add_group(zc_world *world, zc_axis axis) {
    zc_mesh_ranks *its = find_group(world, axis), added = {axis};
    if (its->members || axis.size == 1)
        return ZC_OK;
    if (its == world->mesh_groups + ZC_MAX_FORMED)
        return ZC_FAIL(ZC_ERR_USAGE, "a world's meshes group its ranks in at most %d ways", ZC_MAX_FORMED);
    if (!(added.members = calloc((size_t)axis.size, sizeof *added.members)))
        return ZC_NO_MEMORY();
    for (int i = 0; i < axis.size; i++)
        added.members[i] = zc_axis_member(axis, world->place.rank, i);
    *its = added;
    zc_ranks mine = ranks_of(world, its);
    return zc_form_group(world, ZC_TASK_NEW_GROUP, world->comm, axis, &mine);
}

void zc_mesh_groups_free(zc_world *world) {
    for (zc_mesh_ranks *its = world->mesh_groups; its->members; its++)
        free(its->members);
    memset(world->mesh_groups, 0, sizeof world->mesh_groups);
    memset(world->formed, 0, sizeof world->formed);
}

zc_status zc_fit_to_world(const zc_world *world, zc_settings *settings) {
    int ranks = world->place.world_size, stages = ranks < settings->pipe_stages ? ranks : (int)settings->pipe_stages;
    const zc_degrees *degrees = &settings->degrees;
    if (!world->member.view)
        return ZC_OK;
    if (ranks % (stages * degrees->tensor * degrees->sequence) || ranks % (stages * degrees->expert))
        return ZC_FAIL(ZC_ERR_INPUT, "the job has gone from %d ranks to %d, which this config's mesh does not divide",
                       world->member.first_size, ranks);
    zc_settings_resize(settings, ranks, stages);
    return ZC_OK;
}

static zc_status give_group(zc_world *world, const zc_config *config, zc_mesh_axis name, zc_group *group) {
    zc_resolved *resolved;
    if (name < ZC_AXIS_DATA || name > ZC_AXIS_PIPELINE)
        return ZC_FAIL(ZC_ERR_INPUT, "%s: there is no axis %d", world->call, name);
    ZC_TRY(zc_config_resolve(config, (zc_job){world->member.first_size, .only_mesh = true}, &resolved));
    resolved->settings.micro_batch = 1;
    zc_status status = zc_fit_to_world(world, &resolved->settings);
    zc_axis axis = zc_mesh_axis_of(&resolved->settings, world->place.world_size, name);
    zc_resolved_destroy(&resolved);
    ZC_TRY(status);
    zc_group ours = {.axis = name, axis.size, axis.stride, zc_axis_index(axis, world->place.rank)};
    ZC_TRY(zc_struct_write(group, &ours, sizeof ours, "zc_group"));
    return add_group(world, axis);
}

zc_status zc_mesh_group(zc_world *world, const zc_config *config, zc_mesh_axis axis, zc_group *group) {
    ZC_NEED(world);
    ZC_NEED(config);
    ZC_NEED(group);
    ZC_RETURN_CALL(world, give_group(world, config, axis, group));
}

/* ---- Their collectives ---- */

static zc_status read_group(zc_world *world, const zc_group *given, zc_group *group, zc_ranks *ranks) {
    ZC_TRY(zc_struct_read(group, sizeof *group, given, "zc_group"));
    const zc_mesh_ranks *its = find_group(world, axis_of(group));
    if (group->axis < ZC_AXIS_DATA || group->axis > ZC_AXIS_PIPELINE || (group->ranks != 1 && !its->members))
        return ZC_FAIL(ZC_ERR_INPUT, "%s: the group is not from zc_mesh_group", world->call);
    if (group->ranks > 1 && world->place.world_size > ZC_MAX_RANKS_WITH_GROUPS)
        return ZC_FAIL(ZC_ERR_INPUT, "%s: a mesh has at most %d ranks", world->call, ZC_MAX_RANKS_WITH_GROUPS);
    group->index = group->ranks > 1 ? zc_axis_index(axis_of(group), world->place.rank) : 0;
    *ranks = ranks_of(world, its);
    return group->axis == ZC_AXIS_PIPELINE && group->ranks > 1 ? zc_check_outside_pass(world) : ZC_OK;
}

static zc_status check_memory(const zc_world *world, const void *data, size_t bytes) {
    return bytes && !(data && world->device->reaches(world->device, data))
               ? ZC_FAIL(ZC_ERR_INPUT, "%s: the data is not in the device's memory", world->call)
               : ZC_OK;
}

/* A collective's buffer; or what leaves this rank in an all-to-all. */
static size_t bytes_in(const zc_request *request, zc_axis axis) {
    const zc_collective *op = request->collectives;
    size_t bytes = op ? op->count * zc_dtype_size(op->dtype) * (op->kind == ZC_ALL_GATHER ? (size_t)axis.size : 1) : 0;
    for (size_t i = 0; i < request->transfer_count; i++)
        bytes += request->transfers[i].is_send ? request->transfers[i].count : 0;
    return bytes;
}

/* `sizes` stands for what all members must agree on. */
static zc_status run_in_group(zc_world *world, const zc_group *group, uint64_t kind, uint64_t sizes,
                              zc_request request) {
    if (world->member.is_new)
        return ZC_OK;
    zc_event end = {0};
    zc_axis axis = axis_of(group);
    uint64_t first = (uint64_t)zc_axis_member(axis, world->place.rank, 0);
    int index = zc_mesh_index(group->axis, axis);
    request.after = zc_record_caller(world);
    request.group = zc_group_name(zc_mix(zc_mix(zc_mix(first, (uint64_t)index), kind), sizes), axis.size);
    /* With a stride, the next rank is in another group, which may have other sizes. */
    request.signature = zc_mix(kind, axis.stride == 1 ? sizes : 0) | 1;
    request.end = &end;
    world->gauges.group_collectives++;
    world->gauges.group_bytes += bytes_in(&request, axis);
    ZC_TRY(zc_ask_in_any_pass(world, ZC_PROPOSAL(ZC_TASK_MESH, index, ZC_TO_SEQUENCER,
                                                 !zc_mesh_axis_is_in_step(group->axis), .payload = &request)));
    zc_caller_follows(world, end);
    return ZC_OK;
}

static zc_status run_collective(zc_world *world, const zc_group *given, zc_collective op) {
    zc_group group;
    ZC_TRY(read_group(world, given, &group, &op.group));
    ZC_TRY(check_memory(world, op.receive, op.count));
    if (group.ranks == 1)
        return ZC_OK;
    size_t own = op.kind == ZC_ALL_GATHER ? (size_t)group.index * op.count : 0;
    op.send = op.count ? zc_element(op.receive, op.dtype, own) : NULL;
    op.on_device = true;
    return run_in_group(world, &group, op.kind, zc_mix(zc_mix(op.count, op.dtype), op.op),
                        (zc_request){.collectives = &op, op.count > 0});
}

zc_status zc_group_all_reduce(zc_world *world, const zc_group *group, void *data, size_t count, zc_dtype dtype,
                              zc_reduce_op op, void *stream) {
    ZC_NEED(world);
    ZC_NEED(group);
    if ((unsigned)dtype > ZC_U8 || (unsigned)op > ZC_MAX)
        return ZC_FAIL(ZC_ERR_INPUT, "zc_group_all_reduce: there is no type %d, or no operation %d", dtype, op);
    ZC_RETURN_STREAM_CALL(world, stream, run_collective(world, group, zc_all_reduce_of(data, count, dtype, op)));
}

zc_status zc_group_all_gather(zc_world *world, const zc_group *group, void *data, size_t bytes, void *stream) {
    ZC_NEED(world);
    ZC_NEED(group);
    ZC_RETURN_STREAM_CALL(world, stream,
                          run_collective(world, group, (zc_collective){ZC_ALL_GATHER, .receive = data, bytes, ZC_U8}));
}

/* One direction of an all-to-all. */
typedef struct parts {
    const char *data;
    const size_t *bytes;
} parts;

/* Adds a transfer for each other member's part that is not empty, and finds this rank's own. */
static zc_status list_parts(const zc_world *world, const zc_group *group, parts side, bool is_send,
                            zc_transfer *transfers, size_t *count, void **own) {
    size_t at = 0;
    for (int member = 0; member < group->ranks; at += side.bytes[member++]) {
        if (!side.bytes[member])
            continue;
        ZC_TRY(at ? ZC_OK : check_memory(world, side.data, side.bytes[member]));
        void *part = zc_element(side.data, ZC_U8, at);
        if (member == group->index)
            *own = part;
        else
            transfers[(*count)++] = (zc_transfer){is_send, zc_axis_member(axis_of(group), world->place.rank, member),
                                                  part, side.bytes[member], ZC_U8};
    }
    return ZC_OK;
}

static zc_status exchange_parts(zc_world *world, const zc_group *group, parts out, parts in, zc_transfer *transfers) {
    size_t count = 0, bytes = out.bytes[group->index];
    void *from = NULL, *to = NULL;
    if (bytes != in.bytes[group->index])
        return ZC_FAIL(ZC_ERR_INPUT, "%s: rank %d sends itself %zu bytes, and receives %zu", world->call,
                       world->place.rank, bytes, in.bytes[group->index]);
    ZC_TRY(list_parts(world, group, in, false, transfers, &count, &to));
    ZC_TRY(list_parts(world, group, out, true, transfers, &count, &from));
    if (bytes)
        world->device->convert(world->device, world->device->caller_stream, to, ZC_U8, from, ZC_U8, bytes);
    return group->ranks == 1
               ? ZC_OK
               : run_in_group(world, group, ZC_ALL_TO_ALL, 0, (zc_request){.transfers = transfers, count});
}

static zc_status all_to_all(zc_world *world, const zc_group *given, parts out, parts in) {
    zc_group group;
    ZC_TRY(read_group(world, given, &group, &(zc_ranks){0}));
    zc_transfer *transfers = calloc(2 * (size_t)group.ranks, sizeof *transfers);
    zc_status status = transfers ? exchange_parts(world, &group, out, in, transfers) : ZC_NO_MEMORY();
    free(transfers);
    return status;
}

zc_status zc_group_all_to_all(zc_world *world, const zc_group *group, const void *send, const size_t *send_bytes,
                              void *receive, const size_t *receive_bytes, void *stream) {
    ZC_NEED(world);
    ZC_NEED(group);
    ZC_NEED(send_bytes);
    ZC_NEED(receive_bytes);
    ZC_RETURN_STREAM_CALL(world, stream,
                          all_to_all(world, group, (parts){send, send_bytes}, (parts){receive, receive_bytes}));
}
