#include "cli/plan/transformer.h"

#include <stdio.h>
#include <string.h>

#include "base/numbers.h"
#include "base/text.h"
#include "plan/model.h"

enum { LARGE_MODULE = 1 << 20 };
/* A quantised matrix has 4 bits for each weight, and an fp32 scale for each 64. That is so many 16-bit elements. */
enum { QUANTISED_BLOCK = 64, QUANTISED_ELEMENTS = 18 };

static const char layer_prefix[] = "layers.";

typedef struct builder {
    const zc_transformer *t;
    zc_declaring how;
    zc_model *model;
} builder;

/* How a matrix is cut: not at all, by its outputs or its inputs on the tensor axis, or with its expert. */
typedef enum cut { WHOLE, BY_OUTPUTS, BY_INPUTS, WITH_EXPERT } cut;

static zc_status add_spec(const builder *b, zc_tensor_spec spec) {
    char name[32];
    snprintf(name, sizeof name, "%d", b->model->tensor_count);
    spec.size = sizeof spec, spec.name = name, spec.unit = b->model->unit_count - 1;
    spec.dims = spec.shape[1] == 1 && !spec.axis_dim ? 1 : 2;
    return spec.shape[0] && spec.shape[1] ? zc_model_add_tensor(b->model, &spec, NULL) : ZC_OK;
}

static zc_tensor_spec matrix(const builder *b, int64_t inputs, int64_t outputs, cut how) {
    zc_tensor_spec spec = {.shape = {outputs, inputs}, .frozen = b->how.lora_rank, .axis_dim = how == BY_INPUTS};
    spec.axis = how == WHOLE ? ZC_AXIS_NONE : how == WITH_EXPERT ? ZC_AXIS_EXPERT : ZC_AXIS_TENSOR;
    spec.shape[spec.axis_dim] /= spec.axis == ZC_AXIS_TENSOR ? b->how.degrees.tensor : 1;
    return spec;
}

static zc_status add(const builder *b, int64_t inputs, int64_t outputs, cut how) {
    return add_spec(b, matrix(b, inputs, outputs, how));
}

static zc_status add_norm(const builder *b) {
    ZC_TRY(add(b, 1, b->t->width, WHOLE));
    return add(b, b->t->biased, b->t->width, WHOLE);
}

static zc_status add_linear(const builder *b, int64_t inputs, int64_t outputs, bool biased, cut how) {
    zc_tensor_spec weight = matrix(b, inputs, outputs, how);
    zc_tensor_spec adapters[] = {matrix(b, inputs, b->how.lora_rank, how == BY_OUTPUTS ? WHOLE : how),
                                 matrix(b, b->how.lora_rank, outputs, how == BY_INPUTS ? WHOLE : how)};
    if (b->how.is_quantised) {
        weight.shape[0] = (weight.shape[0] * weight.shape[1] + QUANTISED_BLOCK - 1) / QUANTISED_BLOCK;
        weight.shape[1] = QUANTISED_ELEMENTS;
        weight.has_dtype = true, weight.dtype = ZC_BF16;
    }
    ZC_TRY(add_spec(b, weight));
    for (size_t i = 0; i < ZC_COUNT_OF(adapters); i++) {
        adapters[i].frozen = false;
        ZC_TRY(add_spec(b, adapters[i]));
    }
    return add(b, biased, outputs, how == BY_INPUTS ? WHOLE : how);
}

static zc_status add_mlp(const builder *b, int64_t inner, bool is_dealt) {
    const zc_transformer *t = b->t;
    for (int i = 0; i <= t->gated; i++)
        ZC_TRY(add_linear(b, t->width, inner, t->biased, is_dealt ? WITH_EXPERT : BY_OUTPUTS));
    return add_linear(b, inner, t->width, t->biased, is_dealt ? WITH_EXPERT : BY_INPUTS);
}

static zc_status add_layer(const builder *b, int64_t layer) {
    const zc_transformer *t = b->t;
    bool are_dealt = t->experts && b->how.degrees.expert > 1;
    char name[32];
    snprintf(name, sizeof name, "%s%lld", layer_prefix, (long long)layer);
    ZC_TRY(zc_model_add_unit(b->model, name, NULL));
    ZC_TRY(add_linear(b, t->width, t->heads * t->head_size, t->attention_biased, BY_OUTPUTS));
    for (int i = 0; i < 2; i++)
        ZC_TRY(add_linear(b, t->width, t->kv_heads * t->head_size, t->attention_biased, BY_OUTPUTS));
    ZC_TRY(add_linear(b, t->heads * t->head_size, t->width, t->biased, BY_INPUTS));
    ZC_TRY(add(b, t->width, t->experts, WHOLE));
    for (int64_t expert = 0; expert < t->experts / b->how.degrees.expert + !t->experts; expert++)
        ZC_TRY(add_mlp(b, t->inner, are_dealt));
    ZC_TRY(t->shared_inner ? add_mlp(b, t->shared_inner, false) : ZC_OK);
    for (int i = 0; i < 2 * t->norms_heads; i++)
        ZC_TRY(add(b, 1, t->head_size, WHOLE));
    for (int i = 0; i < 2 + 2 * t->norms_outputs; i++)
        ZC_TRY(add_norm(b));
    return ZC_OK;
}

static zc_status add_layers(const builder *b) {
    for (int64_t layer = 0; layer < b->t->layers; layer++)
        ZC_TRY(add_layer(b, layer));
    return ZC_OK;
}

