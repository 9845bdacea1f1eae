#include "actors/monitor/server.h"

#include <errno.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "actors/monitor/report.h"
#include "base/fault.h"
#include "base/machine.h"
#include "base/numbers.h"
#include "transport/pack.h"

enum { REQUESTS_PER_TICK = 32, CURVE_POINTS = 256 };
/* A straggler is busy this much longer than the median rank, as a factor and in seconds. */
#define STRAGGLING_FACTOR 1.25
#define STRAGGLING_S 0.005

typedef struct subscriber {
    struct subscriber *next;
    zc_sender address;
    uint64_t lost;
} subscriber;

typedef struct entry {
    zc_text report;
    zc_notice_kind state;
    uint64_t late_at; /* its ballots then */
    double heard_at, busy_s;
} entry;

/* Each point is the mean loss of `stride` steps. When it is full, the stride doubles. */
typedef struct curve {
    struct {
        uint64_t step, count;
        double total;
    } points[CURVE_POINTS];
    size_t count;
    uint64_t stride;
} curve;

struct zc_monitor_server {
    zc_gauges *gauges;
    zc_channel *outlet;
    subscriber *subscribers;
    int ranks, requests_left;
    double now, *sorted;
    uint64_t steps_read;
    curve losses;
    char notice[ZC_FAULT_MAX];
    bool has_failed;
    entry entries[];
};

static const char *const state_names[] = {"running", "silent", "late"};

zc_status zc_monitor_server_new(int ranks, zc_gauges *gauges, zc_channel *outlet, zc_monitor_server **out) {
    zc_monitor_server *server = *out = calloc(1, sizeof *server + (size_t)ranks * sizeof(entry));
    if (!server)
        return ZC_NO_MEMORY();
    server->gauges = gauges;
    server->outlet = outlet;
    server->ranks = ranks;
    server->losses.stride = 1;
    server->sorted = calloc((size_t)ranks, sizeof *server->sorted);
    return server->sorted ? ZC_OK : ZC_NO_MEMORY();
}

void zc_monitor_server_destroy(zc_monitor_server *server) {
    if (!server)
        return;
    for (subscriber *next; server->subscribers; server->subscribers = next) {
        next = server->subscribers->next;
        free(server->subscribers);
    }
    for (int rank = 0; rank < server->ranks; rank++)
        zc_text_free(&server->entries[rank].report);
    free(server->sorted);
    free(server);
}

/* Without `lost`, which is the last key, and which `deliver` adds. */
static zc_text begin_message(const char *type, size_t keys) {
    zc_text out = {0};
    zc_pack_map(&out, NULL, keys + 4);
    zc_pack_count(&out, "version", ZC_MONITOR_VERSION);
    zc_pack_text(&out, "type", type);
    zc_pack_number(&out, "time", zc_calendar_time());
    return out;
}

static zc_delivery deliver(const zc_monitor_server *server, subscriber *to, zc_text *message) {
    size_t length = message->length;
    zc_pack_count(message, "lost", to->lost);
    zc_delivery outcome = message->failed
                              ? ZC_PEER_IS_FULL
                              : zc_channel_send_frame(server->outlet, &to->address, message->data, message->length);
    message->length = length;
    to->lost += outcome == ZC_PEER_IS_FULL;
    return outcome;
}

static void publish(zc_monitor_server *server, zc_text *message) {
    for (subscriber **link = &server->subscribers, *its; (its = *link);) {
        if (deliver(server, its, message) != ZC_PEER_IS_GONE) {
            link = &its->next;
        } else {
            *link = its->next;
            free(its);
        }
    }
    zc_text_free(message);
}

static size_t entry_keys(const entry *its) {
    return 3 + (its->report.length ? zc_report_key_count() : 0);
}

static void pack_entry(const zc_monitor_server *server, int rank, zc_text *out) {
    const entry *its = &server->entries[rank];
    zc_pack_count(out, "rank", (uint64_t)rank);
    zc_pack_text(out, "state", state_names[its->state]);
    zc_pack_number(out, "age_s", its->report.length ? server->now - its->heard_at : NAN);
    if (its->report.length)
        zc_text_append(out, its->report.data, its->report.length);
}

static void change_state(zc_monitor_server *server, int rank, zc_notice_kind state) {
    zc_text event = begin_message("notice", 3);
    server->entries[rank].state = state;
    zc_pack_count(&event, "rank", (uint64_t)rank);
    zc_pack_text(&event, "state", state_names[state]);
    zc_pack_text(&event, "text", server->notice);
    publish(server, &event);
}

