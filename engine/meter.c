#include "engine/meter.h"

#include <stdlib.h>

#include "base/machine.h"
#include "plan/memory.h"

/* Losses are added over the ranks as integers, so that they travel with the norm. */
#define FRACTION 0x1p40
#define LARGEST_LOSS 0x1p40

enum { LOSS_RANKS, LOSS_NOT_FINITE, LOSS_WHOLE, LOSS_FRACTION };
enum { RECENT_STEPS = 32, MEMORY_PERIOD = 16 };

typedef struct zc_clocks {
    zc_phase phase;
    double phase_began, waited_before, step_began, seconds[ZC_IN_UPDATE + 1];
} clocks;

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

zc_status zc_meter_init(zc_meter *meter, const zc_core *core) {
    static const char *const tiers[] = {"none", "cpu", "nvme"};
    const zc_plan *plan = core->plan;
    zc_footprint footprint = zc_plan_footprint(plan);
    *meter = (zc_meter){core, calloc(1, sizeof(clocks))};
    if (!meter->clocks)
        return ZC_NO_MEMORY();
    zc_figures *f = &meter->figures;
    *f = zc_blank_figures();
    meter->idle_share = NAN;
    f->zero_stage = (uint64_t)core->settings.zero_stage;
    f->pipe_stage = (uint64_t)plan->pipe_stage;
    f->pipe_stages = (uint64_t)plan->pipeline.stages;
    f->precision = zc_dtype_name(core->settings.dtype);
    f->offload_optimizer = tiers[core->settings.offload_optimizer.tier];
    f->offload_param = tiers[core->settings.offload_param.tier];
    f->parameters = tiers_of(footprint.bytes[ZC_KIND_PARAMETERS]);
    f->gradients = tiers_of(footprint.bytes[ZC_KIND_GRADIENTS]);
    f->optimizer = tiers_of(footprint.bytes[ZC_KIND_OPTIMIZER]);
    f->buffers = tiers_of(footprint.bytes[ZC_KIND_BUFFERS]);
    f->shard_elements = plan->updated_elements;
    f->saved_bytes = footprint.saved;
    meter->shown_group = core->model->group_count - 1;
    for (const zc_tensor *t = core->model->tensors; t < core->model->tensors + core->model->tensor_count; t++)
        meter->shown_group = !t->spec.frozen && t->spec.group < meter->shown_group ? t->spec.group : meter->shown_group;
    for (int i = 0; i < plan->pipeline.layer_count; i++)
        f->recomputed_layers += plan->pipeline.layers[i].run_start != ZC_NOT_RECOMPUTED &&
                                zc_pipeline_stage(&plan->pipeline, i) == plan->pipe_stage;
    return f->recomputed_layers ? measure_saving(plan, &f->recompute_saved_bytes) : ZC_OK;
}

void zc_meter_free(zc_meter *meter) {
    free(meter->clocks);
}

void zc_meter_start(const zc_meter *meter) {
    meter->clocks->phase_began = meter->clocks->step_began = zc_now();
    meter->clocks->waited_before = meter->core->world->waited_in_all;
}

void zc_meter_enter(const zc_meter *meter, zc_phase phase) {
    static const char *const names[] = {"forward", "backward", "step"};
    clocks *its = meter->clocks;
    if (phase == its->phase)
        return;
    double now = zc_now(), waited = meter->core->world->waited_in_all;
    its->seconds[its->phase] += now - its->phase_began - (waited - its->waited_before);
    zc_gauges_trace(&meter->core->world->gauges, ZC_CALLER_TRACK, names[its->phase], its->phase_began,
                    now - its->phase_began);
    its->phase = phase;
    its->phase_began = now;
    its->waited_before = waited;
}

void zc_meter_begin_step(zc_meter *meter, const zc_progress *progress, int64_t words[ZC_LOSS_WORDS]) {
    double loss = meter->figures.rank_loss = meter->losses ? meter->loss_total / (double)meter->losses : NAN;
    bool fits = fabs(loss) < LARGEST_LOSS;
    words[LOSS_RANKS] = meter->losses > 0;
    words[LOSS_NOT_FINITE] = meter->losses && !fits;
    words[LOSS_WHOLE] = fits ? (int64_t)floor(loss) : 0;
    words[LOSS_FRACTION] = fits ? llround((loss - floor(loss)) * FRACTION) : 0;
    meter->figures.lr = progress->groups[meter->shown_group].lr;
    meter->figures.loss_scale = progress->scaler.scale;
    meter->loss_total = 0;
    meter->losses = 0;
    zc_meter_enter(meter, ZC_IN_UPDATE);
}

bool zc_meter_has_loss(const zc_step_request *step) {
    return step->loss[LOSS_RANKS];
}

static void note_pace(zc_meter *meter, uint64_t steps_done) {
    const zc_core *core = meter->core;
    zc_device *device = core->world->device;
    zc_figures *f = &meter->figures;
    zc_reported_work work = meter->work;
    double replicas_s = core->plan->replicas / f->step_s, peak = device->peak_flops * core->world->place.world_size;
    f->tokens_s = work.tokens > 0 ? work.tokens * replicas_s : NAN;
    f->mfu = work.flops > 0 && peak > 0 && core->settings.dtype != ZC_F32 ? work.flops * replicas_s / peak : NAN;
    /* The second step replaces the first, which has the time of the start. */
    double weight = (double)zc_min(zc_max(meter->timed_steps++, 1), RECENT_STEPS);
    meter->recent_step_s += (f->step_s - meter->recent_step_s) / weight;
    double total = (double)(work.total_steps ? work.total_steps : core->settings.scheduler.total_steps);
    f->left_s = total > 0 && total >= (double)steps_done ? (total - (double)steps_done) * meter->recent_step_s : NAN;
    meter->work = (zc_reported_work){0};
    /* Memory changes mostly in the first steps, and asking a GPU's driver takes time. */
    if (meter->timed_steps < MEMORY_PERIOD || meter->timed_steps % MEMORY_PERIOD == 0)
        device->measure_memory(device, &f->device_used, &f->device_total);
}

void zc_meter_end_step(zc_meter *meter, const zc_step_request *step) {
    clocks *its = meter->clocks;
    zc_figures *f = &meter->figures;
    const int64_t *loss = step->loss;
    zc_meter_enter(meter, ZC_IN_FORWARD);
    f->loss_scale_changes += f->loss_scale != step->progress->scaler.scale;
    f->loss = loss[LOSS_NOT_FINITE]
                  ? NAN
                  : ((double)loss[LOSS_WHOLE] + (double)loss[LOSS_FRACTION] / FRACTION) / (double)loss[LOSS_RANKS];
    f->grad_norm = step->verdict.norm;
    f->step_s = its->phase_began - its->step_began;
    f->forward_s = its->seconds[ZC_IN_FORWARD];
    f->backward_s = its->seconds[ZC_IN_BACKWARD];
    f->update_s = its->phase_began - step->update_began;
    f->waiting_s = fmax(0, f->step_s - f->forward_s - f->backward_s - f->update_s);
    f->idle_share = meter->idle_share;
    memset(its->seconds, 0, sizeof its->seconds);
    its->step_began = its->phase_began;
    note_pace(meter, step->progress->steps);
}
