#include "actors/recovery/agent.h"

#include <errno.h>
#include <math.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <unistd.h>
#include <zmq.h>

#include "base/launcher.h"
#include "base/machine.h"
#include "transport/channel.h"

/* Seconds. Time is summed from ticks, so that it stands still while this process is suspended. */
#define IDLE_TICK_S 0.25
#define BUSY_TICK_S 0.01
#define SUSPENDED_SHARE 0.9

enum { PROBE_MS = 10, BURST = 256, SPARE_DESCRIPTORS = 1024 };
/* A rank that wakes may find one step's votes waiting for it, so only a second step shows that it is still a member. */
enum { STEPS_THAT_PROVE_MEMBERSHIP = 2 };

/* The way back to a member that has reported. */
typedef struct way_back {
    uint64_t id;
    zc_sender sender;
} way_back;

struct zc_agent {
    zc_view_post post;
    zc_agent_options options;
    zc_route route;
    zc_network network;
    zc_channel *inbox, *to_leader;
    char leader[ZC_MEMBER_ENDPOINT];
    way_back *ways;
    size_t way_count, next_way;
    int wake_up;
    pthread_t thread;
    bool is_running;
    double ticked_at;

    pthread_mutex_t lock; /* for the rest */
    pthread_cond_t changed;
    zc_view_change change;
    zc_view *told; /* the last view whose losses the launcher knows of */
    bool stops, has_news, is_awaited, has_world;
    int steps_to_prove;
};

/* ---- The post ---- */

static way_back *find_way(const zc_agent *self, uint64_t id) {
    for (size_t i = 0; i < self->way_count; i++)
        if (self->ways[i].id == id)
            return &self->ways[i];
    return NULL;
}

static void note_way(zc_agent *self, uint64_t id, const zc_sender *sender) {
    way_back *way = find_way(self, id);
    if (!way && self->way_count == 2 * (size_t)ZC_MAX_VIEW)
        way = &self->ways[self->next_way++ % self->way_count];
    way_back *grown = way ? NULL : realloc(self->ways, (self->way_count + 1) * sizeof *grown);
    if (grown) {
        self->ways = grown;
        way = &grown[self->way_count++];
    }
    if (way)
        *way = (way_back){id, *sender};
}

static zc_channel *channel_to(zc_agent *self, const zc_member *leader) {
    if (self->to_leader && strcmp(self->leader, leader->endpoint) == 0)
        return self->to_leader;
    if (self->to_leader)
        zc_channel_drop_unsent(self->to_leader);
    zc_channel_close(&self->to_leader);
    snprintf(self->leader, sizeof self->leader, "%s", leader->endpoint);
    zc_channel_connect(&self->network, ZMQ_DEALER, self->leader, &self->to_leader);
    return self->to_leader;
}

static void send_message(zc_view_post *post, const zc_member *to, const zc_view_message *message, const zc_view *view) {
    zc_agent *self = (zc_agent *)post;
    const way_back *way = message->word == ZC_REPORT ? NULL : find_way(self, to->id);
    zc_channel *channel = message->word == ZC_REPORT ? channel_to(self, to) : way ? self->inbox : NULL;
    zc_text frame = {0};
    zc_text_append(&frame, (const char *)message, sizeof *message);
    if (view)
        zc_text_append(&frame, (const char *)view, zc_view_bytes(view->size));
    if (channel && !frame.failed)
        zc_channel_send_frame(channel, way ? &way->sender : NULL, frame.data, frame.length);
    zc_text_free(&frame);
}

/* A forked child, such as a data loader's worker, keeps the listener of a dead rank open. */
static bool process_has_ended(const zc_agent *self, const zc_member *member) {
    if (member->machine != self->options.self.machine || member->pid <= 0)
        return false;
    struct pollfd watch = {zc_process_watch(member->pid), POLLIN};
    bool has_ended = poll(&watch, 1, 0) > 0;
    if (watch.fd >= 0)
        close(watch.fd);
    return has_ended;
}

static bool has_ended(zc_view_post *post, const zc_member *member) {
    return process_has_ended((zc_agent *)post, member) || zc_endpoint_refuses(member->endpoint, PROBE_MS);
}

static uint64_t draw_id(zc_view_post *post) {
    (void)post;
    return zc_random() | 1;
}

/* ---- The thread ---- */

