/* NCCL in simulated time. A call or a group becomes one kernel on its stream, which waits for its peers' kernels, then
 * for the latency, and then moves its bytes over this rank's links.
 *
 * Collectives go round rings, one for each GPU of a node, so that each ring leaves the node by another NIC. Sends and
 * receives go straight to their peers. */
#include "bench/cluster_model/nccl.hpp"

#include <algorithm>
#include <cstring>
#include <map>

#include "bench/cluster_model/memory.hpp"
#include "bench/cluster_model/streams.hpp"

using namespace model;

namespace nccl {

namespace {

enum Kind { ALL_GATHER, REDUCE_SCATTER, ALL_REDUCE, BROADCAST };

struct Collective {
    Kind kind;
    const void *in;
    void *out;
    size_t count;
    Type type;
    Reduction reduction;
    int root;
};

/* It has either collectives, or sends and receives. */
struct Kernel {
    Member *member;
    cudaStream_t stream;
    std::vector<Collective> collectives;
    std::vector<uint16_t> sends_to, receives_from;
    Work work;
    int unmatched = 0;
    Action done;
};

struct Communicator {
    std::vector<Member *> members;
    std::vector<int> nodes; /* of the members */
    int most_on_a_node = 0;
    size_t arrived = 0, ended = 0; /* in the present collective */
    std::vector<int16_t> balances; /* for each sender and receiver: the sends that have begun, less the receives */
};

struct Group {
    int depth = 0;
    std::vector<std::shared_ptr<Kernel>> kernels;
};

/* The members that are forming communicators together. */
struct Founding {
    struct Founder {
        Thread *thread;
        Member *member;
        int colour, key;
    };
    std::vector<Founder> founders;
};

} // namespace

struct Member {
    int rank;
    bool is_blocking;
    Communicator *communicator = nullptr;
    int index = 0;
    Kernel *running = nullptr;
    std::shared_ptr<Point> last_end;
};

constexpr int NO_COLOUR = -1;

static size_t size_of(Type type) {
    constexpr size_t sizes[] = {1, 1, 4, 4, 8, 8, 2, 4, 8, 2};
    return sizes[type];
}

/* ---- Small collectives keep their values ---- */

template <typename T> static void reduce_into(void *total, const Collective &call) {
    for (size_t i = 0; i < call.count; i++) {
        T &a = ((T *)total)[i], b = ((const T *)call.in)[i];
        a = call.reduction == SUM ? a + b : call.reduction == MAX ? std::max(a, b) : std::min(a, b);
    }
}

static void carry_values(const Communicator &all, size_t number) {
    const Collective &first = all.members[0]->running->collectives[number];
    size_t bytes = first.count * size_of(first.type);
    size_t whole = first.kind == ALL_GATHER ? bytes * all.members.size() : bytes;
    if (whole > LARGEST_CARRIED || first.kind == REDUCE_SCATTER)
        return;
    std::vector<char> result(whole);
    for (const Member *member : all.members) {
        const Collective &call = member->running->collectives[number];
        if (call.kind == ALL_GATHER)
            memcpy(result.data() + (size_t)member->index * bytes, call.in, bytes);
        else if (member->index == call.root)
            memcpy(result.data(), call.in, bytes);
        else if (call.kind == ALL_REDUCE && call.type == U8)
            reduce_into<uint8_t>(result.data(), call);
        else if (call.kind == ALL_REDUCE && call.type == I32)
            reduce_into<int32_t>(result.data(), call);
        else if (call.kind == ALL_REDUCE && call.type == I64)
            reduce_into<int64_t>(result.data(), call);
        else if (call.kind == ALL_REDUCE && call.type == F32)
            reduce_into<float>(result.data(), call);
        else if (call.kind == ALL_REDUCE && call.type == F64)
            reduce_into<double>(result.data(), call);
    }
    for (const Member *member : all.members)
        memcpy(member->running->collectives[number].out, result.data(), whole);
}

/* ---- On the GPU ---- */

static int doublings(size_t count) {
    return (int)std::ceil(std::log2((double)count));
}

static void end_collective(Communicator &all) {
    if (++all.ended < all.members.size())
        return;
    all.arrived = all.ended = 0;
    for (size_t number = 0; number < all.members[0]->running->collectives.size(); number++)
        carry_values(all, number);
    for (Member *member : all.members)
        after(0, std::move(member->running->done));
}

static bool are_alike(const Collective &a, const Collective &b) {
    return a.kind == b.kind && a.count == b.count && a.type == b.type && a.root == b.root;
}

static void begin_collective(Communicator &all) {
    if (++all.arrived < all.members.size())
        return;
    const std::vector<Collective> &first = all.members[0]->running->collectives;
    for (const Member *member : all.members) {
        const std::vector<Collective> &its = member->running->collectives;
        if (!std::equal(first.begin(), first.end(), its.begin(), its.end(), are_alike))
            fail("ranks %d and %d are in different collectives", all.members[0]->rank, member->rank);
    }
    after(ticks(costs.hop * doublings(all.members.size())), [&all] {
        for (const Member *member : all.members)
            start_work(member->rank, member->running->work, [&all] { end_collective(all); });
    });
}

static void match_one(Kernel *kernel) {
    if (--kernel->unmatched == 0)
        after(ticks(costs.hop), [kernel] { start_work(kernel->member->rank, kernel->work, std::move(kernel->done)); });
}

static void begin_transfers(Communicator &all, Kernel *kernel) {
    size_t count = all.members.size(), own = (size_t)kernel->member->index;
    kernel->unmatched = 1;
    for (size_t peer : kernel->sends_to)
        if (all.balances[own * count + peer]++ < 0)
            match_one(all.members[peer]->running);
        else
            kernel->unmatched++;
    for (size_t peer : kernel->receives_from)
        if (all.balances[peer * count + own]-- > 0)
            match_one(all.members[peer]->running);
        else
            kernel->unmatched++;
    match_one(kernel);
}

/* As in NCCL, a communicator runs one kernel at a time, whatever their streams. */
static void enqueue_kernel(const std::shared_ptr<Kernel> &kernel) {
    constexpr const char *names[] = {"all-gather", "reduce-scatter", "all-reduce", "broadcast"};
    Member *member = kernel->member;
    std::array<double, RESOURCE_COUNT> &bytes = kernel->work.bytes;
    bytes[DEVICE_MEMORY] = bytes[NODE_OUT] + bytes[NODE_IN] + bytes[NIC_OUT] + bytes[NIC_IN];
    counts_of(member->rank).nic_bytes += bytes[NIC_IN];
    enqueue_wait(kernel->stream, member->last_end);
    enqueue(kernel->stream, kernel->collectives.empty() ? "send and receive" : names[kernel->collectives[0].kind],
            [kernel](const Action &done) {
                /* The kernel owns itself until its end. */
                kernel->done = [kernel, done] { done(); };
                kernel->member->running = kernel.get();
                if (kernel->collectives.empty())
                    begin_transfers(*kernel->member->communicator, kernel.get());
                else
                    begin_collective(*kernel->member->communicator);
            });
    member->last_end = enqueue_point(kernel->stream);
}

/* ---- On the calling thread ---- */

static Group &own_group() {
    static std::map<Thread *, Group> groups;
    static std::pair<Thread *, Group *> last; /* an exchange among 512 ranks asks a thousand times in a row */
    if (last.first != this_thread())
        last = {this_thread(), &groups[this_thread()]};
    return *last.second;
}

static Result launch_unless_grouped(Group &group) {
    if (group.depth || group.kernels.empty())
        return SUCCESS;
    spend(costs.launch + (group.kernels[0]->member->is_blocking ? 0 : costs.nonblocking_launch));
    counts_of(this_rank()).launches++;
    for (const std::shared_ptr<Kernel> &kernel : group.kernels)
        enqueue_kernel(kernel);
    group.kernels.clear();
    return SUCCESS;
}

static Kernel &kernel_for(Group &group, Member *member, cudaStream_t stream, bool transfers) {
    for (const std::shared_ptr<Kernel> &kernel : group.kernels)
        if (kernel->member == member && kernel->stream == stream && kernel->collectives.empty() == transfers)
            return *kernel;
    return *group.kernels.emplace_back(new Kernel{member, stream});
}

static Result add_collective(const Collective &call, Member *member, cudaStream_t stream) {
    const Communicator &all = *member->communicator;
    double count = (double)all.members.size(), bytes = (double)(call.count * size_of(call.type));
    double over_each_link = call.kind == BROADCAST    ? bytes
                            : call.kind == ALL_REDUCE ? 2 * bytes * (count - 1) / count
                                                      : bytes * (count - 1);
    double far = all.most_on_a_node < count ? over_each_link / all.most_on_a_node : 0;
    Group &group = own_group();
    Kernel &kernel = kernel_for(group, member, stream, false);
    kernel.collectives.push_back(call);
    kernel.work.bytes[NIC_OUT] = kernel.work.bytes[NIC_IN] += far;
    kernel.work.bytes[NODE_OUT] = kernel.work.bytes[NODE_IN] += over_each_link - far;
    return launch_unless_grouped(group);
}

static Result add_transfer(bool sends, size_t bytes, int peer, Member *member, cudaStream_t stream) {
    const std::vector<int> &nodes = member->communicator->nodes;
    bool is_far = nodes[(size_t)peer] != nodes[(size_t)member->index];
    Group &group = own_group();
    Kernel &kernel = kernel_for(group, member, stream, true);
    (sends ? kernel.sends_to : kernel.receives_from).push_back((uint16_t)peer);
    kernel.work.bytes[sends ? (is_far ? NIC_OUT : NODE_OUT) : (is_far ? NIC_IN : NODE_IN)] += (double)bytes;
    return launch_unless_grouped(group);
}

static void form_communicators(std::vector<Founding::Founder> founders) {
    std::stable_sort(founders.begin(), founders.end(), [](const auto &a, const auto &b) { return a.key < b.key; });
    std::map<int, Communicator *> by_colour;
    for (const Founding::Founder &founder : founders) {
        Communicator *&all = by_colour[founder.colour];
        all = all ? all : new Communicator;
        founder.member->communicator = all;
        founder.member->index = (int)all->members.size();
        all->members.push_back(founder.member);
        all->nodes.push_back(node_of(founder.member->rank));
        all->most_on_a_node =
            std::max(all->most_on_a_node, (int)std::count(all->nodes.begin(), all->nodes.end(), all->nodes.back()));
        wake(founder.thread);
    }
    for (auto [colour, all] : by_colour)
        all->balances.resize(all->members.size() * all->members.size());
}

/* Returns once `count` threads have come with this founding. */
static Member *found(Founding &founding, size_t count, int colour, int key, bool is_blocking) {
    Member *member = new Member{this_rank(), is_blocking};
    founding.founders.push_back({this_thread(), member, colour, key});
    if (founding.founders.size() < count)
        wait();
    else
        form_communicators(std::move(founding.founders));
    return colour == NO_COLOUR ? nullptr : member;
}

extern "C" {

Result ncclGetVersion(int *version) {
    *version = (int)costs.nccl_version;
    return SUCCESS;
}

const char *ncclGetErrorString(Result) {
    return "no error";
}

Result ncclGetUniqueId(Id *id) {
    Founding *founding = new Founding;
    memcpy(id->bytes, &founding, sizeof founding);
    return SUCCESS;
}

Result ncclCommInitRankConfig(Member **member, int count, Id id, int index, Config *config) {
    Founding *founding;
    memcpy(&founding, id.bytes, sizeof founding);
    *member = found(*founding, (size_t)count, 0, index, !config || config->blocking);
    return SUCCESS;
}

Result ncclCommSplit(Member *parent, int colour, int key, Member **member, Config *config) {
    static std::map<Communicator *, Founding> splits;
    *member = found(splits[parent->communicator], parent->communicator->members.size(), colour, key,
                    config ? config->blocking : parent->is_blocking);
    return SUCCESS;
}

/* A call has already charged its thread the time for which it would be in progress. */
Result ncclCommGetAsyncError(Member *, Result *state) {
    return *state = SUCCESS;
}

Result ncclCommFinalize(Member *) {
    return SUCCESS;
}

Result ncclCommDestroy(Member *) {
    return SUCCESS;
}

Result ncclCommAbort(Member *) {
    return SUCCESS;
}

Result ncclMemAlloc(void **memory, size_t bytes) {
    return cudaMalloc(memory, bytes) == cudaSuccess ? SUCCESS : CUDA_ERROR;
}

Result ncclMemFree(void *memory) {
    cudaFree(memory);
    return SUCCESS;
}

/* No collective takes processors here, so a window changes none. */
Result ncclCommWindowRegister(Member *, void *memory, size_t, void **window, int) {
    *window = memory;
    return SUCCESS;
}

Result ncclCommWindowDeregister(Member *, void *) {
    return SUCCESS;
}

Result ncclGroupStart() {
    own_group().depth++;
    return SUCCESS;
}

Result ncclGroupEnd() {
    own_group().depth--;
    return launch_unless_grouped(own_group());
}

Result ncclSend(const void *, size_t count, Type type, int peer, Member *member, cudaStream_t stream) {
    return add_transfer(true, count * size_of(type), peer, member, stream);
}

Result ncclRecv(void *, size_t count, Type type, int peer, Member *member, cudaStream_t stream) {
    return add_transfer(false, count * size_of(type), peer, member, stream);
}

Result ncclAllGather(const void *in, void *out, size_t count, Type type, Member *member, cudaStream_t stream) {
    return add_collective({ALL_GATHER, in, out, count, type}, member, stream);
}

Result ncclReduceScatter(const void *in, void *out, size_t count, Type type, Reduction reduction, Member *member,
                         cudaStream_t stream) {
    return add_collective({REDUCE_SCATTER, in, out, count, type, reduction}, member, stream);
}

Result ncclAllReduce(const void *in, void *out, size_t count, Type type, Reduction reduction, Member *member,
                     cudaStream_t stream) {
    return add_collective({ALL_REDUCE, in, out, count, type, reduction}, member, stream);
}

Result ncclBroadcast(const void *in, void *out, size_t count, Type type, int root, Member *member,
                     cudaStream_t stream) {
    return add_collective({BROADCAST, in, out, count, type, SUM, root}, member, stream);
}
}

} // namespace nccl
