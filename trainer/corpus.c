#include "trainer/corpus.h"

#include <errno.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/numbers.h"

enum { LONGEST_PIPE = 1 << 30, READ_BYTES = 1 << 16, CHECKED_AT_START = 1 << 24 };
enum { LLMC_HEADER_BYTES = 1024, LLMC_GPT2 = 20240520, LLMC_LLAMA = 20240801 };

static zc_status read_all(int fd, const char *path, zc_corpus *corpus) {
    char piece[READ_BYTES];
    for (ssize_t got; (got = read(fd, piece, sizeof piece)) != 0;) {
        if (got < 0)
            return ZC_FAIL(ZC_ERR_INPUT, "cannot read the data file %s: %s", path, strerror(errno));
        if (corpus->piped.length + (size_t)got > LONGEST_PIPE)
            return ZC_FAIL(ZC_ERR_INPUT, "%s gives more than %s, the limit for a pipe or device; use a file", path,
                           zc_bytes_label(LONGEST_PIPE).text);
        zc_text_append(&corpus->piped, piece, (size_t)got);
        if (corpus->piped.failed)
            return ZC_NO_MEMORY();
    }
    corpus->bytes = (const uint8_t *)corpus->piped.data;
    corpus->size = corpus->piped.length;
    return ZC_OK;
}

static zc_status read_tokens(const zc_corpus *corpus, size_t first, size_t count, zc_token *out) {
    const uint8_t *at = corpus->bytes + corpus->first_byte + first * corpus->token_bytes;
    for (size_t i = 0; i < count; i++, at += corpus->token_bytes) {
        size_t id = corpus->token_bytes == 1 ? at[0] : at[0] | (size_t)at[1] << 8;
        if (id >= corpus->vocabulary)
            return ZC_FAIL(ZC_ERR_INPUT, "token %zu of %s is %zu, but the model's vocabulary has %zu", first + i,
                           corpus->path, id, corpus->vocabulary);
        if (out)
            out[i] = (zc_token)id;
    }
    return ZC_OK;
}

/* Pairs of letters would pass for ids. Real ids soon have a control character among their bytes. */
static bool looks_like_text(const zc_corpus *corpus) {
    for (size_t i = 0; i < zc_min(corpus->size, READ_BYTES); i++)
        if (corpus->bytes[i] < '\t')
            return false;
    return corpus->size > 0;
}

static zc_status find_tokens(zc_corpus *corpus, size_t sample_tokens) {
    int32_t header[3] = {0};
    const char *path = corpus->path;
    if (corpus->size >= LLMC_HEADER_BYTES)
        memcpy(header, corpus->bytes, sizeof header);
    bool headed = header[0] == LLMC_GPT2;
    corpus->first_byte = headed ? LLMC_HEADER_BYTES : 0;
    corpus->token_bytes = headed || corpus->vocabulary > ZC_BYTE_TOKENS ? 2 : 1;
    corpus->tokens = (corpus->size - corpus->first_byte) / corpus->token_bytes;
    if (header[0] == LLMC_LLAMA || (headed && header[1] != 1))
        return ZC_FAIL(ZC_ERR_INPUT, "%s is in llm.c's format, but not in its version 1, with 16-bit ids", path);
    if (corpus->token_bytes == 2 && looks_like_text(corpus))
        return ZC_FAIL(ZC_ERR_INPUT, "%s is text, and this model needs token ids; examples/make_tokens.py makes them",
                       path);
    if (corpus->size % corpus->token_bytes || (headed && (size_t)header[2] != corpus->tokens))
        return ZC_FAIL(ZC_ERR_INPUT, "%s is truncated: it has %zu bytes, which is not what its 16-bit ids take", path,
                       corpus->size);
    if (corpus->tokens < sample_tokens)
        return ZC_FAIL(ZC_ERR_INPUT, "the data file %s is %s: it has %zu %s, and one sample takes %zu", path,
                       corpus->size ? "too short" : "empty", corpus->tokens,
                       corpus->token_bytes == 1 ? "bytes" : "tokens", sample_tokens);
    return read_tokens(corpus, 0, zc_min(corpus->tokens, CHECKED_AT_START), NULL);
}

zc_status zc_corpus_open(const char *path, size_t sample_tokens, size_t vocabulary, zc_corpus *corpus) {
    *corpus = (zc_corpus){0};
    int fd = open(path, O_RDONLY | O_CLOEXEC);
    if (fd < 0)
        return ZC_FAIL(ZC_ERR_INPUT, "cannot open the data file %s: %s", path, strerror(errno));
    struct stat file;
    void *mapped = fstat(fd, &file) == 0 && S_ISREG(file.st_mode)
                       ? mmap(NULL, (size_t)file.st_size, PROT_READ, MAP_PRIVATE, fd, 0)
                       : MAP_FAILED;
    zc_status status = mapped == MAP_FAILED ? read_all(fd, path, corpus) : ZC_OK;
    close(fd);
    if (mapped != MAP_FAILED)
        *corpus = (zc_corpus){.bytes = mapped, .size = (size_t)file.st_size};
    corpus->path = path;
    corpus->vocabulary = vocabulary;
    if (status == ZC_OK)
        status = find_tokens(corpus, sample_tokens);
    if (status != ZC_OK)
        zc_corpus_close(corpus);
    return status;
}

void zc_corpus_close(zc_corpus *corpus) {
    if (corpus->bytes && !corpus->piped.data)
        munmap((void *)corpus->bytes, corpus->size);
    zc_text_free(&corpus->piped);
    *corpus = (zc_corpus){0};
}

zc_status zc_corpus_draw(const zc_corpus *corpus, uint64_t seed, uint64_t first_sample, size_t samples,
                         size_t sample_tokens, zc_token *out) {
    uint64_t key = zc_mix(1, seed), places = corpus->tokens - sample_tokens + 1;
    for (size_t i = 0; i < samples; i++)
        ZC_TRY(read_tokens(corpus, zc_mix(key, first_sample + i) % places, sample_tokens, out + i * sample_tokens));
    return ZC_OK;
}
