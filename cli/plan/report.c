/* The answers come first, and then what they follow from. */
#include "cli/plan/report.h"

#include <stdio.h>
#include <string.h>

const char *const zc_kind_names[] = {"parameters", "gradients", "optimizer", "buffers"};
const char *const zc_tier_names[] = {"device", "host", "disk"};
const char *const zc_dialect_names[] = {"DeepSpeed", "FairScale", "TrustformeRS"};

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
    zc_text_printf(out, "\nConfig, read as %s's; --json has the remaining defaults\n",
                   zc_dialect_names[resolved->dialect]);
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

/* Three digits are more than an estimate has. */
static zc_label time_label(double seconds) {
    zc_label label;
    if (seconds < 0.9995)
        snprintf(label.text, sizeof label.text, "%.3g ms", 1000 * seconds);
    else
        snprintf(label.text, sizeof label.text, seconds < 100 ? "%.3g s" : "%.0f s", seconds);
    return label;
}

static void append_verdict(const zc_forecast *forecast, const zc_text *uncounted, zc_text *out) {
    if (uncounted->length)
        zc_text_printf(out, "Not counting %s, ", uncounted->data);
    zc_text_printf(out, "%s job ", uncounted->length ? "the" : "The");
    if (forecast->limit)
        zc_text_printf(out, "%s in %s a rank: it needs %s.\n",
                       forecast->need <= forecast->limit ? "fits" : "does not fit",
                       zc_bytes_label(forecast->limit).text, zc_bytes_label(forecast->need).text);
    else
        zc_text_printf(out, "needs %s a rank.\n", zc_bytes_label(forecast->need).text);
    double rate = forecast->time.tokens / forecast->time.seconds, unit = pow(10, floor(log10(rate)) - 2);
    if (zc_knows_step_time(forecast))
        zc_text_printf(out, "An estimate of its speed: %s a step, or %.12g tokens a second.\n",
                       time_label(forecast->time.seconds).text, round(rate / unit) * unit);
}

static void append_advice(const zc_forecast *forecast, const char *title, const zc_advice *advice, bool is_partial,
                          zc_text *out) {
    if (!advice->text.length)
        return;
    zc_text_printf(out, "%s%s: %s\n", title, is_partial ? ", with the same left out" : "", advice->text.data);
    if (advice->recomputes && !forecast->is_trainers)
        zc_text_printf(out,
                       "  --recompute stands for gradient checkpointing, or the config's " ZC_RECOMPUTE_KEY " of 1.\n");
    if (advice->tiles)
        zc_text_printf(out, "  --tile stands for zerocast.tile(model) in the script.\n");
    if (zc_knows_step_time(forecast) && advice->seconds)
        zc_text_printf(out, "  A step then takes an estimated %s.\n", time_label(advice->seconds).text);
}

static void append_answers(const zc_forecast *forecast, zc_text *out) {
    zc_text uncounted = {0};
    zc_forecast_append_uncounted(forecast, &uncounted);
    append_verdict(forecast, &uncounted, out);
    append_advice(forecast, "The cheapest change", &forecast->advice, uncounted.length, out);
    append_advice(forecast, "Or less precise state", &forecast->precision_advice, uncounted.length, out);
    append_advice(forecast, "A mesh with less traffic", &forecast->mesh_advice, uncounted.length, out);
    zc_text_free(&uncounted);
    if (!zc_counts_activations(forecast))
        zc_text_printf(out, "Give --seq-len to count activations, and %sto estimate the speed.\n",
                       forecast->hardware->is_given ? "" : "--gpu too ");
    else if (!forecast->hardware->is_given)
        zc_text_printf(out, "Give --gpu to estimate the speed.\n");
    if (!forecast->limit)
        zc_text_printf(out, "Give --gpu or --memory to compare that with a limit.\n");
}

