/* The optimizer judges a window's gradients, and updates this rank's master weights and state in one pass. It
 * keeps the schedule and the loss scale. As in PyTorch, a tensor that no rank gave a gradient stands still. */
#include <stdlib.h>

#include "actors/optimizer/rules.h"
#include "actors/optimizer/sweep.h"
#include "base/machine.h"
#include "plan/memory.h"

#define CLIPPING_EPS 1e-6

typedef struct optimizer {
    zc_actor actor;
    zc_rig *rig;
    zc_sweep sweep;
    bool sweeping;
    zc_exact_sum *trust; /* LAMB's squares in host memory: a copy of the device's, and then the CPU's own */
} optimizer;

static uint32_t own_address(const optimizer *self) {
    return zc_address(self->rig->engine, ZC_OPTIMIZER);
}

static void publish(const optimizer *self, zc_change change, int tensor) {
    zc_send(&self->actor, ZC_MESSAGE(PUBLISH, zc_address(self->rig->engine, ZC_PARAM_OWNER), change, (uint64_t)tensor));
}

zc_rule_inputs zc_group_defaults(const zc_plan *plan, int group, uint64_t updates) {
    const zc_optimizer_settings *settings = &plan->settings->optimizer;
    const zc_group *own = &plan->model->groups[group];
    return (zc_rule_inputs){
        .lr = zc_schedule_lr(&plan->settings->scheduler, group, own->lr < 0 ? settings->lr : own->lr, updates),
        .weight_decay = own->weight_decay < 0 ? settings->weight_decay : own->weight_decay,
        .betas = {settings->kind == ZC_OPT_SGD ? settings->momentum : settings->betas.values[0],
                  settings->betas.values[1]}};
}

/* The hosts have filled in their own shards. */
static void begin(const optimizer *self, bool with_state) {
    const zc_rig *rig = self->rig;
    for (int i = 0; i < rig->plan->bucket_count; i++)
        for (zc_part part = ZC_PART_MASTERS; part < (with_state ? ZC_PART_SUMS : ZC_PART_STATE0); part++)
            if (rig->plan->buckets[i].primary)
                zc_rig_replicate(rig, &rig->plan->buckets[i], part);
    publish(self, ZC_CHANGED_ALL, 0);
}

static zc_exact_sum *squares_on_device(const zc_rig *rig) {
    return (zc_exact_sum *)rig->arenas[ZC_ARENA_SQUARES] + rig->plan->bucket_count;
}

static bool is_updated_on_host(const optimizer *self, int tensor) {
    return zc_plan_updates_on_host(self->rig->plan, zc_rig_bucket_of(self->rig, tensor));
}

static zc_exact_sum *trust_of(const optimizer *self, int tensor) {
    return self->trust + 2 * (size_t)tensor +
           (is_updated_on_host(self, tensor) ? zc_plan_lamb_squares(self->rig->plan) : 0);
}

static void choose_rules(optimizer *self, const zc_ledger *ledger, double grad_scale) {
    const zc_plan *plan = self->rig->plan;
    zc_rule_inputs inputs = {0};
    zc_rule rule = {0};
    for (int tensor = 0, last_group = -1; tensor < plan->model->tensor_count; tensor++) {
        zc_update_span *span = &self->sweep.rules[tensor];
        span->updates = 0;
        if (!ledger->has_gradient[tensor])
            continue;
        int group = plan->model->tensors[tensor].spec.group;
        if (++ledger->tensor_updates[tensor] != inputs.updates || group != last_group) {
            inputs = ledger->groups[group];
            if (plan->settings->optimizer.kind != ZC_OPT_SGD)
                zc_schedule_betas(&plan->settings->scheduler, ledger->updates, inputs.betas);
            inputs.updates = ledger->tensor_updates[tensor];
            rule = zc_rule_for(&plan->settings->optimizer, &inputs);
            rule.grad_scale = (float)grad_scale;
            last_group = group;
        }
        *span = (zc_update_span){.rule = rule,
                                 .tensor = tensor,
                                 .group = group,
                                 .updates = inputs.updates,
                                 .lr = inputs.lr,
                                 .weight_decay = inputs.weight_decay};
        if (zc_plan_lamb_squares(plan))
            span->squares = is_updated_on_host(self, tensor) ? trust_of(self, tensor)
                                                             : squares_on_device(self->rig) + 2 * (size_t)tensor;
    }
}

