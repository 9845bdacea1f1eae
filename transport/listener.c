#include "transport/listener.h"

#include <errno.h>
#include <ifaddrs.h>
#include <netdb.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <unistd.h>

enum { BACKLOG = 4096, SCHEME = sizeof "tcp://" - 1, LAST_PORT = 65535 };

static bool parse_path(const char *path, zc_socket_address *address) {
    struct sockaddr_un *local = (struct sockaddr_un *)&address->value;
    size_t length = strlen(path);
    if (!length || length >= sizeof local->sun_path)
        return false;
    local->sun_family = AF_UNIX;
    memcpy(local->sun_path, path, length);
    if (path[0] == '@')
        local->sun_path[0] = '\0';
    address->size = (socklen_t)(offsetof(struct sockaddr_un, sun_path) + length);
    return true;
}

static void replace_interface_by_number(char host[ZC_MAX_ENDPOINT]) {
    struct ifaddrs *all;
    if (getifaddrs(&all) != 0)
        return;
    for (const struct ifaddrs *its = all; its; its = its->ifa_next)
        if (its->ifa_addr && its->ifa_addr->sa_family == AF_INET && strcmp(its->ifa_name, host) == 0)
            getnameinfo(its->ifa_addr, sizeof(struct sockaddr_in), host, ZC_MAX_ENDPOINT, NULL, 0, NI_NUMERICHOST);
    freeifaddrs(all);
}

static bool parse_host_and_port(const char *text, zc_socket_address *address) {
    const char *colon = strrchr(text, ':');
    if (!colon)
        return false;
    const char *port = strcmp(colon, ":*") == 0 ? "0" : colon + 1;
    char host[ZC_MAX_ENDPOINT];
    int brackets = text[0] == '[';
    snprintf(host, sizeof host, "%.*s", (int)(colon - text) - 2 * brackets, text + brackets);
    if (!brackets && strspn(host, "0123456789.*") < strlen(host))
        replace_interface_by_number(host);
    struct addrinfo *found, hints = {.ai_flags = AI_NUMERICHOST | AI_NUMERICSERV, .ai_socktype = SOCK_STREAM};
    if (!*port || strtol(port, NULL, 10) > LAST_PORT ||
        getaddrinfo(strcmp(host, "*") == 0 ? "0.0.0.0" : host, port, &hints, &found) != 0)
        return false;
    address->size = found->ai_addrlen;
    memcpy(&address->value, found->ai_addr, found->ai_addrlen);
    freeaddrinfo(found);
    return true;
}

bool zc_endpoint_parse(const char *endpoint, zc_socket_address *address) {
    *address = (zc_socket_address){{0}};
    if (strncmp(endpoint, "ipc://", SCHEME) == 0)
        return parse_path(endpoint + SCHEME, address);
    return strncmp(endpoint, "tcp://", SCHEME) == 0 && parse_host_and_port(endpoint + SCHEME, address);
}

/* A killed job leaves its socket's file behind. Any other kind of file stays. */
static void remove_socket_file(const char *endpoint) {
    struct stat file;
    if (strncmp(endpoint, "ipc://", SCHEME) == 0 && endpoint[SCHEME] != '@' && lstat(endpoint + SCHEME, &file) == 0 &&
        S_ISSOCK(file.st_mode))
        unlink(endpoint + SCHEME);
}

static void spell_port(zc_listener *listener) {
    zc_socket_address own = {.size = sizeof own.value};
    char host[64], port[8];
    if (getsockname(listener->fd, (struct sockaddr *)&own.value, &own.size) == 0 && own.value.ss_family != AF_UNIX &&
        getnameinfo((struct sockaddr *)&own.value, own.size, host, sizeof host, port, sizeof port,
                    NI_NUMERICHOST | NI_NUMERICSERV) == 0)
        snprintf(listener->endpoint, sizeof listener->endpoint,
                 own.value.ss_family == AF_INET ? "tcp://%s:%s" : "tcp://[%s]:%s", host, port);
}

zc_status zc_listener_open(const char *endpoint, zc_listener *listener) {
    zc_socket_address address;
    listener->fd = -1;
    if (!zc_endpoint_parse(endpoint, &address))
        return ZC_FAIL(ZC_ERR_INPUT, "cannot listen on \"%.200s\", which is neither ipc://PATH nor tcp://ADDRESS:PORT",
                       endpoint);
    remove_socket_file(endpoint);
    int fd = socket(address.value.ss_family, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
    if (fd < 0 || setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &(int){1}, sizeof(int)) != 0 ||
        bind(fd, (struct sockaddr *)&address.value, address.size) != 0 || listen(fd, BACKLOG) != 0) {
        zc_set_error("cannot listen on %s: %s", endpoint, strerror(errno));
        if (fd >= 0)
            close(fd);
        return ZC_ERR_SYSTEM;
    }
    listener->fd = fd;
    snprintf(listener->endpoint, sizeof listener->endpoint, "%s", endpoint);
    spell_port(listener);
    return ZC_OK;
}

void zc_listener_close(zc_listener *listener) {
    if (listener->fd < 0)
        return;
    shutdown(listener->fd, SHUT_RDWR); /* a forked process may hold it too */
    close(listener->fd);
    listener->fd = -1;
}
