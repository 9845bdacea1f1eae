/* Each part *keeps* tensors from forward until backward, and needs *working* memory while its backward runs. The peak
 * is at the loss, in one of the layers, or at the embedding's gradient. Attention is fused, and keeps no scores.
 * `./dev bench plan` compares these counts with PyTorch's allocator. */
#include "cli/plan/activations.h"

#include "base/text.h"

enum { FP32 = 4, TOKEN_ID = 8 };

/* Bytes. */
typedef struct part {
    double kept, working;
} part;

static uint64_t as_bytes(double bytes) {
    return (uint64_t)fmin(ceil(bytes), 0x1p62);
}

static bool trains_weights(const zc_micro_batch *b) {
    return b->lora_rank == 0;
}

static double hidden_bytes(const zc_micro_batch *b) {
    return b->tokens * (double)b->t.width * b->item;
}

/* An RMS norm keeps its input in fp32, and for its gain's gradient the normalised values. */
static double norm_kept(const zc_micro_batch *b, double width) {
    return b->tokens * width * (b->t.gated ? FP32 + trains_weights(b) * b->item : b->item);
}

/* Its backward is a chain of element-wise steps in fp32. */
static double norm_working(const zc_micro_batch *b) {
    return b->t.gated ? 3 * FP32 * b->tokens * (double)b->t.width : hidden_bytes(b);
}

/* PyTorch makes a weight's gradient whole before the engine takes it, and a quantised weight whole to use it. */
static double weight_working(const zc_micro_batch *b, double elements) {
    return trains_weights(b) || b->is_quantised ? elements * b->item : 0;
}

/* Tiles add up a weight's gradient, in fp32. */
static double tile_sums(const zc_micro_batch *b, double elements) {
    return trains_weights(b) && zc_tiles_mlps(b) ? elements * FP32 : 0;
}

static part attention(const zc_micro_batch *b) {
    double queries = zc_query_width(b), keys = zc_key_width(b), row = b->tokens * b->item;
    double outputs = b->degrees.sequence > 1 ? 2 : 1; /* before and after the all-to-all */
    part its = {hidden_bytes(b) + row * ((1 + outputs) * queries + 2 * keys + 4 * b->lora_rank),
                row * (2 * queries + 2 * keys) + weight_working(b, queries * (double)b->t.width)};
    its.kept += b->tokens * FP32 * queries / (double)b->t.head_size; /* each head's log-sum-exp */
    its.kept += b->t.norms_heads ? norm_kept(b, queries + keys) : 0;
    return its;
}

/* For so many tokens, and without its input. */
static part dense_mlp(const zc_micro_batch *b, double tokens, double inner) {
    double row = tokens * b->item, tensors = b->t.activation_tensors + 1 + 2 * b->t.gated;
    return (part){row * (tensors * inner + (2 + b->t.gated) * b->lora_rank),
                  row * 2 * inner + weight_working(b, inner * (double)b->t.width)};
}

/* If the router is even. Each token is copied for each of its experts, and so is their output. */
static part experts(const zc_micro_batch *b, double tokens) {
    const zc_transformer *t = &b->t;
    double tensor = (double)b->degrees.tensor, rows = tokens * (double)t->experts_per_token;
    double inner = (double)t->inner / (b->degrees.expert > 1 ? 1 : tensor);
    rows /= b->degrees.expert > 1 ? tensor : 1;
    part routed = dense_mlp(b, rows, inner), shared = dense_mlp(b, tokens, (double)t->shared_inner / tensor);
    double stacked = (double)t->experts / (double)b->degrees.expert * (1 + t->gated) * inner * (double)t->width;
    return (part){routed.kept + shared.kept + 2 * rows * (double)t->width * b->item,
                  routed.working + weight_working(b, stacked)};
}

static part mlp(const zc_micro_batch *b) {
    const zc_transformer *t = &b->t;
    double tokens = zc_tiles_mlps(b) ? (double)b->script.tile : b->tokens, tensor = (double)b->degrees.tensor;
    part its = t->experts ? experts(b, tokens) : dense_mlp(b, tokens, (double)t->inner / tensor);
    if (zc_tiles_mlps(b)) {
        double elements = zc_mlp_elements(t, t->inner) * fmax(1, (double)t->experts) /
                          (b->degrees.expert > 1 ? (double)b->degrees.expert : tensor);
        its = (part){0, its.kept + its.working + tile_sums(b, elements) + hidden_bytes(b)};
    }
    its.kept += hidden_bytes(b) + b->tokens * FP32 * (double)t->experts;
    return its;
}

/* Dropout keeps a byte for each value. */
static double dropout_kept(const zc_micro_batch *b) {
    return b->t.has_dropout * b->tokens * (double)b->t.width;
}

static part layer(const zc_micro_batch *b) {
    part first = attention(b), second = mlp(b);
    double around = (1 + b->t.norms_outputs) * norm_kept(b, (double)b->t.width) + dropout_kept(b);
    /* The MLP's tensors are gone by the time that backward reaches what comes before it. */
    double working = fmax(second.working, fmax(first.working, norm_working(b)) - second.kept);
    return (part){first.kept + second.kept + 2 * around, hidden_bytes(b) + working};
}

static double table_elements(const zc_micro_batch *b) {
    return (double)b->t.vocabulary * (double)b->t.width / (double)b->degrees.tensor;
}

static double logit_count(const zc_micro_batch *b, double tokens) {
    return tokens * (double)b->t.vocabulary / (double)b->degrees.tensor;
}

