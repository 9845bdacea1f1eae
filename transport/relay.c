#include "transport/relay.h"

#include <errno.h>
#include <math.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <sys/resource.h>
#include <unistd.h>

#include "base/machine.h"
#include "base/numbers.h"
#include "transport/listener.h"

/* Seconds for which a connection keeps its place against newcomers, until its first byte, the end of its greeting
 * and that of its handshake. */
#define SILENT_GRACE_S 0.02
#define GREETING_GRACE_S 0.1
#define HANDSHAKE_GRACE_S 1.0
#define LAST_WORDS_S 0.2

enum { OUTER, INNER };
enum { CHUNK = 16 << 10, PAUSE_MS = 20, RESERVED_DESCRIPTORS = 32, MOST_UNDRAINED = 64, MOST_PARTS = 16 };
/* ZMTP 3 and CurveZMQ fix these sizes. A server says more only to a client that it has admitted. */
enum { GREETING = 64, VERSION_AT = 10, CURVE_WELCOME = 170, CURVE_ERROR = 16, MORE_FLAG = 1, LONG_FLAG = 2 };

/* Where a client's bytes stand in ZMTP's framing. */
typedef struct framing {
    uint64_t body_left, size;
    int greeted, size_bytes_left, parts;
} framing;

typedef struct connection {
    int fds[2];      /* the inner one is made at the first byte */
    bool is_full[2]; /* that side takes no more for now */
    double since;
    uint64_t answered; /* bytes */
    framing input;
} connection;

struct zc_relay {
    zc_relay *next;
    zc_listener listener;
    zc_socket_address inner;
    bool is_local, is_read_slowly;
    int event_fd, count, capacity;
    double paused_until;
    pthread_t thread;
    _Atomic bool is_stopped, is_ending;
    _Atomic int undrained;
    connection *connections;
    struct pollfd *polled; /* the eventfd, the listener, and the connections' descriptors */
};

/* ZeroMQ's limits count whole messages, so it would keep every part of an endless one. False for such a message, and
 * for ZMTP's older framings. */
static bool follow(framing *f, const unsigned char *bytes, size_t size) {
    for (size_t at = 0; at < size;) {
        if (f->body_left) {
            size_t skipped = zc_min(f->body_left, size - at);
            f->body_left -= skipped;
            at += skipped;
            continue;
        }
        unsigned byte = bytes[at++];
        if (f->greeted < GREETING) {
            if ((f->greeted == 0 && byte != 0xff) || (f->greeted == VERSION_AT - 1 && !(byte & 1)) ||
                (f->greeted == VERSION_AT && byte < 3))
                return false;
            f->greeted++;
        } else if (f->size_bytes_left) {
            f->size = f->size << 8 | byte;
            f->body_left = --f->size_bytes_left ? 0 : f->size;
        } else {
            /* A command, which has a higher flag, ends no message. */
            f->parts = byte & ~(unsigned)LONG_FLAG ? f->parts + (int)(byte & MORE_FLAG) : 0;
            f->size_bytes_left = byte & LONG_FLAG ? 8 : 1;
            f->size = 0;
            if (f->parts > MOST_PARTS)
                return false;
        }
    }
    return true;
}

static void drop(zc_relay *relay, connection *its) {
    for (int side = OUTER; side <= INNER && its->fds[side] >= 0; side++) {
        shutdown(its->fds[side], SHUT_RDWR); /* a forked process may hold it too */
        close(its->fds[side]);
    }
    *its = relay->connections[--relay->count];
}

/* Descriptors are given lowest first, so a high one means that the program needs the rest for itself. */
static bool leaves_enough(int fd) {
    struct rlimit files;
    return fd >= 0 && (getrlimit(RLIMIT_NOFILE, &files) != 0 || (rlim_t)fd + RESERVED_DESCRIPTORS < files.rlim_cur);
}

static bool connect_inner(const zc_relay *relay, connection *its) {
    its->fds[INNER] = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
    return leaves_enough(its->fds[INNER]) &&
           connect(its->fds[INNER], (const struct sockaddr *)&relay->inner.value, relay->inner.size) == 0;
}

