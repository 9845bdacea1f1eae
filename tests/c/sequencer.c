/* A job of sequencers alone. Each has a scripted caller, and a seed decides the timing of everything. */
#include "actors/sequencer/sequencer.h"

#include "plan/plan.h"
#include "tests/support/post.h"

enum { RANKS = 6, UNITS = 4, MOST_CALLS = 2048, MOST_TURNS = RANKS * MOST_CALLS, ACTOR = ZC_ADDRESS_STRIDE };

typedef struct call {
    zc_task task;
    int index;
    bool awaits; /* its caller goes on only once all ranks have issued it, as one that reads a result does */
    zc_request request;
    zc_event place;
} call;

typedef struct rank {
    fake_post post;
    zc_actor *actor;
    zc_comm comm;
    zc_gauges gauges;
    call calls[MOST_CALLS];
    int call_count, proposed, served;
    uint64_t turns[MOST_TURNS];
    int turn_count, awaited_turns;
    int on_mesh;          /* collectives that it has issued in its pair */
    uint64_t mesh_places; /* a digest of the turns that came before each */
} rank;

static rank ranks[RANKS];
static uint8_t contributors[MOST_TURNS]; /* to each turn, a bit for each rank */

typedef struct script {
    int ranks, steps;
    uint64_t seed;
    uint64_t rarity; /* one call in so many goes astray; 0 is none */
    bool has_own_collectives;
    bool has_pairs; /* which are tensor groups, and so go astray together */
} script;

static void add_call(rank *me, zc_task task, int index, bool awaits) {
    call *its = &me->calls[me->call_count++];
    *its = (call){task, index, awaits};
    its->request.place = task == ZC_TASK_OWN || task == ZC_TASK_GROUP ? &its->place : NULL;
    its->request.end = task == ZC_TASK_MESH ? &its->place : NULL;
    its->request.signature = 1;
    its->request.group =
        task == ZC_TASK_GROUP || task == ZC_TASK_MESH ? zc_group_name(zc_mix(0, (uint64_t)index), 2) : 0;
}

static void write_calls(const script *job, int number) {
    rank *me = &ranks[number];
    uint64_t own = zc_mix(job->seed, (uint64_t)(number >> job->has_pairs) + 1), common = job->seed;
    for (int step = 0; step < job->steps; step++) {
        for (int at = 0; at < 3 * UNITS; at++) {
            zc_task task = at < UNITS || at % 2 == UNITS % 2 ? ZC_TASK_GATHER : ZC_TASK_REDUCE;
            int unit = at < UNITS ? at : (3 * UNITS - 1 - at) / 2;
            uint64_t stray = job->rarity && !draw_below(&own, job->rarity) ? 1 + draw_below(&own, 3) : 0;
            for (uint64_t times = stray == 1 ? 0 : stray == 2 ? 2 : 1; times; times--) {
                add_call(me, task, stray == 3 ? (int)draw_below(&own, UNITS) : unit, !draw_below(&own, 3));
                if (job->has_pairs && task == ZC_TASK_GATHER)
                    add_call(me, ZC_TASK_MESH, RANKS + number / 2, true);
            }
            uint64_t collective = job->has_own_collectives ? draw_below(&common, 24) : UINT64_MAX;
            if (collective == 0)
                add_call(me, ZC_TASK_OWN, 0, true);
            if (collective == 1 && (number ^ 1) < job->ranks)
                add_call(me, ZC_TASK_GROUP, number / 2, true);
        }
        add_call(me, ZC_TASK_STEP, 0, true);
    }
}

static void give(const rank *me, const zc_message *message) {
    assert_true(me->actor->handle(me->actor, message));
}

static bool is_waiting(const script *job, const rank *me) {
    for (int other = 0; other < job->ranks; other++)
        if (ranks[other].turn_count < me->awaited_turns)
            return true;
    if (job->has_pairs && ranks[(me - ranks) ^ 1].on_mesh < me->on_mesh)
        return true;
    return me->served < me->proposed && me->calls[me->proposed - 1].awaits;
}

