/* A forecast, for people and as JSON. */
#include <string.h>

#include "cli/plan/forecast.h"

static const char *const kind_names[] = {"parameters", "gradients", "optimizer", "buffers"};
static const char *const tier_names[] = {"device", "host", "disk"};
static const char *const dialect_names[] = {"DeepSpeed", "FairScale", "TrustformeRS"};

static bool is_worth_showing(const zc_resolved *resolved, const zc_key *key) {
    bool dormant =
        ((zc_key_is_under(key, "fp16") || zc_key_is_under(key, "zerocast.loss_scaler")) && !resolved->settings.fp16) ||
        (zc_key_is_under(key, "expert_parallel") && resolved->settings.degrees.expert == 1) ||
        (strstr(key->path, "stage3_") && resolved->settings.zero_stage < 3);
    return zc_resolved_has(resolved, key) &&
           (resolved->entries[key - zc_keys].origin >= ZC_FROM_HOST || (key->fate == ZC_HONOURED && !dormant));
}

static void append_config(const zc_resolved *resolved, zc_text *out) {
    enum { ORIGIN_COLUMN = 68 };
    zc_text_printf(out, "Config, read as %s's; --json has the remaining defaults\n", dialect_names[resolved->dialect]);
    for (const zc_key *key = zc_keys; key < zc_keys + zc_key_count; key++) {
        if (!is_worth_showing(resolved, key))
            continue;
        size_t start = out->length;
        zc_text_printf(out, "  %s = ", key->path);
        zc_resolved_append_value(resolved, key, out);
        size_t used = out->length - start;
        zc_text_printf(out, "%*s", used + 2 < ORIGIN_COLUMN ? (int)(ORIGIN_COLUMN - used) : 2, "");
        zc_resolved_append_origin(resolved, key, out);
        zc_text_printf(out, "%s\n", key->fate == ZC_NO_EFFECT ? "; without effect here" : "");
    }
}

static void append_row(const char *name, const uint64_t *by_tier, zc_text *out) {
    zc_text_printf(out, "  %-12s", name);
    for (int tier = 0; tier < ZC_TIER_COUNT; tier++)
        zc_text_printf(out, "%12s", by_tier[tier] ? zc_bytes_label(by_tier[tier]).text : "-");
    zc_text_printf(out, "\n");
}

static int degree_of(const zc_forecast *forecast, zc_mesh_axis axis) {
    return zc_mesh_axis_of(&forecast->resolved->settings, forecast->resolved->job.ranks, axis).size;
}

static void append_mesh(const zc_forecast *forecast, zc_text *out) {
    static const zc_mesh_axis factors[] = {ZC_AXIS_PIPELINE, ZC_AXIS_SEQUENCE, ZC_AXIS_TENSOR};
    int experts = degree_of(forecast, ZC_AXIS_EXPERT);
    if (experts * degree_of(forecast, ZC_AXIS_SEQUENCE) * degree_of(forecast, ZC_AXIS_TENSOR) == 1)
        return;
    zc_text_printf(out, "The mesh: %d data", degree_of(forecast, ZC_AXIS_DATA));
    for (size_t i = 0; i < ZC_COUNT_OF(factors); i++)
        if (degree_of(forecast, factors[i]) > 1)
            zc_text_printf(out, " x %d %s", degree_of(forecast, factors[i]), zc_mesh_axis_name(factors[i]));
    if (experts > 1)
        zc_text_printf(out, ", in expert groups of %d%s", experts,
                       forecast->sized->is_described ? "" : ", which count only for a --model with a config.json");
    zc_text_printf(out, ". The activations that its groups exchange are not counted.\n");
}

