/* Reads and writes that complete later: through io_uring, or on threads where that is not allowed. One thread at a
 * time uses a disk. */
#pragma once

#include "base/fault.h"

typedef struct zc_io {
    bool writes;
    int fd;
    char *memory;
    size_t bytes;
    uint64_t offset;
    int64_t result; /* bytes moved, or a negative errno */
    struct zc_io *next;
} zc_io;

typedef struct zc_disk zc_disk;
struct zc_disk {
    int refusal;  /* the errno for which this is not io_uring, or 0 */
    int event_fd; /* an eventfd, readable after a completion; read it before reaping */
    /* `io` must last until it is reaped. It may wait for the next `submit`. */
    void (*start)(zc_disk *disk, zc_io *io);
    void (*submit)(zc_disk *disk);
    /* NULL if nothing has completed. */
    zc_io *(*reap)(zc_disk *disk);
    /* Waits for what is in flight. */
    void (*destroy)(zc_disk *disk);
};

typedef struct zc_span {
    void *memory;
    size_t bytes;
} zc_span;

enum { ZC_MAX_REGISTERED = 4 };

typedef struct zc_disk_options {
    unsigned depth;                        /* most requests in flight */
    zc_span registered[ZC_MAX_REGISTERED]; /* locked for the disk's life, if the limit on locked memory allows */
    zc_fault *fault;
} zc_disk_options;

typedef zc_status (*zc_disk_opener)(const zc_disk_options *options, zc_disk **disk);

/* Uses io_uring, or threads where that is refused. */
zc_status zc_disk_open(const zc_disk_options *options, zc_disk **disk);
/* Returns an errno, or 0. */
int zc_disk_open_ring(const zc_disk_options *options, int event_fd, zc_disk **disk);
zc_status zc_disk_open_threads(const zc_disk_options *options, int event_fd, zc_disk **disk);
