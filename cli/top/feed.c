#include "cli/top/feed.h"

#include <math.h>
#include <stdio.h>
#include <sys/stat.h>
#include <unistd.h>
#include <zmq.h>

#include "actors/monitor/monitor.h"
#include "base/machine.h"

static const msgpack_object nil = {MSGPACK_OBJECT_NIL};

const msgpack_object *zc_field(const msgpack_object *map, const char *key) {
    for (uint32_t i = 0; map->type == MSGPACK_OBJECT_MAP && i < map->via.map.size; i++) {
        const msgpack_object_kv *pair = &map->via.map.ptr[i];
        if (pair->key.type == MSGPACK_OBJECT_STR && pair->key.via.str.size == strlen(key) &&
            memcmp(pair->key.via.str.ptr, key, strlen(key)) == 0)
            return &pair->val;
    }
    return &nil;
}

size_t zc_length(const msgpack_object *array) {
    return array->type == MSGPACK_OBJECT_ARRAY ? array->via.array.size : 0;
}

const msgpack_object *zc_item(const msgpack_object *array, size_t index) {
    return index < zc_length(array) ? &array->via.array.ptr[index] : &nil;
}

double zc_number(const msgpack_object *value) {
    return value->type == MSGPACK_OBJECT_POSITIVE_INTEGER                      ? (double)value->via.u64
           : value->type == MSGPACK_OBJECT_FLOAT64 && isfinite(value->via.f64) ? value->via.f64
                                                                               : NAN;
}

zc_line_of_text zc_string(const msgpack_object *value) {
    zc_line_of_text line = {""};
    if (value->type == MSGPACK_OBJECT_STR && value->via.str.size)
        snprintf(line.text, sizeof line.text, "%.*s", (int)value->via.str.size, value->via.str.ptr);
    return line;
}

/* NOLINTNEXTLINE(misc-no-recursion): msgpack-c refuses to nest deeper than 32 */
void zc_append_as_json(const msgpack_object *value, zc_text *out) {
    if (value->type == MSGPACK_OBJECT_MAP) {
        zc_text_printf(out, "{");
        for (uint32_t i = 0; i < value->via.map.size; i++) {
            zc_text_printf(out, "%s", i ? "," : "");
            zc_text_append_json(out, zc_string(&value->via.map.ptr[i].key).text);
            zc_text_printf(out, ":");
            zc_append_as_json(&value->via.map.ptr[i].val, out);
        }
        zc_text_printf(out, "}");
    } else if (value->type == MSGPACK_OBJECT_ARRAY) {
        zc_text_printf(out, "[");
        for (size_t i = 0; i < zc_length(value); i++) {
            zc_text_printf(out, "%s", i ? "," : "");
            zc_append_as_json(zc_item(value, i), out);
        }
        zc_text_printf(out, "]");
    } else if (value->type == MSGPACK_OBJECT_STR) {
        zc_text_append_json(out, zc_string(value).text);
    } else if (value->type == MSGPACK_OBJECT_POSITIVE_INTEGER) {
        zc_text_printf(out, "%llu", (unsigned long long)value->via.u64);
    } else {
        zc_text_printf(out, "%s", isnan(zc_number(value)) ? "null" : zc_number_label(zc_number(value)).text);
    }
}

/* A line for each, as "ipc://@zerocast-UID-PID-NUMBER". */
static zc_text list_local_jobs(void) {
    char line[512], start[32], process[32];
    zc_text found = {0};
    FILE *sockets = fopen("/proc/net/unix", "re");
    size_t length = (size_t)snprintf(start, sizeof start, "@zerocast-%u-", geteuid());
    while (sockets && fgets(line, sizeof line, sockets)) {
        const char *name = strstr(line, start);
        struct stat owner;
        snprintf(process, sizeof process, "/proc/%ld", name ? strtol(name + length, NULL, 10) : 0);
        if (name && stat(process, &owner) == 0 && owner.st_uid == geteuid() && !strstr(zc_text_string(&found), name))
            zc_text_printf(&found, "ipc://%s", name);
    }
    if (sockets)
        fclose(sockets);
    return found;
}

