#include "actors/sequencer/vote.h"

#include <stdlib.h>

static size_t room_for_numbers(const zc_votes *votes) {
    return zc_max(ZC_MAX_NUMBERS, zc_min((size_t)votes->ranks, ZC_MAX_RANKS_WITH_GROUPS));
}

static void clear(zc_vote_tally *tally) {
    *tally = (zc_vote_tally){.numbers = tally->numbers, .halted_at = UINT64_MAX};
}

zc_status zc_votes_init(zc_votes *votes, const zc_actor *actor, int rank, int ranks) {
    *votes = (zc_votes){actor, rank, ranks, zc_link_count(ranks)};
    for (size_t i = 0; i < ZC_COUNT_OF(votes->tallies); i++) {
        votes->tallies[i].numbers = calloc(room_for_numbers(votes), sizeof(int64_t));
        clear(&votes->tallies[i]);
    }
    return votes->tallies[0].numbers && votes->tallies[1].numbers ? ZC_OK : ZC_NO_MEMORY();
}

void zc_votes_free(zc_votes *votes) {
    free(votes->tallies[0].numbers);
    free(votes->tallies[1].numbers);
}

static bool precedes(const zc_ballot *a, const zc_ballot *b) {
    return a->urgency != b->urgency       ? a->urgency < b->urgency
           : a->subject != b->subject     ? a->subject < b->subject
           : a->signature != b->signature ? a->signature < b->signature
                                          : a->voter < b->voter;
}

static void merge_ballots(zc_vote_tally *tally, const zc_vote_message *heard) {
    bool is_first = !tally->has_ballots;
    tally->least = is_first || precedes(&heard->least, &tally->least) ? heard->least : tally->least;
    tally->greatest = is_first || precedes(&tally->greatest, &heard->greatest) ? heard->greatest : tally->greatest;
    tally->nearest = is_first ? heard->nearest : zc_min(tally->nearest, heard->nearest);
    tally->furthest = zc_max(tally->furthest, heard->furthest);
    tally->has_ballots = true;
}

/* While some rank waits in a GROUP no blocking collective can win, so its numbers give way. */
static void merge_numbers(zc_vote_tally *tally, bool are_groups, size_t first, const void *numbers, size_t count) {
    if (are_groups && !tally->has_groups)
        tally->number_count = 0;
    tally->has_groups |= are_groups;
    for (; are_groups && tally->number_count < first; tally->number_count++)
        tally->numbers[tally->number_count] = 0;
    for (size_t i = 0; are_groups == tally->has_groups && i < count; i++) {
        int64_t number, *kept = &tally->numbers[first + i];
        memcpy(&number, (const char *)numbers + i * sizeof number, sizeof number);
        *kept = first + i >= tally->number_count || number > *kept ? number : *kept;
        tally->number_count = zc_max(tally->number_count, first + i + 1);
    }
}

static void tell_peer(zc_votes *votes) {
    const zc_vote_tally *tally = zc_votes_tally(votes);
    if (votes->round == votes->rounds)
        return;
    zc_message *message = ZC_MESSAGE(VOTE, ZC_TO_SEQUENCER, votes->number, (uint64_t)votes->round, tally->nearest,
                                     tally->furthest, tally->has_groups, tally->least, tally->greatest);
    message->bytes = (const char *)tally->numbers;
    message->size = tally->number_count * sizeof(int64_t);
    votes->actor->post->send_peer(votes->actor->post, votes->round, message);
}

void zc_votes_enter(zc_votes *votes, zc_ballot ballot, uint64_t position, const zc_request *request) {
    zc_vote_tally *tally = zc_votes_tally(votes);
    ballot.voter = (uint64_t)votes->rank;
    merge_ballots(tally, &(zc_vote_message){.nearest = position, position, .least = ballot, ballot});
    if (request && request->group)
        merge_numbers(tally, true, (size_t)votes->rank, &request->group, 1);
    else if (request)
        merge_numbers(tally, false, 0, request->numbers, request->number_count);
    votes->is_open = true;
    votes->round = 0;
    tell_peer(votes);
}

/* A rank passes on only what is news to it. */
static void spread_halt(zc_votes *votes, uint64_t vote, uint64_t position) {
    zc_vote_tally *tally = &votes->tallies[vote % 2];
    if (position >= tally->halted_at)
        return;
    tally->halted_at = position;
    for (int link = 0; link < votes->rounds; link++)
        votes->actor->post->send_peer(votes->actor->post, link, ZC_MESSAGE(HALT, ZC_TO_SEQUENCER, vote, position));
}

void zc_votes_halt(zc_votes *votes, uint64_t position) {
    spread_halt(votes, votes->number, position);
}

bool zc_votes_hear(zc_votes *votes, const zc_message *message) {
    if (message->type == ZC_MSG_HALT) {
        if (message->halt.vote - votes->number <= 1)
            spread_halt(votes, message->halt.vote, message->halt.position);
        return message->halt.vote <= votes->number + 1;
    }
    const zc_vote_message *heard = &message->vote;
    if (heard->vote - votes->number > 1 || heard->round >= (uint64_t)votes->rounds ||
        zc_task_of(heard->least.subject) >= ZC_TASK_COUNT || zc_task_of(heard->greatest.subject) >= ZC_TASK_COUNT ||
        message->size % sizeof(int64_t) || message->size / sizeof(int64_t) > room_for_numbers(votes))
        return false;
    zc_vote_tally *tally = &votes->tallies[heard->vote % 2];
    merge_ballots(tally, heard);
    merge_numbers(tally, heard->has_groups, 0, message->bytes, message->size / sizeof(int64_t));
    tally->rounds_heard |= 1U << heard->round;
    return true;
}

bool zc_votes_count(zc_votes *votes) {
    while (votes->round < votes->rounds && zc_votes_tally(votes)->rounds_heard >> votes->round & 1) {
        votes->round++;
        tell_peer(votes);
    }
    return votes->round == votes->rounds;
}

void zc_votes_close(zc_votes *votes) {
    clear(zc_votes_tally(votes));
    votes->number++;
    votes->is_open = false;
}
