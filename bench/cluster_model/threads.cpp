/* Stand-ins for the system's threads and clock. The linker's --wrap sends the runtime's calls here. */
#include <algorithm>
#include <cerrno>
#include <cstdio>
#include <pthread.h>
#include <unistd.h>
#include <unordered_map>

#include "bench/cluster_model/clock.hpp"
#include "bench/cluster_model/costs.hpp"

using namespace model;

/* Without it, a loop that spins would hold the clock still. */
constexpr double SPIN_S = 1e-6;

static std::unordered_map<pthread_cond_t *, std::vector<Thread *>> sleepers;

static Time time_of(const timespec *time) {
    return ticks((double)time->tv_sec) + time->tv_nsec;
}

extern "C" {

int __wrap_clock_gettime(clockid_t, timespec *time) {
    *time = {now() / ticks(1), now() % ticks(1)};
    return 0;
}

int __wrap_nanosleep(const timespec *duration, timespec *) {
    spend(seconds(time_of(duration)));
    return 0;
}

int __wrap_usleep(useconds_t microseconds) {
    spend(microseconds * 1e-6);
    return 0;
}

int __wrap_sched_yield() {
    spend(SPIN_S);
    return 0;
}

int __wrap_pthread_create(pthread_t *thread, const pthread_attr_t *, void *(*run)(void *), void *context) {
    *thread = (pthread_t)start_thread(this_rank(), [=] { run(context); });
    return 0;
}

int __wrap_pthread_join(pthread_t thread, void **) {
    join_thread((Thread *)thread);
    return 0;
}

int __wrap_pthread_setname_np(pthread_t, const char *) {
    return 0;
}

/* The holder is another fiber of the same real thread, so a real wait would never end. */
int __wrap_pthread_mutex_lock(pthread_mutex_t *lock) {
    while (pthread_mutex_trylock(lock) != 0)
        spend(SPIN_S);
    return 0;
}

int __wrap_pthread_cond_clockwait(pthread_cond_t *condition, pthread_mutex_t *lock, clockid_t, const timespec *due) {
    std::vector<Thread *> &line = sleepers[condition];
    line.push_back(this_thread());
    pthread_mutex_unlock(lock);
    wait(due ? time_of(due) : NEVER);
    auto place = std::find(line.begin(), line.end(), this_thread());
    bool was_signalled = place == line.end();
    if (!was_signalled)
        line.erase(place);
    __wrap_pthread_mutex_lock(lock);
    return was_signalled ? 0 : ETIMEDOUT;
}

int __wrap_pthread_cond_timedwait(pthread_cond_t *condition, pthread_mutex_t *lock, const timespec *due) {
    return __wrap_pthread_cond_clockwait(condition, lock, CLOCK_REALTIME, due);
}

int __wrap_pthread_cond_wait(pthread_cond_t *condition, pthread_mutex_t *lock) {
    return __wrap_pthread_cond_timedwait(condition, lock, nullptr);
}

int __wrap_pthread_cond_signal(pthread_cond_t *condition) {
    std::vector<Thread *> &line = sleepers[condition];
    if (!line.empty()) {
        wake(line.front(), ticks(costs.wake_up));
        line.erase(line.begin());
    }
    return 0;
}

int __wrap_pthread_cond_broadcast(pthread_cond_t *condition) {
    while (!sleepers[condition].empty())
        __wrap_pthread_cond_signal(condition);
    return 0;
}

/* Ranks tell their nodes apart by this. */
int __wrap_gethostname(char *name, size_t capacity) {
    snprintf(name, capacity, "node%d", node_of(this_rank()));
    return 0;
}
}
