/* GPT-2's forward and backward passes, on weights that an engine owns. Activations are fp32. */
#pragma once

#include "trainer/shape.h"

typedef struct zc_gpt2 zc_gpt2;

/* What zc_gpt2_new reserves for activations. */
uint64_t zc_gpt2_bytes(const zc_shape *shape, size_t micro_batch);
/* `engine` must hold the model of zc_shape_declare. */
zc_status zc_gpt2_new(const zc_shape *shape, zc_engine *engine, int threads, zc_gpt2 **gpt2);
void zc_gpt2_destroy(zc_gpt2 **gpt2);

/* One micro-batch, forward and backward: hands in every gradient, and gives the mean loss.
 * `text` has sequence + 1 bytes for each sample. */
zc_status zc_gpt2_learn(zc_gpt2 *gpt2, const uint8_t *text, double *loss);
/* The logits of the byte after text[0, end). The bytes before `first` must be those of the previous call. */
zc_status zc_gpt2_predict(zc_gpt2 *gpt2, const uint8_t *text, size_t first, size_t end,
                          float logits[ZC_VOCABULARY]);
