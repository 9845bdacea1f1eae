/* The supervisor and membership, alone. */
#include "actors/supervisor/supervisor.h"

#include <math.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/machine.h"
#include "tests/support/post.h"

static fake_post post;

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
    plug_in(w->actor, &post);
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
        w.actor->handle(w.actor, take(&post.later));
    }
    assert_in_range(ticks, 90, 93);
    const zc_message *notice = take(&post.local);
    assert_null(notice); /* rank 3, the nearer neighbour of rank 2, speaks */
    assert_mentions(w.fault.sentence, "rank 2 (process");
    assert_false(w.actor->handle(w.actor, ZC_MESSAGE(HEARTBEAT, ZC_TO_SUPERVISOR, 1)));
    w.actor->handle(w.actor, ZC_MESSAGE(FAULT, ZC_TO_SUPERVISOR, 0));
    for (int link = 0; link < 2; link++) {
        const zc_message *last = &post.links[link].messages[(post.links[link].count - 1) % TRAY_CAPACITY];
        assert_true(last->type == ZC_MSG_VERDICT && last->verdict.status == ZC_ERR_PEER &&
                    !memcmp(last->bytes, w.fault.sentence, last->size));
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
        w.actor->handle(w.actor, take(&post.later));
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

TEST(a_collective_that_never_ends_is_asked_about_though_the_caller_is_in_no_call) {
    watch w;
    start_watch(&w);
    w.gauges.op_timeout_s = 600;
    zc_gauges_note_collective(&w.gauges, ZC_GATHERS, "h.3");
    int ticks = 0;
    for (const zc_message *sent = NULL; !sent || sent->type != ZC_MSG_INQUIRY; ticks++) {
        assert_true(ticks < 100);
        w.actor->handle(w.actor, ZC_MESSAGE(HEARTBEAT, ZC_TO_SUPERVISOR, 3));
        w.actor->handle(w.actor, ZC_MESSAGE(HEARTBEAT, ZC_TO_SUPERVISOR, 2));
        w.actor->handle(w.actor, take(&post.later));
        while ((sent = take(&post.links[0])) && sent->type != ZC_MSG_INQUIRY) {
        }
    }
    assert_in_range(ticks, 39, 42);
    end_watch(&w);
}

TEST(membership_tells_another_version_from_a_stranger) {
    zc_rank_info first = {"1.0", .world_size = 4, .local_size = 2, .has_gpu = true}, info = first;
    zc_message hello = {ZC_MSG_HELLO, .hello = {1}, (const char *)&info, sizeof info - 8};
    zc_membership membership;
    assert_ok(zc_membership_open(&membership, &first));
    snprintf(info.version, sizeof info.version, "0.9");
    assert_int_equal(zc_membership_admit(&membership, &hello, &(int){0}), ZC_ERR_INPUT);
    assert_mentions(zc_last_error(), "rank 1 has Zerocast 0.9, and rank 0 has 1.0");
    hello.size = sizeof info;
    info = first;
    info.rank = info.local_rank = 1;
    info.secret = 1;
    assert_int_equal(zc_membership_admit(&membership, &hello, &(int){0}), ZC_ERR_PEER);
    info.secret = 0;
    assert_ok(zc_membership_admit(&membership, &hello, &(int){0}));
    assert_int_equal(membership.present, 2);
    free(membership.infos);
}

TEST(membership_finds_the_nodes_and_who_shares_their_cores) {
    /* On the first node each rank is pinned to cores of its own, and on the second each has a quota of its own. */
    zc_rank_info infos[] = {
        {.node = 9, .mask = 1}, {.node = 9, .mask = 2}, {.node = 3, .quota = 1}, {.node = 3, .quota = 2}};
    zc_membership membership;
    for (int rank = 0; rank < 4; rank++) {
        infos[rank].rank = rank;
        infos[rank].world_size = 4;
        zc_message hello = {ZC_MSG_HELLO, .bytes = (const char *)&infos[rank], sizeof infos[rank]};
        for (int repeat = 0; rank && repeat < 2; repeat++)
            assert_ok(zc_membership_admit(&membership, &hello, &(int){0}));
        assert_ok(rank ? ZC_OK : zc_membership_open(&membership, infos));
    }
    assert_int_equal(membership.present, 4);
    assert_ok(zc_membership_close(&membership));
    for (int rank = 0; rank < 4; rank++) {
        zc_welcome its;
        zc_membership_welcome(&membership, rank, &its);
        assert_true(its.node_size == 2 && its.local_size == 2 && its.local_rank == rank % 2);
        zc_cores cores = rank < 2 ? (zc_cores){8, INFINITY} : (zc_cores){64, 6.5};
        assert_int_equal(zc_cores_share(&cores, its.ranks_on_mask, its.ranks_on_quota), rank < 2 ? 8 : 6);
    }
    free(membership.infos);
}

SUITE(T(membership_finds_the_nodes_and_who_shares_their_cores),
      T(the_supervisor_names_a_silent_neighbour_and_spreads_the_verdict), T(an_exit_is_a_fault_unless_a_goodbye_came),
      T(a_collective_that_never_ends_is_asked_about_though_the_caller_is_in_no_call),
      T(a_neighbour_that_gave_up_on_a_silent_one_is_not_blamed), T(membership_tells_another_version_from_a_stranger))
