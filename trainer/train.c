#include "trainer/train.h"

#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>
#define XXH_INLINE_ALL
#include <xxhash.h>

#include "base/dtype.h"
#include "base/launcher.h"
#include "base/machine.h"
#include "base/numbers.h"
#include "trainer/progress.h"
#include "trainer/sample.h"
#include "trainer/saving.h"

/* Of the ranks that have had a signal, and of those that cannot read their next data. */
enum { SIGNALLED, STARVED, COUNTS };

typedef struct run {
    const zc_training *training;
    zc_world *world;
    zc_world_info place;
    zc_engine *engine;
    zc_engine_info info;
    zc_gpt2 *gpt2;
    zc_progress progress;
    zc_saves saves;
    zc_token *text; /* of this rank's micro-batches in one step */
    char data_failure[ZC_ERROR_MAX];
    double *losses; /* of each micro-batch of the global batch; then the two counts below */
    size_t micro_batches, sample_tokens;
    bool began, is_preempted;
    bool may_fail_alone; /* until then, all ranks come to the same error by themselves */
} run;

/* Micro-batch k of the global batch goes to replica k mod W. */
static zc_token *text_of(const run *r, size_t k) {
    return r->text + k / (size_t)r->info.replicas * (size_t)r->info.micro_batch_size * r->sample_tokens;
}

/* A step's data is read before it begins, so that a run whose data fails can still save. */
static zc_status draw_next_step(const run *r) {
    size_t samples = (size_t)r->info.micro_batch_size;
    for (size_t k = (size_t)r->info.replica; k < r->micro_batches; k += (size_t)r->info.replicas)
        ZC_TRY(zc_corpus_draw(r->training->corpus, r->saves.seed, r->info.samples + k * samples, samples,
                              r->sample_tokens, text_of(r, k)));
    return ZC_OK;
}

static zc_status run_pass(void *context, zc_engine *engine, zc_pass *pass) {
    const run *r = context;
    (void)engine;
    return r->gpt2->run_pass(r->gpt2, text_of(r, (size_t)pass->micro_batch * (size_t)r->info.replicas), pass);
}

static zc_status declare_layers(run *r, zc_model *model) {
    zc_layering layering = r->training->layering;
    layering.on_gpu = strcmp(r->place.device, "cpu") != 0;
    ZC_TRY(layering.is_timed ? zc_layers_time(r->training->shape, r->world, &layering) : ZC_OK);
    ZC_TRY(zc_layers_describe(r->training->shape, &layering, model));
    return zc_model_set_layers(model, run_pass, r);
}

static zc_status make_engine(run *r) {
    zc_shape_seed start = {r->training->shape, r->saves.seed};
    zc_pretrained *pretrained = r->training->pretrained;
    zc_model *model;
    ZC_TRY(zc_model_new(&model));
    zc_status status = zc_shape_declare(start.shape, model);
    if (status == ZC_OK && r->training->layering.way != ZC_WHOLE)
        status = declare_layers(r, model);
    if (status == ZC_OK)
        status = pretrained ? zc_model_set_initializer(model, zc_pretrained_initialize, pretrained)
                            : zc_model_set_initializer(model, zc_shape_initialize, &start);
    if (status == ZC_OK)
        status = zc_engine_new(r->world, r->training->config, model, &r->engine);
    zc_model_destroy(&model);
    if (status != ZC_OK || !pretrained || !pretrained->failure[0])
        return status;
    r->may_fail_alone = true;
    return ZC_FAIL(ZC_ERR_INPUT, "%s", pretrained->failure);
}

static zc_status make_room(run *r) {
    int64_t available = (int64_t)zc_min(zc_available_memory(), INT64_MAX);
    ZC_TRY(zc_all_reduce(r->world, &available, 1, ZC_I64, ZC_MIN));
    size_t micro_batch = (size_t)r->info.micro_batch_size;
    uint64_t need = strcmp(r->place.device, "cpu") == 0
                        ? zc_gpt2_bytes_on_cpu(r->training->shape, r->training->layering.way, micro_batch)
                        : 0;
    if (need > (uint64_t)(available / r->place.local_size))
        return ZC_FAIL(ZC_ERR_MEMORY,
                       "a micro-batch of %zu needs %s of memory for activations on each of %d ranks, but %s is "
                       "available; lower train_micro_batch_size_per_gpu",
                       micro_batch, zc_bytes_label(need).text, r->place.local_size,
                       zc_bytes_label((uint64_t)available).text);
    r->may_fail_alone = true;
    r->sample_tokens = (size_t)r->training->shape->sequence + 1;
    r->micro_batches = (size_t)r->info.batch_size / micro_batch;
    r->text = calloc((size_t)(r->info.batch_size / r->info.replicas) * r->sample_tokens, sizeof *r->text);
    r->losses = calloc(r->micro_batches + COUNTS, sizeof *r->losses);
    if (!r->text || !r->losses)
        return ZC_NO_MEMORY();
    return zc_gpt2_new(r->training->shape, r->training->layering.way, r->world, r->engine, &r->gpt2);
}

