#include "actors/param_owner/gather.h"

#include <stdlib.h>

/* Small resident buckets of many units share a launch. */
enum { LEAST_ROOM = 256 };

zc_status zc_gatherer_init(zc_gatherer *self, const zc_context *context) {
    size_t room = zc_max(LEAST_ROOM, (size_t)context->plan->most_buckets);
    *self = (zc_gatherer){context, calloc(room, sizeof(zc_collective)), room,
                          calloc((size_t)context->plan->bucket_count, sizeof(bool))};
    return self->collectives && self->has_second_copy ? ZC_OK : ZC_NO_MEMORY();
}

void zc_gatherer_free(zc_gatherer *self) {
    free(self->collectives);
    free(self->has_second_copy);
}

bool zc_gather_reads_shards(const zc_gatherer *self, int unit) {
    const zc_plan *plan = self->context->plan;
    for (int i = plan->units[unit].first_bucket; i < plan->units[unit].first_bucket + plan->units[unit].bucket_count;
         i++)
        if (!plan->buckets[i].resident && !self->has_second_copy[i])
            return true;
    return false;
}

static void *place_of(const zc_context *context, const zc_bucket *bucket, void *memory) {
    return memory ? zc_element(memory, context->plan->settings->dtype, bucket->gathered_at) : NULL;
}

static void *second_copy_of(const zc_context *context, const zc_bucket *bucket) {
    return zc_element(context->arenas[ZC_ARENA_SECOND_COPY], context->plan->settings->dtype, bucket->second_at);
}

/* A rank that only lends still needs the whole bucket, if it is to keep a part of it as its second copy. */
static void *destination(const zc_gatherer *self, int index, void *memory) {
    const zc_context *context = self->context;
    const zc_bucket *bucket = &context->plan->buckets[index];
    bool keeps_a_part = bucket->placement->hpz_group.size && !self->has_second_copy[index];
    return place_of(context, bucket, memory || !keeps_a_part ? memory : context->arenas[ZC_ARENA_EXCHANGE]);
}

/* `wire` is where the bucket goes in a lossy form. */
static zc_collective prepare(const zc_gatherer *self, int index, const void *shard, void *memory, char **wire) {
    const zc_context *context = self->context;
    const zc_bucket *bucket = &context->plan->buckets[index];
    zc_axis group = self->has_second_copy[index] ? bucket->placement->hpz_group : bucket->placement->shard_group;
    zc_codec codec = zc_plan_weight_codec(context->plan, bucket);
    if (self->has_second_copy[index] || !codec.kind)
        return (zc_collective){ZC_ALL_GATHER,
                               zc_group_on(context, group),
                               self->has_second_copy[index] ? second_copy_of(context, bucket) : shard,
                               destination(self, index, memory),
                               bucket->count / (size_t)group.size,
                               bucket->dtype,
                               .overlaps = true,
                               .scratch = place_of(context, bucket, context->arenas[ZC_ARENA_EXCHANGE]),
                               .window = zc_plan_gathers_through_window(context->plan, bucket, group) ? &context->window
                                                                                                      : NULL};
    zc_collective gather = zc_all_gather_in_place(context, group, *wire, zc_codec_bytes(codec, bucket->shard), ZC_U8);
    context->device->encode(context->device, context->streams.collectives,
                            &(zc_encode_job){codec, (void *)gather.send, shard, bucket->dtype, bucket->shard});
    *wire += zc_codec_bytes(codec, bucket->count);
    return gather;
}

/* Under hpZ, the first gather after a change leaves each rank its part of a second copy, which serves the others.
 * Returns the whole bucket's bytes, as they travelled. */
