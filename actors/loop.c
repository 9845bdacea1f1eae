/* The loop empties its own mailbox before it takes any message from outside. So what the actors do in answer
 * to the caller depends on the order of its calls alone, never on timing. */
#include "actors/loop.h"

#include <errno.h>
#include <math.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <unistd.h>
#include <zmq.h>

#include "base/machine.h"
#include "base/numbers.h"

enum {
    MAX_ALARMS = 2 * ZC_MAX_LINKS + 8 + ZC_MAX_ENGINES,
    MAX_LINES = 2 * ZC_MAX_ENGINES,
    FIXED_ITEMS = 2,
    BURST = 64
};

/* A message that waits for a time, or else for a descriptor. */
typedef struct alarm_entry {
    double due;
    int fd;
    zc_message message;
} alarm_entry;

typedef struct completion {
    struct completion *next;
    uint64_t position, number;
    int track; /* of the actor that awaits it */
    zc_message message;
} completion;

/* The messages that wait for one queue. */
typedef struct line {
    const zc_queue *queue;
    completion *first, *last;
} line;

struct zc_loop {
    zc_post post;
    zc_loop_options options;
    zc_inbox peers_in;
    zc_link *peers_out[ZC_MAX_LINKS];
    int watched_links;
    zc_mailbox own, from_caller, to_caller; /* `own` is for what its actors send */
    uint64_t completions;
    /* Asking ZeroMQ whether a socket has messages takes several system calls. After a no, its descriptor tells. */
    bool peers_were_quiet;
    int wake_up, peers_fd, track;
    pthread_t thread;
    bool running, stopping;
    alarm_entry alarms[MAX_ALARMS];
    int alarm_count;
    line lines[MAX_LINES];
    int line_count;
    zc_actor *actors[ZC_ADDRESS_COUNT];
};

static void fail(const zc_loop *loop, zc_status status, const char *cause) {
    zc_fault_raise(loop->options.fault, status, "rank %d: %s", loop->options.rank, cause);
}

/* Those for the caller wait in line too, so that it hears of nothing before the actors that were told first. */
static void send_message(zc_post *post, const zc_message *message) {
    zc_loop *loop = (zc_loop *)post;
    if (!zc_mailbox_put(&loop->own, message))
        fail(loop, ZC_ERR_SYSTEM, "a mailbox is full");
}

/* A link fills up only if its peer is gone, which the supervisor reports. */
static void send_peer(zc_post *post, int link, const zc_message *message) {
    zc_link_send(((zc_loop *)post)->peers_out[link], message);
}

static void add_alarm(zc_loop *loop, alarm_entry alarm) {
    if (loop->alarm_count < MAX_ALARMS)
        loop->alarms[loop->alarm_count++] = alarm;
    else
        fail(loop, ZC_ERR_SYSTEM, "too many timers are set");
}

static void after(zc_post *post, double seconds, const zc_message *message) {
    add_alarm((zc_loop *)post, (alarm_entry){zc_now() + seconds, -1, *message});
}

static void when_readable(zc_post *post, int fd, const zc_message *message) {
    add_alarm((zc_loop *)post, (alarm_entry){INFINITY, fd, *message});
}

static void count_backlog(const zc_loop *loop, const completion *item, int change) {
    if (loop->options.gauges)
        loop->options.gauges->backlog[item->track][ZC_AWAITS_STREAM] += change;
}

static void when_passed(zc_post *post, zc_stream *stream, const zc_message *message) {
    zc_loop *loop = (zc_loop *)post;
    completion *item = malloc(sizeof *item);
    if (!item) {
        fail(loop, ZC_ERR_MEMORY, "out of memory for a message");
        return;
    }
    *item =
        (completion){NULL, zc_queue_signal(stream->queue, loop->wake_up), loop->completions++, loop->track, *message};
    count_backlog(loop, item, 1);
    line *its = loop->lines;
    while (its < loop->lines + loop->line_count && its->queue != stream->queue)
        its++;
    if (its == loop->lines + loop->line_count)
        loop->lines[loop->line_count++] = (line){stream->queue};
    *(its->first ? &its->last->next : &its->first) = item;
    its->last = item;
}

static bool obey(zc_loop *loop, const zc_message *message) {
    if (message->type == ZC_MSG_ATTACH) {
        zc_actor *actor = loop->actors[message->attach.address] = message->attach.actor;
        if (actor)
            actor->post = &loop->post;
    } else if (message->type == ZC_MSG_DONE) {
        send_message(&loop->post, ZC_MESSAGE(DONE, ZC_TO_CALLER, 0));
    } else if (message->type == ZC_MSG_STOP) {
        loop->stopping = true;
        for (uint32_t i = 0; i < ZC_ADDRESS_COUNT; i++)
            if (loop->actors[i])
                loop->actors[i]->handle(loop->actors[i], ZC_MESSAGE(STOP, i, 0));
    } else {
        return false;
    }
    return true;
}

