#include "storage/files.h"

#include <errno.h>
#include <fcntl.h>
#include <libgen.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#define CANNOT(verb, path) ZC_FAIL(ZC_ERR_CHECKPOINT, "cannot %s %s: %s", verb, path, strerror(errno))

zc_path zc_path_join(const char *folder, const char *name) {
    zc_path path;
    if (snprintf(path.text, sizeof path.text, "%s/%s", folder, name) >= (int)sizeof path.text)
        memset(path.text + sizeof path.text - NAME_MAX - 2, '.', NAME_MAX + 1);
    return path;
}

zc_status zc_file_open(const char *path, int *fd, uint64_t *size) {
    struct stat facts;
    *fd = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    if (*fd < 0)
        return CANNOT("open", path);
    if (fstat(*fd, &facts) == 0 && S_ISREG(facts.st_mode)) {
        *size = (uint64_t)facts.st_size;
        return ZC_OK;
    }
    close(*fd);
    *fd = -1;
    return ZC_FAIL(ZC_ERR_CHECKPOINT, "%s is no regular file", path);
}

zc_status zc_file_read(int fd, const char *path, uint64_t offset, size_t bytes, void *out) {
    for (size_t done = 0; done < bytes;) {
        ssize_t got = pread(fd, (char *)out + done, bytes - done, (off_t)(offset + done));
        if (got == 0)
            return ZC_FAIL(ZC_ERR_CHECKPOINT, "%s is truncated", path);
        if (got < 0 && errno != EINTR)
            return CANNOT("read", path);
        done += got > 0 ? (size_t)got : 0;
    }
    return ZC_OK;
}

zc_status zc_file_write(int fd, const char *path, const void *data, size_t bytes) {
    for (size_t done = 0; done < bytes;) {
        ssize_t put = write(fd, (const char *)data + done, bytes - done);
        if (put < 0 && errno != EINTR)
            return CANNOT("write", path);
        done += put > 0 ? (size_t)put : 0;
    }
    return ZC_OK;
}

static zc_status read_whole(int fd, const char *path, size_t size, zc_text *text) {
    *text = (zc_text){.data = calloc(1, size + 1), .length = size, .capacity = size + 1};
    return text->data ? zc_file_read(fd, path, 0, size, text->data) : ZC_NO_MEMORY();
}

zc_status zc_file_load(const char *path, size_t limit, zc_text *text) {
    int fd;
    uint64_t size;
    ZC_TRY(zc_file_open(path, &fd, &size));
    zc_status status =
        size > limit ? ZC_FAIL(ZC_ERR_CHECKPOINT, "%s is larger than the limit of %s", path, zc_bytes_label(limit).text)
                     : read_whole(fd, path, size, text);
    close(fd);
    return status;
}

zc_status zc_folder_sync(const char *path) {
    int fd = open(path, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    /* Some file systems cannot sync a folder, and say so with EINVAL. */
    zc_status status = fd < 0 || (fsync(fd) != 0 && errno != EINVAL) ? CANNOT("sync the folder", path) : ZC_OK;
    if (fd >= 0)
        close(fd);
    return status;
}

zc_status zc_folder_make(const char *path) {
    struct stat facts;
    size_t length = strlen(path);
    for (size_t end = 1; end <= length && length < PATH_MAX; end++) {
        zc_path part;
        if (end < length && path[end] != '/')
            continue;
        snprintf(part.text, sizeof part.text, "%.*s", (int)end, path);
        if (mkdir(part.text, ACCESSPERMS) == 0)
            ZC_TRY(zc_folder_sync(dirname(part.text)));
        else if (errno != EEXIST)
            return CANNOT("make the folder", part.text);
    }
    if (stat(path, &facts) != 0)
        return CANNOT("make the folder", path);
    return S_ISDIR(facts.st_mode) ? ZC_OK : ZC_FAIL(ZC_ERR_CHECKPOINT, "%s is no folder", path);
}

static zc_status write_durably(const char *path, int flags, const char *data, size_t bytes) {
    int fd = open(path, O_WRONLY | O_NOFOLLOW | O_CLOEXEC | flags, DEFFILEMODE);
    if (fd < 0)
        return CANNOT("write", path);
    zc_status status = zc_file_write(fd, path, data, bytes);
    if (status == ZC_OK && fsync(fd) != 0)
        status = CANNOT("write", path);
    close(fd);
    return status;
}

static zc_status rename_durably(const char *part, const char *folder, const char *name, bool *replaced) {
    zc_path path = zc_path_join(folder, name);
    if (rename(part, path.text) != 0)
        return CANNOT("write", path.text);
    *replaced = true;
    return zc_folder_sync(folder);
}

zc_status zc_file_fill_and_rename(const char *part, const char *folder, const char *name, const zc_text *text,
                                  bool *replaced) {
    ZC_TRY(write_durably(part, 0, text->data, text->length));
    return rename_durably(part, folder, name, replaced);
}

zc_status zc_file_replace(const char *folder, const char *name, const char *data, size_t bytes, bool *replaced) {
    char hidden[NAME_MAX + 1];
    snprintf(hidden, sizeof hidden, ".%s.part", name);
    zc_path part = zc_path_join(folder, hidden);
    unlink(part.text);
    zc_status status = write_durably(part.text, O_CREAT | O_EXCL, data, bytes);
    if (status == ZC_OK)
        status = rename_durably(part.text, folder, name, replaced);
    if (status != ZC_OK)
        unlink(part.text);
    return status;
}

zc_status zc_file_append(const char *path, const void *data, size_t bytes) {
    int fd = open(path, O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC | O_NONBLOCK, 0666);
    if (fd < 0)
        return ZC_FAIL(ZC_ERR_CHECKPOINT, "cannot write %s: %s", path, strerror(errno));
    zc_status status = zc_file_write(fd, path, data, bytes);
    close(fd);
    return status;
}

static zc_path path_of_mark(const char *folder, uint64_t mark) {
    char name[32];
    snprintf(name, sizeof name, ".mark-%016llx", (unsigned long long)mark);
    return zc_path_join(folder, name);
}

zc_status zc_folder_leave_mark(const char *folder, uint64_t mark) {
    ZC_TRY(zc_folder_make(folder));
    return zc_file_append(path_of_mark(folder, mark).text, "", 0);
}

/* Opening a folder makes a network file system forget what it has cached of it. */
zc_status zc_folder_find_mark(const char *folder, uint64_t mark) {
    enum { TRIES = 20, PAUSE_US = 100000 };
    char host[HOST_NAME_MAX + 1] = "";
    for (int tries = 0; tries < TRIES; tries++, usleep(PAUSE_US)) {
        int fd = open(folder, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
        if (fd >= 0)
            close(fd);
        if (access(path_of_mark(folder, mark).text, F_OK) == 0)
            return ZC_OK;
    }
    gethostname(host, sizeof host - 1);
    return ZC_FAIL(ZC_ERR_INPUT,
                   "node %s does not see what rank 0 writes to %s; checkpoints need a folder that all nodes share",
                   host, folder);
}

void zc_folder_remove_mark(const char *folder, uint64_t mark) {
    unlink(path_of_mark(folder, mark).text);
}
