#include "actors/monitor/desk.h"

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

struct zc_desk {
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

zc_status zc_desk_new(int ranks, zc_gauges *gauges, zc_channel *outlet, zc_desk **out) {
    zc_desk *desk = *out = calloc(1, sizeof *desk + (size_t)ranks * sizeof(entry));
    if (!desk)
        return ZC_NO_MEMORY();
    desk->gauges = gauges;
    desk->outlet = outlet;
    desk->ranks = ranks;
    desk->losses.stride = 1;
    desk->sorted = calloc((size_t)ranks, sizeof *desk->sorted);
    return desk->sorted ? ZC_OK : ZC_NO_MEMORY();
}

void zc_desk_destroy(zc_desk *desk) {
    if (!desk)
        return;
    for (subscriber *next; desk->subscribers; desk->subscribers = next) {
        next = desk->subscribers->next;
        free(desk->subscribers);
    }
    for (int rank = 0; rank < desk->ranks; rank++)
        zc_text_free(&desk->entries[rank].report);
    free(desk->sorted);
    free(desk);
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

static zc_delivery deliver(const zc_desk *desk, subscriber *to, zc_text *message) {
    size_t length = message->length;
    zc_pack_count(message, "lost", to->lost);
    zc_delivery outcome = message->failed
                              ? ZC_PEER_IS_FULL
                              : zc_channel_send_frame(desk->outlet, &to->address, message->data, message->length);
    message->length = length;
    to->lost += outcome == ZC_PEER_IS_FULL;
    return outcome;
}

static void publish(zc_desk *desk, zc_text *message) {
    for (subscriber **link = &desk->subscribers, *its; (its = *link);) {
        if (deliver(desk, its, message) != ZC_PEER_IS_GONE) {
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

static void pack_entry(const zc_desk *desk, int rank, zc_text *out) {
    const entry *its = &desk->entries[rank];
    zc_pack_count(out, "rank", (uint64_t)rank);
    zc_pack_text(out, "state", state_names[its->state]);
    zc_pack_number(out, "age_s", its->report.length ? desk->now - its->heard_at : NAN);
    if (its->report.length)
        zc_text_append(out, its->report.data, its->report.length);
}

static void change_state(zc_desk *desk, int rank, zc_notice_kind state) {
    zc_text event = begin_message("notice", 3);
    desk->entries[rank].state = state;
    zc_pack_count(&event, "rank", (uint64_t)rank);
    zc_pack_text(&event, "state", state_names[state]);
    zc_pack_text(&event, "text", desk->notice);
    publish(desk, &event);
}

static void take_report(zc_desk *desk, int rank, const zc_message *message) {
    entry *its = &desk->entries[rank];
    double busy_s = message->report.busy_s;
    its->report.length = 0;
    zc_text_append(&its->report, message->bytes, message->size);
    its->heard_at = desk->now;
    its->busy_s = !isfinite(busy_s) ? 0 : its->busy_s > 0 ? (its->busy_s + busy_s) / 2 : busy_s;
    if (!desk->has_failed &&
        (its->state == ZC_IS_SILENT || (its->state == ZC_IS_LATE && message->report.progress != its->late_at))) {
        snprintf(desk->notice, sizeof desk->notice, "rank %d goes on", rank);
        change_state(desk, rank, ZC_IS_RUNNING);
    }
    if (!desk->subscribers)
        return;
    zc_text event = begin_message("rank", entry_keys(its));
    pack_entry(desk, rank, &event);
    publish(desk, &event);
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
static bool next_step(zc_desk *desk, zc_step_event *step) {
    zc_gauges *gauges = desk->gauges;
    pthread_mutex_lock(&gauges->lock);
    uint64_t unread = gauges->step_count - desk->steps_read, missed = unread - zc_min(unread, ZC_STEPS_KEPT);
    *step = gauges->steps[(desk->steps_read + missed) % ZC_STEPS_KEPT];
    pthread_mutex_unlock(&gauges->lock);
    desk->steps_read += missed + (unread > 0);
    for (subscriber *its = desk->subscribers; its; its = its->next)
        its->lost += missed;
    return unread;
}

static void publish_steps(zc_desk *desk) {
    zc_step_event step;
    for (int i = 0; i < ZC_STEPS_KEPT && next_step(desk, &step); i++) {
        if (isfinite(step.loss))
            add_point(&desk->losses, step.step, step.loss);
        if (!desk->subscribers)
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
        publish(desk, &event);
    }
}

static void publish_end(zc_desk *desk) {
    publish_steps(desk);
    zc_text event = begin_message("end", 1);
    zc_pack_text(&event, "failure", desk->has_failed ? desk->notice : NULL);
    publish(desk, &event);
}

void zc_desk_take(zc_desk *desk, const zc_message *message) {
    int rank = (int)message->notice.rank; /* a report begins alike */
    zc_notice_kind kind = (zc_notice_kind)message->notice.kind;
    if (message->type == ZC_MSG_REPORT) {
        take_report(desk, rank, message);
        return;
    }
    if (desk->has_failed || kind == desk->entries[rank].state)
        return;
    snprintf(desk->notice, sizeof desk->notice, "%.*s", (int)message->size, message->bytes);
    desk->entries[rank].late_at = message->notice.progress;
    desk->has_failed = kind == ZC_HAS_FAILED;
    if (desk->has_failed)
        publish_end(desk);
    else
        change_state(desk, rank, kind);
}

void zc_desk_tick(zc_desk *desk, double seconds) {
    desk->now += seconds;
    desk->requests_left = REQUESTS_PER_TICK;
    publish_steps(desk);
}

static int by_size(const void *a, const void *b) {
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

/* -1 if there is none. */
static int find_straggler(const zc_desk *desk) {
    int slowest = 0;
    for (int rank = 0; rank < desk->ranks; rank++) {
        if (desk->entries[rank].state != ZC_IS_RUNNING)
            return rank;
        desk->sorted[rank] = desk->entries[rank].busy_s;
        slowest = desk->entries[rank].busy_s > desk->entries[slowest].busy_s ? rank : slowest;
    }
    qsort(desk->sorted, (size_t)desk->ranks, sizeof *desk->sorted, by_size);
    double median = desk->sorted[(desk->ranks - 1) / 2];
    return median > 0 && desk->entries[slowest].busy_s > STRAGGLING_FACTOR * median + STRAGGLING_S ? slowest : -1;
}

static zc_text make_snapshot(const zc_desk *desk) {
    zc_text out = begin_message("snapshot", 5);
    int straggler = find_straggler(desk);
    zc_pack_text(&out, "job", program_invocation_short_name);
    zc_pack_text(&out, "notice", desk->notice[0] ? desk->notice : NULL);
    if (straggler < 0)
        zc_pack_text(&out, "straggler", NULL);
    else
        zc_pack_count(&out, "straggler", (uint64_t)straggler);
    zc_pack_array(&out, "losses", desk->losses.count);
    for (size_t i = 0; i < desk->losses.count; i++) {
        zc_pack_array(&out, NULL, 2);
        zc_pack_count(&out, NULL, desk->losses.points[i].step);
        zc_pack_number(&out, NULL, desk->losses.points[i].total / (double)desk->losses.points[i].count);
    }
    zc_pack_array(&out, "ranks", (size_t)desk->ranks);
    for (int rank = 0; rank < desk->ranks; rank++) {
        zc_pack_map(&out, NULL, entry_keys(&desk->entries[rank]));
        pack_entry(desk, rank, &out);
    }
    return out;
}

/* A request has one shortest form, so nothing that a monitor sends is ever parsed. */
static bool is_request(const char *bytes, size_t size, const char *word) {
    const char head[] = {(char)0x92, ZC_MONITOR_VERSION, (char)(0xa0 | strlen(word))};
    return size == sizeof head + strlen(word) && memcmp(bytes, head, sizeof head) == 0 &&
           memcmp(bytes + sizeof head, word, strlen(word)) == 0;
}

static void answer(zc_desk *desk, subscriber stranger, const char *bytes, size_t size) {
    subscriber *known = desk->subscribers;
    while (known && (known->address.size != stranger.address.size ||
                     memcmp(known->address.id, stranger.address.id, stranger.address.size) != 0))
        known = known->next;
    bool subscribes = is_request(bytes, size, "subscribe"),
         is_valid = subscribes || is_request(bytes, size, "snapshot");
    if (subscribes && !known && (known = malloc(sizeof *known))) {
        *known = (subscriber){desk->subscribers, stranger.address};
        desk->subscribers = known;
    }
    zc_text reply = is_valid ? make_snapshot(desk) : begin_message("error", 1);
    if (!is_valid)
        zc_pack_text(&reply, "text", "a request is the msgpack array [1, \"snapshot\"] or [1, \"subscribe\"]");
    deliver(desk, known ? known : &stranger, &reply);
    zc_text_free(&reply);
}

bool zc_desk_serve(zc_desk *desk) {
    subscriber from = {0};
    const char *bytes;
    size_t size;
    for (; desk->requests_left && zc_channel_receive_frame(desk->outlet, &from.address, &bytes, &size);
         desk->requests_left--)
        answer(desk, from, bytes, size);
    return desk->requests_left;
}

int zc_desk_bell(const zc_desk *desk) {
    return zc_channel_bell(desk->outlet);
}

void zc_desk_close(zc_desk *desk) {
    if (!desk->has_failed)
        publish_end(desk);
}