static void add_up_trust(const optimizer *self) {
    const zc_rig *rig = self->rig;
    size_t squares = zc_plan_lamb_squares(rig->plan), words = squares * ZC_EXACT_WORDS;
    if (!zc_plan_updates_all(rig->plan))
        zc_rig_run(rig, zc_all_reduce_of(squares_on_device(rig), words, ZC_I64, ZC_SUM));
    if (rig->plan->on_gpu && rig->plan->settings->offload_optimizer.tier != ZC_TIER_DEVICE)
        zc_rig_run(rig, zc_all_reduce_of(self->trust + squares, words, ZC_I64, ZC_SUM));
    rig->device->convert(rig->device, rig->stream, self->trust, ZC_I64, squares_on_device(rig), ZC_I64, words);
    rig->device->zero(rig->device, rig->stream, squares_on_device(rig), squares * sizeof(zc_exact_sum));
    zc_send_when_done(&self->actor, rig->stream, ZC_MESSAGE(MEASURED, own_address(self), 0));
}

static void sweep_on(optimizer *self) {
    /* Sent ahead of this batch, so that the next is queued before the stream runs dry. */
    if (self->rig->plan->settings->offload_optimizer.tier || self->rig->plan->settings->offload_param.tier)
        zc_send_when_passed(&self->actor, self->rig->stream, ZC_MESSAGE(CONTINUE, own_address(self), 0));
    self->sweeping = !zc_sweep_continue(&self->sweep);
    if (self->sweeping)
        return;
    if (self->sweep.kind == ZC_RULE_LAMB_MEASURE) {
        add_up_trust(self);
        return;
    }
    const zc_plan *plan = self->rig->plan;
    zc_rig_end_work(self->rig, ZC_UPDATES, zc_plan_updated_elements(plan) * sizeof(float) * (1 + (size_t)plan->states));
    publish(self, ZC_CHANGED_TRAINABLE, 0);
}

static void apply_trust_ratios(optimizer *self) {
    const zc_plan *plan = self->rig->plan;
    for (int tensor = 0; tensor < plan->model->tensor_count; tensor++) {
        const zc_exact_sum *squares = trust_of(self, tensor);
        self->sweep.rules[tensor].rule.step *=
            (float)zc_trust_ratio(&plan->settings->optimizer, zc_exact_value(&squares[0]), zc_exact_value(&squares[1]));
    }
    memset(self->trust, 0, 2 * zc_plan_lamb_squares(plan) * sizeof *self->trust);
    zc_sweep_start(&self->sweep, ZC_RULE_LAMB_APPLY);
    sweep_on(self);
}

static void update(optimizer *self, zc_ledger *ledger, double scale) {
    const zc_settings *settings = self->rig->plan->settings;
    double excess = settings->clipping > 0 ? (ledger->report.grad_norm + CLIPPING_EPS) / settings->clipping : 1;
    choose_rules(self, ledger, 1 / (scale * fmax(1, excess)));
    ledger->updates++;
    for (int group = 0; settings->scheduler.kind != ZC_SCHED_NONE && group < self->rig->plan->model->group_count;
         group++)
        ledger->groups[group].lr = zc_group_defaults(self->rig->plan, group, ledger->updates).lr;
    zc_rig_begin_work(self->rig);
    zc_sweep_start(&self->sweep, zc_rule_kind_for(&settings->optimizer));
    sweep_on(self);
}

static void judge(optimizer *self, zc_ledger *ledger) {
    zc_step_report *report = &ledger->report;
    double scale = ledger->scaler.scale * (double)zc_plan_divisor(self->rig->plan);
    ledger->update_began = zc_now();
    report->grad_norm = sqrt(zc_exact_value(&ledger->squares)) / scale;
    report->skipped = !isfinite(report->grad_norm);
    report->steps++;
    report->skipped_steps += report->skipped;
    report->lr = ledger->groups[0].lr;
    zc_status status = zc_scaler_advance(&ledger->scaler, self->rig->plan->settings, report->skipped);
    report->loss_scale = ledger->scaler.scale;
    if (status != ZC_OK)
        zc_fault_raise(self->rig->fault, status, "%s", zc_last_error());
    else if (report->skipped)
        zc_send(&self->actor, ZC_MESSAGE(DONE, ZC_TO_HOST, 0));
    else
        update(self, ledger, scale);
}

