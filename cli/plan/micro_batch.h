/* What one rank computes in a micro-batch. The activations, the mesh's traffic and the step's time follow from it. */
#pragma once

#include "cli/plan/models.h"

/* What the script does, and no config says. */
typedef struct zc_script {
    int64_t sequence;   /* tokens in a sample; 0 if unknown */
    int64_t tile;       /* tokens, as given to `zerocast.tile`; 0 without tiles */
    int64_t vocabulary; /* of a model that is known only by its count */
    bool has_reference;
    bool autocasts; /* fp32 weights, and products in 16 bits */
} zc_script;

typedef struct zc_micro_batch {
    zc_transformer t;
    zc_script script;
    zc_degrees degrees;
    double samples, tokens; /* `tokens` are this rank's, over all the samples */
    double item;            /* bytes of a weight or an activation */
    double lora_rank;
    bool trains, is_quantised;
    bool is_counted; /* the model is known only by its count */
} zc_micro_batch;

static inline zc_micro_batch zc_micro_batch_of(const zc_sized_model *sized, zc_script script,
                                               const zc_settings *settings) {
    zc_transformer t = sized->transformer;
    /* A count says nothing of the layers, so they are taken as Llama's, with as many elements. */
    if (!t.vocabulary)
        t.gated = true, t.inner = t.inner * 2 / 3, t.vocabulary = script.vocabulary;
    int64_t slice = (script.sequence + settings->degrees.sequence - 1) / settings->degrees.sequence;
    zc_degrees degrees = settings->degrees;
    degrees.expert = t.experts ? degrees.expert : 1;
    return (zc_micro_batch){t,
                            script,
                            degrees,
                            (double)settings->micro_batch,
                            (double)settings->micro_batch * (double)slice,
                            settings->dtype == ZC_F32 ? 4 : 2,
                            (double)sized->lora_rank,
                            settings->optimizer.kind != ZC_OPT_NONE,
                            sized->is_quantised,
                            !sized->transformer.vocabulary};
}

/* Whether the MLPs run in tiles. The loss does, however few the tokens. */
static inline bool zc_tiles_mlps(const zc_micro_batch *b) {
    return b->script.tile && b->tokens > (double)b->script.tile;
}

/* The features of a token's queries, and of its keys, on one rank of a tensor group. */
static inline double zc_query_width(const zc_micro_batch *b) {
    return (double)b->t.heads * (double)b->t.head_size / (double)b->degrees.tensor;
}

/* A sequence group with more ranks than KV heads repeats them. */
static inline double zc_key_width(const zc_micro_batch *b) {
    double heads = (double)b->t.kv_heads / (double)b->degrees.tensor, ranks = (double)b->degrees.sequence;
    return (heads > ranks ? heads : ranks) * (double)b->t.head_size;
}
