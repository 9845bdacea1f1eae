#include "bench/cluster_model/cases.hpp"

#include <cstdio>
#include <cstring>
#include <zmq.h>

#include "bench/cluster_model/memory.hpp"
#include "bench/cluster_model/nccl.hpp"
#include "bench/cluster_model/streams.hpp"

namespace model {

using namespace nccl;

/* The bytes of every copy and kernel here, and of every collective's whole buffer. */
constexpr size_t BYTES = 900'000'000;

namespace {

struct Bench {
    int rank, ranks;
    cudaStream_t first, second;
    void *device, *pinned;
    Member *member, *other_member;

    void kernel(cudaStream_t stream) const {
        cudaMemsetAsync(device, 0, BYTES, stream);
    }

    void copy(void *out, const void *in, cudaStream_t stream) const {
        cudaMemcpyAsync(out, in, BYTES, cudaMemcpyDefault, stream);
    }

    void gather(Member *its, cudaStream_t stream) const {
        ncclAllGather(device, device, BYTES / (size_t)ranks, U8, its, stream);
    }
};

} // namespace

static void order_by_event(const Bench &b) {
    cudaEvent_t event;
    cudaEventCreateWithFlags(&event, 0);
    b.copy(b.device, b.pinned, b.first);
    cudaEventRecord(event, b.first);
    cudaStreamWaitEvent(b.second, event, 0);
    b.kernel(b.second);
}

static void exchange(const Bench &b) {
    ncclGroupStart();
    for (int peer = 0; peer < b.ranks; peer++) {
        if (peer == b.rank)
            continue;
        ncclSend(b.device, BYTES / (size_t)b.ranks, U8, peer, b.member, b.first);
        ncclRecv(b.device, BYTES / (size_t)b.ranks, U8, peer, b.member, b.first);
    }
    ncclGroupEnd();
}

/* From rank 0 through all ranks, and back to it. */
static void pass_message_round(const Bench &b) {
    auto endpoint = [&](int rank) { return "ipc://" + std::to_string(rank % b.ranks); };
    void *in = zmq_socket(nullptr, ZMQ_PULL), *out = zmq_socket(nullptr, ZMQ_PUSH);
    zmq_pollitem_t item = {in, -1, ZMQ_POLLIN};
    zmq_bind(in, endpoint(b.rank).c_str());
    zmq_connect(out, endpoint(b.rank + 1).c_str());
    if (b.rank == 0)
        zmq_send(out, "", 0, 0);
    zmq_poll(&item, 1, -1);
    if (b.rank != 0)
        zmq_send(out, "", 0, 0);
}

static void come_late(const Bench &b) {
    spend(b.rank == 1 ? 1 : 0);
}

static const struct Case {
    const char *name;
    void (*run)(const Bench &b);
} cases[] = {
    {"kernels-in-turn", [](const Bench &b) { b.kernel(b.first), b.kernel(b.first); }},
    {"kernels-together", [](const Bench &b) { b.kernel(b.first), b.copy(b.device, b.device, b.second); }},
    {"event", order_by_event},
    {"uploads-together",
     [](const Bench &b) { b.copy(b.device, b.pinned, b.first), b.copy(b.device, b.pinned, b.second); }},
    {"both-ways", [](const Bench &b) { b.copy(b.device, b.pinned, b.first), b.copy(b.pinned, b.device, b.second); }},
    {"host-copy", [](const Bench &b) { memcpy(b.pinned, reserve(BYTES, Place::PAGEABLE), BYTES); }},
    {"all-gather", [](const Bench &b) { b.gather(b.member, b.first); }},
    {"all-reduce", [](const Bench &b) { ncclAllReduce(b.device, b.device, BYTES, U8, SUM, b.member, b.first); }},
    {"exchange", exchange},
    {"late-all-gather", [](const Bench &b) { come_late(b), b.gather(b.member, b.first); }},
    {"late-exchange", [](const Bench &b) { come_late(b), exchange(b); }},
    {"group",
     [](const Bench &b) {
         ncclGroupStart(), b.gather(b.member, b.first), b.gather(b.member, b.first), ncclGroupEnd();
     }},
    {"one-communicator", [](const Bench &b) { b.gather(b.member, b.first), b.gather(b.member, b.second); }},
    {"two-communicators", [](const Bench &b) { b.gather(b.member, b.first), b.gather(b.other_member, b.second); }},
    {"kernel-under-gather",
     [](const Bench &b) {
         b.gather(b.member, b.first), b.kernel(b.second), cudaStreamSynchronize(b.second), spend(1);
     }},
    {"missing-rank", [](const Bench &b) { b.rank ? b.gather(b.member, b.first) : (void)0; }},
    {"messages", pass_message_round},
};

void run_case(const std::string &name, int ranks) {
    const Case *chosen = std::begin(cases);
    while (name != chosen->name)
        if (++chosen == std::end(cases))
            fail("there is no case \"%s\"", name.c_str());
    Id ids[2];
    for (Id &id : ids)
        ncclGetUniqueId(&id);
    Time end = 0;
    run_ranks(ranks, [&](int rank) {
        Bench bench = {rank, ranks, nullptr, nullptr, reserve(BYTES, Place::DEVICE), reserve(BYTES, Place::PINNED)};
        cudaStreamCreateWithPriority(&bench.second, 0, 0);
        ncclCommInitRankConfig(&bench.member, ranks, ids[0], rank, nullptr);
        ncclCommInitRankConfig(&bench.other_member, ranks, ids[1], rank, nullptr);
        chosen->run(bench);
        cudaDeviceSynchronize();
        end = rank ? end : now();
    });
    printf("{\"seconds\": %.9f, \"launches\": %g, \"nic_bytes\": %.15g}\n", seconds(end), counts_of(0).launches,
           counts_of(0).nic_bytes);
}

} // namespace model
