#include "transport/channel.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <zmq.h>

#include "base/machine.h"

enum {
    LINGER_MS = 200, /* long enough for last words to leave */
    RECONNECT_MS = 10,
    BACKLOG = 4096,
    /* ZeroMQ cuts the link on a longer frame without telling us; up to here we can count and drop it. */
    LONGEST_FRAME = 16 << 20,
    DROPS_PER_RECEIVE = 256 /* so that a flood cannot starve the timers */
};

struct zc_channel {
    zc_network *network;
    void *socket;
    bool remote;
    zmq_msg_t frame;
};

zc_status zc_network_open(zc_network *network) {
    network->context = zmq_ctx_new();
    return network->context ? ZC_OK : ZC_FAIL(ZC_ERR_SYSTEM, "cannot start ZeroMQ: %s", zmq_strerror(errno));
}

void zc_network_close(zc_network *network) {
    while (network->context && zmq_ctx_term(network->context) != 0 && errno == EINTR) {
    }
    network->context = NULL;
    zc_guard_destroy(&network->guard);
}

static void set_option(void *socket, int option, int value) {
    zmq_setsockopt(socket, option, &value, sizeof value);
}

static void name_anew(char endpoint[ZC_MAX_ENDPOINT]) {
    snprintf(endpoint, ZC_MAX_ENDPOINT, "inproc://%016llx", (unsigned long long)zc_random());
}

/* ZeroMQ reports at `watcher`, if there is one, when a connection closes. */
static zc_status open_channel(zc_network *network, int type, const char *endpoint, bool binds, const char *watcher,
                              zc_channel **out) {
    zc_channel *channel = calloc(1, sizeof *channel);
    if (!channel)
        return ZC_NO_MEMORY();
    zmq_msg_init(&channel->frame);
    channel->network = network;
    channel->remote = strncmp(endpoint, "inproc:", strlen("inproc:")) != 0;
    channel->socket = zmq_socket(network->context, type);
    if (channel->socket) {
        /* Within a process, the limits of the two ends add up. */
        set_option(channel->socket, ZMQ_SNDHWM, network->mailbox ? network->mailbox : ZC_MAILBOX_LIMIT / 2);
        set_option(channel->socket, ZMQ_RCVHWM, network->mailbox ? network->mailbox : ZC_MAILBOX_LIMIT / 2);
        set_option(channel->socket, ZMQ_LINGER, LINGER_MS);
        set_option(channel->socket, ZMQ_RECONNECT_IVL, RECONNECT_MS);
        set_option(channel->socket, ZMQ_IPV6, strchr(endpoint, '[') != NULL);
        zmq_setsockopt(channel->socket, ZMQ_MAXMSGSIZE,
                       &(int64_t){network->longest_frame ? network->longest_frame : LONGEST_FRAME}, sizeof(int64_t));
        set_option(channel->socket, ZMQ_BACKLOG, BACKLOG);
        if (type == ZMQ_ROUTER)
            set_option(channel->socket, ZMQ_ROUTER_MANDATORY, 1);
        zc_status status = zc_guard_admit(&network->guard, network->context, channel->socket, endpoint, binds);
        if (status == ZC_OK && watcher && zmq_socket_monitor(channel->socket, watcher, ZMQ_EVENT_DISCONNECTED) != 0)
            status = ZC_FAIL(ZC_ERR_SYSTEM, "cannot watch a link: %s", zmq_strerror(errno));
        if (status != ZC_OK) {
            zc_channel_close(&channel);
            return status;
        }
    }
    if (!channel->socket || (binds ? zmq_bind : zmq_connect)(channel->socket, endpoint) != 0) {
        zc_set_error("cannot %s %s: %s", binds ? "listen on" : "connect to", endpoint, zmq_strerror(errno));
        zc_channel_close(&channel);
        return ZC_ERR_SYSTEM;
    }
    *out = channel;
    return ZC_OK;
}

zc_status zc_channel_bind(zc_network *network, int type, const char *endpoint, zc_channel **channel) {
    return open_channel(network, type, endpoint, true, NULL, channel);
}

zc_status zc_channel_connect(zc_network *network, int type, const char *endpoint, zc_channel **channel) {
    return open_channel(network, type, endpoint, false, NULL, channel);
}

zc_status zc_channel_connect_watched(zc_network *network, int type, const char *endpoint, zc_channel **channel,
                                     zc_channel **closures) {
    char watcher[ZC_MAX_ENDPOINT];
    name_anew(watcher);
    ZC_TRY(open_channel(network, type, endpoint, false, closures ? watcher : NULL, channel));
    zc_status status = closures ? zc_channel_connect(network, ZMQ_PAIR, watcher, closures) : ZC_OK;
    if (status != ZC_OK) {
        zmq_socket_monitor((*channel)->socket, NULL, 0);
        zc_channel_close(channel);
    }
    return status;
}