/* Only what the other side has taken leaves the socket, so the relay keeps no bytes. False once the connection ends. */
static bool pass_on(const zc_relay *relay, connection *its, int from) {
    unsigned char bytes[CHUNK];
    ssize_t size = recv(its->fds[from], bytes, sizeof bytes, MSG_PEEK);
    if (size <= 0)
        return size < 0 && errno == EAGAIN;
    if (its->fds[INNER] < 0 && !connect_inner(relay, its))
        return false;
    ssize_t sent = send(its->fds[!from], bytes, (size_t)size, MSG_NOSIGNAL);
    /* A side that has gone may still have last words to be read. */
    sent = sent >= 0 ? sent : errno == EAGAIN ? 0 : size;
    its->is_full[!from] = sent < size;
    its->answered += from == INNER ? (uint64_t)sent : 0;
    return !sent || (recv(its->fds[from], bytes, (size_t)sent, 0) == sent &&
                     (from == INNER || follow(&its->input, bytes, (size_t)sent)));
}

static double end_of_grace(const zc_relay *relay, const connection *its) {
    if (its->input.greeted < GREETING)
        return its->since + (its->input.greeted ? GREETING_GRACE_S : SILENT_GRACE_S);
    bool is_admitted = its->answered > GREETING + (relay->is_local ? 0U : CURVE_WELCOME + CURVE_ERROR);
    return is_admitted ? INFINITY : its->since + HANDSHAKE_GRACE_S;
}

/* Without probes, a connection whose other end has vanished would keep its place for ever. */
static void tune_tcp(int fd) {
    setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int));
    setsockopt(fd, SOL_SOCKET, SO_KEEPALIVE, &(int){1}, sizeof(int));
    setsockopt(fd, IPPROTO_TCP, TCP_KEEPIDLE, &(int){ZC_KEEPALIVE_S}, sizeof(int));
    setsockopt(fd, IPPROTO_TCP, TCP_KEEPINTVL, &(int){ZC_KEEPALIVE_S}, sizeof(int));
    setsockopt(fd, IPPROTO_TCP, TCP_KEEPCNT, &(int){ZC_KEEPALIVE_PROBES}, sizeof(int));
}

static bool is_this_user(int fd) {
    struct ucred peer;
    return getsockopt(fd, SOL_SOCKET, SO_PEERCRED, &peer, &(socklen_t){sizeof peer}) == 0 && peer.uid == geteuid();
}

/* Meanwhile newcomers wait in the kernel's backlog, which costs this process nothing. */
static void pause_admission(zc_relay *relay) {
    relay->paused_until = zc_now() + PAUSE_MS / 1000.0;
}

static bool make_room(zc_relay *relay) {
    for (int i = relay->count - 1; i >= 0 && relay->count == relay->capacity; i--)
        if (end_of_grace(relay, &relay->connections[i]) < zc_now())
            drop(relay, &relay->connections[i]);
    return relay->count < relay->capacity;
}

static void admit(zc_relay *relay) {
    if ((relay->is_read_slowly && relay->undrained >= MOST_UNDRAINED) || !make_room(relay)) {
        pause_admission(relay);
        return;
    }
    int fd = accept4(relay->listener.fd, NULL, NULL, SOCK_CLOEXEC | SOCK_NONBLOCK);
    if (fd < 0) {
        pause_admission(relay);
    } else if (!leaves_enough(fd) || (relay->is_local && !is_this_user(fd))) {
        close(fd);
    } else {
        if (!relay->is_local)
            tune_tcp(fd);
        relay->connections[relay->count++] = (connection){{fd, -1}, .since = zc_now()};
        relay->undrained += relay->is_read_slowly;
    }
}

static nfds_t list_descriptors(zc_relay *relay, bool admits) {
    relay->polled[0] = (struct pollfd){relay->event_fd, POLLIN};
    relay->polled[1] = (struct pollfd){admits ? relay->listener.fd : -1, POLLIN};
    for (int i = 0; i < 2 * relay->count; i++) {
        const connection *its = &relay->connections[i / 2];
        short events = (short)((its->is_full[!(i % 2)] ? 0 : POLLIN) | (its->is_full[i % 2] ? POLLOUT : 0));
        relay->polled[2 + i] = (struct pollfd){events ? its->fds[i % 2] : -1, events};
    }
    return 2 + 2 * (nfds_t)relay->count;
}

