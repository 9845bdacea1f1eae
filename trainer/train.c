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

/* Of the ranks that have had a signal to stop all, that have had notice to go, and that cannot read their next data. */
enum { SIGNALLED, NOTIFIED, STARVED, COUNTS };
/* A signal that is meant for all ranks has reached them all by then. */
enum { SIGNAL_DELIVERY_US = 200000 };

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
    double *losses; /* of each micro-batch of the global batch; then the counts above */
    size_t micro_batches, sample_tokens;
    zc_recovery recovery; /* the last one; its size is 0 if there was none */
    bool began, has_resumed, has_ended, is_preempted;
    bool is_new;         /* this rank has joined, and not yet learnt how the run stands */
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
    r->text = calloc((size_t)r->info.accumulation_steps * micro_batch * r->sample_tokens + 1, sizeof *r->text);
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
    bool leads = status == ZC_OK && r->place.rank == 0;
    zc_event_log *log = &r->progress.log;
    r->progress.tokens_per_step = (double)r->info.batch_size * r->training->shape->sequence;
    if (leads && log->fd < 0 && log->path && zc_event_log_open(log->path, true, log) != ZC_OK)
        zc_log("warning: %s", zc_last_error());
    if (leads)
        zc_progress_start(&r->progress, pids, &r->place, r->recovery.size ? &r->recovery : NULL);
    free(pids);
    return leads ? introduce(r) : status;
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
    return r->info.accumulation_steps ? ZC_OK : r->gpt2->step(r->gpt2, report);
}

/* Under recovery, ranks that have had notice hand over, unless all have had it. */
static zc_status weigh_notices(const run *r, bool *stops, bool *regroups) {
    usleep(SIGNAL_DELIVERY_US);
    bool leaves = zc_saves_wanted_stop() != ZC_NO_STOP;
    int64_t numbers[] = {!leaves, r->recovery.must_stay};
    ZC_TRY(zc_all_reduce(r->world, numbers, ZC_COUNT_OF(numbers), ZC_I64, ZC_MAX));
    *stops = !numbers[0] || numbers[1];
    *regroups |= !*stops;
    return leaves && !*stops ? zc_hand_over(r->world) : ZC_OK;
}

/* The losses are added in rising k, by the engine if it runs the layers. */
static zc_status take_step(run *r, bool *stops, bool *regroups) {
    double start = zc_now(), loss = 0, total = 0;
    zc_step_report report = {.size = sizeof report};
    memset(r->losses, 0, r->micro_batches * sizeof *r->losses);
    double tokens = r->progress.tokens_per_step / r->info.replicas;
    ZC_TRY(zc_report_work(r->engine, tokens, tokens * zc_shape_flops(r->training->shape), r->training->steps));
    ZC_TRY(r->training->layering.way == ZC_WHOLE ? run_micro_batches(r, &report)
                                                 : zc_train_batch(r->engine, &loss, &report, r->gpt2->stream));
    ZC_TRY(zc_engine_describe(r->engine, &r->info));
    double *counts = r->losses + r->micro_batches;
    zc_stop stop = r->training->out || r->training->recovers ? zc_saves_wanted_stop() : ZC_NO_STOP;
    counts[stop == ZC_NOTICE && r->training->recovers ? NOTIFIED : SIGNALLED] = stop != ZC_NO_STOP;
    counts[STARVED] = r->info.steps < (uint64_t)r->training->steps && draw_next_step(r) != ZC_OK;
    snprintf(r->data_failure, sizeof r->data_failure, "%s", counts[STARVED] ? zc_last_error() : "");
    ZC_TRY(zc_all_reduce(r->world, r->losses, r->micro_batches + COUNTS, ZC_F64, ZC_SUM));
    *stops = counts[SIGNALLED] + counts[STARVED] > 0;
    for (size_t k = 0; k < r->micro_batches; k++)
        total += r->losses[k];
    if (r->place.rank == 0)
        zc_progress_step(&r->progress, &report, loss + total / (double)r->micro_batches, zc_now() - start);
    *regroups = report.regroups;
    return counts[NOTIFIED] > 0 && !*stops ? weigh_notices(r, stops, regroups) : ZC_OK;
}

static zc_status explain_stop(run *r) {
    r->may_fail_alone = false;
    zc_status status = zc_share_failure(r->world, r->place.rank,
                                        r->data_failure[0] ? ZC_FAIL(ZC_ERR_INPUT, "%s", r->data_failure) : ZC_OK);
    if (!r->training->out && status == ZC_OK)
        return ZC_FAIL(ZC_ERR_INTERRUPTED, "stopped by a signal; without --out, nothing is saved");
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
    r->has_ended = true;
    return r->training->shape->vocabulary == ZC_BYTE_TOKENS && r->training->layering.way == ZC_WHOLE
               ? zc_print_sample(r->gpt2, r->training->shape, r->saves.seed)
               : ZC_OK;
}

