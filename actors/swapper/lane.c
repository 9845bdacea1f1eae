#include "actors/rig.h"

typedef struct checksum_task {
    const zc_rig *rig;
    zc_volume *volume;
    zc_piece piece;
} checksum_task;

static void seal_now(void *payload) {
    checksum_task *task = payload;
    if (!zc_fault_raised(task->rig->fault))
        zc_volume_seal(task->volume, &task->piece);
}

static void check_now(void *payload) {
    const checksum_task *task = payload;
    const char *file = zc_fault_raised(task->rig->fault) ? NULL : zc_volume_find_damage(task->volume, &task->piece);
    if (file)
        zc_fault_raise(task->rig->fault, ZC_ERR_SYSTEM,
                       "the swap file %s of rank %d is damaged: what was read is not what was written", file,
                       task->rig->comm->rank);
}

void zc_lane_seal(const zc_lane *lane, zc_volume *volume, zc_piece piece) {
    zc_queue_add(lane->rig->stream->queue, seal_now, &(checksum_task){lane->rig, volume, piece}, sizeof(checksum_task),
                 NULL, 0);
}

void zc_lane_check(const zc_lane *lane, zc_volume *volume, zc_piece piece) {
    zc_queue_add(lane->rig->stream->queue, check_now, &(checksum_task){lane->rig, volume, piece}, sizeof(checksum_task),
                 NULL, 0);
}

uint64_t zc_lane_move(zc_lane *lane, bool writes, const zc_volume *volume, zc_piece range) {
    lane->tickets++;
    zc_send_when_passed(lane->sender, lane->rig->stream,
                        ZC_MESSAGE(MOVE, zc_address(lane->rig->engine, ZC_SWAPPER), (uint64_t)lane->id, lane->tickets,
                                   writes, zc_pointer_arg(volume), range.offset, zc_pointer_arg(range.memory),
                                   zc_round_up(range.bytes, ZC_SECTOR)));
    return lane->tickets;
}

static const zc_home *home_of(const zc_lane *lane, const zc_wish *wish, zc_part part) {
    return &lane->rig->plan->buckets[wish->bucket].homes[part];
}

static zc_tier tier_of(const zc_lane *lane, const zc_wish *wish, zc_part part) {
    return lane->rig->plan->arenas[home_of(lane, wish, part)->arena].tier;
}

static size_t bytes_of(const zc_lane *lane, const zc_wish *wish, zc_part part, size_t count) {
    const zc_plan *plan = lane->rig->plan;
    return count * zc_dtype_size(zc_plan_dtype(plan, &plan->buckets[wish->bucket], part));
}

static unsigned parts_in(const zc_lane *lane, const zc_wish *wish, zc_tier tier) {
    unsigned parts = 0;
    for (zc_part part = 0; part < ZC_PART_COUNT; part++)
        if (home_of(lane, wish, part)->arena && tier_of(lane, wish, part) == tier)
            parts |= ZC_PART(part);
    return parts & (wish->reads | wish->writes);
}

/* Those that a GPU must copy, to its kernels or to the CPU's. */
static unsigned parts_across(const zc_lane *lane, const zc_wish *wish) {
    if (!lane->rig->plan->on_gpu)
        return 0;
    return wish->on_host ? parts_in(lane, wish, ZC_TIER_DEVICE)
                         : parts_in(lane, wish, ZC_TIER_HOST) | parts_in(lane, wish, ZC_TIER_DISK);
}

static unsigned parts_in_ring(const zc_lane *lane, const zc_wish *wish) {
    return parts_in(lane, wish, ZC_TIER_DISK) | (wish->on_host ? parts_across(lane, wish) : 0);
}

bool zc_lane_is_needed(const zc_lane *lane, zc_wish wish) {
    return parts_in(lane, &wish, ZC_TIER_DISK) | parts_in(lane, &wish, ZC_TIER_HOST) | parts_across(lane, &wish);
}

static size_t capacity(const zc_lane *lane) {
    return lane->rig->plan->arenas[ZC_ARENA_LANES + lane->id].bytes;
}

