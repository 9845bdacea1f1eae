/* The swapper's work on one checkpoint. This rank's file passes through a ring of blocks: the stream for downloads
 * fills them, a thread for chores adds their checksums, and the disk takes them. A ring that holds the whole file is a
 * snapshot. Then the swappers tell each other that their files are durable, rank 0 commits, and they tell each other
 * again. None of that is a collective, so training goes on beside it. */
#pragma once

#include "actors/swapper/channel.h"
#include "storage/checkpoint/commit.h"
#include "storage/mover.h"

/* A run of the file's data: of a shard, or else of the caller's memory at `from.values`. */
typedef struct zc_segment {
    zc_copy from;
    bool attached;
    bool is_on_device; /* if it is attached */
    uint64_t at, bytes;
} zc_segment;

typedef struct zc_save_outcome {
    bool committed;
    char failure[ZC_FAULT_MAX]; /* empty if there was none */
} zc_save_outcome;

/* The caller's side makes it, and has it back with SAVED. */
typedef struct zc_save_job {
    zc_volume volume;
    zc_segment *segments;
    size_t segment_count;
    uint64_t payload;
    char *header, *ring, *tail; /* the last has the part of a block that is left over, and the checksums */
    size_t header_bytes, slots, tail_bytes;
    uint64_t *checksums;
    zc_commit commit;
    zc_stream *chores;
    zc_save_outcome outcome;
} zc_save_job;

typedef struct zc_saver {
    zc_actor *actor;
    const zc_context *context;
    zc_swapping *swapping;
    zc_mover *mover;
    zc_save_job *job;
    size_t segment, queued, filled, summing, written; /* blocks, but for the first */
    uint64_t moves;
    int phase, round;
    bool is_talking, has_told;
    struct {
        bool present;
        zc_save_outcome outcome;
    } heard[2][ZC_MAX_LINKS];
} zc_saver;

/* False if the message is not for it. */
bool zc_saver_handle(zc_saver *saver, const zc_message *message);
void zc_saver_end_move(zc_saver *saver, const zc_move *move);
