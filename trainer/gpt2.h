/* GPT-2's forward and backward passes, on weights that an engine owns, and on that engine's device. */
#pragma once

#include "trainer/shape.h"

/* Whether the trainer runs whole micro-batches, or the engine runs its layers; and then whether backward is split. */
typedef enum zc_gpt2_way { ZC_WHOLE, ZC_LAYERED, ZC_SPLIT } zc_gpt2_way;

typedef struct zc_gpt2 zc_gpt2;

struct zc_gpt2 {
    /* One micro-batch, forward and backward: hands in every gradient. `text` has sequence + 1
     * tokens for each sample. `*loss` gets the mean loss by the time that `await_losses` returns. */
    zc_status (*learn)(zc_gpt2 *gpt2, const zc_token *text, double *loss);
    /* zc_step, on the stream of the passes. */
    zc_status (*step)(zc_gpt2 *gpt2, zc_step_report *report);
    zc_status (*await_losses)(zc_gpt2 *gpt2);
    /* The logits of the token after text[0, end). Those before `first` must be the previous call's. */
    zc_status (*predict)(zc_gpt2 *gpt2, const zc_token *text, size_t first, size_t end, float *logits);
    void (*destroy)(zc_gpt2 *gpt2);
    /* In the layered ways, this replaces `learn` and `predict`. Only the first and the last layer read `text`. */
    zc_status (*run_pass)(zc_gpt2 *gpt2, const zc_token *text, zc_pass *pass);
    /* Waits until the device is idle. */
    zc_status (*drain)(zc_gpt2 *gpt2);
    void *stream;
};

/* `engine` must hold the model of zc_shape_declare. The caller destroys `*gpt2` if it is set, also on failure. */
zc_status zc_gpt2_new(const zc_shape *shape, zc_gpt2_way way, zc_world *world, zc_engine *engine, zc_gpt2 **gpt2);
zc_status zc_gpt2_new_on_cpu(const zc_shape *shape, zc_gpt2_way way, zc_engine *engine, int threads, zc_gpt2 **gpt2);
zc_status zc_gpt2_new_on_cuda(const zc_shape *shape, zc_gpt2_way way, zc_engine *engine, int device, zc_gpt2 **gpt2);
/* What the first of these reserves for activations. */
uint64_t zc_gpt2_bytes_on_cpu(const zc_shape *shape, zc_gpt2_way way, size_t micro_batch);
/* The bytes of a layer, for one sample. */
void zc_gpt2_size_layer_on_cpu(const zc_shape *shape, zc_gpt2_way way, int unit, zc_layer_spec *spec);
void zc_gpt2_size_layer_on_cuda(const zc_shape *shape, zc_gpt2_way way, zc_dtype dtype, int unit, zc_layer_spec *spec);

/* y[rows, outputs] = x[rows, inputs] w */
typedef struct zc_linear {
    size_t rows, inputs, outputs;
    const void *weights; /* [inputs, outputs] */
    bool transposed;     /* they are [outputs, inputs], and so is their gradient */
} zc_linear;

/* The ZC_IN_MATRIX or ZC_OUT_MATRIX of a half whose unit is acquired. */
zc_status zc_gpt2_linear(const zc_shape *shape, zc_engine *engine, int half, int role, size_t rows, zc_linear *layer);
