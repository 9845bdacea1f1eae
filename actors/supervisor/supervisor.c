#include "actors/supervisor/supervisor.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/machine.h"
#include "base/numbers.h"

/* Seconds. A process that fails says why before it exits, and that sentence is better than "it ended". */
#define LAST_WORDS_S 0.2
#define INQUIRY_S 1.0
#define LONGEST_TICK_S 1.0

enum { LAUNCHER = ZC_MAX_LINKS };

typedef struct neighbour {
    int rank, watch;
    int64_t pid;
    double silence; /* summed from ticks, so that it stands still while the whole job is suspended */
    bool left;
} neighbour;

typedef struct supervisor {
    zc_actor actor;
    zc_supervisor_options options;
    neighbour neighbours[ZC_MAX_LINKS];
    int links;
    double tick_s;
    bool verdict_sent, inquiry_sent;
    char overdue[ZC_FAULT_MAX / 2];
} supervisor;

static void tell_neighbours(const supervisor *self, zc_message *message, const char *sentence) {
    message->bytes = sentence;
    message->size = strlen(sentence);
    for (int link = 0; link < self->links; link++)
        self->actor.post->send_peer(self->actor.post, link, message);
}

static void spread_verdict(supervisor *self) {
    const zc_fault *fault = self->options.fault;
    if (!self->verdict_sent)
        tell_neighbours(self, ZC_MESSAGE(VERDICT, ZC_TO_SUPERVISOR, fault->status), fault->sentence);
    self->verdict_sent = true;
}

static void beat(supervisor *self) {
    tell_neighbours(self, ZC_MESSAGE(HEARTBEAT, ZC_TO_SUPERVISOR, (uint64_t)self->options.rank), "");
    for (int link = 0; link < self->links; link++) {
        neighbour *peer = &self->neighbours[link];
        peer->silence += self->tick_s;
        if (!peer->left && peer->silence > self->options.timeout_s + self->tick_s)
            zc_fault_raise(self->options.fault, ZC_ERR_PEER,
                           "rank %d (process %lld) has been silent for %g s, the limit in zerocast.timeout_s",
                           peer->rank, (long long)peer->pid, self->options.timeout_s);
    }
    self->tick_s = fmin(LONGEST_TICK_S, self->options.timeout_s / 4);
    if (self->links && !zc_fault_raised(self->options.fault))
        self->actor.post->after(self->actor.post, self->tick_s, ZC_MESSAGE(TICK, ZC_TO_SUPERVISOR, 0));
}

static void start(supervisor *self) {
    zc_post *post = self->actor.post;
    post->when_readable(post, self->options.fault->bell, ZC_MESSAGE(FAULT, ZC_TO_SUPERVISOR, 0));
    if (self->options.launcher >= 0)
        post->when_readable(post, self->options.launcher, ZC_MESSAGE(MOURN, ZC_TO_SUPERVISOR, LAUNCHER));
    for (int link = 0; link < self->links; link++)
        if (self->neighbours[link].watch >= 0)
            post->when_readable(post, self->neighbours[link].watch,
                                ZC_MESSAGE(EXITED, ZC_TO_SUPERVISOR, (uint64_t)link));
    beat(self);
}

static void mourn(const supervisor *self, uint64_t which) {
    if (which == LAUNCHER)
        zc_fault_raise(self->options.fault, ZC_ERR_PEER, "the launcher of rank %d has ended", self->options.rank);
    else if (!self->neighbours[which].left)
        zc_fault_raise(self->options.fault, ZC_ERR_PEER, "rank %d (process %lld) ended without leaving the job",
                       self->neighbours[which].rank, (long long)self->neighbours[which].pid);
}

static bool hear_from(supervisor *self, const zc_message *message) {
    for (int link = 0; link < self->links; link++) {
        neighbour *peer = &self->neighbours[link];
        if ((uint64_t)peer->rank == message->arg[0]) {
            peer->silence = 0;
            peer->left |= message->type == ZC_MSG_GOODBYE;
            return true;
        }
    }
    return false;
}

