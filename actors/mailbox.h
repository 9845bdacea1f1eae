/* Messages on their way within a rank. They need no encoding, and the reader is woken only for the first of a run. */
#pragma once

#include <pthread.h>

#include "transport/message.h"

enum { ZC_LARGEST_MAILBOX = 1 << 16 };

typedef struct zc_mailbox {
    pthread_mutex_t lock;
    zc_message *ring;
    size_t room;
    uint64_t put, taken;
    int event_fd; /* written when a message finds the mailbox empty, unless it is -1 */
} zc_mailbox;

void zc_mailbox_init(zc_mailbox *mailbox, int event_fd);
void zc_mailbox_destroy(zc_mailbox *mailbox);
/* It copies the message's bytes. False if the mailbox is full. */
bool zc_mailbox_put(zc_mailbox *mailbox, const zc_message *message);
/* False if there is none. Hand a message to zc_mailbox_discard when it has served. */
bool zc_mailbox_take(zc_mailbox *mailbox, zc_message *message);
void zc_mailbox_discard(const zc_message *message);
