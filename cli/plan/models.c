#include "cli/plan/models.h"

#include <ctype.h>
#include <libgen.h>
#include <limits.h>
#include <math.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>

#include "cli/plan/weights.h"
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
    sized->transformer = (zc_transformer){
        (int64_t)count / block, width, 4 * width, heads, heads, HEAD_SIZE, .rest = (int64_t)count % block,
        .activation_tensors = 1};
    sized->shape.width = (int)width;
    sized->caveat = "taken as a transformer of the usual proportions";
    return ZC_OK;
}

/* The first of the names, separated by spaces, that has a text or a number other than 0. */
static const zc_value *first_of(const zc_value *config, const char *names) {
    for (size_t length; *names; names += length + (names[length] == ' ')) {
        char name[64];
        length = strcspn(names, " ");
        snprintf(name, sizeof name, "%.*s", (int)length, names);
        const zc_value *value = zc_value_find(config, name);
        if (value && (value->number != 0 || value->kind >= ZC_VALUE_TEXT))
            return value;
    }
    return NULL;
}

static const char *text_in(const zc_value *config, const char *names) {
    const zc_value *value = first_of(config, names);
    return value && value->text ? value->text : "";
}

static bool is_one_of(const char *type, const char *names) {
    return zc_key_choice(&(zc_key){.words = names}, type) >= 0;
}

typedef struct reader {
    const zc_value *config;
    const zc_value *bad; /* the first size that is out of range */
    int64_t most;        /* and its limit */
} reader;

static int64_t size_in(reader *r, const char *names, int64_t most, int64_t otherwise) {
    const zc_value *value = first_of(r->config, names);
    if (value && value->number >= 1 && value->number <= (double)most)
        return (int64_t)value->number;
    if (value && !r->bad)
        r->bad = value, r->most = most;
    return otherwise;
}

static void read_experts(reader *r, zc_transformer *t) {
    t->experts = size_in(r, "num_local_experts num_experts n_routed_experts moe_num_experts", MOST_EXPERTS, 0);
    if (!t->experts)
        return;
    t->inner = size_in(r, "moe_intermediate_size", LARGEST_EXTENT, t->inner);
    t->experts_per_token =
        size_in(r, "num_experts_per_tok experts_per_token moe_k", t->experts, t->experts > 1 ? 2 : 1);
    t->shared_inner = size_in(r, "shared_expert_intermediate_size", LARGEST_EXTENT,
                              t->inner * size_in(r, "n_shared_experts num_shared_experts", MOST_EXPERTS, 0));
}

/* What Transformers' code for this type does, where the config may be silent. */
static void read_habits(const zc_value *config, const char *type, zc_transformer *t) {
    const char *function = text_in(config, "hidden_activation hidden_act activation_function");
    bool is_gpt2 = is_one_of(type, "gpt2");
    t->gated = zc_value_find(config, "rms_norm_eps") || is_one_of(type, "llama|mistral|mixtral|qwen2|qwen3|qwen3_moe");
    t->biased = !t->gated;
    t->attention_biased = t->biased || is_one_of(type, "qwen2|qwen2_moe") || first_of(config, "attention_bias");
    t->norms_heads = is_one_of(type, "qwen3|qwen3_moe|gemma3_text");
    t->norms_outputs = is_one_of(type, "gemma2|gemma3_text");
    t->caps_logits = first_of(config, "final_logit_softcapping");
    t->has_dropout = first_of(config, "resid_pdrop hidden_dropout hidden_dropout_prob dropout") ||
                     (is_gpt2 && !zc_value_find(config, "resid_pdrop"));
    /* GPT-2's is a formula of several steps, each of which keeps its input. */
    t->activation_tensors =
        is_one_of(function, "gelu_new") || (is_gpt2 && !*function) ? 4 : !is_one_of(function, "relu");
}

