#include "tests/support/job.h"

#include <netinet/in.h>
#include <pthread.h>
#include <stdlib.h>
#include <unistd.h>

#include "tests/support/suite.h"

enum { MOST_RANKS = 8, OP_TIMEOUT_S = 60 };

typedef struct thread {
    pthread_t handle;
    test_rank me;
    rank_main main;
    zc_world_options options;
    jmp_buf escape;
    char failure[ZC_ERROR_MAX];
} thread;

static _Thread_local thread *self;

void fail_rank(const char *file, int line, const char *what, const char *detail) {
    snprintf(self->failure, sizeof self->failure, "%s:%d: rank %d of %d: %s: %s", file, line, self->me.rank,
             self->me.ranks, what, detail);
    zc_world_abort(self->me.world, self->failure);
    longjmp(self->escape, 1);
}

void expect_error(const char *file, int line, zc_status found, zc_status wanted, const char *words) {
    if (found != wanted || !strstr(zc_last_error(), words))
        fail_rank(file, line, found == ZC_OK ? "no error" : "another error", zc_last_error());
}

static void *run_rank(void *context) {
    self = context;
    if (!setjmp(self->escape)) {
        zc_world_info place = {.size = sizeof place};
        OK(zc_world_join(&self->options, &self->me.world));
        OK(zc_world_describe(self->me.world, &place));
        self->me.rank = place.rank;
        self->me.ranks = place.world_size;
        self->main(&self->me);
        OK(zc_world_leave(&self->me.world));
    }
    zc_world_leave(&self->me.world);
    return NULL;
}

int run_launched_rank(const char *device, rank_main main, void *context) {
    static thread only;
    only = (thread){.me.context = context,
                    .main = main,
                    .options = {sizeof(zc_world_options), .op_timeout_s = OP_TIMEOUT_S, .device = device}};
    run_rank(&only);
    return only.failure[0] && fprintf(stderr, "%s\n", only.failure);
}

int hold_free_port(int *holder) {
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
    *holder = socket(AF_INET, SOCK_STREAM, 0);
    setsockopt(*holder, SOL_SOCKET, SO_REUSEADDR, &(int){1}, sizeof(int));
    assert_int_equal(bind(*holder, (struct sockaddr *)&address, sizeof address), 0);
    getsockname(*holder, (struct sockaddr *)&address, &(socklen_t){sizeof address});
    return ntohs(address.sin_port);
}

void run_job_on_nodes(int ranks, int node_size, rank_main main, void *context) {
    thread threads[MOST_RANKS];
    int holder, port = hold_free_port(&holder), failures = 0;
    if (node_size < ranks)
        setenv("ZEROCAST_JOB_KEY", "a secret of the test's own", 1);
    for (int rank = 0; rank < ranks; rank++) {
        threads[rank] = (thread){.me = {rank, ranks, NULL, context},
                                 .main = main,
                                 .options = {sizeof(zc_world_options), rank, ranks, rank % node_size, node_size,
                                             .address = "127.0.0.1", .port = port, .op_timeout_s = OP_TIMEOUT_S}};
        assert_int_equal(pthread_create(&threads[rank].handle, NULL, run_rank, &threads[rank]), 0);
    }
    for (int rank = 0; rank < ranks; rank++) {
        pthread_join(threads[rank].handle, NULL);
        if (threads[rank].failure[0])
            failures += fprintf(stderr, "%s\n", threads[rank].failure) != 0;
    }
    close(holder);
    assert_int_equal(failures, 0);
}

void run_job(int ranks, rank_main main, void *context) {
    run_job_on_nodes(ranks, ranks, main, context);
}
