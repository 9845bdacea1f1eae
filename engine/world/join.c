#include "engine/world/join.h"

#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>
#include <zmq.h>

#include "actors/monitor/monitor.h"
#include "actors/recovery/briefing.h"
#include "actors/sequencer/sequencer.h"
#include "actors/supervisor/rendezvous.h"
#include "actors/supervisor/supervisor.h"
#include "base/launcher.h"
#include "base/machine.h"
#include "base/numbers.h"
#include "cpu/device.h"
#include "engine/world/backend.h"
#include "engine/world/calls.h"
#include "engine/world/mesh.h"
#include "engine/world/network.h"
#include "engine/world/place.h"
#include "transport/idle.h"

enum { MOST_MONITORS = 16, MONITOR_MAILBOX = 320, MONITOR_BYTES = 2 << 20, LONGEST_REQUEST = 1024 };
enum { USUAL_DESCRIPTORS = 1024 };

typedef struct joining {
    zc_world *world;
    zc_world_options given; /* the place before the ranks have met */
    zc_cores cores;
    zc_rendezvous rendezvous;
    bool has_ticket;
} joining;

static void close_outlet(zc_world *world) {
    zc_channel_close(&world->outlet);
    zc_network_close(&world->visitors);
}

/* The name of the usual endpoint is what `zerocast top` looks for. */
static zc_status open_outlet(zc_world *world) {
    const char *wanted = world->place.monitor ? world->place.monitor : getenv("ZEROCAST_MONITOR");
    if (world->place.rank)
        close_outlet(world);
    if (world->place.rank || world->outlet || (wanted && strcmp(wanted, "off") == 0))
        return ZC_OK;
    snprintf(world->endpoint, sizeof world->endpoint, "ipc://@zerocast-%u-%d-%04x", geteuid(), getpid(),
             (uint16_t)world->member.tag);
    world->visitors.mailbox = MONITOR_MAILBOX;
    world->visitors.longest_frame = LONGEST_REQUEST;
    world->visitors.most_unsent = MONITOR_BYTES;
    ZC_TRY(world->visitors.context ? ZC_OK : zc_network_open(&world->visitors));
    if (zc_channel_bind(&world->visitors, ZMQ_ROUTER, wanted && *wanted ? wanted : world->endpoint, MOST_MONITORS,
                        &world->outlet) != ZC_OK)
        return ZC_FAIL(ZC_ERR_INPUT, "for the monitor: %s", zc_last_error());
    zc_channel_endpoint(world->outlet, world->endpoint);
    return ZC_OK;
}

static int watch_launcher(void) {
    const char *text = getenv("ZEROCAST_LAUNCHER_PID");
    long pid = text ? strtol(text, NULL, 10) : 0;
    return pid > 0 ? zc_process_watch(pid) : -1;
}

static zc_status start_supervisor(zc_world *world, zc_rendezvous *rendezvous, zc_loop_options *loop) {
    const zc_world_options *place = &world->place;
    ZC_TRY(zc_supervisor_new(&(zc_supervisor_options){place->rank, loop->ranks, &rendezvous->welcome, world->launcher,
                                                      place->timeout_s, &world->fault, &world->gauges},
                             &world->supervisor));
    loop->name = "zc-watch";
    loop->inbox = &rendezvous->inboxes[0];
    loop->peers = rendezvous->peers[0];
    loop->watches_links = place->local_size < loop->ranks;
    ZC_TRY(zc_loop_start(loop, ZC_TO_SUPERVISOR, world->supervisor, &world->watch));
    zc_loop_tell(world->watch, ZC_MESSAGE(START, ZC_TO_SUPERVISOR, 0));
    if (world->member.is_new)
        return ZC_OK;
    zc_status status = open_outlet(world);
    /* A former rank 0 that is frozen may still have the endpoint. */
    if (status != ZC_OK && world->member.agent)
        zc_log("warning: %s", zc_last_error());
    else
        ZC_TRY(status);
    ZC_TRY(zc_monitor_new(place->world_size, &world->gauges, world->outlet, &world->monitor));
    zc_loop_tell(world->watch, ZC_MESSAGE(ATTACH, ZC_TO_LOOP, ZC_TO_MONITOR, world->monitor));
    return ZC_OK;
}

