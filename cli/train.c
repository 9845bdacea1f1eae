/* `zerocast train`: checks all that can be checked in one process, then starts the ranks. */
#include "trainer/train.h"

#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/machine.h"
#include "cli/cli.h"
#include "cli/launch.h"
#include "cli/train_outputs.h"
#include "conf/config.h"
#include "engine/world/place.h"
#include "transport/mpi/open.h"

typedef struct request {
    const char *data, *model, *log;
    zc_config_flags config_flags;
    zc_launch_plan plan;
    zc_settings settings;
    bool launched, leads; /* another launcher started this process as a rank, perhaps as rank 0 */
    zc_config *config;
    zc_corpus corpus;
    zc_pretrained pretrained;
    zc_training training;
} request;

static zc_status find_ranks(request *r) {
    zc_world_options place;
    ZC_TRY(zc_place_resolve(NULL, &place));
    free((char *)place.address);
    long launched = place.world_size;
    r->launched = launched > 1 || zc_mpi_is_launched();
    r->plan.join = r->plan.join ? r->plan.join : place.join;
    r->leads = place.rank == 0 && !r->plan.join;
    if (r->launched && r->plan.join)
        setenv(ZC_JOIN_VARIABLE, r->plan.join, 1);
    if (r->launched && r->plan.ranks && r->plan.ranks != launched)
        return ZC_FAIL(ZC_ERR_INPUT, "--ranks is %lld, but a launcher has started %ld; leave --ranks out",
                       (long long)r->plan.ranks, launched);
    if (r->launched && r->plan.max_restarts)
        return ZC_FAIL(ZC_ERR_INPUT,
                       "another launcher has started this job, so give --max-restarts to that one, and --resume here");
    r->plan.ranks = r->launched ? launched : r->plan.ranks + !r->plan.ranks;
    return ZC_OK;
}

static zc_status check_config(request *r) {
    zc_resolved *resolved;
    zc_job job = {.ranks = (int)r->plan.ranks, .groups = 1};
    ZC_TRY(r->plan.join ? zc_place_read_join(r->plan.join, &job.ranks, &(const char *){NULL}) : ZC_OK);
    ZC_TRY(zc_config_resolve(r->config, job, &resolved));
    zc_status status = ZC_OK;
    if (resolved->settings.optimizer.kind == ZC_OPT_NONE)
        status = ZC_FAIL(ZC_ERR_INPUT, "optimizer.type is none, which is for evaluation; train needs an optimizer");
    if (!resolved->settings.managed_accumulation && resolved->settings.accumulation > 1)
        status =
            ZC_FAIL(ZC_ERR_INPUT, "train steps after each micro-batch, so managed_gradient_accumulation must be true");
    r->settings = resolved->settings;
    r->training.recovers = resolved->settings.recovery;
    r->training.layering = zc_layering_for(&resolved->settings);
    zc_resolved_destroy(&resolved);
    return status;
}

static zc_status open_outputs(request *r) {
    zc_training *training = &r->training;
    const char *on_signal = r->settings.checkpoint.on_signal;
    if (*on_signal && training->out && strcmp(on_signal, training->out) != 0)
        return ZC_FAIL(ZC_ERR_INPUT, "zerocast.checkpoint.on_signal is %s, but the trainer saves to --out", on_signal);
    training->out = *on_signal ? on_signal : training->out;
    if (!training->out && (training->resumes || training->save_every || r->plan.max_restarts))
        return ZC_FAIL(ZC_ERR_INPUT, "--resume, --save-every and --max-restarts need a folder: --out FOLDER");
    if (training->out && r->leads)
        ZC_TRY(zc_train_claim_folder(training, &r->settings, r->plan.ranks, r->plan.max_restarts));
    ZC_TRY(r->log ? zc_train_check_log(training, r->log, r->config_flags.path) : ZC_OK);
    /* A write past `ulimit -f` is to fail like one to a full disk. */
    signal(SIGXFSZ, SIG_IGN);
    training->log.path = r->log;
    return r->log && r->leads ? zc_event_log_open(r->log, training->resumes, &training->log) : ZC_OK;
}

