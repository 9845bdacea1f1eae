/* Actors alone, on a simulated post: the test decides when each message arrives. */
#include <math.h>
#include <stdlib.h>
#include <unistd.h>

#include "actors/sequencer.h"
#include "actors/supervisor/supervisor.h"
#include "base/machine.h"
#include "tests/support/suite.h"

enum { RANKS = 6, PROPOSALS = 30, CAPACITY = 512, CLIENT = 8 };

typedef struct tray {
    zc_message messages[CAPACITY];
    size_t first, count;
} tray;

typedef struct fake_post {
    zc_post post;
    tray local, later, links[ZC_MAX_LINKS];
} fake_post;

static void put(tray *to, const zc_message *message) {
    assert_true(to->count - to->first < CAPACITY);
    to->messages[to->count++ % CAPACITY] = *message;
}

static const zc_message *take(tray *from) {
    return from->first < from->count ? &from->messages[from->first++ % CAPACITY] : NULL;
}

static void send_local(zc_post *post, const zc_message *message) {
    put(&((fake_post *)post)->local, message);
}

static void send_peer(zc_post *post, int link, const zc_message *message) {
    put(&((fake_post *)post)->links[link], message);
}

static void after(zc_post *post, double seconds, const zc_message *message) {
    assert_true(seconds >= 0);
    put(&((fake_post *)post)->later, message);
}

static void never(zc_post *post, int fd, const zc_message *message) {
    (void)post, (void)fd, (void)message;
}

static fake_post posts[RANKS];

static void plug_in(zc_actor *actor, int rank) {
    memset(&posts[rank], 0, sizeof posts[rank]);
    posts[rank].post = (zc_post){.send = send_local, .send_peer = send_peer, .after = after, .when_readable = never};
    actor->post = &posts[rank].post;
}

static zc_message proposal_of(int rank, int number) {
    uint64_t key = zc_mix((uint64_t)(rank % 3), (uint64_t)number);
    zc_task task = number == PROPOSALS - 1 ? ZC_TASK_STEP : (zc_task)(ZC_TASK_GATHER + key % 2);
    return zc_proposal(task, task == ZC_TASK_STEP ? 0 : (int)(key >> 8 & 3), CLIENT, 0, 0, (uint64_t)number);
}

/* A digest of the turns, which it checks to be the same on every rank. */
static uint64_t vote_under(int ranks, uint64_t seed) {
    zc_actor *actors[RANKS];
    zc_comm comms[RANKS];
    static zc_gauges gauges[RANKS];
    int proposed[RANKS] = {0};
    zc_fault fault;
    assert_ok(zc_fault_open(&fault));
    for (int rank = 0; rank < ranks; rank++) {
        comms[rank] = (zc_comm){.rank = rank, .size = ranks};
        assert_ok(zc_sequencer_new(&comms[rank], NULL, &fault, &gauges[rank], &actors[rank]));
        plug_in(actors[rank], rank);
    }
    for (int move = 0; move < 50000; move++) {
        int rank = (int)draw_below(&seed, (uint64_t)ranks), link = (int)draw_below(&seed, 4);
        const zc_message *vote = take(&posts[rank].links[link]);
        zc_actor *to = actors[vote ? (rank + (1 << link)) % ranks : rank];
        zc_message next = proposal_of(rank, proposed[rank]);
        if (vote || (proposed[rank] < PROPOSALS && draw_below(&seed, 8) == 0 && ++proposed[rank]))
            assert_true(to->handle(to, vote ? vote : &next));
    }
    uint64_t digests[RANKS] = {0};
    for (int rank = 0; rank < ranks; rank++) {
        uint64_t served = 0;
        for (const zc_message *turn; (turn = take(&posts[rank].local));) {
            digests[rank] = zc_mix(zc_mix(digests[rank], turn->arg[0]), turn->arg[1]);
            if (turn->arg[2])
                assert_int_equal(turn->arg[3], served++);
        }
        assert_int_equal(served, PROPOSALS);
        assert_int_equal(digests[rank], digests[0]);
        actors[rank]->destroy(actors[rank]);
    }
    assert_ok(zc_fault_check(&fault));
    zc_fault_close(&fault);
    return digests[0];
}