static void deliver(zc_loop *loop, const zc_message *message) {
    zc_actor *actor = message->to < ZC_ADDRESS_COUNT ? loop->actors[message->to] : NULL;
    bool traces = actor && loop->options.gauges && loop->options.gauges->traces;
    double start = traces ? zc_now() : 0;
    loop->track = zc_track_of(message->to);
    if (!(message->to == ZC_TO_LOOP ? obey(loop, message) : actor && actor->handle(actor, message)))
        loop->options.network->dropped++;
    if (traces)
        zc_gauges_trace(loop->options.gauges, loop->track, zc_message_name(message->type), start, zc_now() - start);
}

/* A stream's thread is woken once for all the work that a message leads to. */
static void hold_streams(const zc_loop *loop, bool holds) {
    for (int i = 0; loop->options.streams && i < ZC_STREAM_COUNT; i++)
        zc_queue_hold(zc_stream_at(loop->options.streams, i)->queue, holds);
}

/* Delivers `first`, if given, and all that follows from it. */
static void empty_mailbox(zc_loop *loop, const zc_message *first) {
    hold_streams(loop, true);
    if (first)
        deliver(loop, first);
    for (zc_message message; zc_mailbox_take(&loop->own, &message); zc_mailbox_discard(&message)) {
        if (message.to != ZC_TO_CALLER && !(message.to & ZC_FOR_CALLER))
            deliver(loop, &message);
        else if (!zc_mailbox_put(&loop->to_caller, &message))
            fail(loop, ZC_ERR_SYSTEM, "the caller's mailbox is full");
    }
    hold_streams(loop, false);
}

static void read_peers(zc_loop *loop) {
    zc_message message;
    for (int i = 0; i < BURST && !loop->stopping && zc_inbox_receive(&loop->peers_in, loop->options.network, &message);
         i++)
        empty_mailbox(loop, &message);
}

static void read_caller(zc_loop *loop) {
    zc_message message;
    for (int i = 0; i < BURST; i++) {
        if (loop->stopping || !zc_mailbox_take(&loop->from_caller, &message))
            return;
        empty_mailbox(loop, &message);
        zc_mailbox_discard(&message);
    }
    eventfd_write(loop->wake_up, 1); /* for the rest */
}

/* Of those that have passed, the line with the oldest request. One may pass while another is looked at, so the search
 * starts again after each find. */
static line *next_line(zc_loop *loop) {
    line *best = NULL;
    for (int i = 0; i < loop->line_count; i++) {
        line *its = &loop->lines[i];
        if (its->first && (!best || its->first->number < best->first->number) &&
            zc_queue_has_passed(its->queue, its->first->position)) {
            best = its;
            i = -1;
        }
    }
    return best;
}

static void serve_lines(zc_loop *loop) {
    for (line *its; (its = next_line(loop));) {
        completion *item = its->first;
        its->first = item->next;
        count_backlog(loop, item, -1);
        /* After a fault, the work that was awaited has left undefined results. */
        if (!zc_fault_raised(loop->options.fault))
            send_message(&loop->post, &item->message);
        free(item);
        empty_mailbox(loop, NULL);
    }
}

static void finish_completions(zc_loop *loop) {
    eventfd_t rings;
    eventfd_read(loop->wake_up, &rings);
    serve_lines(loop);
    for (int i = loop->line_count - 1; i >= 0; i--)
        if (!loop->lines[i].first)
            loop->lines[i] = loop->lines[--loop->line_count];
}

static void sound_alarms(zc_loop *loop) {
    double now = zc_now();
    for (int i = loop->alarm_count - 1; i >= 0; i--) {
        if (loop->alarms[i].due > now)
            continue;
        send_message(&loop->post, &loop->alarms[i].message);
        loop->alarms[i] = loop->alarms[--loop->alarm_count];
    }
    empty_mailbox(loop, NULL);
}

static void turn_once(zc_loop *loop) {
    zmq_pollitem_t items[FIXED_ITEMS + MAX_ALARMS + ZC_MAX_LINKS], *links = items + FIXED_ITEMS + loop->alarm_count;
    for (int link = 0; link < loop->watched_links; link++)
        links[link] = (zmq_pollitem_t){zc_channel_socket(zc_link_events(loop->peers_out[link])), -1, ZMQ_POLLIN};
    items[0] = (zmq_pollitem_t){.fd = loop->wake_up, .events = ZMQ_POLLIN};
    items[1] = (zmq_pollitem_t){NULL, loop->peers_fd, ZMQ_POLLIN};
    if (loop->peers_in.channel && !loop->peers_were_quiet)
        items[1].socket = zc_channel_socket(loop->peers_in.channel);
    double due = INFINITY;
    for (int i = 0; i < loop->alarm_count; i++) {
        items[FIXED_ITEMS + i] = (zmq_pollitem_t){.fd = loop->alarms[i].fd, .events = ZMQ_POLLIN};
        due = fmin(due, loop->alarms[i].due);
    }
    long milliseconds = isinf(due) ? -1 : (long)ceil(fmax(0, due - zc_now()) * 1000);
    if (zmq_poll(items, FIXED_ITEMS + loop->alarm_count + loop->watched_links, milliseconds) < 0)
        return;
    for (int i = 0; i < loop->alarm_count; i++)
        if (items[FIXED_ITEMS + i].revents)
            loop->alarms[i].due = 0;
    for (int link = 0; link < loop->watched_links; link++)
        if (links[link].revents && !zc_link_mend(loop->peers_out[link]) && loop->options.watches_links)
            send_message(&loop->post, ZC_MESSAGE(CLOSED, ZC_TO_SUPERVISOR, link));
    loop->peers_were_quiet = !items[1].revents;
    if (items[1].revents)
        read_peers(loop);
    if (items[0].revents) {
        finish_completions(loop);
        read_caller(loop);
    }
    if (!loop->stopping)
        sound_alarms(loop);
}

