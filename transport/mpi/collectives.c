/* As with NCCL, a reduce-scatter is an exchange of shards and then the owner's sum in fp32. */
#include <math.h>
#include <stdlib.h>
#include <time.h>

#include "base/machine.h"
#include "base/numbers.h"
#include "transport/mpi/session.h"

enum { BUSY_POLLS = 8, SHORTEST_PAUSE_NS = 20000, LONGEST_PAUSE_NS = 1000000, PAUSES_PER_WAIT = 100 };

bool zc_mpi_check(const zc_mpi *mpi, int error) {
    char text[ZC_MPI_LONGEST_ERROR] = "";
    if (error) {
        mpi->call.Error_string(error, text, &(int){0});
        zc_fault_raise(mpi->cpu->fault, ZC_ERR_SYSTEM, "MPI failed on rank %d: %s", mpi->interface.rank, text);
    }
    return !zc_fault_raised(mpi->cpu->fault);
}

/* NULL once the job has failed. */
static zc_mpi_handle *new_request(zc_mpi *mpi) {
    if (mpi->request_count == mpi->request_room) {
        zc_mpi_handle *grown = realloc(mpi->requests, (2 * mpi->request_room + 1) * sizeof *grown);
        if (!grown) {
            zc_fault_raise(mpi->cpu->fault, ZC_ERR_MEMORY, "rank %d is out of memory", mpi->interface.rank);
            return NULL;
        }
        mpi->requests = grown;
        mpi->request_room = 2 * mpi->request_room + 1;
    }
    return zc_fault_raised(mpi->cpu->fault) ? NULL : &mpi->requests[mpi->request_count++];
}

void zc_mpi_post(zc_mpi *mpi, bool is_send, int peer, const void *data, size_t bytes) {
    zc_mpi_handle world = mpi->groups[0].handle, *request;
    for (size_t at = 0; at < bytes && (request = new_request(mpi)); at += ZC_MPI_PIECE_BYTES) {
        int count = (int)zc_min(bytes - at, ZC_MPI_PIECE_BYTES);
        zc_mpi_check(mpi,
                     is_send ? mpi->call.Isend((const char *)data + at, count, mpi->call.uint8, peer, 0, world, request)
                             : mpi->call.Irecv((char *)data + at, count, mpi->call.uint8, peer, 0, world, request));
    }
}

/* MPI moves data only while it is polled, and its own waits spin. A pause grows with the time already waited. */
bool zc_mpi_settle(zc_mpi *mpi) {
    double start = zc_now();
    for (int polls = 0, done = 0; !zc_fault_raised(mpi->cpu->fault); polls++) {
        if (!zc_mpi_check(mpi, mpi->call.Testall((int)mpi->request_count, mpi->requests, &done, NULL)) || done)
            break;
        double pause = fmin(LONGEST_PAUSE_NS, SHORTEST_PAUSE_NS + 1e9 * (zc_now() - start) / PAUSES_PER_WAIT);
        if (polls % BUSY_POLLS == BUSY_POLLS - 1)
            nanosleep(&(struct timespec){0, (long)pause}, NULL);
    }
    mpi->request_count = 0;
    return !zc_fault_raised(mpi->cpu->fault);
}

static int member_of(const zc_mpi_group *group, int index) {
    return group->members ? group->members[index] : index;
}

static bool is_on_this_node(const zc_mpi *mpi, int rank) {
    return mpi->node && rank / mpi->node_size == mpi->interface.rank / mpi->node_size;
}

/* With every `step`th member, starting from this one. `parts` says whether each gets a part of its own. */
static bool exchange(zc_mpi *mpi, const zc_mpi_group *group, const zc_collective *op, const char *send, bool parts,
                     char *receive, int step) {
    size_t bytes = op->count * zc_dtype_size(op->dtype);
    for (int distance = step; distance < group->count; distance += step) {
        int from = (group->me + group->count - distance) % group->count, to = (group->me + distance) % group->count;
        zc_mpi_post(mpi, false, member_of(group, from), receive + (size_t)from * bytes, bytes);
        zc_mpi_post(mpi, true, member_of(group, to), send + (parts ? zc_part_for(op, to) * bytes : 0), bytes);
    }
    return zc_mpi_settle(mpi);
}

