#include "actors/supervisor/supervisor.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "actors/monitor/monitor.h"
#include "actors/supervisor/inquiry.h"
#include "base/machine.h"
#include "base/numbers.h"

/* Seconds. A process that fails says why before it exits, and that sentence is better than "it ended". */
#define LAST_WORDS_S 0.2
#define BRIEF_LAST_WORDS_S 0.03 /* when all wait to recover */
#define INQUIRY_S 1.0
#define LONGEST_TICK_S 0.25
#define SUSPICION_S 1.25

/* The processes that may end: those that this rank hears from, the launcher, and those that it sends to. */
enum { LAUNCHER = ZC_MAX_LINKS, FIRST_FOLLOWER };

typedef struct title {
    char text[128];
} title;

typedef struct neighbour {
    int rank, watch;
    title name;
    double silence; /* summed from ticks, so that it stands still while the whole job is suspended */
    bool left, is_suspect;
} neighbour;

typedef struct supervisor {
    zc_actor actor;
    zc_supervisor_options options;
    neighbour neighbours[ZC_MAX_LINKS];
    title followers[ZC_MAX_LINKS];
    int links;
    double tick_s;
    bool verdict_sent, leaves, is_orphan;
    zc_inquiry inquiries[2]; /* one that only reports, and the final one */
    uint64_t reported_at;    /* this rank's progress when it last said that it is late */
    uint64_t ended;          /* collectives of the device, at the last tick */
    double stuck_s;          /* since one ended, while another is queued and the caller is elsewhere */
} supervisor;

static void tell_neighbours(const supervisor *self, zc_message *message, const char *sentence) {
    message->bytes = sentence;
    message->size = strlen(sentence);
    for (int link = 0; link < self->links; link++)
        self->actor.post->send_peer(self->actor.post, link, message);
}

static void notify(const supervisor *self, int rank, uint64_t progress, zc_notice_kind kind, const char *sentence) {
    zc_message *message = ZC_MESSAGE(NOTICE, ZC_TO_MONITOR, (uint64_t)rank, 0, progress, kind);
    message->bytes = sentence;
    message->size = strlen(sentence);
    zc_send(&self->actor, message);
}

static void spread_verdict(supervisor *self) {
    const zc_fault *fault = self->options.fault;
    if (self->verdict_sent)
        return;
    self->verdict_sent = true;
    /* A rank whose machine or launcher has failed must end, but to the others it is only lost. */
    zc_status status =
        fault->status == ZC_ERR_SYSTEM || self->is_orphan ? zc_fault_loss(fault, fault->status) : fault->status;
    tell_neighbours(self, ZC_MESSAGE(VERDICT, ZC_TO_SUPERVISOR, status, self->options.gauges->silent), fault->sentence);
    if (self->options.rank == 0 && status != ZC_ERR_RECOVER)
        notify(self, 0, 0, ZC_HAS_FAILED, fault->sentence);
}

/* Of the ranks that notice, the nearest speaks. */
static void suspect(supervisor *self, int link) {
    neighbour *peer = &self->neighbours[link];
    char sentence[ZC_FAULT_MAX];
    snprintf(sentence, sizeof sentence, "%s is silent, so stopped, frozen or cut off; after %g s it counts as lost",
             peer->name.text, self->options.timeout_s);
    peer->is_suspect = true;
    if (link)
        return;
    zc_log("warning: %s", sentence);
    notify(self, peer->rank, 0, ZC_IS_SILENT, sentence);
}

static void beat(supervisor *self) {
    tell_neighbours(self, ZC_MESSAGE(HEARTBEAT, ZC_TO_SUPERVISOR, (uint64_t)self->options.rank), "");
    for (int link = 0; link < self->links; link++) {
        neighbour *peer = &self->neighbours[link];
        peer->silence += self->tick_s;
        if (!peer->left && !peer->is_suspect && peer->silence > SUSPICION_S && !zc_fault_raised(self->options.fault))
            suspect(self, link);
        if (peer->left || peer->silence <= self->options.timeout_s + self->tick_s)
            continue;
        self->options.gauges->silent = (uint64_t)peer->rank + 1;
        zc_fault_raise(self->options.fault, zc_fault_loss(self->options.fault, ZC_ERR_PEER),
                       "%s has been silent for %g s, the limit in zerocast.timeout_s", peer->name.text,
                       self->options.timeout_s);
    }
    self->tick_s = fmin(LONGEST_TICK_S, self->options.timeout_s / 4);
    if (self->links && !zc_fault_raised(self->options.fault))
        self->actor.post->after(self->actor.post, self->tick_s, ZC_MESSAGE(TICK, ZC_TO_SUPERVISOR, 0));
}

