/* A post for an actor that runs alone: it keeps what the actor sends, and the test decides when that arrives. */
#pragma once

#include "actors/actor.h"
#include "tests/support/suite.h"

enum { TRAY_CAPACITY = 512, TRAY_BYTES = 512 };

typedef struct tray {
    zc_message messages[TRAY_CAPACITY];
    char bytes[TRAY_CAPACITY][TRAY_BYTES];
    size_t first, count;
} tray;

typedef struct fake_post {
    zc_post post;
    tray local, later, links[4];
} fake_post;

static inline void put(tray *to, const zc_message *message) {
    size_t at = to->count++ % TRAY_CAPACITY;
    assert_true(to->count - to->first <= TRAY_CAPACITY);
    to->messages[at] = *message;
    if (message->size && message->size <= TRAY_BYTES)
        to->messages[at].bytes = memcpy(to->bytes[at], message->bytes, message->size);
}

static inline const zc_message *take(tray *from) {
    return from->first < from->count ? &from->messages[from->first++ % TRAY_CAPACITY] : NULL;
}

/* The next message, which must be of this type. */
static inline const zc_message *expect_message(tray *from, zc_message_type type) {
    const zc_message *message = take(from);
    if (!message || message->type != type)
        FAIL("expected %s, and got %s", zc_message_name(type), message ? zc_message_name(message->type) : "nothing");
    return message;
}

static inline void post_locally(zc_post *post, const zc_message *message) {
    put(&((fake_post *)post)->local, message);
}

static inline void post_to_peer(zc_post *post, int link, const zc_message *message) {
    put(&((fake_post *)post)->links[link], message);
}

static inline void post_later(zc_post *post, double seconds, const zc_message *message) {
    assert_true(seconds >= 0);
    put(&((fake_post *)post)->later, message);
}

static inline void post_when_passed(zc_post *post, zc_stream *stream, const zc_message *message) {
    if (stream)
        zc_stream_drain(stream);
    post_locally(post, message);
}

static inline void post_never(zc_post *post, int fd, const zc_message *message) {
    (void)post, (void)fd, (void)message;
}

static inline void plug_in(zc_actor *actor, fake_post *post) {
    post->post = (zc_post){post_locally, post_to_peer, post_later, post_when_passed, post_never};
    post->local.first = post->local.count;
    post->later.first = post->later.count;
    for (size_t i = 0; i < ZC_COUNT_OF(post->links); i++)
        post->links[i].first = post->links[i].count;
    actor->post = &post->post;
}
