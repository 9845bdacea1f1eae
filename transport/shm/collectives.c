/* Every collective takes the same steps: meet, read the peers' data, and meet again so that they may reuse it.
 * If any member's data must be staged, all members take them once for each piece. */
#include "base/numbers.h"
#include "cpu/kernels.h"
#include "transport/reduce.h"
#include "transport/shm/board.h"

/* Results of up to so many bytes are left in the caches, for whoever reads them next. */
enum { LARGEST_WARM_RESULT = 8 << 20 };
/* From so many elements, an all-reduce is worth one more round, to share out the sums. */
enum { LEAST_SLICED = 1 << 14 };
/* Elements of a slice: few enough that their result is copied out from the core's own cache. */
enum { REDUCED_AT_ONCE = 1 << 15 };

static const char *const kind_names[] = {"barrier",        "broadcast",  "all-gather",
                                         "reduce-scatter", "all-reduce", "all-to-all"};

typedef struct progress {
    zc_shm *shm;
    const zc_collective *op;
    zc_ranks group;
    int me;       /* an index into the group */
    size_t parts; /* of `send`: one for each member, or one for all */
    size_t item, piece_limit;
    zc_notice notices[ZC_SHM_MAX_RANKS];
} progress;

/* Where the members' slices of an all-reduce's piece begin. */
static size_t slice_start(const progress *d, int member, size_t count) {
    return zc_slice_start(count, member, d->group.count);
}

static bool is_sliced(const progress *d) {
    return d->op->kind == ZC_ALL_REDUCE && d->op->count >= LEAST_SLICED;
}

static void stage_piece(const progress *d, size_t first, size_t count) {
    if (d->notices[d->me].region != ZC_STAGED || !count)
        return;
    char *staging = zc_board_staging(d->shm, d->shm->interface.rank);
    const char *send = (const char *)d->op->send + first * d->item;
    if (is_sliced(d)) {
        size_t begin = slice_start(d, d->me, count) * d->item, end = slice_start(d, d->me + 1, count) * d->item;
        memcpy(staging, send, begin);
        memcpy(staging + end, send + end, count * d->item - end);
        return;
    }
    for (size_t part = 0; part < d->parts; part++)
        memcpy(staging + part * d->piece_limit * d->item, send + part * d->op->count * d->item, count * d->item);
}

/* What a member has for this rank, or NULL. */
static const void *piece_from(const progress *d, int member, size_t first) {
    size_t part = d->parts > 1 ? (size_t)zc_part_for(d->me, d->group.count, d->op->interleave) : 0;
    const zc_notice *notice = &d->notices[member];
    if (notice->region == ZC_NO_DATA)
        return NULL;
    if (notice->region == ZC_STAGED && member != d->me)
        return zc_board_staging(d->shm, d->group.members[member]) + part * d->piece_limit * d->item;
    const char *data = member == d->me ? d->op->send : zc_board_resolve(d->shm, notice);
    return data + (part * d->op->count + first) * d->item;
}

static void copy_piece(const progress *d, int member, size_t to, size_t first, size_t count) {
    const void *from = piece_from(d, member, first);
    size_t result_bytes = d->op->count * d->item * (d->op->kind == ZC_BROADCAST ? 1 : (size_t)d->group.count);
    size_t run = result_bytes <= LARGEST_WARM_RESULT ? ZC_LARGEST_CACHED / d->item : count;
    zc_dtype dtype = d->op->dtype;
    for (size_t at = 0; d->op->receive && from && at < count; at += run)
        d->shm->cpu->convert(d->shm->cpu, NULL, zc_element(d->op->receive, dtype, to + first + at), dtype,
                             zc_element(from, dtype, at), dtype, zc_min(run, count - at));
}

static void sum_piece(const progress *d, size_t first, size_t count) {
    const void *sources[ZC_SHM_MAX_RANKS];
    zc_sum_job job = {.out = zc_element(d->op->receive, d->op->receive_dtype, first),
                      .out_dtype = d->op->receive_dtype,
                      .source_dtype = d->op->dtype,
                      .sources = sources,
                      .count = count,
                      .accumulate = d->op->accumulate,
                      .squares = d->op->squares};
    for (int member = 0; member < d->group.count; member++) {
        sources[job.source_count] = piece_from(d, member, first);
        job.source_count += sources[job.source_count] != NULL;
    }
    d->shm->cpu->sum(d->shm->cpu, NULL, &job);
}

/* From `begin` in the piece at `first`. */
static void reduce_range(const progress *d, size_t first, size_t begin, size_t count, char *out) {
    const void *sources[ZC_SHM_MAX_RANKS] = {0};
    for (int member = 0; member < d->group.count; member++)
        sources[member] = zc_element(piece_from(d, member, first), d->op->dtype, begin);
    zc_reduce_in_order(d->shm->cpu, d->op->op, d->op->dtype, sources, d->group.count, count, out, d->shm->scratch);
}

/* A slice's result replaces what the next member staged for it, which is in the reducer's cache by then. */
static char *results_of(const progress *d, int member) {
    return zc_board_staging(d->shm, d->group.members[(member + 1) % d->group.count]);
}

