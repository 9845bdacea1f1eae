/* Each rank queues its proposals, and enters the oldest as its ballot. The least ballot of all ranks wins: a
 * gather before a reduction, and both before a meeting, which therefore wins only when all ranks wait in one.
 * A vote needs every rank's ballot, so timing can delay its outcome but not change it. */
#include "actors/sequencer.h"

#include <stdlib.h>
#include <string.h>

enum { URGENCY, SUBJECT, SIGNATURE, VOTER, BALLOT_WORDS };
enum { CLASS_SHIFT = 60, ACTOR_SHIFT = 40, TASK_SHIFT = 32 };

typedef struct ballot {
    uint64_t words[BALLOT_WORDS];
} ballot;

typedef struct tally {
    ballot least, greatest;
    bool present;
} tally;

typedef struct proposal {
    struct proposal *next;
    ballot ballot;
    uint64_t cargo;
} proposal;

typedef struct sequencer {
    zc_actor actor;
    zc_comm *comm;
    zc_stream *stream;
    zc_fault *fault;
    zc_gauges *gauges;
    proposal *first, **last;
    uint64_t vote;
    int round, rounds;
    tally running;
    tally heard[2][ZC_MAX_LINKS]; /* a peer is at most one vote ahead */
} sequencer;

static const struct task_words {
    const char *call, *arguments;
} task_words[] = {
#define DESCRIBE(name, call, arguments) {call, arguments},
    ZC_TASKS(DESCRIBE)};

static zc_task task_of(const ballot *entry) {
    return (zc_task)((entry->words[SUBJECT] >> TASK_SHIFT) & 0xff);
}

zc_subject zc_open_vote(const zc_gauges *gauges) {
    uint64_t subject = gauges->vote;
    return (zc_subject){(zc_task)((subject >> TASK_SHIFT) & 0xff),
                        (int)(subject >> ACTOR_SHIFT) / ZC_ADDRESS_STRIDE - 1, (int)(subject & UINT32_MAX)};
}

/* It counts for its actor, and for the sequencer. */
static void count_backlog(const sequencer *self, const proposal *item, int change) {
    int track = zc_track_of((uint32_t)(item->ballot.words[SUBJECT] >> ACTOR_SHIFT));
    self->gauges->backlog[ZC_SEQUENCER_TRACK][ZC_AWAITS_VOTE] += change;
    self->gauges->backlog[track][ZC_AWAITS_VOTE] += track == ZC_SEQUENCER_TRACK ? 0 : change;
}

static bool precedes(const ballot *a, const ballot *b) {
    int i = 0;
    while (i < BALLOT_WORDS - 1 && a->words[i] == b->words[i])
        i++;
    return a->words[i] < b->words[i];
}

static bool same_work(const ballot *a, const ballot *b) {
    return memcmp(a->words, b->words, VOTER * sizeof a->words[0]) == 0;
}

static void report_mismatch(const sequencer *self) {
    const ballot *least = &self->running.least, *greatest = &self->running.greatest;
    const ballot *a = least->words[VOTER] < greatest->words[VOTER] ? least : greatest,
                 *b = a == least ? greatest : least;
    if (task_of(a) == task_of(b))
        zc_fault_raise(self->fault, ZC_ERR_USAGE, "ranks %d and %d called %s with different %s", (int)a->words[VOTER],
                       (int)b->words[VOTER], task_words[task_of(a)].call, task_words[task_of(a)].arguments);
    else
        zc_fault_raise(self->fault, ZC_ERR_USAGE,
                       "rank %d called %s while rank %d called %s; all ranks must make collective calls in one order",
                       (int)a->words[VOTER], task_words[task_of(a)].call, (int)b->words[VOTER],
                       task_words[task_of(b)].call);
}

static void follow_host(const sequencer *self, zc_mark mark) {
    zc_device *device = self->stream->device;
    device->wait(self->stream, device->host_stream, mark);
}

static void run_errand(const sequencer *self, const zc_errand *errand) {
    if (errand->new_group)
        errand->comm->form_group(errand->comm, self->stream, *errand->new_group);
    if (errand->collective)
        self->comm->run(self->comm, self->stream, errand->collective);
    if (errand->reservation)
        self->comm->reserve(self->comm, self->stream, errand->reservation);
    zc_send_when_done(&self->actor, self->stream, ZC_MESSAGE(DONE, ZC_TO_HOST, 0));
}

static void give_turn(sequencer *self, const ballot *winner, bool mine) {
    proposal *oldest = self->first;
    uint64_t subject = winner->words[SUBJECT];
    zc_send(&self->actor, ZC_MESSAGE(TURN, (uint32_t)(subject >> ACTOR_SHIFT), task_of(winner), subject & UINT32_MAX,
                                     mine, mine ? oldest->cargo : 0));
    if (!mine)
        return;
    self->first = oldest->next;
    if (!self->first)
        self->last = &self->first;
    count_backlog(self, oldest, -1);
    free(oldest);
}