static void reduce_scatter(zc_mpi *mpi, const zc_mpi_group *group, const zc_collective *op) {
    void *own = zc_element(op->send ? op->send : op->scratch, op->dtype,
                           (op->send ? zc_part_for(op, group->me) : (size_t)group->me) * op->count);
    if (!op->send)
        memset(own, 0, op->count * zc_dtype_size(op->dtype));
    if (!exchange(mpi, group, op, op->send ? op->send : own, op->send, op->scratch, 1))
        return;
    for (int member = 0; member < group->count; member++)
        mpi->sources[member] =
            member == group->me ? own : zc_element(op->scratch, op->dtype, (size_t)member * op->count);
    mpi->cpu->sum(mpi->cpu, NULL,
                  &(zc_sum_job){op->receive, op->receive_dtype, op->dtype, mpi->sources, (size_t)group->count,
                                op->count, op->accumulate, op->squares});
}

static bool has_whole_nodes(const zc_mpi *mpi, const zc_mpi_group *group) {
    bool whole = mpi->node && group->count % mpi->node_size == 0 && member_of(group, 0) % mpi->node_size == 0;
    for (int i = 1; whole && i < group->count; i++)
        whole = member_of(group, i) == member_of(group, 0) + i;
    return whole;
}

/* A shard crosses to each other node once, and spreads there through shared memory. */
static void all_gather(zc_mpi *mpi, const zc_mpi_group *group, const zc_collective *op) {
    void *whole = op->receive ? op->receive : op->scratch;
    int step = has_whole_nodes(mpi, group) ? mpi->node_size : 1;
    if (exchange(mpi, group, op, op->send, false, whole, step) && step == 1)
        mpi->cpu->convert(mpi->cpu, NULL, zc_element(whole, op->dtype, (size_t)group->me * op->count), op->dtype,
                          op->send, op->dtype, op->count);
    for (int first = 0; step > 1 && first < group->count; first += step) {
        int mine = first + group->me % step;
        zc_shm_run_collective(
            (zc_shm *)mpi->node,
            &(zc_collective){
                ZC_ALL_GATHER,
                .send = mine == group->me ? op->send : zc_element(whole, op->dtype, (size_t)mine * op->count),
                op->receive ? zc_element(whole, op->dtype, (size_t)first * op->count) : NULL, op->count, op->dtype});
    }
}

static void broadcast(zc_mpi *mpi, const zc_mpi_group *group, const zc_collective *op) {
    size_t bytes = op->count * zc_dtype_size(op->dtype);
    zc_mpi_handle *request;
    if (op->root == group->me)
        mpi->cpu->copy(mpi->cpu, NULL, op->receive, op->send, bytes);
    for (size_t at = 0; at < bytes && (request = new_request(mpi)); at += ZC_MPI_PIECE_BYTES)
        zc_mpi_check(mpi, mpi->call.Ibcast((char *)op->receive + at, (int)zc_min(bytes - at, ZC_MPI_PIECE_BYTES),
                                           mpi->call.uint8, op->root, group->handle, request));
    zc_mpi_settle(mpi);
}

/* 16-bit values are combined in fp32. */
static void all_reduce(zc_mpi *mpi, const zc_mpi_group *group, const zc_collective *op) {
    zc_dtype wide = zc_dtype_is_trainable(op->dtype) ? ZC_F32 : op->dtype;
    zc_mpi_handle types[] =
        {[ZC_F32] = mpi->call.float32, [ZC_F64] = mpi->call.float64, mpi->call.int64, mpi->call.uint8},
                  *request;
    size_t piece = sizeof mpi->widened / zc_dtype_size(wide);
    for (size_t at = 0; at < op->count && (request = new_request(mpi)); at += piece) {
        size_t count = zc_min(op->count - at, piece);
        void *receive = zc_element(op->receive, op->dtype, at), *place = wide == op->dtype ? receive : mpi->widened;
        void *in_place = (void *)1; /* NOLINT(performance-no-int-to-ptr) */
        mpi->cpu->convert(mpi->cpu, NULL, place, wide, zc_element(op->send, op->dtype, at), op->dtype, count);
        zc_mpi_check(mpi, mpi->call.Iallreduce(in_place, place, (int)count, types[wide], mpi->call.operations[op->op],
                                               group->handle, request));
        if (zc_mpi_settle(mpi))
            mpi->cpu->convert(mpi->cpu, NULL, receive, op->dtype, place, wide, count);
    }
}

