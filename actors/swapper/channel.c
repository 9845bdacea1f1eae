#include "actors/swapper/channel.h"

#include <stdlib.h>

typedef struct zc_channel_state channel;

/* One part of one bucket, among some shards. */
typedef struct item {
    const zc_bucket *bucket;
    zc_part part;
} item;

static const zc_context *context_of(const zc_swapping *self) {
    return self->lanes.context;
}

static const zc_plan *plan_of(const zc_swapping *self) {
    return context_of(self)->plan;
}

/* Steps through the items, starting from {0}. */
static bool next_item(const zc_swapping *self, const zc_shards *shards, item *its) {
    const zc_bucket *first = &plan_of(self)->buckets[shards->first_bucket];
    do
        *its = !its->bucket                    ? (item){first, 0}
               : its->part + 1 < ZC_PART_COUNT ? (item){its->bucket, (zc_part)(its->part + 1)}
                                               : (item){its->bucket + 1, 0};
    while (its->bucket < first + shards->bucket_count && !zc_shards_include(shards, its->bucket, its->part));
    return its->bucket < first + shards->bucket_count;
}

static bool is_on_disk(const zc_swapping *self, item its) {
    return zc_plan_tier(plan_of(self), its.bucket, its.part) == ZC_TIER_DISK;
}

static bool is_staged_in(const zc_swapping *self, const zc_shards *shards, item its, zc_tier side) {
    return zc_shards_stage(plan_of(self), shards, its.bucket, its.part, side);
}

static size_t item_bytes(const zc_swapping *self, item its, size_t count) {
    return zc_bytes_of(zc_plan_dtype(plan_of(self), its.bucket, its.part), count);
}

/* Where an item lies in a staging buffer. */
static size_t offset_of(const zc_swapping *self, const zc_shards *shards, item wanted, zc_tier side) {
    size_t bytes = 0;
    for (item its = {0}; next_item(self, shards, &its) && (its.bucket != wanted.bucket || its.part != wanted.part);)
        if (is_staged_in(self, shards, its, side))
            bytes += zc_round_up(zc_shards_bytes(plan_of(self), shards, its.bucket, its.part), ZC_SECTOR);
    return bytes;
}

/* ---- The ring in host memory ---- */

static size_t capacity(const zc_swapping *self, const channel *way) {
    return plan_of(self)->arenas[ZC_ARENA_HOST_STAGING + way->id].bytes;
}

static char *place_in(const zc_swapping *self, const channel *way, const zc_staging_buffer *buffer, item its) {
    /* NOLINTNEXTLINE(clang-analyzer-core.NullDereference): shards with an item in host memory have a buffer */
    return (char *)context_of(self)->arenas[ZC_ARENA_HOST_STAGING + way->id] + buffer->at % capacity(self, way) +
           offset_of(self, &buffer->shards, its, ZC_TIER_HOST);
}

static bool same_range(const zc_shards *a, const zc_shards *b) {
    return a->first_bucket == b->first_bucket && a->bucket_count == b->bucket_count && a->first == b->first &&
           a->count == b->count;
}

/* One that was read ahead; or with `or_latest`, the last one made, whose contents are still whole. */
static zc_staging_buffer *find(zc_swap_ring *ring, const zc_shards *shards, bool or_latest) {
    for (uint64_t i = ring->first; i < ring->end; i++) {
        zc_staging_buffer *buffer = &ring->buffers[i % ZC_MAX_STAGING_BUFFERS];
        unsigned lacking = (shards->reads | shards->writes) & ~(buffer->shards.reads | buffer->shards.writes);
        if ((buffer->is_ahead || (or_latest && i + 1 == ring->end)) && same_range(&buffer->shards, shards) &&
            buffer->shards.on_host == shards->on_host && !lacking)
            return buffer;
    }
    return NULL;
}

