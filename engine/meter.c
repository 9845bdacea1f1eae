/* The host's time counts as forward from the end of a micro-batch, and as backward from its seed or first gradient. */
#include <stdlib.h>
#include <unistd.h>

#include "base/machine.h"
#include "engine/engine.h"
#include "plan/memory.h"

/* Losses are added over the ranks as integers, so that they travel with the norm. */
#define FRACTION 0x1p40
#define LARGEST_LOSS 0x1p40

struct zc_meter {
    zc_figures figures;
    zc_phase phase;
    double phase_began, waited_before, step_began, seconds[ZC_IN_UPDATE + 1], idle_share;
    double loss_total;
    int64_t losses;
};

static zc_tiers tiers_of(const uint64_t *bytes) {
    return (zc_tiers){bytes[ZC_TIER_DEVICE], bytes[ZC_TIER_HOST], bytes[ZC_TIER_DISK]};
}

/* The plan's peak of activations without recomputation, less that with it. */
static zc_status measure_saving(const zc_plan *plan, uint64_t *saved) {
    zc_pipeline plain = plan->pipeline;
    uint64_t *peaks = calloc(2 * (size_t)plain.stages, sizeof *peaks);
    plain.layers = calloc((size_t)plain.layer_count, sizeof *plain.layers);
    zc_status status = peaks && plain.layers ? ZC_OK : ZC_NO_MEMORY();
    for (int i = 0; status == ZC_OK && i < plain.layer_count; i++) {
        plain.layers[i] = plan->pipeline.layers[i];
        plain.layers[i].run_start = ZC_NOT_RECOMPUTED;
    }
    for (int with = 0; with < 2 && status == ZC_OK; with++)
        status = zc_pipeline_measure(with ? &plan->pipeline : &plain, (int)plan->settings->accumulation, true,
                                     peaks + (with ? plain.stages : 0));
    if (status == ZC_OK)
        *saved = peaks[plan->pipe_stage] - zc_min(peaks[plan->pipe_stage], peaks[plain.stages + plan->pipe_stage]);
    free(peaks);
    free(plain.layers);
    return status;
}

zc_status zc_meter_new(zc_engine *engine) {
    static const char *const tiers[] = {"none", "cpu", "nvme"};
    const zc_plan *plan = engine->plan;
    zc_footprint footprint = zc_plan_footprint(plan);
    if (!(engine->meter = calloc(1, sizeof *engine->meter)))
        return ZC_NO_MEMORY();
    zc_figures *f = &engine->meter->figures;
    *f = zc_blank_figures();
    engine->meter->idle_share = NAN;
    f->zero_stage = (uint64_t)engine->settings.zero_stage;
    f->pipe_stage = (uint64_t)plan->pipe_stage;
    f->pipe_stages = (uint64_t)plan->pipeline.stages;
    f->precision = zc_dtype_name(engine->settings.dtype);
    f->offload_optimizer = tiers[engine->settings.offload_optimizer.tier];
    f->offload_param = tiers[engine->settings.offload_param.tier];
    f->parameters = tiers_of(footprint.bytes[ZC_KIND_PARAMETERS]);
    f->gradients = tiers_of(footprint.bytes[ZC_KIND_GRADIENTS]);
    f->optimizer = tiers_of(footprint.bytes[ZC_KIND_OPTIMIZER]);
    f->buffers = tiers_of(footprint.bytes[ZC_KIND_BUFFERS]);
    f->shard_elements = zc_plan_updated_elements(plan);
    f->saved_bytes = footprint.saved;
    engine->shown_group = engine->model->group_count - 1;
    for (const zc_tensor *t = engine->model->tensors; t < engine->model->tensors + engine->model->tensor_count; t++)
        engine->shown_group =
            !t->spec.frozen && t->spec.group < engine->shown_group ? t->spec.group : engine->shown_group;
    for (int i = 0; i < plan->pipeline.layer_count; i++)
        f->recomputed_layers += plan->pipeline.layers[i].run_start != ZC_NOT_RECOMPUTED &&
                                zc_pipeline_stage(&plan->pipeline, i) == plan->pipe_stage;
    return f->recomputed_layers ? measure_saving(plan, &f->recompute_saved_bytes) : ZC_OK;
}

static zc_figures current_figures(const zc_engine *engine) {
    zc_figures f = engine->meter->figures;
    f.step = engine->ledger.report.steps;
    f.skipped_steps = engine->ledger.report.skipped_steps;
    f.samples = engine->samples;
    f.loss_scale = engine->ledger.report.loss_scale;
    f.activations = zc_runner_bytes(engine);
    zc_parking_shift(engine, (zc_tiers *[]){&f.parameters, &f.gradients, &f.optimizer, &f.buffers});
    return f;
}