static zc_status introduce(const run *r) {
    zc_memory memory = {.size = sizeof memory};
    ZC_TRY(zc_engine_memory(r->engine, &memory));
    printf("GPT-2 %s on %d rank%s (%s), ZeRO stage %d, %s, batch %lld\n", r->training->shape->name, r->place.world_size,
           r->place.world_size > 1 ? "s" : "", r->info.backend, r->info.zero_stage, zc_dtype_name(r->info.dtype),
           (long long)r->info.batch_size);
    if (r->info.pipe_stages > 1)
        printf("a pipeline of %d stages x %d replica%s\n", r->info.pipe_stages, r->info.replicas,
               r->info.replicas > 1 ? "s" : "");
    printf("%s holds %s of model state", r->info.pipe_stages > 1 ? "rank 0" : "each rank",
           zc_bytes_label(memory.parameters + memory.gradients + memory.optimizer).text);
    if (memory.on_host)
        printf(", with %s in host memory", zc_bytes_label(memory.on_host).text);
    if (memory.on_disk)
        printf(", with %s on disk", zc_bytes_label(memory.on_disk).text);
    printf("; sharding saves it %s\n", zc_bytes_label(memory.saved).text);
    return ZC_OK;
}

static zc_status announce(run *r) {
    int64_t *pids = calloc((size_t)r->place.world_size, sizeof *pids);
    if (!pids)
        return ZC_NO_MEMORY();
    pids[r->place.rank] = getpid();
    zc_status status = zc_all_reduce(r->world, pids, (size_t)r->place.world_size, ZC_I64, ZC_SUM);
    r->progress = (zc_progress){.log = r->training->log,
                                .steps = r->training->steps,
                                .tokens_per_step = (double)r->info.batch_size * r->training->shape->sequence};
    if (status == ZC_OK && r->place.rank == 0)
        zc_progress_start(&r->progress, pids, r->place.world_size, r->place.monitor);
    free(pids);
    return status == ZC_OK && r->place.rank == 0 ? introduce(r) : status;
}

static zc_status report_losses(const run *r) {
    ZC_TRY(r->gpt2->await_losses(r->gpt2));
    for (size_t k = (size_t)r->place.rank; k < r->micro_batches; k += (size_t)r->place.world_size)
        ZC_TRY(zc_report_loss(r->engine, r->losses[k]));
    return ZC_OK;
}

static zc_status run_micro_batches(run *r, zc_step_report *report) {
    for (size_t k = (size_t)r->place.rank, ranks = (size_t)r->place.world_size; k < r->micro_batches; k += ranks) {
        ZC_TRY(r->gpt2->learn(r->gpt2, text_of(r, k), &r->losses[k]));
        ZC_TRY(k + ranks < r->micro_batches ? ZC_OK : report_losses(r));
        ZC_TRY(r->gpt2->step(r->gpt2, report));
    }
    return ZC_OK;
}

/* The losses are added in rising k, by the engine if it runs the layers. */
static zc_status take_step(run *r, bool *stops) {
    double start = zc_now(), loss = 0, total = 0;
    zc_step_report report = {.size = sizeof report};
    memset(r->losses, 0, r->micro_batches * sizeof *r->losses);
    double tokens = r->progress.tokens_per_step / r->info.replicas;
    ZC_TRY(zc_report_work(r->engine, tokens, tokens * zc_shape_flops(r->training->shape), r->training->steps));
    ZC_TRY(r->training->layering.way == ZC_WHOLE ? run_micro_batches(r, &report)
                                                 : zc_train_batch(r->engine, &loss, &report, r->gpt2->stream));
    ZC_TRY(zc_engine_describe(r->engine, &r->info));
    double *counts = r->losses + r->micro_batches;
    counts[SIGNALLED] = r->training->out && zc_saves_stop_is_wanted();
    counts[STARVED] = r->info.steps < (uint64_t)r->training->steps && draw_next_step(r) != ZC_OK;
    snprintf(r->data_failure, sizeof r->data_failure, "%s", counts[STARVED] ? zc_last_error() : "");
    ZC_TRY(zc_all_reduce(r->world, r->losses, r->micro_batches + COUNTS, ZC_F64, ZC_SUM));
    *stops = counts[SIGNALLED] + counts[STARVED] > 0;
    for (size_t k = 0; k < r->micro_batches; k++)
        total += r->losses[k];
    if (r->place.rank == 0)
        zc_progress_step(&r->progress, &report, loss + total / (double)r->micro_batches, zc_now() - start);
    return ZC_OK;
}

