/* Each rank queues its proposals. While the oldest is what the schedule forecasts, the rank gives it a turn at once,
 * and says nothing. Otherwise it is the rank's ballot in a vote, where the least wins: a gather before a reduction, and
 * both before a collective of the caller's, which therefore wins only when all ranks wait in one.
 *
 * A rank that stops replaying tells all others, with HALT. If some have gone further, the vote only finds the furthest,
 * and the others catch up, lending shards and zeros for what they did not propose. From a vote in which ranks disagree
 * until the next blocking collective, they are *split*, and vote on everything.
 *
 * How far a rank has come when it hears a HALT depends on timing, and results must not. Gathers change no result, but
 * the order in which gradients are added does. So a rank stays on the schedule for as long as its own proposals do,
 * whether or not it still replays. Its reductions then go first, and no rank that has left joins them, just as if they
 * had been issued already.
 *
 * A collective on an axis of the mesh has its place on the schedule as a reduction has, and nobody lends to it. Off the
 * schedule it goes as the caller's own do, once all of its group wait for it. */
#include "actors/sequencer/sequencer.h"

#include <stdlib.h>

#include "actors/sequencer/paths.h"
#include "actors/sequencer/schedule.h"
#include "actors/sequencer/vote.h"

/* The high bits of a ballot's urgency. An idle rank votes only to tell its position. */
typedef enum rank_of_ballot { GATHER, SCHEDULED_REDUCTION, REDUCTION, GROUP, BLOCKING, IDLE } rank_of_ballot;
enum { RANK_SHIFT = 60 };
/* A caller can be ahead by its buffers and prefetches, and a flush proposes each reduction once. */
enum { MOST_PROPOSALS = 1 << 24 };

typedef struct proposal {
    struct proposal *next;
    zc_propose_message fields;
    uint64_t subject;
} proposal;

typedef struct sequencer {
    zc_actor actor;
    zc_sequencer_options options;
    proposal *first, **last;
    size_t proposals;
    zc_schedule schedule;
    zc_votes votes;
    zc_paths paths;
    zc_ballot ballot;            /* in the open vote */
    uint64_t furthest, split_at; /* positions in the schedule */
    bool is_split, has_left;
    bool follows_list; /* and so do all ranks that its collectives concern */
    bool turn_is_open; /* an actor or the caller is queueing a collective */
} sequencer;

static const struct task_words {
    const char *call, *arguments;
} task_words[] = {
#define DESCRIBE(name, call, arguments) {call, arguments},
    ZC_TASKS(DESCRIBE)};

/* ---- Turns ---- */

/* It counts for its actor, and for the sequencer. */
static void count_backlog(const sequencer *self, const proposal *item, int change) {
    int track = zc_track_of(item->fields.actor);
    self->options.gauges->backlog[ZC_SEQUENCER_TRACK][ZC_AWAITS_VOTE] += change;
    self->options.gauges->backlog[track][ZC_AWAITS_VOTE] += track == ZC_SEQUENCER_TRACK ? 0 : change;
}

static zc_propose_message take_oldest(sequencer *self) {
    proposal *oldest = self->first;
    zc_propose_message fields = oldest->fields;
    self->first = oldest->next;
    self->last = self->first ? self->last : &self->first;
    self->proposals--;
    count_backlog(self, oldest, -1);
    free(oldest);
    return fields;
}

static void run_request(sequencer *self, const zc_request *request) {
    zc_stream *stream = self->options.streams.collectives;
    zc_comm *comm = request->comm ? request->comm : self->options.comm;
    const zc_message *done = ZC_MESSAGE(DONE, ZC_TO_CALLER, 0);
    zc_wait(stream, request->after);
    if (request->drains)
        zc_streams_join(&self->options.streams, stream);
    if (request->new_group)
        comm->form_group(comm, stream, *request->new_group);
    if (request->new_window)
        comm->open_window(comm, stream, request->new_window);
    if (request->collective_count)
        comm->run(comm, stream, request->collectives, request->collective_count);
    if (request->transfer_count)
        comm->transfer(comm, stream, request->transfers, request->transfer_count);
    if (request->reservation)
        comm->reserve(comm, stream, request->reservation);
    if (request->place) {
        *request->place = zc_record(stream);
        self->turn_is_open = true;
        zc_send_when_passed(&self->actor, stream, done);
    } else if (request->end) {
        *request->end = zc_record(stream);
        zc_send_when_passed(&self->actor, stream, done);
    } else if (request->drains || request->new_group || request->new_window || request->collective_count ||
               request->reservation) {
        zc_send_when_done(&self->actor, stream, done);
    } else {
        zc_send(&self->actor, done);
    }
}