static void take_report(zc_monitor_server *server, int rank, const zc_message *message) {
    entry *its = &server->entries[rank];
    double busy_s = message->report.busy_s;
    its->report.length = 0;
    zc_text_append(&its->report, message->bytes, message->size);
    its->heard_at = server->now;
    its->busy_s = !isfinite(busy_s) ? 0 : its->busy_s > 0 ? (its->busy_s + busy_s) / 2 : busy_s;
    if (!server->has_failed &&
        (its->state == ZC_IS_SILENT || (its->state == ZC_IS_LATE && message->report.progress != its->late_at))) {
        snprintf(server->notice, sizeof server->notice, "rank %d goes on", rank);
        change_state(server, rank, ZC_IS_RUNNING);
    }
    if (!server->subscribers)
        return;
    zc_text event = begin_message("rank", entry_keys(its));
    pack_entry(server, rank, &event);
    publish(server, &event);
}

static void add_point(curve *c, uint64_t step, double loss) {
    if (c->count == CURVE_POINTS && c->points[CURVE_POINTS - 1].count == c->stride) {
        for (size_t i = 0; i < CURVE_POINTS / 2; i++) {
            c->points[2 * i + 1].count += c->points[2 * i].count;
            c->points[2 * i + 1].total += c->points[2 * i].total;
            c->points[i] = c->points[2 * i + 1];
        }
        c->count /= 2;
        c->stride *= 2;
    }
    if (!c->count || c->points[c->count - 1].count == c->stride)
        memset(&c->points[c->count++], 0, sizeof c->points[0]);
    c->points[c->count - 1].step = step;
    c->points[c->count - 1].count++;
    c->points[c->count - 1].total += loss;
}

/* Steps that came faster than the ring is read count as lost. */
static bool next_step(zc_monitor_server *server, zc_step_event *step) {
    zc_gauges *gauges = server->gauges;
    pthread_mutex_lock(&gauges->lock);
    uint64_t unread = gauges->step_count - server->steps_read, missed = unread - zc_min(unread, ZC_STEPS_KEPT);
    *step = gauges->steps[(server->steps_read + missed) % ZC_STEPS_KEPT];
    pthread_mutex_unlock(&gauges->lock);
    server->steps_read += missed + (unread > 0);
    for (subscriber *its = server->subscribers; its; its = its->next)
        its->lost += missed;
    return unread;
}

static void publish_steps(zc_monitor_server *server) {
    zc_step_event step;
    for (int i = 0; i < ZC_STEPS_KEPT && next_step(server, &step); i++) {
        if (isfinite(step.loss))
            add_point(&server->losses, step.step, step.loss);
        if (!server->subscribers)
            continue;
        zc_text event = begin_message("step", 8);
        zc_pack_count(&event, "step", step.step);
        zc_pack_count(&event, "skipped_steps", step.skipped_steps);
        zc_pack_count(&event, "samples", step.samples);
        zc_pack_number(&event, "loss", step.loss);
        zc_pack_number(&event, "grad_norm", step.grad_norm);
        zc_pack_number(&event, "lr", step.lr);
        zc_pack_number(&event, "loss_scale", step.loss_scale);
        zc_pack_number(&event, "step_s", step.step_s);
        publish(server, &event);
    }
}

static void publish_end(zc_monitor_server *server) {
    publish_steps(server);
    zc_text event = begin_message("end", 1);
    zc_pack_text(&event, "failure", server->has_failed ? server->notice : NULL);
    publish(server, &event);
}

void zc_monitor_server_take(zc_monitor_server *server, const zc_message *message) {
    int rank = (int)message->notice.rank; /* a report begins alike */
    zc_notice_kind kind = (zc_notice_kind)message->notice.kind;
    if (message->type == ZC_MSG_REPORT) {
        take_report(server, rank, message);
        return;
    }
    if (server->has_failed || kind == server->entries[rank].state)
        return;
    snprintf(server->notice, sizeof server->notice, "%.*s", (int)message->size, message->bytes);
    server->entries[rank].late_at = message->notice.progress;
    server->has_failed = kind == ZC_HAS_FAILED;
    if (server->has_failed)
        publish_end(server);
    else
        change_state(server, rank, kind);
}

void zc_monitor_server_tick(zc_monitor_server *server, double seconds) {
    server->now += seconds;
    server->requests_left = REQUESTS_PER_TICK;
    publish_steps(server);
}