static size_t conclude(zc_gatherer *self, int index, const zc_collective *gather, void *memory) {
    const zc_context *context = self->context;
    const zc_bucket *bucket = &context->plan->buckets[index];
    zc_device *device = context->device;
    zc_codec codec = self->has_second_copy[index] ? (zc_codec){0} : zc_plan_weight_codec(context->plan, bucket);
    zc_axis hpz = bucket->placement->hpz_group;
    void *whole = destination(self, index, memory);
    if (codec.kind && whole)
        device->decode(device, context->streams.collectives,
                       &(zc_decode_job){codec, gather->receive, whole, bucket->dtype, bucket->count, 1});
    if (hpz.size && !self->has_second_copy[index]) {
        size_t part = bucket->count / (size_t)hpz.size;
        device->convert(device, context->streams.collectives, second_copy_of(context, bucket), bucket->dtype,
                        zc_element(whole, bucket->dtype, (size_t)zc_axis_index(hpz, context->rank) * part),
                        bucket->dtype, part);
        self->has_second_copy[index] = true;
    }
    return codec.kind ? zc_codec_bytes(codec, bucket->count) : bucket->count * zc_dtype_size(bucket->dtype);
}

void zc_gather_unit(zc_gatherer *self, int unit, const zc_addresses *addresses, void *memory) {
    const zc_context *context = self->context;
    const zc_unit *layout = &context->plan->units[unit];
    const zc_bucket *buckets = &context->plan->buckets[layout->first_bucket];
    char *wire = context->arenas[ZC_ARENA_WIRE];
    size_t count = 0, bytes = 0;
    /* A reduction's sum may still be reading the room for exchanges. */
    if (!memory && context->arenas[ZC_ARENA_EXCHANGE])
        zc_wait(context->streams.collectives, zc_record(context->streams.kernels));
    zc_begin_collective(context, ZC_GATHERS, zc_plan_name_of(context->plan, layout->first_bucket));
    for (int i = 0; i < layout->bucket_count; i++)
        if (!buckets[i].resident)
            self->collectives[count++] =
                prepare(self, layout->first_bucket + i, addresses[i].of[ZC_PART_WEIGHTS], memory, &wire);
    context->comm->run(context->comm, context->streams.collectives, self->collectives, count);
    const zc_collective *gather = self->collectives;
    for (int i = 0; i < layout->bucket_count; i++)
        if (!buckets[i].resident)
            bytes += conclude(self, layout->first_bucket + i, gather++, memory);
    zc_end_collective(context, ZC_GATHERS, bytes);
}

static bool has_copies(const zc_context *context, const zc_bucket *bucket) {
    return bucket->resident && bucket->placement->shard_group.size > 1 && !context->plan->common_weights;
}

static zc_collective refresh_of(const zc_context *context, const zc_bucket *bucket) {
    return zc_all_gather_in_place(context, bucket->placement->shard_group,
                                  zc_part_start(context, bucket, ZC_PART_WEIGHTS), bucket->shard, bucket->dtype);
}

void zc_gather_resident(zc_gatherer *self, int first_bucket, int end_bucket, bool with_frozen) {
    const zc_context *context = self->context;
    const zc_plan *plan = context->plan;
    size_t count = 0;
    for (const zc_bucket *bucket = plan->buckets + first_bucket; bucket < plan->buckets + end_bucket; bucket++) {
        if (count == self->room) {
            context->comm->run(context->comm, context->streams.collectives, self->collectives, count);
            count = 0;
        }
        if (bucket->primary && (bucket->trainable || with_frozen) && has_copies(context, bucket))
            self->collectives[count++] = refresh_of(context, bucket);
    }
    /* With one copy for the node, it is enough that every owner has written. */
    if (plan->arenas[ZC_ARENA_RESIDENT].sharing == ZC_COMMON)
        self->collectives[count++] = (zc_collective){ZC_BARRIER, zc_group_on(context, plan->placements[0].shard_group)};
    if (count)
        context->comm->run(context->comm, context->streams.collectives, self->collectives, count);
}

void zc_gather_imported(const zc_gatherer *self, const zc_bucket *bucket) {
    const zc_context *context = self->context;
    if (!has_copies(context, bucket))
        return;
    zc_collective gather = refresh_of(context, bucket);
    context->comm->run(context->comm, context->streams.collectives, &gather, 1);
}
