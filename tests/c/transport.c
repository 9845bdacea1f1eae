/* Collectives, sends and receives, and control messages. */
#include <pthread.h>
#include <stdlib.h>
#include <sys/resource.h>
#include <unistd.h>
#include <zmq.h>

#include "base/dtype.h"
#include "engine/world/world.h"
#include "tests/fuzz/checks.h"
#include "tests/support/job.h"
#include "tests/support/suite.h"
#include "transport/listener.h"

enum { RANKS = 4, LONG_COUNT = 2100 * ZC_BLOCK /* takes several pieces when staged */ };

static float value_of(int rank, size_t index) {
    return (float)(zc_mix((uint64_t)rank, index) % 32);
}

static void finish(const test_rank *me) {
    zc_stream_drain(me->world->streams.collectives);
    OK(zc_fault_check(&me->world->fault));
}

static float expected_at(const zc_collective *op, int position, size_t index) {
    const int *members = op->group.members;
    size_t part = index / op->count, own = (size_t)position * op->count + index % op->count;
    if (op->kind == ZC_BROADCAST)
        return value_of(members[op->root], index);
    if (op->kind == ZC_ALL_GATHER || op->kind == ZC_ALL_TO_ALL)
        return value_of(members[part], op->kind == ZC_ALL_GATHER ? index % op->count : own);
    float total = 0;
    for (int i = 0; i < op->group.count; i++)
        total += value_of(members[i], op->kind == ZC_ALL_REDUCE ? index : own);
    return total;
}

static void check_collective(const test_rank *me, zc_collective op, int position, void *send) {
    size_t members = (size_t)op.group.count;
    size_t sent = op.kind == ZC_REDUCE_SCATTER || op.kind == ZC_ALL_TO_ALL ? members * op.count : op.count;
    size_t received = op.kind == ZC_ALL_GATHER || op.kind == ZC_ALL_TO_ALL ? members * op.count : op.count;
    for (size_t i = 0; i < sent; i++)
        zc_store(send, op.dtype, i, value_of(me->rank, i));
    op.send = send;
    me->world->comm->run(me->world->comm, me->world->streams.collectives, &op, 1);
    finish(me);
    for (size_t i = 0; i < received; i += 1 + i % 61)
        EXPECT(zc_load(op.receive, op.kind == ZC_REDUCE_SCATTER ? ZC_F32 : op.dtype, i) ==
               expected_at(&op, position, i));
}

static void runs_collectives(test_rank *me) {
    static const int groups[][RANKS + 1] = {{4, 0, 1, 2, 3}, {2, 3, 1}, {2, 0, 2}, {3, 2, 0, 3}, {1, 1}};
    static float private_send[RANKS][RANKS * LONG_COUNT], receive[RANKS][RANKS * LONG_COUNT],
        scratch[RANKS][RANKS * LONG_COUNT];
    zc_reservation shared = {.bytes = sizeof private_send[0],
                             .memory = me->world->comm->one_memory ? NULL : private_send[me->rank]};
    if (me->world->comm->one_memory)
        me->world->comm->reserve(me->world->comm, me->world->streams.collectives, &shared);
    finish(me);
    EXPECT(shared.memory);
    uint64_t seed = 1;
    for (size_t g = 0; g < ZC_COUNT_OF(groups); g++) {
        zc_ranks group = {groups[g] + 1, groups[g][0]};
        for (int round = 0; round < 3 * ZC_ALL_TO_ALL; round++) {
            zc_collective op = {.kind = (zc_collective_kind)(ZC_BROADCAST + round / 3),
                                .group = group,
                                .receive = receive[me->rank],
                                .count = round % 3 ? ZC_BLOCK : LONG_COUNT,
                                .dtype = (zc_dtype)draw_below(&seed, 3),
                                .root = (int)draw_below(&seed, (uint64_t)group.count),
                                .scratch = scratch[me->rank]};
            uint64_t in_place = draw_below(&seed, 2) ? UINT64_MAX : seed >> 8;
            for (int position = 0;
                 (op.kind != ZC_REDUCE_SCATTER || me->world->node_size == RANKS) && position < group.count; position++)
                if (group.members[position] == me->rank)
                    check_collective(me, op, position,
                                     in_place >> me->rank & 1 ? shared.memory : private_send[me->rank]);
        }
    }
    me->world->comm->run(me->world->comm, me->world->streams.collectives, &(zc_collective){.kind = ZC_BARRIER}, 1);
    finish(me);
}