static bool run_on_this_node(const zc_mpi *mpi, zc_collective op) {
    int members[ZC_SHM_MAX_RANKS];
    for (int i = 0; i < op.group.count; i++) {
        if (i == ZC_SHM_MAX_RANKS || !is_on_this_node(mpi, op.group.members[i]))
            return false;
        members[i] = op.group.members[i] % mpi->node_size;
    }
    op.group.members = members;
    if (op.group.count)
        zc_shm_run_collective((zc_shm *)mpi->node, &op);
    return op.group.count;
}

static const zc_mpi_group *find_group(const zc_mpi *mpi, zc_ranks ranks) {
    static const zc_mpi_group alone = {.count = 1};
    if (ranks.count <= 1)
        return ranks.count ? &alone : &mpi->groups[0];
    for (const zc_mpi_group *group = mpi->groups + 1; group < mpi->groups + mpi->group_count; group++)
        if (group->count == ranks.count &&
            memcmp(group->members, ranks.members, (size_t)ranks.count * sizeof(int)) == 0)
            return group;
    zc_fault_raise(mpi->cpu->fault, ZC_ERR_USAGE, "rank %d began a collective in a group that was never formed",
                   mpi->interface.rank);
    return NULL;
}

void zc_mpi_run_collective(zc_mpi *mpi, const zc_collective *op) {
    const zc_mpi_group *group = run_on_this_node(mpi, *op) ? NULL : find_group(mpi, op->group);
    size_t bytes = op->count * zc_dtype_size(op->dtype);
    uint8_t nothing = 0;
    if (!group || zc_fault_raised(mpi->cpu->fault))
        return;
    if (op->kind == ZC_REDUCE_SCATTER)
        reduce_scatter(mpi, group, op);
    else if (group->count == 1)
        mpi->cpu->copy(mpi->cpu, NULL, op->receive, op->send, op->receive ? bytes : 0);
    else if (op->kind == ZC_ALL_GATHER)
        all_gather(mpi, group, op);
    else if (op->kind == ZC_BROADCAST)
        broadcast(mpi, group, op);
    else if (op->kind != ZC_ALL_TO_ALL)
        all_reduce(mpi, group, op->kind == ZC_BARRIER ? &(zc_collective){.send = &nothing, &nothing, 1, ZC_U8} : op);
    else if (exchange(mpi, group, op, op->send, true, op->receive, 1))
        mpi->cpu->copy(mpi->cpu, NULL, (char *)op->receive + (size_t)group->me * bytes,
                       (const char *)op->send + (size_t)group->me * bytes, bytes);
}

/* Both ends must choose alike, so only the peer decides the way. */
void zc_mpi_run_transfers(zc_mpi *mpi, zc_transfer *transfers, size_t count) {
    size_t local = 0;
    for (size_t i = 0; i < count; i++) {
        zc_transfer transfer = transfers[i];
        if (is_on_this_node(mpi, transfer.peer)) {
            transfer.peer %= mpi->node_size;
            transfers[local++] = transfer;
        } else {
            zc_mpi_post(mpi, transfer.is_send, transfer.peer, transfer.data,
                        transfer.count * zc_dtype_size(transfer.dtype));
        }
    }
    if (local)
        zc_shm_run_transfers((zc_shm *)mpi->node, transfers, local);
    zc_mpi_settle(mpi);
}
