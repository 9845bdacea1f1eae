#include "engine/recovery/membership.h"

#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "actors/recovery/briefing.h"
#include "base/machine.h"
#include "engine/same_plan.h"
#include "engine/world/agreement.h"
#include "engine/world/place.h"

/* The members that a new rank is told of. Any one of them will do. */
enum { CONTACTS = 4 };

zc_status zc_membership_check(const zc_engine *engine) {
    const zc_core *core = &engine->core;
    const zc_world *world = core->world;
    for (int i = 0; i < ZC_MAX_ENGINES; i++)
        if (world->engines[i] && (core->settings.recovery || world->engines[i]->core.settings.recovery))
            return ZC_FAIL(ZC_ERR_INPUT, "zerocast.recovery works with one engine at a time, and this is a second");
    if (!core->settings.recovery)
        return world->member.is_new ? ZC_FAIL(ZC_ERR_INPUT, "this rank is to join a job, but has zerocast.recovery off")
                                    : ZC_OK;
    if (core->model->tensor_optimizer)
        return ZC_FAIL(ZC_ERR_INPUT,
                       "zerocast.recovery cannot keep the state of %s, which steps whole tensors and holds that itself",
                       core->model->optimizer_kind[0] ? core->model->optimizer_kind : "this optimizer");
    if (engine->forces_mpi || strstr(world->comm->name, "mpi"))
        return ZC_FAIL(ZC_ERR_INPUT, "zerocast.recovery does not work over MPI, which cannot outlive a lost rank; set "
                                     "ZEROCAST_MPI=off, and start the ranks with zerocast run or srun --no-kill");
    if (world->place.world_size > ZC_MAX_VIEW)
        return ZC_FAIL(ZC_ERR_INPUT, "zerocast.recovery takes at most %d ranks", ZC_MAX_VIEW);
    return ZC_OK;
}

static void set_rules(const zc_engine *engine) {
    const zc_world *world = engine->core.world;
    const zc_settings *settings = &engine->first_settings;
    zc_view_rules rules = {settings->recovery,
                           world->member.first_size,
                           (int)settings->pipe_stages,
                           engine->core.model->promises & ZC_KEEPS_PLACE,
                           (int)(settings->degrees.tensor * settings->degrees.sequence),
                           (int)settings->degrees.expert};
    zc_credentials credentials = {.secret = world->member.secret,
                                  zc_config_digest(zc_text_string(&engine->config)),
                                  zc_mix(zc_model_hash(engine->core.model), world->place.digest),
                                  world->device != world->cpu};
    snprintf(credentials.version, sizeof credentials.version, "%s", zc_version());
    zc_agent_set_rules(world->member.agent, &rules, &credentials, world->place.timeout_s, world->place.op_timeout_s);
}

/* `address` is that of a rank on any node, or NULL if the job has one node. */
static zc_status open_agent(zc_world *world, const char *address, zc_route *route) {
    zc_member_state *member = &world->member;
    const char *launcher = getenv("ZEROCAST_LAUNCHER_PID");
    zc_agent_options options = {{.node = member->node,
                                 .machine = zc_node_digest(),
                                 .launcher = zc_mix(zc_node_digest(), launcher ? strtoull(launcher, NULL, 10) : 0),
                                 .pid = getpid(),
                                 .slot = member->slot,
                                 .is_new = member->is_new},
                                address ? route : NULL,
                                .job_key = member->job_key,
                                world->place.rank,
                                member->cohort,
                                world->launcher,
                                world->progress,
                                &world->fault,
                                &world->gauges,
                                &member->briefing};
    ZC_TRY(address ? zc_route_find(address, route) : ZC_OK);
    ZC_TRY(zc_place_read_ports(&options.ports));
    return zc_agent_open(&options, &member->agent, &member->self);
}

/* What the ranks tell each other for the first view. */
typedef struct introduction {
    zc_member member;
    uint64_t random, tag;
    char first[ZC_MAX_ADDRESS]; /* rank 0's address, as this rank reaches it */
} introduction;

/* The ranks of rank 0's node may know themselves only by a loopback address. */
static void spell_endpoints(const introduction *all, zc_view *view) {
    zc_route route = {0};
    for (int rank = 0; rank < view->size && (!rank || zc_route_to(&(zc_route){0}, route.first) != route.first); rank++)
        memcpy(route.first, all[rank].first, sizeof route.first - 1);
    for (int rank = 0; rank < view->size; rank++) {
        const char *endpoint = all[rank].member.endpoint, *host = endpoint + strlen("tcp://"),
                   *port = strrchr(endpoint, ':');
        char own[ZC_MAX_ADDRESS];
        view->members[rank] = all[rank].member;
        if (!route.first[0] || port < host)
            continue;
        snprintf(own, sizeof own, "%.*s", (int)(port - host), host);
        snprintf(view->members[rank].endpoint, ZC_MEMBER_ENDPOINT, "tcp://%s%s", zc_route_to(&route, own), port);
    }
}

