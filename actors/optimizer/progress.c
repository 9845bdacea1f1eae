#include "actors/optimizer/progress.h"

#include <stdlib.h>

zc_rule_inputs zc_group_defaults(const zc_plan *plan, int group, uint64_t updates) {
    const zc_optimizer_settings *settings = &plan->settings->optimizer;
    const zc_parameter_group *own = &plan->model->groups[group];
    bool is_muons = plan->assignments.is_all_muon[group];
    double lr = settings->kind != ZC_OPT_MUON ? settings->lr : is_muons ? settings->muon.lr : settings->muon.adam_lr;
    return (zc_rule_inputs){
        .lr = zc_schedule_lr(&plan->settings->scheduler, group, own->lr < 0 ? lr : own->lr, updates),
        .weight_decay = own->weight_decay < 0 ? settings->weight_decay : own->weight_decay,
        .betas = {settings->kind == ZC_OPT_SGD || is_muons ? settings->momentum : settings->betas.values[0],
                  settings->betas.values[1]}};
}

zc_status zc_progress_init(zc_progress *progress, const zc_plan *plan) {
    const zc_scheduler_settings *scheduler = &plan->settings->scheduler;
    *progress =
        (zc_progress){.updates = scheduler->kind == ZC_SCHED_NONE ? 0 : (uint64_t)(scheduler->last_iteration + 1),
                      .scaler = zc_scaler_start(plan->settings),
                      .groups = calloc((size_t)plan->model->group_count, sizeof(zc_rule_inputs)),
                      .tensor_updates = calloc((size_t)plan->model->tensor_count, sizeof(uint64_t))};
    if (!progress->groups || !progress->tensor_updates)
        return ZC_NO_MEMORY();
    for (int group = 0; group < plan->model->group_count; group++)
        progress->groups[group] = zc_group_defaults(plan, group, progress->updates);
    return ZC_OK;
}

void zc_progress_free(zc_progress *progress) {
    free(progress->groups);
    free(progress->tensor_updates);
}

void zc_progress_copy(zc_progress *to, const zc_progress *from, const zc_plan *plan) {
    *to = (zc_progress){from->steps, from->skipped_steps, from->updates, from->scaler, to->groups, to->tensor_updates};
    memcpy(to->groups, from->groups, (size_t)plan->model->group_count * sizeof *to->groups);
    memcpy(to->tensor_updates, from->tensor_updates, (size_t)plan->model->tensor_count * sizeof *to->tensor_updates);
}

void zc_progress_schedule(zc_progress *progress, const zc_plan *plan) {
    for (int group = 0; plan->settings->scheduler.kind != ZC_SCHED_NONE && group < plan->model->group_count; group++)
        progress->groups[group].lr = zc_group_defaults(plan, group, progress->updates).lr;
}