TEST(every_collective_works_on_any_group_from_any_memory) {
    run_job(RANKS, runs_collectives, NULL);
}

TEST(every_collective_works_between_nodes) {
    run_job_on_nodes(RANKS, 2, runs_collectives, NULL);
    run_job_on_nodes(RANKS, 1, runs_collectives, NULL);
}

static void broadcasts_from_each(test_rank *me) {
    for (int root = 0; root < me->ranks; root++) {
        int value = me->rank;
        OK(zc_broadcast(me->world, &value, sizeof value, root));
        EXPECT(value == root);
    }
}

TEST(a_broadcast_reaches_any_number_of_nodes_from_any_root) {
    run_job_on_nodes(6, 2, broadcasts_from_each, NULL);
    run_job_on_nodes(5, 1, broadcasts_from_each, NULL);
}

/* Values of many magnitudes, whose sum shows its order. The longest takes two pieces between nodes. */
static void digests_all_reduces(test_rank *me) {
    static const size_t counts[] = {1, 3 * ZC_BLOCK + 5, 4200 * ZC_BLOCK + 1};
    static double values[RANKS][4200 * ZC_BLOCK + 1];
    uint64_t seed = (uint64_t)me->rank + 1, *digest = (uint64_t *)me->context + me->rank;
    for (int round = 0; round < 13; round++) {
        size_t count = counts[round == 12 ? 2 : round % 2];
        zc_dtype dtype = (zc_dtype[]){ZC_F32, ZC_BF16}[round / 2 % 2];
        for (size_t i = 0; i < count; i++)
            zc_store(values[me->rank], dtype, i, 1.0F / (float)(1 + draw_below(&seed, 1000)));
        OK(zc_all_reduce(me->world, values[me->rank], count, dtype, (zc_reduce_op)(round / 4 % 3)));
        for (size_t i = 0; i < count; i++)
            *digest = zc_mix(*digest, zc_double_bits(zc_load(values[me->rank], dtype, i)));
    }
}

TEST(an_all_reduce_has_the_same_bits_on_any_nodes) {
    uint64_t digests[3][RANKS] = {{0}};
    for (int layout = 0; layout < 3; layout++) {
        run_job_on_nodes(RANKS, RANKS >> layout, digests_all_reduces, digests[layout]);
        for (int rank = 0; rank < RANKS; rank++)
            assert_int_equal(digests[layout][rank], digests[0][0]);
    }
}

static void reduces_in_place(test_rank *me) {
    static const size_t counts[] = {16383, 16384, 16385, 131072 + 1, 131072 + 300};
    static int64_t values[RANKS][131072 + 301];
    int64_t *mine = values[me->rank];
    for (size_t round = 0; round < ZC_COUNT_OF(counts); round++) {
        size_t count = counts[round];
        for (size_t i = 0; i <= count; i++)
            mine[i] = (int64_t)i << 8 * me->rank;
        OK(zc_all_reduce(me->world, mine, count, ZC_I64, ZC_SUM));
        for (size_t i = 0; i < count; i++)
            EXPECT(mine[i] == (int64_t)i * 0x010101);
        EXPECT(mine[count] == (int64_t)count << 8 * me->rank);
    }
}

TEST(an_all_reduce_is_right_at_the_edges_of_its_slices) {
    run_job(3, reduces_in_place, NULL);
}