/* NULL if that would take the place of one that was read ahead. */
static zc_staging_buffer *take_buffer(const zc_swapping *self, channel *way, const zc_shards *shards) {
    zc_swap_ring *ring = &way->ring;
    size_t bytes = zc_shards_staged_bytes(plan_of(self), shards, ZC_TIER_HOST), room = capacity(self, way);
    uint64_t at = ring->head % room + bytes > room ? zc_round_up(ring->head, room) : ring->head;
    ZC_ASSERT(context_of(self)->fault, bytes <= room);
    for (; ring->first < ring->end; ring->first++) {
        const zc_staging_buffer *oldest = &ring->buffers[ring->first % ZC_MAX_STAGING_BUFFERS];
        if (oldest->at + room >= at + bytes && ring->end - ring->first < ZC_MAX_STAGING_BUFFERS)
            break;
        if (oldest->is_ahead)
            return NULL;
        zc_wait(way->reader, oldest->use.event);
        ring->forgotten.read = zc_max(ring->forgotten.read, oldest->use.read);
        ring->forgotten.write = zc_max(ring->forgotten.write, oldest->use.write);
    }
    ring->head = at + bytes;
    zc_staging_buffer *buffer = &ring->buffers[ring->end++ % ZC_MAX_STAGING_BUFFERS];
    *buffer = (zc_staging_buffer){*shards, .at = at, .use = ring->forgotten};
    return buffer;
}

/* ---- The disk ---- */

/* A lane's moves must start in order, so a channel with two streams needs two lanes. */
static int lane_of(const channel *way, bool writes) {
    return 2 * (int)way->id + (writes && way->reader != way->writer);
}

static zc_volume *volume_of(const zc_swapping *self, item its) {
    return &self->volumes[its.bucket->locations[its.part].arena];
}

/* At most `count` elements of an item, from `skip` on. */
static zc_piece range_of(const zc_swapping *self, const channel *way, const zc_staging_buffer *buffer, item its,
                         size_t skip, size_t count) {
    const zc_location *location = &its.bucket->locations[its.part];
    size_t first = buffer->shards.first + skip;
    return (zc_piece){location->first_piece + first / plan_of(self)->piece, location->at + item_bytes(self, its, first),
                      place_in(self, way, buffer, its) + item_bytes(self, its, skip),
                      item_bytes(self, its, zc_min(count, zc_shards_count(&buffer->shards, its.bucket) - skip))};
}

/* The CPU and the disk know nothing of a GPU's events, so the thread waits. */
static void await_on_host(zc_stream *stream, zc_event event) {
    zc_wait(stream, event);
    stream->device->finish(stream);
}

static void fetch(zc_swapping *self, channel *way, zc_staging_buffer *buffer, unsigned parts, zc_event after) {
    size_t piece = plan_of(self)->piece;
    if (!(parts &= ~buffer->fetched))
        return;
    zc_wait(way->reader, after);
    await_on_host(way->reader, buffer->use.event);
    for (item its = {0}; next_item(self, &buffer->shards, &its);) {
        if (!(parts & ZC_PART(its.part)) || !is_on_disk(self, its))
            continue;
        zc_piece all = range_of(self, way, buffer, its, 0, SIZE_MAX);
        size_t pieces = (zc_shards_count(&buffer->shards, its.bucket) + piece - 1) / piece;
        if (memchr(volume_of(self, its)->written + all.number, true, pieces))
            buffer->use.read =
                zc_disk_move(&self->lanes, way->reader, lane_of(way, false), false, volume_of(self, its), all);
    }
    buffer->fetched |= parts;
}

/* A piece that was never written is zeros. */
static void check(const zc_swapping *self, const channel *way, const zc_staging_buffer *buffer, item its) {
    zc_device *cpu = context_of(self)->cpu;
    for (size_t skip = 0; skip < zc_shards_count(&buffer->shards, its.bucket); skip += plan_of(self)->piece) {
        zc_piece piece = range_of(self, way, buffer, its, skip, plan_of(self)->piece);
        if (volume_of(self, its)->written[piece.number])
            zc_disk_check(&self->lanes, way->reader, volume_of(self, its), piece);
        else
            cpu->zero(cpu, way->reader, (void *)piece.memory, piece.bytes);
    }
}

static unsigned parts_on_disk(const zc_swapping *self, const zc_shards *shards) {
    unsigned parts = 0;
    for (item its = {0}; next_item(self, shards, &its);)
        parts |= is_on_disk(self, its) ? ZC_PART(its.part) : 0;
    return parts;
}

