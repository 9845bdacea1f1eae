#include "plan/schedule.h"

#include <math.h>

static double warmup_length(const zc_scheduler_settings *scheduler) {
    return fmax(2, (double)scheduler->warmup_steps);
}

static double warmed(const zc_scheduler_settings *scheduler, double i) {
    double length = warmup_length(scheduler);
    return scheduler->warmup == ZC_WARMUP_LOG ? log(i + 1) / log(length) : i / length;
}

static double warmup_lr(const zc_scheduler_settings *scheduler, int group, double base, double k) {
    double low = zc_list_at(&scheduler->warmup_min, group), i = k - 1, length = warmup_length(scheduler);
    double high = scheduler->warmup_max.count ? zc_list_at(&scheduler->warmup_max, group) : base;
    double total = (double)scheduler->total_steps, share = 1;
    if (i < length)
        share = i < 0 ? 0 : warmed(scheduler, i);
    else if (scheduler->kind == ZC_SCHED_WARMUP_DECAY)
        share = fmax(0, (total - i) / fmax(1, total - length));
    return low + (high - low) * share;
}

static double cosine_share(const zc_scheduler_settings *scheduler, double k) {
    double i = k - 1, length = warmup_length(scheduler);
    if (i < 0)
        return 0;
    if (i < length)
        return scheduler->warmup_min_ratio + (1 - scheduler->warmup_min_ratio) * warmed(scheduler, i);
    double done = fmin(1, (i - length + 1) / fmax(1, (double)scheduler->total_steps - length));
    return scheduler->cos_min_ratio + (1 - scheduler->cos_min_ratio) * (1 + cos(M_PI * done)) / 2;
}

/* Negative while the cycle lasts. */
static double steps_past_cycle(const zc_scheduler_settings *scheduler, double k) {
    return k - (double)scheduler->rise_steps - (double)scheduler->fall_steps;
}

static double cycle_height(const zc_scheduler_settings *scheduler, double k) {
    bool rising = k <= (double)scheduler->rise_steps;
    double height =
        rising ? k / (double)scheduler->rise_steps : -steps_past_cycle(scheduler, k) / (double)scheduler->fall_steps;
    double stairs = (double)(rising ? scheduler->rise_stairs : scheduler->fall_stairs);
    return stairs > 0 ? floor(height * stairs) / stairs : height;
}

static double decay_intervals(const zc_scheduler_settings *scheduler, double k) {
    return scheduler->decay_steps ? steps_past_cycle(scheduler, k) / (double)scheduler->decay_steps : 0;
}

static double cycle_lr(const zc_scheduler_settings *scheduler, int group, double k) {
    double low = zc_list_at(&scheduler->cycle_min, group), high = zc_list_at(&scheduler->cycle_max, group);
    if (steps_past_cycle(scheduler, k) > 0)
        return low / (1 + scheduler->decay_lr_rate * decay_intervals(scheduler, k));
    return low + (high - low) * cycle_height(scheduler, k);
}

double zc_schedule_lr(const zc_scheduler_settings *scheduler, int group, double base, uint64_t updates) {
    double k = (double)updates;
    switch (scheduler->kind) {
    case ZC_SCHED_WARMUP:
    case ZC_SCHED_WARMUP_DECAY:
        return warmup_lr(scheduler, group, base, k);
    case ZC_SCHED_WARMUP_COSINE:
        return base * cosine_share(scheduler, k);
    case ZC_SCHED_ONE_CYCLE:
        return cycle_lr(scheduler, group, k);
    case ZC_SCHED_RANGE_TEST: {
        double intervals = k / (double)scheduler->range_steps;
        return zc_list_at(&scheduler->range_min, group) *
               (1 + scheduler->range_rate * (scheduler->range_staircase ? floor(intervals) : intervals));
    }
    default:
        return base;
    }
}

