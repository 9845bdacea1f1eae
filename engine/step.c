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
    int64_t replicas = engine->settings.average == ZC_AVERAGE_SUM ? 1 : engine->plan->ranks;
    return engine->ledger.report.loss_scale / (double)(engine->settings.accumulation * replicas);
}

static zc_status settle(zc_engine *engine, zc_task task, uint64_t signature) {
    return zc_ask(engine->world, ZC_MESSAGE(SETTLE, zc_engine_address(engine, ZC_GRAD_BUCKETER), task, signature,
                                            zc_pointer_arg(&engine->ledger)));
}

static void log_step(const zc_engine *engine) {
    const zc_step_report *report = &engine->ledger.report;
    uint64_t period = (uint64_t)engine->settings.steps_per_print;
    unsigned long long step = report->steps;
    if (report->skipped)
        zc_log("step %llu was skipped on all ranks, for an Inf or NaN in the gradients; the loss scale is "
               "now %g",
               step, report->loss_scale);
    if (period && step % period == 0)
        zc_log("step %llu, %llu skipped, lr %g", step, (unsigned long long)report->skipped_steps,
               engine->ledger.rates[0]);
}

static zc_status update(zc_engine *engine) {
    uint64_t signature = 0;
    for (int group = 0; group < engine->model->group_count; group++)
        signature = zc_mix(signature, zc_double_bits(engine->ledger.rates[group]));
    zc_intake_offer_order(engine);
    ZC_TRY(zc_follow_host(engine->world));
    ZC_TRY(settle(engine, ZC_TASK_STEP, signature));
    zc_host_follows(engine->world, engine->world->done_mark);
    zc_intake_adopt_order(engine);
    zc_intake_start_window(engine);
    if (engine->world->place.rank == 0)
        log_step(engine);
    return ZC_OK;
}

static zc_status step(zc_engine *engine, zc_step_report *report) {
    zc_step_report ours = {0};
    ZC_TRY(zc_engine_check_trains(engine));
    /* A bad struct must fail the call before it has an effect. */
    if (report)
        ZC_TRY(zc_struct_write(report, &ours, sizeof ours, "zc_step_report"));
    ZC_TRY(zc_holds_settle(engine));
    ZC_TRY(zc_intake_flush(engine));
    if (engine->plan->pool_elements)
        ZC_TRY(zc_tell(engine->world, ZC_MESSAGE(PASS_OVER, zc_engine_address(engine, ZC_PARAM_OWNER), 0)));
    bool boundary = zc_engine_window_ends(engine);
    if (boundary)
        ZC_TRY(update(engine));
    else
        engine->micro_batches++;
    ours = engine->ledger.report;
    ours.boundary = boundary;
    return report ? zc_struct_write(report, &ours, sizeof ours, "zc_step_report") : ZC_OK;
}

zc_status zc_step(zc_engine *engine, zc_step_report *report, void *stream) {
    ZC_NEED(engine);
    ZC_RETURN_STREAM_CALL(engine->world, stream, step(engine, report));
}

static zc_status zero_grads(zc_engine *engine) {
    if (!engine->plan->trains)
        return ZC_OK;
    ZC_TRY(zc_intake_flush(engine));
    ZC_TRY(settle(engine, ZC_TASK_ZERO_GRADS, 0));
    zc_intake_start_window(engine);
    return ZC_OK;
}

zc_status zc_zero_grads(zc_engine *engine, void *stream) {
    ZC_NEED(engine);
    ZC_RETURN_STREAM_CALL(engine->world, stream, zero_grads(engine));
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
    *lr = engine->ledger.rates[group];
    return ZC_OK;
}

zc_status zc_set_lr(zc_engine *engine, int group, double lr) {
    ZC_TRY(check_group(engine, group));
    if (!isfinite(lr) || lr < 0)
        return ZC_FAIL(ZC_ERR_INPUT, "a learning rate must be finite, and 0 or more, not %g", lr);
    engine->ledger.rates[group] = lr;
    return ZC_OK;
}
