/* What GPT-2 holds on a GPU. memory.c reserves it, and gpt2.c computes with it. */
#pragma once

#include "trainer/cuda/products.h"

/* Micro-batches that the caller may be ahead of the GPU. */
enum { ZC_NET_SLOTS = 4 };

/* What backward needs of half a block. The head has no attention and no second matrix. */
typedef struct zc_kept {
    void *x, *normed;
    zc_moments *moments;
    void *hidden; /* attention's queries, keys and values, the MLP's input to GELU, or the logits */
    void *inner;  /* the input of the second matrix */
    float *log_sums;
    void *d_hidden, *d_normed; /* from backward to the inputs, for backward to the weights */
} zc_kept;

/* Pinned memory for one micro-batch's way in and out. */
typedef struct zc_slot {
    zc_row *rows;
    float *losses;
    cudaEvent_t done;
    bool is_busy;
    double *loss; /* where the caller wants the mean, if it does */
} zc_slot;

typedef struct zc_net {
    zc_gpt2 interface;
    zc_shape shape;
    zc_engine *engine;
    zc_dtype dtype, grad_dtype;
    size_t batch, width;
    int halves;
    zc_gpt2_way way;
    cudaStream_t stream;
    zc_lt *lt;

    char *memory, *pinned;
    size_t bytes;
    zc_kept *kept;
    zc_row *rows;
    void *delta, *d_residual, *d_narrow, *d_broad, *workspace;
    float *table; /* a gradient on its way to the engine */
    float *parts, *dots, *losses;

    zc_slot slots[ZC_NET_SLOTS];
    size_t micro_batches;
    int32_t *first_rows; /* of each token */
    void *last_logits;   /* pinned */
} zc_net;

/* Points a half's kept state into `memory`, and returns its bytes. Without memory, it only counts. */
size_t zc_net_place(const zc_net *net, int half, char *memory, zc_kept *kept);
zc_status zc_net_reserve(zc_net *net);
void zc_net_destroy(zc_gpt2 *gpt2);
