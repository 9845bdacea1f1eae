/* The state of a rank's connections.
 *
 * Each pair of ranks has one for each direction. A send is done when its receiver has acknowledged it, and an
 * acknowledgement thus never stands behind data that nobody has asked for yet. Each incoming connection has a
 * completion queue of its own, so that data which comes early wakes nobody. */
#pragma once

#include <poll.h>
#include <rdma/fabric.h>
#include <rdma/fi_domain.h>
#include <rdma/fi_endpoint.h>
#include <sys/socket.h>

#include "transport/fabric/open.h"

/* All else is reached through the objects that these make. */
typedef struct zc_fabric_library {
    __typeof__(fi_getinfo) *getinfo;
    __typeof__(fi_dupinfo) *dupinfo;
    __typeof__(fi_freeinfo) *freeinfo;
    __typeof__(fi_fabric) *fabric;
    __typeof__(fi_strerror) *strerror;
} zc_fabric_library;

typedef struct zc_fabric_queue {
    struct fid_cq *cq;
    int fd;
    size_t pending;
} zc_fabric_queue;

typedef struct zc_fabric_connection {
    struct fid_ep *endpoint;
    zc_fabric_queue *queue;
    bool is_up;
} zc_fabric_connection;

typedef struct zc_fabric_peer {
    zc_fabric_connection out, in;
    zc_fabric_queue receives;
} zc_fabric_peer;

typedef struct zc_fabric_request {
    int peer;
    bool is_send;
    size_t bytes;
} zc_fabric_request;

typedef struct zc_fabric {
    zc_p2p p2p;
    zc_fabric_options options;
    zc_fabric_library library;
    struct fi_info *info;
    struct fid_fabric *fabric;
    struct fid_domain *domain;
    struct fid_eq *events;
    struct fid_pep *listener;
    zc_fabric_queue sends;
    zc_fabric_address *addresses; /* by rank, as are the peers */
    zc_fabric_peer *peers;
    zc_fabric_request *requests;
    size_t request_count, request_room;
    zc_fabric_queue **busy; /* those with something pending */
    int busy_count;
    struct pollfd *sleepers; /* room for each queue, and for the fault */
} zc_fabric;

/* library.c: loads it, and finds the provider for `options.listens`. */
zc_status zc_fabric_load(zc_fabric *fabric);
/* False unless `host` is a number. */
bool zc_fabric_parse(const char *host, int port, struct sockaddr_storage *address, size_t *size);
/* For what libfabric returns. `action` follows "cannot". */
zc_status zc_fabric_check(const zc_fabric *fabric, ssize_t result, const char *action);

/* connect.c */
zc_status zc_fabric_listen(zc_fabric *fabric);
void zc_fabric_connect(zc_p2p *p2p);
void zc_fabric_disconnect(zc_fabric *fabric);
