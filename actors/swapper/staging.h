/* How another actor gets at state that may be offloaded. It sends STAGE, queues its work behind the event that comes
 * with STAGED, and sends STORE. */
#pragma once

#include "actors/context.h"

typedef struct zc_addresses {
    void *of[ZC_PART_COUNT];
} zc_addresses;

/* A channel serves one at a time. */
typedef struct zc_staging {
    zc_swap_channel channel;
    zc_shards shards;
    zc_addresses *addresses; /* gets those of each bucket */
} zc_staging;

/* Between any range of a shard, wherever it lives, and other memory. A range of codes starts on a block. With ZC_U8, it
 * is a range of bytes instead, which come as they are. A state that the bucket lacks reads as zeros, and takes nothing.
 */
typedef struct zc_copy {
    int bucket;
    zc_part part;
    size_t first, count;
    void *values;
    zc_dtype dtype;
    bool may_lag;   /* outward: `values` is pinned, and need not be there before the stream is finished */
    bool on_device; /* `values` is the device's memory; otherwise it may be that only if the shard is there too */
} zc_copy;

/* Fills in where the parts live. If none is offloaded, that is all there is to staging. */
static inline void zc_staging_locate(const zc_context *context, const zc_staging *staging) {
    const zc_shards *shards = &staging->shards;
    for (int i = 0; i < shards->bucket_count; i++) {
        const zc_bucket *bucket = &context->plan->buckets[shards->first_bucket + i];
        for (zc_part part = 0; part < ZC_PART_COUNT; part++)
            staging->addresses[i].of[part] =
                zc_shards_include(shards, bucket, part) ? zc_shard_address(context, bucket, part, shards->first) : NULL;
    }
}

/* True if the addresses are there at once. Otherwise the actor gets STAGED. */
static inline bool zc_stage(const zc_actor *actor, const zc_context *context, zc_role role, zc_staging *staging) {
    if (zc_shards_are_offloaded(context->plan, &staging->shards)) {
        zc_send(actor, ZC_MESSAGE(STAGE, zc_address_of(context, ZC_SWAPPER), staging, zc_address_of(context, role)));
        return false;
    }
    zc_staging_locate(context, staging);
    return true;
}

static inline void zc_store_staged(const zc_actor *actor, const zc_context *context, zc_role role,
                                   const zc_staging *staging, zc_event used) {
    zc_send(actor, ZC_MESSAGE(STORE, zc_address_of(context, ZC_SWAPPER), staging->channel, zc_address_of(context, role),
                              used));
}

static inline void zc_read_ahead(const zc_actor *actor, const zc_context *context, zc_swap_channel channel,
                                 const zc_shards *shards, size_t count, unsigned ready) {
    zc_message *message = ZC_MESSAGE(READ_AHEAD, zc_address_of(context, ZC_SWAPPER), channel, ready);
    message->bytes = (const char *)shards;
    message->size = count * sizeof *shards;
    zc_send(actor, message);
}
