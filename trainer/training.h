/* What `zerocast train` was asked to do. */
#pragma once

#include "trainer/corpus.h"
#include "trainer/event_log.h"
#include "trainer/layers.h"
#include "trainer/pretrained.h"

typedef struct zc_training {
    const zc_shape *shape;
    const zc_config *config;
    const zc_corpus *corpus;
    const char *device;
    zc_layering layering;
    zc_pretrained *pretrained; /* NULL starts from random weights */
    int64_t steps;
    int64_t seed;    /* negative if the user gave none */
    const char *out; /* the folder of checkpoints, or NULL */
    int64_t save_every;
    bool resumes, recovers;
    zc_event_log log; /* rank 0's */
} zc_training;