static bool propose_next(const script *job, rank *me) {
    if (me->proposed == me->call_count || is_waiting(job, me))
        return false;
    call *its = &me->calls[me->proposed++];
    bool is_callers = its->task >= ZC_TASK_GROUP;
    int index = its->task == ZC_TASK_MESH ? zc_mesh_index(ZC_AXIS_TENSOR, (zc_axis){2, 1})
                : is_callers              ? 0
                                          : its->index;
    give(me,
         ZC_PROPOSAL(its->task, index, is_callers ? ZC_TO_SEQUENCER : ACTOR, .priority = (uint64_t)(UNITS - its->index),
                     .payload = is_callers ? (void *)&its->request : its));
    return true;
}

static bool answer(rank *me) {
    const zc_message *message = take(&me->post.local);
    if (!message)
        return false;
    if (message->type == ZC_MSG_DONE) {
        if (me->calls[me->served].task == ZC_TASK_MESH)
            me->mesh_places = zc_mix(zc_mix(me->mesh_places, (uint64_t)me->on_mesh++), (uint64_t)me->turn_count);
        if (me->calls[me->served++].request.place)
            give(me, ZC_MESSAGE(RESUME, ZC_TO_SEQUENCER, {0}));
        return true;
    }
    me->turns[me->turn_count++] = (uint64_t)message->turn.task << ZC_TASK_SHIFT | (uint64_t)message->turn.index;
    if (message->turn.is_mine) {
        const call *its = &me->calls[me->served++];
        assert_true(message->turn.payload == its && message->turn.task == (int)its->task &&
                    message->turn.index == its->index);
        contributors[me->turn_count - 1] |= 1 << (me - ranks);
        me->awaited_turns = its->awaits ? me->turn_count : me->awaited_turns;
    }
    give(me, ZC_MESSAGE(TURN_OVER, ZC_TO_SEQUENCER, 0));
    return true;
}

enum { MOVES = 5 };

static bool move(const script *job, int number, int kind) {
    rank *me = &ranks[number];
    if (kind < 2)
        return kind ? answer(me) : propose_next(job, me);
    const zc_message *message = take(&me->post.links[kind - 2]);
    if (message)
        give(&ranks[(number + (1 << (kind - 2))) % job->ranks], message);
    return message;
}

/* For a while, some kinds of move on some ranks are slow. It ends when no move is left. */
static void run_callers(const script *job, uint64_t timing) {
    int choices = job->ranks * MOVES;
    for (uint64_t slow = 0, moved = 1, count = 0; moved; count++) {
        slow = count % 300 ? slow : timing & zc_mix(timing, 1);
        int first = (int)draw_below(&timing, (uint64_t)choices);
        moved = false;
        for (int i = 0; i < 2 * choices && !moved; i++) {
            int choice = (first + i) % choices;
            moved = (i >= choices || !(slow >> choice & 1)) && move(job, choice / MOVES, choice % MOVES);
        }
    }
}

/* A digest of all that decides the sums: the order of the reductions, and who gave to each. */
static uint64_t run(const script *job, uint64_t timing) {
    zc_fault fault;
    assert_ok(zc_fault_open(&fault));
    memset(contributors, 0, sizeof contributors);
    for (int number = 0; number < job->ranks; number++) {
        rank *me = &ranks[number];
        me->comm = (zc_comm){.rank = number, .size = job->ranks};
        me->gauges.votes = me->mesh_places = 0;
        me->on_mesh = 0;
        me->call_count = me->proposed = me->served = me->turn_count = me->awaited_turns = 0;
        assert_ok(zc_sequencer_new(&(zc_sequencer_options){&me->comm, .fault = &fault, &me->gauges}, &me->actor));
        plug_in(me->actor, &me->post);
        write_calls(job, number);
    }
    run_callers(job, timing);
    assert_ok(zc_fault_check(&fault));
    for (const rank *me = ranks; me < ranks + job->ranks; me++) {
        if (me->served != me->call_count)
            FAIL("script %d under timing %d hangs at call %d of rank %d", (int)job->seed, (int)timing, me->served,
                 (int)(me - ranks));
        assert_int_equal(me->turn_count, ranks[0].turn_count);
        assert_memory_equal(me->turns, ranks[0].turns, (size_t)me->turn_count * sizeof me->turns[0]);
        assert_true(!job->has_pairs || me->mesh_places == ranks[(me - ranks) ^ 1].mesh_places);
        me->actor->destroy(me->actor);
    }
    zc_fault_close(&fault);
    uint64_t digest = 0;
    for (int i = 0; i < ranks[0].turn_count; i++)
        if (zc_task_of(ranks[0].turns[i]) == ZC_TASK_REDUCE)
            digest = zc_mix(zc_mix(digest, ranks[0].turns[i]), contributors[i]);
    return digest;
}

