#include "trainer/saving.h"

#include <signal.h>
#include <stdio.h>
#include <string.h>

#include "base/machine.h"
#include "storage/files.h"

static const int stop_signals[] = {SIGINT, SIGHUP, SIGPIPE, SIGTERM, SIGUSR1, SIGUSR2};
static volatile sig_atomic_t wanted_stop;

static zc_stop stop_for(int number) {
    return number == SIGTERM || number == SIGUSR1 || number == SIGUSR2 ? ZC_NOTICE : ZC_FULL_STOP;
}

static void ask_for_stop(int number) {
    wanted_stop = wanted_stop == ZC_FULL_STOP ? wanted_stop : (sig_atomic_t)stop_for(number);
}

/* oneDNN's products point the stack into the heap, where a handler's frame would overwrite other blocks. So the threads
 * that compute leave the signal pending, or to another thread. */
void zc_saves_catch_signals(bool only_notices) {
    sigset_t caught;
    sigemptyset(&caught);
    for (size_t i = 0; i < ZC_COUNT_OF(stop_signals); i++) {
        struct sigaction before;
        if ((only_notices && stop_for(stop_signals[i]) != ZC_NOTICE) ||
            sigaction(stop_signals[i], NULL, &before) != 0 || before.sa_handler == SIG_IGN)
            continue;
        sigaction(stop_signals[i], &(struct sigaction){.sa_handler = ask_for_stop, .sa_flags = SA_RESTART}, NULL);
        sigaddset(&caught, stop_signals[i]);
    }
#pragma omp parallel
    pthread_sigmask(SIG_BLOCK, &caught, NULL);
}

zc_stop zc_saves_wanted_stop(void) {
    sigset_t pending;
    sigpending(&pending);
    for (size_t i = 0; i < ZC_COUNT_OF(stop_signals); i++)
        if (sigismember(&pending, stop_signals[i]))
            return stop_for(stop_signals[i]);
    return (zc_stop)wanted_stop;
}

zc_status zc_share_failure(zc_world *world, int rank, zc_status own) {
    char failure[ZC_ERROR_MAX];
    int64_t failed = own == ZC_OK ? -1 : rank;
    snprintf(failure, sizeof failure, "%s", zc_last_error());
    ZC_TRY(zc_all_reduce(world, &failed, 1, ZC_I64, ZC_MAX));
    ZC_TRY(failed < 0 ? ZC_OK : zc_broadcast(world, failure, sizeof failure, (int)failed));
    return failed < 0 ? ZC_OK : ZC_FAIL(ZC_ERR_INPUT, "%s", failure);
}

zc_status zc_saves_check_folder(const char *folder, zc_world *world, int rank) {
    uint64_t mark = zc_random();
    ZC_TRY(rank ? ZC_OK : zc_folder_leave_mark(folder, mark));
    ZC_TRY(zc_broadcast(world, &mark, sizeof mark, 0));
    zc_status status = zc_share_failure(world, rank, zc_folder_find_mark(folder, mark));
    zc_folder_remove_mark(folder, mark);
    return status;
}

zc_status zc_saves_resume(zc_saves *saves) {
    const char *path;
    zc_engine_info info = {.size = sizeof info};
    ZC_TRY(zc_load_checkpoint(
        saves->engine, &(zc_load_options){sizeof(zc_load_options), saves->training->out, .falls_back = true}, &path));
    ZC_TRY(zc_engine_describe(saves->engine, &info));
    saves->last_step = info.steps;
    zc_attachment found = {.size = sizeof found};
    for (size_t i = 0; zc_loaded_attachment(saves->engine, i, &found) == ZC_OK && found.name; i++)
        if (strcmp(found.name, "seed") == 0 && strcmp(found.dtype, "U64") == 0 && !found.dims &&
            saves->training->seed < 0)
            memcpy(&saves->seed, found.data, sizeof saves->seed);
    if (saves->progress && path)
        zc_log("resuming after step %llu, from %s", (unsigned long long)info.steps, path);
    else if (saves->progress)
        zc_log("%s has no checkpoint yet, so the run starts anew", saves->training->out);
    return ZC_OK;
}

static zc_attachment attach_text(const char *name, const char *text) {
    return (zc_attachment){sizeof(zc_attachment), name, "U8", 1, {(int64_t)strlen(text)}, text};
}

static zc_status save(zc_saves *saves) {
    zc_text config = {0};
    zc_pretrained_append_config(saves->training->shape, &config);
    const zc_attachment attachments[] = {{sizeof(zc_attachment), "seed", "U64", .data = &saves->seed},
                                         attach_text("config.json", zc_text_string(&config)),
                                         attach_text("export.json", "{\"prefix\": \"" ZC_PRETRAINED_PREFIX "\"}")};
    zc_status status = zc_save_checkpoint(
        saves->engine, &(zc_save_options){sizeof(zc_save_options), saves->training->out, NULL, attachments,
                                          saves->progress ? ZC_COUNT_OF(attachments) : 0});
    zc_text_free(&config);
    return status;
}

static zc_status report_if_durable(zc_saves *saves) {
    zc_engine_info info = {.size = sizeof info};
    ZC_TRY(zc_engine_describe(saves->engine, &info));
    if (info.saves > saves->reported && saves->progress)
        zc_progress_saved(saves->progress, saves->last_step);
    saves->reported = info.saves;
    return ZC_OK;
}

zc_status zc_saves_after_step(zc_saves *saves, uint64_t step, bool is_last) {
    uint64_t period = (uint64_t)saves->training->save_every;
    if (saves->training->out && step != saves->last_step && (is_last || (period && step % period == 0))) {
        ZC_TRY(zc_await_checkpoint(saves->engine));
        ZC_TRY(report_if_durable(saves));
        ZC_TRY(save(saves));
        saves->last_step = step;
    }
    if (is_last)
        ZC_TRY(zc_await_checkpoint(saves->engine));
    return report_if_durable(saves);
}
