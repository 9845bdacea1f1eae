/* libfabric's connections on the loopback address, without a world around them. */
#include <arpa/inet.h>
#include <dlfcn.h>
#include <pthread.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include "base/library.h"
#include "tests/support/job.h"
#include "tests/support/suite.h"
#include "transport/fabric/open.h"

enum { PATIENCE_S = 60 };

typedef struct end {
    zc_fault fault;
    zc_p2p *p2p;
    zc_fabric_address *addresses;
    pthread_t thread;
} end;

static zc_status open_end(end *self, int rank, int first_port, int last_port, double timeout_s) {
    *self = (end){0};
    assert_ok(zc_fault_open(&self->fault));
    eventfd_write(self->fault.event_fd, 1); /* so that no failure waits for a supervisor's verdict */
    ZC_TRY(zc_fabric_open(&(zc_fabric_options){rank, 2, 1, "127.0.0.1", first_port, last_port, timeout_s, &self->fault},
                          &self->addresses, &self->p2p));
    strcpy(self->addresses[rank].host, "127.0.0.1");
    return ZC_OK;
}

static void close_end(end *self) {
    if (self->p2p)
        self->p2p->destroy(self->p2p);
    zc_fault_close(&self->fault);
}

static void open_pair(end ends[2], double timeout_s) {
    for (int rank = 0; rank < 2; rank++)
        assert_ok(open_end(&ends[rank], rank, 0, 0, timeout_s));
    ends[0].addresses[1] = ends[1].addresses[1];
    ends[1].addresses[0] = ends[0].addresses[0];
}

static void *connect_end(void *self) {
    ((end *)self)->p2p->connect(((end *)self)->p2p);
    return NULL;
}

static void finish_connecting(end ends[2]) {
    connect_end(&ends[1]);
    pthread_join(ends[0].thread, NULL);
    for (int rank = 0; rank < 2; rank++)
        assert_ok(zc_fault_check(&ends[rank].fault));
}

static void check_delivery(end ends[2]) {
    int sent = 17, received = 0;
    ends[1].p2p->post(ends[1].p2p, true, 0, &sent, sizeof sent);
    ends[0].p2p->post(ends[0].p2p, false, 1, &received, sizeof received);
    ends[0].p2p->wait(ends[0].p2p);
    ends[1].p2p->wait(ends[1].p2p);
    assert_int_equal(received, sent);
}

static void assert_fault(const end *self, const char *words) {
    assert_int_equal(zc_fault_check(&self->fault), ZC_ERR_PEER);
    assert_mentions(zc_last_error(), words);
}

/* A socket, or -1. */
static int visit(const char *host, int port) {
    struct sockaddr_in address = {AF_INET, htons((uint16_t)port), {inet_addr(host)}};
    int fd = socket(AF_INET, SOCK_STREAM, 0);
    if (connect(fd, (struct sockaddr *)&address, sizeof address) == 0)
        return fd;
    close(fd);
    return -1;
}

TEST(strangers_neither_enter_nor_hold_up_the_start) {
    /* The provider's header of version 3, which announces 20 bytes that never come. */
    static const char half_a_greeting[32] = {3, 0, 0, 20}, nonsense[300] = "GET / HTTP/1.0";
    end ends[2], impostor;
    open_pair(ends, PATIENCE_S);
    int port = ends[0].addresses[0].port, visitors[4];
    assert_int_equal(visit("127.0.0.2", port), -1);
    for (size_t i = 0; i < ZC_COUNT_OF(visitors); i++)
        assert_true((visitors[i] = visit("127.0.0.1", port)) >= 0);
    assert_int_equal(write(visitors[1], nonsense, sizeof nonsense), sizeof nonsense);
    assert_int_equal(write(visitors[2], nonsense, 3), 3);
    assert_int_equal(write(visitors[3], half_a_greeting, sizeof half_a_greeting), sizeof half_a_greeting);
    pthread_create(&ends[0].thread, NULL, connect_end, &ends[0]);

    assert_ok(open_end(&impostor, 1, 0, 0, PATIENCE_S));
    impostor.addresses[0] = ends[1].addresses[0];
    impostor.addresses[0].password[15] ^= 1;
    connect_end(&impostor);
    assert_fault(&impostor, "rank 1 cannot connect to rank 0 at 127.0.0.1");
    close_end(&impostor);

    shutdown(visitors[3], SHUT_WR); /* or the provider would leak its note of that one */
    finish_connecting(ends);
    check_delivery(ends);
    assert_int_equal(visit("127.0.0.1", port), -1);
    for (size_t i = 0; i < ZC_COUNT_OF(visitors); i++)
        close(visitors[i]);
    close_end(&ends[0]);
    close_end(&ends[1]);
}

TEST(a_closed_connection_is_a_fault_in_both_directions) {
    for (int is_send = 0; is_send < 2; is_send++) {
        end ends[2];
        open_pair(ends, PATIENCE_S);
        pthread_create(&ends[0].thread, NULL, connect_end, &ends[0]);
        finish_connecting(ends);
        check_delivery(ends);
        close_end(&ends[1]);
        ends[0].p2p->post(ends[0].p2p, is_send, 1, &(int){0}, sizeof(int));
        ends[0].p2p->wait(ends[0].p2p);
        assert_fault(&ends[0], is_send ? "for tensors to rank 1" : "for tensors from rank 1");
        close_end(&ends[0]);
    }
}

TEST(a_peer_that_does_not_answer_is_named) {
    end ends[2];
    open_pair(ends, 0.1);
    connect_end(&ends[1]);
    assert_fault(&ends[1], "rank 1 cannot connect to rank 0");
    assert_fault(&ends[1], "firewall");
    close_end(&ends[0]);
    close_end(&ends[1]);
}

TEST(ports_come_from_the_range) {
    end first, second;
    int holder, port = hold_free_port(&holder);
    assert_ok(open_end(&first, 0, port, port, PATIENCE_S));
    assert_int_equal(first.addresses[0].port, port);
    assert_int_equal(open_end(&second, 1, port, port, PATIENCE_S), ZC_ERR_INPUT);
    assert_mentions(zc_last_error(), "ZEROCAST_PORT_RANGE has no free port");
    close_end(&second);
    assert_ok(open_end(&second, 1, port, port + 100, PATIENCE_S));
    assert_in_range(second.addresses[1].port, port + 1, port + 100);
    close_end(&first);
    close_end(&second);
    close(holder);
}

static void meets(test_rank *me) {
    OK(zc_barrier(me->world));
}

/* It comes first in the suite, since the library stays loaded. */
TEST(only_several_nodes_load_it_and_signals_stay_as_they_were) {
    zc_signal_actions before, after;
    zc_signal_actions_save(&before);
    run_job(2, meets, NULL);
    assert_null(dlopen("libfabric.so.1", RTLD_NOW | RTLD_NOLOAD));
    run_job_on_nodes(2, 1, meets, NULL);
    assert_non_null(dlopen("libfabric.so.1", RTLD_NOW | RTLD_NOLOAD));
    zc_signal_actions_save(&after);
    for (size_t number = 1; number < ZC_COUNT_OF(before.of); number++)
        assert_true(before.of[number].sa_handler == after.of[number].sa_handler);
}

SUITE(T(only_several_nodes_load_it_and_signals_stay_as_they_were), T(strangers_neither_enter_nor_hold_up_the_start),
      T(a_closed_connection_is_a_fault_in_both_directions), T(a_peer_that_does_not_answer_is_named),
      T(ports_come_from_the_range))
