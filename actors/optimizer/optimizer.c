/* The optimizer judges a window's gradients, and updates this rank's master weights and state in one pass. It
 * keeps the schedule and the loss scale. As in PyTorch, a tensor that no rank gave a gradient stands still. */
#include <stdlib.h>

#include "actors/optimizer/rules.h"
#include "actors/rig.h"
#include "plan/memory.h"
#include "plan/schedule.h"

#define CLIPPING_EPS 1e-6

typedef struct optimizer {
    zc_actor actor;
    zc_rig *rig;
    zc_scaler scaler;
    uint64_t updates; /* as the scheduler counts them */
    uint64_t *tensor_updates;
    zc_update_span *spans;
    size_t span_count;
    zc_exact_sum *trust; /* LAMB's squares, in host memory */
} optimizer;

static uint32_t own_address(const optimizer *self) {
    return zc_address(self->rig->engine, ZC_OPTIMIZER);
}

static void publish(const optimizer *self, zc_change change) {
    zc_send(&self->actor, ZC_MESSAGE(PUBLISH, zc_address(self->rig->engine, ZC_PARAM_OWNER), change));
}

static void schedule_rates(const optimizer *self, zc_ledger *ledger) {
    const zc_plan *plan = self->rig->plan;
    for (int group = 0; group < plan->model->group_count; group++) {
        double own = plan->model->groups[group].lr;
        ledger->groups[group].lr = zc_schedule_lr(&plan->settings->scheduler, group,
                                                  own < 0 ? plan->settings->optimizer.lr : own, self->updates);
    }
}

/* The hosts have filled in their own shards. */
static void begin(const optimizer *self, zc_ledger *ledger) {
    const zc_rig *rig = self->rig;
    for (int i = 0; rig->arenas[ZC_ARENA_MASTERS] && i < rig->plan->bucket_count; i++) {
        const zc_bucket *bucket = &rig->plan->buckets[i];
        if (bucket->trainable && bucket->original == i)
            zc_rig_replicate(rig, bucket, zc_rig_masters(rig, bucket));
    }
    const zc_optimizer_settings *settings = &rig->plan->settings->optimizer;
    for (int group = 0; group < rig->plan->model->group_count; group++) {
        double own = rig->plan->model->groups[group].weight_decay;
        ledger->groups[group] =
            (zc_rule_inputs){.weight_decay = own < 0 ? settings->weight_decay : own,
                             .betas = {settings->kind == ZC_OPT_SGD ? settings->momentum : settings->betas.values[0],
                                       settings->betas.values[1]}};
    }
    schedule_rates(self, ledger);
    ledger->report.loss_scale = self->scaler.scale;
    publish(self, ZC_CHANGED_ALL);
}

static void *span_in(const zc_rig *rig, const zc_bucket *bucket, zc_shard shard, zc_slice slice) {
    if (!shard.data)
        return NULL;
    return zc_element(zc_plan_updates_all(rig->plan) ? zc_rig_whole(rig, bucket, shard) : shard.data, shard.dtype,
                      slice.at);
}

static zc_exact_sum *trust_squares(const zc_rig *rig, int tensor) {
    return (zc_exact_sum *)rig->arenas[ZC_ARENA_SQUARES] + rig->plan->bucket_count + 2 * (size_t)tensor;
}

static void add_span(optimizer *self, int tensor, const zc_rule_inputs *inputs, zc_rule rule) {
    const zc_rig *rig = self->rig;
    const zc_plan *plan = rig->plan;
    const zc_bucket *bucket = zc_rig_bucket_of(rig, tensor);
    zc_slice slice = zc_plan_updates_all(plan) ? zc_plan_slice(plan, tensor, 0, bucket->count)
                                               : zc_plan_shard_slice(plan, tensor, rig->comm->rank);
    if (!slice.count)
        return;
    self->spans[self->span_count++] = (zc_update_span){
        .master = span_in(rig, bucket, zc_rig_masters(rig, bucket), slice),
        .grad = span_in(rig, bucket, zc_rig_sums(rig, bucket), slice),
        .state = {span_in(rig, bucket, zc_rig_state(rig, bucket, 0), slice),
                  span_in(rig, bucket, zc_rig_state(rig, bucket, 1), slice)},
        .weights = rig->arenas[ZC_ARENA_MASTERS] ? span_in(rig, bucket, zc_rig_weights(rig, bucket), slice) : NULL,
        .count = slice.padded,
        .rule = rule,
        .squares = zc_plan_lamb_squares(plan) ? trust_squares(rig, tensor) : NULL,
        .real_count = slice.count,
        .tensor = tensor,
        .first = slice.first,
        .group = plan->model->tensors[tensor].spec.group,
        .updates = inputs->updates,
        .lr = inputs->lr,
        .weight_decay = inputs->weight_decay};
}

