/* A decoder's tensors, by their sizes alone, as one rank of a mesh has them. */
#pragma once

#include "conf/settings.h"

typedef struct zc_transformer {
    int64_t layers, width, inner, heads, kv_heads, head_size, vocabulary, positions, experts;
    int64_t rest; /* elements beyond the decoder, or beyond the layers of a model that is known only by its count */
    bool gated, biased, attention_biased, tied;
    int64_t experts_per_token;
    int64_t shared_inner; /* of the experts that every token takes */
    bool norms_heads;     /* the queries and keys have norms, as in Qwen3 */
    bool norms_outputs;   /* and so have the attention's and the MLP's outputs, as in Gemma 2 */
    /* These change only the activations. */
    bool has_dropout, caps_logits;
    int activation_tensors; /* that the MLP's activation function keeps, besides its output */
} zc_transformer;

typedef struct zc_declaring {
    zc_degrees degrees;
    int64_t lora_rank; /* if not 0, only adapters on the layers' matrices train */
    bool is_quantised; /* and those matrices have 4 bits */
    bool as_package;   /* in the units of the PyTorch package, outside pipelines */
} zc_declaring;

/* Refuses a degree that does not divide the heads or experts, and names the nearest that do. */
zc_status zc_transformer_check(const zc_transformer *transformer, zc_degrees degrees);
/* The caller destroys the model, also after a failure. */
zc_status zc_transformer_declare(const zc_transformer *transformer, zc_declaring how, zc_model **model);
/* Whether a unit of such a model is one of the decoder's layers. */
bool zc_transformer_is_layer(const zc_model *model, int unit);

/* Elements in the matrices of one layer's attention, and of one MLP or expert. */
static inline double zc_attention_elements(const zc_transformer *t) {
    return 2 * (double)t->width * (double)(t->heads + t->kv_heads) * (double)t->head_size;
}

static inline double zc_mlp_elements(const zc_transformer *t, int64_t inner) {
    return (2 + t->gated) * (double)t->width * (double)inner;
}
