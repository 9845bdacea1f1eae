#include "actors/monitor/report.h"

#include <unistd.h>

#include "transport/pack.h"

typedef enum field_type { COUNT, NUMBER, TEXT, TALLY, TIERS, BACKLOG } field_type;

typedef struct field {
    const char *name;
    size_t at;
    field_type type;
} field;

#define FIELD(name, type) \
    { #name, offsetof(zc_figures, name), type }
#define ACTOR(name) \
    { #name, offsetof(zc_figures, actors.name), BACKLOG }

static const field fields[] = {FIELD(step, COUNT),
                               FIELD(skipped_steps, COUNT),
                               FIELD(samples, COUNT),
                               FIELD(loss_scale_changes, COUNT),
                               FIELD(loss, NUMBER),
                               FIELD(rank_loss, NUMBER),
                               FIELD(grad_norm, NUMBER),
                               FIELD(lr, NUMBER),
                               FIELD(loss_scale, NUMBER),
                               FIELD(step_s, NUMBER),
                               FIELD(forward_s, NUMBER),
                               FIELD(backward_s, NUMBER),
                               FIELD(update_s, NUMBER),
                               FIELD(waiting_s, NUMBER),
                               FIELD(idle_share, NUMBER),
                               FIELD(tokens_s, NUMBER),
                               FIELD(mfu, NUMBER),
                               FIELD(left_s, NUMBER),
                               FIELD(device_used, COUNT),
                               FIELD(device_total, COUNT),
                               FIELD(gathers, TALLY),
                               FIELD(reductions, TALLY),
                               FIELD(updates, TALLY),
                               FIELD(swaps, TALLY),
                               FIELD(group_collectives, TALLY),
                               FIELD(zero_stage, COUNT),
                               FIELD(pipe_stage, COUNT),
                               FIELD(pipe_stages, COUNT),
                               FIELD(precision, TEXT),
                               FIELD(offload_optimizer, TEXT),
                               FIELD(offload_param, TEXT),
                               FIELD(parameters, TIERS),
                               FIELD(gradients, TIERS),
                               FIELD(optimizer, TIERS),
                               FIELD(buffers, TIERS),
                               FIELD(activations, TIERS),
                               FIELD(shard_elements, COUNT),
                               FIELD(saved_bytes, COUNT),
                               FIELD(recomputed_layers, COUNT),
                               FIELD(recompute_saved_bytes, COUNT),
                               FIELD(recoveries, COUNT),
                               FIELD(useful_share, NUMBER)};
static const field actors[] = {ACTOR(param_owner), ACTOR(grad_bucketer),  ACTOR(optimizer),
                               ACTOR(swapper),     ACTOR(pipeline_stage), ACTOR(sequencer)};

static void pack_field(const field *f, const zc_figures *figures, zc_text *out) {
    const void *value = (const char *)figures + f->at;
    const zc_tally *tally = value;
    const zc_tiers *tiers = value;
    const zc_backlog *backlog = value;
    switch (f->type) {
    case COUNT:
        zc_pack_count(out, f->name, *(const uint64_t *)value);
        break;
    case NUMBER:
        zc_pack_number(out, f->name, *(const double *)value);
        break;
    case TEXT:
        zc_pack_text(out, f->name, *(const char *const *)value);
        break;
    case TALLY:
        zc_pack_map(out, f->name, 3);
        zc_pack_count(out, "count", tally->count);
        zc_pack_count(out, "bytes", tally->bytes);
        zc_pack_number(out, "seconds", tally->seconds);
        break;
    case TIERS:
        zc_pack_map(out, f->name, 3);
        zc_pack_count(out, "device", tiers->device);
        zc_pack_count(out, "host", tiers->host);
        zc_pack_count(out, "disk", tiers->disk);
        break;
    case BACKLOG:
        zc_pack_map(out, f->name, 2);
        zc_pack_text(out, "waits_for", backlog->waits_for);
        zc_pack_count(out, "queued", backlog->queued);
    }
}

size_t zc_report_key_count(void) {
    return ZC_COUNT_OF(fields) + 5;
}

void zc_report_pack(zc_gauges *gauges, const zc_figures *figures, zc_text *out) {
    zc_journal journal = zc_gauges_journal(gauges);
    uint64_t first = journal.count > ZC_JOURNAL_LINES ? journal.count - ZC_JOURNAL_LINES : 0;
    zc_pack_count(out, "pid", (uint64_t)getpid());
    zc_pack_text(out, "waits_in", gauges->waits_in);
    zc_pack_array(out, "recent", journal.count - first);
    for (uint64_t i = first; i < journal.count; i++)
        zc_pack_text(out, NULL, journal.lines[i % ZC_JOURNAL_LINES]);
    for (size_t i = 0; i < ZC_COUNT_OF(fields); i++)
        pack_field(&fields[i], figures, out);
    zc_expert_load load;
    zc_gauges_expert_load(gauges, &load);
    zc_pack_array(out, "expert_tokens", (size_t)load.experts);
    for (int i = 0; i < load.experts; i++)
        zc_pack_count(out, NULL, load.tokens[i]);
    zc_pack_map(out, "actors", ZC_COUNT_OF(actors));
    for (size_t i = 0; i < ZC_COUNT_OF(actors); i++)
        pack_field(&actors[i], figures, out);
}
