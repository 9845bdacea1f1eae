/* How a rank of a job on several nodes reaches rank 0, and is reached itself. All are numbers, as ZeroMQ wants them. */
#pragma once

#include "base/status.h"

enum { ZC_MAX_ADDRESS = 48 };

typedef struct zc_route {
    char first[ZC_MAX_ADDRESS], own[ZC_MAX_ADDRESS], listens[ZC_MAX_ADDRESS];
} zc_route;

zc_status zc_route_find(const char *first, zc_route *route);
/* A rank that knows itself only by a loopback address is on rank 0's node. */
const char *zc_route_to(const zc_route *route, const char *address);