static void take_place(const joining *j, const zc_welcome *welcome) {
    zc_world *world = j->world;
    world->node_size = welcome->node_size;
    world->place.local_rank = welcome->local_rank;
    world->place.local_size = welcome->local_size;
    if (!j->given.threads)
        world->place.threads = zc_cores_share(&j->cores, welcome->ranks_on_mask, welcome->ranks_on_quota);
}

static zc_status make_ticket(void *context, zc_welcome *welcome) {
    joining *j = context;
    take_place(j, welcome);
    ZC_TRY(zc_backend_make_ticket(j->world, &welcome->ticket));
    j->has_ticket = true;
    return ZC_OK;
}

static zc_status start_cast(joining *j) {
    zc_world *world = j->world;
    zc_rendezvous *rendezvous = &j->rendezvous;
    const zc_world_options *place = &world->place;
    ZC_TRY(zc_rendezvous_run(rendezvous, &world->network));
    take_place(j, &rendezvous->welcome);
    ZC_TRY(j->given.threads ? ZC_OK : zc_cpu_device_set_threads(world->cpu, place->threads));
    zc_loop_options loop = {
        .rank = place->rank, .ranks = place->world_size, .network = &world->network, .fault = &world->fault};
    ZC_TRY(start_supervisor(world, rendezvous, &loop));
    ZC_TRY(zc_backend_open_transport(world, &rendezvous->welcome.ticket));
    ZC_TRY(zc_sequencer_new(&(zc_sequencer_options){world->comm, world->streams, &world->fault, &world->gauges},
                            &world->sequencer));
    loop.name = "zc-work";
    loop.inbox = &rendezvous->inboxes[1];
    loop.peers = rendezvous->peers[1];
    loop.watches_links = false;
    loop.gauges = &world->gauges;
    loop.streams = &world->streams;
    ZC_TRY(world->directory ? zc_backend_connect(world, rendezvous, &loop)
                            : zc_loop_start(&loop, ZC_TO_SEQUENCER, world->sequencer, &world->work));
    ZC_TRY(zc_call_begin(world, "zc_world_join"));
    ZC_TRY(zc_call_end(world, zc_call_together(world, ZC_TASK_JOIN, 0, (zc_request){.drains = true})));
    zc_loop_tell(world->watch, ZC_MESSAGE(START, ZC_TO_MONITOR, 0));
    return ZC_OK;
}

/* A new rank has no peers until zc_recover, and so makes its model and engine alone, with the job's shapes. */
static zc_status start_alone(joining *j) {
    zc_world *world = j->world;
    zc_loop_options loop = {.rank = world->place.rank, .ranks = 1, .network = &world->network, .fault = &world->fault};
    world->place.local_rank = 0;
    world->place.local_size = 1;
    world->node_size = world->place.world_size;
    ZC_TRY(start_supervisor(world, &j->rendezvous, &loop));
    ZC_TRY(zc_idle_comm_new(world->place.rank, world->place.world_size, &world->comm));
    ZC_TRY(zc_sequencer_new(&(zc_sequencer_options){world->comm, world->streams, &world->fault, &world->gauges, true},
                            &world->sequencer));
    loop.name = "zc-work";
    loop.gauges = &world->gauges;
    loop.streams = &world->streams;
    return zc_loop_start(&loop, ZC_TO_SEQUENCER, world->sequencer, &world->work);
}

/* One that replaces a rank has that rank's variables. Others spread over the ranks, and so over a pipeline's stages. */
static zc_status take_place_in_job(zc_world *world) {
    zc_member_state *member = &world->member;
    zc_world_options *place = &world->place;
    const char *endpoints;
    ZC_TRY(zc_place_read_join(place->join, &member->first_size, &endpoints));
    snprintf(member->join, sizeof member->join, "%s", place->join);
    member->is_new = true;
    place->rank =
        (int)zc_max(1, (size_t)(place->rank + 1) * (size_t)member->first_size / (size_t)place->world_size) - 1;
    place->world_size = member->first_size;
    return zc_briefing_fetch(endpoints, place->job_key, place->timeout_s, &member->briefing);
}

