#include <stdio.h>

#include "cli/cli.h"
#include "cli/plan/report.h"

enum { MOST_RANKS = 1 << 20, MOST_LORA_RANK = 1 << 14, MOST_STATE_BYTES = 1024, MOST_TOKENS = 1 << 24 };
enum { USUAL_VOCABULARY = 128000 };

typedef struct request {
    const char *model, *memory, *gpu, *rates[ZC_RATE_COUNT];
    zc_config_flags config_flags;
    int64_t ranks, nodes, steps, lora_rank, qlora_rank, own_state_bytes;
    zc_script script;
    bool recomputes, keys, json;
    zc_config *config;
    zc_sized_model sized;
    zc_resolved *resolved;
    zc_hardware hardware;
    zc_forecast forecast;
    zc_text report;
} request;

static zc_status resolve_job(request *r) {
    if (r->lora_rank && r->qlora_rank)
        return ZC_FAIL(ZC_ERR_INPUT, "--qlora is --lora on a quantised model; give one of them");
    ZC_TRY(zc_size_model(r->model, &r->sized));
    r->sized.lora_rank = r->lora_rank + r->qlora_rank;
    r->sized.is_quantised = r->qlora_rank;
    r->sized.own_state_bytes = r->own_state_bytes;
    ZC_TRY(zc_config_from_flags(&r->config_flags, &r->config));
    ZC_TRY(r->recomputes ? zc_config_set(r->config, ZC_RECOMPUTE_KEY, "1") : ZC_OK);
    ZC_TRY(zc_shape_suggest(&r->sized.shape, r->steps, r->config));
    ZC_TRY(zc_config_resolve(r->config, (zc_job){(int)r->ranks, .custom_optimizer = r->own_state_bytes >= 0},
                             &r->resolved));
    zc_resolved_log(r->resolved);
    /* The caller's function is not at hand, and the units that it would join are the nearest thing. */
    if (r->resolved->settings.unit_rule == ZC_UNITS_CUSTOM)
        r->resolved->settings.unit_rule = ZC_UNITS_HOST;
    return ZC_OK;
}

/* The first flag that has a meaning only in training, or NULL. */
static const char *training_flag(const request *r) {
    return r->recomputes ? "--recompute" : r->script.tile ? "--tile" : NULL;
}

/* And only with a sequence length. */
static const char *sequence_flag(const request *r) {
    for (zc_rate rate = 0; rate < ZC_RATE_COUNT; rate++)
        if (r->rates[rate])
            return zc_rate_flags[rate];
    return r->script.vocabulary ? "--vocab" : training_flag(r);
}

static zc_status complete_script(request *r) {
    const zc_settings *settings = &r->resolved->settings;
    const zc_transformer *t = &r->sized.transformer;
    zc_script *script = &r->script;
    const char *for_pytorch = script->sequence        ? "--seq-len"
                              : script->tile          ? "--tile"
                              : script->has_reference ? "--reference"
                                                      : NULL;
    if (for_pytorch && zc_is_trainers(&r->sized, settings))
        return ZC_FAIL(ZC_ERR_INPUT,
                       "%s is for PyTorch, and %s is a model of `zerocast train`; give --model a folder or a count",
                       for_pytorch, r->model);
    script->sequence = script->sequence ? script->sequence : r->sized.shape.sequence;
    if (sequence_flag(r) && !script->sequence)
        return ZC_FAIL(ZC_ERR_INPUT, "%s needs --seq-len, the tokens in a sample", sequence_flag(r));
    if (training_flag(r) && settings->optimizer.kind == ZC_OPT_NONE)
        return ZC_FAIL(ZC_ERR_INPUT, "%s is for training, and the config has no optimizer", training_flag(r));
    if (script->vocabulary && t->vocabulary)
        return ZC_FAIL(ZC_ERR_INPUT, "--vocab is for a parameter count; this model has its own, of %lld",
                       (long long)t->vocabulary);
    if (t->positions && script->sequence > t->positions)
        return ZC_FAIL(ZC_ERR_INPUT, "--seq-len is %lld, and the model has only %lld positions",
                       (long long)script->sequence, (long long)t->positions);
    script->vocabulary = script->vocabulary ? script->vocabulary : USUAL_VOCABULARY;
    script->autocasts =
        settings->dtype == ZC_F32 && r->resolved->entries[zc_key_find("torch_autocast.enabled") - zc_keys].number != 0;
    return ZC_OK;
}

/* A step's time depends on the nodes, so with hardware they have the usual size unless they are given. */
static zc_status find_node_size(const request *r, int *node_size) {
    int64_t usual = r->hardware.is_given ? (r->ranks + ZC_USUAL_NODE - 1) / ZC_USUAL_NODE : 1;
    int64_t nodes = r->nodes ? r->nodes : usual;
    if (r->ranks % nodes && r->nodes)
        return ZC_FAIL(ZC_ERR_INPUT, "--nnodes is %lld; it must divide the %lld ranks", (long long)nodes,
                       (long long)r->ranks);
    if (r->ranks % nodes)
        return ZC_FAIL(ZC_ERR_INPUT, "%lld ranks do not fill nodes of %d GPUs; give --nnodes", (long long)r->ranks,
                       ZC_USUAL_NODE);
    *node_size = nodes > 1 ? (int)(r->ranks / nodes) : 0;
    return ZC_OK;
}

static zc_status find_limit(const request *r, uint64_t *limit) {
    uint64_t configured = (uint64_t)r->resolved->settings.memory_limit, usable = r->hardware.usable;
    double given = 0;
    if (r->memory && (!zc_parse_bytes(r->memory, &given) || given < 1 || given > 0x1p62))
        return ZC_FAIL(ZC_ERR_INPUT, "--memory is \"%.80s\"; it must be a size such as 80GiB", r->memory);
    *limit = r->memory ? (uint64_t)given : configured && usable ? zc_min(configured, usable) : configured + usable;
    return ZC_OK;
}

