/* A whole batch: this stage's list from end to end, then the loss and the update. */
#include <stdlib.h>

#include "base/machine.h"
#include "engine/layers/runner.h"

static void free_cells(zc_runner *runner) {
    for (size_t i = 0; i < runner->cell_count; i++) {
        zc_flow_drop(runner, &runner->cells[i].flows[0]);
        zc_flow_drop(runner, &runner->cells[i].flows[1]);
    }
    free(runner->cells);
    free(runner->acquires);
    runner->cells = NULL;
    runner->acquires = NULL;
    runner->cell_count = 0;
}

void zc_runner_free(zc_engine *engine) {
    zc_runner *runner = engine->runner;
    if (!runner)
        return;
    zc_flow_drop(runner, &runner->emitted);
    free_cells(runner);
    zc_pool_empty(&runner->pool);
    zc_pool_empty(&runner->pinned);
    zc_lists_free(&runner->lists[0]);
    zc_lists_free(&runner->lists[1]);
    free(runner);
    engine->runner = NULL;
}

zc_tiers zc_runner_bytes(const zc_engine *engine) {
    return engine->runner ? (zc_tiers){engine->runner->pool.bytes, engine->runner->pinned.bytes} : (zc_tiers){0};
}

static zc_status make_lists(const zc_pipeline *pipeline, int micro_batches, bool trains, zc_lists *lists) {
    if (lists->starts && lists->micro_batches == micro_batches)
        return ZC_OK;
    zc_lists_free(lists);
    zc_status status = zc_lists_make(pipeline, micro_batches, trains, lists);
    if (status == ZC_OK)
        status = zc_lists_check(pipeline, lists, NULL);
    if (status != ZC_OK)
        zc_lists_free(lists);
    return status;
}

static zc_status prepare(zc_engine *engine, int micro_batches, bool trains, void *stream) {
    if (!engine->model->layered)
        return ZC_FAIL(ZC_ERR_USAGE, "%s needs a model with layers; see zc_model_set_layers", engine->world->call);
    if (trains &&
        (engine->micro_batches || memchr(engine->ledger.has_gradient, 1, (size_t)engine->model->tensor_count)))
        return ZC_FAIL(ZC_ERR_USAGE, "zc_train_batch runs a whole window, and one has begun already");
    ZC_TRY(trains ? zc_engine_check_trains(engine) : ZC_OK);
    ZC_TRY(zc_parking_check_present(engine, trains ? ZC_ALL_STATES : ZC_MODEL_WEIGHTS));
    ZC_TRY(zc_holds_settle(engine));
    ZC_TRY(zc_parking_restore_pool(engine));
    if (!engine->runner && !(engine->runner = calloc(1, sizeof *engine->runner)))
        return ZC_NO_MEMORY();
    zc_runner *runner = engine->runner;
    runner->engine = engine;
    runner->pool.world = runner->pinned.world = engine->world;
    runner->pinned.is_pinned = true;
    runner->stream = stream;
    ZC_TRY(make_lists(&engine->plan->pipeline, micro_batches, trains, &runner->lists[trains]));
    const size_t *starts = runner->lists[trains].starts + engine->plan->pipe_stage;
    size_t cells = (size_t)micro_batches * ((size_t)engine->model->unit_count + 1);
    free_cells(runner);
    runner->cells = calloc(cells, sizeof *runner->cells);
    runner->acquires = calloc(starts[1] - starts[0], sizeof *runner->acquires);
    runner->cell_count = runner->cells ? cells : 0;
    return runner->cells && runner->acquires ? ZC_OK : ZC_NO_MEMORY();
}

static zc_status do_action(zc_runner *runner, const zc_lists *lists, const zc_action *action) {
    zc_engine *engine = runner->engine;
    switch (action->kind) {
    case ZC_DO_GATHER:
        return zc_holds_acquire(engine, action->layer);
    case ZC_DO_RELEASE:
        return zc_holds_release(engine, action->layer);
    case ZC_DO_PASS:
        engine->boundary = action->micro_batch + 1 == lists->micro_batches;
        return zc_run_pass(runner, action, lists->trains);
    case ZC_DO_REDUCE:
        return zc_intake_send_unit(engine, action->layer);
    default:
        return zc_flow_transfer(runner, action);
    }
}

static zc_status follow_list(zc_runner *runner, const zc_lists *lists) {
    zc_engine *engine = runner->engine;
    zc_world *world = engine->world;
    const zc_action *first = lists->actions + lists->starts[engine->plan->pipe_stage],
                    *end = lists->actions + lists->starts[engine->plan->pipe_stage + 1];
    uint32_t owner = zc_engine_address(engine, ZC_PARAM_OWNER);
    uint64_t acquires = 0;
    for (const zc_action *action = first; action < end; action++)
        if (action->kind == ZC_DO_GATHER && engine->plan->units[action->layer].gathered)
            runner->acquires[acquires++] = action->layer;
    ZC_TRY(zc_ask(world, ZC_MESSAGE(FOLLOW_LIST, owner, zc_pointer_arg(runner->acquires), acquires)));
    world->gauges.ballots++;
    for (const zc_action *action = first; action < end; action++)
        ZC_TRY(do_action(runner, lists, action));
    world->gauges.ballots--;
    ZC_TRY(zc_holds_settle(engine));
    return zc_tell(world, ZC_MESSAGE(FOLLOW_LIST, owner, 0, 0));
}