/* NULL unless the bytes are one. */
static zc_view *read_view(const char *bytes, size_t size) {
    zc_view head = {0};
    memcpy(&head, bytes, size < sizeof head ? size : sizeof head);
    if (head.size < 1 || head.size > ZC_MAX_VIEW || head.stages < 1 || head.size % head.stages ||
        size != zc_view_bytes(head.size))
        return NULL;
    zc_view *view = zc_view_new(head.size);
    if (view)
        memcpy(view, bytes, size);
    for (int rank = 0; view && rank < view->size; rank++)
        view->members[rank].endpoint[ZC_MEMBER_ENDPOINT - 1] = '\0';
    return view;
}

static void read_channel(zc_agent *self, bool is_inbox) {
    zc_sender sender;
    const char *bytes;
    size_t size;
    for (int i = 0; i < BURST; i++) {
        zc_channel *channel = is_inbox ? self->inbox : self->to_leader;
        zc_view_message message;
        if (!channel || !zc_channel_receive_frame(channel, is_inbox ? &sender : NULL, &bytes, &size))
            return;
        if (size < sizeof message)
            continue;
        memcpy(&message, bytes, sizeof message);
        if (is_inbox && message.word == ZC_QUESTION) {
            zc_channel_send_frame(channel, &sender, zc_text_string(self->options.briefing),
                                  self->options.briefing->length);
            continue;
        }
        message.sender.endpoint[ZC_MEMBER_ENDPOINT - 1] = '\0';
        zc_view *view = read_view(bytes + sizeof message, size - sizeof message);
        if (is_inbox)
            note_way(self, message.sender.id, &sender);
        if (is_inbox == (message.word == ZC_REPORT) && message.sender.id)
            zc_view_change_hear(&self->change, &message, view);
        free(view);
    }
}

/* Only the launcher can end a rank that is frozen. */
static void tell_launcher(zc_agent *self) {
    const zc_view *view = self->change.view;
    if (self->told && self->told->id == view->id)
        return;
    for (int rank = 0; self->told && self->change.phase != ZC_FAILED && rank < self->told->size; rank++) {
        const zc_member *its = &self->told->members[rank];
        if (its->id && its->id != self->change.self.id && its->launcher == self->options.self.launcher &&
            zc_view_find(view, its->id) < 0)
            zc_launcher_give_up(self->options.progress, self->options.launcher, its->slot, its->id);
    }
    free(self->told);
    self->told = zc_view_copy(view);
}

static bool is_free(const char *host, int port, int *taken) {
    char endpoint[ZC_MAX_ENDPOINT];
    zc_listener listener;
    snprintf(endpoint, sizeof endpoint, "tcp://%s:%d", host, port);
    if (zc_listener_open(endpoint, &listener) != ZC_OK)
        return false;
    *taken = (int)strtol(strrchr(listener.endpoint, ':') + 1, NULL, 10);
    zc_listener_close(&listener);
    return true;
}

/* From the top of the range, since a world takes its other ports from the bottom. */
static int find_meeting_port(const zc_agent *self) {
    int taken = 0;
    for (int port = self->options.ports.last; self->options.route && port >= self->options.ports.first; port--)
        if (is_free(self->route.listens, port, &taken))
            break;
    return taken;
}

static void take_news(zc_agent *self) {
    zc_view_change *change = &self->change;
    if (self->has_news && self->has_world && change->phase == ZC_FORMING)
        zc_view_change_run(change);
    /* A view that was given up before the caller saw it has used up its readiness. */
    if (self->is_awaited && (self->has_news || (change->phase == ZC_CHANGING && !change->is_ready))) {
        change->self.meeting_port = find_meeting_port(self);
        zc_view_change_get_ready(change);
    }
    self->has_news = self->has_world = false;
    if (!self->is_awaited && self->options.fault->status == ZC_ERR_RECOVER && change->phase == ZC_RUNNING) {
        snprintf(change->sentence, sizeof change->sentence, "%s", self->options.fault->sentence);
        zc_view_change_begin(change, (int)self->options.gauges->silent - 1);
    }
}

/* Before any message is read, since those that have waited meanwhile are out of date. */
static void notice_suspension(zc_agent *self) {
    if (zc_now() - self->ticked_at > fmax(SUSPENDED_SHARE * self->change.timeout_s, 2 * IDLE_TICK_S)) {
        self->change.was_suspended = true;
        self->steps_to_prove = STEPS_THAT_PROVE_MEMBERSHIP;
    }
}

