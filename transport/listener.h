/* A listening socket for an endpoint in ZeroMQ's spelling: ipc://PATH, ipc://@NAME, or tcp://HOST:PORT, where the host
 * is a number, an interface or *, and the port a number or *. */
#pragma once

#include <sys/socket.h>

#include "base/status.h"

enum { ZC_MAX_ENDPOINT = 128 };

typedef struct zc_listener {
    int fd;
    char endpoint[ZC_MAX_ENDPOINT]; /* with a port in place of a wildcard */
} zc_listener;

typedef struct zc_socket_address {
    struct sockaddr_storage value;
    socklen_t size;
} zc_socket_address;

/* False if the endpoint names no address. */
bool zc_endpoint_parse(const char *endpoint, zc_socket_address *address);
/* The socket does not block. */
zc_status zc_listener_open(const char *endpoint, zc_listener *listener);
void zc_listener_close(zc_listener *listener);