/* Only the launcher can know that a rank which is waited for has exited. */
static bool tell_launcher_of_joining(const joining *j) {
    uint32_t joins = 0;
    off_t at = ZC_JOINS_AT + (off_t)sizeof joins * j->given.local_rank;
    return pread(j->world->progress, &joins, sizeof joins, at) >= 0 &&
           pwrite(j->world->progress, &(uint32_t){(joins | 1) + 1}, sizeof joins, at) == sizeof joins;
}

/* The device comes before the rendezvous, so until then the place has the least that it can turn out to be. */
static zc_status open_device(joining *j) {
    zc_world *world = j->world;
    world->place.local_size = j->given.local_size ? j->given.local_size : j->given.local_rank + 1;
    world->place.threads = j->given.threads ? j->given.threads : 1;
    world->gauges.rank = world->place.rank;
    ZC_TRY(zc_backend_open_device(world));
    world->device->allocator = (zc_allocator){j->given.allocate, j->given.deallocate, j->given.context};
    ZC_TRY(zc_network_open(&world->network));
    j->rendezvous = (zc_rendezvous){.place = &j->given,
                                    .launcher = world->launcher,
                                    .info = {.has_gpu = world->device->caller_stream != NULL},
                                    .fault = &world->fault,
                                    .make_ticket = make_ticket,
                                    .context = j};
    zc_place_identify(&j->given, &j->cores, &j->rendezvous.info);
    return zc_place_read_ports(&j->rendezvous.ports);
}

static zc_status meet(joining *j) {
    zc_world *world = j->world;
    world->network.job_key = j->given.job_key;
    zc_status status = world->member.is_new ? start_alone(j) : start_cast(j);
    world->network.job_key = world->place.job_key = world->place.join = NULL; /* they are the caller's */
    for (int mesh = 0; mesh < ZC_MESHES; mesh++)
        zc_channel_close(&j->rendezvous.inboxes[mesh].channel);
    if (j->has_ticket)
        zc_backend_close_ticket(world, &j->rendezvous.welcome.ticket);
    return status;
}

static zc_status remember_start(const joining *j) {
    zc_world *world = j->world;
    zc_member_state *member = &world->member;
    const zc_world_options *given = &j->given;
    member->given_threads = given->threads;
    member->slot = given->local_rank;
    member->cohort = given->local_size;
    member->secret = j->rendezvous.info.secret;
    member->tag = zc_random();
    /* A launcher may call parts of one machine nodes. */
    bool is_part = given->local_size && given->local_size < given->world_size &&
                   given->rank % given->local_size == given->local_rank;
    member->node = zc_mix(j->rendezvous.info.node, is_part ? (uint64_t)(given->rank - given->local_rank) : 0);
    snprintf(member->device, sizeof member->device, world->device == world->cpu ? "cpu" : "cuda:%d",
             world->device->index);
    member->job_key = given->job_key ? strdup(given->job_key) : NULL;
    return member->job_key || !given->job_key ? ZC_OK : ZC_NO_MEMORY();
}

static zc_status join(zc_world *world, const zc_world_options *options) {
    joining j = {world, .cores = zc_cores_find()};
    ZC_TRY(zc_fault_open(&world->fault));
    ZC_TRY(zc_place_resolve(options, &j.given));
    world->place = j.given;
    world->member.first_size = j.given.world_size;
    zc_set_op_timeout(world, j.given.op_timeout_s);
    const char *progress = getenv(ZC_PROGRESS_FILE);
    world->progress = progress ? open(progress, O_RDWR | O_CLOEXEC) : -1;
    if (!j.given.allocate != !j.given.deallocate)
        return ZC_FAIL(ZC_ERR_INPUT, "zc_world_options needs both allocate and deallocate, or neither");
    ZC_TRY(zc_call_names_parse(j.given.call_names, &world->call_names));
    ZC_TRY(j.given.join ? take_place_in_job(world) : ZC_OK);
    ZC_TRY(open_device(&j));
    ZC_TRY(remember_start(&j));
    if (!j.given.join && world->place.world_size > 1 && !(options && options->world_size))
        tell_launcher_of_joining(&j);
    return meet(&j);
}