static void append_model(const zc_forecast *forecast, zc_text *out) {
    const zc_sized_model *sized = forecast->sized;
    zc_text_printf(out, "\nModel %s: %zu parameters", sized->shape.name, sized->parameters);
    if (sized->stored == sized->parameters)
        zc_text_printf(out, ", as its weights have. Its config.json gives a plain decoder of %zu",
                       sized->parameters - (size_t)sized->transformer.rest);
    else if (sized->caveat)
        zc_text_printf(out, ", %s", sized->caveat);
    if (sized->stored && sized->stored < sized->parameters)
        zc_text_printf(out, "; its weights have only %zu", sized->stored);
    if (!sized->transformer.vocabulary && zc_counts_activations(forecast))
        zc_text_printf(out, ", with a --vocab of %lld", (long long)forecast->script.vocabulary);
    zc_text_printf(out, "\n");
    if (*sized->other_parts && !sized->stored)
        zc_text_printf(out, "That leaves out its %s, which only unquantised safetensors in the folder would give.\n",
                       sized->other_parts);
    if (sized->is_stored_quantised && !sized->is_quantised)
        zc_text_printf(out, "Its quantization_config is not applied; --qlora plans for 4 bits.\n");
}

static void append_mesh(const zc_forecast *forecast, zc_text *out) {
    static const zc_mesh_axis factors[] = {ZC_AXIS_PIPELINE, ZC_AXIS_SEQUENCE, ZC_AXIS_TENSOR};
    int experts = zc_degree_of(forecast, ZC_AXIS_EXPERT);
    if (experts * zc_degree_of(forecast, ZC_AXIS_SEQUENCE) * zc_degree_of(forecast, ZC_AXIS_TENSOR) == 1)
        return;
    zc_text_printf(out, "The mesh: %d data", zc_degree_of(forecast, ZC_AXIS_DATA));
    for (size_t i = 0; i < ZC_COUNT_OF(factors); i++)
        if (zc_degree_of(forecast, factors[i]) > 1)
            zc_text_printf(out, " x %d %s", zc_degree_of(forecast, factors[i]), zc_mesh_axis_name(factors[i]));
    if (experts > 1)
        zc_text_printf(out, ", in expert groups of %d%s", experts,
                       forecast->sized->is_described ? "" : ", which count only for a --model with a config.json");
    zc_text_printf(out, ".%s\n",
                   zc_counts_activations(forecast) ? "" : " The activations that its groups exchange are not counted.");
}

static void append_job(const zc_forecast *forecast, zc_text *out) {
    const zc_settings *settings = &forecast->resolved->settings;
    int ranks = forecast->resolved->job.ranks;
    zc_text_printf(out, "%d rank%s, ", ranks, ranks > 1 ? "s" : "");
    if (forecast->hardware->name)
        zc_text_printf(out, "each with its own %s", forecast->hardware->name);
    else
        zc_text_printf(out, "%s",
                       forecast->on_cpus ? forecast->node_size ? "on CPUs" : "on the CPUs of one node"
                                         : "each with a device of its own");
    if (forecast->node_size)
        zc_text_printf(out, ", %d to a node", forecast->node_size);
    zc_text_printf(out, ", at ZeRO stage %d in %s\n", (int)settings->zero_stage,
                   settings->dtype == ZC_F32    ? "fp32"
                   : settings->dtype == ZC_BF16 ? "bf16"
                                                : "fp16");
    zc_text_printf(out, "A step has %lld micro-batch%s of %lld sample%s", (long long)settings->accumulation,
                   settings->accumulation > 1 ? "es" : "", (long long)settings->micro_batch,
                   settings->micro_batch > 1 ? "s" : "");
    if (zc_counts_activations(forecast))
        zc_text_printf(out, " x %lld tokens", (long long)forecast->script.sequence);
    zc_text_printf(out, "\n");
    append_mesh(forecast, out);
}

