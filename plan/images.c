#include "plan/images.h"

static bool is_kept(const zc_plan *plan, int bucket, int pipe_stage, bool is_frozen) {
    const zc_bucket *its = &plan->buckets[bucket];
    return its->original == bucket && its->pipe_stage == pipe_stage && its->trainable != is_frozen;
}

/* With `entries`, it notes where each tensor lies. */
static size_t lay_out(const zc_plan *plan, int pipe_stage, bool is_frozen, zc_image_entry *entries) {
    size_t bytes = is_frozen ? 0 : zc_image_note_bytes(plan);
    for (int i = 0; i < plan->bucket_count; i++) {
        const zc_bucket *bucket = &plan->buckets[i];
        if (!is_kept(plan, i, pipe_stage, is_frozen))
            continue;
        zc_image_entry entry = {*bucket->placement, pipe_stage * plan->stage_ranks, .owned = bucket->owned};
        for (int number = 0; number <= bucket->states; number++) {
            entry.offsets[number] = bytes;
            bytes += zc_image_part_bytes(plan, bucket, number);
        }
        for (int member = 0; entries && member < bucket->member_count; member++) {
            int tensor = plan->members[bucket->first_member + member];
            entry.at = plan->places[tensor].at;
            entries[tensor] = entry;
        }
    }
    return bytes;
}

size_t zc_image_bytes(const zc_plan *plan, int pipe_stage, bool is_frozen) {
    return lay_out(plan, pipe_stage, is_frozen, NULL);
}

void zc_plan_describe_images(const zc_plan *plan, zc_image_entry *entries) {
    for (int stage = 0; stage < plan->pipeline.stages; stage++) {
        lay_out(plan, stage, false, entries);
        lay_out(plan, stage, true, entries);
    }
}

static size_t largest_section(const zc_plan *plan, bool is_frozen) {
    size_t most = 0;
    for (int stage = 0; stage < plan->pipeline.stages; stage++)
        most = zc_max(most, zc_image_bytes(plan, stage, is_frozen));
    return most;
}

size_t zc_mirror_pieces(const zc_plan *plan, bool is_frozen) {
    return (largest_section(plan, is_frozen) + ZC_MIRROR_PIECE - 1) / ZC_MIRROR_PIECE;
}

void zc_plan_size_images(zc_plan *plan) {
    plan->image_bytes = 0;
    if (!plan->settings->recovery)
        return;
    plan->image_bytes =
        2 * zc_image_bytes(plan, plan->pipe_stage, false) + zc_image_bytes(plan, plan->pipe_stage, true);
    if (!zc_plan_mirrors(plan))
        return;
    size_t trained = largest_section(plan, false), frozen = largest_section(plan, true);
    size_t piece = zc_round_up(zc_min(ZC_MIRROR_PIECE, zc_max(trained, frozen)), ZC_SECTOR);
    plan->image_bytes += 2 * trained + frozen;
    plan->arenas[ZC_ARENA_MIRROR].bytes = plan->on_gpu ? piece * 2 * ZC_MIRROR_SLOTS : 0;
}

int zc_image_locate(const zc_image_entry *entry, int slice, size_t element, size_t *before) {
    const zc_placement *placement = &entry->placement;
    int part = (int)((entry->at + element) / entry->owned), copies = placement->replica_group.size;
    int owner = part % copies * placement->shard_group.size + part / copies;
    *before = (entry->at + element) % entry->owned;
    return entry->first_rank + owner * placement->owners.stride + slice;
}
