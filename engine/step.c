/* A whole step, from the caller's side, in the order of its calls. docs/architecture.md has the actors' side. */
#include "engine/step.h"

#include "actors/optimizer/optimizer.h"
#include "engine/checkpoint/save.h"
#include "engine/figures.h"
#include "engine/offload.h"
#include "engine/recovery/snapshots.h"

/* Where the engine runs the layers, a unit is at hand only in its own pass. */
static zc_status check_unit_is_due(const zc_engine *engine, int unit, bool for_gradient) {
    const zc_core *core = &engine->core;
    ZC_TRY(zc_core_check_unit(core, unit));
    const char *name = core->model->unit_names[unit];
    if (engine->pass && (unit != engine->pass->layer || (for_gradient && !(engine->pass->pass & ZC_BACKWARD_WEIGHTS))))
        return ZC_FAIL(ZC_ERR_USAGE,
                       "%s: this pass is not the one for the %s of %s; a tensor that two layers use needs zc_model_tie",
                       core->world->call, for_gradient ? "gradients" : "weights", name);
    if (core->plan->pipeline.stages > 1 && !core->follows_list &&
        (for_gradient || !zc_unit_has_resident(core->plan, unit) ||
         zc_pipeline_stage(&core->plan->pipeline, unit) != core->plan->pipe_stage))
        return ZC_FAIL(ZC_ERR_USAGE, "%s: in a pipeline, %s is at hand only within its passes", core->world->call,
                       name);
    return ZC_OK;
}

/* ---- Weights: the param-owner has usually gathered a unit before it is acquired ---- */

static zc_status acquire(zc_engine *engine, int unit) {
    ZC_TRY(check_unit_is_due(engine, unit, false));
    return zc_units_acquire(&engine->units, unit, zc_engine_window_ends(engine));
}

zc_status zc_acquire(zc_engine *engine, int unit, void *stream) {
    ZC_NEED(engine);
    ZC_RETURN_STREAM_CALL(engine->core.world, stream, acquire(engine, unit));
}

zc_status zc_weights(zc_engine *engine, int tensor, const void **weights) {
    ZC_NEED(engine);
    ZC_NEED(weights);
    ZC_TRY(zc_core_check_tensor(&engine->core, tensor));
    return zc_units_find_weights(&engine->units, tensor, weights);
}

static zc_status release(zc_engine *engine, int unit) {
    ZC_TRY(check_unit_is_due(engine, unit, false));
    return zc_units_release(&engine->units, unit);
}

zc_status zc_release(zc_engine *engine, int unit, void *stream) {
    ZC_NEED(engine);
    ZC_RETURN_STREAM_CALL(engine->core.world, stream, release(engine, unit));
}

/* ---- Gradients: each full buffer goes to the grad-bucketer, which reduces it while backward goes on ---- */

double zc_backward_seed(const zc_engine *engine) {
    if (!engine)
        return NAN;
    const zc_core *core = &engine->core;
    if (!core->follows_list)
        zc_meter_enter(&engine->meter, ZC_IN_BACKWARD);
    return engine->progress.scaler.scale / ((double)zc_plan_shares(core->plan) / (double)zc_plan_divisor(core->plan));
}

static zc_status begin_gradient(zc_engine *engine, int tensor) {
    ZC_TRY(zc_core_check_tensor(&engine->core, tensor));
    ZC_TRY(zc_core_check_trains(&engine->core));
    ZC_TRY(check_unit_is_due(engine, engine->core.model->tensors[tensor].spec.unit, true));
    zc_meter_enter(&engine->meter, ZC_IN_BACKWARD);
    return ZC_OK;
}

static zc_status put(zc_engine *engine, int tensor, const void *grad, zc_dtype dtype) {
    ZC_TRY(begin_gradient(engine, tensor));
    return zc_gradients_put(&engine->gradients, tensor, zc_engine_window_ends(engine), grad, dtype);
}