TEST(timing_never_chooses_the_order_of_collectives) {
    for (int ranks = 1; ranks <= RANKS; ranks++) {
        uint64_t first = vote_under(ranks, 0);
        for (uint64_t seed = 1; seed < 10; seed++)
            assert_int_equal(vote_under(ranks, seed), first);
    }
}

TEST(the_sequencer_drops_votes_that_cannot_be) {
    zc_actor *actor;
    zc_fault fault;
    zc_comm comm = {.size = 2};
    assert_ok(zc_fault_open(&fault));
    static zc_gauges gauges;
    assert_ok(zc_sequencer_new(&comm, NULL, &fault, &gauges, &actor));
    plug_in(actor, 0);
    assert_false(actor->handle(actor, ZC_MESSAGE(VOTE, ZC_TO_SEQUENCER, 2, 0)));
    assert_false(actor->handle(actor, ZC_MESSAGE(VOTE, ZC_TO_SEQUENCER, 0, 1)));
    assert_false(actor->handle(actor, ZC_MESSAGE(VOTE, ZC_TO_SEQUENCER, 0, 0, 0, UINT64_MAX)));
    assert_false(actor->handle(actor, ZC_MESSAGE(HEARTBEAT, ZC_TO_SEQUENCER, 1)));
    assert_true(actor->handle(actor, ZC_MESSAGE(VOTE, ZC_TO_SEQUENCER, 1, 0)));
    actor->destroy(actor);
    zc_fault_close(&fault);
}

typedef struct watch {
    zc_fault fault;
    zc_gauges gauges;
    zc_actor *actor;
} watch;

/* Rank 0 of 4, which hears from ranks 3 and 2. */
static void start_watch(watch *w) {
    zc_welcome welcome = {.node_size = 4, .before = {{.rank = 3, .pid = getpid()}, {.rank = 2, .pid = getpid()}}};
    memset(w, 0, sizeof *w);
    zc_gauges_init(&w->gauges, 0);
    assert_ok(zc_fault_open(&w->fault));
    assert_ok(zc_supervisor_new(&(zc_supervisor_options){0, 4, &welcome, -1, 10, &w->fault, &w->gauges}, &w->actor));
    plug_in(w->actor, 0);
    w->actor->handle(w->actor, ZC_MESSAGE(START, ZC_TO_SUPERVISOR, 0));
}

static void end_watch(watch *w) {
    w->actor->destroy(w->actor);
    zc_fault_close(&w->fault);
}

TEST(the_supervisor_names_a_silent_neighbour_and_spreads_the_verdict) {
    watch w;
    start_watch(&w);
    int ticks = 0;
    for (; !zc_fault_raised(&w.fault); ticks++) {
        assert_true(w.actor->handle(w.actor, ZC_MESSAGE(HEARTBEAT, ZC_TO_SUPERVISOR, 3)));
        if (ticks <= 50)
            assert_true(w.actor->handle(w.actor, ZC_MESSAGE(HEARTBEAT, ZC_TO_SUPERVISOR, 2)));
        w.actor->handle(w.actor, take(&posts[0].later));
    }
    assert_in_range(ticks, 90, 93);
    const zc_message *notice = take(&posts[0].local);
    assert_null(notice); /* rank 3, the nearer neighbour of rank 2, speaks */
    assert_mentions(w.fault.sentence, "rank 2 (process");
    assert_false(w.actor->handle(w.actor, ZC_MESSAGE(HEARTBEAT, ZC_TO_SUPERVISOR, 1)));
    w.actor->handle(w.actor, ZC_MESSAGE(FAULT, ZC_TO_SUPERVISOR, 0));
    for (int link = 0; link < 2; link++) {
        const zc_message *last = &posts[0].links[link].messages[posts[0].links[link].count - 1];
        assert_true(last->type == ZC_MSG_VERDICT && last->arg[0] == ZC_ERR_PEER && last->bytes == w.fault.sentence);
    }
    end_watch(&w);
}

