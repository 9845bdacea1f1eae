/* The models that `zerocast plan` can size: the trainer's, a parameter count, or a Hugging Face folder. */
#pragma once

#include "cli/plan/transformer.h"
#include "trainer/shape.h"

typedef struct zc_sized_model {
    zc_transformer transformer;
    zc_shape shape; /* what the trainer would suggest; only the width unless it is built in */
    size_t parameters;
    bool built_in;
    bool is_described;  /* by a config.json, so that its heads and experts are known */
    const char *caveat; /* or NULL, if the tensors are exact */
    int64_t lora_rank;  /* the caller sets this and the rest */
    bool is_quantised;
    int64_t own_state_bytes; /* for each parameter, of a script's optimizer that takes whole tensors; else -1 */
} zc_sized_model;

zc_status zc_size_model(const char *name, zc_sized_model *sized);
