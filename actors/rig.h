/* What an engine's actors are handed: the plan, the device, the transport and the reserved memory. */
#pragma once

#include "actors/optimizer/rules.h"
#include "actors/sequencer.h"
#include "plan/plan.h"

typedef struct zc_rig {
    int engine;
    const zc_plan *plan;
    zc_device *device;
    zc_stream *stream;
    zc_comm *comm;
    zc_fault *fault;
    void *arenas[ZC_ARENA_COUNT];
    _Atomic uint64_t gathers, reductions;
} zc_rig;

/* The host lends this to the actors for the length of a step. */
typedef struct zc_ledger {
    zc_exact_sum squares;
    /* Merged over the ranks by their maximum: the order of buckets from rank 0, then a flag for each tensor. */
    int32_t *order;
    uint8_t *has_gradient;
    size_t merged_bytes;
    zc_rule_inputs *groups; /* a scheduler replaces their rates */
    zc_step_report report;
} zc_ledger;

/* A host's wish to read or write one whole tensor. */
typedef struct zc_access {
    int tensor;
    zc_tensor_part part;
    bool writes;
    float *values;
} zc_access;

typedef enum zc_change { ZC_CHANGED_ONE, ZC_CHANGED_TRAINABLE, ZC_CHANGED_ALL } zc_change;

/* This rank's shard of one kind of a bucket's state. */
typedef struct zc_shard {
    void *data;
    zc_dtype dtype;
    bool replicated; /* it lies within this rank's own copy of the whole bucket */
} zc_shard;

zc_shard zc_rig_weights(const zc_rig *rig, const zc_bucket *bucket);
/* The weights themselves, where they need no fp32 copy. */
zc_shard zc_rig_masters(const zc_rig *rig, const zc_bucket *bucket);
zc_shard zc_rig_state(const zc_rig *rig, const zc_bucket *bucket, int which);
zc_shard zc_rig_sums(const zc_rig *rig, const zc_bucket *bucket);
/* The start of the whole bucket around a shard that lies within one. */
void *zc_rig_whole(const zc_rig *rig, const zc_bucket *bucket, zc_shard shard);

/* These queue collectives, so they need a meeting. The first brings a replicated bucket up to date. */
void zc_rig_replicate(const zc_rig *rig, const zc_bucket *bucket, zc_shard shard);
void zc_rig_read(const zc_rig *rig, int tensor, zc_shard shard, float *values);
void zc_rig_write(const zc_rig *rig, int tensor, zc_shard shard, const float *values);

static inline void zc_rig_run(const zc_rig *rig, zc_collective collective) {
    collective.scratch = rig->arenas[ZC_ARENA_EXCHANGE];
    rig->comm->run(rig->comm, rig->stream, &collective);
}

/* Send it when the stream has passed, so that the host's stream can wait for it instead of the host. */
static inline zc_mark zc_rig_mark(const zc_rig *rig) {
    return rig->device->mark(rig->stream);
}

static inline void zc_rig_all_reduce(const zc_rig *rig, void *data, size_t count, zc_dtype dtype, zc_reduce_op op) {
    zc_rig_run(rig,
               (zc_collective){
                   .kind = ZC_ALL_REDUCE, .send = data, .receive = data, .count = count, .dtype = dtype, .op = op});
}

static inline const zc_bucket *zc_rig_bucket_of(const zc_rig *rig, int tensor) {
    return &rig->plan->buckets[rig->plan->places[tensor].bucket];
}

zc_status zc_param_owner_new(zc_rig *rig, zc_actor **actor);
zc_status zc_grad_bucketer_new(zc_rig *rig, zc_actor **actor);
zc_status zc_optimizer_new(zc_rig *rig, zc_actor **actor);
