/* A ZeroMQ socket that carries control messages, never blocks, and counts what it cannot read. */
#pragma once

#include <stdatomic.h>

#include "transport/guard.h"
#include "transport/message.h"

/* Messages that a mailbox holds. Credits keep the real traffic far below, so a full one is a fault. */
enum { ZC_MAILBOX_LIMIT = 1 << 16, ZC_MAX_ENDPOINT = 128 };

/* What a rank's channels share. */
typedef struct zc_network {
    void *context;
    zc_guard *guard;
    int mailbox;           /* 0, or a lower limit */
    int64_t longest_frame; /* 0, or another limit, past which ZeroMQ cuts the link */
    uint64_t key;
    _Atomic uint64_t dropped;
    _Atomic uint64_t handovers; /* orders memory between our threads, where sanitizers can see it */
} zc_network;

typedef struct zc_channel zc_channel;

zc_status zc_network_open(zc_network *network);
void zc_network_close(zc_network *network);

/* `type` is a ZeroMQ socket type. Endpoints other than inproc:// count as remote. */
zc_status zc_channel_bind(zc_network *network, int type, const char *endpoint, zc_channel **channel);
zc_status zc_channel_connect(zc_network *network, int type, const char *endpoint, zc_channel **channel);
/* `closures` becomes readable when a connection of the channel ends. Close it after the channel. */
zc_status zc_channel_connect_watched(zc_network *network, int type, const char *endpoint, zc_channel **channel,
                                     zc_channel **closures);
bool zc_channel_has_closed(zc_channel *closures);
/* Two ends within this process. */
zc_status zc_channel_pair(zc_network *network, zc_channel **first, zc_channel **second);
void zc_channel_close(zc_channel **channel);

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
int zc_channel_bell(const zc_channel *channel);
/* As it was bound, with a port in place of a wildcard. */
void zc_channel_endpoint(const zc_channel *channel, char endpoint[ZC_MAX_ENDPOINT]);
/* Sleeps until a message or `bell` (an fd, or -1) is ready, a signal comes, or the time is up. */
void zc_channel_await(zc_channel *channel, int bell, double seconds);
void *zc_channel_socket(const zc_channel *channel);