zc_status zc_grad_put(zc_engine *engine, int tensor, const void *grad, zc_dtype dtype, void *stream) {
    ZC_NEED(engine);
    ZC_NEED(grad);
    if (!zc_dtype_is_trainable(dtype))
        return ZC_FAIL(ZC_ERR_INPUT, "zc_grad_put: a gradient is fp32, bf16 or fp16, not type %d", dtype);
    ZC_RETURN_STREAM_CALL(engine->core.world, stream, put(engine, tensor, grad, dtype));
}

static zc_status open_gradient(zc_engine *engine, int tensor, void **grad) {
    if (engine->core.model->promises & ZC_PUTS_GRADIENTS)
        return ZC_FAIL(ZC_ERR_USAGE, "zc_grad_open: this model has promised ZC_PUTS_GRADIENTS; use zc_grad_put");
    ZC_TRY(begin_gradient(engine, tensor));
    return zc_gradients_open(&engine->gradients, tensor, zc_engine_window_ends(engine), grad);
}

zc_status zc_grad_open(zc_engine *engine, int tensor, void **grad, void *stream) {
    ZC_NEED(engine);
    ZC_NEED(grad);
    ZC_RETURN_STREAM_CALL(engine->core.world, stream, open_gradient(engine, tensor, grad));
}

zc_status zc_grad_commit(zc_engine *engine, int tensor, void *stream) {
    ZC_NEED(engine);
    ZC_TRY(zc_core_check_tensor(&engine->core, tensor));
    ZC_RETURN_STREAM_CALL(engine->core.world, stream,
                          zc_gradients_commit(&engine->gradients, tensor, zc_engine_window_ends(engine)));
}

zc_status zc_end_backward(zc_engine *engine, void *stream) {
    ZC_NEED(engine);
    ZC_RETURN_STREAM_CALL(engine->core.world, stream,
                          zc_gradients_end_pass(&engine->gradients, zc_engine_window_ends(engine)));
}

/* ---- The end of a window: one vote, and then the optimizer ---- */

/* What all ranks must have set alike. */
static uint64_t signature_of_step(const zc_engine *engine) {
    uint64_t signature = zc_mix((uint64_t)engine->core.context.engine, (uint64_t)engine->core.settings.accumulation);
    for (const zc_rule_inputs *group = engine->progress.groups;
         group < engine->progress.groups + engine->core.model->group_count; group++) {
        const double values[] = {group->lr, group->weight_decay, group->betas[0], group->betas[1]};
        for (size_t i = 0; i < ZC_COUNT_OF(values); i++)
            signature = zc_mix(signature, zc_double_bits(values[i]));
    }
    return signature;
}

/* All ranks learn here whether any knows of a failed save, so that they report it in the same step; and likewise
 * whether ranks want to join or leave. */
static zc_status agree_on_step(zc_engine *engine, bool *save_failed) {
    zc_member_state *member = &engine->core.world->member;
    bool recovers = engine->core.settings.recovery, leaves = member->wants_to_leave;
    int64_t digest = zc_gradients_offer(&engine->gradients),
            numbers[] = {digest, -digest, zc_saving_has_failed(engine), recovers && zc_agent_note_step(member->agent),
                         leaves, !leaves};
    ZC_TRY(zc_gradients_flush(&engine->gradients));
    ZC_TRY(zc_call_together(engine->core.world, ZC_TASK_STEP, signature_of_step(engine),
                            (zc_request){numbers, ZC_COUNT_OF(numbers)}));
    *save_failed = numbers[2];
    engine->report.regroups = recovers && (numbers[3] || (numbers[4] && numbers[5]));
    ZC_TRY(zc_snapshots_finish(engine));
    return zc_gradients_merge(&engine->gradients, numbers[0] != -numbers[1]);
}

static void start_window(zc_engine *engine) {
    zc_gradients_start_window(&engine->gradients);
    engine->micro_batches = 0;
}

