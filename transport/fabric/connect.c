/* Makes all of a rank's connections at the start. Only a rank that has the listener's password is accepted, and once
 * all have come the port is closed, so a running job has nothing that a stranger could connect to. */
#include <dirent.h>
#include <errno.h>
#include <math.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <rdma/fi_cm.h>
#include <sodium.h>
#include <stdlib.h>
#include <string.h>

#include "base/machine.h"
#include "transport/fabric/session.h"

enum { SLICE_MS = 20, QUEUE_ENTRIES = 64, LONGEST_GREETING = 256, GREETING_WAIT_US = 1000 };
/* Two sockets, and a queue's three. */
enum { DESCRIPTORS_PER_PEER = 5, OTHER_DESCRIPTORS = 1024 };

#define CLOSE(object) ((object) ? (void)fi_close(&(object)->fid) : (void)0, (object) = NULL)

typedef struct greeting {
    int32_t rank;
    unsigned char password[sizeof((zc_fabric_address){0}).password];
} greeting;

static bool is_peer(const zc_fabric *fabric, int rank) {
    int size = fabric->options.node_size;
    return rank >= 0 && rank < fabric->options.ranks && (size == 1 || rank / size != fabric->options.rank / size);
}

/* The provider reads a greeting with blocking calls, and keeps a descriptor for each silent connection. Accepted
 * sockets inherit the options that bound both, but libfabric does not hand out its listener, so it is looked for. */
static zc_status guard_listener(const zc_fabric *fabric, const struct sockaddr_storage *address, size_t size) {
    DIR *descriptors = opendir("/proc/self/fd");
    bool is_guarded = false;
    for (const struct dirent *entry; descriptors && (entry = readdir(descriptors));) {
        struct sockaddr_storage bound = {0};
        int fd = (int)strtol(entry->d_name, NULL, 10), silence_s = (int)fmin(3600, ceil(fabric->options.timeout_s));
        if (getsockname(fd, (struct sockaddr *)&bound, &(socklen_t){sizeof bound}) == 0 &&
            memcmp(&bound, address, size) == 0)
            is_guarded |= setsockopt(fd, IPPROTO_TCP, TCP_DEFER_ACCEPT, &silence_s, sizeof silence_s) == 0 &&
                          setsockopt(fd, SOL_SOCKET, SO_RCVTIMEO, &(struct timeval){0, GREETING_WAIT_US},
                                     sizeof(struct timeval)) == 0;
    }
    if (descriptors)
        closedir(descriptors);
    return is_guarded ? ZC_OK
                      : ZC_FAIL(ZC_ERR_SYSTEM, "rank %d cannot find libfabric's listener in /proc/self/fd",
                                fabric->options.rank);
}

static zc_status open_queue(zc_fabric *fabric, zc_fabric_queue *queue) {
    struct fi_cq_attr attributes = {.size = QUEUE_ENTRIES, .format = FI_CQ_FORMAT_MSG, .wait_obj = FI_WAIT_FD};
    ZC_TRY(zc_fabric_check(fabric, fi_cq_open(fabric->domain, &attributes, &queue->cq, NULL), "open a queue"));
    return zc_fabric_check(fabric, fi_control(&queue->cq->fid, FI_GETWAIT, &queue->fd), "wait for a queue");
}

static in_port_t *port_in(void *address) {
    return ((struct sockaddr *)address)->sa_family == AF_INET ? &((struct sockaddr_in *)address)->sin_port
                                                              : &((struct sockaddr_in6 *)address)->sin6_port;
}

static zc_status listen_at(zc_fabric *fabric, int port) {
    const zc_fabric_options *options = &fabric->options;
    struct sockaddr_storage address = {0};
    size_t size = sizeof address;
    *port_in(fabric->info->src_addr) = htons((uint16_t)port);
    CLOSE(fabric->listener);
    int result = fi_passive_ep(fabric->fabric, fabric->info, &fabric->listener, NULL);
    result = result ? result : fi_pep_bind(fabric->listener, &fabric->events->fid, 0);
    result = result ? result : fi_getname(&fabric->listener->fid, &address, &size);
    ZC_TRY(result ? ZC_OK : guard_listener(fabric, &address, size));
    result = result ? result : fi_listen(fabric->listener);
    if (result)
        return ZC_FAIL(result == -FI_EADDRINUSE ? ZC_ERR_INPUT : ZC_ERR_SYSTEM,
                       "rank %d cannot listen for tensors at %s:%d: %s", options->rank, options->listens, port,
                       fabric->library.strerror(-result));
    fabric->addresses[options->rank].port = ntohs(*port_in(&address));
    return ZC_OK;
}

