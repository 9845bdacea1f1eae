#include "engine/lifecycle.h"

#include <stdlib.h>

#include "actors/grad_bucketer/grad_bucketer.h"
#include "actors/swapper/swapper.h"
#include "base/numbers.h"
#include "conf/config.h"
#include "engine/arenas.h"
#include "engine/checkpoint/load.h"
#include "engine/checkpoint/save.h"
#include "engine/disks.h"
#include "engine/figures.h"
#include "engine/filling.h"
#include "engine/groups.h"
#include "engine/layers/flows.h"
#include "engine/layers/runner.h"
#include "engine/offload.h"
#include "engine/owned.h"
#include "engine/recovery/membership.h"
#include "engine/recovery/snapshots.h"
#include "engine/same_plan.h"
#include "engine/world/agreement.h"
#include "engine/world/join.h"
#include "engine/world/mesh.h"
#include "engine/world/network.h"
#include "plan/memory.h"

static zc_status resolve_config(zc_engine *engine, const zc_config *config) {
    const zc_model *model = engine->core.model;
    zc_job job = {.ranks = engine->core.world->member.first_size,
                  .custom_optimizer = model->optimizer || model->tensor_optimizer,
                  .groups = model->group_count};
    for (int group = 0; group < model->group_count; group++)
        job.own_rates |= model->groups[group].lr >= 0;
    zc_resolved *resolved;
    ZC_TRY(zc_config_resolve(config, job, &resolved));
    engine->core.settings = resolved->settings;
    zc_resolved_append_json(resolved, 0, &engine->config);
    if (engine->core.world->place.rank == 0)
        zc_resolved_log(resolved);
    if (engine->core.world->place.rank == 0 && model->layered && engine->core.settings.unit_rule != ZC_UNITS_HOST)
        zc_log("note: zerocast.unit_policy is without effect here: the engine gathers a layer at a time");
    if (engine->core.world->place.rank == 0 && engine->core.world->device == engine->core.world->cpu &&
        (engine->core.settings.offload_optimizer.tier == ZC_TIER_HOST ||
         engine->core.settings.offload_param.tier == ZC_TIER_HOST))
        zc_log("note: these ranks compute in host memory, so offload to cpu moves nothing");
    const zc_key *key = zc_key_find("zerocast.transport");
    zc_label transport = zc_key_choice_name(key, (int)resolved->entries[key - zc_keys].number);
    zc_status status = ZC_OK;
    if (zc_resolved_changes(resolved, key) && !engine->core.world->member.is_new &&
        strcmp(transport.text, engine->core.world->comm->name) != 0) {
        engine->forces_mpi =
            strcmp(transport.text, "mpi") == 0 && engine->core.world->device == engine->core.world->cpu;
        status = engine->forces_mpi
                     ? ZC_OK
                     : ZC_FAIL(ZC_ERR_INPUT, "%s is %s, but ranks on %s use %s", key->path, transport.text,
                               engine->core.world->device->name, engine->core.world->comm->name);
    }
    const zc_lossy_settings *lossy = &engine->core.settings.lossy;
    if (engine->core.world->place.rank == 0 &&
        (lossy->weights || lossy->frozen_weights || lossy->gradients || lossy->top_k))
        zc_log("note: this run is lossy, and its results differ from an exact one's:%s%s%s",
               lossy->weights || lossy->frozen_weights ? " weights are gathered in 8 bits." : "",
               lossy->gradients ? " gradients are sent in 4 bits." : "",
               lossy->top_k ? " only the largest gradients are sent." : "");
    zc_resolved_destroy(&resolved);
    return engine->config.failed ? ZC_NO_MEMORY() : status;
}