/* The loss keeps its log-probabilities in fp32, and its backward has two gradients of that size. A tensor group's
 * loss makes one, and casts it. */
static part loss(const zc_micro_batch *b) {
    double logits = logit_count(b, b->script.tile ? fmin(b->tokens, (double)b->script.tile) : b->tokens);
    double kept = logits * (FP32 + b->t.caps_logits * b->item),
           gradient = trains_weights(b) * table_elements(b) * b->item;
    double second = b->degrees.tensor == 1 ? FP32 : b->item < FP32 ? b->item : 0;
    double peak = fmax(kept + (FP32 + second) * logits, logits * b->item + gradient + hidden_bytes(b));
    kept = b->script.tile ? 0 : kept;
    return (part){kept, peak - kept + tile_sums(b, table_elements(b))};
}

static double head_kept(const zc_micro_batch *b) {
    bool keeps_input = trains_weights(b) || b->script.tile;
    return norm_kept(b, (double)b->t.width) + keeps_input * hidden_bytes(b) + loss(b).kept + b->tokens * TOKEN_ID;
}

/* Forward alone, which tiles no loss: the logits, their copy in fp32 and the log-probabilities; or one layer. */
static zc_activations without_gradients(const zc_micro_batch *b) {
    double logits = logit_count(b, b->tokens) * (b->item + (b->item < FP32 ? FP32 : 0) + FP32);
    return (zc_activations){as_bytes(hidden_bytes(b) + fmax(logits, fmax(attention(b).kept, mlp(b).kept))),
                            as_bytes(logits)};
}

/* Beside its input, which the plan counts apart. A 16-bit RMS norm lets go of that, but a pipeline does not. */
static double kept_beside_input(const zc_micro_batch *b) {
    return layer(b).kept - (b->t.gated && b->item < FP32 ? 0 : hidden_bytes(b));
}

zc_status zc_describe_activations(const zc_micro_batch *b, zc_model *model) {
    for (int unit = 0; unit < model->unit_count; unit++) {
        bool is_layer = zc_transformer_is_layer(model, unit), is_head = unit == model->unit_count - 1;
        double kept = !b->trains ? 0 : is_layer ? kept_beside_input(b) : is_head ? head_kept(b) : 0;
        zc_layer_spec spec = {sizeof spec, .input_bytes = as_bytes(hidden_bytes(b) / b->samples),
                              .kept_bytes = as_bytes(kept / b->samples)};
        if (spec.kept_bytes > ZC_MAX_ELEMENTS)
            return ZC_FAIL(ZC_ERR_INPUT, "--seq-len is %lld, at which one layer of this model keeps over %s a sample",
                           (long long)b->script.sequence, zc_bytes_label(ZC_MAX_ELEMENTS).text);
        if (is_layer || model->layered)
            ZC_TRY(zc_model_describe_layer(model, unit, &spec));
    }
    return ZC_OK;
}

static double peak_without_pipeline(const zc_micro_batch *b, const zc_plan *plan) {
    part each = layer(b);
    double table = trains_weights(b) * table_elements(b) * b->item;
    double waiting = b->t.tied * table; /* the head's gradient, for the embedding's */
    double kept = dropout_kept(b), peak = hidden_bytes(b) + table + 2 * waiting;
    for (int unit = 0; unit < plan->model->unit_count; unit++) {
        if (!zc_transformer_is_layer(plan->model, unit))
            continue;
        bool is_recomputed = plan->pipeline.layers[unit].run_start != ZC_NOT_RECOMPUTED;
        double whole = is_recomputed ? hidden_bytes(b) + kept_beside_input(b) : each.kept;
        peak = fmax(peak, kept + whole + each.working + waiting);
        kept += !is_recomputed ? whole : plan->pipeline.offloads_inputs ? 0 : hidden_bytes(b);
    }
    return fmax(peak, kept + head_kept(b) + loss(b).working);
}

/* Autocast keeps a 16-bit copy of each matrix. The activations count as fp32 meanwhile, which errs on the safe side. */
static double cast_weights(const zc_micro_batch *b, int stages) {
    const zc_transformer *t = &b->t;
    double mlps = zc_mlp_elements(t, t->inner) * fmax(1, (double)t->experts / (double)b->degrees.expert);
    double layers = (double)t->layers * (zc_attention_elements(t) + mlps) / (double)b->degrees.tensor;
    return b->script.autocasts ? 2 * (layers / stages + table_elements(b)) : 0;
}

zc_activations zc_count_activations(const zc_micro_batch *b, const zc_plan *plan, int stage, uint64_t held) {
    const zc_pipeline *pipeline = &plan->pipeline;
    bool has_head = zc_pipeline_stage(pipeline, pipeline->layer_count - 1) == stage;
    zc_activations forward = without_gradients(b);
    if (!has_head)
        forward = (zc_activations){as_bytes(hidden_bytes(b) + fmax(attention(b).kept, mlp(b).kept))};
    if (!b->trains)
        return (zc_activations){as_bytes((double)forward.peak + (double)held + cast_weights(b, pipeline->stages)),
                                forward.loss};
    part last = has_head ? loss(b) : (part){0};
    double peak =
        plan->model->layered ? (double)held + fmax(layer(b).working, last.working) : peak_without_pipeline(b, plan);
    peak = fmax(peak, b->script.has_reference ? (double)forward.peak : 0);
    return (zc_activations){as_bytes(peak + cast_weights(b, pipeline->stages)), as_bytes(last.kept + last.working)};
}