static void close_vote(sequencer *self) {
    const ballot *winner = &self->running.least;
    if (task_of(winner) >= ZC_TASK_STEP && !same_work(winner, &self->running.greatest)) {
        report_mismatch(self);
        return;
    }
    give_turn(self, winner, same_work(winner, &self->first->ballot));
    self->running.present = false;
    self->gauges->vote = 0;
    self->vote++;
}

static void tell_peer(const sequencer *self) {
    if (self->round == self->rounds)
        return;
    zc_message *message = ZC_MESSAGE(VOTE, ZC_TO_SEQUENCER, self->vote, (uint64_t)self->round);
    memcpy(&message->arg[2], &self->running.least, sizeof(ballot));
    memcpy(&message->arg[2 + BALLOT_WORDS], &self->running.greatest, sizeof(ballot));
    self->actor.post->send_peer(self->actor.post, self->round, message);
}

static void advance(sequencer *self) {
    while (self->first && !zc_fault_raised(self->fault)) {
        zc_task task = task_of(&self->first->ballot);
        if (task <= ZC_TASK_LOCAL || (task < ZC_TASK_STEP && self->first->ballot.words[SIGNATURE] == ZC_AGREED)) {
            give_turn(self, &self->first->ballot, true);
            continue;
        }
        if (!self->running.present) {
            self->running = (tally){self->first->ballot, self->first->ballot, true};
            self->round = 0;
            self->gauges->ballots++;
            self->gauges->vote = self->first->ballot.words[SUBJECT];
            tell_peer(self);
        }
        while (self->round < self->rounds) {
            tally *heard = &self->heard[self->vote % 2][self->round];
            if (!heard->present)
                return;
            if (precedes(&heard->least, &self->running.least))
                self->running.least = heard->least;
            if (precedes(&self->running.greatest, &heard->greatest))
                self->running.greatest = heard->greatest;
            heard->present = false;
            self->round++;
            tell_peer(self);
        }
        close_vote(self);
    }
}

static void enqueue(sequencer *self, const uint64_t *arg) {
    proposal *item = malloc(sizeof *item);
    if (!item) {
        zc_fault_raise(self->fault, ZC_ERR_MEMORY, "rank %d is out of memory", self->comm->rank);
        return;
    }
    uint64_t task = arg[0], class = task < ZC_TASK_STEP ? task : ZC_TASK_STEP;
    *item = (proposal){.ballot = {{[URGENCY] = class << CLASS_SHIFT | arg[3],
                                   [SUBJECT] = arg[2] << ACTOR_SHIFT | task << TASK_SHIFT | arg[1],
                                   [SIGNATURE] = arg[4],
                                   [VOTER] = (uint64_t)self->comm->rank}},
                       .cargo = arg[5]};
    *self->last = item;
    self->last = &item->next;
    count_backlog(self, item, 1);
}

static bool hear(sequencer *self, const uint64_t *arg) {
    tally heard = {.present = true};
    memcpy(&heard.least, &arg[2], sizeof(ballot));
    memcpy(&heard.greatest, &arg[2 + BALLOT_WORDS], sizeof(ballot));
    if (arg[0] - self->vote > 1 || arg[1] >= (uint64_t)self->rounds || task_of(&heard.least) >= ZC_TASK_COUNT ||
        task_of(&heard.greatest) >= ZC_TASK_COUNT)
        return false;
    self->heard[arg[0] % 2][arg[1]] = heard;
    return true;
}

static bool handle(zc_actor *actor, const zc_message *message) {
    sequencer *self = (sequencer *)actor;
    if (message->type == ZC_MSG_PROPOSE)
        enqueue(self, message->arg);
    else if (message->type == ZC_MSG_TURN && message->arg[0] == ZC_TASK_FOLLOW)
        follow_host(self, message->arg[3]);
    else if (message->type == ZC_MSG_TURN && message->arg[2])
        run_errand(self, zc_arg_pointer(message->arg[3]));
    else if (message->type != ZC_MSG_VOTE || !hear(self, message->arg))
        return false;
    advance(self);
    return true;
}

static void destroy(zc_actor *actor) {
    for (proposal *item = ((sequencer *)actor)->first, *next; item; item = next) {
        next = item->next;
        free(item);
    }
    free(actor);
}

zc_status zc_sequencer_new(zc_comm *comm, zc_stream *stream, zc_fault *fault, zc_gauges *gauges, zc_actor **actor) {
    sequencer *self = malloc(sizeof *self);
    if (!self)
        return ZC_NO_MEMORY();
    *self = (sequencer){.actor = {.handle = handle, .destroy = destroy},
                        .comm = comm,
                        .stream = stream,
                        .fault = fault,
                        .last = &self->first,
                        .rounds = zc_link_count(comm->size)};
    self->gauges = gauges;
    *actor = &self->actor;
    return ZC_OK;
}