static zc_status read_decoder(const char *path, const zc_value *config, const zc_value *outer, zc_transformer *t) {
    const char *type = text_in(config, "model_type");
    const zc_value *tied = zc_value_find(config, "tie_word_embeddings");
    reader r = {config};
    t->layers = size_in(&r, "num_hidden_layers n_layer n_layers num_layers", MOST_LAYERS, 0);
    t->width = size_in(&r, "hidden_size n_embd d_model", LARGEST_EXTENT, 0);
    t->vocabulary = size_in(&r, "vocab_size", LARGEST_EXTENT, 0);
    if (!t->layers || !t->width || !t->vocabulary)
        return ZC_FAIL(ZC_ERR_INPUT,
                       "%s must give num_hidden_layers (up to %d), hidden_size and vocab_size (up to %d); or give "
                       "--model a parameter count",
                       path, MOST_LAYERS, LARGEST_EXTENT);
    t->heads = size_in(&r, "num_attention_heads n_head n_heads num_heads", t->width, 1);
    t->head_size = size_in(&r, "head_dim", LARGEST_EXTENT, t->width / t->heads);
    t->kv_heads = size_in(&r, "num_key_value_heads", t->heads, t->heads);
    t->inner = size_in(&r, "intermediate_size n_inner ffn_dim d_ff", LARGEST_EXTENT, 4 * t->width);
    read_experts(&r, t);
    read_habits(config, type, t);
    tied = tied ? tied : zc_value_find(outer, "tie_word_embeddings");
    t->tied = tied ? tied->number != 0 : !is_one_of(type, "llama|mistral|mixtral|qwen2|qwen3|qwen3_moe");
    if (is_one_of(type, "gpt2|opt|bert|roberta"))
        t->positions = size_in(&r, "n_positions max_position_embeddings", LARGEST_EXTENT, 0);
    if (r.bad)
        return ZC_FAIL(ZC_ERR_INPUT, "%s: %s must be one number from 1 to %lld; or give --model a parameter count",
                       path, r.bad->key, (long long)r.most);
    return ZC_OK;
}

static void add_part(zc_sized_model *sized, const char *name) {
    size_t used = strlen(sized->other_parts);
    snprintf(sized->other_parts + used, sizeof sized->other_parts - used, "%s%.60s", used ? ", " : "", name);
}

static bool describes_a_model(const zc_value *section) {
    for (const zc_value *its = section->first; its; its = its->next)
        if (its->kind == ZC_VALUE_NUMBER || strcmp(its->key, "model_type") == 0)
            return true;
    return !section->first; /* all its sizes are the defaults */
}

/* Transformers gives each tower a section, whose name ends in "_config". Other tools keep settings in such too. */
static void list_other_parts(const zc_value *config, zc_sized_model *sized) {
    for (const zc_value *its = config->first; its; its = its->next) {
        const char *ending = strrchr(its->key, '_');
        bool is_section =
            its->kind == ZC_VALUE_MAP && ending && strcmp(ending, "_config") == 0 && describes_a_model(its);
        if ((is_section && !is_one_of(its->key, "text_config|quantization_config|generation_config")) ||
            (is_one_of(its->key, "mm_vision_tower|visual") && its->kind >= ZC_VALUE_TEXT))
            add_part(sized, its->key);
    }
    if (first_of(config, "is_encoder_decoder"))
        add_part(sized, "encoder");
}

/* Where the config alone gives no exact count, the weights beside it may. Packed ones would give too few. */
static zc_status read_stored(const char *path, const zc_value *config, zc_sized_model *sized) {
    const char *dtype = text_in(config, "dtype torch_dtype");
    size_t item_bytes = is_one_of(dtype, "float32") ? 4 : is_one_of(dtype, "bfloat16|float16") ? 2 : 0;
    char folder[PATH_MAX];
    snprintf(folder, sizeof folder, "%s", path);
    sized->is_stored_quantised = first_of(config, "quantization_config");
    if (sized->is_stored_quantised || (!sized->caveat && !*sized->other_parts))
        return ZC_OK;
    return zc_count_stored(dirname(folder), item_bytes, sized->transformer.tied, &sized->stored);
}

static zc_status size_config(const char *path, const zc_value *config, zc_sized_model *sized) {
    const zc_value *text = zc_value_find(config, "text_config");
    const zc_value *decoder = zc_value_find(text, "hidden_size") ? text : config;
    ZC_TRY(read_decoder(path, decoder, config, &sized->transformer));
    sized->shape.width = (int)sized->transformer.width;
    sized->is_described = true;
    const zc_value *dense = zc_value_find(decoder, "mlp_only_layers"),
                   *step = zc_value_find(decoder, "decoder_sparse_step");
    bool mixes_layers = (dense && dense->first) || (step && step->number > 1);
    if (mixes_layers || !is_one_of(text_in(decoder, "model_type"), "gpt2|llama|mistral|mixtral|qwen2|qwen3|qwen3_moe"))
        sized->caveat = "estimated, as a plain decoder of the sizes in its config.json";
    list_other_parts(config, sized);
    return read_stored(path, config, sized);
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
                                              true,
                                              .activation_tensors = 1};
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
    if (status == ZC_OK && sized->stored > sized->parameters) {
        sized->transformer.rest = (int64_t)(sized->stored - sized->parameters);
        sized->parameters = sized->stored;
    }
    return status;
}
