/* simulation RANKS SEED LOSS_SHARE: the real membership, supervisors, monitors and sequencers of a whole job, in one
 * thread, on a simulated clock and network. It joins, votes, and then loses a process or a node. It prints JSON.
 *
 * The network is TCP's: a trip takes 1 ms, and one that is lost is made again 200 ms later, ahead of what follows it on
 * that link. A connection takes 8 trips with its handshakes. Each message handled or sent costs its rank 20 us. */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "actors/monitor/monitor.h"
#include "actors/sequencer/sequencer.h"
#include "actors/supervisor/supervisor.h"
#include "base/numbers.h"

#define TRIP_S 0.001
#define RESEND_S 0.2
#define HANDLING_S 20e-6
#define QUIET_S 3.0
enum { CONNECTION_TRIPS = 8, NODE_SIZE = 8, VOTES = 10 };

typedef struct event {
    double time;
    uint64_t number;
    int rank;
    zc_message *message;
} event;

typedef struct rank {
    zc_post post;
    zc_comm comm;
    zc_fault fault;
    zc_gauges gauges;
    zc_actor *actors[ZC_TO_MONITOR + 1];
    double now, link_free_at[ZC_MESHES][ZC_MAX_LINKS], joined_at, voted_at, verdict_at;
    uint64_t messages;
    int turns;
    bool is_dead;
} rank;

static struct {
    rank *ranks;
    int count;
    event *heap;
    size_t size, room;
    uint64_t random, events;
    double loss_share;
    zc_membership membership;
} world;

static void check(bool holds, const char *what) {
    if (!holds) {
        fprintf(stderr, "simulation: %s\n", what);
        exit(1);
    }
}

static bool is_earlier(const event *a, const event *b) {
    return a->time < b->time || (a->time == b->time && a->number < b->number);
}

static void schedule(double time, int to, const zc_message *message) {
    event item = {time, world.events++, to, malloc(sizeof *message + message->size)};
    if (world.size == world.room)
        world.heap = realloc(world.heap, (world.room = 2 * world.room + 1) * sizeof item);
    if (!item.message || !world.heap)
        abort();
    *item.message = *message;
    item.message->bytes = message->size ? memcpy(item.message + 1, message->bytes, message->size) : "";
    size_t at = world.size++;
    for (; at && is_earlier(&item, &world.heap[(at - 1) / 2]); at = (at - 1) / 2)
        world.heap[at] = world.heap[(at - 1) / 2];
    world.heap[at] = item;
}

static event take_earliest(void) {
    event first = world.heap[0], last = world.heap[--world.size];
    size_t at = 0;
    for (size_t child; (child = 2 * at + 1) < world.size; at = child) {
        child += child + 1 < world.size && is_earlier(&world.heap[child + 1], &world.heap[child]);
        if (!is_earlier(&world.heap[child], &last))
            break;
        world.heap[at] = world.heap[child];
    }
    world.heap[at] = last;
    world.heap[world.size].message = NULL;
    return first;
}

static double draw(void) {
    world.random = zc_mix(world.random, 0);
    return (double)(world.random >> 11) * 0x1p-53;
}

static double travel(int trips) {
    double seconds = trips * TRIP_S;
    for (int trip = 0; trip < trips; trip++)
        for (int tries = 0; draw() < world.loss_share; tries++)
            seconds += ldexp(RESEND_S, tries);
    return seconds;
}

static void count_message(rank *me) {
    me->now += HANDLING_S;
    me->messages++;
}

static void after(zc_post *post, double seconds, const zc_message *message) {
    schedule(((rank *)post)->now + seconds, ((rank *)post)->comm.rank, message);
}

static void send_locally(zc_post *post, const zc_message *message) {
    after(post, 0, message);
}

static void send_peer(zc_post *post, int link, const zc_message *message) {
    rank *me = (rank *)post;
    double *free_at = &me->link_free_at[message->to == ZC_TO_SEQUENCER][link];
    count_message(me);
    *free_at = fmax(*free_at, me->now + travel(1));
    schedule(*free_at, (me->comm.rank + (1 << link)) % world.count, message);
}

