/* The verdict on a window, its norm and whether to skip it, is reached on the device. An update that lies wholly there
 * is queued right behind it, and its kernels read it. Any other waits until the verdict has come to host memory.
 *
 * Most updates are one pass over the shards. LAMB's are two, with its norms between them. Muon's are two, with the
 * rounds of whole tensors between them; for a caller's optimizer of whole tensors, the rounds come first. */
#include "actors/optimizer/optimizer.h"

#include <stdlib.h>

#include "actors/optimizer/pass.h"
#include "actors/optimizer/rounds.h"
#include "actors/param_owner/param_owner.h"
#include "base/machine.h"
#include "plan/memory.h"

typedef struct optimizer {
    zc_actor actor;
    const zc_context *context;
    zc_progress progress;
    zc_update_pass pass;
    zc_rounds rounds;
    zc_step_request *step; /* NULL in a visit */
    struct {
        zc_totals totals;
        zc_verdict verdict;
    } outcome;           /* a copy of the start of zc_step_sums */
    zc_exact_sum *trust; /* LAMB's squares in host memory: a copy of the device's, and then the CPU's own */
} optimizer;

_Static_assert(sizeof((optimizer *)NULL)->outcome == offsetof(zc_step_sums, squares), "they begin alike");

static zc_step_sums *step_sums(const optimizer *self) {
    return self->context->arenas[ZC_ARENA_SQUARES];
}

static zc_rule_kind rule_kind(const optimizer *self) {
    const zc_plan *plan = self->context->plan;
    return plan->model->tensor_optimizer ? ZC_RULE_RECAST : zc_rule_kind_for(&plan->settings->optimizer);
}

static bool runs_ahead_of_verdict(const optimizer *self) {
    zc_rule_kind kind = rule_kind(self);
    return kind != ZC_RULE_LAMB_MEASURE && kind != ZC_RULE_BLEND && kind != ZC_RULE_RECAST && kind != ZC_RULE_CUSTOM &&
           !zc_update_is_offloaded(self->context->plan);
}

/* ---- LAMB, which needs each tensor's norms between two passes ---- */

static zc_exact_sum *squares_on_device(const optimizer *self) {
    return step_sums(self)->squares + self->context->plan->reduction_count;
}

static bool is_updated_on_host(const optimizer *self, int tensor) {
    return zc_plan_updates_on_host(self->context->plan, zc_plan_bucket_of(self->context->plan, tensor));
}

static zc_exact_sum *trust_of(const optimizer *self, int tensor) {
    return self->trust + 2 * (size_t)tensor +
           (is_updated_on_host(self, tensor) ? zc_plan_lamb_squares(self->context->plan) : 0);
}

static void add_up_trust(const optimizer *self) {
    const zc_context *context = self->context;
    zc_stream *stream = context->streams.collectives;
    size_t squares = zc_plan_lamb_squares(context->plan), words = squares * ZC_EXACT_WORDS;
    zc_collective sums[] = {zc_all_reduce_of(squares_on_device(self), words, ZC_I64, ZC_SUM),
                            zc_all_reduce_of(self->trust + squares, words, ZC_I64, ZC_SUM)};
    sums[0].group = sums[1].group = zc_group_on(context, context->plan->placements[0].owners);
    zc_wait(stream, zc_record(zc_update_stream(context)));
    context->comm->run(
        context->comm, stream, sums,
        1 + (context->plan->on_gpu && context->plan->settings->offload_optimizer.tier != ZC_TIER_DEVICE));
    context->device->convert(context->device, stream, self->trust, ZC_I64, squares_on_device(self), ZC_I64, words);
    context->device->zero(context->device, stream, squares_on_device(self), squares * sizeof(zc_exact_sum));
    zc_send_when_done(&self->actor, stream, ZC_MESSAGE(MEASURED, zc_address_of(context, ZC_OPTIMIZER), 0));
}

