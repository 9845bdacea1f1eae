/* Its check of long jumps refuses those that change stacks. */
#undef _FORTIFY_SOURCE

#include "bench/cluster_model/clock.hpp"

#include <csetjmp>
#include <cstdarg>
#include <cstdio>
#include <cstdlib>
#include <map>
#include <sys/mman.h>
#include <ucontext.h>

namespace model {

constexpr size_t STACK_BYTES = 1 << 20, GUARD_BYTES = 64 << 10;
/* Heartbeats go on for ever, so a job that hangs would never run out of events. */
constexpr double LONGEST_RUN_S = 3600;

struct Thread {
    int rank;
    Action body;
    char *stack;
    jmp_buf place;
    bool has_begun, has_ended, waits;
    Time deadline, alarm;
    Thread *joiner;
};

static std::map<Time, std::vector<Action>> agenda;
static Time present;
static Thread *running;
static jmp_buf scheduler;

void fail(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    fputs("cluster-model: ", stderr);
    vfprintf(stderr, format, arguments);
    fputc('\n', stderr);
    va_end(arguments);
    _Exit(1);
}

Time now() {
    return present;
}

void after(Time delay, Action action) {
    agenda[present + delay].push_back(std::move(action));
}

Thread *this_thread() {
    return running;
}

int this_rank() {
    return running->rank;
}

/* swapcontext makes a system call each time, so a context serves only to get onto a new stack. */
static void leave_thread() {
    if (!_setjmp(running->place))
        _longjmp(scheduler, 1);
}

static void thread_main() {
    running->body();
    running->has_ended = true;
    if (running->joiner)
        wake(running->joiner);
    leave_thread();
}

static void begin(Thread *thread) {
    static ucontext_t context;
    thread->has_begun = true;
    getcontext(&context);
    context.uc_stack = {thread->stack, 0, STACK_BYTES};
    makecontext(&context, thread_main, 0);
    setcontext(&context);
}

static void resume(Thread *thread) {
    running = thread;
    if (!_setjmp(scheduler)) {
        if (running->has_begun)
            _longjmp(running->place, 1);
        begin(running);
    }
    running = nullptr;
}

static void resume_after(Time delay, Thread *thread) {
    after(delay, [thread] { resume(thread); });
}

Thread *start_thread(int rank, Action body) {
    void *stack = mmap(nullptr, STACK_BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_STACK, -1, 0);
    if (stack == MAP_FAILED || mprotect(stack, GUARD_BYTES, PROT_NONE) != 0)
        fail("there is no memory for a thread of rank %d", rank);
    Thread *thread = new Thread{rank, std::move(body), (char *)stack};
    thread->alarm = NEVER;
    resume_after(0, thread);
    return thread;
}

void join_thread(Thread *thread) {
    thread->joiner = running;
    while (!thread->has_ended)
        wait();
    munmap(thread->stack, STACK_BYTES);
}

void spend(double duration) {
    resume_after(ticks(duration), running);
    leave_thread();
}

/* Most waits end long before their deadline. So one alarm serves many of them, and is set anew when it rings early. */
static void set_alarm(Thread *thread) {
    if (thread->deadline >= thread->alarm)
        return;
    thread->alarm = thread->deadline;
    after(thread->alarm - present, [thread] {
        if (thread->alarm != present)
            return;
        thread->alarm = NEVER;
        if (thread->deadline <= present)
            wake(thread);
        else if (thread->waits)
            set_alarm(thread);
    });
}

void wait(Time deadline) {
    running->waits = true;
    running->deadline = std::max(deadline, present);
    set_alarm(running);
    leave_thread();
}

void wake(Thread *thread, Time delay) {
    if (thread->waits)
        resume_after(delay, thread);
    thread->waits = false;
}

void run_ranks(int count, const std::function<void(int)> &main) {
    int living = count;
    for (int rank = 0; rank < count; rank++)
        start_thread(rank, [&, rank] {
            main(rank);
            living--;
        });
    while (living) {
        if (agenda.empty() || present > ticks(LONGEST_RUN_S))
            fail("the job hangs: %d of its %d ranks have not ended after %g simulated seconds", living, count,
                 seconds(present));
        auto instant = agenda.extract(agenda.begin());
        present = instant.key();
        for (const Action &action : instant.mapped())
            action();
    }
}

} // namespace model