static void passes_around(test_rank *me) {
    static float out[RANKS][LONG_COUNT], in[RANKS][LONG_COUNT];
    int next = (me->rank + 1) % me->ranks, previous = (me->rank + me->ranks - 1) % me->ranks;
    for (size_t i = 0; i < LONG_COUNT; i++)
        out[me->rank][i] = value_of(me->rank, i);
    zc_transfer transfers[] = {{true, next, out[me->rank], 5, ZC_F32},
                               {true, next, out[me->rank] + 5, LONG_COUNT - 5, ZC_F32},
                               {false, previous, in[me->rank], 5, ZC_F32},
                               {false, previous, in[me->rank] + 5, LONG_COUNT - 5, ZC_F32}};
    me->world->comm->transfer(me->world->comm, me->world->streams.collectives, transfers, ZC_COUNT_OF(transfers));
    finish(me);
    for (size_t i = 0; i < LONG_COUNT; i++)
        EXPECT(in[me->rank][i] == value_of(previous, i));
}

TEST(grouped_sends_and_receives_may_cross) {
    for (int ranks = 1; ranks <= 3; ranks++)
        run_job(ranks, passes_around, NULL);
    run_job_on_nodes(RANKS, 2, passes_around, NULL);
    run_job_on_nodes(2, 1, passes_around, NULL);
}

/* Rank 0's neighbour takes its data only after the other node has, and rank 2 sends before it is asked to. The size is
 * more than sockets hold. */
static void waits_in_a_chain(test_rank *me) {
    enum { BYTES = 12 << 20 };
    static char out[BYTES], in[3][BYTES];
    static const struct call {
        int rank;
        size_t count;
        zc_transfer transfers[2];
    } calls[] = {{0, 2, {{true, 1, out, 1, ZC_U8}, {true, 2, out, BYTES, ZC_U8}}},
                 {0, 1, {{false, 2, in[0], BYTES, ZC_U8}}},
                 {2, 2, {{true, 0, out, BYTES, ZC_U8}, {false, 0, in[2], BYTES, ZC_U8}}},
                 {1, 1, {{false, 0, in[1], 1, ZC_U8}}},
                 {0, 2, {{true, 1, out, 1, ZC_U8}, {true, 2, out, BYTES, ZC_U8}}},
                 {2, 1, {{false, 0, in[2], BYTES, ZC_U8}}},
                 {2, 1, {{true, 1, in[2], BYTES, ZC_U8}}},
                 {1, 1, {{false, 2, in[1], BYTES, ZC_U8}}},
                 {1, 1, {{false, 0, in[1], 1, ZC_U8}}}};
    if (me->rank == 0)
        out[BYTES - 1] = 7;
    OK(zc_barrier(me->world));
    for (const struct call *call = calls; call < calls + ZC_COUNT_OF(calls); call++)
        if (call->rank == me->rank)
            me->world->comm->transfer(me->world->comm, me->world->streams.collectives, call->transfers, call->count);
    finish(me);
    EXPECT(me->rank == 3 || in[me->rank][BYTES - 1] == 7);
}

TEST(no_transfer_between_nodes_waits_behind_another) {
    run_job_on_nodes(RANKS, 2, waits_in_a_chain, NULL);
}

static void disagrees(test_rank *me) {
    float values[2] = {0};
    zc_collective op = {.kind = ZC_BROADCAST, .send = values, .receive = values, .count = 1 + (size_t)me->rank};
    zc_transfer transfer = {me->rank == 0, 1 - me->rank, values, op.count, ZC_F32};
    if (me->context)
        me->world->comm->transfer(me->world->comm, me->world->streams.collectives, &transfer, 1);
    else
        me->world->comm->run(me->world->comm, me->world->streams.collectives, &op, 1);
    zc_stream_drain(me->world->streams.collectives);
    FAILS(zc_world_leave(&me->world), ZC_ERR_USAGE, me->context ? "rank 1 expects 2" : "rank 1 its broadcast with 2");
}