/* Every member of a replica group has added the same. */
static double trust_value(const optimizer *self, int tensor, int which) {
    zc_exact_sum sum = trust_of(self, tensor)[which];
    for (size_t i = 0; i < ZC_EXACT_WORDS; i++)
        sum.words[i] /= zc_plan_bucket_of(self->context->plan, tensor)->placement->replica_group.size;
    return zc_exact_value(&sum);
}

static void apply_trust_ratios(optimizer *self) {
    const zc_plan *plan = self->context->plan;
    for (int tensor = 0; tensor < plan->model->tensor_count; tensor++)
        self->pass.rules[tensor].rule.step *= (float)zc_trust_ratio(
            &plan->settings->optimizer, trust_value(self, tensor, 0), trust_value(self, tensor, 1));
    memset(self->trust, 0, 2 * zc_plan_lamb_squares(plan) * sizeof *self->trust);
}

/* ---- The update ---- */

/* In a group that has AdamW's tensors too, the rate and the betas are theirs. */
static zc_rule muon_rule(const optimizer *self, int tensor, int group) {
    const zc_plan *plan = self->context->plan;
    const zc_optimizer_settings *settings = &plan->settings->optimizer;
    zc_rule_inputs inputs = self->progress.groups[group];
    if (!plan->assignments.is_all_muon[group]) {
        inputs.lr *= settings->muon.adam_lr > 0 ? settings->muon.lr / settings->muon.adam_lr : 1;
        inputs.betas[0] = settings->momentum;
    }
    return zc_muon_rule_for(settings, &inputs, zc_muon_rate_factor(&settings->muon, zc_plan_muon_shape(plan, tensor)));
}

/* The random bits of stochastic rounding depend on nothing that a layout or a resume changes. */
static uint64_t rounding_key(const optimizer *self, int tensor, uint64_t updates) {
    const zc_plan *plan = self->context->plan;
    int slice = self->context->rank % zc_slice_count(zc_plan_bucket_of(plan, tensor));
    return zc_mix(zc_mix(plan->model->tensors[tensor].name_hash, (uint64_t)slice), updates);
}

/* For the update that is due, if it is not skipped. */
static void choose_rules(optimizer *self, float grad_scale) {
    const zc_plan *plan = self->context->plan;
    const zc_progress *progress = &self->progress;
    zc_rule_inputs inputs = {0};
    zc_rule rule = {0};
    for (int tensor = 0, last_group = -1; tensor < plan->model->tensor_count; tensor++) {
        zc_update_span *span = &self->pass.rules[tensor];
        span->updates = 0;
        if (self->step && !self->step->has_gradient[tensor])
            continue;
        int group = plan->model->tensors[tensor].spec.group;
        if (progress->tensor_updates[tensor] + 1 != inputs.updates || group != last_group) {
            inputs = progress->groups[group];
            if (plan->settings->optimizer.kind != ZC_OPT_SGD)
                zc_schedule_betas(&plan->settings->scheduler, progress->updates, inputs.betas);
            inputs.updates = progress->tensor_updates[tensor] + 1;
            rule = zc_rule_for(&plan->settings->optimizer, &inputs);
            last_group = group;
        }
        *span = (zc_update_span){.rule = rule,
                                 .key = rounding_key(self, tensor, inputs.updates),
                                 .tensor = tensor,
                                 .group = group,
                                 .updates = inputs.updates,
                                 .lr = inputs.lr,
                                 .weight_decay = inputs.weight_decay};
        if (zc_plan_has_muon(plan) && zc_plan_bucket_of(plan, tensor)->goes_whole)
            span->rule = muon_rule(self, tensor, group);
        span->rule.grad_scale = grad_scale;
        if (zc_plan_lamb_squares(plan))
            span->squares = is_updated_on_host(self, tensor) ? trust_of(self, tensor)
                                                             : squares_on_device(self) + 2 * (size_t)tensor;
    }
}

