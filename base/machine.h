/* What the operating system offers this process: time, cores, memory and threads. */
#pragma once

#include <pthread.h>

#include "base/status.h"

/* Seconds on a clock that never jumps. */
double zc_now(void);
/* Seconds since 1970. */
double zc_calendar_time(void);
uint64_t zc_random(void);

/* What limits this process's threads. Processes with the same digest share that limit. */
typedef struct zc_cores {
    int in_mask;  /* of its affinity */
    double quota; /* of its cgroups, or infinity */
    uint64_t mask_digest, quota_digest;
} zc_cores;

zc_cores zc_cores_find(void);
/* At least 1. */
int zc_cores_share(const zc_cores *cores, int ranks_on_mask, int ranks_on_quota);
int zc_usable_cores(void);
/* The same for all processes that can share memory and local sockets, and so for no two containers. */
uint64_t zc_node_digest(void);
/* Raises the soft limit on descriptors towards `wanted`, as far as it may. Returns the limit then. */
uint64_t zc_descriptors_allow(uint64_t wanted);
/* The least of the machine's free memory and what its cgroups leave. */
uint64_t zc_available_memory(void);

typedef struct zc_program_name {
    char text[256];
} zc_program_name;
/* Without its folder. For Python, it is that of the script or module. */
zc_program_name zc_name_program(void);

/* Starts a thread with all signals blocked, which leaves signals to the host. */
zc_status zc_thread_start(pthread_t *thread, const char *name, void *(*run)(void *), void *context);
/* Asks the scheduler for short slices, so that this thread gets a busy core as soon as it wakes. */
void zc_thread_prefer_latency(void);

/* False if the time ran out. */
bool zc_wait_at_most(pthread_cond_t *condition, pthread_mutex_t *lock, double seconds);

/* Anonymous memory: zeroed, on huge pages where the system has them, and resident. */
zc_status zc_pages_reserve(size_t bytes, void **memory);
/* The same, but not resident yet. */
zc_status zc_pages_reserve_vacant(size_t bytes, void **memory);
void zc_pages_release(void *memory, size_t bytes);
/* Makes mapped pages resident, and keeps their contents. False if memory ran out. */
bool zc_pages_populate(void *memory, size_t bytes);
/* Gives the pages back, and keeps their addresses, at which zeros are read from then on. */
void zc_pages_vacate(void *memory, size_t bytes);

/* A descriptor that becomes readable when the process ends, or -1 where the system cannot give one. */
int zc_process_watch(int64_t pid);

/* Whether this is "cpu", "auto", "cuda" or "cuda:N". */
zc_status zc_check_device_name(const char *name);