static void append_memory(const zc_forecast *forecast, zc_text *out) {
    const zc_footprint *footprint = &forecast->footprint;
    uint64_t total[ZC_TIER_COUNT] = {forecast->activations.peak};
    zc_text_printf(out, "\n%-20s%6s%12s%12s\n", forecast->stages.length ? "The fullest holds" : "Each rank holds",
                   zc_tier_names[0], zc_tier_names[1], zc_tier_names[2]);
    for (int kind = 0; kind < ZC_KIND_COUNT; kind++)
        append_row(zc_kind_names[kind], footprint->bytes[kind], out);
    if (forecast->script.has_reference)
        append_row("reference", forecast->reference, out);
    if (zc_counts_activations(forecast))
        append_row("activations", total, out);
    for (int tier = 0; tier < ZC_TIER_COUNT; tier++)
        total[tier] += footprint->by_tier[tier] + forecast->reference[tier];
    append_row("total", total, out);
    if (forecast->all_kept != forecast->all_recomputed)
        zc_text_printf(out, "Activations take %s without recomputation, and %s with it.\n",
                       zc_bytes_label(forecast->all_kept).text, zc_bytes_label(forecast->all_recomputed).text);
    if (forecast->activations.loss)
        zc_text_printf(out, "The logits and the loss take %s of the activations.\n",
                       zc_bytes_label(forecast->activations.loss).text);
    if (footprint->images)
        zc_text_printf(out, "The copies for recovery take %s of the buffers.\n",
                       zc_bytes_label(footprint->images).text);
    if (footprint->saved)
        zc_text_printf(out, "Sharding saves a rank %s.\n", zc_bytes_label(footprint->saved).text);
}

static void append_traffic(const zc_forecast *forecast, zc_text *out) {
    const zc_traffic *traffic = &forecast->traffic;
    const zc_exchanges *mesh = &forecast->exchanges;
    const uint64_t by_axis[] = {[ZC_AXIS_SEQUENCE] = mesh->sequence,
                                [ZC_AXIS_EXPERT] = mesh->expert,
                                [ZC_AXIS_TENSOR] = mesh->tensor,
                                [ZC_AXIS_PIPELINE] = traffic->activations};
    zc_text_printf(out, "\nTraffic a step: a rank receives %s of gradients and %s of parameters.\n",
                   zc_bytes_label(traffic->gradients).text, zc_bytes_label(traffic->parameters).text);
    for (zc_mesh_axis axis = ZC_AXIS_SEQUENCE; axis <= ZC_AXIS_PIPELINE; axis++)
        if (by_axis[axis])
            zc_text_printf(out, "From its %s group it receives %s of activations.\n", zc_mesh_axis_name(axis),
                           zc_bytes_label(by_axis[axis]).text);
    if (forecast->node_size)
        zc_text_printf(out, "From other nodes it receives %s.\n",
                       zc_bytes_label(traffic->between_nodes + mesh->between_nodes).text);
    if (traffic->images)
        zc_text_printf(out, "For recovery it receives %s more, from another node.\n",
                       zc_bytes_label(traffic->images).text);
}

static void append_step(const zc_forecast *forecast, zc_text *out) {
    const zc_step_time *time = &forecast->time;
    zc_text_printf(out, "\nThe estimated step: %s of arithmetic, %s for traffic, ", time_label(time->compute).text,
                   time_label(time->traffic).text);
    if (time->idle > 0)
        zc_text_printf(out, "%s idle, ", time_label(time->idle).text);
    zc_text_printf(out, "and %s for the update.\nIt assumes", time_label(time->update).text);
    for (zc_rate rate = 0; rate < ZC_RATE_COUNT; rate++)
        if (time->uses[rate])
            zc_text_printf(out, " %s %g", zc_rate_flags[rate], forecast->hardware->rates[rate]);
    zc_text_printf(out, "\n");
}

void zc_forecast_append_text(const zc_forecast *forecast, bool with_keys, zc_text *out) {
    append_answers(forecast, out);
    append_model(forecast, out);
    append_job(forecast, out);
    append_memory(forecast, out);
    append_traffic(forecast, out);
    if (zc_knows_step_time(forecast))
        append_step(forecast, out);
    zc_text_printf(out, "%s", zc_text_string(&forecast->stages));
    if (with_keys)
        append_config(forecast->resolved, out);
}
