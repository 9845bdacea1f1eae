#include "transport/shm/region.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/machine.h"
#include "base/numbers.h"

#ifndef MADV_COLLAPSE
#define MADV_COLLAPSE 25
#endif

enum { HUGE_PAGE = 2 << 20 };

int zc_region_make(size_t bytes, zc_region_ticket *ticket) {
    *ticket = (zc_region_ticket){.fd = -1};
    /* Growing past this limit would end the process with SIGXFSZ. */
    struct rlimit limit;
    if (getrlimit(RLIMIT_FSIZE, &limit) == 0 && bytes > limit.rlim_cur)
        return EFBIG;
    int fd = memfd_create("zerocast", MFD_CLOEXEC);
    if (fd < 0)
        return errno;
    struct stat file;
    if (ftruncate(fd, (off_t)bytes) != 0 || fstat(fd, &file) != 0) {
        int error = errno;
        close(fd);
        return error;
    }
    *ticket = (zc_region_ticket){getpid(), fd, (int64_t)file.st_ino};
    return 0;
}

void zc_region_close_ticket(zc_region_ticket *ticket) {
    if (ticket->fd >= 0)
        close((int)ticket->fd);
    ticket->fd = -1;
}

/* Huge pages need the address and the file offset aligned alike. */
static int map_aligned(int fd, size_t bytes, void **memory) {
    size_t page = (size_t)getpagesize(), span = zc_round_up(bytes, page);
    char *wide = mmap(NULL, span + HUGE_PAGE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (wide == MAP_FAILED)
        return errno;
    size_t skip = zc_round_up((uintptr_t)wide, HUGE_PAGE) - (uintptr_t)wide;
    if (mmap(wide + skip, span, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, fd, 0) == MAP_FAILED) {
        int error = errno;
        munmap(wide, span + HUGE_PAGE);
        return error;
    }
    if (skip)
        munmap(wide, skip);
    munmap(wide + skip + span, HUGE_PAGE - skip);
    madvise(wide + skip, span, MADV_DONTFORK);
    *memory = wide + skip;
    return 0;
}

int zc_region_map(const zc_region_ticket *ticket, size_t bytes, void **memory) {
    char path[64];
    snprintf(path, sizeof path, "/proc/%lld/fd/%lld", (long long)ticket->pid, (long long)ticket->fd);
    /* From another process namespace the path may name some other process's file, which must stay shut. */
    struct stat file;
    if (stat(path, &file) != 0)
        return errno;
    if ((int64_t)file.st_ino != ticket->inode || (size_t)file.st_size != bytes)
        return ESRCH;
    int fd = open(path, O_RDWR | O_CLOEXEC);
    if (fd < 0)
        return errno;
    int error = map_aligned(fd, bytes, memory);
    close(fd);
    return error;
}

int zc_region_populate(void *part, size_t bytes) {
    /* Most systems give shared memory huge pages only when asked like this, and only where a page exists. */
    size_t first = zc_round_up((uintptr_t)part, HUGE_PAGE) - (uintptr_t)part;
    for (size_t at = first; at + HUGE_PAGE <= bytes; at += HUGE_PAGE)
        if (!zc_pages_populate((char *)part + at, 1) || madvise((char *)part + at, HUGE_PAGE, MADV_COLLAPSE) != 0)
            break;
    return zc_pages_populate(part, bytes) ? 0 : ENOMEM;
}

void zc_region_unmap(void *memory, size_t bytes) {
    zc_pages_release(memory, bytes);
}
