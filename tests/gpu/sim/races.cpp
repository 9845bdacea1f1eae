#include "races.hpp"

#include <algorithm>
#include <cstring>
#include <map>

using namespace sim;

Clock sim::host_clock;
bool sim::checks_races = false;

namespace {

struct Record {
    uint64_t position;
    char *memory;
    size_t bytes;
    Use use;
    const char *what;
    bool has_run;
};

std::map<cudaStream_t, std::deque<Record>> records;

uint64_t reached(const Clock &clock, cudaStream_t stream) {
    auto found = clock.find(stream);
    return found == clock.end() ? 0 : found->second;
}

Clock next_clock(cudaStream_t stream) {
    Clock clock = stream->clock;
    merge(clock, host_clock);
    return clock;
}

template <typename Visit> void for_each_unordered(cudaStream_t stream, const Clock &clock, Visit visit) {
    for (auto &[other, its] : records) {
        uint64_t position = other == stream ? UINT64_MAX : reached(clock, other);
        for (auto record = its.rbegin(); record != its.rend() && record->position > position; ++record)
            visit(*record);
    }
}

/* Work that the host has seen end matters only to kernels that were queued before it knew. */
void forget_old_records(cudaStream_t stream) {
    constexpr size_t KEPT = 4096;
    auto &its = records[stream];
    while (its.size() > KEPT && its.front().position <= reached(host_clock, stream))
        its.pop_front();
}

const char *verb(Use use) {
    return use == Use::WRITE ? "writes" : "reads";
}

} // namespace

void sim::merge(Clock &into, const Clock &other) {
    for (auto [stream, position] : other)
        into[stream] = std::max(into[stream], position);
}

bool sim::follows(cudaStream_t stream, cudaStream_t other, uint64_t position) {
    return std::max(reached(resolve(stream)->clock, resolve(other)), reached(host_clock, resolve(other))) >= position;
}

void sim::note_use(cudaStream_t given, const void *memory, size_t bytes, Use use, const char *what, bool has_run) {
    if (!checks_races || !bytes || (has_run && !is_device_memory(memory, bytes)))
        return;
    cudaStream_t stream = resolve(given);
    char *start = (char *)memory;
    for_each_unordered(stream, next_clock(stream), [&](const Record &other) {
        if ((use == Use::WRITE || other.use == Use::WRITE) && start < other.memory + other.bytes &&
            other.memory < start + bytes)
            report("a race: %s %s memory that %s %s on another stream, and no event orders them", what, verb(use),
                   other.what, verb(other.use));
    });
    forget_old_records(stream);
    records[stream].push_back({stream->queued + 1, start, bytes, use, what, has_run});
}

Work sim::shielded(cudaStream_t given, Work kernel) {
    if (!checks_races)
        return kernel;
    return [stream = resolve(given), clock = next_clock(resolve(given)), kernel = std::move(kernel)] {
        std::map<std::pair<char *, size_t>, Record> unordered;
        for_each_unordered(stream, clock, [&](const Record &record) {
            if (record.has_run && is_device_memory(record.memory, record.bytes)) {
                Record &kept = unordered.try_emplace({record.memory, record.bytes}, record).first->second;
                kept = record.use == Use::WRITE ? record : kept;
            }
        });
        std::vector<std::vector<char>> real, shown;
        for (auto &[_, record] : unordered)
            real.emplace_back(record.memory, record.memory + record.bytes);
        for (auto &[_, record] : unordered)
            if (record.use == Use::WRITE)
                memset(record.memory, 0xff, record.bytes);
        for (auto &[_, record] : unordered)
            shown.emplace_back(record.memory, record.memory + record.bytes);
        bool is_done = kernel();
        size_t i = 0;
        for (auto &[_, record] : unordered)
            if (memcmp(record.memory, shown[i++].data(), record.bytes) != 0)
                report("a race: a kernel writes memory that %s %s on another stream, and no event orders them",
                       record.what, verb(record.use));
        i = 0;
        for (auto &[_, record] : unordered)
            memcpy(record.memory, real[i++].data(), record.bytes);
        return is_done;
    };
}