static size_t bytes_before(const zc_lane *lane, const zc_loan *loan, zc_part end) {
    size_t bytes = 0;
    for (zc_part part = 0; part < end; part++)
        bytes += loan->held & ZC_PART(part)
                     ? zc_round_up(bytes_of(lane, &loan->wish, part, loan->wish.count), ZC_SECTOR)
                     : 0;
    return bytes;
}

static char *place_in(const zc_lane *lane, const zc_loan *loan, zc_part part) {
    return (char *)lane->rig->arenas[ZC_ARENA_LANES + lane->id] + loan->at % capacity(lane) +
           bytes_before(lane, loan, part);
}

static zc_volume *volume_of(const zc_lane *lane, const zc_loan *loan, zc_part part) {
    return &lane->rig->volumes[home_of(lane, &loan->wish, part)->arena];
}

/* `count` elements of a loan, from `skip` on. */
static zc_piece range_in(const zc_lane *lane, const zc_loan *loan, zc_part part, size_t skip, size_t count) {
    const zc_home *home = home_of(lane, &loan->wish, part);
    size_t first = loan->wish.first + skip;
    return (zc_piece){home->first_piece + first / lane->rig->plan->piece,
                      home->at + bytes_of(lane, &loan->wish, part, first),
                      place_in(lane, loan, part) + bytes_of(lane, &loan->wish, part, skip),
                      bytes_of(lane, &loan->wish, part, zc_min(count, loan->wish.count - skip))};
}

/* One that was read ahead; or with `or_latest`, the last one made, whose contents are still whole. */
static zc_loan *find(zc_lane *lane, const zc_wish *wish, bool or_latest) {
    unsigned parts = parts_in_ring(lane, wish);
    for (uint64_t i = lane->first; i < lane->end; i++) {
        zc_loan *loan = &lane->loans[i % ZC_MAX_LOANS];
        if ((loan->ahead || (or_latest && i + 1 == lane->end)) && loan->wish.bucket == wish->bucket &&
            loan->wish.first == wish->first && loan->wish.count == wish->count && (loan->held & parts) == parts)
            return loan;
    }
    return NULL;
}

/* NULL if that would take the place of one that was read ahead. */
static zc_loan *make_loan(zc_lane *lane, const zc_wish *wish) {
    zc_loan loan = {.wish = *wish, .held = parts_in_ring(lane, wish)};
    size_t bytes = bytes_before(lane, &loan, ZC_PART_COUNT), room = capacity(lane);
    loan.at = lane->head % room + bytes > room ? zc_round_up(lane->head, room) : lane->head;
    for (; lane->first < lane->end; lane->first++) {
        const zc_loan *oldest = &lane->loans[lane->first % ZC_MAX_LOANS];
        if (oldest->at + room >= loan.at + bytes && lane->end - lane->first < ZC_MAX_LOANS)
            break;
        if (oldest->ahead)
            return NULL;
        lane->forgotten.ticket = zc_max(lane->forgotten.ticket, oldest->ticket);
        lane->forgotten.copied = zc_max(lane->forgotten.copied, oldest->copied);
    }
    loan.ticket = lane->forgotten.ticket;
    loan.copied = lane->forgotten.copied;
    lane->head = loan.at + bytes;
    zc_loan *place = &lane->loans[lane->end++ % ZC_MAX_LOANS];
    *place = loan;
    return place;
}

/* Before the CPU or the disk touches memory that a GPU has been asked to copy. */
static void await_copy(const zc_lane *lane, zc_mark mark) {
    lane->rig->device->finish_up_to(lane->rig->stream, mark);
}

static void fetch(zc_lane *lane, zc_loan *loan, unsigned parts) {
    size_t piece = lane->rig->plan->piece;
    for (zc_part part = 0; part < ZC_PART_COUNT; part++) {
        if (!(parts & ~loan->fetched & ZC_PART(part)))
            continue;
        zc_volume *volume = volume_of(lane, loan, part);
        zc_piece all = range_in(lane, loan, part, 0, loan->wish.count);
        loan->fetched |= ZC_PART(part);
        if (!memchr(volume->written + all.number, true, (loan->wish.count + piece - 1) / piece))
            continue;
        await_copy(lane, loan->copied);
        loan->ticket = zc_lane_move(lane, false, volume, all);
    }
}