zc_status zc_fabric_listen(zc_fabric *fabric) {
    const zc_fabric_options *options = &fabric->options;
    zc_descriptors_allow((uint64_t)options->ranks * DESCRIPTORS_PER_PEER + OTHER_DESCRIPTORS);
    ZC_TRY(zc_fabric_check(fabric, fabric->library.fabric(fabric->info->fabric_attr, &fabric->fabric, NULL), "start"));
    ZC_TRY(zc_fabric_check(fabric, fi_domain(fabric->fabric, fabric->info, &fabric->domain, NULL), "start"));
    ZC_TRY(zc_fabric_check(
        fabric, fi_eq_open(fabric->fabric, &(struct fi_eq_attr){.wait_obj = FI_WAIT_FD}, &fabric->events, NULL),
        "start"));
    ZC_TRY(open_queue(fabric, &fabric->sends));
    zc_status status = ZC_ERR_INPUT;
    for (int port = options->first_port; status == ZC_ERR_INPUT && port <= options->last_port; port++)
        status = listen_at(fabric, port);
    if (status == ZC_ERR_INPUT && options->first_port)
        return ZC_FAIL(status, "ZEROCAST_PORT_RANGE has no free port left: %s", zc_last_error());
    ZC_TRY(status);
    randombytes_buf(fabric->addresses[options->rank].password, sizeof fabric->addresses->password);
    /* Outgoing connections take whatever address and port the system gives them. */
    free(fabric->info->src_addr);
    fabric->info->src_addr = NULL;
    fabric->info->src_addrlen = 0;
    return ZC_OK;
}

static zc_status open_endpoint(zc_fabric *fabric, struct fi_info *info, zc_fabric_connection *connection) {
    int result = fi_endpoint(fabric->domain, info, &connection->endpoint, connection);
    result = result ? result : fi_ep_bind(connection->endpoint, &fabric->events->fid, 0);
    result = result ? result : fi_ep_bind(connection->endpoint, &connection->queue->cq->fid, FI_TRANSMIT | FI_RECV);
    return zc_fabric_check(fabric, result ? result : fi_enable(connection->endpoint), "open an endpoint");
}

static zc_status fail_to_reach(const zc_fabric *fabric, int rank, const char *cause) {
    const zc_fabric_address *its = &fabric->addresses[rank];
    return ZC_FAIL(ZC_ERR_PEER, "rank %d cannot connect to rank %d at %.*s:%d, its port for tensors: %s",
                   fabric->options.rank, rank, (int)sizeof its->host, its->host, its->port, cause);
}

static zc_status call(zc_fabric *fabric, int rank) {
    const zc_fabric_address *its = &fabric->addresses[rank];
    zc_fabric_connection *out = &fabric->peers[rank].out;
    greeting hello = {fabric->options.rank};
    struct sockaddr_storage address;
    memcpy(hello.password, its->password, sizeof hello.password);
    if (!zc_fabric_parse(its->host, its->port, &address, &(size_t){0}))
        return fail_to_reach(fabric, rank, "that is no address");
    out->queue = &fabric->sends;
    ZC_TRY(open_endpoint(fabric, fabric->info, out));
    int result = fi_connect(out->endpoint, &address, &hello, sizeof hello);
    return result ? fail_to_reach(fabric, rank, fabric->library.strerror(-result)) : ZC_OK;
}

static zc_status answer(zc_fabric *fabric, const struct fi_eq_cm_entry *request, size_t size) {
    greeting hello = {-1};
    if (size == sizeof *request + sizeof hello)
        memcpy(&hello, request->data, sizeof hello);
    if (!is_peer(fabric, hello.rank) || fabric->peers[hello.rank].in.endpoint ||
        sodium_memcmp(hello.password, fabric->addresses[fabric->options.rank].password, sizeof hello.password) != 0) {
        fi_reject(fabric->listener, request->info->handle, NULL, 0);
        return ZC_OK;
    }
    zc_fabric_peer *peer = &fabric->peers[hello.rank];
    ZC_TRY(open_queue(fabric, peer->in.queue = &peer->receives));
    ZC_TRY(open_endpoint(fabric, request->info, &peer->in));
    return zc_fabric_check(fabric, fi_accept(peer->in.endpoint, NULL, 0), "accept a connection");
}

