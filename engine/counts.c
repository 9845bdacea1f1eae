/* What a caller reads and sets between steps: the counts of its run, the groups' rates, and the batch. They are the
 * optimizer's, which takes the edited copy with the next step. */
#include "base/numbers.h"
#include "engine/engine.h"
#include "storage/checkpoint/manifest.h"

zc_status zc_get_run_counts(const zc_engine *engine, zc_run_counts *counts) {
    ZC_NEED(engine);
    ZC_NEED(counts);
    const zc_progress *progress = &engine->progress;
    zc_run_counts ours = {.run = engine->saving.owner.run,
                          .last_save = engine->saving.owner.last_id,
                          .resumed_at_ms = engine->saving.owner.resumed_at_ms,
                          .last_save_ms = engine->saving.last_ms,
                          .steps = progress->steps,
                          .skipped_steps = progress->skipped_steps,
                          .samples = engine->samples,
                          .saves = engine->saving.durable,
                          .updates = progress->updates,
                          .micro_batches = engine->micro_batches,
                          .loss_scale = progress->scaler.scale,
                          .overflow_credit = progress->scaler.credit,
                          .clean_steps = progress->scaler.clean_steps,
                          .hopeless_skips = progress->scaler.hopeless_skips};
    return zc_struct_write(counts, &ours, sizeof ours, "zc_run_counts");
}

/* A checkpoint with a larger count, or a negative one, would not load. */
static zc_status check_count(uint64_t count, const char *name) {
    if (count > ZC_MAX_COUNT)
        return ZC_FAIL(ZC_ERR_INPUT, "a run cannot have %s at %lld; a count is from 0 to %lld", name, (long long)count,
                       (long long)ZC_MAX_COUNT);
    return ZC_OK;
}

static zc_status check_run_counts(const zc_engine *engine, const zc_run_counts *given) {
    const struct {
        uint64_t count;
        const char *name;
    } counts[] = {{(uint64_t)given->last_save_ms, "last_save_ms"},
                  {given->steps, "steps"},
                  {given->skipped_steps, "skipped_steps"},
                  {given->samples, "samples"},
                  {given->saves, "saves"},
                  {given->updates, "updates"},
                  {(uint64_t)given->micro_batches, "micro_batches"},
                  {(uint64_t)given->overflow_credit, "overflow_credit"},
                  {(uint64_t)given->clean_steps, "clean_steps"},
                  {(uint64_t)given->hopeless_skips, "hopeless_skips"}};
    for (size_t i = 0; i < ZC_COUNT_OF(counts); i++)
        ZC_TRY(check_count(counts[i].count, counts[i].name));
    if (!isfinite(given->loss_scale) || given->loss_scale <= 0)
        return ZC_FAIL(ZC_ERR_INPUT, "a run cannot have a loss scale of %g", given->loss_scale);
    if (given->loss_scale != engine->progress.scaler.scale && zc_gradients_any(&engine->gradients))
        return ZC_FAIL(ZC_ERR_USAGE, "the loss scale cannot change while this window has gradients, which carry it; "
                                     "set the counts first");
    return ZC_OK;
}

zc_status zc_set_run_counts(zc_engine *engine, const zc_run_counts *counts) {
    ZC_NEED(engine);
    ZC_NEED(counts);
    zc_run_counts given;
    ZC_TRY(zc_struct_read(&given, sizeof given, counts, "zc_run_counts"));
    ZC_TRY(check_run_counts(engine, &given));
    zc_progress *progress = &engine->progress;
    engine->saving.owner = (zc_owner){given.run, given.last_save, given.resumed_at_ms};
    engine->saving.last_ms = given.last_save_ms;
    engine->saving.durable = given.saves;
    engine->samples = given.samples;
    engine->micro_batches = given.micro_batches;
    progress->steps = given.steps;
    progress->skipped_steps = given.skipped_steps;
    progress->scaler = (zc_scaler){given.loss_scale, given.overflow_credit, given.clean_steps, given.hopeless_skips};
    progress->updates = given.updates;
    zc_progress_schedule(progress, engine->core.plan);
    engine->progress_is_edited = true;
    return zc_engine_tell_scale(engine);
}

zc_status zc_get_tensor_counts(const zc_engine *engine, int tensor, zc_tensor_counts *counts) {
    ZC_NEED(engine);
    ZC_NEED(counts);
    ZC_TRY(zc_core_check_tensor(&engine->core, tensor));
    int original = engine->core.model->tensors[tensor].original;
    zc_tensor_counts ours = {.updates = engine->progress.tensor_updates[original],
                             .has_gradient = engine->gradients.has_gradient[original]};
    return zc_struct_write(counts, &ours, sizeof ours, "zc_tensor_counts");
}

