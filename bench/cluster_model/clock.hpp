/* Simulated time, and the threads of all ranks as fibers of one real thread.
 *
 * Code takes no time unless it calls spend() or wait(). Events of one instant run in the order in which they were
 * made, so a run never depends on the machine or on its load. */
#pragma once

#include <cmath>
#include <cstdint>
#include <functional>
#include <vector>

namespace model {

using Time = int64_t; /* nanoseconds */
using Action = std::function<void()>;
constexpr Time NEVER = INT64_MAX;

inline Time ticks(double seconds) {
    return std::llround(seconds * 1e9);
}

inline double seconds(Time time) {
    return (double)time / 1e9;
}

[[noreturn]] void fail(const char *format, ...) __attribute__((format(printf, 1, 2)));

Time now();
/* The action runs outside any thread, and so may not wait. */
void after(Time delay, Action action);
/* Starts each rank's first thread, and returns when all of those have ended. */
void run_ranks(int count, const std::function<void(int)> &main);

struct Thread;
Thread *start_thread(int rank, Action body);
void join_thread(Thread *thread);
Thread *this_thread();
int this_rank();

/* The thread is busy for so long. */
void spend(double seconds);
/* Sleeps until wake() or the deadline. */
void wait(Time deadline = NEVER);
/* Does nothing unless the thread is in wait(). */
void wake(Thread *thread, Time delay = 0);

} // namespace model