/* The stream whose time counts as the update's. */
static zc_stream *timed_stream(const optimizer *self) {
    const zc_context *context = self->context;
    return context->plan->settings->offload_optimizer.tier ? context->streams.host : context->streams.kernels;
}

static void publish(const optimizer *self) {
    const zc_context *context = self->context;
    if (self->step)
        zc_send(&self->actor,
                ZC_MESSAGE(SUMS_FREE, zc_address_of(context, ZC_GRAD_BUCKETER), zc_record(zc_update_stream(context))));
    zc_send(&self->actor, ZC_MESSAGE(PUBLISH, zc_address_of(context, ZC_PARAM_OWNER), ZC_CHANGED_TRAINABLE));
}

/* A caller's own optimizer is its code, which must not run once the call has returned. */
static void answer_caller(const optimizer *self) {
    const zc_message *done = ZC_MESSAGE(DONE, ZC_TO_CALLER, 0);
    if (rule_kind(self) == ZC_RULE_CUSTOM)
        zc_send_when_passed(&self->actor, zc_update_stream(self->context), done);
    else
        zc_send(&self->actor, done);
}

static void end_update(optimizer *self) {
    const zc_context *context = self->context;
    context->device->end_span(timed_stream(self), zc_gauges_sink(context->gauges, context->engine, ZC_UPDATES));
    publish(self);
    if (!runs_ahead_of_verdict(self))
        answer_caller(self);
}

static void start_last_pass(optimizer *self, zc_rule_kind kind) {
    if (zc_update_pass_start(&self->pass, kind, NULL))
        end_update(self);
}

static void end_rounds(optimizer *self) {
    zc_wait(zc_update_stream(self->context), zc_record(self->context->streams.kernels));
    start_last_pass(self, zc_plan_has_muon(self->context->plan) ? ZC_RULE_FOLLOW : ZC_RULE_RECAST);
}

static void start_rounds(optimizer *self) {
    if (zc_rounds_start(&self->rounds, self->step != NULL, zc_record(zc_update_stream(self->context))))
        end_rounds(self);
}

static void end_pass(optimizer *self) {
    if (self->pass.kind == ZC_RULE_LAMB_MEASURE)
        add_up_trust(self);
    else if (self->pass.kind == ZC_RULE_BLEND)
        start_rounds(self);
    else
        end_update(self);
}

static void start_update(optimizer *self, float grad_scale, const zc_verdict *verdict) {
    choose_rules(self, grad_scale);
    self->context->device->begin_span(timed_stream(self));
    if (rule_kind(self) == ZC_RULE_RECAST)
        start_rounds(self);
    else if (zc_update_pass_start(&self->pass, rule_kind(self), verdict))
        end_pass(self);
}

static void judge(optimizer *self, zc_step_request *step, zc_event sums_ready) {
    const zc_context *context = self->context;
    zc_device *device = context->device;
    zc_stream *kernels = context->streams.kernels, *downloads = context->streams.downloads;
    self->step = step;
    if (step->progress_is_edited)
        zc_progress_copy(&self->progress, step->progress, context->plan);
    zc_wait(kernels, sums_ready);
    device->judge(device, kernels,
                  &(zc_judge_job){&step_sums(self)->verdict, &step_sums(self)->totals.squares,
                                  self->progress.scaler.scale * (double)step->divisor,
                                  context->plan->settings->clipping});
    /* Offloaded sums have gone out on this stream, so they are in their place by then too. */
    zc_wait(downloads, zc_record(kernels));
    device->convert(device, downloads, &self->outcome, ZC_U8, step_sums(self), ZC_U8, sizeof self->outcome);
    zc_send_when_passed(&self->actor, downloads, ZC_MESSAGE(JUDGED, zc_address_of(context, ZC_OPTIMIZER), 0));
    if (runs_ahead_of_verdict(self))
        start_update(self, 0, &step_sums(self)->verdict);
}

