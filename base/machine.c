#include "base/machine.h"

#include <errno.h>
#include <limits.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <sys/mman.h>
#include <sys/random.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#include "base/numbers.h"
#include "base/text.h"

#ifndef MADV_POPULATE_WRITE
#define MADV_POPULATE_WRITE 23
#endif

enum { SMALLEST_PAGE = 4096, SHORT_SLICE_NS = 100000 };

double zc_now(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + 1e-9 * (double)now.tv_nsec;
}

double zc_calendar_time(void) {
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    return (double)now.tv_sec + 1e-9 * (double)now.tv_nsec;
}

uint64_t zc_random(void) {
    uint64_t value;
    if (getrandom(&value, sizeof value, 0) != sizeof value)
        value = zc_mix(zc_double_bits(zc_now()), (uint64_t)getpid());
    return value;
}

int zc_usable_cores(void) {
    cpu_set_t cores;
    return sched_getaffinity(0, sizeof cores, &cores) == 0 ? CPU_COUNT(&cores) : 1;
}

/* The number that follows `label` at the start of a line, or `otherwise`. */
static uint64_t read_figure(const char *folder, const char *name, const char *label, uint64_t otherwise) {
    char line[PATH_MAX + 64];
    snprintf(line, sizeof line, "%s/%s", folder, name);
    FILE *file = fopen(line, "re");
    if (!file)
        return otherwise;
    while (fgets(line, sizeof line, file)) {
        if (strncmp(line, label, strlen(label)) != 0)
            continue;
        char *digits = line + strlen(label), *end;
        uint64_t value = strtoull(digits, &end, 10);
        if (end != digits)
            otherwise = value;
        break;
    }
    fclose(file);
    return otherwise;
}

static uint64_t left_under(uint64_t limit, uint64_t used) {
    return limit > used ? limit - used : 0;
}

/* File pages are charged to a cgroup too, but give way; anonymous and shared pages do not. */
static uint64_t cgroup_headroom(void) {
    char folder[PATH_MAX] = "/sys/fs/cgroup", line[PATH_MAX - 16];
    size_t root = strlen(folder);
    FILE *file = fopen("/proc/self/cgroup", "re");
    while (file && fgets(line, sizeof line, file))
        if (strncmp(line, "0::", 3) == 0)
            snprintf(folder + root, sizeof folder - root, "%.*s", (int)strcspn(line + 3, "\n"), line + 3);
    if (file)
        fclose(file);
    const char *version1 = "/sys/fs/cgroup/memory";
    uint64_t least = left_under(read_figure(version1, "memory.limit_in_bytes", "", UINT64_MAX),
                                read_figure(version1, "memory.stat", "total_rss ", 0));
    for (; strlen(folder) >= root; *strrchr(folder, '/') = '\0') {
        uint64_t used =
            read_figure(folder, "memory.stat", "anon ", 0) + read_figure(folder, "memory.stat", "shmem ", 0);
        least = zc_min(least, left_under(read_figure(folder, "memory.max", "", UINT64_MAX), used));
    }
    return least;
}

uint64_t zc_available_memory(void) {
    uint64_t least = read_figure("/proc", "meminfo", "MemAvailable:", UINT64_MAX / 1024) * 1024;
    return zc_min(least, cgroup_headroom());
}

zc_status zc_thread_start(pthread_t *thread, const char *name, void *(*run)(void *), void *context) {
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    int error = pthread_create(thread, NULL, run, context);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    if (error)
        return ZC_FAIL(ZC_ERR_SYSTEM, "cannot start the thread %s: %s", name, strerror(error));
    pthread_setname_np(*thread, name);
    return ZC_OK;
}

void zc_thread_prefer_latency(void) {
    struct {
        uint32_t size, policy;
        uint64_t flags;
        int32_t nice;
        uint32_t priority;
        uint64_t runtime, deadline, period;
    } attributes = {0};
    /* Linux 6.12 and later take `runtime` as the slice of an ordinary thread. Older ones ignore it. */
    if (syscall(SYS_sched_getattr, 0, &attributes, sizeof attributes, 0) == 0 && attributes.policy == SCHED_OTHER) {
        attributes.runtime = SHORT_SLICE_NS;
        syscall(SYS_sched_setattr, 0, &attributes, 0);
    }
}

bool zc_wait_at_most(pthread_cond_t *condition, pthread_mutex_t *lock, double seconds) {
    double due = zc_now() + seconds;
    struct timespec when = {(time_t)due, (long)((due - (double)(time_t)due) * 1e9)};
    return pthread_cond_clockwait(condition, lock, CLOCK_MONOTONIC, &when) != ETIMEDOUT;
}

void zc_pages_vacate(void *memory, size_t bytes) {
    /* The first is for shared pages, and refuses private ones. */
    if (madvise(memory, bytes, MADV_REMOVE) != 0)
        madvise(memory, bytes, MADV_DONTNEED);
}

bool zc_pages_populate(void *memory, size_t bytes) {
    if (madvise(memory, bytes, MADV_POPULATE_WRITE) == 0)
        return true;
    if (errno != EINVAL)
        return false;
    for (size_t at = 0; at < bytes; at += SMALLEST_PAGE) /* before Linux 5.14 */
        ((volatile char *)memory)[at] = 0;
    return true;
}

zc_status zc_pages_reserve(size_t bytes, void **memory) {
    *memory = NULL;
    if (!bytes)
        return ZC_OK;
    void *pages = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (pages != MAP_FAILED) {
        madvise(pages, bytes, MADV_HUGEPAGE);
        /* A host that forks data loaders must not turn every later write into a copy. */
        madvise(pages, bytes, MADV_DONTFORK);
        if (zc_pages_populate(pages, bytes)) {
            *memory = pages;
            return ZC_OK;
        }
        zc_pages_release(pages, bytes);
    }
    return ZC_FAIL(ZC_ERR_MEMORY, "the system refused %s of memory", zc_bytes_label(bytes).text);
}

void zc_pages_release(void *memory, size_t bytes) {
    /* TSan forgets only the whole pages of a range, and would see races with whatever is mapped there next. */
    if (memory)
        munmap(memory, zc_round_up(bytes, (size_t)getpagesize()));
}

int zc_process_watch(int64_t pid) {
    int watch = (int)syscall(SYS_pidfd_open, (pid_t)pid, 0);
    return watch < 0 && errno == ESRCH ? eventfd(1, EFD_CLOEXEC) : watch;
}

zc_status zc_check_device_name(const char *name) {
    const char *digits = strncmp(name, "cuda:", strlen("cuda:")) == 0 ? name + strlen("cuda:") : "";
    bool numbered = *digits && strlen(digits) < 4 && strspn(digits, "0123456789") == strlen(digits);
    if (numbered || strcmp(name, "cpu") == 0 || strcmp(name, "cuda") == 0 || strcmp(name, "auto") == 0)
        return ZC_OK;
    return ZC_FAIL(ZC_ERR_INPUT, "there is no device \"%.80s\"; the devices are auto, cpu, cuda and cuda:N", name);
}
