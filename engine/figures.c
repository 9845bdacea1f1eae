#include "engine/figures.h"

#include <unistd.h>

#include "engine/layers/runner.h"
#include "engine/offload.h"
#include "plan/memory.h"

static zc_figures current_figures(const zc_engine *engine) {
    zc_figures f = engine->meter.figures;
    f.step = engine->progress.steps;
    f.skipped_steps = engine->progress.skipped_steps;
    f.samples = engine->samples;
    f.loss_scale = engine->progress.scaler.scale;
    f.activations = zc_runner_bytes(engine);
    zc_offload_shift(engine, (zc_tiers *[]){&f.parameters, &f.gradients, &f.optimizer, &f.buffers});
    return f;
}

void zc_figures_start(zc_engine *engine) {
    zc_figures figures = current_figures(engine);
    zc_meter_start(&engine->meter);
    zc_gauges_publish(&engine->core.world->gauges, engine->core.context.engine, &figures, false);
}

static void log_step(const zc_engine *engine, const zc_figures *f) {
    uint64_t period = (uint64_t)engine->core.settings.steps_per_print;
    unsigned long long step = f->step;
    if (engine->report.skipped)
        zc_log("step %llu was skipped on all ranks, for an Inf or NaN in the gradients; the loss scale is now %g", step,
               f->loss_scale);
    if (period && step % period == 0)
        zc_log("step %llu, %llu skipped, lr %g", step, (unsigned long long)f->skipped_steps, f->lr);
}

zc_status zc_figures_end_step(zc_engine *engine, const zc_step_request *step) {
    zc_world *world = engine->core.world;
    zc_meter_end_step(&engine->meter, step);
    zc_figures figures = current_figures(engine);
    zc_gauges_publish_expert_load(&world->gauges, &engine->meter.expert_load);
    zc_gauges_publish(&world->gauges, engine->core.context.engine, &figures, true);
    if (world->place.rank == 0)
        log_step(engine, &figures);
    if (world->progress >= 0 && world->place.local_rank == 0 &&
        pwrite(world->progress, &figures.step, sizeof figures.step, 0) < 0)
        zc_log("cannot tell the launcher of step %llu", (unsigned long long)figures.step);
    return zc_records_add_step(&engine->records, &figures, engine->progress.groups[engine->meter.shown_group].lr,
                               zc_meter_has_loss(step));
}

zc_status zc_report_loss(zc_engine *engine, double loss) {
    ZC_NEED(engine);
    engine->meter.loss_total += loss;
    engine->meter.losses++;
    return ZC_OK;
}

zc_status zc_report_work(zc_engine *engine, double tokens, double flops, int64_t total_steps) {
    ZC_NEED(engine);
    if (!(tokens >= 0 && flops >= 0 && total_steps >= 0))
        return ZC_FAIL(ZC_ERR_INPUT, "zc_report_work takes 0 or more, not %g tokens, %g operations and %lld steps",
                       tokens, flops, (long long)total_steps);
    engine->meter.work = (zc_reported_work){tokens, flops, total_steps};
    return ZC_OK;
}

zc_status zc_report_expert_load(zc_engine *engine, const int64_t *tokens, int experts) {
    ZC_NEED(engine);
    ZC_NEED(tokens);
    zc_expert_load *load = &engine->meter.expert_load;
    if (experts < 1 || experts > ZC_MAX_EXPERTS)
        return ZC_FAIL(ZC_ERR_INPUT, "zc_report_expert_load takes 1 to %d experts, not %d", ZC_MAX_EXPERTS, experts);
    for (int i = 0; i < experts; i++)
        if (tokens[i] < 0)
            return ZC_FAIL(ZC_ERR_INPUT, "zc_report_expert_load: expert %d has %lld tokens", i, (long long)tokens[i]);
    for (; load->experts < experts; load->experts++)
        load->tokens[load->experts] = 0;
    for (int i = 0; i < experts; i++)
        load->tokens[i] += (uint64_t)tokens[i];
    return ZC_OK;
}

zc_status zc_engine_figures(const zc_engine *engine, zc_figures *figures) {
    ZC_NEED(engine);
    ZC_NEED(figures);
    zc_figures ours = current_figures(engine);
    zc_gauges_complete(&engine->core.world->gauges, engine->core.context.engine, &ours);
    return zc_struct_write(figures, &ours, sizeof ours, "zc_figures");
}

zc_status zc_engine_describe(const zc_engine *engine, zc_engine_info *info) {
    ZC_NEED(engine);
    ZC_NEED(info);
    const zc_settings *settings = &engine->core.settings;
    zc_figures figures;
    zc_gauges_complete(&engine->core.world->gauges, engine->core.context.engine, &figures);
    zc_engine_info ours = {
        .zero_stage = (int)settings->zero_stage,
        .backend = zc_text_string(&engine->backend),
        .config = zc_text_string(&engine->config),
        .dtype = settings->dtype,
        .grad_dtype = settings->wire_dtype,
        .unit_count = engine->core.model->unit_count,
        .tensor_count = engine->core.model->tensor_count,
        .group_count = engine->core.model->group_count,
        .batch_size = settings->batch,
        .micro_batch_size = settings->micro_batch,
        .accumulation_steps = zc_plan_own_micro_batches(engine->core.plan, engine->core.context.rank),
        .reproducible = settings->reproducible,
        .trains = engine->core.plan->trains,
        .gathers = figures.gathers.count,
        .reductions = figures.reductions.count,
        .window_ends = zc_engine_window_ends(engine),
        .steps = engine->progress.steps,
        .skipped_steps = engine->progress.skipped_steps,
        .samples = engine->samples,
        .saves = engine->saving.durable,
        .pipe_stages = engine->core.plan->pipeline.stages,
        .pipe_stage = engine->core.plan->pipe_stage,
        .replicas = engine->core.plan->replicas,
        .replica = zc_axis_index(zc_plan_axis(engine->core.plan, ZC_AXIS_DATA), engine->core.context.rank)};
    return zc_struct_write(info, &ours, sizeof ours, "zc_engine_info");
}

zc_status zc_engine_memory(const zc_engine *engine, zc_memory *memory) {
    ZC_NEED(engine);
    ZC_NEED(memory);
    zc_footprint footprint = zc_plan_footprint(engine->core.plan);
    zc_memory ours = {.parameters = footprint.by_kind[ZC_KIND_PARAMETERS],
                      .gradients = footprint.by_kind[ZC_KIND_GRADIENTS],
                      .optimizer = footprint.by_kind[ZC_KIND_OPTIMIZER],
                      .buffers = footprint.by_kind[ZC_KIND_BUFFERS],
                      .saved = footprint.saved,
                      .on_host = footprint.by_tier[ZC_TIER_HOST],
                      .on_disk = footprint.by_tier[ZC_TIER_DISK],
                      .activations = zc_runner_bytes(engine).device};
    zc_offload_count(engine, &ours);
    return zc_struct_write(memory, &ours, sizeof ours, "zc_memory");
}