bool zc_lane_read_ahead(zc_lane *lane, zc_wish wish, unsigned ready) {
    unsigned parts = parts_in(lane, &wish, ZC_TIER_DISK) & wish.reads & ready;
    zc_loan *loan = parts ? find(lane, &wish, false) : NULL;
    if (parts && !loan && !(loan = make_loan(lane, &wish)))
        return false;
    if (loan) {
        loan->ahead = true;
        fetch(lane, loan, parts);
    }
    return true;
}

/* A piece that was never written is zeros. */
static void check(const zc_lane *lane, const zc_loan *loan, zc_part part) {
    const zc_rig *rig = lane->rig;
    zc_volume *volume = volume_of(lane, loan, part);
    for (size_t skip = 0; skip < loan->wish.count; skip += rig->plan->piece) {
        zc_piece piece = range_in(lane, loan, part, skip, rig->plan->piece);
        if (volume->written[piece.number])
            zc_lane_check(lane, volume, piece);
        else
            rig->cpu->zero(rig->cpu, rig->stream, (void *)piece.memory, piece.bytes);
    }
}

static zc_loan *lend(zc_lane *lane, const zc_wish *wish) {
    zc_loan *loan = find(lane, wish, true);
    /* The guess was wrong. Keeping the rest of it would make each later loan push out the next one needed. */
    for (uint64_t i = lane->first; !loan && i < lane->end; i++)
        lane->loans[i % ZC_MAX_LOANS].ahead = false;
    loan = loan ? loan : make_loan(lane, wish);
    loan->ahead = false;
    unsigned reads = parts_in(lane, wish, ZC_TIER_DISK) & wish->reads;
    fetch(lane, loan, reads);
    zc_gate_hold(&lane->gate, lane->rig->stream->queue, loan->ticket);
    await_copy(lane, loan->copied);
    for (zc_part part = 0; part < ZC_PART_COUNT; part++)
        if (reads & ~loan->checked & ZC_PART(part))
            check(lane, loan, part);
    loan->checked |= reads;
    return loan;
}

static void *in_memory(const zc_lane *lane, zc_part part) {
    const zc_wish *wish = &lane->open;
    char *shard = zc_rig_shard(lane->rig, &lane->rig->plan->buckets[wish->bucket], part).data;
    return shard ? shard + bytes_of(lane, wish, part, wish->first) : NULL;
}

static void *on_host(const zc_lane *lane, zc_part part) {
    return parts_in_ring(lane, &lane->open) & ZC_PART(part) ? place_in(lane, lane->lent, part) : in_memory(lane, part);
}

static void *on_device(const zc_lane *lane, zc_part part) {
    return lane->open.on_host ? in_memory(lane, part) : lane->rig->arenas[ZC_ARENA_STAGING];
}

static zc_mark copy_across(zc_lane *lane, zc_part part, bool to_host) {
    zc_rig *rig = lane->rig;
    void *host = on_host(lane, part), *device = on_device(lane, part);
    rig->device->copy(rig->device, rig->stream, to_host ? host : device, to_host ? device : host,
                      bytes_of(lane, &lane->open, part, lane->open.count));
    zc_mark *last = tier_of(lane, &lane->open, part) == ZC_TIER_HOST ? &rig->host_homes_copied : &lane->lent->copied;
    return *last = zc_rig_mark(rig);
}

zc_borrowed zc_lane_borrow(zc_lane *lane, zc_wish wish) {
    lane->open = wish;
    lane->lent = parts_in_ring(lane, &wish) ? lend(lane, &wish) : NULL;
    if (wish.on_host && parts_in(lane, &wish, ZC_TIER_HOST))
        await_copy(lane, lane->rig->host_homes_copied);
    unsigned across = parts_across(lane, &wish);
    zc_borrowed borrowed = {{NULL}};
    for (zc_part part = 0; part < ZC_PART_COUNT; part++) {
        zc_mark copied = across & wish.reads & ZC_PART(part) ? copy_across(lane, part, wish.on_host) : 0;
        await_copy(lane, wish.on_host ? copied : 0);
        if ((wish.reads | wish.writes) & ZC_PART(part))
            borrowed.of[part] = across & ZC_PART(part) && !wish.on_host ? on_device(lane, part) : on_host(lane, part);
    }
    return borrowed;
}