static void list_spans(optimizer *self, const zc_ledger *ledger, double grad_scale) {
    const zc_model *model = self->rig->plan->model;
    const zc_settings *settings = self->rig->plan->settings;
    zc_rule_inputs inputs = {0};
    zc_rule rule = {0};
    self->span_count = 0;
    for (int tensor = 0, last_group = -1; tensor < model->tensor_count; tensor++) {
        if (!ledger->has_gradient[tensor])
            continue;
        int group = model->tensors[tensor].spec.group;
        if (++self->tensor_updates[tensor] != inputs.updates || group != last_group) {
            inputs = ledger->groups[group];
            if (settings->optimizer.kind != ZC_OPT_SGD)
                zc_schedule_betas(&settings->scheduler, self->updates, inputs.betas);
            inputs.updates = self->tensor_updates[tensor];
            rule = zc_rule_for(&settings->optimizer, &inputs);
            rule.grad_scale = (float)grad_scale;
            last_group = group;
        }
        add_span(self, tensor, &inputs, rule);
    }
}

static void run_update(const optimizer *self, zc_rule_kind kind) {
    const zc_rig *rig = self->rig;
    rig->device->update(rig->device, rig->stream,
                        &(zc_update_job){.kind = kind,
                                         .grad_dtype = rig->plan->settings->sum_dtype,
                                         .weight_dtype = rig->plan->settings->dtype,
                                         .spans = self->spans,
                                         .span_count = self->span_count,
                                         .custom = rig->plan->model->optimizer,
                                         .custom_context = rig->plan->model->optimizer_context});
}

static void apply_trust_ratios(const optimizer *self) {
    const zc_rig *rig = self->rig;
    for (zc_update_span *span = self->spans; span < self->spans + self->span_count; span++) {
        const zc_exact_sum *squares = self->trust + (span->squares - trust_squares(rig, 0));
        span->rule.step *= (float)zc_trust_ratio(&rig->plan->settings->optimizer, zc_exact_value(&squares[0]),
                                                 zc_exact_value(&squares[1]));
    }
    run_update(self, ZC_RULE_LAMB_APPLY);
    rig->device->zero(rig->device, rig->stream, trust_squares(rig, 0),
                      zc_plan_lamb_squares(rig->plan) * sizeof(zc_exact_sum));
    publish(self, ZC_CHANGED_TRAINABLE);
}

static void update(optimizer *self, zc_ledger *ledger, double loss_scale) {
    const zc_rig *rig = self->rig;
    const zc_settings *settings = rig->plan->settings;
    double excess = settings->clipping > 0 ? (ledger->report.grad_norm + CLIPPING_EPS) / settings->clipping : 1;
    list_spans(self, ledger, 1 / (loss_scale * fmax(1, excess)));
    self->updates++;
    if (settings->scheduler.kind != ZC_SCHED_NONE)
        schedule_rates(self, ledger);
    run_update(self, zc_rule_kind_for(&settings->optimizer));
    if (!zc_plan_lamb_squares(rig->plan)) {
        publish(self, ZC_CHANGED_TRAINABLE);
        return;
    }
    size_t words = zc_plan_lamb_squares(rig->plan) * ZC_EXACT_WORDS;
    if (!zc_plan_updates_all(rig->plan))
        zc_rig_all_reduce(rig, trust_squares(rig, 0), words, ZC_I64, ZC_SUM);
    rig->device->convert(rig->device, rig->stream, self->trust, ZC_I64, trust_squares(rig, 0), ZC_I64, words);
    zc_send_when_done(&self->actor, rig->stream, ZC_MESSAGE(MEASURED, own_address(self), 0));
}

