/* What an engine's actors are handed: the plan, the device, the transport and the reserved memory. */
#pragma once

#include "actors/optimizer/rules.h"
#include "actors/sequencer.h"
#include "actors/swapper/lane.h"
#include "plan/plan.h"
#include "plan/schedule.h"

/* This rank's groups: its stage's replicas; those that share its copy of the state; those that have its shards in the
 * other copies; and those that share its second copy of the weights. */
typedef enum zc_group_kind { ZC_REPLICAS, ZC_SHARERS, ZC_COPIES, ZC_NEIGHBOURS, ZC_GROUP_KINDS } zc_group_kind;

typedef struct zc_rig {
    int engine;
    const zc_plan *plan;
    zc_device *device, *cpu; /* the same, on a CPU rank */
    zc_stream *stream;
    zc_comm *comm;
    int replica, shard;              /* this rank's place among those of its pipeline stage, and among its sharers */
    zc_ranks groups[ZC_GROUP_KINDS]; /* {0} for all ranks */
    const zc_step_report *report;    /* the last step's, which changes only between windows */
    bool follows_list;               /* so do all replicas, and their collectives need no vote */
    zc_fault *fault;
    void *arenas[ZC_ARENA_COUNT];
    zc_volume volumes[ZC_ARENA_COUNT]; /* of the arenas on disk */
    struct zc_mover *mover;            /* the swapper's; the host makes it before the first move */
    int disk_bell;
    zc_lane lanes[ZC_GATE_COUNT];
    zc_mark host_homes_copied; /* a GPU's last copy to or from an arena in host memory */
    zc_gauges *gauges;
} zc_rig;

/* The host lends this to the actors for the length of a step. */
typedef struct zc_ledger {
    /* Summed over the ranks, as one run of integers. */
    zc_exact_sum squares;
    struct {
        int64_t ranks, not_finite, whole, fraction;
    } loss;
    double update_began;
    /* Merged over the ranks by their maximum: the order of buckets from rank 0, a flag for each tensor, and one more.
     */
    int32_t *order;
    uint8_t *has_gradient, *save_failed;
    size_t merged_bytes;
    zc_rule_inputs *groups; /* a scheduler replaces their rates */
    zc_step_report report;
    /* The optimizer's counts, which a checkpoint holds. */
    zc_scaler scaler;
    uint64_t updates; /* as the scheduler counts them */
    uint64_t *tensor_updates;
} zc_ledger;

/* A group's values as the config and the model give them, after so many updates. */
zc_rule_inputs zc_group_defaults(const zc_plan *plan, int group, uint64_t updates);

/* A host's wish to read or write one whole tensor. */
typedef struct zc_access {
    int tensor;
    zc_tensor_part part;
    bool writes;
    void *values;
    zc_dtype dtype;
    bool without_masters; /* the model's own weights are read */
    bool is_slice;        /* `values` holds only what this rank owns of the tensor */
} zc_access;

typedef enum zc_change { ZC_CHANGED_ONE, ZC_CHANGED_TRAINABLE, ZC_CHANGED_ALL } zc_change;

/* This rank's shard of one kind of a bucket's state. */
typedef struct zc_shard {
    void *data;
    zc_dtype dtype;
    bool replicated; /* it lies within this rank's own copy of the whole bucket */
} zc_shard;

/* Its data is NULL on a disk. Only a lane may touch what is not on the device. */
zc_shard zc_rig_shard(const zc_rig *rig, const zc_bucket *bucket, zc_part part);
/* The start of the whole bucket around a shard that lies within one. */
void *zc_rig_whole(const zc_rig *rig, const zc_bucket *bucket, zc_shard shard);

/* These queue collectives, so they need a meeting. The first brings a replicated bucket up to date. */
void zc_rig_replicate(const zc_rig *rig, const zc_bucket *bucket, zc_part part);
void zc_rig_read(zc_rig *rig, const zc_access *access, zc_part part);
/* With `everywhere`, it also changes the other ranks' copies of this shard. */
void zc_rig_write(zc_rig *rig, const zc_access *access, zc_part part, bool everywhere);

static inline void zc_rig_run_among(const zc_rig *rig, zc_group_kind group, zc_collective collective) {
    collective.scratch = rig->arenas[ZC_ARENA_EXCHANGE];
    collective.group = rig->groups[group];
    rig->comm->run(rig->comm, rig->stream, &collective);
}

static inline void zc_rig_run(const zc_rig *rig, zc_collective collective) {
    zc_rig_run_among(rig, ZC_SHARERS, collective);
}

static inline void zc_rig_run_everywhere(const zc_rig *rig, zc_collective collective) {
    rig->comm->run(rig->comm, rig->stream, &collective);
}

/* Around the queued work of one gather, reduction, update or transfer. */
static inline void zc_rig_begin_work(const zc_rig *rig) {
    rig->device->begin_span(rig->stream);
}

static inline void zc_rig_end_work(const zc_rig *rig, zc_work_kind kind, size_t bytes) {
    rig->device->end_span(rig->stream, zc_gauges_sink(rig->gauges, rig->engine, kind));
    zc_gauges_count(rig->gauges, rig->engine, kind, (zc_tally){1, bytes});
}

/* The rank that has this one's shards on another stage. */
static inline int zc_rig_twin(const zc_rig *rig, int pipe_stage) {
    return pipe_stage * rig->plan->replicas + rig->replica;
}

static inline uint64_t zc_rig_signature(const zc_rig *rig) {
    return rig->follows_list ? ZC_AGREED : 0;
}

/* Send it when the stream has passed, so that the host's stream can wait for it instead of the host. */
static inline zc_mark zc_rig_mark(const zc_rig *rig) {
    return rig->device->mark(rig->stream);
}

static inline zc_collective zc_all_reduce_of(void *data, size_t count, zc_dtype dtype, zc_reduce_op op) {
    return (zc_collective){
        .kind = ZC_ALL_REDUCE, .send = data, .receive = data, .count = count, .dtype = dtype, .op = op};
}

static inline const zc_bucket *zc_rig_bucket_of(const zc_rig *rig, int tensor) {
    return &rig->plan->buckets[rig->plan->places[tensor].bucket];
}

/* wire.c: a bucket's two collectives, in the form that the config asks for. Each returns the whole bucket's bytes in
 * that form. The first may have a NULL `whole`; the second takes a reduce-scatter's arguments. */
size_t zc_wire_gather(const zc_rig *rig, const zc_bucket *bucket, const void *shard, void *whole);
size_t zc_wire_reduce(const zc_rig *rig, const zc_bucket *bucket, zc_collective reduction);

zc_status zc_param_owner_new(zc_rig *rig, zc_actor **actor);
zc_status zc_grad_bucketer_new(zc_rig *rig, zc_actor **actor);
zc_status zc_optimizer_new(zc_rig *rig, zc_actor **actor);
zc_status zc_swapper_new(zc_rig *rig, zc_actor **actor);

/* Activations that travel together. The host lends it to the pipeline-stage, from TRANSFER until TRANSFERRED. */
typedef struct zc_bundle {
    zc_activation items[ZC_MAX_ACTIVATIONS];
    int count, peer;
    bool is_send;
} zc_bundle;

zc_status zc_pipeline_stage_new(zc_rig *rig, zc_actor **actor);
