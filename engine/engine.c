/* Making, describing and destroying an engine. */
#include "engine/engine.h"

#include <stdlib.h>

#include "base/numbers.h"
#include "conf/config.h"
#include "plan/memory.h"
#include "storage/mover.h"

static zc_status resolve_config(zc_engine *engine, const zc_config *config) {
    const zc_model *model = engine->model;
    zc_job job = {.ranks = engine->world->place.world_size,
                  .custom_optimizer = model->optimizer != NULL,
                  .groups = model->group_count};
    for (int group = 0; group < model->group_count; group++)
        job.own_rates |= model->groups[group].lr >= 0;
    zc_resolved *resolved;
    ZC_TRY(zc_config_resolve(config, job, &resolved));
    engine->settings = resolved->settings;
    zc_resolved_append_json(resolved, 0, &engine->config);
    if (engine->world->place.rank == 0)
        zc_resolved_log(resolved);
    if (engine->world->place.rank == 0 && model->layered && engine->settings.unit_rule != ZC_UNITS_HOST)
        zc_log("note: zerocast.unit_policy is without effect here: the engine gathers a layer at a time");
    if (engine->world->place.rank == 0 && engine->world->device == engine->world->cpu &&
        (engine->settings.offload_optimizer.tier == ZC_TIER_HOST ||
         engine->settings.offload_param.tier == ZC_TIER_HOST))
        zc_log("note: these ranks compute in host memory, so offload to cpu moves nothing");
    const zc_key *key = zc_key_find("zerocast.transport");
    zc_label transport = zc_key_choice_name(key, (int)resolved->entries[key - zc_keys].number);
    zc_status status = ZC_OK;
    if (zc_resolved_changes(resolved, key) && strcmp(transport.text, engine->world->comm->name) != 0) {
        engine->forces_mpi = strcmp(transport.text, "mpi") == 0 && engine->world->device == engine->world->cpu;
        status = engine->forces_mpi ? ZC_OK
                                    : ZC_FAIL(ZC_ERR_INPUT, "%s is %s, but ranks on %s use %s", key->path,
                                              transport.text, engine->world->device->name, engine->world->comm->name);
    }
    const zc_lossy_settings *lossy = &engine->settings.lossy;
    if (engine->world->place.rank == 0 && (lossy->weights || lossy->frozen_weights || lossy->gradients || lossy->top_k))
        zc_log("note: this run is lossy, and its results differ from an exact one's:%s%s%s",
               lossy->weights || lossy->frozen_weights ? " weights are gathered in 8 bits." : "",
               lossy->gradients ? " gradients are sent in 4 bits." : "",
               lossy->top_k ? " only the largest gradients are sent." : "");
    zc_resolved_destroy(&resolved);
    return engine->config.failed ? ZC_NO_MEMORY() : status;
}

static zc_status make_ledger(zc_engine *engine) {
    zc_ledger *ledger = &engine->ledger;
    size_t buckets = (size_t)engine->plan->bucket_count;
    ledger->merged_bytes = buckets * sizeof *ledger->order + (size_t)engine->model->tensor_count + 1;
    ledger->order = calloc(1, ledger->merged_bytes);
    ledger->groups = calloc((size_t)engine->model->group_count, sizeof *ledger->groups);
    ledger->tensor_updates = calloc((size_t)engine->model->tensor_count, sizeof *ledger->tensor_updates);
    if (!ledger->order || !ledger->groups || !ledger->tensor_updates)
        return ZC_NO_MEMORY();
    ledger->has_gradient = (uint8_t *)(ledger->order + buckets);
    ledger->save_failed = ledger->has_gradient + engine->model->tensor_count;
    ledger->scaler = zc_scaler_start(&engine->settings);
    ledger->report.loss_scale = ledger->scaler.scale;
    if (engine->settings.scheduler.kind != ZC_SCHED_NONE)
        ledger->updates = (uint64_t)(engine->settings.scheduler.last_iteration + 1);
    for (int group = 0; group < engine->model->group_count; group++)
        ledger->groups[group] = zc_group_defaults(engine->plan, group, ledger->updates);
    return ZC_OK;
}

