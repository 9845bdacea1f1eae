/* A decoder's tensors, by their sizes alone, as one rank of a mesh has them. */
#pragma once

#include "conf/settings.h"

typedef struct zc_transformer {
    int64_t layers, width, inner, heads, kv_heads, head_size, vocabulary, positions, experts;
    int64_t rest; /* elements beyond the layers, of a model that is known only by its count */
    bool gated, biased, attention_biased, tied;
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