static void check_scripts(bool has_own_collectives, bool has_pairs) {
    for (uint64_t seed = 0; seed < 300; seed += (uint64_t)sweep_stride()) {
        script job = {1 + (int)(seed % RANKS), 24,       seed, (uint64_t[]){0, 4, 40, 150, 400, 1000, 60}[seed % 7],
                      has_own_collectives,     has_pairs};
        job.ranks += has_pairs && job.ranks % 2;
        uint64_t first = run(&job, 0);
        for (uint64_t timing = 1; timing < 4; timing++)
            if (run(&job, timing) != first)
                FAIL("script %d adds in another order under timing %d", (int)seed, (int)timing);
    }
}

TEST(timing_never_chooses_the_order_of_reductions) {
    check_scripts(false, false);
}

TEST(callers_own_collectives_may_come_anywhere) {
    check_scripts(true, false);
}

TEST(a_groups_collectives_have_one_place_whatever_other_groups_do) {
    check_scripts(false, true);
    check_scripts(true, true);
}

static uint64_t count_votes(int steps) {
    run(&(script){RANKS, steps}, 0);
    return ranks[0].gauges.votes;
}

TEST(a_steady_step_takes_one_vote) {
    assert_int_equal(count_votes(100) - count_votes(3), 97);
}

TEST(the_sequencer_drops_votes_that_cannot_be) {
    zc_actor *actor;
    zc_fault fault;
    zc_comm comm = {.size = 2};
    assert_ok(zc_fault_open(&fault));
    assert_ok(zc_sequencer_new(&(zc_sequencer_options){&comm, .fault = &fault, &ranks->gauges}, &actor));
    plug_in(actor, &ranks->post);
    assert_false(actor->handle(actor, ZC_MESSAGE(VOTE, ZC_TO_SEQUENCER, .vote = 2)));
    assert_false(actor->handle(actor, ZC_MESSAGE(VOTE, ZC_TO_SEQUENCER, .round = 1)));
    assert_false(actor->handle(actor, ZC_MESSAGE(VOTE, ZC_TO_SEQUENCER, .least.subject = UINT64_MAX)));
    assert_false(actor->handle(actor, ZC_MESSAGE(HALT, ZC_TO_SEQUENCER, .vote = 2)));
    assert_false(actor->handle(actor, ZC_MESSAGE(PATH, ZC_TO_SEQUENCER, .subject = 7)));
    assert_false(actor->handle(actor, ZC_MESSAGE(HEARTBEAT, ZC_TO_SEQUENCER, 1)));
    assert_true(actor->handle(actor, ZC_MESSAGE(VOTE, ZC_TO_SEQUENCER, .vote = 1)));
    actor->destroy(actor);
    zc_fault_close(&fault);
}

SUITE(T(timing_never_chooses_the_order_of_reductions), T(callers_own_collectives_may_come_anywhere),
      T(a_groups_collectives_have_one_place_whatever_other_groups_do), T(a_steady_step_takes_one_vote),
      T(the_sequencer_drops_votes_that_cannot_be))
