/* A whole batch: this stage's list from end to end, then the loss and the update. */
#include <stdlib.h>

#include "base/machine.h"
#include "engine/layers/flows.h"
#include "engine/layers/passes.h"
#include "engine/layers/runner.h"
#include "engine/step.h"
#include "engine/world/agreement.h"

static zc_status do_action(zc_runner *runner, const zc_lists *lists, const zc_action *action) {
    zc_engine *engine = runner->engine;
    bool is_computed = action->kind == ZC_DO_PASS || action->kind == ZC_DO_SEND || action->kind == ZC_DO_RECEIVE;
    if (action->kind == ZC_DO_PASS)
        engine->boundary = action->micro_batch + 1 == lists->micro_batches;
    /* A replica that has one micro-batch less only lends its shards to the last one. */
    if (is_computed && lists->trains &&
        action->micro_batch >= zc_plan_own_micro_batches(engine->core.plan, engine->core.context.rank))
        return ZC_OK;
    switch (action->kind) {
    case ZC_DO_GATHER:
        return zc_units_acquire(&engine->units, action->layer, true);
    case ZC_DO_RELEASE:
        return zc_units_release(&engine->units, action->layer);
    case ZC_DO_PASS:
        return zc_run_pass(runner, action, lists->trains);
    case ZC_DO_REDUCE:
        return zc_gradients_send_unit(&engine->gradients, action->layer, engine->boundary);
    default:
        return zc_flow_transfer(runner, action);
    }
}

static zc_status follow_list(zc_runner *runner, const zc_lists *lists) {
    zc_engine *engine = runner->engine;
    zc_world *world = engine->core.world;
    const zc_action *first = lists->actions + lists->starts[engine->core.plan->pipe_stage],
                    *end = lists->actions + lists->starts[engine->core.plan->pipe_stage + 1];
    uint32_t owner = zc_core_address(&engine->core, ZC_PARAM_OWNER);
    int acquires = 0;
    for (const zc_action *action = first; action < end; action++)
        if (action->kind == ZC_DO_GATHER && engine->core.plan->units[action->layer].gathered)
            runner->acquires[acquires++] = action->layer;
    ZC_TRY(zc_tell(world, ZC_MESSAGE(FOLLOW_LIST, ZC_TO_SEQUENCER, true)));
    ZC_TRY(zc_ask(world, ZC_MESSAGE(EXPECT, owner, runner->acquires, acquires)));
    world->gauges.progress++;
    for (const zc_action *action = first; action < end; action++)
        ZC_TRY(do_action(runner, lists, action));
    world->gauges.progress--;
    ZC_TRY(zc_units_check_released(&engine->units));
    return zc_tell(world, ZC_MESSAGE(FOLLOW_LIST, ZC_TO_SEQUENCER, false));
}

static zc_status read_loss(const zc_runner *runner, const zc_flow *flow, double *mean) {
    zc_world *world = runner->engine->core.world;
    size_t count = flow->bundle.count == 1 ? flow->bundle.items[0].bytes / sizeof(float) : 0;
    float *values = calloc(count + 1, sizeof *values);
    if (!values)
        return ZC_NO_MEMORY();
    world->device->convert(world->device, world->streams.downloads, values, ZC_F32, flow->bundle.items[0].data, ZC_F32,
                           count);
    zc_queue_await(world->streams.downloads->queue, zc_queue_position(world->streams.downloads->queue));
    for (size_t i = 0; i < count; i++)
        *mean += values[i];
    *mean /= (double)count;
    free(values);
    return ZC_OK;
}

/* The micro-batches' losses are added in rising k, whichever ranks had them. A tensor group has
 * one. Without a loss, it is NaN. */
static zc_status share_loss(zc_runner *runner, const zc_lists *lists, double *losses, double *loss) {
    int micro_batches = lists->micro_batches;
    zc_engine *engine = runner->engine;
    const zc_plan *plan = engine->core.plan;
    size_t ranks = (size_t)plan->stage_ranks, rank = (size_t)engine->core.context.rank % ranks,
           count = (size_t)micro_batches * ranks;
    zc_record_caller(engine->core.world);
    ZC_TRY(zc_call_together_idle(engine->core.world, ZC_TASK_BATCH, 0));
    for (int k = 0; k < micro_batches; k++) {
        const zc_flow *flow = zc_cell_at(runner, engine->core.model->unit_count, k)->flows[0];
        if (flow && rank % (size_t)plan->settings->degrees.tensor == 0)
            ZC_TRY(read_loss(runner, flow, &losses[(size_t)k * ranks + rank]));
    }
    ZC_TRY(zc_call_collective(engine->core.world, ZC_TASK_BATCH, zc_all_reduce_of(losses, count, ZC_F64, ZC_SUM)));
    *loss = 0;
    for (size_t k = 0; k < count; k++)
        *loss += losses[k];
    *loss /= (double)(lists->trains ? zc_plan_micro_batches(plan) : (int64_t)micro_batches * plan->replicas) *
             (double)zc_plan_loss_copies(plan);
    return ZC_OK;
}

