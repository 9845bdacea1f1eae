#include "trainer/corpus.h"

#include <errno.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/numbers.h"

enum { LONGEST_PIPE = 1 << 30, READ_BYTES = 1 << 16 };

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

zc_status zc_corpus_open(const char *path, size_t sample_bytes, zc_corpus *corpus) {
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
    if (status == ZC_OK && corpus->size < sample_bytes)
        status = ZC_FAIL(ZC_ERR_INPUT, "the data file %s is %s: it has %zu bytes, and one sample takes %zu", path,
                         corpus->size ? "too short" : "empty", corpus->size, sample_bytes);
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

void zc_corpus_draw(const zc_corpus *corpus, uint64_t seed, uint64_t first_sample, size_t samples, size_t sample_bytes,
                    zc_token *out) {
    uint64_t key = zc_mix(1, seed), places = corpus->size - sample_bytes + 1;
    for (size_t i = 0; i < samples; i++) {
        const uint8_t *sample = corpus->bytes + zc_mix(key, first_sample + i) % places;
        for (size_t at = 0; at < sample_bytes; at++)
            *out++ = sample[at];
    }
}