static zc_status explain_stop(run *r) {
    r->may_fail_alone = false;
    zc_status status = zc_share_failure(r->world, r->place.rank,
                                        r->data_failure[0] ? ZC_FAIL(ZC_ERR_INPUT, "%s", r->data_failure) : ZC_OK);
    if (!r->training->out || (status != ZC_OK && status != ZC_ERR_INPUT))
        return status;
    r->is_preempted = status == ZC_OK;
    return ZC_FAIL(
        r->is_preempted ? ZC_ERR_INTERRUPTED : status, "%s; step %llu is saved, and --resume goes on from there",
        r->is_preempted ? "stopped by a signal or a closed pipe" : zc_last_error(), (unsigned long long)r->info.steps);
}

static zc_status hash_tensor(const run *r, int tensor, uint64_t *hash) {
    zc_tensor_spec spec = {.size = sizeof spec};
    ZC_TRY(zc_tensor_describe(r->engine, tensor, &spec));
    size_t count = (size_t)(spec.shape[0] * (spec.dims > 1 ? spec.shape[1] : 1));
    float *values = malloc(count * sizeof *values);
    zc_status status = values ? zc_tensor_read(r->engine, tensor, ZC_WEIGHTS, values, count) : ZC_NO_MEMORY();
    if (status == ZC_OK)
        *hash = XXH3_64bits_withSeed(values, count * sizeof *values, *hash);
    free(values);
    return status;
}

static zc_status conclude(run *r) {
    zc_progress_pause(&r->progress);
    if (r->info.steps && r->info.skipped_steps == r->info.steps)
        return ZC_FAIL(ZC_ERR_NUMERIC, "all %llu steps were skipped for an Inf or NaN, so nothing was learnt",
                       (unsigned long long)r->info.steps);
    uint64_t hash = 0;
    for (int tensor = 0; tensor < r->info.tensor_count; tensor++)
        ZC_TRY(hash_tensor(r, tensor, &hash));
    if (r->place.rank)
        return ZC_OK;
    zc_progress_end(&r->progress, hash);
    return r->training->shape->vocabulary == ZC_BYTE_TOKENS && r->training->layering.way == ZC_WHOLE
               ? zc_print_sample(r->gpt2, r->training->shape, r->saves.seed)
               : ZC_OK;
}

static zc_status train(run *r) {
    ZC_TRY(zc_world_join(&(zc_world_options){sizeof(zc_world_options), .device = r->training->device}, &r->world));
    ZC_TRY(zc_world_describe(r->world, &r->place));
    r->saves = (zc_saves){r->training, NULL, r->place.rank ? NULL : &r->progress,
                          r->training->seed < 0 ? 0 : (uint64_t)r->training->seed};
    if (r->training->out && r->place.local_size < r->place.world_size)
        ZC_TRY(zc_saves_check_folder(r->training->out, r->world, r->place.rank));
    ZC_TRY(make_engine(r));
    r->saves.engine = r->engine;
    if (r->training->resumes)
        ZC_TRY(zc_saves_resume(&r->saves));
    ZC_TRY(zc_engine_describe(r->engine, &r->info));
    ZC_TRY(make_room(r));
    ZC_TRY(draw_next_step(r));
    if (r->training->out)
        zc_saves_catch_signals();
    ZC_TRY(announce(r));
    r->began = true;
    for (bool stops = false; r->info.steps < (uint64_t)r->training->steps;) {
        if (stops)
            return explain_stop(r);
        ZC_TRY(take_step(r, &stops));
        ZC_TRY(zc_saves_after_step(&r->saves, r->info.steps, stops || r->info.steps == (uint64_t)r->training->steps));
    }
    ZC_TRY(conclude(r));
    return zc_world_leave(&r->world);
}

int zc_train(const zc_training *training) {
    run r = {.training = training, .place.size = sizeof r.place, .info.size = sizeof r.info};
    zc_status status = train(&r);
    if (status != ZC_OK) {
        zc_progress_pause(&r.progress);
        /* A node's first rank learns of every failure and speaks for all, unless it may be the one that is lost. */
        if (r.place.local_rank == 0 || status == ZC_ERR_PEER)
            zc_log_lines("", zc_last_error());
        if (r.may_fail_alone)
            zc_world_abort(r.world, zc_last_error());
        zc_world_leave(&r.world);
    }
    if (r.gpt2)
        r.gpt2->destroy(r.gpt2);
    free(r.text);
    free(r.losses);
    if (status == ZC_OK || r.is_preempted)
        return r.is_preempted ? ZC_EXIT_PREEMPTED : 0;
    return !r.began && (status == ZC_ERR_INPUT || status == ZC_ERR_MEMORY || status == ZC_ERR_CHECKPOINT) ? 2 : 1;
}