static void tick(zc_agent *self) {
    double now = zc_now(), seconds = now - self->ticked_at;
    notice_suspension(self);
    if (seconds < BUSY_TICK_S)
        return;
    self->ticked_at = now;
    zc_view_change_tick(&self->change, fmin(seconds, self->change.phase == ZC_RUNNING ? IDLE_TICK_S : 5 * BUSY_TICK_S));
}

static void work(zc_agent *self) {
    const zc_view_change *change = &self->change;
    eventfd_read(self->wake_up, &(eventfd_t){0});
    notice_suspension(self);
    take_news(self);
    read_channel(self, true);
    read_channel(self, false);
    tick(self);
    tell_launcher(self);
    if (!self->is_awaited && change->phase != ZC_RUNNING && change->phase != ZC_FORMING)
        zc_fault_raise(self->options.fault, ZC_ERR_RECOVER, "%s",
                       change->sentence[0] ? change->sentence : "other ranks have begun to recover");
    pthread_cond_broadcast(&self->changed);
}

static void *run(void *context) {
    zc_agent *self = context;
    zc_thread_prefer_latency();
    pthread_mutex_lock(&self->lock);
    while (!self->stops) {
        bool is_idle = self->change.phase == ZC_RUNNING || self->change.phase >= ZC_DISMISSED;
        zmq_pollitem_t items[4] = {{NULL, self->wake_up, ZMQ_POLLIN}, {zc_channel_socket(self->inbox), -1, ZMQ_POLLIN}};
        int count = 2;
        if (self->to_leader)
            items[count++] = (zmq_pollitem_t){zc_channel_socket(self->to_leader), -1, ZMQ_POLLIN};
        if (self->change.phase == ZC_RUNNING && !zc_fault_raised(self->options.fault))
            items[count++] = (zmq_pollitem_t){NULL, self->options.fault->event_fd, ZMQ_POLLIN};
        else
            is_idle &= self->change.phase != ZC_RUNNING;
        pthread_mutex_unlock(&self->lock);
        zmq_poll(items, count, lround(1000 * (is_idle ? IDLE_TICK_S : BUSY_TICK_S)));
        pthread_mutex_lock(&self->lock);
        work(self);
    }
    pthread_mutex_unlock(&self->lock);
    return NULL;
}

/* ---- The caller's side ---- */

static zc_status listen_on(zc_agent *self, const char *endpoint) {
    return zc_channel_bind(&self->network, ZMQ_ROUTER, endpoint, 2 * ZC_MAX_VIEW, &self->inbox);
}

static zc_status open_inbox(zc_agent *self, zc_member *member) {
    char endpoint[ZC_MAX_ENDPOINT];
    if (!self->options.route) {
        snprintf(member->endpoint, sizeof member->endpoint, "ipc://@zc-job-%u-%08x", geteuid(),
                 (uint32_t)(member->id >> 32));
        return listen_on(self, member->endpoint);
    }
    zc_status status = ZC_ERR_SYSTEM;
    for (int port = self->options.ports.first; status == ZC_ERR_SYSTEM && port <= self->options.ports.last; port++) {
        snprintf(endpoint, sizeof endpoint, "tcp://%s:%d", self->route.listens, port);
        status = listen_on(self, endpoint);
    }
    ZC_TRY(status);
    zc_channel_endpoint(self->inbox, endpoint);
    snprintf(member->endpoint, sizeof member->endpoint, "tcp://%s%s", self->route.own, strrchr(endpoint, ':'));
    return ZC_OK;
}

zc_status zc_agent_open(const zc_agent_options *options, zc_agent **out, zc_member *member) {
    zc_agent *self = *out = calloc(1, sizeof *self);
    if (!self)
        return ZC_NO_MEMORY();
    self->post = (zc_view_post){send_message, has_ended, draw_id};
    self->options = *options;
    self->route = options->route ? *options->route : (zc_route){0};
    self->network.job_key = options->job_key;
    self->wake_up = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    pthread_mutex_init(&self->lock, NULL);
    pthread_cond_init(&self->changed, NULL);
    *member = options->self;
    member->id = draw_id(NULL);
    zc_status status = self->wake_up < 0 ? ZC_FAIL(ZC_ERR_SYSTEM, "cannot make an eventfd: %s", strerror(errno))
                                         : zc_network_open(&self->network);
    status = status == ZC_OK ? open_inbox(self, member) : status;
    self->change = (zc_view_change){&self->post, *member, .first_rank = options->first_rank, options->cohort};
    if (status != ZC_OK)
        zc_agent_close(out);
    return status;
}

