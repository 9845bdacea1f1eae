/* Collectives made of sends and receives, so a group needs no setting up. An all-reduce sums in the group's order, and
 * has the bits that one node gives. */
#include "transport/cluster/session.h"
#include "transport/reduce.h"

typedef struct group {
    const int *members; /* NULL for the world */
    int count, me;
} group;

static int member_of(const group *among, int index) {
    return among->members ? among->members[index] : index;
}

static bool has_failed(const zc_cluster *cluster) {
    return zc_fault_raised(cluster->cpu->fault);
}

static bool is_on_this_node(const zc_cluster *cluster, int rank) {
    return cluster->node && rank / cluster->node_size == cluster->interface.rank / cluster->node_size;
}

/* At most one send and one receive for each peer, before they are awaited. */
static void post(zc_cluster *cluster, bool is_send, int peer, const void *data, size_t bytes) {
    if (!bytes || has_failed(cluster))
        return;
    if (is_on_this_node(cluster, peer) && !cluster->network->reaches_own_node)
        cluster->local[cluster->local_count++] =
            (zc_transfer){is_send, peer % cluster->node_size, (void *)data, bytes, ZC_U8};
    else
        cluster->network->post(cluster->network, is_send, peer, (void *)data, bytes);
}

/* Waits for the network, and for these transfers within the node. False once the job has failed. */
static bool await_with(zc_cluster *cluster, const zc_transfer *local, size_t count) {
    if (count)
        zc_shm_run_transfers((zc_shm *)cluster->node, local, count, cluster->network);
    if (!has_failed(cluster))
        cluster->network->wait(cluster->network);
    return !has_failed(cluster);
}

static bool await_posted(zc_cluster *cluster) {
    size_t count = cluster->local_count;
    cluster->local_count = 0;
    return await_with(cluster, cluster->local, count);
}

/* With every `step`th member, starting from this one. `parts` says whether each gets a part of its own. */
static bool exchange(zc_cluster *cluster, const group *among, const zc_collective *op, const char *send, bool parts,
                     char *receive, int step) {
    size_t bytes = op->count * zc_dtype_size(op->dtype);
    for (int distance = step; distance < among->count; distance += step) {
        int from = (among->me + among->count - distance) % among->count, to = (among->me + distance) % among->count;
        post(cluster, false, member_of(among, from), receive + (size_t)from * bytes, bytes);
        post(cluster, true, member_of(among, to), send + (parts ? (size_t)to * bytes : 0), bytes);
    }
    return await_posted(cluster);
}

/* The members on each node, if the group is a run of whole nodes; otherwise 1. */
static int members_per_node(const zc_cluster *cluster, const group *among) {
    bool whole =
        cluster->node && among->count % cluster->node_size == 0 && member_of(among, 0) % cluster->node_size == 0;
    for (int i = 1; whole && i < among->count; i++)
        whole = member_of(among, i) == member_of(among, 0) + i;
    return whole ? cluster->node_size : 1;
}

/* A shard crosses to each other node once, and spreads there through shared memory. */
static void all_gather(zc_cluster *cluster, const group *among, const zc_collective *op) {
    void *whole = op->receive ? op->receive : op->scratch;
    int step = members_per_node(cluster, among);
    if (exchange(cluster, among, op, op->send, false, whole, step) && step == 1)
        cluster->cpu->convert(cluster->cpu, NULL, zc_element(whole, op->dtype, (size_t)among->me * op->count),
                              op->dtype, op->send, op->dtype, op->count);
    for (int first = 0; step > 1 && first < among->count; first += step) {
        int mine = first + among->me % step;
        zc_shm_run_collective(
            (zc_shm *)cluster->node,
            &(zc_collective){
                ZC_ALL_GATHER,
                .send = mine == among->me ? op->send : zc_element(whole, op->dtype, (size_t)mine * op->count),
                op->receive ? zc_element(whole, op->dtype, (size_t)first * op->count) : NULL, op->count, op->dtype});
    }
}

/* Along a binomial tree of one member from each node, and from those through shared memory. */
static void broadcast(zc_cluster *cluster, const group *among, const zc_collective *op) {
    size_t bytes = op->count * zc_dtype_size(op->dtype);
    int step = members_per_node(cluster, among), distance = (among->me + among->count - op->root) % among->count;
    if (!distance)
        cluster->cpu->copy(cluster->cpu, NULL, op->receive, op->send, bytes);
    for (int reach = step; distance % step == 0 && reach < among->count; reach *= 2) {
        if (distance < reach && distance + reach < among->count)
            post(cluster, true, member_of(among, (among->me + reach) % among->count), op->receive, bytes);
        else if (distance >= reach && distance < 2 * reach)
            post(cluster, false, member_of(among, (among->me + among->count - reach) % among->count), op->receive,
                 bytes);
        await_posted(cluster);
    }
    if (step > 1)
        zc_shm_run_collective(
            (zc_shm *)cluster->node,
            &(zc_collective){
                ZC_BROADCAST, {0}, op->receive, op->receive, op->count, op->dtype, .root = op->root % step});
}

