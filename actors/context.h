/* All that an engine's actors share. None of them changes it. The caller's side moves an arena only while they have no
 * use for it: before they start, and in zc_offload_states and its kin. */
#pragma once

#include "actors/monitor/gauges.h"
#include "actors/streams.h"
#include "plan/shards.h"
#include "transport/comm.h"

enum { ZC_MAX_AXES = 10 * ZC_MAX_PLACEMENTS };

/* This rank's group on an axis. */
typedef struct zc_rank_group {
    zc_axis axis;
    zc_ranks ranks;
} zc_rank_group;

typedef struct zc_context {
    int engine, rank;
    const zc_plan *plan;
    zc_device *device, *cpu; /* on a CPU rank, both are one device */
    zc_streams streams;
    zc_comm *comm;
    zc_rank_group groups[ZC_MAX_AXES]; /* those that collectives run in */
    zc_fault *fault;
    zc_gauges *gauges;
    void *arenas[ZC_ARENA_COUNT];
    zc_window window; /* in place of its arena */
} zc_context;

static inline uint32_t zc_address_of(const zc_context *context, zc_role role) {
    return zc_address(context->engine, role);
}

static inline zc_ranks zc_group_on(const zc_context *context, zc_axis axis) {
    const zc_rank_group *group = context->groups;
    while (group->axis.size && (group->axis.size != axis.size || (axis.size > 1 && group->axis.stride != axis.stride)))
        group++;
    ZC_ASSERT(context->fault, group->axis.size);
    return group->ranks;
}

/* The rank that has this one's shards on another stage. */
static inline int zc_twin_on(const zc_context *context, int pipe_stage) {
    return pipe_stage * context->plan->stage_ranks + context->rank % context->plan->stage_ranks;
}

/* Where a part of a bucket begins in its arena; NULL on a disk. Resident weights are there whole. */
static inline char *zc_part_start(const zc_context *context, const zc_bucket *bucket, zc_part part) {
    char *arena = context->arenas[bucket->locations[part].arena];
    return arena ? arena + bucket->locations[part].at : NULL;
}

/* An element of this rank's shard. Only the swapper may touch what is not on the device. */
static inline void *zc_shard_address(const zc_context *context, const zc_bucket *bucket, zc_part part, size_t first) {
    char *start = zc_part_start(context, bucket, part);
    size_t before = part == ZC_PART_WEIGHTS && bucket->resident ? zc_shard_start(bucket, context->rank) : 0;
    return start ? zc_element(start, zc_plan_dtype(context->plan, bucket, part), before + first) : NULL;
}

/* An all-gather within `whole`, of which each member of a group has its own `count` elements. */
static inline zc_collective zc_all_gather_in_place(const zc_context *context, zc_axis axis, void *whole, size_t count,
                                                   zc_dtype dtype) {
    void *own = zc_element(whole, dtype, (size_t)zc_axis_index(axis, context->rank) * count);
    return (zc_collective){ZC_ALL_GATHER, zc_group_on(context, axis), own, whole, count, dtype};
}

/* Around the queued work of one gather, reduction or transfer. `unit` is for error messages. */
static inline void zc_begin_collective(const zc_context *context, zc_work_kind kind, const char *unit) {
    if (unit)
        zc_gauges_note_collective(context->gauges, kind, unit);
    context->device->begin_span(context->streams.collectives);
}

static inline void zc_end_collective(const zc_context *context, zc_work_kind kind, size_t bytes) {
    context->device->end_span(context->streams.collectives, zc_gauges_sink(context->gauges, context->engine, kind));
    zc_gauges_count(context->gauges, context->engine, kind, (zc_tally){1, bytes});
}
