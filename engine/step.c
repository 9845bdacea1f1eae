/* The end of a micro-batch and of a window, and the learning rate. */
#include "base/numbers.h"
#include "engine/engine.h"

zc_status zc_engine_check_trains(const zc_engine *engine) {
    if (!engine->plan->trains)
        return ZC_FAIL(ZC_ERR_USAGE, "this engine has no optimizer, so it is for evaluation only; set optimizer.type");
    return ZC_OK;
}

double zc_backward_seed(const zc_engine *engine) {
    if (!engine)
        return NAN;
    if (!engine->follows_list)
        zc_meter_enter(engine, ZC_IN_BACKWARD);
    int64_t replicas = engine->settings.average == ZC_AVERAGE_SUM ? 1 : engine->plan->replicas;
    int64_t shares = engine->settings.accumulation * replicas / zc_plan_divisor(engine->plan);
    return engine->ledger.report.loss_scale / (double)shares;
}

static zc_status settle(zc_engine *engine, zc_task task, uint64_t signature) {
    return zc_ask(engine->world, ZC_MESSAGE(SETTLE, zc_engine_address(engine, ZC_GRAD_BUCKETER), task, signature,
                                            zc_pointer_arg(&engine->ledger)));
}

static void log_step(const zc_engine *engine, double lr) {
    const zc_step_report *report = &engine->ledger.report;
    uint64_t period = (uint64_t)engine->settings.steps_per_print;
    unsigned long long step = report->steps;
    if (report->skipped)
        zc_log("step %llu was skipped on all ranks, for an Inf or NaN in the gradients; the loss scale is "
               "now %g",
               step, report->loss_scale);
    if (period && step % period == 0)
        zc_log("step %llu, %llu skipped, lr %g", step, (unsigned long long)report->skipped_steps, lr);
}

/* All ranks learn here whether any knows of a failed save, so that they report it in the same step. */
static zc_status update(zc_engine *engine, bool *save_failed) {
    uint64_t signature = (uint64_t)engine->settings.accumulation;
    for (const zc_rule_inputs *group = engine->ledger.groups;
         group < engine->ledger.groups + engine->model->group_count; group++) {
        const double values[] = {group->lr, group->weight_decay, group->betas[0], group->betas[1]};
        for (size_t i = 0; i < ZC_COUNT_OF(values); i++)
            signature = zc_mix(signature, zc_double_bits(values[i]));
    }
    double lr = engine->ledger.groups[engine->shown_group].lr; /* a scheduler is about to replace it */
    zc_mark_host(engine->world);
    zc_intake_offer_order(engine);
    zc_meter_offer_loss(engine);
    *engine->ledger.save_failed = zc_saving_has_failed(engine);
    ZC_TRY(zc_follow_host(engine->world));
    ZC_TRY(settle(engine, ZC_TASK_STEP, signature));
    zc_host_follows(engine->world, engine->world->done_mark);
    *save_failed = *engine->ledger.save_failed;
    engine->samples += (uint64_t)engine->settings.batch;
    zc_parking_tidy(engine);
    zc_intake_adopt_order(engine);
    zc_intake_start_window(engine);
    if (engine->world->place.rank == 0)
        log_step(engine, lr);
    return zc_records_add_step(engine, zc_meter_end_step(engine));
}

zc_status zc_end_micro_batch(zc_engine *engine, zc_step_report *report) {
    zc_step_report ours = {0};
    ZC_TRY(zc_engine_check_trains(engine));
    ZC_TRY(zc_parking_check_present(engine, ZC_ALL_STATES));
    /* A bad struct must fail the call before it has an effect. */
    if (report)
        ZC_TRY(zc_struct_write(report, &ours, sizeof ours, "zc_step_report"));
    ZC_TRY(zc_holds_settle(engine));
    ZC_TRY(zc_intake_flush(engine));
    if (engine->plan->pool_elements)
        ZC_TRY(zc_tell(engine->world, ZC_MESSAGE(PASS_OVER, zc_engine_address(engine, ZC_PARAM_OWNER), 0)));
    bool boundary = zc_engine_window_ends(engine), save_failed = false;
    if (boundary)
        ZC_TRY(update(engine, &save_failed));
    else
        engine->micro_batches++;
    zc_meter_enter(engine, ZC_IN_FORWARD);
    ours = engine->ledger.report;
    ours.boundary = boundary;
    if (report)
        ZC_TRY(zc_struct_write(report, &ours, sizeof ours, "zc_step_report"));
    return save_failed ? zc_saving_finish(engine) : ZC_OK;
}

