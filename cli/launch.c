#include "cli/launch.h"

#include <errno.h>
#include <netinet/in.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <unistd.h>

#include "base/launcher.h"
#include "base/machine.h"
#include "base/numbers.h"
#include "base/text.h"
#include "cli/cli.h"
#include "cli/ranks.h"

enum { FAILURES_THAT_REPEAT = 3 };

static void set_number(const char *name, long long value) {
    char text[32];
    snprintf(text, sizeof text, "%lld", value);
    setenv(name, text, 1);
}

/* A socket that is bound but does not listen keeps the port from other jobs, and lets rank 0 have it. */
static int hold_port(const char *variable) {
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
    int fd = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
    if (fd < 0 || setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &(int){1}, sizeof(int)) != 0 ||
        bind(fd, (struct sockaddr *)&address, sizeof address) != 0 ||
        getsockname(fd, (struct sockaddr *)&address, &(socklen_t){sizeof address}) != 0) {
        zc_log("cannot find a free port on the loopback address: %s", strerror(errno));
        return -1;
    }
    set_number(variable, ntohs(address.sin_port));
    return fd;
}

static void describe_job(const zc_launch_plan *plan) {
    int ranks = (int)plan->ranks;
    int64_t nodes = plan->nodes > 1 ? plan->nodes : 1;
    set_number("WORLD_SIZE", ranks * nodes);
    set_number("LOCAL_WORLD_SIZE", ranks);
    set_number("LOCAL_SIZE", ranks);
    /* A local size promises that every node has it. Without one, the ranks find their nodes. */
    if (plan->uneven_size) {
        set_number("WORLD_SIZE", plan->uneven_size);
        unsetenv("LOCAL_WORLD_SIZE");
        unsetenv("LOCAL_SIZE");
    }
    set_number("CROSS_RANK", plan->node);
    set_number("CROSS_SIZE", nodes);
    if (nodes == 1 && !(plan->join && strstr(plan->join, "tcp://"))) {
        setenv("MASTER_ADDR", "127.0.0.1", 1);
        setenv("GLOO_SOCKET_IFNAME", "lo", 0);
        setenv("NCCL_SOCKET_IFNAME", "lo", 0);
    }
    /* A monitor over TCP needs a key that the user knows. */
    const char *monitor = getenv("ZEROCAST_MONITOR");
    char key[40];
    snprintf(key, sizeof key, "%016llx%016llx", (unsigned long long)zc_random(), (unsigned long long)zc_random());
    if (nodes == 1 && !plan->join && (!monitor || strncmp(monitor, "tcp:", strlen("tcp:")) != 0))
        setenv("ZEROCAST_JOB_KEY", key, 0);
    set_number("ZEROCAST_LAUNCHER_PID", getpid());
    if (plan->join)
        setenv(ZC_JOIN_VARIABLE, plan->join, 1);
    else
        unsetenv(ZC_JOIN_VARIABLE);
    if (!getenv("OMP_NUM_THREADS"))
        set_number("OMP_NUM_THREADS", (long long)zc_max(1, (size_t)(zc_usable_cores() / ranks)));
}

typedef struct launch {
    int (*rank_main)(void *context);
    void *context;
    sigset_t signals, before;
    int progress;
    bool picks_master_port;
    int first, ports[2];
} launch;

static pid_t start_rank(const void *context, int rank, const char *join) {
    const launch *l = context;
    fflush(NULL);
    pid_t launcher = getpid(), pid = fork();
    if (pid < 0)
        zc_log("cannot start rank %d: %s", l->first + rank, strerror(errno));
    if (pid)
        return pid;
    close(l->ports[0]);
    close(l->ports[1]);
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    sigprocmask(SIG_SETMASK, &l->before, NULL);
    set_number("RANK", l->first + rank);
    set_number("LOCAL_RANK", rank);
    if (join)
        setenv(ZC_JOIN_VARIABLE, join, 1);
    exit(getppid() == launcher ? l->rank_main(l->context) : ZC_EXIT_FAILED);
}