/* All that a rank can do alone. */
static zc_status prepare(zc_engine *engine, const zc_config *config, const zc_model *model, zc_site site,
                         uint64_t host_room) {
    zc_world *world = engine->world;
    int slot = 0;
    while (slot < ZC_MAX_ENGINES && world->engines[slot])
        slot++;
    if (slot == ZC_MAX_ENGINES)
        return ZC_FAIL(ZC_ERR_USAGE, "a world has at most %d engines at a time", ZC_MAX_ENGINES);
    ZC_TRY(zc_model_copy(model, &engine->model));
    ZC_TRY(resolve_config(engine, config));
    if (engine->settings.checkpoint.is_node_local && world->place.local_size < world->place.world_size)
        return ZC_FAIL(ZC_ERR_INPUT,
                       "checkpoint.use_node_local_storage is true, but a checkpoint is one folder that all "
                       "nodes must see; set it to false, and save to a shared file system");
    site.one_memory &= !engine->forces_mpi;
    ZC_TRY(zc_plan_new(&engine->settings, engine->model, site, &engine->plan));
    engine->rig = (zc_rig){.engine = slot,
                           .plan = engine->plan,
                           .device = world->device,
                           .cpu = world->cpu,
                           .stream = world->stream,
                           .comm = world->comm,
                           .replica = world->comm->rank % engine->plan->replicas,
                           .shard = world->comm->rank % engine->plan->ranks,
                           .report = &engine->ledger.report,
                           .fault = &world->fault,
                           .gauges = &world->gauges};
    zc_text_printf(&engine->backend, "%s/%s", world->device->name, engine->forces_mpi ? "mpi" : world->comm->name);
    ZC_TRY(zc_arenas_check_fit(engine, site, host_room));
    ZC_TRY(make_ledger(engine));
    ZC_TRY(zc_meter_new(engine));
    ZC_TRY(zc_holds_new(engine));
    ZC_TRY(zc_intake_new(engine));
    ZC_TRY(zc_groups_list(engine));
    ZC_TRY(zc_pipeline_stage_new(&engine->rig, &engine->actors[ZC_PIPELINE_STAGE]));
    ZC_TRY(zc_swapper_new(&engine->rig, &engine->actors[ZC_SWAPPER]));
    ZC_TRY(zc_param_owner_new(&engine->rig, &engine->actors[ZC_PARAM_OWNER]));
    ZC_TRY(zc_grad_bucketer_new(&engine->rig, &engine->actors[ZC_GRAD_BUCKETER]));
    return zc_optimizer_new(&engine->rig, &engine->actors[ZC_OPTIMIZER]);
}

static zc_status seat_actors(zc_engine *engine, bool attach) {
    for (int role = 0; role < ZC_ROLE_COUNT; role++)
        ZC_TRY(zc_tell(engine->world, ZC_MESSAGE(ATTACH, ZC_TO_LOOP, zc_engine_address(engine, (zc_role)role),
                                                 attach ? zc_pointer_arg(engine->actors[role]) : 0)));
    return ZC_OK;
}

static void adopt_timeouts(zc_world *world, const zc_settings *settings) {
    if (settings->op_timeout_s > 0)
        world->place.op_timeout_s = settings->op_timeout_s;
    if (settings->timeout_s <= 0)
        return;
    world->place.timeout_s = settings->timeout_s;
    zc_channel_send(zc_loop_channel(world->watch), NULL,
                    ZC_MESSAGE(SET_TIMEOUT, ZC_TO_SUPERVISOR, zc_double_bits(settings->timeout_s)));
}

static zc_status build(zc_engine *engine, const zc_config *config, const zc_model *model) {
    zc_world *world = engine->world;
    zc_site site = {world->comm->size, world->comm->rank, world->comm->one_memory, world->device != world->cpu,
                    .node_size = world->node_size};
    uint64_t host_room = 0;
    ZC_TRY(zc_agree_on_room(world, world->device, &site.room));
    if (site.on_gpu)
        ZC_TRY(zc_agree_on_room(world, world->cpu, &host_room));
    ZC_TRY(zc_agree_on_status(world, prepare(engine, config, model, site, host_room)));
    ZC_TRY(zc_agree_on_plan(engine));
    if (engine->forces_mpi) {
        ZC_TRY(zc_agree_on_status(world, zc_backend_force_mpi(world)));
        engine->rig.comm = world->mpi;
    }
    ZC_TRY(zc_groups_form(engine));
    ZC_TRY(zc_agree_on_status(world, zc_arenas_reserve(engine)));

    world->engines[engine->rig.engine] = engine;
    engine->attached = true;
    ZC_TRY(seat_actors(engine, true));
    ZC_TRY(zc_agree_on_status(world, zc_fill_initial_values(engine)));
    ZC_TRY(zc_ask(world, ZC_MESSAGE(START, zc_engine_address(engine, ZC_OPTIMIZER), ZC_TASK_NEW_ENGINE)));
    ZC_TRY(zc_records_open(engine));
    adopt_timeouts(world, &engine->settings);
    zc_meter_start(engine);
    return ZC_OK;
}

