/* A range of bytes on disk, striped over one file on each drive. */
#pragma once

#include "conf/settings.h"
#include "cpu/kernels.h"

typedef struct zc_volume_file {
    int fd;
    char *name;
} zc_volume_file;

typedef struct zc_volume {
    zc_volume_file files[ZC_MAX_FOLDERS];
    int file_count;
    const char *buffered; /* the name of a file that has no direct I/O, or NULL */
    const zc_kernels *kernels;
    uint64_t *checksums; /* for each piece, one for each file */
    bool *written;       /* for each piece; its user keeps this */
} zc_volume;

/* Its files have no name in their folders, so they collide with nothing, and vanish however the process ends. The
 * caller closes it, also on failure. */
zc_status zc_volume_open_scratch(const zc_folders *folders, uint64_t bytes, size_t pieces, zc_volume *volume);
/* One new file, with its space claimed, and without checksums. On failure nothing of it is left. */
zc_status zc_volume_create(const char *path, uint64_t bytes, zc_volume *volume);
void zc_volume_close(zc_volume *volume);
/* Turns on direct I/O, if the file allows it on whole sectors. */
bool zc_file_go_direct(int fd);

typedef struct zc_extent {
    int file;
    uint64_t offset;
    size_t bytes;
} zc_extent;

/* Where a range begins, and how much of it lies there. */
zc_extent zc_volume_locate(const zc_volume *volume, uint64_t offset, size_t bytes);

/* What is checked as a whole: its copy in memory, and its place in the volume. */
typedef struct zc_piece {
    size_t number;
    uint64_t offset;
    const char *memory;
    size_t bytes;
} zc_piece;

void zc_volume_seal(zc_volume *volume, const zc_piece *piece);
/* The name of the file in which the piece was damaged, or NULL. */
const char *zc_volume_find_damage(const zc_volume *volume, const zc_piece *piece);
