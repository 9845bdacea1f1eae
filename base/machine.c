#include "base/machine.h"

#include <errno.h>
#include <limits.h>
#include <math.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <sys/mman.h>
#include <sys/random.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#include "base/cgroup.h"
#include "base/numbers.h"
#include "base/text.h"

#ifndef MADV_POPULATE_WRITE
#define MADV_POPULATE_WRITE 23
#endif

enum { SMALLEST_PAGE = 4096, SHORT_SLICE_NS = 100000, MOST_CORES = 8192 };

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

zc_cores zc_cores_find(void) {
    zc_cgroup_limits limits = zc_cgroup_read("/proc/self");
    zc_cores cores = {1, limits.cores, 0, limits.core_pool};
    uint64_t mask[MOST_CORES / 64] = {0};
    if (sched_getaffinity(0, sizeof mask, (cpu_set_t *)mask) == 0)
        cores.in_mask = CPU_COUNT_S(sizeof mask, (cpu_set_t *)mask);
    for (size_t i = 0; i < ZC_COUNT_OF(mask); i++)
        cores.mask_digest = zc_mix(cores.mask_digest, mask[i]);
    return cores;
}

int zc_cores_share(const zc_cores *cores, int ranks_on_mask, int ranks_on_quota) {
    return (int)fmax(1, fmin((double)cores->in_mask / ranks_on_mask, cores->quota / ranks_on_quota));
}

int zc_usable_cores(void) {
    zc_cores cores = zc_cores_find();
    return zc_cores_share(&cores, 1, 1);
}

uint64_t zc_node_digest(void) {
    static const char *const namespaces[] = {"/proc/self/ns/pid", "/proc/thread-self/ns/net"};
    char names[2][HOST_NAME_MAX + 1] = {""};
    uint64_t digest = geteuid();
    /* Machines that were resumed from one snapshot have one boot id. */
    gethostname(names[0], HOST_NAME_MAX);
    FILE *boot = fopen("/proc/sys/kernel/random/boot_id", "re");
    if (boot && !fgets(names[1], sizeof names[1], boot))
        names[1][0] = '\0';
    if (boot)
        fclose(boot);
    for (size_t i = 0; i < 2; i++) {
        struct stat file;
        digest = zc_mix(digest, stat(namespaces[i], &file) == 0 ? file.st_ino : 0);
        for (const char *letter = names[i]; *letter; letter++)
            digest = zc_mix(digest, (unsigned char)*letter);
    }
    return digest;
}

uint64_t zc_descriptors_allow(uint64_t wanted) {
    struct rlimit files;
    if (getrlimit(RLIMIT_NOFILE, &files) != 0)
        return wanted;
    struct rlimit raised = {zc_min(wanted, files.rlim_max), files.rlim_max};
    return files.rlim_cur < raised.rlim_cur && setrlimit(RLIMIT_NOFILE, &raised) == 0 ? raised.rlim_cur
                                                                                      : files.rlim_cur;
}

uint64_t zc_available_memory(void) {
    uint64_t least = zc_read_figure("/proc", "meminfo", "MemAvailable:", UINT64_MAX / 1024) * 1024;
    return zc_min(least, zc_cgroup_read("/proc/self").memory);
}

zc_program_name zc_name_program(void) {
    zc_program_name name;
    snprintf(name.text, sizeof name.text, "%s", program_invocation_short_name);
    FILE *file = strncmp(name.text, "python", strlen("python")) == 0 ? fopen("/proc/self/cmdline", "re") : NULL;
    char *word = NULL;
    bool is_module = false;
    for (size_t room = 0; file && getdelim(&word, &room, '\0', file) > 0; is_module = strcmp(word, "-m") == 0) {
        const char *suffix = strrchr(word, '.');
        if (is_module || (suffix && strcmp(suffix, ".py") == 0)) {
            snprintf(name.text, sizeof name.text, "%s", basename(word));
            break;
        }
    }
    free(word);
    if (file)
        fclose(file);
    return name;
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
    /* MADV_REMOVE is for shared pages, and refuses private ones. */
    if (madvise(memory, bytes, MADV_REMOVE) != 0)
        madvise(memory, bytes, MADV_DONTNEED);
}

bool zc_pages_populate(void *memory, size_t bytes) {
    if (madvise(memory, bytes, MADV_POPULATE_WRITE) == 0)
        return true;
    if (errno != EINVAL)
        return false;
    for (size_t at = 0; at < bytes; at += SMALLEST_PAGE) /* before Linux 5.14 */
        __atomic_fetch_add((volatile char *)memory + at, 0, __ATOMIC_RELAXED);
    return true;
}

static zc_status map_pages(size_t bytes, bool populates, void **memory) {
    *memory = NULL;
    if (!bytes)
        return ZC_OK;
    void *pages = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (pages != MAP_FAILED) {
        madvise(pages, bytes, MADV_HUGEPAGE);
        /* A caller that forks data loaders must not turn every later write into a copy. */
        madvise(pages, bytes, MADV_DONTFORK);
        if (!populates || zc_pages_populate(pages, bytes)) {
            *memory = pages;
            return ZC_OK;
        }
        zc_pages_release(pages, bytes);
    }
    return ZC_FAIL(ZC_ERR_MEMORY, "the system refused %s of memory", zc_bytes_label(bytes).text);
}

zc_status zc_pages_reserve(size_t bytes, void **memory) {
    return map_pages(bytes, true, memory);
}

zc_status zc_pages_reserve_vacant(size_t bytes, void **memory) {
    return map_pages(bytes, false, memory);
}

void zc_pages_release(void *memory, size_t bytes) {
    /* TSan forgets only the whole pages of a range, and would see races with whatever is mapped there next. */
    if (memory)
        munmap(memory, zc_round_up(bytes, (size_t)getpagesize()));
}

int zc_process_watch(int64_t pid) {
    int watch = (int)syscall(SYS_pidfd_open, (pid_t)pid, 0);
    /* The other two errors say that the number now belongs to a thread or a group, and to no process. */
    bool has_ended = watch < 0 && (errno == ESRCH || (pid > 0 && (errno == EINVAL || errno == ENOENT)));
    return has_ended ? eventfd(1, EFD_CLOEXEC) : watch;
}

zc_status zc_check_device_name(const char *name) {
    const char *digits = strncmp(name, "cuda:", strlen("cuda:")) == 0 ? name + strlen("cuda:") : "";
    bool numbered = *digits && strlen(digits) < 4 && strspn(digits, "0123456789") == strlen(digits);
    if (numbered || strcmp(name, "cpu") == 0 || strcmp(name, "cuda") == 0 || strcmp(name, "auto") == 0)
        return ZC_OK;
    return ZC_FAIL(ZC_ERR_INPUT, "there is no device \"%.80s\"; the devices are auto, cpu, cuda and cuda:N", name);
}
