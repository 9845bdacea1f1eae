/* A swap channel brings offloaded state to where kernels can use it, and takes it back.
 *
 * Nothing here waits. What is on a disk, or goes between a GPU and the CPU's kernels, passes through a staging buffer
 * in a ring of host memory, which can be filled ahead of time. What a GPU's kernels need passes through one of a few on
 * the GPU. Each direction has its own stream, and each buffer knows the event of its last use. */
#pragma once

#include "actors/swapper/disk_lanes.h"
#include "actors/swapper/staging.h"

enum { ZC_MAX_STAGING_BUFFERS = 128, ZC_MAX_DEVICE_BUFFERS = 4 };

/* The last use of some memory: by a stream, and by the disk in each direction. */
typedef struct zc_last_use {
    zc_event event;
    uint64_t read, write;
} zc_last_use;

typedef struct zc_staging_buffer {
    zc_shards shards;          /* that it has room for */
    unsigned fetched, checked; /* parts that were asked for, and that are known good */
    uint64_t at;               /* counts on past the ring's end */
    zc_last_use use;
    bool is_ahead; /* read ahead, and not yet staged */
} zc_staging_buffer;

typedef struct zc_swap_ring {
    zc_staging_buffer buffers[ZC_MAX_STAGING_BUFFERS];
    uint64_t first, end, head;
    zc_last_use forgotten; /* of the buffers whose memory was given to others */
} zc_swap_ring;

typedef struct zc_swapping {
    zc_disk_lanes lanes;
    zc_volume *volumes;
    struct zc_channel_state {
        zc_swap_channel id;
        zc_stream *reader, *writer; /* for the disk's side */
        zc_swap_ring ring;
        zc_event device_used[ZC_MAX_DEVICE_BUFFERS];
        uint64_t device_takes;
        zc_shards *wanted; /* what is to be read ahead, as room allows */
        size_t next_wanted, wanted_count;
        unsigned ready;
        bool is_staged;
        zc_shards staged;
        zc_staging_buffer *buffer;
    } channels[ZC_CHANNEL_COUNT];
} zc_swapping;

void zc_swapping_init(zc_swapping *swapping, const zc_actor *actor, const zc_context *context, zc_volume *volumes);
void zc_swapping_free(zc_swapping *swapping);

void zc_swap_read_ahead(zc_swapping *swapping, const zc_message *message);
/* The addresses hold the data from the event on. */
zc_event zc_swap_stage(zc_swapping *swapping, const zc_staging *staging);
/* What was written is in its place from the result on. */
zc_event zc_swap_store(zc_swapping *swapping, zc_swap_channel channel, zc_event used);
/* Only while no other work uses that state. `stream` follows the copy. */
void zc_swap_copy(zc_swapping *swapping, zc_copy copy, bool is_inward, zc_stream *stream);