static void serve(const optimizer *self, const zc_access *access) {
    zc_rig *rig = self->rig;
    zc_part part = access->without_masters ? ZC_PART_WEIGHTS : zc_master_part(zc_rig_bucket_of(rig, access->tensor));
    if (access->part != ZC_WEIGHTS)
        part = (zc_part)(ZC_PART_STATE0 + access->part - ZC_FIRST_MOMENT);
    if (!access->writes) {
        zc_rig_read(rig, access, part);
        zc_send_when_done(&self->actor, rig->stream, ZC_MESSAGE(DONE, ZC_TO_HOST, 0));
        return;
    }
    zc_rig_write(rig, access, part, true);
    if (part == ZC_PART_MASTERS)
        zc_rig_write(rig, access, ZC_PART_WEIGHTS, true);
    publish(self, ZC_CHANGED_ONE, access->tensor);
}

static void store(const optimizer *self, zc_copy copy) {
    zc_lane *lane = &self->rig->lanes[ZC_LANE_UPDATE];
    zc_lane_copy_in(lane, copy);
    if (copy.part == ZC_PART_MASTERS) {
        copy.part = ZC_PART_WEIGHTS;
        zc_lane_copy_in(lane, copy);
    }
    zc_send_when_done(&self->actor, self->rig->stream, ZC_MESSAGE(DONE, ZC_TO_HOST, 0));
}

static bool handle(zc_actor *actor, const zc_message *message) {
    optimizer *self = (optimizer *)actor;
    const uint64_t *arg = message->arg;
    switch (message->type) {
    case ZC_MSG_START:
        zc_propose(actor, zc_proposal((zc_task)arg[0], 0, own_address(self), 0, 0, 0));
        return true;
    case ZC_MSG_ACCESS: {
        zc_task task = ((const zc_access *)zc_arg_pointer(arg[1]))->writes ? ZC_TASK_WRITE : ZC_TASK_READ;
        zc_propose(actor, zc_proposal(task, 0, own_address(self), 0, arg[0], arg[1]));
        return true;
    }
    case ZC_MSG_TURN:
        if (arg[0] == ZC_TASK_NEW_ENGINE || arg[0] == ZC_TASK_LOAD)
            begin(self, arg[0] == ZC_TASK_LOAD);
        else
            serve(self, zc_arg_pointer(arg[3]));
        return true;
    case ZC_MSG_STORE:
        store(self, *(const zc_copy *)zc_arg_pointer(arg[0]));
        return true;
    case ZC_MSG_BACKWARD:
        zc_sweep_anticipate(&self->sweep, zc_rule_kind_for(&self->rig->plan->settings->optimizer));
        return true;
    case ZC_MSG_CONTINUE:
        if (self->sweeping)
            sweep_on(self);
        return true;
    case ZC_MSG_GRADS_READY:
        judge(self, zc_arg_pointer(arg[0]));
        return true;
    case ZC_MSG_MEASURED:
        apply_trust_ratios(self);
        return true;
    default:
        return false;
    }
}

static void destroy(zc_actor *actor) {
    optimizer *self = (optimizer *)actor;

    zc_sweep_free(&self->sweep);
    free(self->trust);
    free(self);
}

zc_status zc_optimizer_new(zc_rig *rig, zc_actor **actor) {
    optimizer *self = malloc(sizeof *self);
    if (!self)
        return ZC_NO_MEMORY();

    *self = (optimizer){.actor = {.handle = handle, .destroy = destroy},
                        .rig = rig,
                        .trust = calloc(2 * zc_plan_lamb_squares(rig->plan) + 1, sizeof(zc_exact_sum))};
    *actor = &self->actor;
    return self->trust ? zc_sweep_init(&self->sweep, rig) : ZC_NO_MEMORY();
}
