#include "cli/plan/report.h"

static void append_origins(const zc_resolved *resolved, zc_text *out) {
    const char *separator = "";
    for (const zc_key *key = zc_keys; key < zc_keys + zc_key_count; key++) {
        if (!zc_resolved_has(resolved, key))
            continue;
        zc_text origin = {0};
        zc_resolved_append_origin(resolved, key, &origin);
        zc_text_printf(out, "%s\n    \"%s\": ", separator, key->path);
        zc_text_append_json(out, zc_text_string(&origin));
        zc_text_free(&origin);
        separator = ",";
    }
}

static void append_tiers(const char *name, const uint64_t *by_tier, zc_text *out) {
    zc_text_printf(out, "\n    \"%s\": ", name);
    for (int tier = 0; tier < ZC_TIER_COUNT; tier++)
        zc_text_printf(out, "%s\"%s\": %llu", tier ? ", " : "{", zc_tier_names[tier],
                       (unsigned long long)by_tier[tier]);
    zc_text_printf(out, "},");
}

static void append_memory(const zc_forecast *forecast, zc_text *out) {
    uint64_t total[ZC_TIER_COUNT];
    for (int tier = 0; tier < ZC_TIER_COUNT; tier++)
        total[tier] = forecast->footprint.by_tier[tier] + forecast->reference[tier];
    for (int kind = 0; kind < ZC_KIND_COUNT; kind++)
        append_tiers(zc_kind_names[kind], forecast->footprint.bytes[kind], out);
    if (forecast->script.has_reference)
        append_tiers("reference", forecast->reference, out);
    append_tiers("total", total, out);
    zc_text_printf(out, "\n    \"saved\": %llu", (unsigned long long)forecast->footprint.saved);
    if (forecast->footprint.images)
        zc_text_printf(out, ",\n    \"recovery\": %llu", (unsigned long long)forecast->footprint.images);
    if (!zc_counts_activations(forecast))
        return;
    zc_text_printf(out,
                   ",\n    \"activations\": %llu,\n    \"activations_all_kept\": %llu,\n"
                   "    \"activations_all_recomputed\": %llu",
                   (unsigned long long)forecast->activations.peak, (unsigned long long)forecast->all_kept,
                   (unsigned long long)forecast->all_recomputed);
    if (!forecast->is_trainers)
        zc_text_printf(out, ",\n    \"loss\": %llu", (unsigned long long)forecast->activations.loss);
}

static void append_traffic(const zc_forecast *forecast, zc_text *out) {
    const zc_traffic *traffic = &forecast->traffic;
    const zc_exchanges *mesh = &forecast->exchanges;
    zc_text_printf(out, "\"gradients\": %llu, \"parameters\": %llu, \"between_nodes\": %llu, ",
                   (unsigned long long)traffic->gradients, (unsigned long long)traffic->parameters,
                   (unsigned long long)traffic->between_nodes + mesh->between_nodes);
    if (zc_counts_activations(forecast))
        zc_text_printf(out, "\"tensor\": %llu, \"sequence\": %llu, \"expert\": %llu, \"pipeline\": %llu, ",
                       (unsigned long long)mesh->tensor, (unsigned long long)mesh->sequence,
                       (unsigned long long)mesh->expert, (unsigned long long)traffic->activations);
    if (forecast->footprint.images)
        zc_text_printf(out, "\"recovery\": %llu, ", (unsigned long long)traffic->images);
    if (forecast->has_calls)
        zc_text_printf(out, "\"launches\": %llu, \"votes\": %llu", (unsigned long long)forecast->calls.launches,
                       (unsigned long long)forecast->calls.votes);
    else
        zc_text_printf(out, "\"launches\": null, \"votes\": null");
}

static void append_step(const zc_step_time *time, zc_text *out) {
    zc_text_printf(out,
                   ",\n  \"estimated_step\": {\"seconds\": %s, \"compute\": %s, \"traffic\": %s, \"idle\": %s, "
                   "\"update\": %s, \"tokens_per_second\": %s}",
                   zc_number_label(time->seconds).text, zc_number_label(time->compute).text,
                   zc_number_label(time->traffic).text, zc_number_label(time->idle).text,
                   zc_number_label(time->update).text, zc_number_label(time->tokens / time->seconds).text);
}

static void append_unless_empty(const char *key, const zc_text *text, zc_text *out) {
    if (!text->length)
        return;
    zc_text_printf(out, ",\n  \"%s\": ", key);
    zc_text_append_json(out, text->data);
}

static void append_answers(const zc_forecast *forecast, zc_text *out) {
    zc_text uncounted = {0};
    zc_forecast_append_uncounted(forecast, &uncounted);
    zc_text_printf(out, ",\n  \"peak\": %llu", (unsigned long long)forecast->need);
    if (forecast->limit)
        zc_text_printf(out, ",\n  \"fits\": %s", forecast->need <= forecast->limit ? "true" : "false");
    append_unless_empty("not_counted", &uncounted, out);
    zc_text_free(&uncounted);
    if (zc_knows_step_time(forecast))
        append_step(&forecast->time, out);
    append_unless_empty("advice", &forecast->advice.text, out);
    append_unless_empty("precision_advice", &forecast->precision_advice.text, out);
    append_unless_empty("mesh_advice", &forecast->mesh_advice.text, out);
}

void zc_forecast_append_json(const zc_forecast *forecast, zc_text *out) {
    zc_text_printf(out, "{\n  \"config\": ");
    zc_resolved_append_json(forecast->resolved, 2, out);
    zc_text_printf(out, ",\n  \"origins\": {");
    append_origins(forecast->resolved, out);
    zc_text_printf(out, "\n  },\n  \"dialect\": \"%s\",\n  \"ranks\": %d,\n  \"parameters\": %zu,\n  \"memory\": {",
                   zc_dialect_names[forecast->resolved->dialect], forecast->resolved->job.ranks,
                   forecast->sized->parameters);
    append_memory(forecast, out);
    zc_text_printf(out, "\n  },\n  \"traffic\": {");
    append_traffic(forecast, out);
    zc_text_printf(out, "}%s", zc_text_string(&forecast->stages_json));
    for (zc_mesh_axis axis = ZC_AXIS_DATA; axis <= ZC_AXIS_PIPELINE; axis++)
        zc_text_printf(out, "%s\"%s\": %d", axis == ZC_AXIS_DATA ? ",\n  \"mesh\": {" : ", ", zc_mesh_axis_name(axis),
                       zc_degree_of(forecast, axis));
    zc_text_printf(out, "}");
    append_answers(forecast, out);
    zc_text_printf(out, "\n}\n");
}