static zc_status find_local_job(char endpoint[ZC_MAX_ENDPOINT]) {
    zc_text found = list_local_jobs();
    size_t first = strcspn(zc_text_string(&found), "\n");
    snprintf(endpoint, ZC_MAX_ENDPOINT, "%.*s", (int)first, zc_text_string(&found));
    zc_status status =
        !first ? ZC_FAIL(ZC_ERR_INPUT, "this user runs no job on this node; for one elsewhere, give its endpoint")
        : first + 1 < found.length ? ZC_FAIL(ZC_ERR_INPUT,
                                             "this user runs several jobs; give one of their endpoints, in which the "
                                             "second number is the process:\n%s",
                                             found.data)
                                   : ZC_OK;
    zc_text_free(&found);
    return status;
}

zc_status zc_feed_open(zc_feed *feed, const char *endpoint) {
    *feed = (zc_feed){.network.longest_frame = 256 << 20};
    msgpack_unpacked_init(&feed->snapshot);
    snprintf(feed->endpoint, sizeof feed->endpoint, "%s", endpoint ? endpoint : "");
    ZC_TRY(endpoint ? ZC_OK : find_local_job(feed->endpoint));
    ZC_TRY(zc_network_open(&feed->network));
    return zc_channel_connect(&feed->network, ZMQ_DEALER, feed->endpoint, &feed->channel);
}

void zc_feed_close(zc_feed *feed) {
    zc_channel_close(&feed->channel);
    zc_network_close(&feed->network);
    msgpack_unpacked_destroy(&feed->snapshot);
    zc_text_free(&feed->bytes);
    zc_text_free(&feed->failure);
}

zc_status zc_feed_follow(zc_feed *feed) {
    const char *tag = strrchr(feed->endpoint, '-');
    zc_text found = strncmp(feed->endpoint, "ipc:", strlen("ipc:")) == 0 && tag ? list_local_jobs() : (zc_text){0};
    const char *moved = NULL;
    char *rest = found.data;
    if (!strstr(zc_text_string(&found), feed->endpoint))
        for (const char *line; !moved && (line = strsep(&rest, "\n")) && *line;)
            moved = strcmp(strrchr(line, '-'), tag) == 0 ? line : NULL;
    zc_status status = ZC_OK;
    if (moved) {
        snprintf(feed->endpoint, sizeof feed->endpoint, "%s", moved);
        zc_channel_drop_unsent(feed->channel);
        zc_channel_close(&feed->channel);
        status = zc_channel_connect(&feed->network, ZMQ_DEALER, feed->endpoint, &feed->channel);
    }
    zc_text_free(&found);
    return status;
}

/* A subscription is answered with a snapshot, may be repeated, and brings word of the job's end. */
void zc_feed_ask(zc_feed *feed) {
    static const char request[] = "\x92\x01\xa9subscribe";
    zc_channel_send_frame(feed->channel, NULL, request, strlen(request));
}

static zc_status take_frame(zc_feed *feed, const char *bytes, size_t size, bool *is_new) {
    zc_text copy = {0};
    msgpack_unpacked message;
    msgpack_unpacked_init(&message);
    zc_text_append(&copy, bytes, size);
    bool is_ours = msgpack_unpack_next(&message, copy.data, copy.length, NULL) == MSGPACK_UNPACK_SUCCESS &&
                   zc_number(zc_field(&message.data, "version")) == ZC_MONITOR_VERSION;
    zc_line_of_text type = zc_string(zc_field(is_ours ? &message.data : &nil, "type"));
    if (strcmp(type.text, "end") == 0) {
        feed->has_ended = true;
        zc_text_printf(&feed->failure, "%s", zc_string(zc_field(&message.data, "failure")).text);
    }
    bool is_snapshot = strcmp(type.text, "snapshot") == 0;
    msgpack_unpacked_destroy(is_snapshot ? &feed->snapshot : &message);
    zc_text_free(is_snapshot ? &feed->bytes : &copy);
    if (is_snapshot) {
        feed->snapshot = message;
        feed->bytes = copy;
        feed->heard_at = zc_now();
        *is_new = true;
    }
    return is_ours ? ZC_OK
                   : ZC_FAIL(ZC_ERR_PEER, "%s does not speak version %d of the monitor protocol", feed->endpoint,
                             ZC_MONITOR_VERSION);
}

zc_status zc_feed_read(zc_feed *feed, int event_fd, double seconds, bool *is_new) {
    const char *bytes;
    size_t size;
    *is_new = false;
    zc_channel_await(feed->channel, event_fd, seconds);
    while (!*is_new && zc_channel_receive_frame(feed->channel, NULL, &bytes, &size))
        ZC_TRY(take_frame(feed, bytes, size, is_new));
    return ZC_OK;
}
