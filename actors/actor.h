/* An actor is a state machine that only messages reach. A handler starts work and returns; it never waits. */
#pragma once

#include "base/device.h"
#include "transport/link.h"

/* Addresses. An engine's actors follow those of the world, at zc_address(engine, role). */
enum { ZC_TO_LOOP, ZC_TO_CALLER, ZC_TO_SEQUENCER, ZC_TO_SUPERVISOR, ZC_TO_MONITOR, ZC_TO_DIRECTORY };
typedef enum zc_role {
    ZC_PARAM_OWNER,
    ZC_GRAD_BUCKETER,
    ZC_OPTIMIZER,
    ZC_SWAPPER,
    ZC_PIPELINE_STAGE,
    ZC_ROLE_COUNT
} zc_role;
enum { ZC_ADDRESS_STRIDE = 8, ZC_MAX_ENGINES = 256, ZC_ADDRESS_COUNT = ZC_ADDRESS_STRIDE * (ZC_MAX_ENGINES + 1) };

static inline uint32_t zc_address(int engine, zc_role role) {
    return (uint32_t)(engine + 1) * ZC_ADDRESS_STRIDE + role;
}

/* The caller's side of an actor: where that sends its answers. */
#define ZC_FOR_CALLER 0x80000000U
static inline uint32_t zc_client_of(uint32_t address) {
    return address | ZC_FOR_CALLER;
}

static inline int zc_link_count(int ranks) {
    int links = 0;
    while (1 << links < ranks)
        links++;
    return links;
}

/* All that an actor can do to the outside. An event loop provides it, and so can a test. */
typedef struct zc_post zc_post;
struct zc_post {
    void (*send)(zc_post *post, const zc_message *message);
    void (*send_peer)(zc_post *post, int link, const zc_message *message);
    /* These three deliver once, later. Their messages have no bytes. If one stream's point had to be passed before
     * another's, and was asked for first, its message comes first. */
    void (*after)(zc_post *post, double seconds, const zc_message *message);
    void (*when_passed)(zc_post *post, zc_stream *stream, const zc_message *message);
    void (*when_readable)(zc_post *post, int fd, const zc_message *message);
};

typedef struct zc_actor zc_actor;
struct zc_actor {
    /* False if the message makes no sense to this actor, which drops and counts it. */
    bool (*handle)(zc_actor *actor, const zc_message *message);
    /* Only once it is detached and its work has left the stream. */
    void (*destroy)(zc_actor *actor);
    zc_post *post;
};

static inline void zc_send(const zc_actor *from, const zc_message *message) {
    from->post->send(from->post, message);
}

static inline void zc_send_when_passed(const zc_actor *from, zc_stream *stream, const zc_message *message) {
    from->post->when_passed(from->post, stream, message);
}

static inline void zc_send_when_done(const zc_actor *from, zc_stream *stream, const zc_message *message) {
    stream->device->finish(stream);
    zc_send_when_passed(from, stream, message);
}
