#include "storage/mover.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>

#include "plan/plan.h"

enum { MOST_IN_FLIGHT = 1024, LARGEST_REQUEST = 1 << 30 };

typedef struct entry {
    struct entry *next;
    zc_move move;
    size_t issued;
    int in_flight, blockers;
} entry;

typedef struct request {
    zc_io io;
    entry *owner;
    const char *file;
    bool has_fallen_back;
} request;

struct zc_mover {
    zc_disk *disk;
    zc_io_settings settings;
    entry *first; /* in the order of adding */
    size_t count;
    unsigned in_flight;
    zc_io *spare;
    request requests[];
};

unsigned zc_mover_depth(const zc_io_settings *settings) {
    size_t depth = zc_min((size_t)settings->depth, MOST_IN_FLIGHT),
           queues = zc_min((size_t)settings->queues, MOST_IN_FLIGHT);
    return (unsigned)zc_min(depth * queues, MOST_IN_FLIGHT);
}

static void retire(zc_mover *mover, zc_io *io) {
    io->next = mover->spare;
    mover->spare = io;
}

zc_status zc_mover_new(zc_disk *disk, const zc_io_settings *settings, zc_mover **out) {
    unsigned depth = zc_mover_depth(settings);
    zc_mover *mover = *out = calloc(1, sizeof *mover + depth * sizeof(request));
    if (!mover) {
        disk->destroy(disk);
        return ZC_NO_MEMORY();
    }
    mover->disk = disk;
    mover->settings = *settings;
    size_t sectors = zc_min((size_t)settings->request_bytes, LARGEST_REQUEST) / ZC_SECTOR;
    mover->settings.request_bytes = (int64_t)(zc_max(1, sectors) * ZC_SECTOR);
    for (unsigned i = 0; i < depth; i++)
        retire(mover, &mover->requests[i].io);
    return ZC_OK;
}

void zc_mover_destroy(zc_mover *mover) {
    if (!mover)
        return;
    mover->disk->destroy(mover->disk);
    for (entry *item = mover->first, *next; item; item = next) {
        next = item->next;
        free(item);
    }
    free(mover);
}

static bool overlap(uint64_t a, size_t a_bytes, uint64_t b, size_t b_bytes) {
    return a < b + b_bytes && b < a + a_bytes;
}

static bool conflict(const zc_move *a, const zc_move *b) {
    return ((a->writes || b->writes) && a->volume == b->volume && overlap(a->offset, a->bytes, b->offset, b->bytes)) ||
           (!(a->writes && b->writes) && overlap((uintptr_t)a->memory, a->bytes, (uintptr_t)b->memory, b->bytes));
}

bool zc_mover_add(zc_mover *mover, const zc_move *move) {
    entry *item = malloc(sizeof *item), **link = &mover->first;
    if (!item)
        return false;
    *item = (entry){.move = *move};
    for (; *link; link = &(*link)->next)
        item->blockers += conflict(&(*link)->move, move);
    *link = item;
    mover->count++;
    return true;
}

static void start(const zc_mover *mover, zc_io *io) {
    mover->disk->start(mover->disk, io);
    if (mover->settings.single_submit)
        mover->disk->submit(mover->disk);
}

static entry *most_urgent(const zc_mover *mover) {
    entry *best = NULL;
    for (entry *item = mover->first; item; item = item->next)
        if (!item->blockers && item->issued < item->move.bytes && (!best || item->move.lane < best->move.lane))
            best = item;
    return best;
}

static void fill_queue(zc_mover *mover) {
    if (mover->in_flight && !mover->settings.overlaps)
        return;
    for (entry *item; mover->spare && (item = most_urgent(mover));) {
        const zc_move *move = &item->move;
        request *next = (request *)mover->spare;
        mover->spare = next->io.next;
        size_t bytes = zc_min(move->bytes - item->issued, (size_t)mover->settings.request_bytes);
        zc_extent extent = zc_volume_locate(move->volume, move->offset + item->issued, bytes);
        const zc_volume_file *file = &move->volume->files[extent.file];
        *next = (request){
            {move->writes, file->fd, move->memory + item->issued, extent.bytes, extent.offset}, item, file->name};
        item->issued += extent.bytes;
        item->in_flight++;
        mover->in_flight++;
        start(mover, &next->io);
    }
}

/* A short transfer goes on from its last whole sector; one that moved less than that has met the file's end. */
static bool resume(zc_io *io) {
    size_t done = io->result > 0 ? (size_t)io->result / ZC_SECTOR * ZC_SECTOR : 0;
    if (done == io->bytes || (!done && io->result != -EINTR && io->result != -EAGAIN))
        return false;
    io->memory += done;
    io->offset += done;
    io->bytes -= done;
    return true;
}

/* Some file systems accept O_DIRECT and then refuse the transfers, as Lustre does with less than a page of 64 KiB. */
static bool falls_back_to_cache(request *done) {
    if (done->io.result != -EINVAL || done->has_fallen_back)
        return false;
    done->has_fallen_back = true;
    return fcntl(done->io.fd, F_SETFL, 0) == 0;
}

/* The move, if this was its last request. */
static entry *complete(zc_mover *mover, request *done) {
    entry *item = done->owner;
    if (done->io.result != (int64_t)done->io.bytes && !item->move.error) {
        item->move.error = done->io.result < 0 ? (int)-done->io.result : done->io.writes ? ENOSPC : ENODATA;
        item->move.failed_file = done->file;
        item->issued = item->move.bytes;
    }
    retire(mover, &done->io);
    mover->in_flight--;
    return --item->in_flight == 0 && item->issued == item->move.bytes ? item : NULL;
}

static void remove_entry(zc_mover *mover, entry *item) {
    entry **link = &mover->first;
    while (*link != item)
        link = &(*link)->next;
    *link = item->next;
    for (entry *later = item->next; later; later = later->next)
        later->blockers -= conflict(&item->move, &later->move);
    mover->count--;
    free(item);
}

bool zc_mover_advance(zc_mover *mover, zc_move *ended) {
    for (zc_io *io; (io = mover->disk->reap(mover->disk));) {
        if (resume(io) || falls_back_to_cache((request *)io)) {
            start(mover, io);
            continue;
        }
        entry *item = complete(mover, (request *)io);
        if (item) {
            *ended = item->move;
            remove_entry(mover, item);
            return true;
        }
    }
    fill_queue(mover);
    mover->disk->submit(mover->disk);
    return false;
}

size_t zc_mover_count(const zc_mover *mover) {
    return mover->count;
}

uint64_t zc_mover_oldest(const zc_mover *mover, int lane) {
    const entry *item = mover->first;
    while (item && item->move.lane != lane)
        item = item->next;
    return item ? item->move.ticket : 0;
}
