/* Preloaded, it delays threads at random where they wait for or wake each other, so that rare orders become common.
 * $JITTER_SEED chooses the delays. */
#include <dlfcn.h>
#include <errno.h>
#include <poll.h>
#include <pthread.h>
#include <stdint.h>
#include <stdlib.h>
#include <sys/epoll.h>
#include <sys/socket.h>
#include <time.h>
#include <unistd.h>

#include "base/numbers.h"

/* A delay that is twice as long is half as likely: from 64 microseconds to 131 milliseconds. */
enum { SHORTEST_NS = 64000, LENGTHS = 12, PACES = 8 };

static void delay(void) {
    static _Atomic uint64_t threads;
    static _Thread_local uint64_t state, pace;
    if (!state) {
        const char *seed = getenv("JITTER_SEED"), *rank = getenv("RANK");
        state = zc_mix(zc_mix(seed ? strtoull(seed, NULL, 10) : 0, rank ? strtoull(rank, NULL, 10) : 0), threads++);
        pace = (state >> 32) % PACES; /* a few threads fall far behind the others */
    }
    state = zc_mix(state, 1);
    uint64_t length = (state >> 56) % LENGTHS;
    if (state % (1ULL << (length + pace)) == 0) {
        int before = errno;
        nanosleep(&(struct timespec){.tv_nsec = (long)SHORTEST_NS << length}, NULL);
        errno = before;
    }
}

#define DELAYED(type, name, parameters, arguments)                \
    __attribute__((visibility("default"))) type name parameters { \
        static void *_Atomic real;                                \
        if (!real)                                                \
            real = dlsym(RTLD_NEXT, #name);                       \
        delay();                                                  \
        type result = ((__typeof__(&name))real)arguments;         \
        delay();                                                  \
        return result;                                            \
    }

DELAYED(int, poll, (struct pollfd * fds, nfds_t count, int timeout), (fds, count, timeout))
DELAYED(int, epoll_wait, (int fd, struct epoll_event *events, int count, int timeout), (fd, events, count, timeout))
DELAYED(ssize_t, write, (int fd, const void *data, size_t bytes), (fd, data, bytes))
DELAYED(ssize_t, send, (int fd, const void *data, size_t bytes, int flags), (fd, data, bytes, flags))
DELAYED(int, pthread_mutex_unlock, (pthread_mutex_t * lock), (lock))
