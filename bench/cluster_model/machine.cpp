/* Work that runs together shares each resource: whatever needs less than an equal share gets what it needs, and the
 * others split the rest. A piece of work then goes at the pace of the resource that slows it most. */
#include "bench/cluster_model/machine.hpp"

#include <algorithm>
#include <deque>

namespace model {

namespace {

struct Flow {
    std::array<double, RESOURCE_COUNT> needs; /* at full speed, as shares of the bandwidths */
    double left, pace;                        /* nanoseconds at full speed, and the share of that speed */
    Action when_done;
};

struct Machine {
    std::vector<Flow> flows;
    Time updated = 0;
    uint64_t changes = 0; /* an event from before the last change is void */
    Counts counts = {};
};

} // namespace

static Machine &machine_of(int rank) {
    static std::deque<Machine> machines;
    if ((size_t)rank >= machines.size())
        machines.resize((size_t)rank + 1);
    return machines[(size_t)rank];
}

Counts &counts_of(int rank) {
    return machine_of(rank).counts;
}

/* The most that any one flow gets of a resource. */
static double ceiling(const std::vector<Flow> &flows, int resource) {
    static std::vector<double> needs;
    needs.clear();
    for (const Flow &flow : flows)
        needs.push_back(flow.needs[resource]);
    std::sort(needs.begin(), needs.end());
    double left = 1;
    for (size_t i = 0; i < needs.size(); left -= needs[i++])
        if (double share = left / (double)(needs.size() - i); needs[i] > share)
            return share;
    return 1;
}

static void catch_up(Machine &machine) {
    for (Flow &flow : machine.flows)
        flow.left -= flow.pace * (double)(now() - machine.updated);
    machine.updated = now();
}

static Time time_left(const Flow &flow) {
    return std::max<Time>(0, std::llround(flow.left / flow.pace));
}

static void end_next_flow(Machine &machine);

static void share_out(Machine &machine) {
    for (Flow &flow : machine.flows)
        flow.pace = 1;
    for (int resource = 0; machine.flows.size() > 1 && resource < RESOURCE_COUNT; resource++) {
        double most = ceiling(machine.flows, resource);
        for (Flow &flow : machine.flows)
            if (flow.needs[resource] > most)
                flow.pace = std::min(flow.pace, most / flow.needs[resource]);
    }
    Time next = NEVER;
    for (const Flow &flow : machine.flows)
        next = std::min(next, time_left(flow));
    uint64_t change = ++machine.changes;
    if (next != NEVER)
        after(next, [&machine, change] {
            if (change == machine.changes)
                end_next_flow(machine);
        });
}

static void end_next_flow(Machine &machine) {
    catch_up(machine);
    auto ended = std::min_element(machine.flows.begin(), machine.flows.end(),
                                  [](const Flow &a, const Flow &b) { return time_left(a) < time_left(b); });
    Action when_done = std::move(ended->when_done);
    machine.flows.erase(ended);
    share_out(machine);
    when_done();
}

void start_work(int rank, const Work &work, Action when_done) {
    const double bandwidths[RESOURCE_COUNT] = {costs.device_memory, costs.host_memory, costs.host_link, costs.host_link,
                                               costs.node_link,     costs.node_link,   costs.nic,       costs.nic};
    double alone_s = std::max(work.least_s, seconds(1));
    for (int resource = 0; resource < RESOURCE_COUNT; resource++)
        alone_s = std::max(alone_s, work.bytes[resource] / bandwidths[resource]);
    Flow flow = {{}, alone_s * (double)ticks(1), 1, std::move(when_done)};
    for (int resource = 0; resource < RESOURCE_COUNT; resource++)
        flow.needs[resource] = work.bytes[resource] / bandwidths[resource] / alone_s;
    Machine &machine = machine_of(rank);
    catch_up(machine);
    machine.flows.push_back(std::move(flow));
    share_out(machine);
}

void do_work(const Work &work) {
    start_work(this_rank(), work, [thread = this_thread()] { wake(thread); });
    wait();
}

} // namespace model
