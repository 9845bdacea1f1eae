/* One-way links between ranks. A TCP connection that is reset takes the messages in flight with it, so there they are
 * numbered, kept until acknowledged, and sent again on the next connection. Each arrives once, and in order. */
#pragma once

#include "transport/channel.h"

/* Link k leads to rank + 2^k and comes from rank - 2^k, so news reaches all ranks in as many hops as links. */
enum { ZC_MAX_LINKS = 16 };

typedef struct zc_link zc_link;

/* The receiving end of all links that lead to one loop: a ROUTER for TCP, and a PULL within a node. */
typedef struct zc_inbox {
    zc_channel *channel;
    bool is_numbered;
    uint64_t received[ZC_MAX_LINKS];
} zc_inbox;

/* `index` tells this link from the others that lead to that inbox. The caller closes it also on failure. */
zc_status zc_link_open(zc_network *network, const char *endpoint, int index, zc_link **link);
/* True if nobody listens at the other end. Closing then spends no time on the messages that are still to be sent. */
bool zc_link_give_up_if_refused(zc_link *link);
void zc_link_close(zc_link **link);
/* False if the message is too long or too many wait, as they do only for a peer that is gone. */
bool zc_link_send(zc_link *link, const zc_message *message);
/* NULL within a node. When it becomes readable, call zc_link_mend. */
zc_channel *zc_link_events(const zc_link *link);
/* Sends again what a reset may have taken. False, once, if the peer no longer listens. */
bool zc_link_mend(zc_link *link);

/* As zc_channel_receive. */
bool zc_inbox_receive(zc_inbox *inbox, zc_network *network, zc_message *message);