static int by_size(const void *a, const void *b) {
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

/* -1 if there is none. */
static int find_straggler(const zc_monitor_server *server) {
    int slowest = 0;
    for (int rank = 0; rank < server->ranks; rank++) {
        if (server->entries[rank].state != ZC_IS_RUNNING)
            return rank;
        server->sorted[rank] = server->entries[rank].busy_s;
        slowest = server->entries[rank].busy_s > server->entries[slowest].busy_s ? rank : slowest;
    }
    qsort(server->sorted, (size_t)server->ranks, sizeof *server->sorted, by_size);
    double median = server->sorted[(server->ranks - 1) / 2];
    return median > 0 && server->entries[slowest].busy_s > STRAGGLING_FACTOR * median + STRAGGLING_S ? slowest : -1;
}

static void pack_recoveries(const zc_monitor_server *server, zc_text *out) {
    zc_recoveries past = zc_gauges_recoveries(server->gauges);
    uint64_t kept = zc_min(past.count, ZC_RECOVERIES_KEPT);
    zc_pack_array(out, "recoveries", kept);
    for (uint64_t i = past.count - kept; i < past.count; i++) {
        const zc_recovery_event *its = &past.events[i % ZC_RECOVERIES_KEPT];
        zc_pack_map(out, NULL, 5);
        zc_pack_count(out, "step", its->step);
        zc_pack_count(out, "repeated_steps", its->repeated_steps);
        zc_pack_count(out, "ranks", its->ranks);
        zc_pack_number(out, "lost_s", its->lost_s);
        zc_pack_text(out, "cause", its->cause);
    }
}

static zc_text make_snapshot(const zc_monitor_server *server) {
    zc_text out = begin_message("snapshot", 6);
    int straggler = find_straggler(server);
    zc_pack_text(&out, "job", zc_name_program().text);
    zc_pack_text(&out, "notice", server->notice[0] ? server->notice : NULL);
    if (straggler < 0)
        zc_pack_text(&out, "straggler", NULL);
    else
        zc_pack_count(&out, "straggler", (uint64_t)straggler);
    pack_recoveries(server, &out);
    zc_pack_array(&out, "losses", server->losses.count);
    for (size_t i = 0; i < server->losses.count; i++) {
        zc_pack_array(&out, NULL, 2);
        zc_pack_count(&out, NULL, server->losses.points[i].step);
        zc_pack_number(&out, NULL, server->losses.points[i].total / (double)server->losses.points[i].count);
    }
    zc_pack_array(&out, "ranks", (size_t)server->ranks);
    for (int rank = 0; rank < server->ranks; rank++) {
        zc_pack_map(&out, NULL, entry_keys(&server->entries[rank]));
        pack_entry(server, rank, &out);
    }
    return out;
}

/* A request has one shortest form, so nothing that a monitor sends is ever parsed. */
static bool is_request(const char *bytes, size_t size, const char *word) {
    const char head[] = {(char)0x92, ZC_MONITOR_VERSION, (char)(0xa0 | strlen(word))};
    return size == sizeof head + strlen(word) && memcmp(bytes, head, sizeof head) == 0 &&
           memcmp(bytes + sizeof head, word, strlen(word)) == 0;
}

static void answer(zc_monitor_server *server, subscriber stranger, const char *bytes, size_t size) {
    subscriber *known = server->subscribers;
    while (known && (known->address.size != stranger.address.size ||
                     memcmp(known->address.id, stranger.address.id, stranger.address.size) != 0))
        known = known->next;
    bool subscribes = is_request(bytes, size, "subscribe"),
         is_valid = subscribes || is_request(bytes, size, "snapshot");
    if (subscribes && !known && (known = malloc(sizeof *known))) {
        *known = (subscriber){server->subscribers, stranger.address};
        server->subscribers = known;
    }
    zc_text reply = is_valid ? make_snapshot(server) : begin_message("error", 1);
    if (!is_valid)
        zc_pack_text(&reply, "text", "a request is the msgpack array [1, \"snapshot\"] or [1, \"subscribe\"]");
    deliver(server, known ? known : &stranger, &reply);
    zc_text_free(&reply);
}

bool zc_monitor_server_serve(zc_monitor_server *server) {
    subscriber from = {0};
    const char *bytes;
    size_t size;
    for (; server->requests_left && zc_channel_receive_frame(server->outlet, &from.address, &bytes, &size);
         server->requests_left--)
        answer(server, from, bytes, size);
    return server->requests_left;
}

int zc_monitor_server_fd(const zc_monitor_server *server) {
    return zc_channel_fd(server->outlet);
}

void zc_monitor_server_close(zc_monitor_server *server) {
    if (!server->has_failed && !server->gauges->regroups)
        publish_end(server);
}