TEST(sizes_that_differ_are_a_fault) {
    run_job(2, disagrees, NULL);
    run_job(2, disagrees, "with a send");
}

static void expects_another_size(test_rank *me) {
    float values[3] = {0};
    zc_transfer transfer = {me->rank == 0, 1 - me->rank, values, me->rank ? 2 : *(size_t *)me->context, ZC_F32};
    me->world->comm->transfer(me->world->comm, me->world->streams.collectives, &transfer, 1);
    zc_stream_drain(me->world->streams.collectives);
    FAILS(zc_world_leave(&me->world), ZC_ERR_USAGE, "rank 1 expects 8 bytes");
}

TEST(sizes_that_differ_between_nodes_are_a_fault) {
    run_job_on_nodes(2, 1, expects_another_size, &(size_t){1});
    run_job_on_nodes(2, 1, expects_another_size, &(size_t){3});
}

static void leaves_a_collective(test_rank *me) {
    pthread_barrier_wait(me->context); /* all have joined */
    if (me->rank == 3)
        zc_world_abort(me->world, "a test");
    me->world->comm->run(me->world->comm, me->world->streams.collectives, &(zc_collective){.kind = ZC_BARRIER}, 1);
    zc_stream_drain(me->world->streams.collectives);
    FAILS(zc_world_leave(&me->world), ZC_ERR_PEER, "rank 3 gave up: a test");
}

TEST(a_lost_rank_ends_a_collective_and_the_rest_can_form_a_new_job) {
    pthread_barrier_t joined;
    pthread_barrier_init(&joined, NULL, RANKS);
    run_job_on_nodes(RANKS, 2, leaves_a_collective, &joined);
    pthread_barrier_destroy(&joined);
    run_job_on_nodes(3, 1, broadcasts_from_each, NULL);
}

TEST(messages_survive_the_wire_and_damage_is_refused) {
    uint64_t seed = 1;
    for (int round = 0; round < 20000; round++) {
        zc_message message = {.type = (zc_message_type)draw_below(&seed, ZC_MESSAGE_TYPE_COUNT), .to = 7}, back;
        for (size_t i = 0; i < ZC_MAX_WORDS; i++)
            message.words[i] = seed >> draw_below(&seed, 64);
        char frame[ZC_MAX_MESSAGE];
        size_t size = zc_message_encode(&message, FUZZ_KEY, frame);
        assert_true(zc_message_decode(frame, size, FUZZ_KEY, false, &back));
        assert_true(back.type == message.type && back.to == 7 && (!back.words[0] || back.words[0] == message.words[0]));
        assert_false(zc_message_decode(frame, size, FUZZ_KEY + 1, false, &back));
        assert_false(zc_message_decode(frame, draw_below(&seed, size), FUZZ_KEY, false, &back));
        assert_false(zc_message_decode(frame, size + 1, FUZZ_KEY, false, &back));
        frame[draw_below(&seed, size)] = (char)(seed >> 32);
        assert_true(message_decoder_holds(frame, size));
    }
}

TEST(a_frame_that_declares_billions_of_items_is_refused_and_takes_no_pages) {
    static const char frames[][9] = {"\x96\xdd\xff\xff\xff\xff\x01\x01", "\x96\xc4\x00\xdd\xff\xff\xff\xff"};
    zc_message message;
    struct rusage before, after;
    getrusage(RUSAGE_SELF, &before);
    for (size_t i = 0; i < ZC_COUNT_OF(frames); i++)
        assert_false(zc_message_decode(frames[i], sizeof frames[i] - 1, 0, true, &message));
    getrusage(RUSAGE_SELF, &after);
    assert_true(after.ru_maxrss - before.ru_maxrss < 16 << 10);
}

