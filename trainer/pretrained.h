/* GPT-2 as Hugging Face keeps it: a folder with config.json and model.safetensors. */
#pragma once

#include "storage/files.h"
#include "storage/safetensors.h"
#include "trainer/shape.h"

#define ZC_PRETRAINED_PREFIX "transformer."

typedef struct zc_pretrained {
    zc_shape shape;
    zc_path path;
    int fd;
    zc_safetensors weights;
    char failure[ZC_ERROR_MAX]; /* of the initializer, which cannot return one */
} zc_pretrained;

/* Checks that every tensor is there. The caller closes it, also on failure. */
zc_status zc_pretrained_open(const char *folder, zc_pretrained *pretrained);
void zc_pretrained_close(zc_pretrained *pretrained);
/* A zc_initializer whose context is a zc_pretrained. */
void zc_pretrained_initialize(void *context, int tensor, size_t first, size_t count, float *values);
/* The config.json under which Transformers computes what the trainer does. */
void zc_pretrained_append_config(const zc_shape *shape, zc_text *out);
