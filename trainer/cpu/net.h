/* What GPT-2 holds on the CPU. memory.c reserves it, and gpt2.c computes with it. Activations are fp32. */
#pragma once

#include "cpu/kernels.h"
#include "trainer/cpu/products.h"

/* What backward needs of half a block. The head has no attention and no second matrix. */
typedef struct zc_saved {
    float *unit, *scales;
    float *hidden;                /* attention's queries, keys and values, the MLP's input to GELU, or the logits */
    float *probabilities, *mixed; /* attention's; the MLP uses `mixed` for GELU's output, which backward makes anew */
    float *d_hidden, *d_normed;   /* from backward to the inputs, for backward to the weights */
} zc_saved;

typedef struct zc_cpu_net {
    zc_gpt2 interface;
    zc_shape shape;
    zc_gpt2_way way;
    zc_engine *engine;
    zc_dtype dtype, grad_dtype;
    zc_products *products;
    const zc_kernels *kernels;
    size_t batch, width, vocabulary;
    int halves;
    void *memory;
    size_t floats;
    float *residual;   /* [rows, width]; in backward, its gradient */
    float *narrow[2];  /* [rows, width] */
    float *broad[2];   /* [rows, 4 width] */
    float *vectors[2]; /* [4 width] */
    float *table;
    zc_saved *saved;
} zc_cpu_net;

zc_cpu_net zc_cpu_net_outline(const zc_shape *shape, zc_gpt2_way way, size_t batch);
/* Points a half's saved state into `memory`, and returns its floats. Without memory, it only counts. */
size_t zc_cpu_net_place(const zc_cpu_net *net, int half, float *memory, zc_saved *saved);
zc_status zc_cpu_net_reserve(zc_cpu_net *net, const zc_engine_info *info, int threads);
void zc_cpu_net_destroy(zc_gpt2 *gpt2);
