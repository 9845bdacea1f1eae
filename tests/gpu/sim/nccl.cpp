/* NCCL's non-blocking communicators. A collective is an exchange of every member's input. */
#include <algorithm>
#include <chrono>
#include <cstring>
#include <map>
#include <memory>
#include <set>
#include <string_view>
#include <thread>

#include "base/numbers.h"
#include "launch_order.hpp"
#include "races.hpp"
extern "C" {
#include "transport/shm/region.h"
}

using namespace sim;

struct ncclComm {
    Board *board;
    std::vector<int> members; /* as ranks of the world */
    int me;
    uint64_t name;
    std::thread::id owner = std::this_thread::get_id();
    std::function<bool()> unfinished; /* while the state is ncclInProgress */
    ncclResult_t error = ncclSuccess;
    bool aborted = false, finalized = false;
    int splits = 0, in_flight = 0;
    cudaStream_t stream = nullptr; /* of its last launch */
    bool spares_processors = false;
    std::map<const char *, size_t> windows;
    std::chrono::steady_clock::time_point polled = std::chrono::steady_clock::now();
};

namespace {

struct Operation {
    ncclComm *comm;
    cudaStream_t stream;
    std::vector<Transfer> transfers;
    std::vector<std::vector<char>> inputs; /* of a collective's members */
    std::function<void(Operation &)> conclude;
    bool hangs = false;
    std::chrono::steady_clock::time_point issued = std::chrono::steady_clock::now();
};

/* On either side of the period at which base/queue.c polls when idle. */
constexpr std::chrono::milliseconds IDLE_AFTER{40}, BACKLOG_PATIENCE{60};
constexpr std::chrono::microseconds BACKLOG_POLL{50};

constexpr std::chrono::seconds SWAP_PATIENCE{30};
std::shared_ptr<Operation> first_of_swap;
std::set<std::pair<const ncclComm *, cudaStream_t>> streams_used;

std::set<const void *> registrable; /* from ncclMemAlloc */

thread_local int group_depth = 0;
thread_local std::shared_ptr<Operation> grouped;

/* A group is one kernel, which moves the data of all its calls, and then concludes each. */
ncclResult_t add_to_group(const std::shared_ptr<Operation> &part) {
    ncclGroupStart();
    if (!grouped)
        grouped = std::make_shared<Operation>(Operation{part->comm, part->stream, {}, {}, {}});
    if (grouped->comm != part->comm || grouped->stream != part->stream)
        report("a group on two communicators or streams");
    grouped->transfers.insert(grouped->transfers.end(), part->transfers.begin(), part->transfers.end());
    if (part->conclude)
        grouped->conclude = [earlier = std::move(grouped->conclude), part](Operation &whole) {
            if (earlier)
                earlier(whole);
            part->conclude(*part);
        };
    return ncclGroupEnd();
}

size_t size_of(ncclDataType_t type) {
    return type == ncclUint8 ? 1 : type == ncclFloat16 || type == ncclBfloat16 ? 2 : type == ncclFloat32 ? 4 : 8;
}

void expect_owner(const ncclComm *comm) {
    if (!comm || comm->aborted || comm->owner != std::this_thread::get_id())
        report("an NCCL call on a communicator that has ended, or from a second thread");
}

void expect_ready(const ncclComm *comm) {
    expect_owner(comm);
    if (comm->unfinished || comm->finalized)
        report("an NCCL call while the last one is still in progress, or after ncclCommFinalize");
}

bool run(Operation &operation) {
    ncclComm *comm = operation.comm;
    if (comm->aborted)
        return true;
    if (fault_strikes("async"))
        comm->error = ncclRemoteError;
    if (operation.hangs || comm->error || !comm->board->advance(comm->members[comm->me], operation.transfers))
        return false;
    if (operation.conclude)
        operation.conclude(operation);
    comm->in_flight--;
    collectives_in_flight--;
    return true;
}

/* The first of two that swap places must not begin before the second comes, or timing would decide what happens. */
bool awaits_swap(const Operation &operation) {
    if (&operation != first_of_swap.get())
        return false;
    if (std::chrono::steady_clock::now() - operation.issued > SWAP_PATIENCE)
        report("no collective came to swap places with; the host awaits this one first");
    return true;
}

void put_on_stream(const std::shared_ptr<Operation> &operation) {
    operation->hangs = fault_strikes("stall");
    if (first_of_swap)
        std::swap(*first_of_swap, *operation);
    first_of_swap = fault_strikes("swap") ? operation : nullptr;
    queue(operation->stream, [operation] { return !awaits_swap(*operation) && run(*operation); });
}

ncclResult_t launch(const std::shared_ptr<Operation> &operation) {
    ncclComm *comm = operation->comm;
    std::vector<int> peers;
    for (const Transfer &transfer : operation->transfers) {
        peers.push_back(transfer.peer);
        note_use(operation->stream, transfer.data, transfer.bytes, transfer.is_send ? Use::READ : Use::WRITE, "NCCL");
    }
    note_launch(operation->stream, comm->name, peers);
    streams_used.emplace(comm, comm->stream = operation->stream);
    comm->in_flight++;
    collectives_in_flight++;
    if (draw(2)) {
        put_on_stream(operation);
        return ncclSuccess;
    }
    set_launch_pending(operation->stream, true);
    comm->unfinished = [operation] {
        if (draw(2))
            return false;
        set_launch_pending(operation->stream, false);
        put_on_stream(operation);
        return true;
    };
    return ncclInProgress;
}

/* A real GPU would have run it long ago, also if it is on a communicator that nobody polls. */
void run_what_peers_await() {
    for (const auto &[comm, stream] : streams_used)
        if (comm->in_flight && !comm->aborted && comm->board->someone_waits_for(comm->members[comm->me]))
            run_stream(stream);
}

/* Idle ranks poll seldom, and not together. Each stays until the others have come too, or a backlog would move by one
 * piece a poll. */
void work_off_backlog(const ncclComm *comm) {
    using Clock = std::chrono::steady_clock;
    if (Clock::now() - comm->polled < IDLE_AFTER || !comm->board->someone_waits_for(comm->members[comm->me]))
        return;
    uint64_t moves = comm->board->moves;
    for (auto moved = Clock::now(); Clock::now() - moved < BACKLOG_PATIENCE;
         std::this_thread::sleep_for(BACKLOG_POLL)) {
        std::lock_guard<Lock> guard(lock);
        run_what_peers_await();
        if (!comm->in_flight || comm->error || sticky_error)
            return;
        if (moves != comm->board->moves) {
            moves = comm->board->moves;
            moved = Clock::now();
        }
    }
}

void expect_output(cudaStream_t stream, void *receive, size_t bytes, const char *call) {
    expect_device_memory(receive, bytes, call);
    note_use(stream, receive, bytes, Use::WRITE, call);
}

ncclResult_t collective(ncclComm *comm, cudaStream_t stream, const void *send, size_t bytes, uint64_t signature,
                        std::function<void(Operation &)> conclude) {
    expect_ready(comm);
    expect_device_memory(send, bytes, "a collective");
    auto operation = std::make_shared<Operation>(Operation{comm, stream, {}, {}, std::move(conclude)});
    operation->inputs.assign(comm->members.size(), std::vector<char>(bytes));
    signature = zc_mix(zc_mix(signature, bytes), comm->name);
    for (size_t i = 0; i < comm->members.size(); i++) {
        operation->transfers.push_back({true, comm->members[i], (char *)send, bytes, signature});
        operation->transfers.push_back({false, comm->members[i], operation->inputs[i].data(), bytes, signature});
    }
    return add_to_group(operation);
}

ncclResult_t point_to_point(bool is_send, const void *data, size_t count, ncclDataType_t type, int peer, ncclComm *comm,
                            cudaStream_t stream) {
    Call call("ncclSend or ncclRecv");
    expect_ready(comm);
    expect_device_memory(data, count * size_of(type), "a send or receive");
    Transfer transfer = {is_send, comm->members.at(peer), (char *)data, count * size_of(type),
                         zc_mix(zc_mix(count, type), comm->name)};
    return add_to_group(std::make_shared<Operation>(Operation{comm, stream, {transfer}, {}, {}}));
}

/* What all members must have in common: 0 outside the windows, and otherwise the window's size and the offset. */
uint64_t place_in_window(const ncclComm *comm, const void *memory, size_t bytes) {
    for (auto [start, size] : comm->windows) {
        size_t offset = (uintptr_t)memory - (uintptr_t)start;
        if (offset < size && (offset + bytes > size || !comm->spares_processors))
            report("a gather past the end of its window, or into one without the policy for the copy engines");
        if (offset < size)
            return zc_mix(size, offset);
    }
    return 0;
}

template <typename T>
void reduce(const Operation &operation, void *receive, size_t first, size_t count, ncclRedOp_t op) {
    for (size_t i = first; i < first + count; i++) {
        T total = ((const T *)operation.inputs.back().data())[i];
        for (size_t member = 0; member + 1 < operation.inputs.size(); member++) {
            T value = ((const T *)operation.inputs[member].data())[i];
            total = op == ncclSum   ? (T)(total + value)
                    : op == ncclMin ? std::min(total, value)
                                    : std::max(total, value);
        }
        ((T *)receive)[i - first] = total;
    }
}

auto reduction_of(ncclDataType_t type) {
    return type == ncclUint8      ? reduce<uint8_t>
           : type == ncclInt64    ? reduce<int64_t>
           : type == ncclFloat64  ? reduce<double>
           : type == ncclFloat32  ? reduce<float>
           : type == ncclBfloat16 ? reduce<__nv_bfloat16>
                                  : reduce<__half>;
}

} // namespace