zc_status zc_world_restart(zc_world *world, const zc_view *view) {
    zc_member_state *member = &world->member;
    zc_world_options *place = &world->place;
    char token[2 * sizeof view->id + 1], *address = zc_endpoint_host(view->members->endpoint);
    if (!address && !(address = strdup("127.0.0.1")))
        return ZC_NO_MEMORY();
    free((char *)place->address);
    place->address = address;
    place->rank = zc_view_find(view, member->self.id);
    place->world_size = view->size;
    place->local_rank = place->local_size = 0;
    for (int rank = 0; rank < view->size; rank++) {
        place->local_rank += rank < place->rank && view->members[rank].node == member->node;
        place->local_size += view->members[rank].node == member->node;
    }
    /* On one node a new rank need not know the job's key. */
    snprintf(token, sizeof token, "%016llx", (unsigned long long)view->id);
    place->job_key = place->local_size < view->size ? member->job_key : token;
    place->port = view->members->meeting_port;
    place->device = member->device;
    place->threads = member->given_threads;
    member->is_new = false;
    member->tag = view->tag;
    joining j = {world, *place, zc_cores_find()};
    ZC_TRY(open_device(&j));
    j.rendezvous.info.job = view->id;
    j.rendezvous.info.attempt = 0;
    return meet(&j);
}

static void stop(zc_world *world) {
    zc_loop_stop(world->work);
    /* Ahead of the stop, so that a monitor learns of the failure rather than of an end. */
    if (world->watch && zc_fault_raised(&world->fault))
        zc_loop_tell(world->watch, ZC_MESSAGE(FAULT, ZC_TO_SUPERVISOR, 0));
    if (world->comm) {
        zc_stream_drain(world->streams.collectives);
        world->comm->destroy(world->comm);
    }
    if (world->mpi)
        world->mpi->destroy(world->mpi);
    zc_backend_close_streams(world);
    zc_loop_destroy(&world->work);
    zc_loop_destroy(&world->watch);
    zc_actor *actors[] = {world->sequencer, world->supervisor, world->monitor, world->directory};
    for (size_t i = 0; i < ZC_COUNT_OF(actors); i++)
        if (actors[i])
            actors[i]->destroy(actors[i]);
    if (world->device && world->device != world->cpu)
        world->device->destroy(world->device);
    if (world->cpu)
        world->cpu->destroy(world->cpu);
    zc_network_close(&world->network);
    zc_mesh_groups_free(world);
}

void zc_world_stop(zc_world *world) {
    world->gauges.regroups = true;
    stop(world);
    world->comm = world->mpi = NULL;
    world->device = world->cpu = NULL;
    world->streams = (zc_streams){0};
    world->sequencer = world->supervisor = world->monitor = world->directory = NULL;
    world->network.key = 0;
    world->caller_event = (zc_event){0};
    world->overdue[0] = world->overdue[1] = world->is_in_own_collective = false;
    zc_gauges_restart(&world->gauges);
}

static void dismantle(zc_world *world) {
    zc_agent_close(&world->member.agent);
    world->gauges.regroups = world->fault.status == ZC_ERR_RECOVER;
    stop(world);
    close_outlet(world);
    free(world->member.view);
    free(world->member.job_key);
    zc_text_free(&world->member.briefing);
    zc_fault_close(&world->fault);
    if (world->launcher >= 0)
        close(world->launcher);
    if (world->progress >= 0)
        close(world->progress);
    zc_gauges_destroy(&world->gauges);
    zc_call_names_free(&world->call_names);
    free((char *)world->place.address);
    free(world);
}

