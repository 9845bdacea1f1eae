/* How a rank of a job on several nodes reaches rank 0, and is reached itself. All are numbers, as ZeroMQ wants them. */
#pragma once

#include "transport/listener.h"

enum { ZC_MAX_ADDRESS = 48 };

typedef struct zc_route {
    char first[ZC_MAX_ADDRESS], own[ZC_MAX_ADDRESS], listens[ZC_MAX_ADDRESS];
    char meets[ZC_MAX_ADDRESS]; /* where rank 0 listens for the others */
    bool is_first_here;         /* and so neither on another node, nor a Service's or a NAT's address */
} zc_route;

/* Of the ports that ranks may listen on. With 0 for both, the system chooses. */
typedef struct zc_port_range {
    int first, last;
} zc_port_range;

zc_status zc_route_find(const char *first, zc_route *route);
/* Whether a server is behind a tcp:// endpoint. A proxy accepts connections, and closes them, before there is one. */
bool zc_endpoint_answers(const char *endpoint);
/* Of a tcp:// endpoint, without brackets; otherwise NULL. The caller frees it. */
char *zc_endpoint_host(const char *endpoint);
/* Whether it is certain, within that time, that nothing listens at an endpoint. */
bool zc_endpoint_refuses(const char *endpoint, int milliseconds);
/* A rank that knows itself only by a loopback address is on rank 0's node. */
const char *zc_route_to(const zc_route *route, const char *address);
