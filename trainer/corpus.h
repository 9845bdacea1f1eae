/* The training text. A sample's place in it depends on the seed and the sample's global number alone. */
#pragma once

#include "base/text.h"
#include "trainer/shape.h"

typedef struct zc_corpus {
    const uint8_t *bytes;
    size_t size;
    zc_text piped; /* holds the bytes, if the file could not be mapped */
} zc_corpus;

/* Fails unless the file has a sample of `sample_bytes`. */
zc_status zc_corpus_open(const char *path, size_t sample_bytes, zc_corpus *corpus);
void zc_corpus_close(zc_corpus *corpus);
void zc_corpus_draw(const zc_corpus *corpus, uint64_t seed, uint64_t first_sample, size_t samples, size_t sample_bytes,
                    zc_token *out);
