/* The learning rate and the loss scale over time, as DeepSpeed and FairScale define them. */
#pragma once

#include "conf/settings.h"

/* The rate of a group whose own rate is `base`, once `updates` updates have been applied. */
double zc_schedule_lr(const zc_scheduler_settings *scheduler, int group, double base, uint64_t updates);
/* OneCycle also drives the betas; other schedulers leave them. */
void zc_schedule_betas(const zc_scheduler_settings *scheduler, uint64_t updates, double betas[2]);

typedef struct zc_scaler {
    double scale;
    int64_t credit;         /* overflows until the scale falls */
    int64_t clean_steps;    /* since the last overflow */
    int64_t hopeless_skips; /* in a row, that a smaller scale was not going to cure */
} zc_scaler;

bool zc_scaler_is_dynamic(const zc_settings *settings);
zc_scaler zc_scaler_start(const zc_settings *settings);
/* Fails when the run can do nothing but skip. */
zc_status zc_scaler_advance(zc_scaler *scaler, const zc_settings *settings, bool overflow);
