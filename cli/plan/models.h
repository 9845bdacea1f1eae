/* The models that `zerocast plan` can size: the trainer's, a parameter count, or a Hugging Face folder. */
#pragma once

#include "plan/traffic.h"
#include "trainer/shape.h"

typedef struct zc_sized_model {
    zc_model *model;
    zc_model *in_package; /* of a Hugging Face folder: the same, as the PyTorch package cuts it outside pipelines */
    zc_shape shape;       /* what the trainer would suggest; only the width unless it is built in */
    zc_caller package;    /* its order of units there */
    bool built_in;
    const char *caveat; /* or NULL, if the tensors are exact */
} zc_sized_model;

/* The caller destroys both models, also after a failure. */
zc_status zc_size_model(const char *name, zc_sized_model *sized);
