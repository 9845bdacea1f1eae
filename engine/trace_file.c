#include "engine/trace_file.h"

#include <errno.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "base/numbers.h"

#define START "[\n"
/* Perfetto also opens a trace that lacks it. */
#define END "{\"ph\":\"M\",\"name\":\"process_sort_index\",\"pid\":1,\"args\":{\"sort_index\":0}}]\n"
enum { START_BYTES = sizeof START - 1, CHUNK = 64 << 10 };

static zc_path file_of(const char *path, int rank) {
    zc_path file;
    snprintf(file.text, sizeof file.text, rank ? "%s.rank%d" : "%s", path, rank);
    return file;
}

static bool holds_something_else(const char *path) {
    char start[START_BYTES];
    uint64_t size;
    int fd;
    if (zc_file_open(path, &fd, &size) != ZC_OK)
        return false;
    bool is_other =
        size && (zc_file_read(fd, path, 0, sizeof start, start) != ZC_OK || memcmp(start, START, sizeof start) != 0);
    close(fd);
    return is_other;
}

zc_status zc_trace_file_start(const char *path, int rank) {
    zc_path file = file_of(path, rank);
    if (holds_something_else(file.text))
        return ZC_FAIL(ZC_ERR_INPUT, "zerocast.trace.file would overwrite %s, which is no trace", file.text);
    if ((truncate(file.text, 0) != 0 && errno != ENOENT) || zc_file_append(file.text, START, START_BYTES) != ZC_OK)
        return ZC_FAIL(ZC_ERR_INPUT, "cannot write zerocast.trace.file %s: %s", file.text, strerror(errno));
    return ZC_OK;
}

zc_status zc_trace_file_append(const char *path, int rank, const zc_text *events) {
    return zc_file_append(file_of(path, rank).text, events->data, events->length);
}

static zc_status move_part(const char *part, const char *path) {
    char chunk[CHUNK];
    uint64_t size;
    int fd;
    ZC_TRY(zc_file_open(part, &fd, &size));
    zc_status status = ZC_OK;
    for (uint64_t at = START_BYTES; status == ZC_OK && at < size; at += CHUNK) {
        size_t bytes = zc_min(CHUNK, size - at);
        status = zc_file_read(fd, part, at, bytes, chunk);
        status = status == ZC_OK ? zc_file_append(path, chunk, bytes) : status;
    }
    close(fd);
    if (status == ZC_OK)
        unlink(part);
    return status;
}

zc_status zc_trace_file_finish(const char *path, int ranks) {
    zc_status status = ZC_OK;
    for (int rank = 1; rank < ranks; rank++)
        if (move_part(file_of(path, rank).text, path) != ZC_OK)
            status = ZC_ERR_CHECKPOINT;
    ZC_TRY(zc_file_append(path, END, strlen(END)));
    return status;
}
