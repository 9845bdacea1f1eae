#include "trainer/event_log.h"

#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/numbers.h"
#include "storage/files.h"

#define NAME "the file of --log-json"
#define OPENING "{\"event\":"
enum { LONGEST_LINE = 1 << 16 };

/* A line that a crash has torn goes. Whatever else the file ends with stays, on a line of its own. */
static void end_last_line(const char *path, int fd) {
    char tail[LONGEST_LINE];
    uint64_t size;
    int reader;
    if (zc_file_open(path, &reader, &size) != ZC_OK)
        return;
    size_t length = zc_min(size, sizeof tail);
    bool is_read = zc_file_read(reader, path, size - length, length, tail) == ZC_OK;
    close(reader);
    const char *end = is_read ? memrchr(tail, '\n', length) : NULL, *line = end ? end + 1 : tail;
    size_t torn = is_read ? length - (size_t)(line - tail) : 0;
    if (torn && (memcmp(line, OPENING, zc_min(torn, strlen(OPENING))) != 0 || ftruncate(fd, (off_t)(size - torn)) != 0))
        zc_file_write(fd, NAME, "\n", 1);
}

zc_status zc_event_log_open(const char *path, bool appends, zc_event_log *log) {
    struct stat facts;
    *log = (zc_event_log){open(path, O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC | (appends ? 0 : O_TRUNC), DEFFILEMODE),
                          .path = path};
    if (log->fd < 0)
        return ZC_FAIL(ZC_ERR_INPUT, "cannot write --log-json %s: %s", path, strerror(errno));
    if (fstat(log->fd, &facts) == 0 && S_ISREG(facts.st_mode))
        end_last_line(path, log->fd);
    return ZC_OK;
}

void zc_event_log_add(zc_event_log *log, zc_text *line) {
    zc_text_append(line, "\n", 1);
    off_t end = lseek(log->fd, 0, SEEK_END);
    if (log->fd >= 0 && !line->failed && zc_file_write(log->fd, NAME, line->data, line->length) != ZC_OK) {
        bool is_whole = end < 0 || ftruncate(log->fd, end) == 0;
        if (!log->has_warned)
            zc_log("warning: %s; training goes on, and the log %s", zc_last_error(),
                   is_whole ? "lacks lines" : "may have a torn line");
        log->has_warned = true;
    }
    zc_text_free(line);
}
