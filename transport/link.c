#include "transport/link.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <zmq.h>

#include "transport/address.h"

enum { MESSAGES_PER_ACKNOWLEDGEMENT = 64, MOST_KEPT = ZC_MAILBOX_LIMIT / 4, SKIPS_PER_RECEIVE = 256, PROBE_MS = 10 };

/* It precedes each message. An acknowledgement is a count alone. */
typedef struct header {
    uint64_t link, number;
} header;

typedef struct kept {
    struct kept *next;
    size_t size;
    char frame[];
} kept;

struct zc_link {
    zc_network *network;
    zc_channel *channel, *events;
    uint64_t index, sent, acknowledged;
    kept *first, *last;
    bool is_broken, is_lost;
    char endpoint[ZC_MAX_ENDPOINT];
};

zc_status zc_link_open(zc_network *network, const char *endpoint, int index, zc_link **out) {
    zc_link *link = *out = malloc(sizeof *link);
    if (!link)
        return ZC_NO_MEMORY();
    *link = (zc_link){network, .index = (uint64_t)index};
    snprintf(link->endpoint, sizeof link->endpoint, "%s", endpoint);
    return strncmp(endpoint, "tcp:", strlen("tcp:")) == 0
               ? zc_channel_connect_watched(network, ZMQ_DEALER, endpoint, &link->channel, &link->events)
               : zc_channel_connect(network, ZMQ_PUSH, endpoint, &link->channel);
}

static void forget_up_to(zc_link *link, uint64_t count) {
    for (; link->first && link->acknowledged < count; link->acknowledged++) {
        kept *oldest = link->first;
        link->first = oldest->next;
        free(oldest);
    }
}

bool zc_link_give_up_if_refused(zc_link *link) {
    bool is_refused = link->channel && zc_endpoint_refuses(link->endpoint, PROBE_MS);
    if (is_refused)
        zc_channel_drop_unsent(link->channel);
    return is_refused;
}

void zc_link_close(zc_link **handle) {
    zc_link *link = *handle;
    if (!link)
        return;
    zc_channel_close(&link->channel);
    zc_channel_close(&link->events);
    forget_up_to(link, link->sent);
    free(link);
    *handle = NULL;
}

static void read_acknowledgements(zc_link *link) {
    const char *bytes;
    for (size_t size; zc_channel_receive_frame(link->channel, NULL, &bytes, &size);) {
        uint64_t count = 0;
        if (size == sizeof count)
            memcpy(&count, bytes, size);
        forget_up_to(link, count);
    }
}

bool zc_link_send(zc_link *link, const zc_message *message) {
    if (!link->events)
        return zc_channel_send(link->channel, NULL, message);
    if (link->sent - link->acknowledged > MESSAGES_PER_ACKNOWLEDGEMENT)
        read_acknowledgements(link);
    char body[ZC_MAX_MESSAGE];
    size_t size = zc_message_encode(message, link->network->key, body);
    kept *copy =
        size && link->sent - link->acknowledged < MOST_KEPT ? malloc(sizeof *copy + sizeof(header) + size) : NULL;
    if (!copy)
        return false;
    *copy = (kept){NULL, sizeof(header) + size};
    memcpy(copy->frame, &(header){link->index, link->sent++}, sizeof(header));
    memcpy(copy->frame + sizeof(header), body, size);
    *(link->first ? &link->last->next : &link->first) = copy;
    link->last = copy;
    return zc_channel_send_frame(link->channel, NULL, copy->frame, copy->size) == ZC_SENT;
}

zc_channel *zc_link_events(const zc_link *link) {
    return link->events;
}

bool zc_link_mend(zc_link *link) {
    bool was_lost = link->is_lost;
    for (zc_connection_event event; (event = zc_channel_next_event(link->events)) != ZC_NO_EVENT;) {
        if (event == ZC_CONNECTED && link->is_broken) {
            read_acknowledgements(link);
            for (const kept *copy = link->first; copy; copy = copy->next)
                zc_channel_send_frame(link->channel, NULL, copy->frame, copy->size);
        }
        if (event == ZC_CONNECTION_REFUSED)
            link->is_lost |= link->is_broken;
        else
            link->is_broken = event == ZC_DISCONNECTED;
    }
    return was_lost || !link->is_lost;
}

bool zc_inbox_receive(zc_inbox *inbox, zc_network *network, zc_message *message) {
    if (!inbox->is_numbered)
        return zc_channel_receive(inbox->channel, NULL, message);
    zc_sender sender;
    const char *bytes;
    size_t size;
    for (int i = 0; i < SKIPS_PER_RECEIVE && zc_channel_receive_frame(inbox->channel, &sender, &bytes, &size); i++) {
        header head = {ZC_MAX_LINKS};
        if (size > sizeof head)
            memcpy(&head, bytes, sizeof head);
        if (head.link >= ZC_MAX_LINKS ||
            !zc_message_decode(bytes + sizeof head, size - sizeof head, network->key, true, message)) {
            network->dropped++;
            continue;
        }
        /* An earlier number has come before. A later one comes again, behind those that were lost. */
        uint64_t *count = &inbox->received[head.link];
        if (head.number != *count)
            continue;
        if (++*count % MESSAGES_PER_ACKNOWLEDGEMENT == 0)
            zc_channel_send_frame(inbox->channel, &sender, (const char *)count, sizeof *count);
        return true;
    }
    return false;
}
