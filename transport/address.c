#include "transport/address.h"

#include <errno.h>
#include <netdb.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

static void spell(const struct sockaddr *address, socklen_t size, char out[ZC_MAX_ADDRESS]) {
    char number[ZC_MAX_ADDRESS - 2] = "";
    getnameinfo(address, size, number, sizeof number, NULL, 0, NI_NUMERICHOST);
    snprintf(out, ZC_MAX_ADDRESS, address->sa_family == AF_INET ? "%s" : "[%s]", number);
}

static bool is_loopback(const char *address) {
    return strncmp(address, "127.", strlen("127.")) == 0 || strcmp(address, "[::1]") == 0;
}

/* IPv4 comes first, so that all ranks pick the same one of several. Connecting a datagram socket sends nothing. */
zc_status zc_route_find(const char *first, zc_route *route) {
    struct addrinfo *found;
    struct sockaddr_storage own = {0};
    socklen_t size = sizeof own;
    int error = getaddrinfo(first, "9", &(struct addrinfo){.ai_socktype = SOCK_DGRAM}, &found);
    if (error)
        return ZC_FAIL(ZC_ERR_INPUT, "cannot resolve rank 0's address \"%s\": %s", first, gai_strerror(error));
    const struct addrinfo *chosen = found;
    while (chosen->ai_family != AF_INET && chosen->ai_next)
        chosen = chosen->ai_next;
    int probe = socket(chosen->ai_family, SOCK_DGRAM | SOCK_CLOEXEC, 0);
    error = probe < 0 || connect(probe, chosen->ai_addr, chosen->ai_addrlen) != 0 ||
                    getsockname(probe, (struct sockaddr *)&own, &size) != 0
                ? errno
                : 0;
    spell(chosen->ai_addr, chosen->ai_addrlen, route->first);
    spell((struct sockaddr *)&own, size, route->own);
    /* A node may know its own name as a loopback address, and others as another. */
    bool has_other_faces = is_loopback(route->first) && !strstr(route->first, first) && strcmp(first, "localhost") != 0;
    snprintf(route->listens, sizeof route->listens, "%s", has_other_faces ? "*" : route->own);
    freeaddrinfo(found);
    if (probe >= 0)
        close(probe);
    return error
               ? ZC_FAIL(ZC_ERR_INPUT, "this node has no route to rank 0's address \"%s\": %s", first, strerror(error))
               : ZC_OK;
}

const char *zc_route_to(const zc_route *route, const char *address) {
    return is_loopback(address) ? route->first : address;
}