static void read_ahead(zc_swapping *self, channel *way) {
    for (; way->next_wanted < way->wanted_count; way->next_wanted++) {
        const zc_shards *shards = &way->wanted[way->next_wanted];
        unsigned parts = parts_on_disk(self, shards) & shards->reads & way->ready;
        zc_staging_buffer *buffer = parts ? find(&way->ring, shards, false) : NULL;
        if (parts && !buffer && !(buffer = take_buffer(self, way, shards)))
            return;
        if (buffer) {
            buffer->is_ahead = true;
            fetch(self, way, buffer, parts, shards->after);
        }
    }
}

void zc_swap_read_ahead(zc_swapping *self, const zc_message *message) {
    channel *way = &self->channels[message->read_ahead.channel];
    free(way->wanted);
    way->wanted = message->size ? malloc(message->size) : NULL;
    way->next_wanted = 0;
    way->wanted_count = way->wanted ? message->size / sizeof(zc_shards) : 0; /* without it, reads only come later */
    way->ready = message->read_ahead.ready;
    if (way->wanted)
        memcpy(way->wanted, message->bytes, message->size);
    if (!way->is_staged)
        read_ahead(self, way);
}

static zc_staging_buffer *fill_buffer(zc_swapping *self, channel *way, const zc_shards *shards) {
    zc_staging_buffer *buffer = find(&way->ring, shards, true);
    /* The guess was wrong. Keeping the rest of it would make each later buffer push out the next one needed. */
    for (uint64_t i = way->ring.first; !buffer && i < way->ring.end; i++)
        way->ring.buffers[i % ZC_MAX_STAGING_BUFFERS].is_ahead = false;
    buffer = buffer ? buffer : take_buffer(self, way, shards);
    buffer->is_ahead = false;
    unsigned reads = parts_on_disk(self, shards) & shards->reads;
    fetch(self, way, buffer, reads, shards->after);
    zc_disk_await(&self->lanes, way->reader, lane_of(way, false), buffer->use.read);
    zc_disk_await(&self->lanes, way->reader, lane_of(way, true), buffer->use.write);
    zc_wait(way->reader, buffer->use.event);
    for (item its = {0}; next_item(self, shards, &its);)
        if (reads & ~buffer->checked & ZC_PART(its.part) && is_on_disk(self, its))
            check(self, way, buffer, its);
    buffer->checked |= reads;
    return buffer;
}

/* Other buffers may hold what the disk had before. What is yet to be read ahead knows of no later write. */
static void outdate_copies(zc_swapping *self, const channel *writer, item written) {
    const zc_location *location = &written.bucket->locations[written.part];
    size_t first = writer->staged.first, end = first + zc_shards_count(&writer->staged, written.bucket);
    for (channel *way = self->channels; way < self->channels + ZC_CHANNEL_COUNT; way++) {
        way->wanted_count = way == writer && way->id == ZC_SWAP_UPDATE ? way->wanted_count : 0;
        for (uint64_t i = way->ring.first; i < way->ring.end; i++) {
            zc_staging_buffer *buffer = &way->ring.buffers[i % ZC_MAX_STAGING_BUFFERS];
            const zc_shards *its = &buffer->shards;
            for (int j = 0; buffer->fetched & ZC_PART(written.part) && its->first < end && j < its->bucket_count; j++) {
                const zc_bucket *bucket = &plan_of(self)->buckets[its->first_bucket + j];
                if (bucket->locations[written.part].arena == location->arena &&
                    bucket->locations[written.part].at == location->at &&
                    first < its->first + zc_shards_count(its, bucket)) {
                    buffer->fetched &= ~ZC_PART(written.part);
                    buffer->checked &= ~ZC_PART(written.part);
                }
            }
        }
    }
}

static zc_event write_back(zc_swapping *self, channel *way, zc_event ready) {
    zc_staging_buffer *buffer = way->buffer;
    unsigned parts = parts_on_disk(self, &way->staged) & way->staged.writes;
    if (!parts)
        return ready;
    await_on_host(way->writer, ready);
    for (item its = {0}; next_item(self, &way->staged, &its);) {
        if (!(parts & ZC_PART(its.part)) || !is_on_disk(self, its))
            continue;
        zc_volume *volume = volume_of(self, its);
        for (size_t skip = 0; skip < zc_shards_count(&way->staged, its.bucket); skip += plan_of(self)->piece) {
            zc_piece piece = range_of(self, way, buffer, its, skip, plan_of(self)->piece);
            zc_disk_seal(&self->lanes, way->writer, volume, piece);
            volume->written[piece.number] = true;
        }
        buffer->use.write = zc_disk_move(&self->lanes, way->writer, lane_of(way, true), true, volume,
                                         range_of(self, way, buffer, its, 0, SIZE_MAX));
        outdate_copies(self, way, its);
    }
    buffer->fetched |= parts;
    buffer->checked |= parts;
    return zc_record(way->writer);
}

