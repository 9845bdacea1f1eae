/* A ZeroMQ socket that carries control messages, never blocks, and counts what it cannot read. */
#pragma once

#include <stdatomic.h>
#include <sys/types.h>

#include "transport/guard.h"
#include "transport/message.h"
#include "transport/relay.h"

/* Messages that a mailbox holds. Credits keep the real traffic far below, so a full one is a fault. */
enum { ZC_MAILBOX_LIMIT = 1 << 16 };
enum { ZC_BYTE_COUNTERS = 64 };

/* What a rank's channels share. */
typedef struct zc_network {
    void *context;
    const char *job_key; /* NULL takes ZEROCAST_JOB_KEY */
    zc_guard *guard;
    zc_relay *relays;
    int mailbox;           /* 0, or a lower limit */
    int64_t longest_frame; /* 0, or another limit, past which ZeroMQ cuts the link */
    size_t most_unsent;    /* 0, or the bytes that may wait for one peer of a ROUTER, whose reader then may be slow */
    _Atomic size_t unsent[ZC_BYTE_COUNTERS];
    uint64_t key;
    _Atomic uint64_t dropped;
    _Atomic uint64_t handovers; /* orders memory between our threads, where sanitizers can see it */
} zc_network;

typedef struct zc_channel zc_channel;

zc_status zc_network_open(zc_network *network);
void zc_network_close(zc_network *network);

/* `type` is a ZeroMQ socket type. Endpoints other than inproc:// count as remote. Over ipc:// only this user is
 * admitted, over tcp:// only those with the job's key, and in either case `connections` at a time. */
zc_status zc_channel_bind(zc_network *network, int type, const char *endpoint, int connections, zc_channel **channel);
/* An ipc:// endpoint for these processes alone, which so needs no relay. */
zc_status zc_channel_bind_for(zc_network *network, int type, const char *endpoint, const pid_t *processes, int count,
                              zc_channel **channel);
zc_status zc_channel_connect(zc_network *network, int type, const char *endpoint, zc_channel **channel);
/* `events` becomes readable with news of the channel's connection. Close it after the channel. */
zc_status zc_channel_connect_watched(zc_network *network, int type, const char *endpoint, zc_channel **channel,
                                     zc_channel **events);
typedef enum zc_connection_event {
    ZC_NO_EVENT,
    ZC_CONNECTED,
    ZC_DISCONNECTED,
    ZC_CONNECTION_REFUSED
} zc_connection_event;
zc_connection_event zc_channel_next_event(zc_channel *events);
void zc_channel_close(zc_channel **channel);
/* What has not left by the time that it is closed is dropped, instead of delaying the end of its network. */
void zc_channel_drop_unsent(zc_channel *channel);

/* Who sent a message to a ROUTER. */
typedef struct zc_sender {
    unsigned char size, id[255];
} zc_sender;

/* False if the message is too long or the mailbox is full. `sender` is NULL except on a ROUTER. */
bool zc_channel_send(zc_channel *channel, const zc_sender *sender, const zc_message *message);
/* False if nothing readable is waiting. The message's bytes last until the next receive. */
bool zc_channel_receive(zc_channel *channel, zc_sender *sender, zc_message *message);
/* The same two for frames that are no control messages. Only the last frame of several is given. */
typedef enum zc_delivery { ZC_SENT, ZC_PEER_IS_FULL, ZC_PEER_IS_GONE } zc_delivery;
zc_delivery zc_channel_send_frame(zc_channel *channel, const zc_sender *sender, const char *bytes, size_t size);
bool zc_channel_receive_frame(zc_channel *channel, zc_sender *sender, const char **bytes, size_t *size);
/* It becomes readable on news, but only after a receive that found nothing. */
int zc_channel_fd(const zc_channel *channel);
/* As it was bound, with a port in place of a wildcard. */
void zc_channel_endpoint(const zc_channel *channel, char endpoint[ZC_MAX_ENDPOINT]);
/* Sleeps until a message or `event_fd` (an fd, or -1) is ready, a signal comes, or the time is up. */
void zc_channel_await(zc_channel *channel, int event_fd, double seconds);
void *zc_channel_socket(const zc_channel *channel);
