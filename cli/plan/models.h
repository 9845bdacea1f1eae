/* The models that `zerocast plan` can size: the trainer's, a parameter count, or a Hugging Face folder. */
#pragma once

#include "cli/plan/transformer.h"
#include "trainer/shape.h"

enum { ZC_PARTS_BYTES = 160 };

typedef struct zc_sized_model {
    zc_transformer transformer;
    zc_shape shape; /* what the trainer would suggest; only the width unless it is built in */
    size_t parameters;
    bool built_in;
    bool is_described;                /* by a config.json, so that its heads and experts are known */
    const char *caveat;               /* or NULL, if the tensors are exact */
    char other_parts[ZC_PARTS_BYTES]; /* what the config has beside the decoder, such as "vision_config" */
    size_t stored;                    /* the parameters in the folder's weights, where they were needed and found */
    bool is_stored_quantised;
    int64_t lora_rank; /* the caller sets this and the rest */
    bool is_quantised;
    int64_t own_state_bytes; /* for each parameter, of a script's optimizer that takes whole tensors; else -1 */
} zc_sized_model;

zc_status zc_size_model(const char *name, zc_sized_model *sized);

/* Whether `zerocast train` runs it, and not PyTorch. */
static inline bool zc_is_trainers(const zc_sized_model *sized, const zc_settings *settings) {
    zc_degrees degrees = settings->degrees;
    return sized->built_in && !sized->lora_rank && degrees.sequence * degrees.expert * degrees.tensor == 1;
}
