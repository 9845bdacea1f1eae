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

enum { WIDTH_PER_LAYER = 128, HEAD_SIZE = 16, MOST_LAYERS = 4096, MOST_EXPERTS = 1024, LARGEST_EXTENT = 1 << 24 };

/* Blocks of the usual proportions. Its heads are not known, and small ones suit any usual degree. */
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
    int64_t block = 12 * width * width + 2 * width, heads = width / HEAD_SIZE;
    sized->transformer = (zc_transformer){(int64_t)count / block,        width, 4 * width, heads, heads, HEAD_SIZE,
                                          .rest = (int64_t)count % block};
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
    zc_transformer t = {.layers = number_in(config, "num_hidden_layers n_layer n_layers num_layers", MOST_LAYERS, 0),
                        .width = number_in(config, "hidden_size n_embd d_model", LARGEST_EXTENT, 0),
                        .vocabulary = number_in(config, "vocab_size", LARGEST_EXTENT, 0),
                        .experts = number_in(config, "num_local_experts num_experts n_routed_experts", MOST_EXPERTS, 0),
                        .gated =
                            zc_value_find(config, "rms_norm_eps") || is_one_of(type, "llama|mistral|mixtral|qwen2")};
    if (!t.layers || !t.width || !t.vocabulary)
        return ZC_FAIL(ZC_ERR_INPUT,
                       "%s must give num_hidden_layers (up to %d), hidden_size and vocab_size (up to %d); or give "
                       "--model a parameter count",
                       path, MOST_LAYERS, LARGEST_EXTENT);
    t.heads = number_in(config, "num_attention_heads n_head", t.width, 1);
    t.head_size = number_in(config, "head_dim", LARGEST_EXTENT, t.width / t.heads);
    t.kv_heads = number_in(config, "num_key_value_heads", t.heads, t.heads);
    t.inner = number_in(config, "moe_intermediate_size intermediate_size n_inner ffn_dim", LARGEST_EXTENT, 4 * t.width);
    t.biased = !t.gated;
    t.attention_biased = t.biased || is_one_of(type, "qwen2") || number_in(config, "attention_bias", 1, 0);
    t.tied = tied ? tied->number != 0 : !is_one_of(type, "llama|mistral|mixtral|qwen2|qwen3");
    if (is_one_of(type, "gpt2|opt|bert|roberta"))
        t.positions = number_in(config, "n_positions max_position_embeddings", LARGEST_EXTENT, 0);
    sized->shape.width = (int)t.width;
    if (!is_one_of(type, "gpt2|llama|mistral|mixtral|qwen2"))
        sized->caveat = "estimated, as a plain decoder of the sizes in its config.json";
    sized->transformer = t;
    sized->is_described = true;
    return ZC_OK;
}

static zc_status size_named(const char *name, zc_sized_model *sized) {
    const zc_shape *shape = zc_shape_find(name);
    if (shape) {
        sized->shape = *shape;
        sized->built_in = true;
        sized->transformer = (zc_transformer){shape->layers,
                                              shape->width,
                                              4LL * shape->width,
                                              shape->heads,
                                              shape->heads,
                                              shape->width / shape->heads,
                                              shape->vocabulary,
                                              shape->sequence,
                                              .biased = true,
                                              true,
                                              true};
        return ZC_OK;
    }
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

zc_status zc_size_model(const char *name, zc_sized_model *sized) {
    zc_model *model = NULL;
    *sized = (zc_sized_model){.shape.name = name};
    ZC_TRY(size_named(name, sized));
    zc_status status = zc_transformer_declare(&sized->transformer, (zc_declaring){{1, 1, 1}}, &model);
    sized->parameters = status == ZC_OK ? model->elements : 0;
    zc_model_destroy(&model);
    return status;
}
