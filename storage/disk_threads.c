/* A disk on threads that call pread and pwrite, and the choice between it and io_uring. */
#include <errno.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include "base/numbers.h"
#include "base/queue.h"
#include "storage/disk.h"

enum { MOST_THREADS = 8 };

typedef struct thread_disk {
    zc_disk interface;
    zc_queue *workers[MOST_THREADS];
    size_t worker_count, turn;
    pthread_mutex_t lock;
    zc_io *completed;
} thread_disk;

typedef struct request {
    thread_disk *disk;
    zc_io *io;
} request;

static void run(void *payload) {
    thread_disk *disk = ((request *)payload)->disk;
    zc_io *io = ((request *)payload)->io;
    ssize_t moved = io->writes ? pwrite(io->fd, io->memory, io->bytes, (off_t)io->offset)
                               : pread(io->fd, io->memory, io->bytes, (off_t)io->offset);
    io->result = moved < 0 ? -errno : moved;
    pthread_mutex_lock(&disk->lock);
    io->next = disk->completed;
    disk->completed = io;
    pthread_mutex_unlock(&disk->lock);
    eventfd_write(disk->interface.event_fd, 1);
}

static void start(zc_disk *interface, zc_io *io) {
    thread_disk *disk = (thread_disk *)interface;
    zc_queue_add(disk->workers[disk->turn++ % disk->worker_count], run, &(request){disk, io}, sizeof(request), NULL, 0);
}

static void submit(zc_disk *interface) {
    (void)interface;
}

static zc_io *reap(zc_disk *interface) {
    thread_disk *disk = (thread_disk *)interface;
    pthread_mutex_lock(&disk->lock);
    zc_io *io = disk->completed;
    if (io)
        disk->completed = io->next;
    pthread_mutex_unlock(&disk->lock);
    return io;
}

static void stop(thread_disk *disk) {
    for (size_t i = 0; i < disk->worker_count; i++)
        zc_queue_destroy(disk->workers[i]);
    pthread_mutex_destroy(&disk->lock);
    free(disk);
}

static void destroy(zc_disk *interface) {
    int event_fd = interface->event_fd;
    stop((thread_disk *)interface);
    close(event_fd);
}

zc_status zc_disk_open_threads(const zc_disk_options *options, int event_fd, zc_disk **out) {
    thread_disk *disk = malloc(sizeof *disk);
    if (!disk)
        return ZC_NO_MEMORY();
    *disk = (thread_disk){.interface = {0, event_fd, start, submit, reap, destroy},
                          .worker_count = zc_min(options->depth, MOST_THREADS)};
    pthread_mutex_init(&disk->lock, NULL);
    zc_status status = ZC_OK;
    for (size_t i = 0; i < disk->worker_count && status == ZC_OK; i++)
        status = zc_queue_new(options->fault, NULL, NULL, &disk->workers[i]);
    if (status == ZC_OK)
        *out = &disk->interface;
    else
        stop(disk);
    return status;
}

zc_status zc_disk_open(const zc_disk_options *options, zc_disk **disk) {
    int event_fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    if (event_fd < 0)
        return ZC_FAIL(ZC_ERR_SYSTEM, "cannot make an eventfd: %s", strerror(errno));
    int refusal = zc_disk_open_ring(options, event_fd, disk);
    zc_status status = refusal ? zc_disk_open_threads(options, event_fd, disk) : ZC_OK;
    if (status == ZC_OK)
        (*disk)->refusal = refusal;
    else
        close(event_fd);
    return status;
}