static void all_reduce_piece(const progress *d, size_t first, size_t count) {
    char *out = zc_element(d->op->receive, d->op->dtype, first);
    if (!is_sliced(d)) {
        reduce_range(d, first, 0, count, out);
        return;
    }
    size_t end = slice_start(d, d->me + 1, count);
    for (size_t at = slice_start(d, d->me, count); at < end; at += REDUCED_AT_ONCE) {
        size_t run = zc_min(REDUCED_AT_ONCE, end - at);
        char *result = results_of(d, d->me) + at * d->item;
        reduce_range(d, first, at, run, result);
        memcpy(out + at * d->item, result, run * d->item);
    }
    if (!zc_board_meet(d->shm, d->group, NULL, NULL))
        return;
    for (int member = 0; member < d->group.count; member++) {
        size_t at = slice_start(d, member, count) * d->item;
        if (member != d->me)
            memcpy(out + at, results_of(d, member) + at, slice_start(d, member + 1, count) * d->item - at);
    }
}

static void read_piece(const progress *d, size_t first, size_t count) {
    if (d->op->kind == ZC_REDUCE_SCATTER)
        sum_piece(d, first, count);
    else if (d->op->kind == ZC_ALL_REDUCE)
        all_reduce_piece(d, first, count);
    else if (d->op->kind == ZC_BROADCAST)
        copy_piece(d, d->op->root, 0, first, count);
    else
        for (int member = 0; member < d->group.count; member++)
            copy_piece(d, member, (size_t)member * d->op->count, first, count);
}

static bool members_agree(const progress *d) {
    const zc_notice *first = &d->notices[0];
    for (int member = 1; member < d->group.count; member++) {
        const zc_notice *other = &d->notices[member];
        if (other->kind == first->kind && other->count == first->count && other->dtype == first->dtype &&
            other->detail == first->detail)
            continue;
        zc_fault_raise(d->shm->fault, ZC_ERR_USAGE,
                       "collectives differ in kind, size, group, root or operation: rank %d began its %s with %zu %s, "
                       "and rank %d its %s with %zu %s",
                       d->group.members[0], kind_names[first->kind], (size_t)first->count,
                       zc_dtype_name((zc_dtype)first->dtype), d->group.members[member], kind_names[other->kind],
                       (size_t)other->count, zc_dtype_name((zc_dtype)other->dtype));
        return false;
    }
    return true;
}

static zc_notice describe(const progress *d) {
    const zc_collective *op = d->op;
    uint64_t detail = zc_mix(op->op, (uint64_t)op->root);
    for (int member = 0; member < d->group.count; member++)
        detail = zc_mix(detail, (uint64_t)d->group.members[member]);
    zc_notice notice = {
        .count = op->count, .kind = (int32_t)op->kind, .dtype = (int32_t)op->dtype, .detail = (int32_t)detail};
    bool gives = op->kind != ZC_BROADCAST || op->root == d->me;
    zc_board_locate(d->shm, gives ? op->send : NULL, d->parts * op->count * d->item, &notice);
    /* An all-reduce may overwrite its input while peers still read. */
    if (op->kind == ZC_ALL_REDUCE)
        notice.region = ZC_STAGED;
    return notice;
}

void zc_shm_run_collective(zc_shm *shm, const zc_collective *op) {
    progress d;
    d.shm = shm;
    d.op = op;
    d.group = op->group.count ? op->group : (zc_ranks){shm->everyone, shm->interface.size};
    for (d.me = 0; d.me < d.group.count && d.group.members[d.me] != shm->interface.rank;)
        d.me++;
    if (d.me == d.group.count) {
        zc_fault_raise(shm->fault, ZC_ERR_USAGE, "rank %d began its %s in a group that it is not part of",
                       shm->interface.rank, kind_names[op->kind]);
        return;
    }
    shm->may_spin &= !op->overlaps;
    shm->overlaps = op->overlaps;
    d.parts = op->kind == ZC_REDUCE_SCATTER || op->kind == ZC_ALL_TO_ALL ? (size_t)d.group.count : 1;
    d.item = zc_dtype_size(op->dtype);
    d.piece_limit = ZC_STAGING_BYTES / zc_max(d.item, sizeof(float)) / d.parts / ZC_BLOCK * ZC_BLOCK;

    zc_notice mine = d.notices[d.me] = describe(&d);
    bool alone = d.group.count == 1;
    if (!alone)
        stage_piece(&d, 0, zc_min(op->count, d.piece_limit));
    if (!zc_board_meet(shm, d.group, &mine, d.notices) || !members_agree(&d))
        return;
    bool staged = op->kind == ZC_ALL_REDUCE;
    for (int member = 0; member < d.group.count; member++)
        staged |= !alone && d.notices[member].region == ZC_STAGED;

    size_t piece = staged ? d.piece_limit : op->count;
    for (size_t first = 0; first < op->count; first += piece) {
        size_t count = zc_min(piece, op->count - first);
        if (first) {
            stage_piece(&d, first, count);
            if (!zc_board_meet(shm, d.group, NULL, NULL))
                return;
        }
        read_piece(&d, first, count);
        if (!zc_board_meet(shm, d.group, NULL, NULL))
            return;
    }
}
