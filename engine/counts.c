/* What an engine has counted of its run, for a caller that moves the run to another engine. */
#include "base/numbers.h"
#include "engine/engine.h"
#include "storage/checkpoint/manifest.h"

zc_status zc_get_run_counts(const zc_engine *engine, zc_run_counts *counts) {
    ZC_NEED(engine);
    ZC_NEED(counts);
    const zc_ledger *ledger = &engine->ledger;
    zc_run_counts ours = {.run = engine->saving.owner.run,
                          .last_save = engine->saving.owner.last_id,
                          .resumed_at_ms = engine->saving.owner.resumed_at_ms,
                          .last_save_ms = engine->saving.last_ms,
                          .steps = ledger->report.steps,
                          .skipped_steps = ledger->report.skipped_steps,
                          .samples = engine->samples,
                          .saves = engine->saving.durable,
                          .updates = ledger->updates,
                          .micro_batches = engine->micro_batches,
                          .loss_scale = ledger->scaler.scale,
                          .overflow_credit = ledger->scaler.credit,
                          .clean_steps = ledger->scaler.clean_steps,
                          .hopeless_skips = ledger->scaler.hopeless_skips};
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
    if (given->loss_scale != engine->ledger.scaler.scale &&
        memchr(engine->ledger.has_gradient, 1, (size_t)engine->model->tensor_count))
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
    zc_ledger *ledger = &engine->ledger;
    engine->saving.owner = (zc_owner){given.run, given.last_save, given.resumed_at_ms};
    engine->saving.last_ms = given.last_save_ms;
    engine->saving.durable = given.saves;
    engine->samples = given.samples;
    engine->micro_batches = given.micro_batches;
    ledger->report.steps = given.steps;
    ledger->report.skipped_steps = given.skipped_steps;
    ledger->report.loss_scale = given.loss_scale;
    ledger->scaler = (zc_scaler){given.loss_scale, given.overflow_credit, given.clean_steps, given.hopeless_skips};
    ledger->updates = given.updates;
    for (int group = 0; engine->settings.scheduler.kind != ZC_SCHED_NONE && group < engine->model->group_count; group++)
        ledger->groups[group].lr = zc_group_defaults(engine->plan, group, ledger->updates).lr;
    return ZC_OK;
}

zc_status zc_get_tensor_counts(const zc_engine *engine, int tensor, zc_tensor_counts *counts) {
    ZC_NEED(engine);
    ZC_NEED(counts);
    ZC_TRY(zc_engine_check_tensor(engine, tensor));
    int original = engine->model->tensors[tensor].original;
    zc_tensor_counts ours = {.updates = engine->ledger.tensor_updates[original],
                             .has_gradient = engine->ledger.has_gradient[original]};
    return zc_struct_write(counts, &ours, sizeof ours, "zc_tensor_counts");
}

zc_status zc_set_tensor_counts(zc_engine *engine, int tensor, const zc_tensor_counts *counts) {
    ZC_NEED(engine);
    ZC_NEED(counts);
    zc_tensor_counts given;
    ZC_TRY(zc_engine_check_tensor(engine, tensor));
    ZC_TRY(zc_struct_read(&given, sizeof given, counts, "zc_tensor_counts"));
    ZC_TRY(check_count(given.updates, "a tensor's updates"));
    int original = engine->model->tensors[tensor].original;
    /* Its sum would be that of an earlier window. */
    if (given.has_gradient && !engine->ledger.has_gradient[original])
        return ZC_FAIL(ZC_ERR_USAGE, "%s has no gradient; hand one in, or write it",
                       engine->model->tensors[tensor].spec.name);
    engine->ledger.tensor_updates[original] = given.updates;
    engine->ledger.has_gradient[original] = given.has_gradient;
    return ZC_OK;
}
