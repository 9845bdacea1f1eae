#include "cli/plan/models.h"

#include <ctype.h>
#include <limits.h>
#include <math.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>

#include "conf/keys.h"
#include "conf/value.h"
#include "plan/model.h"

enum { WIDTH_PER_LAYER = 128, MOST_LAYERS = 4096, MOST_EXPERTS = 1024, LARGEST_EXTENT = 1 << 24 };
enum { PACKAGE_PROMISES = ZC_PUTS_GRADIENTS, LARGE_MODULE = 1 << 20 };

typedef struct transformer {
    int64_t layers, width, inner, queries, keys, vocabulary, positions, experts;
    bool gated, biased, attention_biased, tied;
} transformer;

static zc_status add(zc_model *model, int64_t rows, int64_t columns) {
    char name[32];
    snprintf(name, sizeof name, "%d", model->tensor_count);
    zc_tensor_spec spec = {
        .size = sizeof spec, .name = name, .unit = model->unit_count - 1, .dims = 2, .shape = {rows, columns}};
    return rows && columns ? zc_model_add_tensor(model, &spec, NULL) : ZC_OK;
}

static zc_status add_linear(zc_model *model, int64_t inputs, int64_t outputs, bool biased) {
    ZC_TRY(add(model, inputs, outputs));
    return add(model, biased, outputs);
}

static zc_status add_layer(zc_model *model, const transformer *t, int64_t layer) {
    char name[32];
    snprintf(name, sizeof name, "layers.%lld", (long long)layer);
    ZC_TRY(zc_model_add_unit(model, name, NULL));
    ZC_TRY(add_linear(model, t->width, t->queries, t->attention_biased));
    for (int i = 0; i < 2; i++)
        ZC_TRY(add_linear(model, t->width, t->keys, t->attention_biased));
    ZC_TRY(add_linear(model, t->queries, t->width, t->biased));
    ZC_TRY(add(model, t->width, t->experts));
    for (int64_t expert = 0; expert < t->experts + !t->experts; expert++) {
        for (int i = 0; i <= t->gated; i++)
            ZC_TRY(add_linear(model, t->width, t->inner, t->biased));
        ZC_TRY(add_linear(model, t->inner, t->width, t->biased));
    }
    for (int i = 0; i < 2; i++)
        ZC_TRY(add_linear(model, 1, t->width, t->biased));
    return ZC_OK;
}

static zc_status add_transformer(zc_model *model, const transformer *t) {
    ZC_TRY(zc_model_add_unit(model, "embedding", NULL));
    ZC_TRY(add(model, t->vocabulary, t->width));
    ZC_TRY(add(model, t->positions, t->width));
    for (int64_t layer = 0; layer < t->layers; layer++)
        ZC_TRY(add_layer(model, t, layer));
    ZC_TRY(zc_model_add_unit(model, "head", NULL));
    ZC_TRY(add_linear(model, 1, t->width, t->biased));
    return t->tied ? zc_model_tie(model, "head", model->unit_count - 1, 0, NULL) : add(model, t->vocabulary, t->width);
}

/* As python/zerocast/units.py cuts it: a tied head is no tensor of its own, and its norm joins the embedding. */
static zc_status add_transformer_as_package(zc_model *model, const transformer *t) {
    bool positions_are_apart = t->vocabulary * t->width >= LARGE_MODULE && t->positions * t->width >= LARGE_MODULE;
    ZC_TRY(zc_model_promise(model, PACKAGE_PROMISES));
    ZC_TRY(zc_model_add_unit(model, "embedding", NULL));
    ZC_TRY(add(model, t->vocabulary, t->width));
    ZC_TRY(add(model, positions_are_apart ? 0 : t->positions, t->width));
    ZC_TRY(t->tied ? add_linear(model, 1, t->width, t->biased) : ZC_OK);
    if (positions_are_apart) {
        ZC_TRY(zc_model_add_unit(model, "positions", NULL));
        ZC_TRY(add(model, t->positions, t->width));
    }
    for (int64_t layer = 0; layer < t->layers; layer++)
        ZC_TRY(add_layer(model, t, layer));
    if (t->tied)
        return ZC_OK;
    ZC_TRY(zc_model_add_unit(model, "head", NULL));
    ZC_TRY(add_linear(model, 1, t->width, t->biased));
    return add(model, t->vocabulary, t->width);
}

/* Blocks of the usual proportions, and one more unit for what they leave over. */
static zc_status size_count(const char *name, zc_sized_model *sized) {
    static const char units[] = "KMBT";
    char *end;
    double count = zc_parse_number(name, &end);
    const char *unit = *end ? strchr(units, toupper((unsigned char)*end)) : NULL;
    count = round(count * (unit ? pow(1000, (double)(unit - units + 1)) : 1));
    if (end[unit != NULL] || !(count >= 1 && count <= (double)ZC_MAX_ELEMENTS))
        return ZC_FAIL(ZC_ERR_INPUT, "--model \"%.80s\" is no count such as 350M or 70B, from 1 to %llu", name,
                       ZC_MAX_ELEMENTS);
    int64_t width = WIDTH_PER_LAYER * (int64_t)fmax(1, round(cbrt(count * WIDTH_PER_LAYER / 12) / WIDTH_PER_LAYER));
    transformer t = {.width = width, .inner = 4 * width, .queries = width, .keys = width};
    int64_t block = 12 * width * width + 2 * width;
    for (int64_t layer = 0; layer < (int64_t)count / block; layer++)
        ZC_TRY(add_layer(sized->model, &t, layer));
    ZC_TRY(zc_model_add_unit(sized->model, "rest", NULL));
    ZC_TRY(add(sized->model, (int64_t)count % block % width, 1));
    for (int64_t rows = (int64_t)count % block / width; rows > 0; rows -= 4 * width)
        ZC_TRY(add(sized->model, rows < 4 * width ? rows : 4 * width, width));
    sized->shape.width = (int)width;
    sized->caveat = "taken as a transformer of the usual proportions";
    return ZC_OK;
}