static zc_status retire_actors(zc_engine *engine) {
    zc_world *world = engine->world;
    ZC_TRY(zc_meet(world, ZC_TASK_DESTROY_ENGINE, (uint64_t)engine->rig.engine, (zc_errand){0}));
    ZC_TRY(zc_records_close(engine));
    zc_status saved = zc_saving_finish(engine);
    ZC_TRY(zc_ask(world, ZC_MESSAGE(DRAIN, zc_engine_address(engine, ZC_SWAPPER), false)));
    ZC_TRY(seat_actors(engine, false));
    ZC_TRY(zc_ask(world, ZC_MESSAGE(DONE, ZC_TO_LOOP, 0)));
    return saved;
}

zc_status zc_engine_end(zc_engine *engine) {
    zc_world *world = engine->world;
    zc_status status = engine->attached ? retire_actors(engine) : ZC_OK;
    if (zc_fault_raised(&world->fault))
        zc_call_halt(world);
    if (engine->attached)
        world->engines[engine->rig.engine] = NULL;
    for (int role = 0; role < ZC_ROLE_COUNT; role++)
        if (engine->actors[role])
            engine->actors[role]->destroy(engine->actors[role]);
    zc_mover_destroy(engine->rig.mover);
    zc_runner_free(engine);
    zc_saving_free(engine);
    zc_loading_free(engine);
    engine->parked = 0;
    zc_parking_tidy(engine);
    zc_intake_free(engine);
    zc_holds_free(engine);
    zc_arenas_release(engine);
    zc_stream_drain(world->stream);
    free(engine->meter);
    free(engine->records);
    free(engine->members);
    free(engine->ledger.order);
    free(engine->ledger.groups);
    free(engine->ledger.tensor_updates);
    zc_plan_destroy(&engine->plan);
    zc_text_free(&engine->config);
    zc_text_free(&engine->backend);
    zc_model_destroy(&engine->model);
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
    engine->world = world;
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
    zc_world *world = (*handle)->world;
    if (world->is_in_pass)
        return ZC_FAIL(ZC_ERR_USAGE, "an engine cannot be destroyed within a layer's pass");
    ZC_TRY(zc_call_claim(world, __func__));
    zc_status status = zc_engine_end(*handle);
    *handle = NULL;
    return zc_call_end(world, status);
}

zc_status zc_engine_describe(const zc_engine *engine, zc_engine_info *info) {
    ZC_NEED(engine);
    ZC_NEED(info);
    const zc_settings *settings = &engine->settings;
    zc_figures figures;
    zc_gauges_complete(&engine->world->gauges, engine->rig.engine, &figures);
    zc_engine_info ours = {.zero_stage = (int)settings->zero_stage,
                           .backend = zc_text_string(&engine->backend),
                           .config = zc_text_string(&engine->config),
                           .dtype = settings->dtype,
                           .grad_dtype = settings->wire_dtype,
                           .unit_count = engine->model->unit_count,
                           .tensor_count = engine->model->tensor_count,
                           .group_count = engine->model->group_count,
                           .batch_size = settings->batch,
                           .micro_batch_size = settings->micro_batch,
                           .accumulation_steps = settings->accumulation,
                           .reproducible = settings->reproducible,
                           .trains = engine->plan->trains,
                           .gathers = figures.gathers.count,
                           .reductions = figures.reductions.count,
                           .window_ends = zc_engine_window_ends(engine),
                           .steps = engine->ledger.report.steps,
                           .skipped_steps = engine->ledger.report.skipped_steps,
                           .samples = engine->samples,
                           .saves = engine->saving.durable,
                           .pipe_stages = engine->plan->pipeline.stages,
                           .pipe_stage = engine->plan->pipe_stage,
                           .replicas = engine->plan->replicas,
                           .replica = engine->rig.replica};
    return zc_struct_write(info, &ours, sizeof ours, "zc_engine_info");
}

zc_status zc_engine_memory(const zc_engine *engine, zc_memory *memory) {
    ZC_NEED(engine);
    ZC_NEED(memory);
    zc_footprint footprint = zc_plan_footprint(engine->plan);
    zc_memory ours = {.parameters = footprint.by_kind[ZC_KIND_PARAMETERS],
                      .gradients = footprint.by_kind[ZC_KIND_GRADIENTS],
                      .optimizer = footprint.by_kind[ZC_KIND_OPTIMIZER],
                      .buffers = footprint.by_kind[ZC_KIND_BUFFERS],
                      .saved = footprint.saved,
                      .on_host = footprint.by_tier[ZC_TIER_HOST],
                      .on_disk = footprint.by_tier[ZC_TIER_DISK],
                      .activations = zc_runner_bytes(engine).device};
    zc_parking_count(engine, &ours);
    return zc_struct_write(memory, &ours, sizeof ours, "zc_memory");
}