static void give_turn(sequencer *self, uint64_t subject, bool is_mine) {
    zc_propose_message mine = is_mine ? take_oldest(self) : (zc_propose_message){0};
    if (zc_task_of(subject) == ZC_TASK_MESH) {
        if (is_mine)
            run_request(self, mine.payload);
        return;
    }
    self->turn_is_open = true;
    zc_send(&self->actor, ZC_MESSAGE(TURN, (uint32_t)(subject >> ZC_ACTOR_SHIFT), zc_task_of(subject),
                                     (int)(subject & UINT32_MAX), is_mine, mine.payload, mine.after));
}

static void give_scheduled_turn(sequencer *self, bool is_mine) {
    uint64_t subject = zc_schedule_next(&self->schedule);
    ZC_ASSERT(self->options.fault, subject);
    if (zc_task_of(subject) == ZC_TASK_MESH) {
        const zc_request *request = is_mine ? self->first->fields.payload : NULL;
        zc_paths_take_turn(&self->paths,
                           (zc_path_message){self->schedule.position, subject, request ? request->signature : 0});
    }
    zc_schedule_append(&self->schedule, subject);
    self->options.gauges->progress++;
    give_turn(self, subject, is_mine);
}

/* ---- Votes ---- */

static rank_of_ballot rank_of(const zc_ballot *ballot) {
    return (rank_of_ballot)(ballot->urgency >> RANK_SHIFT);
}

static bool is_on_schedule(const sequencer *self) {
    return !self->has_left && self->first->subject == zc_schedule_next(&self->schedule);
}

/* A gather's signature says whether it is off the schedule. */
static zc_ballot ballot_for(const sequencer *self) {
    const zc_propose_message *mine = &self->first->fields;
    bool is_scheduled = is_on_schedule(self);
    bool is_group = mine->task == ZC_TASK_GROUP || (mine->task == ZC_TASK_MESH && !is_scheduled);
    rank_of_ballot rank = mine->task == ZC_TASK_GATHER          ? GATHER
                          : is_group                            ? GROUP
                          : zc_task_blocks((zc_task)mine->task) ? BLOCKING
                          : is_scheduled                        ? SCHEDULED_REDUCTION
                                                                : REDUCTION;
    return (zc_ballot){(uint64_t)rank << RANK_SHIFT | (rank == REDUCTION ? mine->priority : 0), self->first->subject,
                       rank == GATHER ? !is_scheduled : mine->signature};
}

static void enter_vote(sequencer *self, bool is_idle) {
    const zc_propose_message *mine = is_idle ? NULL : &self->first->fields;
    self->ballot = mine ? ballot_for(self) : (zc_ballot){(uint64_t)IDLE << RANK_SHIFT};
    self->options.gauges->votes++;
    self->options.gauges->progress += !is_idle;
    if (mine && mine->name)
        zc_gauges_note_vote(self->options.gauges, mine->task == ZC_TASK_GATHER ? ZC_GATHERS : ZC_REDUCTIONS,
                            mine->name);
    zc_votes_enter(&self->votes, self->ballot, self->schedule.position,
                   mine && rank_of(&self->ballot) >= GROUP ? mine->payload : NULL);
}

static bool same_work(const zc_ballot *a, const zc_ballot *b) {
    return a->urgency == b->urgency && a->subject == b->subject && a->signature == b->signature;
}

static void report_mismatch(const sequencer *self, const zc_vote_tally *tally) {
    const zc_ballot *a = tally->least.voter < tally->greatest.voter ? &tally->least : &tally->greatest,
                    *b = a == &tally->least ? &tally->greatest : &tally->least;
    const struct task_words *first = &task_words[zc_task_of(a->subject)], *second = &task_words[zc_task_of(b->subject)];
    if (first != second && (first == &task_words[ZC_TASK_RECOVER] || second == &task_words[ZC_TASK_RECOVER]))
        zc_fault_raise(self->options.fault, ZC_ERR_RECOVER, "some ranks have begun to recover");
    else if (first == second)
        zc_fault_raise(self->options.fault, ZC_ERR_USAGE, "ranks %d and %d called %s with different %s", (int)a->voter,
                       (int)b->voter, first->call, first->arguments);
    else
        zc_fault_raise(self->options.fault, ZC_ERR_USAGE,
                       "rank %d called %s while rank %d called %s; all ranks must make collective calls in one order",
                       (int)a->voter, first->call, (int)b->voter, second->call);
}

static void split(sequencer *self, uint64_t position) {
    self->split_at = self->is_split ? self->split_at : position;
    self->is_split = true;
}