static void *run(void *context) {
    zc_loop *loop = context;
    zc_thread_prefer_latency();
    while (!loop->stopping)
        turn_once(loop);
    return NULL;
}

static zc_status open_mesh(zc_loop *loop) {
    const zc_loop_options *options = &loop->options;
    loop->peers_in = *options->inbox;
    options->inbox->channel = NULL;
    loop->peers_fd = loop->peers_in.channel ? zc_channel_fd(loop->peers_in.channel) : -1;
    for (int link = 0; link < zc_link_count(options->ranks); link++)
        ZC_TRY(zc_link_open(options->network, options->peers[link], link, &loop->peers_out[link]));
    loop->watched_links = loop->peers_in.is_numbered ? zc_link_count(options->ranks) : 0;
    return ZC_OK;
}

static zc_status open_and_run(zc_loop *loop) {
    if (loop->wake_up < 0 || loop->to_caller.event_fd < 0)
        return ZC_FAIL(ZC_ERR_SYSTEM, "cannot make an eventfd: %s", strerror(errno));
    ZC_TRY(open_mesh(loop));
    ZC_TRY(zc_thread_start(&loop->thread, loop->options.name, run, loop));
    loop->running = true;
    return ZC_OK;
}

zc_status zc_loop_start(const zc_loop_options *options, uint32_t address, zc_actor *actor, zc_loop **out) {
    zc_loop *loop = calloc(1, sizeof *loop);
    if (!loop)
        return ZC_NO_MEMORY();
    loop->post = (zc_post){send_message, send_peer, after, when_passed, when_readable};
    loop->options = *options;
    loop->actors[address] = actor;
    actor->post = &loop->post;
    loop->wake_up = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    zc_mailbox_init(&loop->own, -1);
    zc_mailbox_init(&loop->from_caller, loop->wake_up);
    zc_mailbox_init(&loop->to_caller, eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK));
    zc_status status = open_and_run(loop);
    if (status != ZC_OK)
        zc_loop_destroy(&loop);
    *out = loop;
    return status;
}

bool zc_loop_tell(zc_loop *loop, const zc_message *message) {
    return zc_mailbox_put(&loop->from_caller, message);
}

bool zc_loop_hear(zc_loop *loop, zc_message *answer) {
    return zc_mailbox_take(&loop->to_caller, answer);
}

void zc_loop_await(zc_loop *loop, double seconds) {
    zmq_pollitem_t items[] = {{NULL, loop->to_caller.event_fd, ZMQ_POLLIN},
                              {NULL, loop->options.fault->event_fd, ZMQ_POLLIN}};
    zmq_poll(items, ZC_COUNT_OF(items), (long)(seconds * 1000) + 1);
    eventfd_read(loop->to_caller.event_fd, &(eventfd_t){0});
}

void zc_loop_stop(zc_loop *loop) {
    if (!loop || !loop->running)
        return;
    while (!zc_loop_tell(loop, ZC_MESSAGE(STOP, ZC_TO_LOOP, 0)))
        sched_yield();
    pthread_join(loop->thread, NULL);
    loop->running = false;
}

static void free_completions(completion *item) {
    while (item) {
        completion *next = item->next;
        free(item);
        item = next;
    }
}

void zc_loop_destroy(zc_loop **handle) {
    zc_loop *loop = *handle;
    if (!loop)
        return;
    zc_loop_stop(loop);
    zc_channel_close(&loop->peers_in.channel);
    /* All survivors would wait for this rank's last words to the lost one. */
    bool recovers = loop->options.fault->status == ZC_ERR_RECOVER;
    for (int link = 0; link < ZC_MAX_LINKS; link++) {
        if (recovers && loop->peers_out[link])
            zc_link_give_up_if_refused(loop->peers_out[link]);
        zc_link_close(&loop->peers_out[link]);
    }
    for (int i = 0; i < loop->line_count; i++)
        free_completions(loop->lines[i].first);
    if (loop->to_caller.event_fd >= 0)
        close(loop->to_caller.event_fd);
    zc_mailbox_destroy(&loop->own);
    zc_mailbox_destroy(&loop->from_caller);
    zc_mailbox_destroy(&loop->to_caller);
    if (loop->wake_up >= 0)
        close(loop->wake_up);
    free(loop);
    *handle = NULL;
}