TEST(a_neighbour_that_gave_up_on_a_silent_one_is_not_blamed) {
    watch w;
    start_watch(&w);
    for (int ticks = 0; !zc_fault_raised(&w.fault); ticks++) {
        w.actor->handle(w.actor, ZC_MESSAGE(HEARTBEAT, ZC_TO_SUPERVISOR, 3));
        if (ticks == 39)
            w.actor->handle(w.actor, ZC_MESSAGE(MOURN, ZC_TO_SUPERVISOR, 0));
        w.actor->handle(w.actor, take(&posts[0].later));
    }
    assert_mentions(w.fault.sentence, "has been silent");
    end_watch(&w);
}

TEST(an_exit_is_a_fault_unless_a_goodbye_came) {
    watch w;
    start_watch(&w);
    w.actor->handle(w.actor, ZC_MESSAGE(GOODBYE, ZC_TO_SUPERVISOR, 3));
    w.actor->handle(w.actor, ZC_MESSAGE(MOURN, ZC_TO_SUPERVISOR, 0));
    assert_false(zc_fault_raised(&w.fault));
    assert_false(w.actor->handle(w.actor, ZC_MESSAGE(VERDICT, ZC_TO_SUPERVISOR, ZC_OK)));
    w.actor->handle(w.actor, ZC_MESSAGE(MOURN, ZC_TO_SUPERVISOR, 1));
    assert_mentions(w.fault.sentence, "ended without leaving");
    end_watch(&w);
}

TEST(the_roll_tells_another_version_from_a_stranger) {
    zc_card first = {"1.0", .world_size = 4, .local_size = 2, .has_gpu = true}, card = first;
    zc_message hello = {ZC_MSG_HELLO, .arg = {1}, (const char *)&card, sizeof card - 8};
    zc_roll roll;
    assert_ok(zc_roll_open(&roll, &first));
    snprintf(card.version, sizeof card.version, "0.9");
    assert_int_equal(zc_roll_admit(&roll, &hello, &(int){0}), ZC_ERR_INPUT);
    assert_mentions(zc_last_error(), "rank 1 has Zerocast 0.9, and rank 0 has 1.0");
    hello.size = sizeof card;
    card = first;
    card.rank = card.local_rank = 1;
    card.secret = 1;
    assert_int_equal(zc_roll_admit(&roll, &hello, &(int){0}), ZC_ERR_PEER);
    card.secret = 0;
    assert_ok(zc_roll_admit(&roll, &hello, &(int){0}));
    assert_int_equal(roll.present, 2);
    free(roll.cards);
}

TEST(the_roll_finds_the_nodes_and_who_shares_their_cores) {
    /* On the first node each rank is pinned to cores of its own, and on the second each has a quota of its own. */
    zc_card cards[] = {
        {.node = 9, .mask = 1}, {.node = 9, .mask = 2}, {.node = 3, .quota = 1}, {.node = 3, .quota = 2}};
    zc_roll roll;
    for (int rank = 0; rank < 4; rank++) {
        cards[rank].rank = rank;
        cards[rank].world_size = 4;
        zc_message hello = {ZC_MSG_HELLO, .bytes = (const char *)&cards[rank], sizeof cards[rank]};
        for (int repeat = 0; rank && repeat < 2; repeat++)
            assert_ok(zc_roll_admit(&roll, &hello, &(int){0}));
        assert_ok(rank ? ZC_OK : zc_roll_open(&roll, cards));
    }
    assert_int_equal(roll.present, 4);
    assert_ok(zc_roll_close(&roll));
    for (int rank = 0; rank < 4; rank++) {
        zc_welcome its;
        zc_roll_welcome(&roll, rank, &its);
        assert_true(its.node_size == 2 && its.local_size == 2 && its.local_rank == rank % 2);
        zc_cores cores = rank < 2 ? (zc_cores){8, INFINITY} : (zc_cores){64, 6.5};
        assert_int_equal(zc_cores_share(&cores, its.mask_sharers, its.quota_sharers), rank < 2 ? 8 : 6);
    }
    free(roll.cards);
}

SUITE(T(the_roll_finds_the_nodes_and_who_shares_their_cores), T(timing_never_chooses_the_order_of_collectives),
      T(the_sequencer_drops_votes_that_cannot_be), T(the_supervisor_names_a_silent_neighbour_and_spreads_the_verdict),
      T(an_exit_is_a_fault_unless_a_goodbye_came), T(a_neighbour_that_gave_up_on_a_silent_one_is_not_blamed),
      T(the_roll_tells_another_version_from_a_stranger))