static zc_status start_with_all(const zc_engine *engine, introduction *all, const zc_route *route) {
    zc_world *world = engine->core.world;
    zc_member_state *member = &world->member;
    int ranks = world->place.world_size;
    all[world->place.rank] = (introduction){member->self, zc_random() | 1, member->tag};
    memcpy(all[world->place.rank].first, route->first, sizeof route->first);
    ZC_TRY(zc_call_collective(world, ZC_TASK_NEW_ENGINE,
                              zc_all_reduce_of(all, (size_t)ranks * sizeof *all, ZC_U8, ZC_MAX)));
    if (!(member->view = zc_view_new(ranks)))
        return ZC_NO_MEMORY();
    *member->view = (zc_view){1, all->random, all->tag, ranks, (int)engine->core.settings.pipe_stages};
    spell_endpoints(all, member->view);
    member->has_record = true;
    member->record.view_id = member->view->id;
    member->record.recoveries.began_at = zc_calendar_time();
    set_rules(engine);
    return zc_agent_start(member->agent, zc_view_copy(member->view));
}

zc_status zc_membership_begin(const zc_engine *engine) {
    zc_world *world = engine->core.world;
    zc_route route = {0};
    if (world->member.view)
        return ZC_OK;
    bool has_one_node = world->place.local_size == world->place.world_size;
    introduction *all = calloc((size_t)world->place.world_size, sizeof *all);
    zc_status status = all ? open_agent(world, has_one_node ? NULL : world->place.address, &route) : ZC_NO_MEMORY();
    status = zc_agree_on_status(world, status);
    if (status == ZC_OK && all)
        status = zc_agree_on_status(world, start_with_all(engine, all, &route));
    free(all);
    if (status != ZC_OK) {
        zc_agent_close(&world->member.agent);
        free(world->member.view);
        world->member.view = NULL;
    }
    return status;
}

zc_status zc_set_briefing(zc_world *world, const void *data, size_t bytes) {
    ZC_NEED(world);
    ZC_NEED(data);
    if (world->member.agent)
        return ZC_FAIL(ZC_ERR_USAGE, "a briefing must be set before the first engine that has zerocast.recovery on");
    if (bytes > ZC_MAX_BRIEFING)
        return ZC_FAIL(ZC_ERR_INPUT, "the briefing for new ranks has %zu bytes, and may have %d", bytes,
                       ZC_MAX_BRIEFING);
    zc_text_free(&world->member.briefing);
    zc_text_append(&world->member.briefing, data, bytes);
    return world->member.briefing.failed ? ZC_NO_MEMORY() : ZC_OK;
}

zc_status zc_membership_apply(const zc_engine *engine) {
    zc_world *world = engine->core.world;
    const char *next;
    zc_route route;
    ZC_TRY(zc_place_read_join(world->member.join, &(int){0}, &next));
    zc_view *contacts = zc_view_new(CONTACTS);
    if (!contacts)
        return ZC_NO_MEMORY();
    for (contacts->size = 0; *next && contacts->size < CONTACTS; contacts->size++) {
        size_t length = strcspn(next, ",");
        contacts->members[contacts->size].id = (uint64_t)contacts->size + 1;
        snprintf(contacts->members[contacts->size].endpoint, ZC_MEMBER_ENDPOINT, "%.*s", (int)length, next);
        next += length + (next[length] != '\0');
    }
    char *address = zc_endpoint_host(contacts->members->endpoint);
    zc_status status = open_agent(world, address, &route);
    free(address);
    if (status != ZC_OK) {
        free(contacts);
        return status;
    }
    set_rules(engine);
    return zc_agent_start(world->member.agent, contacts);
}

/* Spread over the ranks, and so over the nodes. */
static void list_contacts(zc_member_state *member) {
    int count = member->view->size < CONTACTS ? member->view->size : CONTACTS;
    size_t length = (size_t)snprintf(member->join, sizeof member->join, "%d", member->first_size);
    for (int i = 0; i < count; i++)
        length += (size_t)snprintf(member->join + length, sizeof member->join - length, ",%s",
                                   member->view->members[i * member->view->size / count].endpoint);
}

void zc_membership_arm(const zc_engine *engine) {
    zc_world *world = engine->core.world;
    zc_member_state *member = &world->member;
    char former[sizeof member->join];
    memcpy(former, member->join, sizeof former);
    set_rules(engine);
    list_contacts(member);
    zc_gauges_set_recoveries(&world->gauges, &member->record.recoveries);
    zc_launcher_set_join(world->progress, member->join);
    zc_launcher_set_member(world->progress, member->slot, member->self.id);
    zc_launcher_set_state(world->progress,
                          engine->core.settings.recovery == ZC_SHRINK ? ZC_JOB_SHRINKS : ZC_JOB_REPLACES);
    if (world->place.rank == 0 && strcmp(former, member->join) != 0)
        zc_log("note: new ranks can join this job with zerocast run --join %s", member->join);
    world->fault.recovers = true;
}