static zc_status find_model(request *r) {
    struct stat facts;
    if ((r->training.shape = zc_shape_find(r->model)))
        return ZC_OK;
    if (stat(r->model, &facts) != 0 || !S_ISDIR(facts.st_mode))
        return ZC_FAIL(ZC_ERR_INPUT, "%s, or a folder with Hugging Face's GPT-2", zc_last_error());
    r->training.pretrained = &r->pretrained;
    r->training.shape = &r->pretrained.shape;
    return zc_pretrained_open(r->model, &r->pretrained);
}

static zc_status prepare(request *r) {
    if (!r->data)
        return ZC_FAIL(ZC_ERR_INPUT, "train needs a text to learn from: --data FILE");
    ZC_TRY(zc_check_device_name(r->training.device));
    ZC_TRY(find_model(r));
    const zc_shape *shape = r->training.shape;
    ZC_TRY(find_ranks(r));
    ZC_TRY(zc_config_from_flags(&r->config_flags, &r->config));
    ZC_TRY(zc_shape_suggest(shape, r->training.steps, r->config));
    ZC_TRY(zc_config_suggest(r->config, "zerocast.checkpoint.keep", "3"));
    ZC_TRY(check_config(r));
    ZC_TRY(zc_corpus_open(r->data, (size_t)shape->sequence + 1, (size_t)shape->vocabulary, &r->corpus));
    r->training.config = r->config;
    r->training.corpus = &r->corpus;
    return open_outputs(r);
}

static int train_as_rank(void *context) {
    zc_training *training = context;
    const char *restarts = getenv("ZEROCAST_RESTART_COUNT");
    training->resumes |= restarts && strcmp(restarts, "0") != 0;
    return zc_train(training);
}

int zc_command_train(int argc, char **argv) {
    request r = {.model = "tiny", .training = {.device = "auto", .steps = ZC_DEFAULT_STEPS, .seed = -1, .log.fd = -1}};
    zc_flag flags[] = {
        {"--data", "FILE", "the text to learn from, read as bytes; or token ids", .text = &r.data},
        ZC_CONFIG_FLAGS(r.config_flags),
        {"--model", "MODEL", "tiny, small, wide, xl, or a folder with Hugging Face's GPT-2 (tiny)", .text = &r.model},
        {"--ranks", "N", "processes to start (1, or the launcher's)", .number = &r.plan.ranks, 1, ZC_MAX_LOCAL_RANKS},
        {"--steps", "N", "the step to reach (200)", .number = &r.training.steps, 1, INT32_MAX},
        {"--seed", "N", "of the first weights and the order of the data (0, or the checkpoint's)",
         .number = &r.training.seed, 0, INT64_MAX},
        {"--device", "NAME", "cpu, cuda, cuda:N, or auto for GPUs where there are enough (auto)",
         .text = &r.training.device},
        {"--out", "FOLDER", "gets a checkpoint at the end, and on SIGTERM, Ctrl-C and the like",
         .text = &r.training.out},
        {"--save-every", "N", "steps between further checkpoints", .number = &r.training.save_every, 1, INT32_MAX},
        {"--resume", "", "goes on from the newest whole checkpoint, if there is one", .present = &r.training.resumes},
        ZC_RESTARTS_FLAG(r.plan),
        ZC_JOIN_FLAG(r.plan),
        {"--log-json", "FILE", "gets a JSON line for each event", .text = &r.log},
        {NULL}};
    static const char usage[] = "zerocast train --data FILE [OPTION]...\n\n"
                                "example: zerocast train --data book.txt --ranks 2 --config zero3 --out run";
    int status = zc_flags_parse(argc, argv, usage, flags, false);
    if (status < 0)
        return zc_flags_exit_status(status);
    if (prepare(&r) != ZC_OK)
        status = zc_exit_for_bad_input();
    else
        status = r.launched ? zc_train(&r.training) : zc_launch(&r.plan, train_as_rank, &r.training);
    if (r.training.log.fd >= 0)
        close(r.training.log.fd);
    zc_corpus_close(&r.corpus);
    zc_pretrained_close(&r.pretrained);
    zc_config_destroy(&r.config);
    return status;
}
