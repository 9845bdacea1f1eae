/* Runs a job whose ranks are threads of the test. CMocka's assertions are not for threads, so ranks use
 * these. */
#pragma once

#include "base/status.h"

typedef struct test_rank {
    int rank, ranks;
    zc_world *world; /* left afterwards, unless the rank has left it */
    void *context;
} test_rank;

typedef void (*rank_main)(test_rank *me);

/* Fails the test if a rank's expectation fails. */
void run_job(int ranks, rank_main main, void *context);
/* The same, with runs of `node_size` ranks as nodes, which meet on the loopback address. */
void run_job_on_nodes(int ranks, int node_size, rank_main main, void *context);
/* For a process that a launcher started. Returns its exit status. */
int run_launched_rank(const char *device, rank_main main, void *context);
/* A free port of the loopback address, which stays ours until `*holder` is closed. */
int hold_free_port(int *holder);

_Noreturn void fail_rank(const char *file, int line, const char *what, const char *detail);
void expect_error(const char *file, int line, zc_status found, zc_status wanted, const char *words);

#define EXPECT(condition) ((condition) ? (void)0 : fail_rank(__FILE__, __LINE__, #condition, ""))
#define OK(call) ((call) == ZC_OK ? (void)0 : fail_rank(__FILE__, __LINE__, #call, zc_last_error()))
#define FAILS(call, status, words) expect_error(__FILE__, __LINE__, call, status, words)