zc_status zc_set_tensor_counts(zc_engine *engine, int tensor, const zc_tensor_counts *counts) {
    ZC_NEED(engine);
    ZC_NEED(counts);
    zc_tensor_counts given;
    ZC_TRY(zc_core_check_tensor(&engine->core, tensor));
    ZC_TRY(zc_struct_read(&given, sizeof given, counts, "zc_tensor_counts"));
    ZC_TRY(check_count(given.updates, "a tensor's updates"));
    int original = engine->core.model->tensors[tensor].original;
    /* Its sum would be that of an earlier window. */
    if (given.has_gradient && !engine->gradients.has_gradient[original])
        return ZC_FAIL(ZC_ERR_USAGE, "%s has no gradient; hand one in, or write it",
                       engine->core.model->tensors[tensor].spec.name);
    engine->progress.tensor_updates[original] = given.updates;
    engine->gradients.has_gradient[original] = given.has_gradient;
    engine->progress_is_edited = true;
    return ZC_OK;
}

static zc_status check_group(const zc_engine *engine, int group) {
    ZC_NEED(engine);
    if (group < 0 || group >= engine->core.model->group_count)
        return ZC_FAIL(ZC_ERR_INPUT, "there is no group %d; the model has %d", group, engine->core.model->group_count);
    return zc_core_check_trains(&engine->core);
}

zc_status zc_get_lr(const zc_engine *engine, int group, double *lr) {
    ZC_NEED(lr);
    ZC_TRY(check_group(engine, group));
    *lr = engine->progress.groups[group].lr;
    return ZC_OK;
}

zc_status zc_set_lr(zc_engine *engine, int group, double lr) {
    ZC_TRY(check_group(engine, group));
    if (!isfinite(lr) || lr < 0)
        return ZC_FAIL(ZC_ERR_INPUT, "a learning rate must be finite, and 0 or more, not %g", lr);
    engine->progress.groups[group].lr = lr;
    engine->progress_is_edited = true;
    return ZC_OK;
}

zc_status zc_set_decays(zc_engine *engine, int group, double weight_decay, double beta1, double beta2) {
    ZC_TRY(check_group(engine, group));
    if (!(isfinite(weight_decay) && weight_decay >= 0 && beta1 >= 0 && beta1 < 1 && beta2 >= 0 && beta2 < 1))
        return ZC_FAIL(ZC_ERR_INPUT, "the weight decay %g must be 0 or more, and the betas %g and %g from 0 to below 1",
                       weight_decay, beta1, beta2);
    if (engine->core.settings.optimizer.kind == ZC_OPT_SGD && !engine->core.plan->states && beta1 != 0)
        return ZC_FAIL(ZC_ERR_USAGE, "this SGD began without momentum, and has no memory for one");
    zc_rule_inputs *inputs = &engine->progress.groups[group];
    *inputs = (zc_rule_inputs){inputs->lr, weight_decay, {beta1, beta2}};
    engine->progress_is_edited = true;
    return ZC_OK;
}

zc_status zc_set_boundary(zc_engine *engine, int boundary) {
    ZC_NEED(engine);
    if (boundary < -1 || boundary > 1)
        return ZC_FAIL(ZC_ERR_INPUT, "zc_set_boundary takes 1, 0 or -1, not %d", boundary);
    engine->boundary_is_set = boundary >= 0;
    engine->boundary = boundary > 0;
    return ZC_OK;
}

zc_status zc_set_batch(zc_engine *engine, int64_t micro_batch_size, int64_t accumulation_steps) {
    ZC_NEED(engine);
    double batch = (double)micro_batch_size * (double)accumulation_steps * engine->core.plan->replicas;
    if (micro_batch_size < 1 || accumulation_steps < 1 || batch > INT32_MAX)
        return ZC_FAIL(ZC_ERR_INPUT, "a micro-batch of %lld, %lld times on %d ranks, is no batch of 1 to %d",
                       (long long)micro_batch_size, (long long)accumulation_steps, engine->core.plan->replicas,
                       INT32_MAX);
    if (engine->micro_batches)
        return ZC_FAIL(ZC_ERR_USAGE, "the batch cannot change in the middle of an accumulation window");
    engine->core.settings.micro_batch = micro_batch_size;
    engine->core.settings.accumulation = accumulation_steps;
    engine->core.settings.batch = (int64_t)batch;
    return ZC_OK;
}