/* The waiting rank cannot see who keeps it waiting, so it asks everyone, and whoever is behind owns up. */
static void inquire(supervisor *self, uint64_t ballots, const zc_message *message) {
    if (self->inquiry_sent)
        return;
    self->inquiry_sent = true;
    snprintf(self->overdue, sizeof self->overdue, "%.*s", (int)message->size, message->bytes);
    if (*self->options.ballots < ballots)
        zc_fault_raise(self->options.fault, ZC_ERR_TIMEOUT, "%s: rank %d is alive, but has made no matching call",
                       self->overdue, self->options.rank);
    tell_neighbours(self, ZC_MESSAGE(INQUIRY, ZC_TO_SUPERVISOR, ballots), self->overdue);
    self->actor.post->after(self->actor.post, self->links ? INQUIRY_S : 0, ZC_MESSAGE(UNANSWERED, ZC_TO_SUPERVISOR, 0));
}

static bool accept_verdict(const supervisor *self, const zc_message *message) {
    if (message->arg[0] == ZC_OK || message->arg[0] > ZC_ERR_INTERRUPTED)
        return false;
    zc_fault_raise(self->options.fault, (zc_status)message->arg[0], "%.*s", (int)message->size, message->bytes);
    return true;
}

static bool handle(zc_actor *actor, const zc_message *message) {
    supervisor *self = (supervisor *)actor;
    switch (message->type) {
    case ZC_MSG_START:
        start(self);
        return true;
    case ZC_MSG_TICK:
        beat(self);
        return true;
    case ZC_MSG_SET_TIMEOUT:
        self->options.timeout_s = zc_bits_double(message->arg[0]);
        /* A neighbour may not have its shorter tick yet. */
        for (int link = 0; link < self->links; link++)
            self->neighbours[link].silence = -2 * LONGEST_TICK_S;
        return true;
    case ZC_MSG_HEARTBEAT:
    case ZC_MSG_GOODBYE:
        return hear_from(self, message);
    case ZC_MSG_EXITED:
        actor->post->after(actor->post, LAST_WORDS_S, ZC_MESSAGE(MOURN, ZC_TO_SUPERVISOR, message->arg[0]));
        return true;
    case ZC_MSG_MOURN:
        mourn(self, message->arg[0]);
        return true;
    case ZC_MSG_OVERDUE:
    case ZC_MSG_INQUIRY:
        inquire(self, message->type == ZC_MSG_INQUIRY ? message->arg[0] : *self->options.ballots, message);
        return true;
    case ZC_MSG_UNANSWERED:
        zc_fault_raise(self->options.fault, ZC_ERR_TIMEOUT, "%s, although no rank is behind it", self->overdue);
        return true;
    case ZC_MSG_VERDICT:
        return accept_verdict(self, message);
    case ZC_MSG_FAULT:
    case ZC_MSG_STOP:
        if (zc_fault_raised(self->options.fault))
            spread_verdict(self);
        return true;
    case ZC_MSG_LEAVE:
        tell_neighbours(self, ZC_MESSAGE(GOODBYE, ZC_TO_SUPERVISOR, (uint64_t)self->options.rank), "");
        return true;
    default:
        return false;
    }
}

static void destroy(zc_actor *actor) {
    supervisor *self = (supervisor *)actor;
    for (int link = 0; link < self->links; link++)
        if (self->neighbours[link].watch >= 0)
            close(self->neighbours[link].watch);
    free(self);
}

zc_status zc_supervisor_new(const zc_supervisor_options *options, zc_actor **actor) {
    supervisor *self = malloc(sizeof *self);
    if (!self)
        return ZC_NO_MEMORY();
    *self = (supervisor){
        .actor = {.handle = handle, .destroy = destroy}, .options = *options, .links = zc_link_count(options->ranks)};
    for (int link = 0; link < self->links; link++) {
        int rank = (options->rank + options->ranks - (1 << link)) % options->ranks;
        self->neighbours[link] =
            (neighbour){.rank = rank, .pid = options->pids[rank], .watch = zc_process_watch(options->pids[rank])};
    }
    *actor = &self->actor;
    return ZC_OK;
}