static zc_status read_loss(const zc_runner *runner, const zc_flow *flow, double *mean) {
    zc_world *world = runner->engine->world;
    size_t count = flow->bundle.count == 1 ? flow->bundle.items[0].bytes / sizeof(float) : 0;
    float *values = calloc(count + 1, sizeof *values);
    if (!values)
        return ZC_NO_MEMORY();
    world->device->convert(world->device, world->stream, values, ZC_F32, flow->bundle.items[0].data, ZC_F32, count);
    zc_queue_await(world->stream->queue, zc_queue_position(world->stream->queue));
    for (size_t i = 0; i < count; i++)
        *mean += values[i];
    *mean /= (double)count;
    free(values);
    return ZC_OK;
}

/* The micro-batches' losses are added in rising k, whichever ranks had them. Without a loss, it is NaN. */
static zc_status share_loss(zc_runner *runner, int micro_batches, double *losses, double *loss) {
    zc_engine *engine = runner->engine;
    size_t replicas = (size_t)engine->plan->replicas, count = (size_t)micro_batches * replicas;
    zc_mark_host(engine->world);
    ZC_TRY(zc_follow_host(engine->world));
    ZC_TRY(zc_meet(engine->world, ZC_TASK_BATCH, 0, (zc_errand){0}));
    for (int k = 0; k < micro_batches; k++) {
        const zc_flow *flow = zc_cell_at(runner, engine->model->unit_count, k)->flows[0];
        if (flow)
            ZC_TRY(read_loss(runner, flow, &losses[(size_t)k * replicas + (size_t)engine->rig.replica]));
    }
    ZC_TRY(zc_meet_for(engine->world, ZC_TASK_BATCH, zc_all_reduce_of(losses, count, ZC_F64, ZC_SUM)));
    *loss = 0;
    for (size_t k = 0; k < count; k++)
        *loss += losses[k];
    *loss /= (double)count;
    return ZC_OK;
}

static zc_status run_passes(zc_runner *runner, const zc_lists *lists, double *loss) {
    zc_engine *engine = runner->engine;
    double *losses = calloc((size_t)lists->micro_batches * (size_t)engine->plan->replicas, sizeof *losses);
    engine->follows_list = true;
    zc_status status = losses ? follow_list(runner, lists) : ZC_NO_MEMORY();
    engine->follows_list = false;
    if (status == ZC_OK)
        status = share_loss(runner, lists->micro_batches, losses, loss);
    free(losses);
    /* The other stages cannot go on without this one. */
    if (status != ZC_OK)
        zc_fault_raise(&engine->world->fault, status, "rank %d, on pipeline stage %d: %s", engine->world->place.rank,
                       engine->plan->pipe_stage, zc_last_error());
    return zc_fault_check(&engine->world->fault);
}

static zc_status run_batch(zc_engine *engine, int micro_batches, bool trains, double *loss, zc_step_report *report,
                           void *stream) {
    zc_world *world = engine->world;
    ZC_TRY(zc_check_outside_pass(world));
    zc_status status = report ? zc_struct_write(report, &(zc_step_report){0}, sizeof *report, "zc_step_report") : ZC_OK;
    if (status == ZC_OK)
        status = prepare(engine, micro_batches, trains, stream);
    uint8_t refuses = status != ZC_OK;
    zc_collective any = zc_all_reduce_of(&refuses, 1, ZC_U8, ZC_MAX);
    uint64_t signature = zc_mix(zc_mix((uint64_t)engine->rig.engine, (uint64_t)micro_batches), trains);
    ZC_TRY(zc_meet(world, ZC_TASK_BATCH, signature, (zc_errand){.collective = &any}));
    if (refuses || status != ZC_OK)
        return zc_agree_on_status(world, status);
    bool was_set = engine->boundary_is_set, boundary = engine->boundary;
    engine->boundary_is_set = true;
    double start = zc_now();
    engine->runner->busy_s = 0;
    status = run_passes(engine->runner, &engine->runner->lists[trains], loss);
    if (status == ZC_OK && trains) {
        zc_meter_set_idle_share(engine, (zc_now() - start) / engine->runner->busy_s - 1);
        zc_report_loss(engine, *loss);
        status = zc_end_micro_batch(engine, report);
    } else if (status == ZC_OK) {
        zc_records_add_evaluation(engine, *loss);
    }
    engine->boundary_is_set = was_set;
    engine->boundary = boundary;
    return status;
}

zc_status zc_train_batch(zc_engine *engine, double *loss, zc_step_report *report, void *stream) {
    ZC_NEED(engine);
    ZC_NEED(loss);
    ZC_RETURN_STREAM_CALL(engine->world, stream,
                          run_batch(engine, (int)engine->settings.accumulation, true, loss, report, stream));
}

zc_status zc_eval_batch(zc_engine *engine, int micro_batches, double *loss, void *stream) {
    ZC_NEED(engine);
    ZC_NEED(loss);
    ZC_RETURN_STREAM_CALL(engine->world, stream, run_batch(engine, micro_batches, false, loss, NULL, stream));
}

zc_status zc_layer_describe(const zc_engine *engine, int unit, zc_layer_spec *spec) {
    ZC_NEED(engine);
    ZC_NEED(spec);
    ZC_TRY(zc_engine_check_unit(engine, unit));
    zc_layer_spec ours = engine->model->layers[unit].spec;
    ours.pipe_stage = zc_pipeline_stage(&engine->plan->pipeline, unit);
    ours.recomputed = engine->plan->pipeline.layers[unit].run_start != ZC_NOT_RECOMPUTED;
    return zc_struct_write(spec, &ours, sizeof ours, "zc_layer_spec");
}
