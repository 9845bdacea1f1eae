#include "cli/launch.h"

#include <errno.h>
#include <netinet/in.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/machine.h"
#include "base/numbers.h"
#include "base/text.h"
#include "cli/cli.h"

/* Seconds that ranks get to end by themselves and say why, and then to obey SIGTERM. */
#define GRACE_S 2.0
/* Seconds that they get after the user's signal, for a last checkpoint. A second signal cuts that short. */
#define SIGNALLED_GRACE_S 600.0

enum { FAILURES_THAT_REPEAT = 3 };

typedef struct job {
    int ranks, first_rank, running;
    pid_t pids[ZC_MAX_LOCAL_RANKS];
    bool is_stopped[ZC_MAX_LOCAL_RANKS];
    int status, interrupted_by;
    int killer;      /* the signal that ended the first rank to fail, or 0 */
    double deadline; /* for `next_signal`; 0 while all is well */
    int next_signal;
} job;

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
    set_number("CROSS_RANK", plan->node);
    set_number("CROSS_SIZE", nodes);
    if (nodes == 1)
        setenv("MASTER_ADDR", "127.0.0.1", 1);
    /* A monitor over TCP needs a key that the user knows. */
    const char *monitor = getenv("ZEROCAST_MONITOR");
    char key[40];
    snprintf(key, sizeof key, "%016llx%016llx", (unsigned long long)zc_random(), (unsigned long long)zc_random());
    if (!monitor || strncmp(monitor, "tcp:", strlen("tcp:")) != 0)
        setenv("ZEROCAST_JOB_KEY", key, 0);
    set_number("ZEROCAST_LAUNCHER_PID", getpid());
    if (!getenv("OMP_NUM_THREADS"))
        set_number("OMP_NUM_THREADS", (long long)zc_max(1, (size_t)(zc_usable_cores() / ranks)));
}

static void signal_all(const job *j, int signal) {
    for (int rank = 0; rank < j->ranks; rank++)
        if (j->pids[rank] > 0)
            kill(j->pids[rank], signal);
}

static void fail(job *j, int status, int next_signal) {
    if (j->status)
        return;
    j->status = status;
    j->deadline = zc_now() + GRACE_S;
    j->next_signal = next_signal;
}

static void reap(job *j) {
    for (int rank = 0, outcome; rank < j->ranks; rank++) {
        if (j->pids[rank] <= 0 || waitpid(j->pids[rank], &outcome, WNOHANG | WUNTRACED | WCONTINUED) <= 0)
            continue;
        j->is_stopped[rank] = WIFSTOPPED(outcome);
        if (WIFSTOPPED(outcome) || WIFCONTINUED(outcome))
            continue;
        j->killer = WIFSIGNALED(outcome) && !j->killer && j->next_signal != SIGKILL ? WTERMSIG(outcome) : j->killer;
        int code = WIFEXITED(outcome) ? WEXITSTATUS(outcome) : ZC_EXIT_FAILED;
        if (WIFSIGNALED(outcome) && j->next_signal != SIGKILL)
            zc_log("rank %d (process %d) was ended by signal %d (%s)", j->first_rank + rank, j->pids[rank],
                   WTERMSIG(outcome), strsignal(WTERMSIG(outcome)));
        else if (code && code != ZC_EXIT_BAD_INPUT && !j->status)
            zc_log("rank %d (process %d) exited with status %d", j->first_rank + rank, j->pids[rank], code);
        if (code)
            fail(j, code == ZC_EXIT_BAD_INPUT ? code : ZC_EXIT_FAILED, SIGTERM);
        j->pids[rank] = 0;
        j->running--;
    }
}

static void supervise(job *j, const sigset_t *signals) {
    while (j->running) {
        int signal = sigtimedwait(signals, NULL, j->status ? &(struct timespec){0, 50000000} : NULL);
        if (signal > 0 && signal != SIGCHLD) {
            bool is_first = !j->status;
            j->interrupted_by = signal;
            signal_all(j, signal);
            fail(j, ZC_EXIT_FAILED, SIGKILL);
            j->deadline = zc_now() + (is_first ? SIGNALLED_GRACE_S : GRACE_S);
        }
        reap(j);
        /* A stopped rank has no last words. */
        for (int rank = 0; j->status && !j->interrupted_by && rank < j->ranks; rank++)
            if (j->pids[rank] > 0 && j->is_stopped[rank])
                kill(j->pids[rank], SIGKILL);
        if (j->status && zc_now() > j->deadline) {
            signal_all(j, j->next_signal);
            j->next_signal = SIGKILL;
            j->deadline = zc_now() + GRACE_S;
        }
    }
}

