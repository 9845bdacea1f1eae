#include "transport/channel.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>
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
    zc_relay *relay;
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
    zc_relay_destroy(&network->relays);
}

static void set_option(void *socket, int option, int value) {
    zmq_setsockopt(socket, option, &value, sizeof value);
}

static void name_anew(char endpoint[ZC_MAX_ENDPOINT]) {
    snprintf(endpoint, ZC_MAX_ENDPOINT, "inproc://%016llx", (unsigned long long)zc_random());
}

static bool starts_with(const char *text, const char *start) {
    return strncmp(text, start, strlen(start)) == 0;
}

static void set_options(const zc_network *network, void *socket, int type, const char *endpoint) {
    /* Within a process, the limits of the two ends add up. */
    set_option(socket, ZMQ_SNDHWM, network->mailbox ? network->mailbox : ZC_MAILBOX_LIMIT / 2);
    set_option(socket, ZMQ_RCVHWM, network->mailbox ? network->mailbox : ZC_MAILBOX_LIMIT / 2);
    set_option(socket, ZMQ_LINGER, LINGER_MS);
    /* A neighbour on this node starts to listen at about the moment that it is first tried. */
    set_option(socket, ZMQ_RECONNECT_IVL, starts_with(endpoint, "ipc://") ? 1 : RECONNECT_MS);
    set_option(socket, ZMQ_RECONNECT_IVL_MAX, RECONNECT_MS);
    set_option(socket, ZMQ_IPV6, strchr(endpoint, '[') != NULL);
    zmq_setsockopt(socket, ZMQ_MAXMSGSIZE, &(int64_t){network->longest_frame ? network->longest_frame : LONGEST_FRAME},
                   sizeof(int64_t));
    set_option(socket, ZMQ_BACKLOG, BACKLOG);
    /* An idle sender would not learn of a reset that reached only the other end. */
    set_option(socket, ZMQ_TCP_KEEPALIVE, 1);
    set_option(socket, ZMQ_TCP_KEEPALIVE_IDLE, ZC_KEEPALIVE_S);
    set_option(socket, ZMQ_TCP_KEEPALIVE_INTVL, ZC_KEEPALIVE_S);
    set_option(socket, ZMQ_TCP_KEEPALIVE_CNT, ZC_KEEPALIVE_PROBES);
    if (type == ZMQ_ROUTER)
        set_option(socket, ZMQ_ROUTER_MANDATORY, 1);
}

/* The caller closes the channel also on failure. */
static zc_status make_channel(zc_network *network, int type, const char *endpoint, bool binds, zc_channel **out) {
    zc_channel *channel = *out = calloc(1, sizeof *channel);
    if (!channel)
        return ZC_NO_MEMORY();
    zmq_msg_init(&channel->frame);
    channel->network = network;
    channel->remote = !starts_with(endpoint, "inproc://");
    if (channel->remote && !starts_with(endpoint, "ipc://") && !starts_with(endpoint, "tcp://"))
        return ZC_FAIL(ZC_ERR_INPUT, "\"%.200s\" is no endpoint; one starts with ipc:// or tcp://", endpoint);
    channel->socket = zmq_socket(network->context, type);
    if (!channel->socket)
        return ZC_FAIL(ZC_ERR_SYSTEM, "cannot make a socket for %s: %s", endpoint, zmq_strerror(errno));
    set_options(network, channel->socket, type, endpoint);
    return starts_with(endpoint, "tcp://")
               ? zc_guard_protect(&network->guard, network->job_key, network->context, channel->socket, endpoint, binds)
               : ZC_OK;
}

static zc_status close_unless_ok(zc_status status, zc_channel **channel) {
    if (status != ZC_OK)
        zc_channel_close(channel);
    return status;
}

/* ZeroMQ closes any other process's connection as it accepts it. */
static zc_status listen_for(zc_channel *channel, const char *endpoint, const pid_t *processes, int count) {
    int failed = 0;
    for (int i = 0; i < count; i++)
        failed |= zmq_setsockopt(channel->socket, ZMQ_IPC_FILTER_PID, &processes[i], sizeof(pid_t));
    return failed || zmq_bind(channel->socket, endpoint) != 0
               ? ZC_FAIL(ZC_ERR_SYSTEM, "cannot listen on %s: %s", endpoint, zmq_strerror(errno))
               : ZC_OK;
}

static zc_status listen_behind_relay(zc_channel *channel, const char *endpoint, int connections) {
    zc_network *network = channel->network;
    char inner[ZC_MAX_ENDPOINT];
    snprintf(inner, sizeof inner, "ipc://@zc-inner-%016llx", (unsigned long long)zc_random());
    ZC_TRY(listen_for(channel, inner, &(pid_t){getpid()}, 1));
    ZC_TRY(
        zc_relay_start(&(zc_relay_options){endpoint, inner, connections, network->most_unsent > 0}, &network->relays));
    channel->relay = network->relays;
    return ZC_OK;
}

zc_status zc_channel_bind(zc_network *network, int type, const char *endpoint, int connections, zc_channel **channel) {
    zc_status status = make_channel(network, type, endpoint, true, channel);
    if (status == ZC_OK)
        status = (*channel)->remote ? listen_behind_relay(*channel, endpoint, connections)
                                    : listen_for(*channel, endpoint, NULL, 0);
    return close_unless_ok(status, channel);
}

zc_status zc_channel_bind_for(zc_network *network, int type, const char *endpoint, const pid_t *processes, int count,
                              zc_channel **channel) {
    zc_status status = make_channel(network, type, endpoint, true, channel);
    return close_unless_ok(status == ZC_OK ? listen_for(*channel, endpoint, processes, count) : status, channel);
}