const char *ncclGetErrorString(ncclResult_t) {
    return "remote process exited or there was a network error";
}

ncclResult_t ncclGetVersion(int *version) {
    *version = (int)setting("ZC_SIM_NCCL", 23102);
    return ncclSuccess;
}

ncclResult_t ncclGetUniqueId(ncclUniqueId *id) {
    zc_region_ticket ticket;
    int error = zc_region_make(sizeof(Board), &ticket);
    memcpy(id, &ticket, sizeof ticket);
    return error ? ncclSystemError : ncclSuccess;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t *out, int ranks, ncclUniqueId id, int rank, ncclConfig_t *config) {
    Call call(__func__);
    zc_region_ticket ticket;
    memcpy(&ticket, &id, sizeof ticket);
    void *board;
    if (config->blocking != 0 || ranks > MOST_RANKS)
        report("a blocking communicator, or too many ranks");
    if (zc_region_map(&ticket, sizeof(Board), &board))
        return ncclSystemError;
    ncclComm *comm = *out =
        new ncclComm{(Board *)board, {}, rank, std::hash<std::string_view>()({id.internal, sizeof ticket})};
    for (int i = 0; i < ranks; i++)
        comm->members.push_back(i);
    comm->spares_processors = config->CTAPolicy == NCCL_CTA_POLICY_ZERO;
    compare_launches_on(comm->board, rank);
    comm->board->arrivals++;
    comm->unfinished = [comm, ranks] { return comm->board->arrivals >= ranks && draw(2); };
    return ncclInProgress;
}

