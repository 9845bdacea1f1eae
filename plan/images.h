/* For recovery, each rank's state is kept in host memory as an *image*: what it owns of every bucket's master weights
 * and optimizer state, and of frozen weights. An image has three sections. Two take the snapshots of the trained state
 * in turn, so that one is always whole, and the third has the frozen weights.
 *
 * On one node the images lie in memory that all ranks share, which outlasts any of them. On several, each rank
 * *mirrors* its image to a rank on the next node. */
#pragma once

#include "plan/plan.h"

enum { ZC_FROZEN_SECTION = 2, ZC_SECTIONS };

/* Bytes that are mirrored in one launch. A GPU has room for this many pieces in each direction. */
enum { ZC_MIRROR_PIECE = 16 << 20, ZC_MIRROR_SLOTS = 4 };

/* Where a tensor lies in the images of a plan that may be gone. */
typedef struct zc_image_entry {
    zc_placement placement;
    int first_rank;                    /* of its pipeline stage */
    size_t at, owned;                  /* as in its bucket */
    size_t offsets[1 + ZC_MAX_STATES]; /* of the bucket's parts, in their section */
} zc_image_entry;

/* The parts of a bucket in an image are numbered from 0, the master weights, to its number of states. */
static inline zc_part zc_image_part(const zc_bucket *bucket, int number) {
    return number ? (zc_part)(ZC_PART_STATE0 + number - 1) : zc_master_part(bucket);
}

/* Unlike that part, it is known on every stage. */
static inline zc_dtype zc_image_dtype(const zc_plan *plan, const zc_bucket *bucket, int number) {
    return zc_plan_dtype(plan, bucket,
                         number              ? (zc_part)(ZC_PART_STATE0 + number - 1)
                         : bucket->trainable ? ZC_PART_MASTERS
                                             : ZC_PART_WEIGHTS);
}

/* Of that part, which the next one follows directly. */
static inline size_t zc_image_part_bytes(const zc_plan *plan, const zc_bucket *bucket, int number) {
    return zc_bytes_of(zc_image_dtype(plan, bucket, number), bucket->owned);
}

static inline bool zc_plan_mirrors(const zc_plan *plan) {
    return plan->settings->recovery && plan->node_size < plan->stage_ranks * plan->pipeline.stages;
}

/* A section of trained state begins with the length of the caller's note, and with room for that. */
static inline size_t zc_image_note_bytes(const zc_plan *plan) {
    size_t room = plan->model->promises & ZC_TAKES_SNAPSHOTS ? (size_t)plan->settings->note_room : 0;
    return zc_round_up(sizeof(uint64_t) + room, ZC_SECTOR);
}

/* Of one section, on a rank of that stage. */
size_t zc_image_bytes(const zc_plan *plan, int pipe_stage, bool is_frozen);
/* The same on all ranks: those of the stage that has the most. */
size_t zc_mirror_pieces(const zc_plan *plan, bool is_frozen);
/* Fills in an entry for each tensor but a tied use. */
void zc_plan_describe_images(const zc_plan *plan, zc_image_entry *entries);
void zc_plan_size_images(zc_plan *plan);

/* The rank whose image has this element of a tensor's slice, and how many elements of the bucket precede it there. */
int zc_image_locate(const zc_image_entry *entry, int slice, size_t element, size_t *before);