static void serve(zc_relay *relay, connection *its, const struct pollfd polled[2]) {
    bool is_open = !relay->is_stopped || its->fds[INNER] >= 0;
    for (int side = OUTER; side <= INNER; side++)
        if (polled[side].revents & ~POLLIN)
            its->is_full[side] = false;
    for (int side = OUTER; is_open && side <= INNER; side++)
        if (polled[side].revents & ~POLLOUT && !its->is_full[!side])
            is_open = pass_on(relay, its, side);
    if (!is_open)
        drop(relay, its);
}

static void *run(void *context) {
    zc_relay *relay = context;
    zc_thread_prefer_latency();
    for (double end = INFINITY; (!relay->is_stopped || relay->count) && zc_now() < end;) {
        if (relay->is_stopped)
            zc_listener_close(&relay->listener);
        bool is_paused = zc_now() < relay->paused_until;
        nfds_t count = list_descriptors(relay, !is_paused);
        if (poll(relay->polled, count, is_paused || isfinite(end) ? PAUSE_MS : -1) < 0)
            usleep(1000 * PAUSE_MS);
        if (relay->polled[0].revents)
            eventfd_read(relay->event_fd, &(eventfd_t){0});
        for (int i = relay->count - 1; i >= 0; i--)
            serve(relay, &relay->connections[i], &relay->polled[2 + 2 * i]);
        if (relay->polled[1].revents && !relay->is_stopped)
            admit(relay);
        if (relay->is_ending)
            end = fmin(end, zc_now() + LAST_WORDS_S);
    }
    while (relay->count)
        drop(relay, relay->connections);
    zc_listener_close(&relay->listener);
    return NULL;
}

static void release(zc_relay *relay) {
    zc_listener_close(&relay->listener);
    if (relay->event_fd >= 0)
        close(relay->event_fd);
    free(relay->connections);
    free(relay->polled);
    free(relay);
}

static zc_status open_and_run(zc_relay *relay, const zc_relay_options *options) {
    if (relay->event_fd < 0)
        return ZC_FAIL(ZC_ERR_SYSTEM, "cannot make an eventfd: %s", strerror(errno));
    relay->connections = calloc((size_t)relay->capacity, sizeof *relay->connections);
    relay->polled = calloc(2 + 2 * (size_t)relay->capacity, sizeof *relay->polled);
    if (!relay->connections || !relay->polled)
        return ZC_NO_MEMORY();
    zc_endpoint_parse(options->inner, &relay->inner);
    ZC_TRY(zc_listener_open(options->endpoint, &relay->listener));
    return zc_thread_start(&relay->thread, "zc-relay", run, relay);
}

zc_status zc_relay_start(const zc_relay_options *options, zc_relay **relays) {
    zc_relay *relay = malloc(sizeof *relay);
    if (!relay)
        return ZC_NO_MEMORY();
    *relay = (zc_relay){.next = *relays,
                        .listener.fd = -1,
                        .is_local = strncmp(options->endpoint, "ipc:", strlen("ipc:")) == 0,
                        .is_read_slowly = options->is_read_slowly,
                        .event_fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK),
                        .capacity = options->connections};
    zc_status status = open_and_run(relay, options);
    if (status == ZC_OK)
        *relays = relay;
    else
        release(relay);
    return status;
}

const char *zc_relay_endpoint(const zc_relay *relay) {
    return relay->listener.endpoint;
}

void zc_relay_note_drained(zc_relay *relay) {
    relay->undrained = 0;
}

void zc_relay_stop_listening(zc_relay *relay) {
    relay->is_stopped = true;
    eventfd_write(relay->event_fd, 1);
}

void zc_relay_destroy(zc_relay **relays) {
    while (*relays) {
        zc_relay *relay = *relays;
        *relays = relay->next;
        relay->is_ending = true;
        zc_relay_stop_listening(relay);
        pthread_join(relay->thread, NULL);
        release(relay);
    }
}
