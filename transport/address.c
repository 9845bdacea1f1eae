#include "transport/address.h"

#include <errno.h>
#include <netdb.h>
#include <poll.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "transport/listener.h"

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
    route->is_first_here = is_loopback(route->first) || strcmp(route->first, route->own) == 0;
    /* What is sent to a Service or a NAT arrives at some other address of rank 0's node. */
    const char *any = chosen->ai_family == AF_INET || has_other_faces ? "*" : "[::]";
    snprintf(route->meets, sizeof route->meets, "%s", route->is_first_here && !has_other_faces ? route->first : any);
    freeaddrinfo(found);
    if (probe >= 0)
        close(probe);
    return error
               ? ZC_FAIL(ZC_ERR_INPUT, "this node has no route to rank 0's address \"%s\": %s", first, strerror(error))
               : ZC_OK;
}

bool zc_endpoint_answers(const char *endpoint) {
    const struct timeval patience = {.tv_sec = 1};
    unsigned char byte = 0xff; /* ZeroMQ's greeting starts so */
    zc_socket_address address;
    int fd =
        zc_endpoint_parse(endpoint, &address) ? socket(address.value.ss_family, SOCK_STREAM | SOCK_CLOEXEC, 0) : -1;
    if (fd < 0)
        return false;
    bool answers = setsockopt(fd, SOL_SOCKET, SO_SNDTIMEO, &patience, sizeof patience) == 0 &&
                   setsockopt(fd, SOL_SOCKET, SO_RCVTIMEO, &patience, sizeof patience) == 0 &&
                   connect(fd, (struct sockaddr *)&address.value, address.size) == 0 &&
                   send(fd, &byte, 1, MSG_NOSIGNAL) == 1 && recv(fd, &byte, 1, 0) == 1;
    close(fd);
    return answers;
}

char *zc_endpoint_host(const char *endpoint) {
    if (strncmp(endpoint, "tcp://", strlen("tcp://")) != 0)
        return NULL;
    const char *host = endpoint + strlen("tcp://");
    return *host == '[' ? strndup(host + 1, strcspn(host + 1, "]")) : strndup(host, strcspn(host, ":"));
}

bool zc_endpoint_refuses(const char *endpoint, int milliseconds) {
    zc_socket_address address;
    int kind = SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK,
        fd = zc_endpoint_parse(endpoint, &address) ? socket(address.value.ss_family, kind, 0) : -1;
    if (fd < 0)
        return false;
    int error = connect(fd, (struct sockaddr *)&address.value, address.size) == 0 ? 0 : errno;
    if (error == EINPROGRESS && poll(&(struct pollfd){fd, POLLOUT}, 1, milliseconds) > 0)
        getsockopt(fd, SOL_SOCKET, SO_ERROR, &error, &(socklen_t){sizeof error});
    close(fd);
    return error == ECONNREFUSED;
}

const char *zc_route_to(const zc_route *route, const char *address) {
    return is_loopback(address) ? route->first : address;
}
