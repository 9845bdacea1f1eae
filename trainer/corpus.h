/* The training data. A sample's place in it depends on the seed and the sample's global number alone. */
#pragma once

#include <time.h>

#include "base/text.h"
#include "trainer/shape.h"

typedef struct zc_corpus {
    const char *path;
    int fd; /* negative if the bytes are in `piped` */
    struct timespec changed_at;
    size_t size;
    zc_text piped;
    size_t first_byte, token_bytes, tokens, vocabulary;
} zc_corpus;

/* A file with llm.c's header has 16-bit ids. Any other is bytes, or 16-bit ids for a larger vocabulary. Fails unless it
 * has a sample of `sample_tokens`. */
zc_status zc_corpus_open(const char *path, size_t sample_tokens, size_t vocabulary, zc_corpus *corpus);
void zc_corpus_close(zc_corpus *corpus);
/* Fails if the file has changed since it was opened. */
zc_status zc_corpus_draw(const zc_corpus *corpus, uint64_t seed, uint64_t first_sample, size_t samples,
                         size_t sample_tokens, zc_token *out);