TEST(a_channel_drops_and_counts_what_it_cannot_read) {
    zc_network network = {.key = 5};
    zc_channel *in, *out;
    char endpoint[ZC_MAX_ENDPOINT];
    snprintf(endpoint, sizeof endpoint, "ipc://@zc-test-%d", getpid());
    assert_ok(zc_network_open(&network));
    assert_ok(zc_channel_bind(&network, ZMQ_PULL, endpoint, 1, &in));
    assert_ok(zc_channel_connect(&network, ZMQ_PUSH, endpoint, &out));
    static const char oversized[4 * ZC_MAX_MESSAGE];
    zmq_send(zc_channel_socket(out), "nonsense", 8, 0);
    zmq_send(zc_channel_socket(out), oversized, sizeof oversized, 0);
    zmq_send(zc_channel_socket(out), "two", 3, ZMQ_SNDMORE);
    zmq_send(zc_channel_socket(out), "parts", 5, 0);
    assert_true(zc_channel_send(out, NULL, ZC_MESSAGE(ATTACH, ZC_TO_LOOP, 1))); /* not for another process */
    assert_true(zc_channel_send(out, NULL, ZC_MESSAGE(HEARTBEAT, ZC_TO_SUPERVISOR, 9)));
    zc_message message = {0};
    for (int tries = 0; tries < 100 && !zc_channel_receive(in, NULL, &message); tries++)
        zc_channel_await(in, -1, 0.1);
    assert_true(message.type == ZC_MSG_HEARTBEAT && message.words[0] == 9);
    assert_int_equal(network.dropped, 4);
    zc_channel_close(&in);
    zc_channel_close(&out);
    zc_network_close(&network);
}

/* The receiver's end of the connection to a port. */
static void cut_connection_to(const char *endpoint) {
    zc_socket_address address;
    assert_true(zc_endpoint_parse(endpoint, &address));
    for (int fd = 0; fd < 1024; fd++) {
        struct sockaddr_storage own = {0}, peer;
        if (getsockname(fd, (struct sockaddr *)&own, &(socklen_t){sizeof own}) == 0 &&
            memcmp(&own, &address.value, address.size) == 0 &&
            getpeername(fd, (struct sockaddr *)&peer, &(socklen_t){sizeof peer}) == 0)
            shutdown(fd, SHUT_RDWR);
    }
}

TEST(a_link_that_is_reset_delivers_each_message_once_and_in_order) {
    enum { ROUNDS = 4, BATCH = 150, PATIENCE = 3000 };
    zc_network network = {.job_key = "a secret of the test's own", .key = 5};
    zc_inbox inbox = {.is_numbered = true};
    zc_link *link;
    char endpoint[ZC_MAX_ENDPOINT];
    assert_ok(zc_network_open(&network));
    assert_ok(zc_channel_bind(&network, ZMQ_ROUTER, "tcp://127.0.0.1:*", 4, &inbox.channel));
    zc_channel_endpoint(inbox.channel, endpoint);
    assert_ok(zc_link_open(&network, endpoint, 3, &link));
    uint64_t sent = 0, received = 0;
    for (int round = 0, waits = 0; round <= ROUNDS; round++) {
        for (int i = 0; i < BATCH; i++)
            assert_true(zc_link_send(link, ZC_MESSAGE(HEARTBEAT, ZC_TO_SUPERVISOR, sent++)));
        zc_message message;
        while (received < sent - (round < ROUNDS ? BATCH / 2 : 0)) {
            assert_true(zc_link_mend(link) && waits++ < PATIENCE + (int)received);
            if (zc_inbox_receive(&inbox, &network, &message))
                assert_int_equal(message.words[0], received++);
            else
                zc_channel_await(inbox.channel, -1, 0.01);
        }
        /* These were in flight. */
        for (int i = 0; round < ROUNDS && i < BATCH / 4; i++)
            zc_channel_receive_frame(inbox.channel, &(zc_sender){0}, &message.bytes, &message.size);
        if (round < ROUNDS)
            cut_connection_to(endpoint);
    }
    assert_int_equal(network.dropped, 0);
    zc_channel_close(&inbox.channel);
    for (int waits = 0; zc_link_mend(link); zc_channel_await(zc_link_events(link), -1, 0.01))
        assert_true(waits++ < PATIENCE);
    zc_link_close(&link);
    zc_network_close(&network);
}