static void start(supervisor *self) {
    zc_post *post = self->actor.post;
    post->when_readable(post, self->options.fault->event_fd, ZC_MESSAGE(FAULT, ZC_TO_SUPERVISOR, 0));
    if (self->options.launcher >= 0)
        post->when_readable(post, self->options.launcher, ZC_MESSAGE(MOURN, ZC_TO_SUPERVISOR, LAUNCHER));
    for (int link = 0; link < self->links; link++)
        if (self->neighbours[link].watch >= 0)
            post->when_readable(post, self->neighbours[link].watch, ZC_MESSAGE(EXITED, ZC_TO_SUPERVISOR, link));
    beat(self);
}

/* When a node is cut off, a rank that gave up on it a moment sooner may have had no way left to say so. */
static bool is_about_to_lose_another(const supervisor *self, int which) {
    for (int link = 0; which != LAUNCHER && link < self->links; link++) {
        const neighbour *peer = &self->neighbours[link];
        if (link != which && peer->is_suspect && !peer->left &&
            peer->silence > self->options.timeout_s - 2 * LONGEST_TICK_S)
            return !zc_fault_raised(self->options.fault);
    }
    return false;
}

static void mourn(supervisor *self, int which) {
    self->is_orphan |= which == LAUNCHER;
    if (is_about_to_lose_another(self, which))
        self->actor.post->after(self->actor.post, LAST_WORDS_S, ZC_MESSAGE(MOURN, ZC_TO_SUPERVISOR, which));
    else if (which == LAUNCHER)
        zc_fault_raise(self->options.fault, ZC_ERR_PEER, "the launcher of rank %d has ended", self->options.rank);
    else if (which > LAUNCHER ? !self->leaves : !self->neighbours[which].left)
        zc_fault_raise(
            self->options.fault, zc_fault_loss(self->options.fault, ZC_ERR_PEER), "%s ended without leaving the job",
            (which > LAUNCHER ? &self->followers[which - FIRST_FOLLOWER] : &self->neighbours[which].name)->text);
}

static bool hear_from(supervisor *self, const zc_message *message) {
    for (int link = 0; link < self->links; link++) {
        neighbour *peer = &self->neighbours[link];
        if ((uint64_t)peer->rank ==
            (message->type == ZC_MSG_GOODBYE ? message->goodbye.rank : message->heartbeat.rank)) {
            peer->silence = 0;
            peer->is_suspect = false;
            peer->left |= message->type == ZC_MSG_GOODBYE;
            return true;
        }
    }
    return false;
}

static void weigh(supervisor *self, bool is_final, int side, zc_claim claim) {
    zc_inquiry *inquiry = &self->inquiries[is_final];
    if (claim.key >= inquiry->claims[side].key)
        return;
    inquiry->claims[side] = claim;
    tell_neighbours(self, ZC_MESSAGE(INQUIRY, ZC_TO_SUPERVISOR, is_final, inquiry->round, (uint64_t)side, claim.key),
                    inquiry->claims[side].text);
}

/* A rank makes its claims only on first hearing of a round, so they have settled long before it ends. */
static void join_inquiry(supervisor *self, bool is_final, uint64_t round) {
    self->inquiries[is_final] = (zc_inquiry){round, true, {{UINT64_MAX}, {UINT64_MAX}}};
    for (int link = 0; link < self->links; link++)
        if (self->neighbours[link].is_suspect)
            weigh(self, is_final, ZC_LAGGARD, zc_claim_silence(self->neighbours[link].rank));
    weigh(self, is_final, ZC_LAGGARD, zc_claim_progress(self->options.gauges));
    self->actor.post->after(self->actor.post, self->links ? INQUIRY_S : 0,
                            ZC_MESSAGE(CONCLUDE, ZC_TO_SUPERVISOR, is_final, round));
}

static void inquire(supervisor *self, const zc_message *message) {
    bool is_final = message->overdue.is_final;
    if (self->inquiries[is_final].is_open)
        return;
    join_inquiry(self, is_final, self->inquiries[is_final].round + 1);
    weigh(self, is_final, ZC_WAITER, zc_claim_wait(self->options.gauges, message));
}

/* A caller on a GPU runs ahead of its collectives. It may then wait for its own stream, where no call has a deadline.
 */
static void watch_device(supervisor *self) {
    zc_gauges *gauges = self->options.gauges;
    uint64_t ended = gauges->collectives_ended;
    double before = self->stuck_s, limits[] = {self->options.timeout_s, gauges->op_timeout_s};
    self->stuck_s =
        ended == self->ended && ended < gauges->collectives_queued && !gauges->waits_in ? before + self->tick_s : 0;
    self->ended = ended;
    for (int is_final = 0; is_final < 2; is_final++) {
        if (before >= limits[is_final] || self->stuck_s < limits[is_final])
            continue;
        zc_wait_report report = zc_gauges_describe_wait(gauges, "its GPU's stream", is_final, limits[is_final]);
        inquire(self, &(zc_message){ZC_MSG_OVERDUE, .overdue = {is_final}, report.text, strlen(report.text)});
    }
}