static void end_blocking_collective(sequencer *self, const zc_vote_tally *tally) {
    const zc_request *request = take_oldest(self).payload;
    if (self->is_split && self->schedule.position > self->split_at)
        zc_schedule_distrust(&self->schedule);
    self->is_split = self->has_left = false;
    zc_schedule_allow(&self->schedule);
    if (request->number_count)
        memcpy(request->numbers, tally->numbers, request->number_count * sizeof(int64_t));
    run_request(self, request);
}

static bool all_members_wait(const zc_vote_tally *tally, size_t rank) {
    size_t present = 0;
    for (size_t other = 0; tally->numbers[rank] && other < tally->number_count; other++)
        present += tally->numbers[other] == tally->numbers[rank];
    return present && present == (size_t)tally->numbers[rank] % (1 << ZC_GROUP_SIZE_BITS);
}

/* No collective can go, and this rank's waits for one that will never come. */
static void report_absence(const sequencer *self, const zc_vote_tally *tally) {
    const zc_request *request = self->first->fields.payload;
    int rank = self->votes.rank, size = (int)(request->group % (1 << ZC_GROUP_SIZE_BITS)), absent = rank;
    zc_axis axis = {size, zc_span_of_index(self->first->subject) / size};
    for (int i = size - 1; i >= 0; i--) {
        size_t member = (size_t)zc_axis_member(axis, rank, i);
        absent = member >= tally->number_count || tally->numbers[member] != tally->numbers[rank] ? (int)member : absent;
    }
    zc_fault_raise(self->options.fault, ZC_ERR_USAGE,
                   "rank %d began a collective on the %s axis where rank %d began another, or none; they must take one "
                   "path through the model",
                   rank, zc_mesh_axis_name(zc_axis_of_index(self->first->subject)), absent);
}

/* Lets the callers of each group go on whose members all wait. If there is none, and nothing else can be done, the
 * groups overlap, as in a ring of sends, and all go on. False if no caller does. */
static bool release_groups(sequencer *self, const zc_vote_tally *tally) {
    size_t rank = (size_t)self->votes.rank, released = 0;
    for (size_t i = 0; i < tally->number_count; i++)
        released += all_members_wait(tally, i);
    bool releases_all = !released && rank_of(&tally->least) == GROUP;
    if (rank_of(&tally->least) != GROUP || rank_of(&tally->greatest) != GROUP ||
        (released && released < (size_t)self->votes.ranks))
        split(self, self->schedule.position);
    self->has_left |= self->is_split && !is_on_schedule(self);
    bool are_on_mesh = zc_task_of(tally->least.subject) == ZC_TASK_MESH;
    if (!self->is_split && !releases_all && are_on_mesh && tally->least.subject == tally->greatest.subject &&
        !self->first->fields.needs_vote)
        zc_schedule_append(&self->schedule, tally->least.subject);
    if (!self->is_split)
        zc_schedule_allow(&self->schedule);
    if (rank_of(&self->ballot) != GROUP)
        return released || releases_all;
    if (all_members_wait(tally, rank) || (releases_all && self->first->fields.task == ZC_TASK_GROUP))
        run_request(self, take_oldest(self).payload);
    else if (releases_all && are_on_mesh)
        report_absence(self, tally);
    return released || releases_all;
}

static void give_turn_to_winner(sequencer *self, const zc_vote_tally *tally) {
    const zc_ballot *winner = &tally->least;
    bool is_gather = rank_of(winner) == GATHER;
    bool is_mine = is_gather ? winner->subject == self->ballot.subject : same_work(winner, &self->ballot);
    if (!same_work(winner, &tally->greatest))
        split(self, self->schedule.position);
    self->has_left |= self->is_split && !is_on_schedule(self);
    if (is_gather ? !winner->signature : rank_of(winner) == SCHEDULED_REDUCTION) {
        give_scheduled_turn(self, is_mine);
        return;
    }
    if (!self->is_split && !self->first->fields.needs_vote)
        zc_schedule_append(&self->schedule, winner->subject);
    if (!self->is_split)
        zc_schedule_allow(&self->schedule);
    self->options.gauges->progress++;
    give_turn(self, winner->subject, is_mine);
}

static void close_vote(sequencer *self) {
    const zc_vote_tally *tally = zc_votes_tally(&self->votes);
    self->options.gauges->progress -= rank_of(&self->ballot) != IDLE;
    zc_gauges_note_vote(self->options.gauges, ZC_GATHERS, NULL);
    if (tally->nearest < tally->furthest) {
        split(self, tally->nearest);
        self->furthest = tally->furthest;
    } else if (tally->has_groups && release_groups(self, tally)) {
        self->options.gauges->progress++;
    } else if (rank_of(&tally->least) != BLOCKING) {
        give_turn_to_winner(self, tally);
    } else if (same_work(&tally->least, &tally->greatest)) {
        self->options.gauges->progress++;
        end_blocking_collective(self, tally);
    } else {
        report_mismatch(self, tally);
    }
    zc_votes_close(&self->votes);
}