void zc_schedule_betas(const zc_scheduler_settings *scheduler, uint64_t updates, double betas[2]) {
    if (scheduler->kind != ZC_SCHED_ONE_CYCLE || !scheduler->cycle_momentum)
        return;
    double k = (double)updates, low = scheduler->min_momentum, high = scheduler->max_momentum;
    if (updates == 0)
        betas[0] = low;
    else if (steps_past_cycle(scheduler, k) > 0)
        betas[0] = high * (1 + scheduler->decay_momentum_rate * decay_intervals(scheduler, k));
    else
        betas[0] = high - (high - low) * cycle_height(scheduler, k);
    betas[1] = 0.99;
}

bool zc_scaler_is_dynamic(const zc_settings *settings) {
    return settings->fp16 && settings->scaler.fixed_scale == 0;
}

zc_scaler zc_scaler_start(const zc_settings *settings) {
    const zc_scaler_settings *rules = &settings->scaler;
    zc_scaler scaler = {.scale = settings->fp16 ? rules->fixed_scale : 1, .credit = rules->hysteresis};
    if (zc_scaler_is_dynamic(settings))
        scaler.scale = rules->kind == ZC_SCALER_FAIRSCALE ? rules->initial_scale : ldexp(1, (int)rules->initial_power);
    return scaler;
}

static void advance_as_fairscale(zc_scaler *scaler, const zc_scaler_settings *rules, bool overflow) {
    if (overflow) {
        scaler->scale *= rules->backoff;
        scaler->clean_steps = 0;
    } else if (++scaler->clean_steps == rules->growth_interval) {
        scaler->scale *= rules->growth;
        scaler->clean_steps = 0;
    }
}

/* DeepSpeed's stage 0 has a scaler of its own, without hysteresis or abort. A reproducible run cannot. */
static zc_status advance_as_deepspeed(zc_scaler *scaler, const zc_settings *settings, bool overflow) {
    const zc_scaler_settings *rules = &settings->scaler;
    bool sharded = settings->zero_stage > 0 || settings->reproducible;
    if (!overflow) {
        bool grows = ++scaler->clean_steps > 1 && (scaler->clean_steps - 1) % rules->window == 0;
        if (grows)
            scaler->scale *= 2;
        if (grows || rules->consecutive_hysteresis)
            scaler->credit = rules->hysteresis;
        return ZC_OK;
    }
    scaler->clean_steps = 0;
    if (sharded && scaler->credit > 1)
        scaler->credit--;
    else if (sharded && scaler->scale <= rules->min_scale)
        return ZC_FAIL(ZC_ERR_NUMERIC,
                       "the gradients overflow even at the loss scale of %g, which is fp16.min_loss_scale; "
                       "try bf16, or a lower learning rate",
                       scaler->scale);
    else
        scaler->scale = fmax(scaler->scale / 2, rules->min_scale);
    return ZC_OK;
}

zc_status zc_scaler_advance(zc_scaler *scaler, const zc_settings *settings, bool overflow) {
    const zc_scaler_settings *rules = &settings->scaler;
    bool may_recover = zc_scaler_is_dynamic(settings) && scaler->scale > rules->min_scale;
    scaler->hopeless_skips = overflow && !may_recover ? scaler->hopeless_skips + 1 : 0;
    if (scaler->hopeless_skips >= rules->max_skipped)
        return ZC_FAIL(ZC_ERR_NUMERIC,
                       "%lld steps in a row were skipped for an Inf or NaN in the gradients, at a loss scale of "
                       "%g (the limit is zerocast.max_skipped_steps)",
                       (long long)scaler->hopeless_skips, scaler->scale);
    if (!zc_scaler_is_dynamic(settings))
        return ZC_OK;
    if (rules->kind == ZC_SCALER_DEEPSPEED)
        return advance_as_deepspeed(scaler, settings, overflow);
    advance_as_fairscale(scaler, rules, overflow);
    return ZC_OK;
}