/* It waits for the verdict, but not for the update, which the next forward waits for unit by unit. */
static zc_status end_window(zc_engine *engine, bool *save_failed) {
    zc_core *core = &engine->core;
    zc_step_request step = {zc_record_caller(core->world), engine->gradients.has_gradient, zc_plan_divisor(core->plan),
                            &engine->progress, engine->progress_is_edited};
    ZC_TRY(zc_check_has_joined(core->world));
    if (engine->report.regroups)
        return zc_snapshots_regroup(engine);
    zc_meter_begin_step(&engine->meter, &engine->progress, step.loss);
    engine->report.lr = engine->progress.groups[0].lr;
    ZC_TRY(agree_on_step(engine, save_failed));
    ZC_TRY(zc_units_expect_update(&engine->units));
    ZC_TRY(zc_ask(core->world, ZC_MESSAGE(END_WINDOW, zc_core_address(core, ZC_GRAD_BUCKETER), &step)));
    if (!(core->model->promises & ZC_ACQUIRES_WEIGHTS) || core->plan->pipeline.stages > 1)
        ZC_TRY(zc_units_await_update(&engine->units));
    engine->progress_is_edited = false;
    engine->report.skipped = step.verdict.skips;
    engine->report.grad_norm = step.verdict.norm;
    engine->samples += (uint64_t)core->settings.batch;
    start_window(engine);
    zc_offload_tidy(engine);
    ZC_TRY(zc_engine_tell_scale(engine));
    ZC_TRY(zc_snapshots_after_step(engine));
    return zc_figures_end_step(engine, &step);
}

zc_status zc_end_micro_batch(zc_engine *engine, zc_step_report *report) {
    zc_core *core = &engine->core;
    zc_step_report ours = {0};
    bool boundary = zc_engine_window_ends(engine), save_failed = false;
    ZC_TRY(zc_core_check_trains(core));
    ZC_TRY(zc_core_check_present(core, ZC_ALL_STATES));
    /* A bad struct must fail the call before it has an effect. */
    if (report)
        ZC_TRY(zc_struct_write(report, &ours, sizeof ours, "zc_step_report"));
    ZC_TRY(zc_units_check_released(&engine->units));
    ZC_TRY(zc_gradients_end_pass(&engine->gradients, boundary));
    if (core->plan->pool_elements)
        ZC_TRY(zc_tell(core->world, ZC_MESSAGE(PASS_OVER, zc_core_address(core, ZC_PARAM_OWNER), 0)));
    if (boundary)
        ZC_TRY(end_window(engine, &save_failed));
    else
        engine->micro_batches++;
    zc_meter_enter(&engine->meter, ZC_IN_FORWARD);
    ours = engine->report;
    ours.boundary = boundary;
    ours.steps = engine->progress.steps;
    ours.skipped_steps = engine->progress.skipped_steps;
    ours.loss_scale = engine->progress.scaler.scale;
    if (report)
        ZC_TRY(zc_struct_write(report, &ours, sizeof ours, "zc_step_report"));
    return save_failed ? zc_saving_finish(engine) : ZC_OK;
}

zc_status zc_step(zc_engine *engine, zc_step_report *report, void *stream) {
    ZC_NEED(engine);
    if (engine->core.plan->pipeline.stages > 1)
        return ZC_FAIL(ZC_ERR_USAGE, "a pipeline steps in zc_train_batch");
    ZC_RETURN_STREAM_CALL(engine->core.world, stream, zc_end_micro_batch(engine, report));
}

zc_status zc_await_update(zc_engine *engine, void *stream) {
    ZC_NEED(engine);
    ZC_RETURN_STREAM_CALL(engine->core.world, stream, zc_units_await_update(&engine->units));
}

zc_status zc_drop_gradients(zc_engine *engine) {
    zc_core *core = &engine->core;
    if (!core->plan->trains)
        return ZC_OK;
    ZC_TRY(zc_gradients_end_pass(&engine->gradients, false));
    ZC_TRY(zc_call_together(core->world, ZC_TASK_ZERO_GRADS, (uint64_t)core->context.engine, (zc_request){0}));
    start_window(engine);
    return zc_tell(core->world, ZC_MESSAGE(DROP_WINDOW, zc_core_address(core, ZC_GRAD_BUCKETER), 0));
}

zc_status zc_zero_grads(zc_engine *engine, void *stream) {
    ZC_NEED(engine);
    ZC_RETURN_STREAM_CALL(engine->core.world, stream, zc_drop_gradients(engine));
}