static zc_status take_error(const zc_fabric *fabric) {
    struct fi_eq_err_entry error = {0};
    ZC_TRY(zc_fabric_check(fabric, fi_eq_readerr(fabric->events, &error, 0), "read an error"));
    for (int rank = 0; error.fid && rank < fabric->options.ranks; rank++)
        if (error.fid->context == &fabric->peers[rank].out)
            return fail_to_reach(fabric, rank, fabric->library.strerror(error.err));
    return ZC_FAIL(ZC_ERR_PEER, "rank %d cannot accept a connection for tensors: %s", fabric->options.rank,
                   fabric->library.strerror(error.err));
}

/* Sleeps a little if there is none. */
static zc_status take_event(zc_fabric *fabric, int *missing) {
    _Alignas(struct fi_eq_cm_entry) char room[sizeof(struct fi_eq_cm_entry) + LONGEST_GREETING];
    struct fi_eq_cm_entry *entry = (struct fi_eq_cm_entry *)room;
    uint32_t kind = 0;
    errno = 0; /* the provider would take an old EAGAIN for the reason of a short read */
    ssize_t size = fi_eq_read(fabric->events, &kind, room, sizeof room, 0);
    if (size == -FI_EAGAIN) {
        struct pollfd event_fd = {.fd = -1, .events = POLLIN};
        fi_control(&fabric->events->fid, FI_GETWAIT, &event_fd.fd);
        if (fi_trywait(fabric->fabric, &(struct fid *){&fabric->events->fid}, 1) == 0)
            poll(&event_fd, 1, SLICE_MS);
        return ZC_OK;
    }
    zc_status status = size == -FI_EAVAIL ? take_error(fabric) : zc_fabric_check(fabric, size, "read an event");
    if (status == ZC_OK && kind == FI_CONNECTED) {
        ((zc_fabric_connection *)entry->fid->context)->is_up = true;
        --*missing;
    } else if (status == ZC_OK && kind == FI_CONNREQ) {
        status = answer(fabric, entry, (size_t)size);
        fabric->library.freeinfo(entry->info);
    }
    return status;
}

static zc_status name_the_missing(const zc_fabric *fabric) {
    const zc_fabric_address *own = &fabric->addresses[fabric->options.rank];
    int silent = 0;
    for (int rank = 0; rank < fabric->options.ranks; rank++) {
        if (is_peer(fabric, rank) && !fabric->peers[rank].out.is_up)
            return fail_to_reach(fabric, rank, "there is no answer; does a firewall block it?");
        silent = is_peer(fabric, rank) && !fabric->peers[rank].in.is_up ? rank : silent;
    }
    return ZC_FAIL(ZC_ERR_PEER,
                   "rank %d has not connected to rank %d at %s:%d, its port for tensors; does a firewall block it?",
                   silent, fabric->options.rank, own->host, own->port);
}

static zc_status connect_all(zc_fabric *fabric) {
    const zc_fabric_options *options = &fabric->options;
    int missing = 0;
    for (int distance = 0; distance < options->ranks; distance++) {
        int rank = (options->rank + distance) % options->ranks;
        ZC_TRY(is_peer(fabric, rank) ? call(fabric, rank) : ZC_OK);
        missing += 2 * is_peer(fabric, rank);
    }
    /* Summed from slices, so that time spent suspended does not count. */
    for (double waited = 0; missing && !zc_fault_raised(options->fault);) {
        double start = zc_now();
        ZC_TRY(waited > options->timeout_s ? name_the_missing(fabric) : take_event(fabric, &missing));
        waited += fmin(zc_now() - start, 2e-3 * SLICE_MS);
    }
    return ZC_OK;
}

void zc_fabric_connect(zc_p2p *p2p) {
    zc_fabric *fabric = (zc_fabric *)p2p;
    if (connect_all(fabric) != ZC_OK)
        zc_p2p_fail(fabric->options.fault, "%s", zc_last_error());
    CLOSE(fabric->listener);
}

void zc_fabric_disconnect(zc_fabric *fabric) {
    for (int rank = 0; fabric->peers && rank < fabric->options.ranks; rank++) {
        CLOSE(fabric->peers[rank].out.endpoint);
        CLOSE(fabric->peers[rank].in.endpoint);
        CLOSE(fabric->peers[rank].receives.cq);
    }
    CLOSE(fabric->listener);
    CLOSE(fabric->sends.cq);
    CLOSE(fabric->events);
    CLOSE(fabric->domain);
    CLOSE(fabric->fabric);
}