/* A config may serve several machines, so what only some of them offer is no error. */
static void note_idle_options(const zc_plan *plan) {
    const zc_placement *usual = &plan->placements[0];
    /* Under MiCS the owners' parts are not in the order of their ranks, as NCCL wants them. */
    bool is_in_order = usual->shard_group.size == 1 || usual->replica_group.size == 1;
    zc_axis first = usual->first_group.size > 1 ? usual->first_group : usual->owners;
    bool uses_switch = zc_plan_reduces_in_switch(plan, zc_plan_node_group(plan, first)) ||
                       (zc_plan_reduces_in_switch(plan, first) && (is_in_order || usual->first_group.size > 1));
    if (plan->settings->window_rule == ZC_WINDOW_ALWAYS && !plan->window_group.size)
        zc_log("note: zerocast.copy_engine_gathers is without effect here: it takes stage 3, NCCL 2.31.2 or later, and "
               "weights that the GPUs of one node share");
    if (plan->settings->reduces_in_switch && !uses_switch)
        zc_log("note: zerocast.in_switch_reduction is without effect here: it takes several GPUs on each node, and on "
               "one node MiCS only with accumulation");
}

static zc_status take_settings(zc_engine *engine, const zc_blueprint *blueprint) {
    if (blueprint->config) {
        ZC_TRY(resolve_config(engine, blueprint->config));
    } else {
        engine->core.settings = *blueprint->settings;
        zc_text_printf(&engine->config, "%s", blueprint->json);
    }
    engine->first_settings = engine->core.settings;
    ZC_TRY(zc_fit_to_world(engine->core.world, &engine->core.settings));
    return engine->config.failed ? ZC_NO_MEMORY() : zc_membership_check(engine);
}

/* All that a rank can do alone. */
static zc_status prepare(zc_engine *engine, const zc_blueprint *blueprint, zc_site site, uint64_t host_room) {
    zc_world *world = engine->core.world;
    int slot = 0;
    while (slot < ZC_MAX_ENGINES && world->engines[slot])
        slot++;
    if (slot == ZC_MAX_ENGINES)
        return ZC_FAIL(ZC_ERR_USAGE, "a world has at most %d engines at a time", ZC_MAX_ENGINES);
    ZC_TRY(zc_model_copy(blueprint->model, &engine->core.model));
    ZC_TRY(take_settings(engine, blueprint));
    if (engine->core.settings.checkpoint.is_node_local && world->place.local_size < world->place.world_size)
        return ZC_FAIL(ZC_ERR_INPUT,
                       "checkpoint.use_node_local_storage is true, but a checkpoint is one folder that all "
                       "nodes must see; set it to false, and save to a shared file system");
    site.one_memory &= !engine->forces_mpi;
    ZC_TRY(zc_plan_new(&engine->core.settings, engine->core.model, site, &engine->core.plan));
    zc_core *core = &engine->core;
    if (world->place.rank == 0 && blueprint->config)
        note_idle_options(core->plan);
    core->context =
        (zc_context){slot,        world->place.rank,      core->plan,    world->device, world->cpu, world->streams,
                     world->comm, .fault = &world->fault, &world->gauges};
    zc_text_printf(&engine->backend, "%s/%s", world->device->name, engine->forces_mpi ? "mpi" : world->comm->name);
    ZC_TRY(zc_arenas_check_fit(core, site, host_room));
    ZC_TRY(zc_groups_list(core, &engine->group_members));
    ZC_TRY(zc_progress_init(&engine->progress, core->plan));
    ZC_TRY(zc_meter_init(&engine->meter, core));
    ZC_TRY(zc_units_init(&engine->units, core));
    ZC_TRY(zc_gradients_init(&engine->gradients, core));
    zc_saving_init(engine);
    zc_flows_listen(engine);
    zc_owned_listen(engine);
    ZC_TRY(zc_pipeline_stage_new(&core->context, &engine->actors[ZC_PIPELINE_STAGE]));
    ZC_TRY(zc_swapper_new(&core->context, core->volumes, &engine->actors[ZC_SWAPPER]));
    ZC_TRY(zc_param_owner_new(&core->context, &engine->actors[ZC_PARAM_OWNER]));
    ZC_TRY(zc_grad_bucketer_new(&core->context, &engine->actors[ZC_GRAD_BUCKETER]));
    return zc_optimizer_new(&core->context, &engine->actors[ZC_OPTIMIZER]);
}

static zc_status seat_actors(zc_engine *engine, bool attach) {
    for (int role = 0; role < ZC_ROLE_COUNT; role++)
        ZC_TRY(zc_tell(engine->core.world, ZC_MESSAGE(ATTACH, ZC_TO_LOOP, zc_core_address(&engine->core, (zc_role)role),
                                                      attach ? engine->actors[role] : NULL)));
    return ZC_OK;
}

