/* Small, blocking chores on files. A failure is a ZC_ERR_CHECKPOINT that names the file. */
#pragma once

#include <limits.h>

#include "base/text.h"

typedef struct zc_path {
    char text[PATH_MAX];
} zc_path;

/* One that is too long is left so that any use of it fails. */
zc_path zc_path_join(const char *folder, const char *name);

/* Only a regular file, so that no pipe can hold a reader up. */
zc_status zc_file_open(const char *path, int *fd, uint64_t *size);
zc_status zc_file_read(int fd, const char *path, uint64_t offset, size_t bytes, void *out);
zc_status zc_file_write(int fd, const char *path, const void *data, size_t bytes);
zc_status zc_file_load(const char *path, size_t limit, zc_text *text);
/* Makes the file if need be. */
zc_status zc_file_append(const char *path, const void *data, size_t bytes);

/* With its parents, and durably. */
zc_status zc_folder_make(const char *path);
zc_status zc_folder_sync(const char *path);
/* After a crash the file is the old one or the new, whole. `*replaced` may become true even on failure. */
zc_status zc_file_replace(const char *folder, const char *name, const char *data, size_t bytes, bool *replaced);
/* The same, by way of an empty file that the caller has made. It fails if that has gone. */
zc_status zc_file_fill_and_rename(const char *part, const char *folder, const char *name, const zc_text *text,
                                  bool *replaced);

/* Whether nodes share a folder: rank 0 leaves an empty file in it, which the others must find. */
zc_status zc_folder_leave_mark(const char *folder, uint64_t mark);
zc_status zc_folder_find_mark(const char *folder, uint64_t mark);
void zc_folder_remove_mark(const char *folder, uint64_t mark);