static zc_status make_report(request *r) {
    zc_forecast *forecast = &r->forecast;
    if (r->keys && r->json)
        return ZC_FAIL(ZC_ERR_INPUT, "--json always has the config's keys; leave out --keys");
    ZC_TRY(resolve_job(r));
    ZC_TRY(complete_script(r));
    ZC_TRY(zc_hardware_find(r->gpu, r->rates, r->resolved->settings.dtype == ZC_F32 && !r->script.autocasts,
                            &r->hardware));
    *forecast = (zc_forecast){r->resolved, &r->sized, &r->hardware, r->script};
    ZC_TRY(find_node_size(r, &forecast->node_size));
    ZC_TRY(find_limit(r, &forecast->limit));
    ZC_TRY(zc_forecast_make(forecast));
    for (zc_rate rate = 0; rate < ZC_RATE_COUNT; rate++)
        if (r->rates[rate] && !forecast->time.uses[rate])
            zc_log("note: %s is not in the estimate, since this job sends nothing that way", zc_rate_flags[rate]);
    if (r->json)
        zc_forecast_append_json(forecast, &r->report);
    else
        zc_forecast_append_text(forecast, r->keys, &r->report);
    return r->report.failed ? ZC_NO_MEMORY() : ZC_OK;
}

#define RATE_FLAG(rate, help) \
    { zc_rate_flags[rate], "N", help, .text = &r.rates[rate] }

int zc_command_plan(int argc, char **argv) {
    request r = {.model = "tiny", .ranks = 1, .steps = ZC_DEFAULT_STEPS, .own_state_bytes = -1};
    zc_flag flags[] = {
        ZC_CONFIG_FLAGS(r.config_flags),
        {"--model", "MODEL", "a folder with a config.json, a count such as 70B, or one of train's (tiny)",
         .text = &r.model},
        {"--seq-len", "N", "tokens in a sample; without it, activations are not counted", .number = &r.script.sequence,
         1, MOST_TOKENS},
        {"--ranks", "N", "of the job (1)", .number = &r.ranks, 1, MOST_RANKS},
        {"--nnodes", "N", "over which they are spread (1, or with --gpu or --tflops one for each 8)",
         .number = &r.nodes, 1, MOST_RANKS},
        {"--gpu", "NAME", "H100, H200, B200, A100 or L40S, for its memory and an estimate of the speed",
         .text = &r.gpu},
        {"--memory", "SIZE", "what a rank may use, such as 80GiB (nine tenths of the --gpu's)", .text = &r.memory},
        {"--recompute", "", "every layer is computed again in backward: gradient checkpointing",
         .present = &r.recomputes},
        {"--tile", "N", "the script calls zerocast.tile, for so many tokens at a time", .number = &r.script.tile, 1,
         MOST_TOKENS},
        {"--lora", "RANK", "trains only adapters, on every matrix of the layers", .number = &r.lora_rank, 1,
         MOST_LORA_RANK},
        {"--qlora", "RANK", "the same, with those matrices in 4 bits", .number = &r.qlora_rank, 1, MOST_LORA_RANK},
        {"--reference", "", "a frozen copy of the model also runs each micro-batch, as in DPO",
         .present = &r.script.has_reference},
        {"--optimizer", "BYTES", "the script's own takes whole tensors, and keeps so many bytes for each parameter",
         .number = &r.own_state_bytes, 0, MOST_STATE_BYTES},
        {"--vocab", "N", "the vocabulary of a model that is given as a count (128000)", .number = &r.script.vocabulary,
         1, MOST_TOKENS},
        {"--steps", "N", "of the run, for a schedule that says \"auto\" (200)", .number = &r.steps, 1, INT32_MAX},
        RATE_FLAG(ZC_RATE_TFLOPS, "a GPU's peak in the job's precision; this and the next seven override --gpu"),
        RATE_FLAG(ZC_RATE_MFU, "the percentage of that peak which forward and backward reach"),
        RATE_FLAG(ZC_RATE_HBM, "GB/s of a GPU's memory"),
        RATE_FLAG(ZC_RATE_LINK, "GB/s into a GPU from the others of its node"),
        RATE_FLAG(ZC_RATE_NIC, "GB/s into a GPU from other nodes"),
        RATE_FLAG(ZC_RATE_PCIE, "GB/s between a GPU and host memory"),
        RATE_FLAG(ZC_RATE_DRAM, "GB/s of host memory, for each GPU"),
        RATE_FLAG(ZC_RATE_DISK, "GB/s of the offload drives, for each GPU"),
        {"--keys", "", "also lists the config's keys, and where each value came from", .present = &r.keys},
        {"--json", "", "prints JSON", .present = &r.json},
        {NULL}};
    static const char usage[] =
        "zerocast plan [OPTION]...\n\n"
        "example: zerocast plan --config ds_config.json --model 7B --seq-len 4096 --ranks 8 --gpu H100";
    int parsed = zc_flags_parse(argc, argv, usage, flags, false);
    if (parsed < 0)
        return zc_flags_exit_status(parsed);
    int status = make_report(&r) == ZC_OK ? 0 : zc_exit_for_bad_input();
    zc_make_printable(r.report.data, r.report.length);
    fputs(status ? "" : r.report.data, stdout);
    zc_text_free(&r.report);
    zc_forecast_free(&r.forecast);
    zc_resolved_destroy(&r.resolved);
    zc_config_destroy(&r.config);
    return status;
}