ncclResult_t ncclCommSplit(ncclComm_t parent, int colour, int key, ncclComm_t *out, ncclConfig_t *) {
    Call call(__func__);
    expect_ready(parent);
    if (parent->in_flight)
        report("ncclCommSplit while the parent is busy");
    Board *board = parent->board;
    int row = ++parent->splits % 2, ranks = (int)parent->members.size();
    board->colours[row][parent->me] = colour;
    board->keys[row][parent->me] = key;
    board->arrivals++;
    *out = nullptr;
    parent->unfinished = [=] {
        if (board->arrivals < (parent->splits + 1) * ranks)
            return false;
        std::vector<int> members;
        for (int rank = 0; rank < ranks; rank++)
            if (board->colours[row][rank] == colour)
                members.push_back(rank);
        std::sort(members.begin(), members.end(),
                  [=](int a, int b) { return board->keys[row][a] < board->keys[row][b]; });
        int me = (int)(std::find(members.begin(), members.end(), parent->me) - members.begin());
        if (colour != NCCL_SPLIT_NOCOLOR)
            *out = new ncclComm{board, members, me, zc_mix((uint64_t)parent->splits, (uint64_t)colour)};
        if (*out)
            (*out)->spares_processors = parent->spares_processors;
        return true;
    };
    return ncclSuccess;
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t *state) {
    expect_owner(comm);
    work_off_backlog(comm);
    Call call(__func__);
    comm->polled = std::chrono::steady_clock::now();
    if (comm->unfinished && comm->unfinished())
        comm->unfinished = nullptr;
    run_what_peers_await();
    *state = comm->error ? comm->error : comm->unfinished ? ncclInProgress : ncclSuccess;
    return ncclSuccess;
}