static zc_status add_table(const builder *b, int64_t rows, bool is_split) {
    zc_tensor_spec spec =
        matrix(b, b->t->width, rows, is_split && rows % b->how.degrees.tensor == 0 ? BY_OUTPUTS : WHOLE);
    spec.update = ZC_UPDATE_ADAMW;
    return add_spec(b, spec);
}

/* The embedding, or the head. */
static zc_status add_vocabulary(const builder *b) {
    return add_table(b, b->t->vocabulary, true);
}

/* Tensors of no known shape, each no larger than an MLP's usual matrix. */
static zc_status add_elements(const builder *b, int64_t count, cut how) {
    int64_t width = b->t->width;
    ZC_TRY(add(b, 1, count % width, WHOLE));
    for (int64_t rows = count / width; rows > 0; rows -= 4 * width)
        ZC_TRY(add(b, width, rows < 4 * width ? rows : 4 * width, how));
    return ZC_OK;
}

/* What a folder stores beyond its decoder, in units of a usual layer's size. */
static zc_status add_other_parts(const builder *b) {
    int64_t most = (int64_t)zc_max((size_t)(12 * b->t->width * b->t->width), LARGE_MODULE);
    for (int64_t done = 0; done < b->t->rest; done += most) {
        char name[32];
        snprintf(name, sizeof name, "other.%lld", (long long)(done / most));
        ZC_TRY(zc_model_add_unit(b->model, name, NULL));
        ZC_TRY(add_elements(b, b->t->rest - done < most ? b->t->rest - done : most, WHOLE));
    }
    return ZC_OK;
}

static zc_status add_by_modules(const builder *b) {
    ZC_TRY(zc_model_add_unit(b->model, "embedding", NULL));
    ZC_TRY(add_vocabulary(b));
    ZC_TRY(add_table(b, b->t->positions, false));
    ZC_TRY(add_other_parts(b));
    ZC_TRY(add_layers(b));
    ZC_TRY(zc_model_add_unit(b->model, "head", NULL));
    ZC_TRY(add_norm(b));
    return b->t->tied ? zc_model_tie(b->model, "head", b->model->unit_count - 1, 0, NULL) : add_vocabulary(b);
}

/* As python/zerocast/units.py cuts it: a tied head is no tensor of its own, and its norm joins the embedding. */
static zc_status add_as_package(const builder *b) {
    const zc_transformer *t = b->t;
    bool positions_are_apart = t->vocabulary * t->width >= LARGE_MODULE && t->positions * t->width >= LARGE_MODULE;
    ZC_TRY(zc_model_add_unit(b->model, "embedding", NULL));
    ZC_TRY(add_vocabulary(b));
    ZC_TRY(add_table(b, positions_are_apart ? 0 : t->positions, false));
    ZC_TRY(t->tied ? add_norm(b) : ZC_OK);
    if (positions_are_apart) {
        ZC_TRY(zc_model_add_unit(b->model, "positions", NULL));
        ZC_TRY(add_table(b, t->positions, false));
    }
    ZC_TRY(add_other_parts(b));
    ZC_TRY(add_layers(b));
    if (t->tied)
        return ZC_OK;
    ZC_TRY(zc_model_add_unit(b->model, "head", NULL));
    ZC_TRY(add_norm(b));
    return add_vocabulary(b);
}

/* The layers, and one more unit for what they leave over. */
static zc_status add_counted(const builder *b) {
    ZC_TRY(add_layers(b));
    ZC_TRY(zc_model_add_unit(b->model, "rest", NULL));
    return add_elements(b, b->t->rest, b->t->layers ? WHOLE : BY_INPUTS);
}

static zc_status check_degree(const char *key, int64_t degree, int64_t count, const char *of) {
    int64_t below = degree < count ? degree : count, above = degree;
    if (count % degree == 0)
        return ZC_OK;
    while (count % below)
        below--;
    while (above < count && count % above)
        above++;
    char nearest[64];
    snprintf(nearest, sizeof nearest, above <= count ? "%lld and %lld do" : "%lld does", (long long)below,
             (long long)above);
    return ZC_FAIL(ZC_ERR_INPUT, "%s is %lld; it must divide the model's %lld %s, as %s", key, (long long)degree,
                   (long long)count, of, nearest);
}

zc_status zc_transformer_check(const zc_transformer *t, zc_degrees degrees) {
    ZC_TRY(check_degree("tensor_parallel.autotp_size", degrees.tensor, t->heads, "heads"));
    ZC_TRY(check_degree("tensor_parallel.autotp_size", degrees.tensor, t->kv_heads, "KV heads"));
    ZC_TRY(check_degree("sequence_parallel_size", degrees.sequence, t->heads / degrees.tensor, "heads on a rank"));
    return check_degree("expert_parallel.autoep_size", degrees.expert, t->experts, "experts");
}

zc_status zc_transformer_declare(const zc_transformer *t, zc_declaring how, zc_model **model) {
    ZC_TRY(zc_model_new(model));
    ZC_TRY(zc_model_promise(*model, ZC_PUTS_GRADIENTS | ZC_SPLITS_SEQUENCES)); /* as the package does */
    builder b = {t, how, *model};
    return !t->vocabulary ? add_counted(&b) : how.as_package ? add_as_package(&b) : add_by_modules(&b);
}

bool zc_transformer_is_layer(const zc_model *model, int unit) {
    return strncmp(model->unit_names[unit], layer_prefix, sizeof layer_prefix - 1) == 0;
}