TEST(a_link_is_given_up_only_once_nobody_listens) {
    enum { PATIENCE = 3000 };
    char local[ZC_MAX_ENDPOINT], endpoint[ZC_MAX_ENDPOINT];
    snprintf(local, sizeof local, "ipc://@zerocast-test-link-%d", getpid());
    for (int is_tcp = 0; is_tcp < 2; is_tcp++) {
        zc_network network = {.job_key = "a secret of the test's own", .key = 5};
        zc_channel *inbox;
        zc_link *link;
        assert_ok(zc_network_open(&network));
        assert_ok(
            zc_channel_bind(&network, is_tcp ? ZMQ_ROUTER : ZMQ_PULL, is_tcp ? "tcp://127.0.0.1:*" : local, 4, &inbox));
        zc_channel_endpoint(inbox, endpoint);
        assert_ok(zc_link_open(&network, endpoint, 0, &link));
        assert_false(zc_link_give_up_if_refused(link));
        zc_channel_close(&inbox);
        for (int waits = 0; !zc_link_give_up_if_refused(link); usleep(10000))
            assert_true(waits++ < PATIENCE);
        zc_link_close(&link);
        zc_network_close(&network);
    }
}

TEST(the_bytes_that_wait_for_a_slow_peer_are_bounded) {
    enum { LIMIT = 1 << 20, PLENTY = 64 };
    zc_network network = {.most_unsent = LIMIT}, outside = {.mailbox = 1};
    zc_channel *server, *slow;
    zc_sender peer;
    zc_message hello;
    char endpoint[ZC_MAX_ENDPOINT], *large = calloc(1, LIMIT);
    snprintf(endpoint, sizeof endpoint, "ipc://@zc-test-%d", getpid());
    assert_ok(zc_network_open(&network));
    assert_ok(zc_network_open(&outside));
    assert_ok(zc_channel_bind(&network, ZMQ_ROUTER, endpoint, 1, &server));
    assert_ok(zc_channel_connect(&outside, ZMQ_DEALER, endpoint, &slow));
    assert_true(zc_channel_send(slow, NULL, ZC_MESSAGE(HEARTBEAT, ZC_TO_SUPERVISOR, 0)));
    for (int waits = 0; !zc_channel_receive(server, &peer, &hello); zc_channel_await(server, -1, 0.1))
        assert_true(waits++ < 300);
    int taken = 0;
    for (int i = 0; i < PLENTY; i++)
        taken += zc_channel_send_frame(server, &peer, large, LIMIT) == ZC_SENT;
    assert_in_range(taken, 1, 8);
    zc_channel_close(&slow);
    zc_channel_close(&server);
    zc_network_close(&outside);
    zc_network_close(&network);
    free(large);
}

SUITE(T(a_link_that_is_reset_delivers_each_message_once_and_in_order), T(a_link_is_given_up_only_once_nobody_listens),
      T(the_bytes_that_wait_for_a_slow_peer_are_bounded), T(every_collective_works_between_nodes),
      T(a_broadcast_reaches_any_number_of_nodes_from_any_root), T(an_all_reduce_has_the_same_bits_on_any_nodes),
      T(no_transfer_between_nodes_waits_behind_another), T(sizes_that_differ_between_nodes_are_a_fault),
      T(a_lost_rank_ends_a_collective_and_the_rest_can_form_a_new_job),
      T(every_collective_works_on_any_group_from_any_memory), T(an_all_reduce_is_right_at_the_edges_of_its_slices),
      T(grouped_sends_and_receives_may_cross), T(sizes_that_differ_are_a_fault),
      T(messages_survive_the_wire_and_damage_is_refused),
      T(a_frame_that_declares_billions_of_items_is_refused_and_takes_no_pages),
      T(a_channel_drops_and_counts_what_it_cannot_read))