zc_status zc_step(zc_engine *engine, zc_step_report *report, void *stream) {
    ZC_NEED(engine);
    if (engine->plan->pipeline.stages > 1)
        return ZC_FAIL(ZC_ERR_USAGE, "a pipeline steps in zc_train_batch");
    ZC_RETURN_STREAM_CALL(engine->world, stream, zc_end_micro_batch(engine, report));
}

zc_status zc_drop_gradients(zc_engine *engine) {
    if (!engine->plan->trains)
        return ZC_OK;
    ZC_TRY(zc_intake_flush(engine));
    ZC_TRY(settle(engine, ZC_TASK_ZERO_GRADS, 0));
    zc_intake_start_window(engine);
    return ZC_OK;
}

zc_status zc_zero_grads(zc_engine *engine, void *stream) {
    ZC_NEED(engine);
    ZC_RETURN_STREAM_CALL(engine->world, stream, zc_drop_gradients(engine));
}

static zc_status check_group(const zc_engine *engine, int group) {
    ZC_NEED(engine);
    if (group < 0 || group >= engine->model->group_count)
        return ZC_FAIL(ZC_ERR_INPUT, "there is no group %d; the model has %d", group, engine->model->group_count);
    return zc_engine_check_trains(engine);
}

zc_status zc_get_lr(const zc_engine *engine, int group, double *lr) {
    ZC_NEED(lr);
    ZC_TRY(check_group(engine, group));
    *lr = engine->ledger.groups[group].lr;
    return ZC_OK;
}

zc_status zc_set_lr(zc_engine *engine, int group, double lr) {
    ZC_TRY(check_group(engine, group));
    if (!isfinite(lr) || lr < 0)
        return ZC_FAIL(ZC_ERR_INPUT, "a learning rate must be finite, and 0 or more, not %g", lr);
    engine->ledger.groups[group].lr = lr;
    return ZC_OK;
}

zc_status zc_set_decays(zc_engine *engine, int group, double weight_decay, double beta1, double beta2) {
    ZC_TRY(check_group(engine, group));
    if (!(isfinite(weight_decay) && weight_decay >= 0 && beta1 >= 0 && beta1 < 1 && beta2 >= 0 && beta2 < 1))
        return ZC_FAIL(ZC_ERR_INPUT, "the weight decay %g must be 0 or more, and the betas %g and %g from 0 to below 1",
                       weight_decay, beta1, beta2);
    if (engine->settings.optimizer.kind == ZC_OPT_SGD && !engine->plan->states && beta1 != 0)
        return ZC_FAIL(ZC_ERR_USAGE, "this SGD began without momentum, and has no memory for one");
    zc_rule_inputs *inputs = &engine->ledger.groups[group];
    *inputs = (zc_rule_inputs){inputs->lr, weight_decay, {beta1, beta2}};
    return ZC_OK;
}

zc_status zc_end_backward(zc_engine *engine, void *stream) {
    ZC_NEED(engine);
    ZC_RETURN_STREAM_CALL(engine->world, stream, zc_intake_flush(engine));
}

zc_status zc_set_boundary(zc_engine *engine, int boundary) {
    ZC_NEED(engine);
    if (boundary < -1 || boundary > 1)
        return ZC_FAIL(ZC_ERR_INPUT, "zc_set_boundary takes 1, 0 or -1, not %d", boundary);
    engine->boundary_is_set = boundary >= 0;
    engine->boundary = boundary > 0;
    return ZC_OK;
}

zc_status zc_set_batch(zc_engine *engine, int64_t micro_batch_size, int64_t accumulation_steps) {
    ZC_NEED(engine);
    double batch = (double)micro_batch_size * (double)accumulation_steps * engine->plan->replicas;
    if (micro_batch_size < 1 || accumulation_steps < 1 || batch > INT32_MAX)
        return ZC_FAIL(ZC_ERR_INPUT, "a micro-batch of %lld, %lld times on %d ranks, is no batch of 1 to %d",
                       (long long)micro_batch_size, (long long)accumulation_steps, engine->plan->replicas, INT32_MAX);
    if (engine->micro_batches)
        return ZC_FAIL(ZC_ERR_USAGE, "the batch cannot change in the middle of an accumulation window");
    engine->settings.micro_batch = micro_batch_size;
    engine->settings.accumulation = accumulation_steps;
    engine->settings.batch = (int64_t)batch;
    return ZC_OK;
}