void zc_meter_start(zc_engine *engine) {
    zc_meter *meter = engine->meter;
    meter->figures = current_figures(engine);
    meter->phase_began = meter->step_began = zc_now();
    meter->waited_before = engine->world->waited_in_all;
    zc_gauges_publish(&engine->world->gauges, engine->rig.engine, &meter->figures, false);
}

void zc_meter_enter(const zc_engine *engine, zc_phase phase) {
    static const char *const names[] = {"forward", "backward", "step"};
    zc_meter *meter = engine->meter;
    if (phase == meter->phase)
        return;
    double now = zc_now(), waited = engine->world->waited_in_all;
    meter->seconds[meter->phase] += now - meter->phase_began - (waited - meter->waited_before);
    zc_gauges_trace(&engine->world->gauges, ZC_HOST_TRACK, names[meter->phase], meter->phase_began,
                    now - meter->phase_began);
    meter->phase = phase;
    meter->phase_began = now;
    meter->waited_before = waited;
}

zc_status zc_report_loss(zc_engine *engine, double loss) {
    ZC_NEED(engine);
    engine->meter->loss_total += loss;
    engine->meter->losses++;
    return ZC_OK;
}

void zc_meter_set_idle_share(const zc_engine *engine, double share) {
    engine->meter->idle_share = share;
}

void zc_meter_offer_loss(zc_engine *engine) {
    zc_meter *meter = engine->meter;
    double loss = meter->figures.rank_loss = meter->losses ? meter->loss_total / (double)meter->losses : NAN;
    bool fits = fabs(loss) < LARGEST_LOSS;
    engine->ledger.loss.ranks = meter->losses > 0;
    engine->ledger.loss.not_finite = meter->losses && !fits;
    engine->ledger.loss.whole = fits ? (int64_t)floor(loss) : 0;
    engine->ledger.loss.fraction = fits ? llround((loss - floor(loss)) * FRACTION) : 0;
    meter->figures.lr = engine->ledger.groups[engine->shown_group].lr;
    meter->loss_total = 0;
    meter->losses = 0;
    zc_meter_enter(engine, ZC_IN_UPDATE);
}

const zc_figures *zc_meter_end_step(zc_engine *engine) {
    zc_meter *meter = engine->meter;
    zc_figures *f = &meter->figures;
    const zc_ledger *ledger = &engine->ledger;
    zc_meter_enter(engine, ZC_IN_FORWARD);
    f->loss_scale_changes += f->loss_scale != ledger->report.loss_scale;
    *f = current_figures(engine);
    f->loss = ledger->loss.not_finite ? NAN
                                      : ((double)ledger->loss.whole + (double)ledger->loss.fraction / FRACTION) /
                                            (double)ledger->loss.ranks;
    f->grad_norm = ledger->report.grad_norm;

    f->step_s = meter->phase_began - meter->step_began;
    f->forward_s = meter->seconds[ZC_IN_FORWARD];
    f->backward_s = meter->seconds[ZC_IN_BACKWARD];
    f->update_s = meter->phase_began - ledger->update_began;
    f->waiting_s = fmax(0, f->step_s - f->forward_s - f->backward_s - f->update_s);
    f->idle_share = meter->idle_share;
    memset(meter->seconds, 0, sizeof meter->seconds);
    meter->step_began = meter->phase_began;
    zc_gauges_publish(&engine->world->gauges, engine->rig.engine, f, true);
    if (engine->world->progress >= 0 && engine->world->place.local_rank == 0 &&
        pwrite(engine->world->progress, &f->step, sizeof f->step, 0) < 0)
        zc_log("cannot tell the launcher of step %llu", (unsigned long long)f->step);
    return f;
}

zc_status zc_engine_figures(const zc_engine *engine, zc_figures *figures) {
    ZC_NEED(engine);
    ZC_NEED(figures);
    zc_figures ours = current_figures(engine);
    zc_gauges_complete(&engine->world->gauges, engine->rig.engine, &ours);
    return zc_struct_write(figures, &ours, sizeof ours, "zc_figures");
}

const char *zc_engine_name_subject(const zc_engine *engine, zc_subject subject) {
    const zc_plan *plan = engine->plan;
    int bucket = subject.task == ZC_TASK_GATHER ? plan->units[subject.index].first_bucket : subject.index;
    return engine->model
        ->unit_names[engine->model->tensors[plan->members[plan->buckets[bucket].first_member]].spec.unit];
}
