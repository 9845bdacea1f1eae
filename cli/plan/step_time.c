#include "cli/plan/step_time.h"

/* A product takes two operations for each weight and token. Backward has one to the inputs and one to the weights. */
static double count_operations(const zc_step_work *step) {
    const zc_micro_batch *b = step->batch;
    const zc_transformer *t = &b->t;
    double layers = (double)t->layers, chosen = t->experts ? (double)t->experts_per_token : 1;
    double mlps = 2 * layers * (chosen * zc_mlp_elements(t, t->inner) + zc_mlp_elements(t, t->shared_inner));
    double projections = 2 * layers * zc_attention_elements(t);
    /* A count has no head of its own beside the layers, only what they leave over. */
    double head = 2 * (double)(b->is_counted ? t->rest : t->vocabulary * t->width);
    /* Two products with the tokens before it, which are half of the sequence on average. */
    double scores = 2 * layers * (double)b->script.sequence * (double)(t->heads * t->head_size);
    double matrices = mlps + projections + head, forward = matrices + scores;
    double backward = (b->lora_rank ? 1 : 2) * matrices + 2 * scores;
    double again = step->recomputed * (forward - head) + zc_tiles_mlps(b) * mlps + (b->script.tile ? head : 0);
    double each = (1 + b->script.has_reference) * forward + (b->trains ? backward + again : 0);
    return each * b->tokens / (double)b->degrees.tensor;
}

static double seconds_at(const zc_hardware *hardware, zc_rate rate, double bytes, zc_step_time *time) {
    time->uses[rate] |= bytes > 0;
    return bytes / (1e9 * hardware->rates[rate]);
}

/* The links within a node and the NICs work side by side. */
static double on_links(const zc_hardware *hardware, double bytes, uint64_t between_nodes, zc_step_time *time) {
    return fmax(seconds_at(hardware, ZC_RATE_LINK, bytes - (double)between_nodes, time),
                seconds_at(hardware, ZC_RATE_NIC, (double)between_nodes, time));
}

/* The longest that offloaded weights, for each pass, and gradients take on their way. */
static double swapping(const zc_step_work *step, const zc_hardware *hardware, zc_step_time *time) {
    const zc_footprint *held = step->footprint;
    double by_tier[ZC_TIER_COUNT];
    for (int tier = ZC_TIER_HOST; tier < ZC_TIER_COUNT; tier++)
        by_tier[tier] = (double)step->plan->settings->accumulation *
                        ((1 + step->batch->trains) * (double)held->bytes[ZC_KIND_PARAMETERS][tier] +
                         (double)held->bytes[ZC_KIND_GRADIENTS][tier] + (double)step->reference[tier]);
    return fmax(seconds_at(hardware, ZC_RATE_PCIE, by_tier[ZC_TIER_HOST] + by_tier[ZC_TIER_DISK], time),
                seconds_at(hardware, ZC_RATE_DISK, by_tier[ZC_TIER_DISK], time));
}

/* It reads the gradients, and reads and writes the optimizer's state, wherever those are. */
static double update(const zc_step_work *step, const zc_hardware *hardware, zc_step_time *time) {
    static const zc_rate rates[ZC_TIER_COUNT] = {ZC_RATE_HBM, ZC_RATE_DRAM, ZC_RATE_DISK};
    const zc_footprint *held = step->footprint;
    double seconds = 0;
    for (int tier = 0; tier < ZC_TIER_COUNT; tier++)
        seconds += seconds_at(
            hardware, rates[tier],
            2 * (double)held->bytes[ZC_KIND_OPTIMIZER][tier] + (double)held->bytes[ZC_KIND_GRADIENTS][tier], time);
    return seconds;
}

zc_step_time zc_estimate_step(const zc_step_work *step, const zc_hardware *hardware) {
    const zc_micro_batch *batch = step->batch;
    const zc_plan *plan = step->plan;
    const zc_settings *settings = plan->settings;
    const zc_traffic *traffic = &step->traffic;
    const zc_exchanges *mesh = &step->exchanges;
    const double *rates = hardware->rates;
    zc_step_time time = {.uses = {[ZC_RATE_TFLOPS] = true, [ZC_RATE_MFU] = true}};
    time.tokens = batch->samples * (double)batch->script.sequence * (double)settings->accumulation * plan->replicas;
    time.compute = count_operations(step) * (double)settings->accumulation / plan->pipeline.stages /
                   (1e12 * rates[ZC_RATE_TFLOPS] * rates[ZC_RATE_MFU] / 100);

    double bytes = (double)traffic->gradients + (double)traffic->parameters + (double)traffic->activations;
    double links = on_links(hardware, bytes, traffic->between_nodes, &time);
    /* Below stage 3, the weights are gathered after the update, and the next forward waits for them. */
    double after_update = settings->zero_stage < 3 && bytes > 0 ? links * (double)traffic->parameters / bytes : 0;
    double beside = fmax(links - after_update, swapping(step, hardware, &time));
    double in_layers = on_links(hardware, (double)mesh->tensor + (double)mesh->sequence + (double)mesh->expert,
                                mesh->between_nodes, &time);
    /* Even hidden traffic is read from one GPU's memory and written to another's, which the arithmetic needs too. */
    double in_memory = seconds_at(hardware, ZC_RATE_HBM, 2 * bytes, &time);
    time.traffic = fmax(in_memory, beside - time.compute) + after_update + in_layers;
    time.idle = step->idle_share * (time.compute + in_layers);
    time.update = update(step, hardware, &time);
    time.seconds = time.compute + time.traffic + time.idle + time.update;
    return time;
}