static void judge(optimizer *self, zc_ledger *ledger) {
    zc_step_report *report = &ledger->report;
    double loss_scale = self->scaler.scale;
    report->grad_norm = sqrt(zc_exact_value(&ledger->squares)) / loss_scale;
    report->skipped = !isfinite(report->grad_norm);
    report->steps++;
    report->skipped_steps += report->skipped;
    report->lr = ledger->groups[0].lr;
    zc_status status = zc_scaler_advance(&self->scaler, self->rig->plan->settings, report->skipped);
    report->loss_scale = self->scaler.scale;
    if (status != ZC_OK)
        zc_fault_raise(self->rig->fault, status, "%s", zc_last_error());
    else if (report->skipped)
        zc_send(&self->actor, ZC_MESSAGE(DONE, ZC_TO_HOST, 0));
    else
        update(self, ledger, loss_scale);
}

static void serve(const optimizer *self, const zc_access *access) {
    const zc_rig *rig = self->rig;
    const zc_bucket *bucket = zc_rig_bucket_of(rig, access->tensor);
    zc_shard shard = access->part == ZC_WEIGHTS ? zc_rig_masters(rig, bucket)
                                                : zc_rig_state(rig, bucket, (int)access->part - ZC_FIRST_MOMENT);
    if (!access->writes) {
        zc_rig_read(rig, access->tensor, shard, access->values);
        zc_send_when_done(&self->actor, rig->stream, ZC_MESSAGE(DONE, ZC_TO_HOST, 0));
        return;
    }
    zc_rig_write(rig, access->tensor, shard, access->values);
    zc_shard weights = zc_rig_weights(rig, bucket);
    if (access->part == ZC_WEIGHTS && weights.data != shard.data)
        zc_rig_write(rig, access->tensor, weights, access->values);
    publish(self, ZC_CHANGED_ONE);
}

static bool handle(zc_actor *actor, const zc_message *message) {
    optimizer *self = (optimizer *)actor;
    const uint64_t *arg = message->arg;
    switch (message->type) {
    case ZC_MSG_START:
        zc_propose(actor, zc_proposal(ZC_TASK_NEW_ENGINE, 0, own_address(self), 0, 0, arg[0]));
        return true;
    case ZC_MSG_ACCESS: {
        zc_task task = ((const zc_access *)zc_arg_pointer(arg[1]))->writes ? ZC_TASK_WRITE : ZC_TASK_READ;
        zc_propose(actor, zc_proposal(task, 0, own_address(self), 0, arg[0], arg[1]));
        return true;
    }
    case ZC_MSG_TURN:
        if (arg[0] == ZC_TASK_NEW_ENGINE)
            begin(self, zc_arg_pointer(arg[3]));
        else
            serve(self, zc_arg_pointer(arg[3]));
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
    free(self->tensor_updates);
    free(self->spans);
    free(self->trust);
    free(self);
}

zc_status zc_optimizer_new(zc_rig *rig, zc_actor **actor) {
    optimizer *self = malloc(sizeof *self);
    if (!self)
        return ZC_NO_MEMORY();
    size_t tensors = (size_t)rig->plan->model->tensor_count;
    *self = (optimizer){.actor = {.handle = handle, .destroy = destroy},
                        .rig = rig,
                        .scaler = zc_scaler_start(rig->plan->settings),
                        .updates = (uint64_t)(rig->plan->settings->scheduler.last_iteration + 1),
                        .tensor_updates = calloc(tensors, sizeof(uint64_t)),
                        .spans = calloc(tensors, sizeof(zc_update_span)),
                        .trust = calloc(zc_plan_lamb_squares(rig->plan) + 1, sizeof(zc_exact_sum))};
    *actor = &self->actor;
    return self->tensor_updates && self->spans && self->trust ? ZC_OK : ZC_NO_MEMORY();
}