static void adopt_timeouts(zc_world *world, const zc_settings *settings) {
    if (settings->op_timeout_s > 0)
        zc_set_op_timeout(world, settings->op_timeout_s);
    if (settings->timeout_s <= 0)
        return;
    world->place.timeout_s = settings->timeout_s;
    zc_loop_tell(world->watch, ZC_MESSAGE(SET_TIMEOUT, ZC_TO_SUPERVISOR, settings->timeout_s));
}

zc_status zc_engine_set_up(zc_engine *engine, const zc_blueprint *blueprint) {
    zc_world *world = engine->core.world;
    zc_site site = {world->comm->size, world->comm->rank, world->comm->one_memory, world->device != world->cpu,
                    .node_size = world->node_size};
    uint64_t host_room = 0;
    /* Their memory must not count as free. If one cannot have it, the room shows that. */
    for (int i = 0; i < ZC_MAX_ENGINES; i++)
        if (world->engines[i])
            zc_arenas_populate(&world->engines[i]->core);
    ZC_TRY(zc_agree_on_room(world, world->device, &site.room));
    if (site.on_gpu) {
        ZC_TRY(zc_agree_on_room(world, world->cpu, &host_room));
        ZC_TRY(zc_agree_on_windows(world, &site.has_windows));
    }
    ZC_TRY(zc_agree_on_status(world, prepare(engine, blueprint, site, host_room)));
    ZC_TRY(world->member.is_new ? ZC_OK : zc_agree_on_plan(&engine->core, &engine->config));
    if (engine->forces_mpi) {
        ZC_TRY(zc_agree_on_status(world, zc_backend_force_mpi(world)));
        engine->core.context.comm = world->mpi;
    }
    ZC_TRY(zc_groups_form(&engine->core));
    ZC_TRY(zc_agree_on_status(world, zc_arenas_reserve(&engine->core)));

    world->engines[engine->core.context.engine] = engine;
    engine->attached = true;
    ZC_TRY(seat_actors(engine, true));
    return zc_agree_on_status(
        world, zc_plan_footprint(engine->core.plan).by_tier[ZC_TIER_DISK] ? zc_disks_start(&engine->core) : ZC_OK);
}

zc_status zc_engine_start(zc_engine *engine) {
    zc_world *world = engine->core.world;
    ZC_TRY(zc_engine_tell_scale(engine));
    engine->records = (zc_records){&engine->core};
    ZC_TRY(world->member.is_new ? ZC_OK : zc_records_open(&engine->records, &engine->core));
    adopt_timeouts(world, &engine->core.settings);
    zc_figures_start(engine);
    return ZC_OK;
}

static zc_status build(zc_engine *engine, const zc_config *config, const zc_model *model) {
    zc_world *world = engine->core.world;
    ZC_TRY(zc_engine_set_up(engine, &(zc_blueprint){model, config}));
    ZC_TRY(zc_agree_on_status(world, world->member.is_new ? ZC_OK : zc_fill_initial_values(&engine->core)));
    ZC_TRY(zc_fill_copies(engine, ZC_TASK_NEW_ENGINE, false));
    ZC_TRY(zc_engine_start(engine));
    if (!engine->core.settings.recovery || world->member.is_new)
        return ZC_OK;
    ZC_TRY(zc_membership_begin(engine));
    ZC_TRY(zc_snapshots_open(engine));
    ZC_TRY(model->initializer ? zc_snapshots_after_writes(engine) : ZC_OK);
    world->sound_calls++;
    zc_membership_arm(engine);
    return ZC_OK;
}

static zc_status retire_actors(zc_engine *engine) {
    zc_world *world = engine->core.world;
    ZC_TRY(zc_call_together(world, ZC_TASK_DESTROY_ENGINE, (uint64_t)engine->core.context.engine,
                            (zc_request){.drains = true}));
    ZC_TRY(zc_records_close(&engine->records));
    zc_status saved = zc_saving_finish(engine);
    ZC_TRY(zc_ask(world, ZC_MESSAGE(DRAIN, zc_core_address(&engine->core, ZC_SWAPPER), 0)));
    ZC_TRY(seat_actors(engine, false));
    ZC_TRY(zc_ask(world, ZC_MESSAGE(DONE, ZC_TO_LOOP, 0)));
    return saved;
}

