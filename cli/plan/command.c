#include <stdio.h>

#include "cli/cli.h"
#include "cli/plan/forecast.h"

enum { MOST_RANKS = 1 << 20, MOST_LORA_RANK = 1 << 14, MOST_STATE_BYTES = 1024 };

typedef struct request {
    const char *model, *memory;
    zc_config_flags config_flags;
    int64_t ranks, nodes, steps, lora_rank, qlora_rank, own_state_bytes;
    bool json;
    zc_config *config;
    zc_sized_model sized;
    zc_resolved *resolved;
    zc_forecast forecast;
    zc_text report;
} request;

static zc_status make_report(request *r) {
    double limit = 0;
    if (r->memory && (!zc_parse_bytes(r->memory, &limit) || limit < 1 || limit > 0x1p62))
        return ZC_FAIL(ZC_ERR_INPUT, "--memory is \"%.80s\"; it must be a size such as 80GiB", r->memory);
    if (r->ranks % r->nodes)
        return ZC_FAIL(ZC_ERR_INPUT, "--nnodes is %lld; it must divide the %lld ranks", (long long)r->nodes,
                       (long long)r->ranks);
    if (r->lora_rank && r->qlora_rank)
        return ZC_FAIL(ZC_ERR_INPUT, "--qlora is --lora on a quantised model; give one of them");
    ZC_TRY(zc_size_model(r->model, &r->sized));
    r->sized.lora_rank = r->lora_rank + r->qlora_rank;
    r->sized.is_quantised = r->qlora_rank;
    r->sized.own_state_bytes = r->own_state_bytes;
    ZC_TRY(zc_config_from_flags(&r->config_flags, &r->config));
    ZC_TRY(zc_shape_suggest(&r->sized.shape, r->steps, r->config));
    ZC_TRY(zc_config_resolve(r->config, (zc_job){(int)r->ranks, .custom_optimizer = r->own_state_bytes >= 0},
                             &r->resolved));
    zc_resolved_log(r->resolved);
    /* The caller's function is not at hand, and the units that it would join are the nearest thing. */
    if (r->resolved->settings.unit_rule == ZC_UNITS_CUSTOM)
        r->resolved->settings.unit_rule = ZC_UNITS_HOST;
    r->forecast = (zc_forecast){r->resolved, &r->sized, .node_size = r->nodes > 1 ? (int)(r->ranks / r->nodes) : 0,
                                .limit = r->memory ? (uint64_t)limit : (uint64_t)r->resolved->settings.memory_limit};
    ZC_TRY(zc_forecast_make(&r->forecast));
    (r->json ? zc_forecast_append_json : zc_forecast_append_text)(&r->forecast, &r->report);
    return r->report.failed ? ZC_NO_MEMORY() : ZC_OK;
}

int zc_command_plan(int argc, char **argv) {
    request r = {.model = "tiny", .ranks = 1, .nodes = 1, .steps = ZC_DEFAULT_STEPS, .own_state_bytes = -1};
    zc_flag flags[] = {
        ZC_CONFIG_FLAGS(r.config_flags),
        {"--model", "MODEL", "one of train's, a count such as 70B, or a folder with a config.json (tiny)",
         .text = &r.model},
        {"--lora", "RANK", "trains only adapters, on every matrix of the layers", .number = &r.lora_rank, 1,
         MOST_LORA_RANK},
        {"--qlora", "RANK", "the same, with those matrices in 4 bits", .number = &r.qlora_rank, 1, MOST_LORA_RANK},
        {"--optimizer", "BYTES", "the script's own takes whole tensors, and keeps so many bytes for each parameter",
         .number = &r.own_state_bytes, 0, MOST_STATE_BYTES},
        {"--ranks", "N", "of the job (1)", .number = &r.ranks, 1, MOST_RANKS},
        {"--nnodes", "N", "over which the ranks are spread, for the traffic between them (1)", .number = &r.nodes, 1,
         MOST_RANKS},
        {"--steps", "N", "of the run, for a schedule that says \"auto\" (200)", .number = &r.steps, 1, INT32_MAX},
        {"--memory", "SIZE", "says whether a rank fits in this, such as 80GiB, and what would", .text = &r.memory},
        {"--json", "", "prints JSON", .present = &r.json},
        {NULL}};
    static const char usage[] = "zerocast plan [OPTION]...\n\n"
                                "example: zerocast plan --config ds_config.json --model 7B --ranks 8 --memory 80GiB";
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