/* The first of the names, separated by spaces, that has a number from 1 to `most`; else `otherwise`. */
static int64_t number_in(const zc_value *config, const char *names, int64_t most, int64_t otherwise) {
    for (size_t length; *names; names += length + (names[length] == ' ')) {
        char name[64];
        length = strcspn(names, " ");
        snprintf(name, sizeof name, "%.*s", (int)length, names);
        const zc_value *value = zc_value_find(config, name);
        if (value && value->number >= 1 && value->number <= (double)most)
            return (int64_t)value->number;
    }
    return otherwise;
}

static bool is_one_of(const char *type, const char *names) {
    return zc_key_choice(&(zc_key){.words = names}, type) >= 0;
}

static zc_status size_config(const char *path, const zc_value *config, zc_sized_model *sized) {
    if (zc_value_find(zc_value_find(config, "text_config"), "hidden_size"))
        config = zc_value_find(config, "text_config");
    const zc_value *named = zc_value_find(config, "model_type"), *tied = zc_value_find(config, "tie_word_embeddings");
    const char *type = named && named->text ? named->text : "";
    transformer t = {.layers = number_in(config, "num_hidden_layers n_layer n_layers num_layers", MOST_LAYERS, 0),
                     .width = number_in(config, "hidden_size n_embd d_model", LARGEST_EXTENT, 0),
                     .vocabulary = number_in(config, "vocab_size", LARGEST_EXTENT, 0),
                     .experts = number_in(config, "num_local_experts num_experts n_routed_experts", MOST_EXPERTS, 0),
                     .gated = zc_value_find(config, "rms_norm_eps") || is_one_of(type, "llama|mistral|mixtral|qwen2")};
    if (!t.layers || !t.width || !t.vocabulary)
        return ZC_FAIL(ZC_ERR_INPUT,
                       "%s must give num_hidden_layers (up to %d), hidden_size and vocab_size (up to %d); or give "
                       "--model a parameter count",
                       path, MOST_LAYERS, LARGEST_EXTENT);
    int64_t heads = number_in(config, "num_attention_heads n_head", t.width, 1);
    int64_t head = number_in(config, "head_dim", LARGEST_EXTENT, t.width / heads);
    t.queries = heads * head;
    t.keys = number_in(config, "num_key_value_heads", heads, heads) * head;
    t.inner = number_in(config, "moe_intermediate_size intermediate_size n_inner ffn_dim", LARGEST_EXTENT, 4 * t.width);
    t.biased = !t.gated;
    t.attention_biased = t.biased || is_one_of(type, "qwen2") || number_in(config, "attention_bias", 1, 0);
    t.tied = tied ? tied->number != 0 : !is_one_of(type, "llama|mistral|mixtral|qwen2|qwen3");
    if (is_one_of(type, "gpt2|opt|bert|roberta"))
        t.positions = number_in(config, "n_positions max_position_embeddings", LARGEST_EXTENT, 0);
    sized->shape.width = (int)t.width;
    if (!is_one_of(type, "gpt2|llama|mistral|mixtral|qwen2"))
        sized->caveat = "estimated, as a plain decoder of the sizes in its config.json";
    ZC_TRY(add_transformer(sized->model, &t));
    sized->package = t.tied ? ZC_CALLER_PACKAGE_TIED : ZC_CALLER_PACKAGE;
    ZC_TRY(zc_model_new(&sized->in_package));
    return add_transformer_as_package(sized->in_package, &t);
}

zc_status zc_size_model(const char *name, zc_sized_model *sized) {
    *sized = (zc_sized_model){.shape.name = name};
    ZC_TRY(zc_model_new(&sized->model));
    const zc_shape *shape = zc_shape_find(name);
    if (shape) {
        sized->shape = *shape;
        sized->built_in = true;
        return zc_shape_declare(shape, sized->model);
    }
    ZC_TRY(zc_model_promise(sized->model, PACKAGE_PROMISES)); /* any other model is the package's */
    struct stat file;
    if (stat(name, &file) != 0) {
        if (isdigit((unsigned char)name[0]))
            return size_count(name, sized);
        return ZC_FAIL(ZC_ERR_INPUT, "%s, or a count such as 70B, or a folder with a config.json", zc_last_error());
    }
    char path[PATH_MAX];
    snprintf(path, sizeof path, S_ISDIR(file.st_mode) ? "%s/config.json" : "%s", name);
    zc_value *config;
    ZC_TRY(zc_value_load(path, &config));
    zc_status status = size_config(path, config, sized);
    zc_value_free(config);
    return status;
}