static void ignore_descriptor(zc_post *post, int fd, const zc_message *message) {
    (void)post, (void)fd, (void)message;
}

static void propose(rank *me, zc_task task) {
    static zc_request nothing;
    send_locally(&me->post, ZC_PROPOSAL(task, 0, ZC_TO_SEQUENCER, .payload = &nothing));
}

static void start_cast(rank *me, const zc_welcome *welcome) {
    zc_supervisor_options options = {me->comm.rank, world.count, welcome, -1, 10, &me->fault, &me->gauges};
    check(!zc_supervisor_new(&options, &me->actors[ZC_TO_SUPERVISOR]) &&
              !zc_monitor_new(world.count, &me->gauges, NULL, &me->actors[ZC_TO_MONITOR]) &&
              !zc_sequencer_new(&(zc_sequencer_options){&me->comm, .fault = &me->fault, &me->gauges},
                                &me->actors[ZC_TO_SEQUENCER]),
          zc_last_error());
    for (int address = ZC_TO_SEQUENCER; address <= ZC_TO_MONITOR; address++)
        me->actors[address]->post = &me->post;
    for (int i = 0; i < ZC_MESHES * zc_link_count(world.count); i++)
        me->link_free_at[i % ZC_MESHES][i / ZC_MESHES] = me->now + travel(CONNECTION_TRIPS);
    send_locally(&me->post, ZC_MESSAGE(START, ZC_TO_SUPERVISOR, 0));
    propose(me, ZC_TASK_JOIN);
}

static void hear_hello(rank *first, const zc_message *hello) {
    check(zc_membership_admit(&world.membership, hello, &(int){0}) == ZC_OK, zc_last_error());
    check(world.membership.present < world.count || zc_membership_close(&world.membership) == ZC_OK, zc_last_error());
    for (int to = world.count - 1; world.membership.present == world.count && to >= 0; to--) {
        zc_welcome welcome = {{{0}}};
        zc_membership_welcome(&world.membership, to, &welcome);
        count_message(first);
        schedule(first->now + travel(to > 0), to,
                 &(zc_message){ZC_MSG_WELCOME, .bytes = (char *)&welcome, sizeof welcome});
    }
}

static void take_turn(rank *me) {
    if (!me->turns++) {
        me->joined_at = me->now;
        send_locally(&me->post, ZC_MESSAGE(START, ZC_TO_MONITOR, 0));
    }
    me->voted_at = me->now;
    if (me->turns <= VOTES)
        propose(me, ZC_TASK_BARRIER);
}

static void deliver(rank *me, double time, const zc_message *message) {
    zc_actor *actor = message->to <= ZC_TO_MONITOR ? me->actors[message->to] : NULL;
    if (!actor && message->to != ZC_TO_CALLER && message->to != ZC_TO_LOOP) {
        schedule(time + TRIP_S, me->comm.rank, message); /* it waits in the inbox */
        return;
    }
    me->now = fmax(me->now, time);
    count_message(me);
    if (actor)
        check(actor->handle(actor, message), "an actor dropped a message");
    else if (message->type == ZC_MSG_HELLO)
        hear_hello(me, message);
    else if (message->type == ZC_MSG_WELCOME)
        start_cast(me, (const zc_welcome *)message->bytes);
    else
        take_turn(me);
    if (zc_fault_raised(&me->fault) && me->verdict_at == 0) {
        me->verdict_at = me->now;
        send_locally(&me->post, ZC_MESSAGE(FAULT, ZC_TO_SUPERVISOR, 0));
    }
}

static void run_until(double end) {
    while (world.size && world.heap[0].time < end) {
        event next = take_earliest();
        if (!world.ranks[next.rank].is_dead)
            deliver(&world.ranks[next.rank], next.time, next.message);
        free(next.message);
    }
}