/* ---- The order ---- */

static bool needs_no_other_rank(const sequencer *self) {
    zc_task task = (zc_task)self->first->fields.task;
    return task == ZC_TASK_LOCAL || (self->follows_list && (task < ZC_TASK_GROUP || task == ZC_TASK_MESH));
}

/* Up to the furthest collective that any rank has issued. False if that waits for this rank's caller. */
static bool catch_up(sequencer *self) {
    uint64_t subject = zc_schedule_next(&self->schedule);
    if (!self->first && !self->has_left)
        return false;
    bool is_wanted = self->first && self->first->subject == subject;
    self->has_left |= !is_wanted;
    give_scheduled_turn(self, is_wanted && (!self->has_left || zc_task_of(subject) == ZC_TASK_GATHER));
    return true;
}

/* Takes the next step that it can. */
static bool advance(sequencer *self) {
    uint64_t position = self->schedule.position, halted_at = zc_votes_tally(&self->votes)->halted_at;
    if (self->votes.is_open) {
        if (!zc_votes_count(&self->votes))
            return false;
        close_vote(self);
    } else if (self->first && needs_no_other_rank(self)) {
        give_turn(self, self->first->subject, true);
    } else if (position < self->furthest) {
        return catch_up(self);
    } else if (!self->is_split && position > halted_at) {
        /* Its caller may be waiting for a collective that the halted rank has yet to join. */
        enter_vote(self, true);
    } else if (!self->first) {
        return false;
    } else if (!self->is_split && is_on_schedule(self) && position < halted_at) {
        give_scheduled_turn(self, true);
    } else {
        if (!self->is_split && zc_schedule_next(&self->schedule))
            zc_votes_halt(&self->votes, position);
        enter_vote(self, false);
    }
    return true;
}

static void enqueue(sequencer *self, const zc_propose_message *fields) {
    proposal *item = malloc(sizeof *item);
    ZC_ASSERT(self->options.fault, self->proposals < MOST_PROPOSALS);
    if (!item) {
        zc_fault_raise(self->options.fault, ZC_ERR_MEMORY, "rank %d is out of memory", self->votes.rank);
        return;
    }
    *item = (proposal){NULL, *fields,
                       (uint64_t)fields->actor << ZC_ACTOR_SHIFT | (uint64_t)fields->task << ZC_TASK_SHIFT |
                           (uint64_t)fields->index};
    *self->last = item;
    self->last = &item->next;
    self->proposals++;
    count_backlog(self, item, 1);
}

static bool handle(zc_actor *actor, const zc_message *message) {
    sequencer *self = (sequencer *)actor;
    switch (message->type) {
    case ZC_MSG_PROPOSE:
        enqueue(self, &message->propose);
        break;
    case ZC_MSG_RESUME:
        zc_wait(self->options.streams.collectives, message->resume.after);
        self->turn_is_open = false;
        break;
    case ZC_MSG_TURN_OVER:
        ZC_ASSERT(self->options.fault, self->turn_is_open);
        self->turn_is_open = false;
        break;
    case ZC_MSG_RUN:
        run_request(self, message->run.request);
        break;
    case ZC_MSG_FOLLOW_LIST:
        self->follows_list = message->follow_list.follows;
        break;
    case ZC_MSG_PATH:
        return zc_paths_hear(&self->paths, message->path);
    default:
        if ((message->type != ZC_MSG_VOTE && message->type != ZC_MSG_HALT) || !zc_votes_hear(&self->votes, message))
            return false;
    }
    while (!self->turn_is_open && !zc_fault_raised(self->options.fault) && advance(self)) {
    }
    return true;
}

static void destroy(zc_actor *actor) {
    sequencer *self = (sequencer *)actor;
    for (proposal *item = self->first, *next; item; item = next) {
        next = item->next;
        free(item);
    }
    zc_schedule_free(&self->schedule);
    zc_votes_free(&self->votes);
    free(self);
}

zc_status zc_sequencer_new(const zc_sequencer_options *options, zc_actor **actor) {
    sequencer *self = malloc(sizeof *self);
    if (!self)
        return ZC_NO_MEMORY();
    *self = (sequencer){{handle, destroy}, *options, .last = &self->first};
    *actor = &self->actor;
    self->paths = (zc_paths){&self->actor, options->fault, options->comm->rank};
    ZC_TRY(zc_schedule_init(&self->schedule));
    return options->is_alone ? zc_votes_init(&self->votes, &self->actor, 0, 1)
                             : zc_votes_init(&self->votes, &self->actor, options->comm->rank, options->comm->size);
}