ncclResult_t ncclCommFinalize(ncclComm_t comm) {
    Call call(__func__);
    expect_ready(comm);
    comm->finalized = true;
    comm->unfinished = [comm] { return !comm->in_flight && draw(2); };
    return ncclInProgress;
}

/* A communicator is never freed, so that a later use can be reported. */
ncclResult_t ncclCommAbort(ncclComm_t comm) {
    Call call(__func__);
    expect_owner(comm);
    comm->aborted = true;
    stop_comparing_launches_on(comm->board);
    collectives_in_flight -= comm->in_flight;
    if (comm->in_flight)
        set_launch_pending(comm->stream, false);
    comm->board->stalled_at[comm->members[comm->me]] = 0;
    return ncclSuccess;
}

ncclResult_t ncclCommDestroy(ncclComm_t comm) {
    if (!comm->finalized || comm->unfinished)
        report("ncclCommDestroy before ncclCommFinalize has ended");
    if (!comm->windows.empty())
        report("ncclCommDestroy with a window that is still registered");
    return ncclCommAbort(comm);
}

ncclResult_t ncclMemAlloc(void **memory, size_t bytes) {
    Call call(__func__);
    if (cudaMalloc(memory, bytes) != cudaSuccess)
        return ncclUnhandledCudaError;
    registrable.insert(*memory);
    return ncclSuccess;
}

ncclResult_t ncclMemFree(void *memory) {
    Call call(__func__);
    for (const auto &[comm, stream] : streams_used)
        if (!comm->aborted && comm->windows.count((char *)memory) && !comm->error && !sticky_error)
            report("ncclMemFree of a window that is still registered");
    if (!registrable.erase(memory))
        report("ncclMemFree of memory that ncclMemAlloc did not give");
    return cudaFree(memory) == cudaSuccess ? ncclSuccess : ncclUnhandledCudaError;
}

/* As on a non-blocking communicator, the handle comes later. */
ncclResult_t ncclCommWindowRegister(ncclComm_t comm, void *memory, size_t bytes, ncclWindow_t *window, int flags) {
    Call call(__func__);
    expect_ready(comm);
    *window = nullptr;
    if (!registrable.count(memory) || !is_device_memory(memory, bytes) || flags != NCCL_WIN_COLL_SYMMETRIC)
        report("a window that is not symmetric, or whose memory ncclMemAlloc did not give");
    if (fault_strikes("window"))
        return ncclSystemError;
    if (!setting("ZC_SIM_PEER_ACCESS", 1))
        return ncclSuccess;
    comm->unfinished = [=] {
        if (draw(2))
            return false;
        comm->windows[(char *)memory] = bytes;
        *window = (ncclWindow_t)memory;
        return true;
    };
    return ncclInProgress;
}