static void outdate_copies(const zc_lane *writer, zc_part part) {
    const zc_home *home = home_of(writer, &writer->open, part);
    for (zc_lane *lane = writer->rig->lanes; lane < writer->rig->lanes + ZC_LANE_COUNT; lane++) {
        for (uint64_t i = lane->first; i < lane->end; i++) {
            zc_loan *loan = &lane->loans[i % ZC_MAX_LOANS];
            const zc_home *its = home_of(lane, &loan->wish, part);
            if (its->arena == home->arena && its->at == home->at &&
                loan->wish.first < writer->open.first + writer->open.count &&
                writer->open.first < loan->wish.first + loan->wish.count) {
                loan->fetched &= ~ZC_PART(part);
                loan->checked &= ~ZC_PART(part);
            }
        }
    }
}

static void write_back(zc_lane *lane, zc_part part) {
    zc_loan *loan = lane->lent;
    zc_volume *volume = volume_of(lane, loan, part);
    await_copy(lane, loan->copied);
    for (size_t skip = 0; skip < loan->wish.count; skip += lane->rig->plan->piece) {
        zc_piece piece = range_in(lane, loan, part, skip, lane->rig->plan->piece);
        zc_lane_seal(lane, volume, piece);
        volume->written[piece.number] = true;
    }
    loan->ticket = zc_lane_move(lane, true, volume, range_in(lane, loan, part, 0, loan->wish.count));
    outdate_copies(lane, part);
    loan->fetched |= ZC_PART(part);
    loan->checked |= ZC_PART(part);
}

void zc_lane_give_back(zc_lane *lane) {
    const zc_wish *wish = &lane->open;
    unsigned across = parts_across(lane, wish), on_disk = parts_in(lane, wish, ZC_TIER_DISK);
    for (zc_part part = 0; part < ZC_PART_COUNT; part++) {
        if (across & wish->writes & ZC_PART(part))
            copy_across(lane, part, !wish->on_host);
        if (on_disk & wish->writes & ZC_PART(part))
            write_back(lane, part);
    }
}

static void copy_by_pieces(zc_lane *lane, zc_copy copy, bool inward) {
    const zc_rig *rig = lane->rig;
    const zc_bucket *bucket = &rig->plan->buckets[copy.bucket];
    zc_dtype dtype = zc_plan_dtype(rig->plan, bucket, copy.part);
    bool away = zc_plan_tier(rig->plan, bucket, copy.part) != ZC_TIER_DEVICE;
    zc_device *device = away ? rig->cpu : rig->device;
    for (size_t done = 0, count; done < copy.count; done += count) {
        size_t at = copy.first + done, skip = at % rig->plan->piece;
        zc_wish wish = {copy.bucket, at - skip, zc_min(rig->plan->piece, bucket->shard - (at - skip)), .on_host = away};
        count = zc_min(copy.count - done, wish.count - skip);
        wish.reads = inward && count == wish.count ? 0 : ZC_PART(copy.part);
        wish.writes = inward ? ZC_PART(copy.part) : 0;
        void *state = zc_element(zc_lane_borrow(lane, wish).of[copy.part], dtype, skip);
        void *values = zc_element(copy.values, copy.dtype, done);
        if (inward)
            device->convert(device, rig->stream, state, dtype, values, copy.dtype, count);
        else if (copy.may_lag && copy.dtype == dtype)
            device->copy(device, rig->stream, values, state, count * zc_dtype_size(dtype));
        else
            device->convert(device, rig->stream, values, copy.dtype, state, dtype, count);
        zc_lane_give_back(lane);
    }
}

void zc_lane_copy_out(zc_lane *lane, zc_copy copy) {
    copy_by_pieces(lane, copy, false);
}

void zc_lane_copy_in(zc_lane *lane, zc_copy copy) {
    copy_by_pieces(lane, copy, true);
}
