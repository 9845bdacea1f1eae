/* A disk on io_uring. */
#include <errno.h>
#include <liburing.h>
#include <sched.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "storage/disk.h"

/* liburing maps its rings by bare system calls, so TSan must be told that the kernel hands their addresses on. */
#ifdef __SANITIZE_THREAD__
#include <sanitizer/tsan_interface.h>
static char addresses;
#define BEFORE_UNMAPPING() __tsan_release(&addresses)
#define AFTER_MAPPING() __tsan_acquire(&addresses)
#else
#define BEFORE_UNMAPPING()
#define AFTER_MAPPING()
#endif

typedef struct ring_disk {
    zc_disk interface;
    struct io_uring ring;
    struct iovec registered[ZC_MAX_REGISTERED];
    int registered_count, in_flight;
    zc_fault *fault;
} ring_disk;

static int registered_index(const ring_disk *disk, const zc_io *io) {
    for (int i = 0; i < disk->registered_count; i++) {
        uintptr_t at = (uintptr_t)io->memory - (uintptr_t)disk->registered[i].iov_base;
        if (at < disk->registered[i].iov_len && io->bytes <= disk->registered[i].iov_len - at)
            return i;
    }
    return -1;
}

static void start(zc_disk *interface, zc_io *io) {
    ring_disk *disk = (ring_disk *)interface;
    struct io_uring_sqe *entry = io_uring_get_sqe(&disk->ring); /* the depth leaves room */
    int index = registered_index(disk, io);
    int plain = io->writes ? IORING_OP_WRITE : IORING_OP_READ;
    int fixed = io->writes ? IORING_OP_WRITE_FIXED : IORING_OP_READ_FIXED;
    io_uring_prep_rw(index < 0 ? plain : fixed, entry, io->fd, io->memory, (unsigned)io->bytes, io->offset);
    entry->buf_index = (uint16_t)(index < 0 ? 0 : index);
    io_uring_sqe_set_data(entry, io);
}

static void submit(zc_disk *interface) {
    ring_disk *disk = (ring_disk *)interface;
    while (io_uring_sq_ready(&disk->ring) && !zc_fault_raised(disk->fault)) {
        int taken = io_uring_submit(&disk->ring);
        if (taken > 0)
            disk->in_flight += taken;
        else if (disk->in_flight && (taken == -EAGAIN || taken == -EBUSY))
            return; /* until the next completion */
        else if (taken == 0 || taken == -EINTR || taken == -EAGAIN)
            sched_yield();
        else
            zc_fault_raise(disk->fault, ZC_ERR_SYSTEM, "io_uring refused a request: %s", strerror(-taken));
    }
}

static zc_io *take(ring_disk *disk, struct io_uring_cqe *completion) {
    zc_io *io = io_uring_cqe_get_data(completion);
    io->result = completion->res;
    io_uring_cqe_seen(&disk->ring, completion);
    disk->in_flight--;
    return io;
}

static zc_io *reap(zc_disk *interface) {
    ring_disk *disk = (ring_disk *)interface;
    struct io_uring_cqe *completion;
    return io_uring_peek_cqe(&disk->ring, &completion) == 0 ? take(disk, completion) : NULL;
}

static void destroy(zc_disk *interface) {
    ring_disk *disk = (ring_disk *)interface;
    for (int outcome = 0; disk->in_flight && (outcome == 0 || outcome == -EINTR);) {
        struct io_uring_cqe *completion;
        if ((outcome = io_uring_wait_cqe(&disk->ring, &completion)) == 0)
            take(disk, completion);
    }
    /* Closing the ring would unlock them only some time later. */
    if (disk->registered_count)
        io_uring_unregister_buffers(&disk->ring);
    BEFORE_UNMAPPING();
    io_uring_queue_exit(&disk->ring);
    close(interface->event_fd);
    free(disk);
}

static void register_buffers(ring_disk *disk, const zc_span *spans) {
    unsigned count = 0;
    for (int i = 0; i < ZC_MAX_REGISTERED; i++)
        if (spans[i].bytes)
            disk->registered[count++] = (struct iovec){spans[i].memory, spans[i].bytes};
    if (count && io_uring_register_buffers(&disk->ring, disk->registered, count) == 0)
        disk->registered_count = (int)count;
}

int zc_disk_open_ring(const zc_disk_options *options, int event_fd, zc_disk **out) {
    ring_disk *disk = malloc(sizeof *disk);
    if (!disk)
        return ENOMEM;
    *disk = (ring_disk){.interface = {0, event_fd, start, submit, reap, destroy}, .fault = options->fault};
    int error = -io_uring_queue_init(options->depth, &disk->ring, 0);
    AFTER_MAPPING();
    if (!error) {
        /* That feature came with the plain read and write operations, in Linux 5.6. */
        error =
            disk->ring.features & IORING_FEAT_RW_CUR_POS ? -io_uring_register_eventfd(&disk->ring, event_fd) : ENOSYS;
        if (error)
            io_uring_queue_exit(&disk->ring);
    }
    if (error) {
        free(disk);
        return error;
    }
    register_buffers(disk, options->registered);
    *out = &disk->interface;
    return 0;
}