zc_status zc_channel_pair(zc_network *network, zc_channel **first, zc_channel **second) {
    char endpoint[ZC_MAX_ENDPOINT];
    name_anew(endpoint);
    ZC_TRY(zc_channel_bind(network, ZMQ_PAIR, endpoint, first));
    return zc_channel_connect(network, ZMQ_PAIR, endpoint, second);
}

void zc_channel_close(zc_channel **handle) {
    zc_channel *channel = *handle;
    if (!channel)
        return;
    zmq_msg_close(&channel->frame);
    if (channel->socket) {
        zmq_socket_monitor(channel->socket, NULL, 0); /* or an event that nobody reads would block the I/O thread */
        zmq_close(channel->socket);
    }
    free(channel);
    *handle = NULL;
}

static bool send_frame(zc_channel *channel, const void *bytes, size_t size, int flags) {
    int result;
    do
        result = zmq_send(channel->socket, bytes, size, flags | ZMQ_DONTWAIT);
    while (result < 0 && errno == EINTR);
    return result >= 0;
}

zc_delivery zc_channel_send_frame(zc_channel *channel, const zc_sender *sender, const char *bytes, size_t size) {
    if ((!sender || send_frame(channel, sender->id, sender->size, ZMQ_SNDMORE)) && send_frame(channel, bytes, size, 0))
        return ZC_SENT;
    return errno == EAGAIN ? ZC_PEER_IS_FULL : ZC_PEER_IS_GONE;
}

bool zc_channel_send(zc_channel *channel, const zc_sender *sender, const zc_message *message) {
    char frame[ZC_MAX_MESSAGE];
    size_t size = zc_message_encode(message, channel->network->key, frame);
    channel->network->handovers++;
    return size && zc_channel_send_frame(channel, sender, frame, size) == ZC_SENT;
}

static bool receive_frame(zc_channel *channel) {
    int result;
    do
        result = zmq_msg_recv(&channel->frame, channel->socket, ZMQ_DONTWAIT);
    while (result < 0 && errno == EINTR);
    channel->network->handovers++;
    return result >= 0;
}

static void take_sender(zc_channel *channel, zc_sender *sender) {
    if (!sender)
        return;
    sender->size = (unsigned char)zmq_msg_size(&channel->frame);
    memcpy(sender->id, zmq_msg_data(&channel->frame), sender->size);
    receive_frame(channel);
}

bool zc_channel_receive_frame(zc_channel *channel, zc_sender *sender, const char **bytes, size_t *size) {
    if (!receive_frame(channel))
        return false;
    take_sender(channel, sender);
    while (zmq_msg_more(&channel->frame) && receive_frame(channel)) {
    }
    *bytes = zmq_msg_data(&channel->frame);
    *size = zmq_msg_size(&channel->frame);
    return true;
}

bool zc_channel_receive(zc_channel *channel, zc_sender *sender, zc_message *message) {
    for (int drops = 0; drops < DROPS_PER_RECEIVE && receive_frame(channel); drops++) {
        take_sender(channel, sender);
        if (!zmq_msg_more(&channel->frame) &&
            zc_message_decode(zmq_msg_data(&channel->frame), zmq_msg_size(&channel->frame), channel->network->key,
                              channel->remote, message))
            return true;
        while (zmq_msg_more(&channel->frame) && receive_frame(channel)) {
        }
        channel->network->dropped++;
    }
    return false;
}

void zc_channel_await(zc_channel *channel, int bell, double seconds) {
    zmq_pollitem_t items[] = {{.socket = channel->socket, .events = ZMQ_POLLIN}, {.fd = bell, .events = ZMQ_POLLIN}};
    zmq_poll(items, bell < 0 ? 1 : 2, seconds > 0 ? (long)(seconds * 1000) + 1 : 0);
}

void *zc_channel_socket(const zc_channel *channel) {
    return channel->socket;
}

int zc_channel_bell(const zc_channel *channel) {
    int fd = -1;
    zmq_getsockopt(channel->socket, ZMQ_FD, &fd, &(size_t){sizeof fd});
    return fd;
}

void zc_channel_endpoint(const zc_channel *channel, char endpoint[ZC_MAX_ENDPOINT]) {
    endpoint[0] = '\0';
    zmq_getsockopt(channel->socket, ZMQ_LAST_ENDPOINT, endpoint, &(size_t){ZC_MAX_ENDPOINT});
}

bool zc_channel_has_closed(zc_channel *closures) {
    bool has_closed = false;
    while (receive_frame(closures))
        has_closed = true;
    return has_closed;
}
