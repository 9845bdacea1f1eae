/* A *generation* is the images of one engine, as far as this rank has them. It outlasts that engine until the next has
 * its own. */
#pragma once

#include "actors/optimizer/rules.h"
#include "actors/swapper/snapshot.h"
#include "engine/core.h"
#include "plan/schedule.h"

/* The counts that go with a snapshot. The groups' values follow, and then each tensor's updates. */
typedef struct zc_snapshot_counts {
    uint64_t version, frozen_version; /* a version of 0 is none */
    uint64_t sound_from;              /* it holds once so many of the world's calls have ended without a fault */
    double taken_at;
    uint64_t steps, skipped_steps, updates, samples;
    int64_t batch, micro_batch;
    zc_scaler scaler;
    zc_rule_inputs groups[];
} zc_snapshot_counts;

typedef struct zc_generation {
    uint64_t epoch; /* of its view */
    int ranks;
    zc_image_entry *entries;
    zc_snapshot_counts *counts[2];
    zc_images images;
    zc_image *held; /* this rank's image and its wards'; or on one node every rank's, in their order */
    int held_count;
    bool is_shared;
    char *memory, *pinned;
    size_t bytes;
    _Atomic uint64_t *stamps; /* unless they are in the shared memory */
} zc_generation;

/* An engine's part in recovery. */
typedef struct zc_snapshots {
    zc_generation *generation;
    uint64_t version, frozen_version; /* the last that were begun */
    bool is_open;                     /* that version may not be whole yet */
    bool frozen_have_changed, has_stepped;
    bool is_due;      /* a step has ended, and the caller has yet to take its snapshot */
    bool is_restored; /* the next snapshot is of a step that the caller knows already */
    zc_text note;
} zc_snapshots;

size_t zc_snapshot_counts_bytes(const zc_model *model);

/* Collective. The caller frees it also on failure. */
zc_status zc_generation_new(const zc_core *core, zc_generation **generation);
/* Before the world's device closes. */
void zc_generation_unpin(zc_world *world, zc_generation *generation);
void zc_generation_free(zc_world *world, zc_generation **generation);

/* NULL unless this rank has the counts of that version, or all of that rank's image in it. */
const zc_snapshot_counts *zc_generation_counts(const zc_generation *generation, uint64_t version, uint64_t sound_calls);
const zc_image *zc_generation_image(const zc_generation *generation, int origin, const zc_snapshot_counts *counts);
/* Gives back the memory of the other version. */
void zc_generation_keep_only(zc_generation *generation, uint64_t version);

/* A recovery undoes what is written after a step. Before the first, it must not go back to the state without it. */
void zc_snapshots_note_write(zc_snapshots *snapshots, const zc_bucket *bucket);
void zc_snapshots_note_load(zc_snapshots *snapshots);