static void arrive(int number) {
    rank *me = &world.ranks[number];
    zc_rank_info info = {"simulated",
                         .rank = number,
                         world.count,
                         number % NODE_SIZE,
                         NODE_SIZE,
                         .has_gpu = true,
                         .node = (uint64_t)(number / NODE_SIZE)};
    snprintf(info.host, sizeof info.host, "n%d", number / NODE_SIZE);
    me->post = (zc_post){send_locally, send_peer, after, NULL, ignore_descriptor};
    me->comm = (zc_comm){.rank = number, .size = world.count};
    me->fault.event_fd = -1;
    zc_gauges_init(&me->gauges, number);
    if (number)
        schedule(travel(CONNECTION_TRIPS + 1), 0, &(zc_message){ZC_MSG_HELLO, .bytes = (char *)&info, sizeof info});
    else
        check(zc_membership_open(&world.membership, &info) == ZC_OK, zc_last_error());
}

/* Over the living ranks, of a time in their struct; infinite if one has none. */
static double latest(size_t member) {
    double time = 0;
    for (const rank *its = world.ranks; its < world.ranks + world.count; its++) {
        double own = *(const double *)((const char *)its + member);
        time = its->is_dead ? time : fmax(time, own > 0 ? own : INFINITY);
    }
    return time;
}

/* A process's connections close. A node that loses power just falls silent. */
static void crash(double now, int victim, bool whole_node) {
    for (int i = 0; i < world.count; i++)
        world.ranks[i].is_dead = whole_node ? i / NODE_SIZE == victim / NODE_SIZE : i == victim;
    for (int link = 0; !whole_node && link < zc_link_count(world.count); link++)
        schedule(now + travel(1), (victim + world.count - (1 << link)) % world.count,
                 ZC_MESSAGE(CLOSED, ZC_TO_SUPERVISOR, link));
}

static double busiest_rate(double from, double seconds) {
    uint64_t most = 0;
    for (int i = 0; i < world.count; i++)
        world.ranks[i].messages = 0;
    run_until(from + seconds);
    for (int i = 0; i < world.count; i++)
        most = zc_max(most, world.ranks[i].messages);
    return (double)most / seconds;
}

static void check_verdicts(int victim, bool whole_node) {
    char words[64];
    snprintf(words, sizeof words, whole_node ? "on node n%d) has been silent" : "rank %d (process",
             whole_node ? victim / NODE_SIZE : victim);
    for (const rank *its = world.ranks; its < world.ranks + world.count; its++)
        check(its->is_dead || strstr(its->fault.sentence, words), "a rank has no verdict, or a wrong one");
}

int main(int argc, char **argv) {
    check(argc == 4, "give RANKS SEED LOSS_SHARE; an odd seed loses a whole node");
    world.count = (int)strtol(argv[1], NULL, 10);
    world.random = strtoull(argv[2], NULL, 10);
    world.loss_share = strtod(argv[3], NULL);
    bool whole_node = world.random % 2;
    check(world.count > NODE_SIZE && world.count <= ZC_MAX_RANKS && world.loss_share < 0.2,
          "it takes 9 to 65536 ranks, and a loss below 0.2");
    world.ranks = calloc((size_t)world.count, sizeof *world.ranks);
    check(world.ranks, "out of memory");
    for (int number = 0; number < world.count; number++)
        arrive(number);

    double now = 0;
    for (int waiting = 0; waiting<world.count; waiting += world.ranks[waiting].turns> VOTES) {
        check(now < 600 && !zc_fault_raised(&world.ranks[waiting].fault), "the job did not start");
        run_until(now += world.ranks[waiting].turns > VOTES ? 0 : RESEND_S);
    }
    double joined = latest(offsetof(rank, joined_at)), voted = latest(offsetof(rank, voted_at)),
           rate = busiest_rate(now, QUIET_S);
    int victim = world.random % 5 ? (int)(draw() * world.count) : 0;
    crash(now += QUIET_S, victim, whole_node);
    run_until(now + 15);
    check_verdicts(victim, whole_node);
    printf("{\"join_s\": %.4f, \"vote_s\": %.4f, \"messages_per_s\": %.0f, \"verdict_s\": %.4f}\n", joined,
           (voted - joined) / VOTES, rate, latest(offsetof(rank, verdict_at)) - now);
    return 0;
}
