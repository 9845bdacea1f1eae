/* A monitor's end of the protocol in docs/monitoring.md. */
#pragma once

#include <msgpack.h>

#include "base/text.h"
#include "transport/channel.h"

typedef struct zc_feed {
    char endpoint[ZC_MAX_ENDPOINT];
    zc_network network;
    zc_channel *channel;
    zc_text bytes;
    msgpack_unpacked snapshot;
    double heard_at; /* 0 until the first snapshot */
    bool has_ended;
    zc_text failure;
} zc_feed;

/* Without an endpoint, it takes this user's one job on this node. Close it also on failure. */
zc_status zc_feed_open(zc_feed *feed, const char *endpoint);
void zc_feed_close(zc_feed *feed);
/* A recovery may give the job another rank 0, whose usual endpoint ends in the same number. */
zc_status zc_feed_follow(zc_feed *feed);
void zc_feed_ask(zc_feed *feed);
/* Waits at most so long, or until `event_fd` is readable. True if a snapshot has come. */
zc_status zc_feed_read(zc_feed *feed, int event_fd, double seconds, bool *is_new);

/* These give nil, NaN, an empty text or 0 for whatever is missing or of another type. */
const msgpack_object *zc_field(const msgpack_object *map, const char *key);
const msgpack_object *zc_item(const msgpack_object *array, size_t index);
size_t zc_length(const msgpack_object *array);
double zc_number(const msgpack_object *value);
typedef struct zc_line_of_text {
    char text[1024];
} zc_line_of_text;
zc_line_of_text zc_string(const msgpack_object *value);
void zc_append_as_json(const msgpack_object *value, zc_text *out);