/* ---- Between a GPU and host memory ---- */

static size_t device_buffer(const zc_swapping *self, const channel *way) {
    const zc_plan *plan = plan_of(self);
    return way->device_takes % (plan->arenas[ZC_ARENA_DEVICE_STAGING + way->id].bytes / plan->staging_bytes[way->id]);
}

static void *on_side(const zc_swapping *self, const channel *way, item its, zc_tier side) {
    if (!is_staged_in(self, &way->staged, its, side))
        return zc_shard_address(context_of(self), its.bucket, its.part, way->staged.first);
    if (side == ZC_TIER_HOST)
        return place_in(self, way, way->buffer, its);
    return (char *)context_of(self)->arenas[ZC_ARENA_DEVICE_STAGING + way->id] +
           device_buffer(self, way) * plan_of(self)->staging_bytes[way->id] + offset_of(self, &way->staged, its, side);
}

static bool crosses(const zc_swapping *self, const zc_shards *shards, item its) {
    return plan_of(self)->on_gpu &&
           (zc_plan_tier(plan_of(self), its.bucket, its.part) == ZC_TIER_DEVICE) == shards->on_host;
}

/* Those of `parts` that live on the other side from the kernels. */
static zc_event copy_across(const zc_swapping *self, const channel *way, unsigned parts, bool to_host, zc_event after) {
    const zc_context *context = context_of(self);
    zc_stream *stream = to_host ? context->streams.downloads : context->streams.uploads;
    bool has_copied = false;
    for (item its = {0}; next_item(self, &way->staged, &its);) {
        if (!(parts & ZC_PART(its.part)) || !crosses(self, &way->staged, its))
            continue;
        void *host = on_side(self, way, its, ZC_TIER_HOST), *device = on_side(self, way, its, ZC_TIER_DEVICE);
        zc_wait(stream, after);
        context->device->copy(context->device, stream, to_host ? host : device, to_host ? device : host,
                              zc_shards_bytes(context->plan, &way->staged, its.bucket, its.part));
        has_copied = true;
    }
    return has_copied ? zc_record(stream) : after;
}

/* ---- Staging ---- */

zc_event zc_swap_stage(zc_swapping *self, const zc_staging *staging) {
    const zc_shards *shards = &staging->shards;
    channel *way = &self->channels[staging->channel];
    ZC_ASSERT(context_of(self)->fault, !way->is_staged);
    way->is_staged = true;
    way->staged = *shards;
    way->next_wanted += way->next_wanted < way->wanted_count && same_range(&way->wanted[way->next_wanted], shards);
    zc_wait(way->reader, shards->after);
    way->buffer = zc_shards_staged_bytes(plan_of(self), shards, ZC_TIER_HOST) ? fill_buffer(self, way, shards) : NULL;
    if (zc_shards_staged_bytes(plan_of(self), shards, ZC_TIER_DEVICE)) {
        way->device_takes++;
        zc_wait(way->reader, way->device_used[device_buffer(self, way)]);
    }
    zc_event ready = copy_across(self, way, shards->reads, shards->on_host, zc_record(way->reader));
    if (shards->on_host)
        await_on_host(context_of(self)->streams.host, ready);
    memset(staging->addresses, 0, (size_t)shards->bucket_count * sizeof *staging->addresses);
    for (item its = {0}; next_item(self, shards, &its);)
        staging->addresses[its.bucket - plan_of(self)->buckets - shards->first_bucket].of[its.part] =
            on_side(self, way, its, shards->on_host || !plan_of(self)->on_gpu ? ZC_TIER_HOST : ZC_TIER_DEVICE);
    return ready;
}

zc_event zc_swap_store(zc_swapping *self, zc_swap_channel id, zc_event used) {
    channel *way = &self->channels[id];
    const zc_shards *shards = &way->staged;
    ZC_ASSERT(context_of(self)->fault, way->is_staged);
    if (shards->on_host) {
        used = copy_across(self, way, shards->writes, false, write_back(self, way, used));
    } else {
        used = copy_across(self, way, shards->writes, true, used);
        if (zc_shards_staged_bytes(plan_of(self), shards, ZC_TIER_DEVICE))
            way->device_used[device_buffer(self, way)] = used;
        used = write_back(self, way, used);
    }
    if (way->buffer)
        way->buffer->use.event = used;
    way->is_staged = false;
    read_ahead(self, way);
    return used;
}