/* Each member combines a slice, and sends the result to all. */
static bool all_reduce_piece(zc_cluster *cluster, const group *among, const zc_collective *op, size_t first,
                             size_t count) {
    size_t item = zc_dtype_size(op->dtype), begin = zc_slice_start(count, among->me, among->count);
    size_t own = zc_slice_start(count, among->me + 1, among->count) - begin;
    const char *send = zc_element(op->send, op->dtype, first);
    char *receive = zc_element(op->receive, op->dtype, first);
    for (int member = 0; member < among->count; member++) {
        size_t at = zc_slice_start(count, member, among->count), end = zc_slice_start(count, member + 1, among->count);
        char *part = cluster->parts + (size_t)member * own * item;
        cluster->sources[member] = member == among->me ? send + begin * item : part;
        if (member != among->me) {
            post(cluster, false, member_of(among, member), part, own * item);
            post(cluster, true, member_of(among, member), send + at * item, (end - at) * item);
        }
    }
    if (!await_posted(cluster))
        return false;
    zc_reduce_in_order(cluster->cpu, op->op, op->dtype, cluster->sources, among->count, own, receive + begin * item,
                       cluster->totals);
    for (int member = 0; member < among->count; member++) {
        size_t at = zc_slice_start(count, member, among->count), end = zc_slice_start(count, member + 1, among->count);
        if (member != among->me) {
            post(cluster, false, member_of(among, member), receive + at * item, (end - at) * item);
            post(cluster, true, member_of(among, member), receive + begin * item, own * item);
        }
    }
    return await_posted(cluster);
}

static void all_reduce(zc_cluster *cluster, const group *among, const zc_collective *op) {
    size_t members = (size_t)among->count;
    size_t piece = cluster->room / sizeof(double) / members / ZC_BLOCK * ZC_BLOCK * members;
    for (size_t at = 0; at < op->count && all_reduce_piece(cluster, among, op, at, zc_min(op->count - at, piece));)
        at += piece;
}

static bool run_on_this_node(const zc_cluster *cluster, zc_collective op) {
    int members[ZC_SHM_MAX_RANKS];
    for (int i = 0; i < op.group.count; i++) {
        if (i == ZC_SHM_MAX_RANKS || !is_on_this_node(cluster, op.group.members[i]))
            return false;
        members[i] = op.group.members[i] % cluster->node_size;
    }
    op.group.members = members;
    if (op.group.count)
        zc_shm_run_collective((zc_shm *)cluster->node, &op);
    return op.group.count;
}

static bool find_own_place(const zc_cluster *cluster, zc_ranks ranks, group *among) {
    int rank = cluster->interface.rank;
    *among = ranks.count ? (group){ranks.members, ranks.count} : (group){NULL, cluster->interface.size, rank};
    while (among->me < among->count && member_of(among, among->me) != rank)
        among->me++;
    if (among->me == among->count)
        zc_fault_raise(cluster->cpu->fault, ZC_ERR_USAGE,
                       "rank %d began a collective in a group that it is not part of", rank);
    return among->me < among->count;
}

void zc_cluster_run_collective(zc_cluster *cluster, const zc_collective *op) {
    size_t bytes = op->count * zc_dtype_size(op->dtype);
    uint8_t nothing = 0;
    group among;
    if (has_failed(cluster) || !find_own_place(cluster, op->group, &among) || run_on_this_node(cluster, *op))
        return;
    if (op->kind == ZC_REDUCE_SCATTER)
        zc_fault_raise(cluster->cpu->fault, ZC_ERR_USAGE, "rank %d began a reduce-scatter between nodes",
                       cluster->interface.rank);
    else if (among.count == 1)
        cluster->cpu->copy(cluster->cpu, NULL, op->receive, op->send, op->receive ? bytes : 0);
    else if (op->kind == ZC_ALL_GATHER)
        all_gather(cluster, &among, op);
    else if (op->kind == ZC_BROADCAST)
        broadcast(cluster, &among, op);
    else if (op->kind != ZC_ALL_TO_ALL)
        all_reduce(cluster, &among,
                   op->kind == ZC_BARRIER ? &(zc_collective){.send = &nothing, &nothing, 1, ZC_U8} : op);
    else if (exchange(cluster, &among, op, op->send, true, op->receive, 1))
        cluster->cpu->copy(cluster->cpu, NULL, (char *)op->receive + (size_t)among.me * bytes,
                           (const char *)op->send + (size_t)among.me * bytes, bytes);
}

/* Both ends must choose alike, so only the peer decides the way. */
void zc_cluster_run_transfers(zc_cluster *cluster, zc_transfer *transfers, size_t count) {
    size_t local = 0;
    for (size_t i = 0; i < count; i++) {
        zc_transfer transfer = transfers[i];
        if (is_on_this_node(cluster, transfer.peer)) {
            transfer.peer %= cluster->node_size;
            transfers[local++] = transfer;
        } else {
            post(cluster, transfer.is_send, transfer.peer, transfer.data,
                 transfer.count * zc_dtype_size(transfer.dtype));
        }
    }
    await_with(cluster, transfers, local);
}