ncclResult_t ncclCommWindowDeregister(ncclComm_t comm, ncclWindow_t window) {
    Call call(__func__);
    expect_ready(comm);
    if (comm->in_flight || !comm->windows.erase((char *)window))
        report("ncclCommWindowDeregister of a window that may be in use, or is not registered");
    return ncclSuccess;
}

ncclResult_t ncclGroupStart() {
    group_depth++;
    return ncclSuccess;
}

ncclResult_t ncclGroupEnd() {
    Call call(__func__);
    return --group_depth || !grouped ? ncclSuccess : launch(std::shared_ptr<Operation>(std::move(grouped)));
}

ncclResult_t ncclSend(const void *data, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
    return point_to_point(true, data, count, type, peer, comm, stream);
}

ncclResult_t ncclRecv(void *data, size_t count, ncclDataType_t type, int peer, ncclComm_t comm, cudaStream_t stream) {
    return point_to_point(false, data, count, type, peer, comm, stream);
}

ncclResult_t ncclBroadcast(const void *send, void *receive, size_t count, ncclDataType_t type, int root,
                           ncclComm_t comm, cudaStream_t stream) {
    Call call(__func__);
    size_t bytes = count * size_of(type);
    expect_output(stream, receive, bytes, __func__);
    return collective(comm, stream, send, bytes, zc_mix(zc_mix(1, type), (uint64_t)root),
                      [=](Operation &done) { memcpy(receive, done.inputs.at(root).data(), bytes); });
}

ncclResult_t ncclAllGather(const void *send, void *receive, size_t count, ncclDataType_t type, ncclComm_t comm,
                           cudaStream_t stream) {
    Call call(__func__);
    expect_ready(comm);
    size_t bytes = count * size_of(type), whole = bytes * comm->members.size();
    char *to = (char *)receive;
    const char *from = (const char *)send;
    /* In place, this rank's own part keeps its bytes, so others may read it meanwhile. */
    for (char *part = to; part < to + whole; part += bytes)
        if (part != from)
            expect_output(stream, part, bytes, __func__);
    if (from + bytes > to && from < to + whole && from != to + bytes * comm->me)
        report("an all-gather whose input overlaps its output, but not in place");
    uint64_t signature = zc_mix(zc_mix(2, type), place_in_window(comm, receive, whole));
    return collective(comm, stream, send, bytes, signature, [=](Operation &done) {
        for (size_t i = 0; i < done.inputs.size(); i++)
            memcpy((char *)receive + i * bytes, done.inputs[i].data(), bytes);
    });
}

ncclResult_t ncclAllReduce(const void *send, void *receive, size_t count, ncclDataType_t type, ncclRedOp_t op,
                           ncclComm_t comm, cudaStream_t stream) {
    Call call(__func__);
    expect_output(stream, receive, count * size_of(type), __func__);
    return collective(comm, stream, send, count * size_of(type), zc_mix(zc_mix(3, type), op),
                      [=](Operation &done) { reduction_of(type)(done, receive, 0, count, op); });
}

ncclResult_t ncclReduceScatter(const void *send, void *receive, size_t count, ncclDataType_t type, ncclRedOp_t op,
                               ncclComm_t comm, cudaStream_t stream) {
    Call call(__func__);
    expect_ready(comm);
    size_t bytes = count * size_of(type), whole = bytes * comm->members.size(), me = (size_t)comm->me;
    expect_output(stream, receive, bytes, __func__);
    const char *from = (const char *)send, *to = (char *)receive;
    if (to + bytes > from && to < from + whole && to != from + bytes * me)
        report("a reduce-scatter whose output overlaps its input, but not in place");
    return collective(comm, stream, send, whole, zc_mix(zc_mix(4, type), op),
                      [=](Operation &done) { reduction_of(type)(done, receive, me * count, count, op); });
}