static zc_status count_step(optimizer *self, bool skips) {
    const zc_plan *plan = self->context->plan;
    zc_progress *progress = &self->progress;
    progress->steps++;
    progress->skipped_steps += skips;
    ZC_TRY(zc_scaler_advance(&progress->scaler, plan->settings, skips));
    if (skips)
        return ZC_OK;
    for (int tensor = 0; tensor < plan->model->tensor_count; tensor++)
        progress->tensor_updates[tensor] += self->step->has_gradient[tensor];
    progress->updates++;
    zc_progress_schedule(progress, plan);
    zc_gauges_count(self->context->gauges, self->context->engine, ZC_UPDATES,
                    (zc_tally){1, plan->updated_elements * sizeof(float) * (1 + (size_t)plan->states)});
    return ZC_OK;
}

static void take_verdict(optimizer *self) {
    zc_step_request *step = self->step;
    bool updates_now = !runs_ahead_of_verdict(self) && !self->outcome.verdict.skips;
    step->verdict = self->outcome.verdict;
    step->update_began = zc_now();
    memcpy(step->loss, self->outcome.totals.loss, sizeof step->loss);
    if (updates_now)
        start_update(self, step->verdict.grad_scale, NULL);
    else if (!runs_ahead_of_verdict(self))
        publish(self);
    zc_status status = count_step(self, step->verdict.skips);
    zc_progress_copy(step->progress, &self->progress, self->context->plan);
    if (status != ZC_OK)
        zc_fault_raise(self->context->fault, status, "%s", zc_last_error());
    else if (!updates_now)
        zc_send(&self->actor, ZC_MESSAGE(DONE, ZC_TO_CALLER, 0));
}

static bool handle(zc_actor *actor, const zc_message *message) {
    optimizer *self = (optimizer *)actor;
    switch (message->type) {
    case ZC_MSG_BACKWARD:
        if (rule_kind(self) != ZC_RULE_RECAST)
            zc_update_pass_anticipate(&self->pass, rule_kind(self));
        return true;
    case ZC_MSG_SUMS_READY:
        judge(self, message->sums_ready.step, message->sums_ready.event);
        return true;
    case ZC_MSG_JUDGED:
        take_verdict(self);
        return true;
    case ZC_MSG_STAGED:
    case ZC_MSG_STORED:
        if (zc_update_pass_continue(&self->pass, message))
            end_pass(self);
        return true;
    case ZC_MSG_MEASURED:
        apply_trust_ratios(self);
        start_last_pass(self, ZC_RULE_LAMB_APPLY);
        return true;
    case ZC_MSG_COPY_QUEUED:
    case ZC_MSG_WORKED:
        if (zc_rounds_continue(&self->rounds, message))
            end_rounds(self);
        return true;
    case ZC_MSG_VISIT:
        self->step = NULL;
        zc_progress_copy(&self->progress, message->visit.progress, self->context->plan);
        start_update(self, 1, NULL);
        return true;
    default:
        return false;
    }
}

static void destroy(zc_actor *actor) {
    optimizer *self = (optimizer *)actor;
    zc_update_pass_free(&self->pass);
    zc_rounds_free(&self->rounds);
    zc_progress_free(&self->progress);
    free(self->trust);
    free(self);
}

zc_status zc_optimizer_new(const zc_context *context, zc_actor **actor) {
    optimizer *self = malloc(sizeof *self);
    if (!self)
        return ZC_NO_MEMORY();
    *self = (optimizer){
        {handle, destroy}, context, .trust = calloc(2 * zc_plan_lamb_squares(context->plan) + 1, sizeof(zc_exact_sum))};
    *actor = &self->actor;
    ZC_TRY(self->trust ? zc_progress_init(&self->progress, context->plan) : ZC_NO_MEMORY());
    ZC_TRY(zc_update_pass_init(&self->pass, &self->actor, context));
    return zc_rounds_init(&self->rounds, &self->actor, context, self->pass.rules);
}