static zc_local_ranks attempt(launch *l, const zc_launch_plan *plan) {
    bool is_alone = plan->nodes < 2, picks_both = is_alone && l->picks_master_port;
    int *ports = l->ports;
    ports[0] = is_alone ? hold_port("ZEROCAST_PORT") : -1;
    ports[1] = picks_both ? hold_port("MASTER_PORT") : -1;
    l->first = (int)(plan->uneven_size ? plan->uneven_first : plan->node * plan->ranks);
    zc_local_ranks ranks = {.count = (int)plan->ranks,
                            .first = l->first,
                            .start = start_rank,
                            .context = l,
                            .has_other_nodes = !is_alone || plan->join,
                            .progress = l->progress,
                            .status = (is_alone && ports[0] < 0) || (picks_both && ports[1] < 0) ? ZC_EXIT_FAILED : 0};
    while (!ranks.status && ranks.running < ranks.count) {
        ranks.pids[ranks.running] = start_rank(l, ranks.running, NULL);
        if (ranks.pids[ranks.running] < 0)
            zc_ranks_fail(&ranks, ZC_EXIT_FAILED, SIGKILL);
        else
            ranks.running++;
    }
    zc_ranks_supervise(&ranks, &l->signals);
    close(ports[0]);
    close(ports[1]);
    return ranks;
}

static int make_progress_file(void) {
    char path[64];
    int fd = memfd_create("progress", MFD_CLOEXEC);
    snprintf(path, sizeof path, "/proc/%d/fd/%d", getpid(), fd);
    setenv(ZC_PROGRESS_FILE, path, 1);
    return fd;
}

static uint64_t take_progress(int fd) {
    uint64_t step = 0;
    bool has_step = pread(fd, &step, sizeof step, 0) == sizeof step;
    return ftruncate(fd, 0) == 0 && has_step ? step : 0;
}

static zc_local_ranks run_attempts(launch *l, const zc_launch_plan *plan) {
    uint64_t last_failure = UINT64_MAX;
    for (int restarts = 0, repeats = 0;; restarts++) {
        set_number("ZEROCAST_RESTART_COUNT", restarts);
        zc_local_ranks ranks = attempt(l, plan);
        if (ranks.status != ZC_EXIT_FAILED || ranks.interrupted_by || !plan->max_restarts)
            return ranks;
        uint64_t step = take_progress(l->progress), failure = zc_mix(step, (uint64_t)ranks.killer);
        repeats = failure == last_failure ? repeats + 1 : 1;
        last_failure = failure;
        if (repeats == FAILURES_THAT_REPEAT)
            zc_log("giving up: the job has failed in the same way, after the same step, %d times in a row", repeats);
        else if (restarts == plan->max_restarts)
            zc_log("giving up after %d restarts", restarts);
        if (repeats == FAILURES_THAT_REPEAT || restarts == plan->max_restarts)
            return ranks;
        zc_log("starting again: restart %d of at most %lld", restarts + 1, (long long)plan->max_restarts);
    }
}

int zc_launch(const zc_launch_plan *plan, int (*rank_main)(void *context), void *context) {
    const char *port = getenv("MASTER_PORT");
    /* A job that a rank starts would inherit the port that its own job is using. */
    launch l = {rank_main, context, zc_ranks_signals(), .progress = make_progress_file(),
                .picks_master_port = !port || !*port || getenv("ZEROCAST_LAUNCHER_PID")};
    describe_job(plan);
    signal(SIGCHLD, SIG_DFL);
    /* The ranks end with the launcher, so a message that cannot be written must not end that. */
    sigset_t blocked = l.signals;
    sigaddset(&blocked, SIGPIPE);
    sigaddset(&blocked, SIGXFSZ);
    sigprocmask(SIG_BLOCK, &blocked, &l.before);
    zc_local_ranks ranks = run_attempts(&l, plan);
    close(l.progress);
    /* A shell's loop stops at Ctrl-C only if its command dies of it. */
    if (ranks.interrupted_by == SIGINT || (ranks.interrupted_by && ranks.status != ZC_EXIT_PREEMPTED)) {
        sigemptyset(&blocked);
        sigaddset(&blocked, ranks.interrupted_by);
        sigprocmask(SIG_UNBLOCK, &blocked, NULL);
        raise(ranks.interrupted_by);
    }
    return ranks.status;
}