/* After a recovery, the ranks tell each other how the run stands. */
static zc_status catch_up(run *r) {
    int64_t numbers[] = {r->is_new || !r->has_resumed ? -1 : (int64_t)r->saves.seed, !r->is_new && !r->has_resumed,
                         r->has_ended, (int64_t)r->saves.last_step, (int64_t)r->saves.reported};
    ZC_TRY(zc_all_reduce(r->world, numbers, ZC_COUNT_OF(numbers), ZC_I64, ZC_MAX));
    r->saves.seed = numbers[0] < 0 ? r->saves.seed : (uint64_t)numbers[0];
    r->has_resumed = !numbers[1];
    r->has_ended = numbers[2];
    r->is_new = false;
    ZC_TRY(zc_engine_describe(r->engine, &r->info));
    /* A save that was cut short is made again, if the run has come back to its step or before. */
    r->saves.last_step = r->info.saves > (uint64_t)numbers[4] || r->recovery.checkpoint ? (uint64_t)numbers[3] : 0;
    r->saves.reported = r->info.saves;
    return ZC_OK;
}

/* From the state that the engine has, to the end. It returns ZC_ERR_RECOVER also for ranks that want to join or go. */
static zc_status go_on(run *r) {
    uint64_t last = (uint64_t)r->training->steps;
    ZC_TRY(zc_world_describe(r->world, &r->place));
    r->saves.engine = r->engine;
    r->saves.progress = r->place.rank ? NULL : &r->progress;
    ZC_TRY(r->recovery.size ? catch_up(r) : ZC_OK);
    if (r->has_ended)
        return ZC_OK;
    ZC_TRY(r->training->resumes && !r->has_resumed ? zc_saves_resume(&r->saves) : ZC_OK);
    r->has_resumed = true;
    ZC_TRY(zc_engine_describe(r->engine, &r->info));
    ZC_TRY(make_room(r));
    ZC_TRY(draw_next_step(r));
    if (r->training->out || r->training->recovers)
        zc_saves_catch_signals(!r->training->out);
    ZC_TRY(announce(r));
    r->began = true;
    if (r->recovery.size && r->info.steps)
        ZC_TRY(zc_saves_after_step(&r->saves, r->info.steps, r->info.steps == last));
    for (bool stops = false, regroups = false; r->info.steps < last;) {
        if (stops)
            return explain_stop(r);
        if (regroups)
            return ZC_ERR_RECOVER;
        ZC_TRY(take_step(r, &stops, &regroups));
        ZC_TRY(zc_saves_after_step(&r->saves, r->info.steps, stops || r->info.steps == last));
    }
    ZC_TRY(conclude(r));
    /* Until rank 0 has told the result, the others may be needed to take its place. */
    ZC_TRY(r->training->recovers ? zc_barrier(r->world) : ZC_OK);
    r->has_ended = true;
    return ZC_OK;
}

static void free_room(run *r) {
    if (r->gpt2)
        r->gpt2->destroy(r->gpt2);
    free(r->text);
    free(r->losses);
    r->gpt2 = NULL;
    r->text = NULL;
    r->losses = NULL;
}

/* What a new rank's command must have in common with the job's, besides the config and the model. */
static uint64_t digest_of(const zc_training *training) {
    uint64_t numbers[] = {training->corpus->size, (uint64_t)training->steps, (uint64_t)training->save_every};
    const char *out = training->out ? training->out : "";
    return XXH3_64bits_withSeed(out, strlen(out), XXH3_64bits(numbers, sizeof numbers));
}

static zc_status train(run *r) {
    const zc_training *training = r->training;
    ZC_TRY(zc_world_join(
        &(zc_world_options){sizeof(zc_world_options), .device = training->device, .digest = digest_of(training)},
        &r->world));
    ZC_TRY(zc_world_describe(r->world, &r->place));
    r->is_new = r->place.is_new;
    r->saves = (zc_saves){training, .seed = training->seed < 0 ? 0 : (uint64_t)training->seed};
    r->progress = (zc_progress){.log = training->log, .steps = training->steps};
    if (training->out && r->place.local_size < r->place.world_size && !r->is_new)
        ZC_TRY(zc_saves_check_folder(training->out, r->world, r->place.rank));
    ZC_TRY(make_engine(r));
    zc_status status = r->is_new ? ZC_ERR_RECOVER : go_on(r);
    while (status == ZC_ERR_RECOVER && r->engine) {
        zc_progress_pause(&r->progress);
        free_room(r);
        r->may_fail_alone = false;
        r->recovery.size = sizeof r->recovery;
        status = zc_recover(&r->engine, &r->recovery);
        r->is_preempted = r->recovery.has_left;
        if (r->recovery.has_left)
            zc_log("rank %d has handed over its state, and leaves", r->recovery.former_rank);
        else if (status == ZC_OK)
            status = go_on(r);
    }
    ZC_TRY(r->has_ended && training->recovers ? ZC_OK : status);
    status = zc_world_leave(&r->world);
    return r->has_ended && training->recovers && status != ZC_ERR_CHECKPOINT ? ZC_OK : status;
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
    free_room(&r);
    if (status == ZC_OK || r.is_preempted)
        return r.is_preempted ? ZC_EXIT_PREEMPTED : 0;
    return !r.began && (status == ZC_ERR_INPUT || status == ZC_ERR_MEMORY || status == ZC_ERR_CHECKPOINT) ? 2 : 1;
}
