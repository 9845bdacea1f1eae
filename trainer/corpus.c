#include "trainer/corpus.h"

#include <errno.h>
#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/numbers.h"
#include "storage/files.h"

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
    corpus->size = corpus->piped.length;
    return ZC_OK;
}

/* A mapped file would end the process with SIGBUS if it shrank. */
static zc_status read_bytes(const zc_corpus *corpus, size_t first, size_t count, void *out) {
    if (corpus->fd >= 0)
        return zc_file_read(corpus->fd, corpus->path, first, count, out) == ZC_OK ? ZC_OK : ZC_ERR_INPUT;
    memcpy(out, zc_text_string(&corpus->piped) + first, count);
    return ZC_OK;
}

static zc_status read_tokens(const zc_corpus *corpus, size_t first, size_t count, zc_token *out) {
    uint8_t piece[READ_BYTES];
    size_t width = corpus->token_bytes;
    for (size_t done = 0, run; done < count; done += run) {
        run = zc_min(count - done, sizeof piece / width);
        ZC_TRY(read_bytes(corpus, corpus->first_byte + (first + done) * width, run * width, piece));
        for (size_t i = 0; i < run; i++) {
            size_t id = width == 1 ? piece[i] : piece[2 * i] | (size_t)piece[2 * i + 1] << 8;
            if (id >= corpus->vocabulary)
                return ZC_FAIL(ZC_ERR_INPUT, "token %zu of %s is %zu, but the model's vocabulary has %zu",
                               first + done + i, corpus->path, id, corpus->vocabulary);
            if (out)
                out[done + i] = (zc_token)id;
        }
    }
    return ZC_OK;
}

/* Pairs of letters would pass for ids. Real ids soon have a control character among their bytes. */
static bool looks_like_text(const uint8_t *start, size_t size) {
    for (size_t i = 0; i < size; i++)
        if (start[i] < '\t')
            return false;
    return size > 0;
}

static zc_status find_tokens(zc_corpus *corpus, size_t sample_tokens) {
    int32_t header[3] = {0};
    const char *path = corpus->path;
    uint8_t start[READ_BYTES];
    ZC_TRY(read_bytes(corpus, 0, zc_min(corpus->size, sizeof start), start));
    if (corpus->size >= LLMC_HEADER_BYTES)
        memcpy(header, start, sizeof header);
    bool headed = header[0] == LLMC_GPT2;
    corpus->first_byte = headed ? LLMC_HEADER_BYTES : 0;
    corpus->token_bytes = headed || corpus->vocabulary > ZC_BYTE_TOKENS ? 2 : 1;
    corpus->tokens = (corpus->size - corpus->first_byte) / corpus->token_bytes;
    if (header[0] == LLMC_LLAMA || (headed && header[1] != 1))
        return ZC_FAIL(ZC_ERR_INPUT, "%s is in llm.c's format, but not in its version 1, with 16-bit ids", path);
    if (corpus->token_bytes == 2 && looks_like_text(start, zc_min(corpus->size, sizeof start)))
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
    struct stat file = {0};
    /* The files of /proc claim to be empty. */
    bool is_file = fstat(fd, &file) == 0 && S_ISREG(file.st_mode) && file.st_size;
    *corpus = (zc_corpus){path, is_file ? fd : -1, file.st_mtim, (size_t)file.st_size, .vocabulary = vocabulary};
    zc_status status = is_file ? ZC_OK : read_all(fd, path, corpus);
    if (!is_file)
        close(fd);
    if (status == ZC_OK)
        status = find_tokens(corpus, sample_tokens);
    if (status != ZC_OK)
        zc_corpus_close(corpus);
    return status;
}

void zc_corpus_close(zc_corpus *corpus) {
    if (corpus->path && corpus->fd >= 0)
        close(corpus->fd);
    zc_text_free(&corpus->piped);
    *corpus = (zc_corpus){0};
}

zc_status zc_corpus_draw(const zc_corpus *corpus, uint64_t seed, uint64_t first_sample, size_t samples,
                         size_t sample_tokens, zc_token *out) {
    uint64_t key = zc_mix(1, seed), places = corpus->tokens - sample_tokens + 1;
    zc_status status = ZC_OK;
    for (size_t i = 0; i < samples && status == ZC_OK; i++)
        status = read_tokens(corpus, zc_mix(key, first_sample + i) % places, sample_tokens, out + i * sample_tokens);
    struct stat now;
    if (corpus->fd >= 0 && fstat(corpus->fd, &now) == 0 &&
        ((size_t)now.st_size != corpus->size || now.st_mtim.tv_sec != corpus->changed_at.tv_sec ||
         now.st_mtim.tv_nsec != corpus->changed_at.tv_nsec))
        return ZC_FAIL(ZC_ERR_INPUT, "the data file %s has changed during the run", corpus->path);
    return status;
}