void zc_forecast_append_text(const zc_forecast *forecast, zc_text *out) {
    const zc_sized_model *sized = forecast->sized;
    const zc_footprint *footprint = &forecast->footprint;
    int ranks = forecast->resolved->job.ranks;
    append_config(forecast->resolved, out);
    zc_text_printf(out, "\nModel %s: %zu parameters%s%s\n", sized->shape.name, sized->parameters,
                   sized->caveat ? ", " : "", sized->caveat ? sized->caveat : "");
    zc_text_printf(out, "%d rank%s, %s\n", ranks, ranks > 1 ? "s" : "",
                   forecast->on_cpus ? forecast->node_size ? "on CPUs" : "on the CPUs of one node"
                                     : "each with a device of its own");
    append_mesh(forecast, out);
    zc_text_printf(out, "\n%-20s%6s%12s%12s\n", forecast->stages.length ? "The fullest holds" : "Each rank holds",
                   tier_names[0], tier_names[1], tier_names[2]);
    for (int kind = 0; kind < ZC_KIND_COUNT; kind++)
        append_row(kind_names[kind], footprint->bytes[kind], out);
    append_row("total", footprint->by_tier, out);
    zc_text_printf(out, "Sharding saves it %s. ", zc_bytes_label(footprint->saved).text);
    if (forecast->is_trainers)
        zc_text_printf(out, "The trainer's activations add %s.\n", zc_bytes_label(forecast->activations).text);
    else
        zc_text_printf(out, "Activations are the caller's, and come on top.\n");
    zc_text_printf(out, "Traffic a step: it receives %s of gradients and %s of parameters.\n",
                   zc_bytes_label(forecast->traffic.gradients).text, zc_bytes_label(forecast->traffic.parameters).text);
    if (forecast->node_size)
        zc_text_printf(out, "From other nodes it receives %s.\n", zc_bytes_label(forecast->traffic.between_nodes).text);
    zc_text_printf(out, "%s", zc_text_string(&forecast->stages));
    if (forecast->limit)
        zc_text_printf(out, "\nThe job %s in %s a rank: it needs %s.\n",
                       forecast->need <= forecast->limit ? "fits" : "does not fit",
                       zc_bytes_label(forecast->limit).text, zc_bytes_label(forecast->need).text);
    if (forecast->advice.length)
        zc_text_printf(out, "The cheapest change: %s\n", forecast->advice.data);
    if (forecast->precision_advice.length)
        zc_text_printf(out, "Or, with less precise state: %s\n", forecast->precision_advice.data);
    if (forecast->mesh_advice.length)
        zc_text_printf(out, "A mesh with less traffic: %s\n", forecast->mesh_advice.data);
}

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
        zc_text_printf(out, "%s\"%s\": %llu", tier ? ", " : "{", tier_names[tier], (unsigned long long)by_tier[tier]);
    zc_text_printf(out, "},");
}

static void append_advice(const char *key, const zc_text *advice, zc_text *out) {
    if (!advice->length)
        return;
    zc_text_printf(out, ",\n  \"%s\": ", key);
    zc_text_append_json(out, advice->data);
}

void zc_forecast_append_json(const zc_forecast *forecast, zc_text *out) {
    zc_text_printf(out, "{\n  \"config\": ");
    zc_resolved_append_json(forecast->resolved, 2, out);
    zc_text_printf(out, ",\n  \"origins\": {");
    append_origins(forecast->resolved, out);
    zc_text_printf(out, "\n  },\n  \"dialect\": \"%s\",\n  \"ranks\": %d,\n  \"parameters\": %zu,\n  \"memory\": {",
                   dialect_names[forecast->resolved->dialect], forecast->resolved->job.ranks,
                   forecast->sized->parameters);
    for (int kind = 0; kind < ZC_KIND_COUNT; kind++)
        append_tiers(kind_names[kind], forecast->footprint.bytes[kind], out);
    append_tiers("total", forecast->footprint.by_tier, out);
    zc_text_printf(out, "\n    \"saved\": %llu", (unsigned long long)forecast->footprint.saved);
    if (forecast->is_trainers)
        zc_text_printf(out, ",\n    \"activations\": %llu", (unsigned long long)forecast->activations);
    zc_text_printf(out, "\n  },\n  \"traffic\": {\"gradients\": %llu, \"parameters\": %llu, \"between_nodes\": %llu, ",
                   (unsigned long long)forecast->traffic.gradients, (unsigned long long)forecast->traffic.parameters,
                   (unsigned long long)forecast->traffic.between_nodes);
    if (forecast->has_calls)
        zc_text_printf(out, "\"launches\": %llu, \"votes\": %llu", (unsigned long long)forecast->calls.launches,
                       (unsigned long long)forecast->calls.votes);
    else
        zc_text_printf(out, "\"launches\": null, \"votes\": null");
    zc_text_printf(out, "}%s", zc_text_string(&forecast->stages_json));
    for (zc_mesh_axis axis = ZC_AXIS_DATA; axis <= ZC_AXIS_PIPELINE; axis++)
        zc_text_printf(out, "%s\"%s\": %d", axis == ZC_AXIS_DATA ? ",\n  \"mesh\": {" : ", ", zc_mesh_axis_name(axis),
                       degree_of(forecast, axis));
    zc_text_printf(out, "}");
    if (forecast->limit)
        zc_text_printf(out, ",\n  \"fits\": %s", forecast->need <= forecast->limit ? "true" : "false");
    append_advice("advice", &forecast->advice, out);
    append_advice("precision_advice", &forecast->precision_advice, out);
    append_advice("mesh_advice", &forecast->mesh_advice, out);
    zc_text_printf(out, "\n}\n");
}
