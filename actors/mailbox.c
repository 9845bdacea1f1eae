#include "actors/mailbox.h"

#include <stdlib.h>
#include <sys/eventfd.h>

#include "base/numbers.h"

enum { FIRST_ROOM = 64 };

void zc_mailbox_init(zc_mailbox *mailbox, int event_fd) {
    *mailbox = (zc_mailbox){.event_fd = event_fd};
    pthread_mutex_init(&mailbox->lock, NULL);
}

void zc_mailbox_destroy(zc_mailbox *mailbox) {
    for (zc_message message; zc_mailbox_take(mailbox, &message);)
        zc_mailbox_discard(&message);
    free(mailbox->ring);
    pthread_mutex_destroy(&mailbox->lock);
}

static bool grow(zc_mailbox *mailbox) {
    size_t room = zc_max(FIRST_ROOM, 2 * mailbox->room);
    zc_message *grown = room <= ZC_LARGEST_MAILBOX ? malloc(room * sizeof *grown) : NULL;
    if (!grown)
        return false;
    for (uint64_t i = mailbox->taken; i < mailbox->put; i++)
        grown[i % room] = mailbox->ring[i % mailbox->room];
    free(mailbox->ring);
    mailbox->ring = grown;
    mailbox->room = room;
    return true;
}

bool zc_mailbox_put(zc_mailbox *mailbox, const zc_message *message) {
    zc_message copy = *message;
    char *bytes = message->size ? malloc(message->size) : NULL;
    if (message->size && !bytes)
        return false;
    copy.bytes = bytes ? memcpy(bytes, message->bytes, message->size) : "";
    pthread_mutex_lock(&mailbox->lock);
    bool was_empty = mailbox->put == mailbox->taken,
         fits = mailbox->put - mailbox->taken < mailbox->room || grow(mailbox);
    if (fits)
        mailbox->ring[mailbox->put++ % mailbox->room] = copy;
    pthread_mutex_unlock(&mailbox->lock);
    if (!fits)
        free(bytes);
    else if (was_empty && mailbox->event_fd >= 0)
        eventfd_write(mailbox->event_fd, 1);
    return fits;
}

bool zc_mailbox_take(zc_mailbox *mailbox, zc_message *message) {
    pthread_mutex_lock(&mailbox->lock);
    bool has_one = mailbox->taken < mailbox->put;
    if (has_one)
        *message = mailbox->ring[mailbox->taken++ % mailbox->room];
    pthread_mutex_unlock(&mailbox->lock);
    return has_one;
}

void zc_mailbox_discard(const zc_message *message) {
    if (message->size)
        free((char *)message->bytes);
}
