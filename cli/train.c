/* `zerocast train`: checks all that can be checked in one process, then starts the ranks. */
#include "trainer/train.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "base/machine.h"
#include "cli/cli.h"
#include "cli/launch.h"
#include "conf/config.h"

typedef struct request {
    const char *data, *model, *device, *log;
    zc_config_flags config_flags;
    int64_t ranks, steps, seed;
    bool launched, leads; /* another launcher started this process as a rank, perhaps as rank 0 */
    zc_config *config;
    zc_corpus corpus;
    zc_training training;
} request;

static zc_status find_ranks(request *r) {
    const char *world_size = getenv("WORLD_SIZE"), *rank = getenv("RANK");
    long launched = world_size && rank ? strtol(world_size, NULL, 10) : 0;
    r->launched = launched > 1 && launched <= INT32_MAX;
    r->leads = !r->launched || strcmp(rank, "0") == 0;
    if (r->launched && r->ranks && r->ranks != launched)
        return ZC_FAIL(ZC_ERR_INPUT, "--ranks is %lld, but a launcher has set WORLD_SIZE=%ld; leave --ranks out",
                       (long long)r->ranks, launched);
    r->ranks = r->launched ? launched : r->ranks + !r->ranks;
    return ZC_OK;
}

static zc_status check_config(const request *r) {
    zc_resolved *resolved;
    ZC_TRY(zc_config_resolve(r->config, (zc_job){.ranks = (int)r->ranks, .groups = 1}, &resolved));
    zc_status status = zc_resolved_check_runnable(resolved);
    if (resolved->settings.optimizer.kind == ZC_OPT_NONE)
        status = ZC_FAIL(ZC_ERR_INPUT, "optimizer.type is none, which is for evaluation; train needs an optimizer");
    if (!resolved->settings.managed_accumulation && resolved->settings.accumulation > 1)
        status =
            ZC_FAIL(ZC_ERR_INPUT, "train steps after each micro-batch, so managed_gradient_accumulation must be true");
    zc_resolved_destroy(&resolved);
    return status;
}

static bool same_file(const char *a, const char *b) {
    struct stat first, second;
    return b && stat(a, &first) == 0 && stat(b, &second) == 0 && S_ISREG(first.st_mode) &&
           first.st_dev == second.st_dev && first.st_ino == second.st_ino;
}

static zc_status open_log(request *r) {
    if (same_file(r->log, r->data) || same_file(r->log, r->config_flags.path))
        return ZC_FAIL(ZC_ERR_INPUT, "--log-json would overwrite %s, which is an input of this run", r->log);
    if (r->leads && !(r->training.log = fopen(r->log, "we")))
        return ZC_FAIL(ZC_ERR_INPUT, "cannot write --log-json %s: %s", r->log, strerror(errno));
    return ZC_OK;
}

static zc_status prepare(request *r) {
    if (!r->data)
        return ZC_FAIL(ZC_ERR_INPUT, "train needs a text to learn from: --data FILE");
    ZC_TRY(zc_check_device_name(r->device));
    const zc_shape *shape = zc_shape_find(r->model);
    if (!shape)
        return ZC_ERR_INPUT;
    ZC_TRY(find_ranks(r));
    ZC_TRY(zc_config_from_flags(&r->config_flags, &r->config));
    ZC_TRY(zc_shape_suggest(shape, r->steps, r->config));
    ZC_TRY(check_config(r));
    ZC_TRY(zc_corpus_open(r->data, (size_t)shape->sequence + 1, &r->corpus));
    r->training = (zc_training){shape, r->config, &r->corpus, r->device, r->steps, (uint64_t)r->seed, NULL};
    return r->log ? open_log(r) : ZC_OK;
}

static int train_as_rank(void *context) {
    return zc_train(context);
}

int zc_command_train(int argc, char **argv) {
    request r = {.model = "tiny", .device = "auto", .steps = ZC_DEFAULT_STEPS};
    zc_flag flags[] = {
        {"--data", "FILE", "the text to learn from, read as bytes", .text = &r.data},
        ZC_CONFIG_FLAGS(r.config_flags),
        {"--model", "NAME", "tiny, small, wide or xl (tiny)", .text = &r.model},
        {"--ranks", "N", "processes to start (1, or the launcher's)", .number = &r.ranks, 1, ZC_MAX_LOCAL_RANKS},
        {"--steps", "N", "the step to reach (200)", .number = &r.steps, 1, INT32_MAX},
        {"--seed", "N", "of the first weights and the order of the data (0)", .number = &r.seed, 0, INT64_MAX},
        {"--device", "NAME", "cpu, cuda, cuda:N, or auto for GPUs where there are enough (auto)", .text = &r.device},
        {"--log-json", "FILE", "gets a JSON line for each event", .text = &r.log},
        {NULL}};
    int status = zc_flags_parse(argc, argv, "zerocast train --data FILE [OPTION]...", flags, false);
    if (status < 0)
        return zc_flags_exit_status(status);
    if (prepare(&r) != ZC_OK)
        status = zc_exit_for_bad_input();
    else
        status = r.launched ? zc_train(&r.training) : zc_launch((int)r.ranks, train_as_rank, &r.training);
    if (r.training.log)
        fclose(r.training.log);
    zc_corpus_close(&r.corpus);
    zc_config_destroy(&r.config);
    return status;
}