zc_status zc_world_join(const zc_world_options *options, zc_world **out) {
    ZC_NEED(out);
    *out = NULL;
    zc_world *world = calloc(1, sizeof *world);
    if (!world)
        return ZC_NO_MEMORY();
    zc_descriptors_allow(USUAL_DESCRIPTORS);
    world->launcher = watch_launcher();
    world->progress = -1;
    zc_gauges_init(&world->gauges, 0);
    zc_status status = join(world, options);
    if (status == ZC_OK) {
        *out = world;
        return ZC_OK;
    }
    zc_fault_raise(&world->fault, status, "%s", zc_last_error());
    dismantle(world);
    return status;
}

/* The loss of a rank that has come this far harms nobody. */
static zc_status end_membership(const zc_world *world, zc_status status, bool was_sound) {
    const zc_member_state *member = &world->member;
    status = member->has_left || (was_sound && status == ZC_ERR_RECOVER) ? ZC_OK : status;
    if (member->agent && !member->has_left && !member->is_cut_off && status != ZC_ERR_RECOVER &&
        status != ZC_ERR_SYSTEM)
        zc_launcher_set_state(world->progress, status == ZC_OK ? ZC_JOB_HAS_FINISHED : ZC_LOSS_IS_FATAL);
    return status;
}

zc_status zc_world_end(zc_world *world, bool was_sound) {
    zc_status status = zc_call_together(world, ZC_TASK_LEAVE, 0, (zc_request){.drains = true});
    if (status == ZC_OK) {
        /* The second vote keeps the links open for the goodbyes, which would otherwise linger undelivered. */
        zc_loop_tell(world->watch, ZC_MESSAGE(LEAVE, ZC_TO_SUPERVISOR, 0));
        status = zc_call_together(world, ZC_TASK_LEAVE, 0, (zc_request){0});
    }
    status = end_membership(world, status, was_sound);
    dismantle(world);
    return status;
}

void zc_world_abort(zc_world *world, const char *reason) {
    if (world)
        zc_fault_raise(&world->fault, ZC_ERR_PEER, "rank %d gave up: %s", world->place.rank,
                       reason ? reason : "no reason given");
}

zc_status zc_world_check(const zc_world *world) {
    ZC_NEED(world);
    return zc_fault_check(&world->fault);
}

zc_status zc_world_describe(const zc_world *world, zc_world_info *info) {
    ZC_NEED(world);
    ZC_NEED(info);
    const zc_world_options *place = &world->place;
    zc_world_info ours = {.rank = place->rank,
                          .world_size = place->world_size,
                          .local_rank = place->local_rank,
                          .local_size = place->local_size,
                          .address = place->address,
                          .port = place->port,
                          .threads = place->threads,
                          .dropped_messages = world->network.dropped,
                          .device = world->device ? world->device->name : "none",
                          .device_index = world->device ? world->device->index : 0,
                          .monitor = world->outlet ? world->endpoint : NULL,
                          .join = world->member.join[0] ? world->member.join : NULL,
                          .is_new = world->member.is_new,
                          .first_size = world->member.first_size,
                          .briefing = world->member.briefing.data,
                          .briefing_bytes = world->member.briefing.length};
    return zc_struct_write(info, &ours, sizeof ours, "zc_world_info");
}

zc_status zc_exchange_op_timeout(zc_world *world, double *seconds) {
    ZC_NEED(world);
    ZC_NEED(seconds);
    double wanted = *seconds;
    if (!(wanted > 0))
        return ZC_FAIL(ZC_ERR_INPUT, "a limit on waits must be above 0 seconds, not %g", wanted);
    *seconds = world->place.op_timeout_s;
    zc_set_op_timeout(world, wanted);
    return ZC_OK;
}

zc_status zc_name_calls(zc_world *world, const char *name) {
    ZC_NEED(world);
    world->alias = name;
    return ZC_OK;
}