/* An end must free what it can even so, and no turn would come. */
static void refuse_own_collective(zc_world *world) {
    if (world->is_in_own_collective)
        zc_fault_raise(&world->fault, ZC_ERR_USAGE, "rank %d called %s between zc_collective_begin and _end",
                       world->place.rank, world->call);
}

zc_status zc_engine_end(zc_engine *engine) {
    zc_world *world = engine->core.world;
    zc_status status = engine->attached ? retire_actors(engine) : ZC_OK;
    if (zc_fault_raised(&world->fault))
        zc_call_halt(world);
    if (engine->attached)
        world->engines[engine->core.context.engine] = NULL;
    if (engine->core.context.plan)
        memset(world->clients[engine->core.context.engine], 0, sizeof world->clients[0]);
    for (int role = 0; role < ZC_ROLE_COUNT; role++)
        if (engine->actors[role])
            engine->actors[role]->destroy(engine->actors[role]);
    zc_generation_free(world, &engine->snapshots.generation);
    zc_text_free(&engine->snapshots.note);
    zc_runner_free(engine);
    zc_saving_free(engine);
    zc_loading_free(engine);
    engine->core.offloaded = 0;
    zc_offload_tidy(engine);
    zc_gradients_free(&engine->gradients);
    zc_units_free(&engine->units);
    zc_meter_free(&engine->meter);
    zc_progress_free(&engine->progress);
    zc_arenas_release(&engine->core);
    zc_stream_drain(world->streams.collectives);
    free(engine->group_members);
    zc_plan_destroy(&engine->core.plan);
    zc_text_free(&engine->config);
    zc_text_free(&engine->backend);
    zc_model_destroy(&engine->core.model);
    free(engine);
    return status;
}

zc_status zc_engine_new(zc_world *world, const zc_config *config, const zc_model *model, zc_engine **out) {
    ZC_NEED(world);
    ZC_NEED(config);
    ZC_NEED(model);
    ZC_NEED(out);
    *out = NULL;
    ZC_TRY(zc_call_begin(world, __func__));
    zc_engine *engine = calloc(1, sizeof *engine);
    if (!engine)
        return zc_call_end(world, zc_agree_on_status(world, ZC_NO_MEMORY()));
    engine->core.world = world;
    zc_status status = build(engine, config, model);
    if (status == ZC_OK)
        *out = engine;
    else
        zc_engine_end(engine);
    /* A fault that comes after success is for the next call to report. */
    world->call = world->gauges.waits_in = NULL;
    return status;
}

zc_status zc_engine_destroy(zc_engine **handle) {
    ZC_NEED(handle);
    if (!*handle)
        return ZC_OK;
    zc_world *world = (*handle)->core.world;
    if (world->is_in_pass)
        return ZC_FAIL(ZC_ERR_USAGE, "an engine cannot be destroyed within a layer's pass");
    ZC_TRY(zc_call_claim(world, __func__));
    refuse_own_collective(world);
    zc_status status = zc_engine_end(*handle);
    world->fault.recovers = false;
    *handle = NULL;
    return zc_call_end(world, status);
}

zc_status zc_world_leave(zc_world **handle) {
    ZC_NEED(handle);
    zc_world *world = *handle;
    if (!world)
        return ZC_OK;
    if (world->is_in_pass)
        return ZC_FAIL(ZC_ERR_USAGE, "a world cannot be left within a layer's pass");
    ZC_TRY(zc_call_claim(world, __func__));
    refuse_own_collective(world);
    bool lost_a_save = false, was_sound = !zc_fault_raised(&world->fault);
    for (int i = 0; i < ZC_MAX_ENGINES; i++)
        lost_a_save |= world->engines[i] && zc_engine_end(world->engines[i]) == ZC_ERR_CHECKPOINT;
    zc_status status = zc_world_end(world, was_sound);
    *handle = NULL;
    return status == ZC_OK && lost_a_save ? ZC_ERR_CHECKPOINT : status;
}