static void copy_run(zc_device *device, zc_stream *stream, zc_copy run, void *state, zc_dtype dtype, bool is_inward) {
    if (is_inward)
        device->convert(device, stream, state, dtype, run.values, run.dtype, run.count);
    else if (run.may_lag && run.dtype == dtype)
        device->copy(device, stream, run.values, state, run.count * zc_dtype_size(dtype));
    else
        device->convert(device, stream, run.values, run.dtype, state, dtype, run.count);
}

void zc_swap_copy(zc_swapping *self, zc_copy copy, bool is_inward, zc_stream *stream) {
    const zc_context *context = context_of(self);
    const zc_bucket *bucket = &context->plan->buckets[copy.bucket];
    zc_dtype kept = zc_plan_dtype(context->plan, bucket, copy.part), dtype = copy.dtype == ZC_U8 ? ZC_U8 : kept;
    /* In the units of the copy. */
    size_t piece = dtype == ZC_U8 ? zc_bytes_of(kept, context->plan->piece) : context->plan->piece;
    size_t shard = dtype == ZC_U8 ? zc_bytes_of(kept, bucket->shard) : bucket->shard;
    if (!bucket->locations[copy.part].arena) {
        context->device->zero(context->device, stream, copy.values,
                              is_inward ? 0 : zc_bytes_of(copy.dtype, copy.count));
        return;
    }
    if (zc_plan_tier(context->plan, bucket, copy.part) == ZC_TIER_DEVICE) {
        copy_run(context->device, stream, copy,
                 zc_element(zc_shard_address(context, bucket, copy.part, 0), dtype, copy.first), dtype, is_inward);
        return;
    }
    for (size_t done = 0; done < copy.count;) {
        size_t number = (copy.first + done) / piece, skip = (copy.first + done) % piece;
        size_t in_piece = zc_min(piece, shard - number * piece);
        zc_addresses addresses;
        zc_staging staging = {
            ZC_SWAP_UPDATE,
            {copy.bucket, 1, number * context->plan->piece, context->plan->piece, .on_host = context->plan->on_gpu},
            &addresses};
        zc_copy run = copy;
        run.values = zc_element(copy.values, copy.dtype, done);
        run.count = zc_min(copy.count - done, in_piece - skip);
        staging.shards.reads = is_inward && run.count == in_piece ? 0 : ZC_PART(copy.part);
        staging.shards.writes = is_inward ? ZC_PART(copy.part) : 0;
        zc_swap_stage(self, &staging);
        copy_run(copy.on_device ? context->device : context->cpu, context->streams.host, run,
                 zc_element(addresses.of[copy.part], dtype, skip), dtype, is_inward);
        zc_wait(stream, zc_swap_store(self, ZC_SWAP_UPDATE, zc_record(context->streams.host)));
        done += run.count;
    }
}

void zc_swapping_init(zc_swapping *self, const zc_actor *actor, const zc_context *context, zc_volume *volumes) {
    const zc_streams *streams = &context->streams;
    self->lanes.actor = actor;
    self->lanes.context = context;
    self->volumes = volumes;
    for (int lane = 0; lane < ZC_FENCED_LANES; lane++)
        zc_fence_init(&self->lanes.fences[lane], context->fault);
    for (zc_swap_channel id = 0; id < ZC_CHANNEL_COUNT; id++) {
        self->channels[id].id = id;
        /* An update's checksums are taken by the thread that has the piece in its caches. */
        self->channels[id].reader = id == ZC_SWAP_UPDATE ? streams->host : streams->uploads;
        self->channels[id].writer = id == ZC_SWAP_UPDATE ? streams->host : streams->downloads;
    }
}

void zc_swapping_free(zc_swapping *self) {
    for (int lane = 0; lane < ZC_FENCED_LANES; lane++)
        zc_fence_destroy(&self->lanes.fences[lane]);
    for (int id = 0; id < ZC_CHANNEL_COUNT; id++)
        free(self->channels[id].wanted);
}