static zc_status connect_to(zc_channel *channel, const char *endpoint) {
    return zmq_connect(channel->socket, endpoint) == 0
               ? ZC_OK
               : ZC_FAIL(ZC_ERR_SYSTEM, "cannot connect to %s: %s", endpoint, zmq_strerror(errno));
}

zc_status zc_channel_connect(zc_network *network, int type, const char *endpoint, zc_channel **channel) {
    zc_status status = make_channel(network, type, endpoint, false, channel);
    return close_unless_ok(status == ZC_OK ? connect_to(*channel, endpoint) : status, channel);
}

static zc_status watch(zc_channel *channel, zc_channel **events) {
    char watcher[ZC_MAX_ENDPOINT];
    name_anew(watcher);
    if (zmq_socket_monitor(channel->socket, watcher,
                           ZMQ_EVENT_HANDSHAKE_SUCCEEDED | ZMQ_EVENT_DISCONNECTED | ZMQ_EVENT_CLOSED) != 0)
        return ZC_FAIL(ZC_ERR_SYSTEM, "cannot watch a link: %s", zmq_strerror(errno));
    ZC_TRY(make_channel(channel->network, ZMQ_PAIR, watcher, false, events));
    set_option((*events)->socket, ZMQ_RCVHWM, 0); /* a full queue of events would block the I/O thread */
    return connect_to(*events, watcher);
}

zc_status zc_channel_connect_watched(zc_network *network, int type, const char *endpoint, zc_channel **channel,
                                     zc_channel **events) {
    *events = NULL;
    zc_status status = make_channel(network, type, endpoint, false, channel);
    status = status == ZC_OK ? watch(*channel, events) : status;
    status = status == ZC_OK ? connect_to(*channel, endpoint) : status;
    return close_unless_ok(close_unless_ok(status, channel), events);
}

void zc_channel_drop_unsent(zc_channel *channel) {
    set_option(channel->socket, ZMQ_LINGER, 0);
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
    if (channel->relay)
        zc_relay_stop_listening(channel->relay);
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

/* A frame that counts against its peer until ZeroMQ lets go of it. */
typedef struct counted_frame {
    size_t size;
    char bytes[];
} counted_frame;

static void uncount(void *bytes, void *context) {
    _Atomic size_t *counter = context;
    counted_frame *frame = (counted_frame *)((char *)bytes - offsetof(counted_frame, bytes));
    (void)atomic_load(counter); /* so that sanitizers see that this follows the send */
    *counter -= frame->size;
    free(frame);
}

/* ZeroMQ limits the number of messages that wait for a peer, but not their size. It numbers peers in turn, so that
 * two seldom share a counter. */
static zc_delivery send_counted(zc_channel *channel, const zc_sender *sender, const char *bytes, size_t size) {
    zc_network *network = channel->network;
    unsigned digest = 0;
    for (int i = 0; i < sender->size; i++)
        digest = 31 * digest + sender->id[i];
    _Atomic size_t *counter = &network->unsent[digest % ZC_BYTE_COUNTERS];
    counted_frame *frame = *counter < network->most_unsent ? malloc(sizeof *frame + size) : NULL;
    zmq_msg_t message;
    if (!frame || zmq_msg_init_data(&message, frame->bytes, size, uncount, (void *)counter) != 0) {
        free(frame);
        return ZC_PEER_IS_FULL;
    }
    frame->size = size;
    memcpy(frame->bytes, bytes, size);
    *counter += size;
    if (send_frame(channel, sender->id, sender->size, ZMQ_SNDMORE) &&
        zmq_msg_send(&message, channel->socket, ZMQ_DONTWAIT) >= 0)
        return ZC_SENT;
    zc_delivery outcome = errno == EAGAIN ? ZC_PEER_IS_FULL : ZC_PEER_IS_GONE;
    zmq_msg_close(&message);
    return outcome;
}

zc_delivery zc_channel_send_frame(zc_channel *channel, const zc_sender *sender, const char *bytes, size_t size) {
    if (sender && channel->network->most_unsent)
        return send_counted(channel, sender, bytes, size);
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
    if (result < 0 && channel->relay)
        zc_relay_note_drained(channel->relay);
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

void zc_channel_await(zc_channel *channel, int event_fd, double seconds) {
    zmq_pollitem_t items[] = {{.socket = channel->socket, .events = ZMQ_POLLIN},
                              {.fd = event_fd, .events = ZMQ_POLLIN}};
    zmq_poll(items, event_fd < 0 ? 1 : 2, seconds > 0 ? (long)(seconds * 1000) + 1 : 0);
}

void *zc_channel_socket(const zc_channel *channel) {
    return channel->socket;
}

int zc_channel_fd(const zc_channel *channel) {
    int fd = -1;
    zmq_getsockopt(channel->socket, ZMQ_FD, &fd, &(size_t){sizeof fd});
    return fd;
}

void zc_channel_endpoint(const zc_channel *channel, char endpoint[ZC_MAX_ENDPOINT]) {
    snprintf(endpoint, ZC_MAX_ENDPOINT, "%s", channel->relay ? zc_relay_endpoint(channel->relay) : "");
}

/* An event is two frames, of which the first starts with its kind. */
zc_connection_event zc_channel_next_event(zc_channel *events) {
    uint16_t kind;
    if (!receive_frame(events))
        return ZC_NO_EVENT;
    memcpy(&kind, zmq_msg_data(&events->frame), sizeof kind);
    receive_frame(events);
    return kind == ZMQ_EVENT_HANDSHAKE_SUCCEEDED ? ZC_CONNECTED
           : kind == ZMQ_EVENT_DISCONNECTED      ? ZC_DISCONNECTED
                                                 : ZC_CONNECTION_REFUSED;
}