/* A signal that the user's shell ignores, as under nohup, stays ignored. */
static sigset_t signals_to_await(void) {
    static const int endings[] = {SIGINT, SIGTERM, SIGHUP};
    sigset_t signals;
    sigemptyset(&signals);
    sigaddset(&signals, SIGCHLD);
    for (size_t i = 0; i < ZC_COUNT_OF(endings); i++) {
        struct sigaction action;
        if (sigaction(endings[i], NULL, &action) == 0 && action.sa_handler != SIG_IGN)
            sigaddset(&signals, endings[i]);
    }
    return signals;
}

typedef struct launch {
    int (*rank_main)(void *context);
    void *context;
    sigset_t signals, before;
} launch;

static job attempt(const launch *l, const zc_launch_plan *plan) {
    bool is_alone = plan->nodes < 2;
    int ranks = (int)plan->ranks,
        ports[] = {is_alone ? hold_port("MASTER_PORT") : -1, is_alone ? hold_port("ZEROCAST_PORT") : -1};
    job j = {.ranks = ranks,
             .first_rank = (int)plan->node * ranks,
             .status = is_alone && (ports[0] < 0 || ports[1] < 0) ? ZC_EXIT_FAILED : 0};
    fflush(NULL);
    for (pid_t launcher = getpid(); !j.status && j.running < ranks; j.running++) {
        j.pids[j.running] = fork();
        if (j.pids[j.running] < 0) {
            zc_log("cannot start rank %d: %s", j.running, strerror(errno));
            fail(&j, ZC_EXIT_FAILED, SIGKILL);
            break;
        }
        if (j.pids[j.running] > 0)
            continue;
        prctl(PR_SET_PDEATHSIG, SIGKILL);
        sigprocmask(SIG_SETMASK, &l->before, NULL);
        close(ports[0]);
        close(ports[1]);
        set_number("RANK", j.first_rank + j.running);
        set_number("LOCAL_RANK", j.running);
        exit(getppid() == launcher ? l->rank_main(l->context) : ZC_EXIT_FAILED);
    }
    supervise(&j, &l->signals);
    close(ports[0]);
    close(ports[1]);
    return j;
}

/* A file without a name, in which a rank notes each step that it ends. */
static int make_progress_file(void) {
    char path[64];
    int fd = memfd_create("progress", MFD_CLOEXEC);
    snprintf(path, sizeof path, "/proc/%d/fd/%d", getpid(), fd);
    setenv("ZEROCAST_PROGRESS_FILE", path, 1);
    return fd;
}

static uint64_t take_progress(int fd) {
    uint64_t step = 0;
    return pread(fd, &step, sizeof step, 0) == sizeof step && ftruncate(fd, 0) == 0 ? step : 0;
}

static job run_attempts(const launch *l, const zc_launch_plan *plan, int progress) {
    uint64_t last_failure = UINT64_MAX;
    for (int restarts = 0, repeats = 0;; restarts++) {
        set_number("ZEROCAST_RESTART_COUNT", restarts);
        job j = attempt(l, plan);
        if (j.status != ZC_EXIT_FAILED || j.interrupted_by || !plan->max_restarts)
            return j;
        uint64_t step = take_progress(progress), failure = zc_mix(step, (uint64_t)j.killer);
        repeats = failure == last_failure ? repeats + 1 : 1;
        last_failure = failure;
        if (repeats == FAILURES_THAT_REPEAT)
            zc_log("giving up: the job has failed in the same way, after the same step, %d times in a row", repeats);
        else if (restarts == plan->max_restarts)
            zc_log("giving up after %d restarts", restarts);
        if (repeats == FAILURES_THAT_REPEAT || restarts == plan->max_restarts)
            return j;
        zc_log("starting again: restart %d of at most %lld", restarts + 1, (long long)plan->max_restarts);
    }
}

int zc_launch(const zc_launch_plan *plan, int (*rank_main)(void *context), void *context) {
    launch l = {rank_main, context, signals_to_await()};
    int progress = plan->max_restarts ? make_progress_file() : -1;
    describe_job(plan);
    signal(SIGCHLD, SIG_DFL);
    sigprocmask(SIG_BLOCK, &l.signals, &l.before);
    job j = run_attempts(&l, plan, progress);
    if (progress >= 0)
        close(progress);
    sigprocmask(SIG_SETMASK, &l.before, NULL);
    if (j.interrupted_by)
        raise(j.interrupted_by);
    return j.status;
}