zc_status zc_agent_start(zc_agent *self, zc_view *view) {
    zc_descriptors_allow((uint64_t)view->size * ZC_DESCRIPTORS_PER_CONNECTION * 2 + SPARE_DESCRIPTORS);
    ZC_TRY(zc_view_change_start(&self->change, view));
    self->ticked_at = zc_now();
    ZC_TRY(zc_thread_start(&self->thread, "zc-agent", run, self));
    self->is_running = true;
    return ZC_OK;
}

void zc_agent_close(zc_agent **handle) {
    zc_agent *self = *handle;
    if (!self)
        return;
    if (self->is_running) {
        pthread_mutex_lock(&self->lock);
        self->stops = true;
        pthread_mutex_unlock(&self->lock);
        eventfd_write(self->wake_up, 1);
        pthread_join(self->thread, NULL);
    }
    if (self->to_leader)
        zc_channel_drop_unsent(self->to_leader);
    zc_channel_close(&self->to_leader);
    zc_channel_close(&self->inbox);
    zc_network_close(&self->network);
    zc_view_change_free(&self->change);
    if (self->wake_up >= 0)
        close(self->wake_up);
    pthread_cond_destroy(&self->changed);
    pthread_mutex_destroy(&self->lock);
    free(self->ways);
    free(self->told);
    free(self);
    *handle = NULL;
}

void zc_agent_set_rules(zc_agent *self, const zc_view_rules *rules, const zc_credentials *credentials, double timeout_s,
                        double op_timeout_s) {
    pthread_mutex_lock(&self->lock);
    self->change.rules = *rules;
    self->change.credentials = *credentials;
    self->change.timeout_s = timeout_s;
    self->change.op_timeout_s = op_timeout_s;
    pthread_mutex_unlock(&self->lock);
}

bool zc_agent_note_step(zc_agent *self) {
    pthread_mutex_lock(&self->lock);
    self->change.was_suspended &= self->steps_to_prove > 0;
    self->steps_to_prove -= self->steps_to_prove > 0;
    bool wants_growth = self->change.wants_growth;
    pthread_mutex_unlock(&self->lock);
    return wants_growth;
}

void zc_agent_get_ready(zc_agent *self, bool wants_to_leave) {
    pthread_mutex_lock(&self->lock);
    if (self->change.phase == ZC_RUNNING && self->options.fault->status == ZC_ERR_RECOVER)
        snprintf(self->change.sentence, sizeof self->change.sentence, "%s", self->options.fault->sentence);
    self->change.wants_to_leave = wants_to_leave;
    self->has_news = self->is_awaited = true;
    zc_fault_clear(self->options.fault);
    pthread_mutex_unlock(&self->lock);
    eventfd_write(self->wake_up, 1);
}

static bool has_outcome(const zc_agent *self) {
    return !self->has_news && self->change.phase != ZC_CHANGING;
}

zc_status zc_agent_await(zc_agent *self, double seconds, zc_view **view, bool *is_dismissed) {
    const zc_view_change *change = &self->change;
    zc_status status = ZC_OK;
    double end = zc_now() + seconds;
    pthread_mutex_lock(&self->lock);
    while (!has_outcome(self) && zc_now() < end)
        zc_wait_at_most(&self->changed, &self->lock, end - zc_now());
    *view = NULL;
    *is_dismissed = change->phase == ZC_DISMISSED;
    if (change->phase == ZC_FAILED)
        status = ZC_FAIL(change->failure, "%s", change->sentence);
    else if (has_outcome(self) && !*is_dismissed && !(*view = zc_view_copy(change->view)))
        status = ZC_NO_MEMORY();
    self->is_awaited = !*view;
    pthread_mutex_unlock(&self->lock);
    return status;
}

void zc_agent_run(zc_agent *self) {
    pthread_mutex_lock(&self->lock);
    self->has_news = self->has_world = true;
    pthread_mutex_unlock(&self->lock);
    eventfd_write(self->wake_up, 1);
}