static bool hear_claim(supervisor *self, const zc_message *message) {
    const zc_inquiry_message *heard = &message->inquiry;
    if (heard->is_final > 1 || heard->side > ZC_WAITER)
        return false;
    zc_claim claim = {heard->key};
    snprintf(claim.text, sizeof claim.text, "%.*s", (int)message->size, message->bytes);
    const zc_inquiry *inquiry = &self->inquiries[heard->is_final];
    if (heard->round > inquiry->round)
        join_inquiry(self, heard->is_final, heard->round);
    if (heard->round == inquiry->round && inquiry->is_open)
        weigh(self, heard->is_final, (int)heard->side, claim);
    return true;
}

static void conclude(supervisor *self, bool is_final, uint64_t round) {
    zc_inquiry *inquiry = &self->inquiries[is_final];
    zc_finding finding = zc_inquiry_conclude(inquiry);
    if (round != inquiry->round)
        return;
    inquiry->is_open = false;
    if (is_final) {
        zc_fault_raise(self->options.fault, ZC_ERR_TIMEOUT, "%s", finding.sentence);
    } else if (finding.blames && !finding.is_silent && finding.rank == self->options.rank &&
               finding.progress != self->reported_at) {
        self->reported_at = finding.progress;
        zc_log("warning: %s", finding.sentence);
        notify(self, finding.rank, finding.progress, ZC_IS_LATE, finding.sentence);
    }
}

static bool accept_verdict(const supervisor *self, const zc_message *message) {
    uint64_t status = message->verdict.status;
    if (status == ZC_OK || (status > ZC_ERR_INTERRUPTED && status != ZC_ERR_RECOVER))
        return false;
    if (message->verdict.silent)
        self->options.gauges->silent = message->verdict.silent;
    zc_fault_raise(self->options.fault, (zc_status)message->verdict.status, "%.*s", (int)message->size, message->bytes);
    return true;
}

static bool handle(zc_actor *actor, const zc_message *message) {
    supervisor *self = (supervisor *)actor;
    switch (message->type) {
    case ZC_MSG_START:
        start(self);
        return true;
    case ZC_MSG_TICK:
        watch_device(self);
        beat(self);
        return true;
    case ZC_MSG_SET_TIMEOUT:
        self->options.timeout_s = message->set_timeout.seconds;
        /* A neighbour may not have its shorter tick yet. */
        for (int link = 0; link < self->links; link++)
            self->neighbours[link].silence = -2 * LONGEST_TICK_S;
        return true;
    case ZC_MSG_HEARTBEAT:
    case ZC_MSG_GOODBYE:
        return hear_from(self, message);
    case ZC_MSG_EXITED:
    case ZC_MSG_CLOSED:
        actor->post->after(
            actor->post, self->options.fault->recovers ? BRIEF_LAST_WORDS_S : LAST_WORDS_S,
            ZC_MESSAGE(MOURN, ZC_TO_SUPERVISOR,
                       message->type == ZC_MSG_CLOSED ? FIRST_FOLLOWER + message->closed.link : message->exited.link));
        return true;
    case ZC_MSG_MOURN:
        mourn(self, message->mourn.process);
        return true;
    case ZC_MSG_OVERDUE:
        inquire(self, message);
        return true;
    case ZC_MSG_INQUIRY:
        return hear_claim(self, message);
    case ZC_MSG_CONCLUDE:
        conclude(self, message->conclude.is_final, message->conclude.round);
        return true;
    case ZC_MSG_VERDICT:
        return accept_verdict(self, message);
    case ZC_MSG_FAULT:
        if (zc_fault_raised(self->options.fault))
            spread_verdict(self);
        return true;
    case ZC_MSG_LEAVE:
        self->leaves = true;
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

static title title_of(const zc_rank_info *info) {
    title name;
    snprintf(name.text, sizeof name.text,
             info->local_size == info->world_size ? "rank %d (process %lld)" : "rank %d (process %lld on node %s)",
             info->rank, (long long)info->pid, info->host);
    return name;
}

zc_status zc_supervisor_new(const zc_supervisor_options *options, zc_actor **actor) {
    supervisor *self = malloc(sizeof *self);
    if (!self)
        return ZC_NO_MEMORY();
    *self = (supervisor){
        .actor = {.handle = handle, .destroy = destroy}, .options = *options, .links = zc_link_count(options->ranks)};
    for (int link = 0; link < self->links; link++) {
        const zc_rank_info *info = &options->welcome->before[link];
        bool is_local =
            info->pid && info->rank / options->welcome->node_size == options->rank / options->welcome->node_size;
        self->neighbours[link] = (neighbour){info->rank, is_local ? zc_process_watch(info->pid) : -1, title_of(info)};
        self->followers[link] = title_of(&options->welcome->after[link]);
    }
    *actor = &self->actor;
    return ZC_OK;
}