static zc_status run_passes(zc_runner *runner, const zc_lists *lists, double *loss) {
    zc_engine *engine = runner->engine;
    double *losses = calloc((size_t)lists->micro_batches * (size_t)engine->core.plan->stage_ranks, sizeof *losses);
    engine->core.follows_list = true;
    zc_status status = losses ? follow_list(runner, lists) : ZC_NO_MEMORY();
    engine->core.follows_list = false;
    if (status == ZC_OK)
        status = share_loss(runner, lists, losses, loss);
    free(losses);
    /* The other stages cannot go on without this one. */
    if (status != ZC_OK)
        zc_fault_raise(&engine->core.world->fault, status, "rank %d, on pipeline stage %d: %s",
                       engine->core.world->place.rank, engine->core.plan->pipe_stage, zc_last_error());
    return zc_fault_check(&engine->core.world->fault);
}

static zc_status run_batch(zc_engine *engine, int micro_batches, bool trains, double *loss, zc_step_report *report,
                           void *stream) {
    zc_world *world = engine->core.world;
    ZC_TRY(zc_check_outside_pass(world));
    ZC_TRY(zc_check_has_joined(world));
    zc_status status = report ? zc_struct_write(report, &(zc_step_report){0}, sizeof *report, "zc_step_report") : ZC_OK;
    if (status == ZC_OK)
        status = zc_runner_prepare(engine, micro_batches, trains, stream);
    int64_t refuses = status != ZC_OK;
    uint64_t signature = zc_mix(zc_mix((uint64_t)engine->core.context.engine, (uint64_t)micro_batches), trains);
    ZC_TRY(zc_call_together(world, ZC_TASK_BATCH, signature, (zc_request){&refuses, 1}));
    if (refuses || status != ZC_OK)
        return zc_agree_on_status(world, status);
    bool was_set = engine->boundary_is_set, boundary = engine->boundary;
    engine->boundary_is_set = true;
    double start = zc_now();
    engine->runner->busy_s = 0;
    status = run_passes(engine->runner, &engine->runner->lists[trains], loss);
    if (status == ZC_OK && trains) {
        engine->meter.idle_share = (zc_now() - start) / engine->runner->busy_s - 1;
        zc_report_loss(engine, *loss);
        status = zc_end_micro_batch(engine, report);
    } else if (status == ZC_OK) {
        zc_records_add_evaluation(&engine->records, engine->samples, *loss);
    }
    engine->boundary_is_set = was_set;
    engine->boundary = boundary;
    return status;
}

zc_status zc_train_batch(zc_engine *engine, double *loss, zc_step_report *report, void *stream) {
    ZC_NEED(engine);
    ZC_NEED(loss);
    ZC_RETURN_STREAM_CALL(engine->core.world, stream,
                          run_batch(engine, (int)engine->core.settings.accumulation, true, loss, report, stream));
}

zc_status zc_eval_batch(zc_engine *engine, int micro_batches, double *loss, void *stream) {
    ZC_NEED(engine);
    ZC_NEED(loss);
    ZC_RETURN_STREAM_CALL(engine->core.world, stream, run_batch(engine, micro_batches, false, loss, NULL, stream));
}

zc_status zc_layer_describe(const zc_engine *engine, int unit, zc_layer_spec *spec) {
    ZC_NEED(engine);
    ZC_NEED(spec);
    ZC_TRY(zc_core_check_unit(&engine->core, unit));
    zc_layer_spec ours = engine->core.model->layers[unit].spec;
    ours.pipe_stage = zc_pipeline_stage(&engine->core.plan->pipeline, unit);
    ours.recomputed = engine->core.plan->pipeline.layers[unit].run_start != ZC_NOT_RECOMPUTED;
    return zc_struct_write(spec, &ours, sizeof ours, "zc_layer_spec");
}
