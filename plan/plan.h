/* Where everything lives. A pure function of the settings, the model and the number of ranks.
 *
 * A unit is a run of buckets, and a bucket a run of whole tensors, each starting on a block. A bucket is
 * padded and cut into one equal shard per rank; it is what one collective moves. Offsets are in elements. */
#pragma once

#include <math.h>

#include "base/codec.h"
#include "conf/settings.h"
#include "plan/pipeline/pipeline.h"

/* Bytes. Direct I/O wants addresses, offsets and lengths in multiples of this. */
enum { ZC_SECTOR = 4096 };

/* The ways by which offloaded state comes and goes, from the most urgent to the least. */
typedef enum zc_lane_id { ZC_LANE_WEIGHTS, ZC_LANE_SUMS, ZC_LANE_UPDATE, ZC_LANE_COUNT } zc_lane_id;

typedef enum zc_arena_id {
    ZC_ARENA_NONE,
    ZC_ARENA_RESIDENT,
    ZC_ARENA_SHARDS,
    ZC_ARENA_MASTERS,
    ZC_ARENA_STATE,
    ZC_ARENA_SUMS,
    ZC_ARENA_LOCAL_SUMS,
    ZC_ARENA_BUCKETS,
    ZC_ARENA_GATHERED,
    ZC_ARENA_SQUARES,
    ZC_ARENA_EXCHANGE,
    ZC_ARENA_SECOND_COPY,
    ZC_ARENA_WIRE, /* a bucket in a lossy form, going and coming */
    ZC_ARENA_RESIDUALS,
    ZC_ARENA_HOST_SHARDS,
    ZC_ARENA_HOST_STATE, /* with the master weights, as on the disk */
    ZC_ARENA_HOST_SUMS,
    ZC_ARENA_DISK_SHARDS,
    ZC_ARENA_DISK_STATE,
    ZC_ARENA_DISK_SUMS,
    ZC_ARENA_SNAPSHOT,
    ZC_ARENA_STAGING, /* where a GPU's kernels find what lives elsewhere */
    ZC_ARENA_LANES,   /* one for each */
    ZC_ARENA_COUNT = ZC_ARENA_LANES + ZC_LANE_COUNT
} zc_arena_id;

/* What a rank keeps of a bucket. */
typedef enum zc_part {
    ZC_PART_WEIGHTS,
    ZC_PART_MASTERS,
    ZC_PART_STATE0,
    ZC_PART_SUMS = ZC_PART_STATE0 + ZC_MAX_STATES,
    ZC_PART_COUNT
} zc_part;

typedef struct zc_home {
    zc_arena_id arena;
    size_t at;          /* in bytes */
    size_t first_piece; /* on a disk, each piece has a checksum */
} zc_home;

typedef struct zc_bucket {
    int unit;
    int first_member, member_count; /* its tensors, in zc_plan.members */
    int original;                   /* itself, or for a tied use the bucket that has the weights */
    int summed_in;                  /* the bucket whose sum takes its gradients */
    int pipe_stage;
    bool primary;  /* it is on this rank's stage, and is no tied use */
    bool imported; /* it is a tied use on this stage, whose weights are a copy of another stage's */
    bool trainable;
    bool resident;       /* every rank sees all its weights at all times */
    zc_dtype dtype;      /* of its weights */
    size_t count, shard; /* count = shard * ranks */
    zc_home homes[ZC_PART_COUNT];
    size_t gathered_at; /* in its unit, when that is gathered; this and the next are in pool elements */
    size_t second_at;   /* in the second copy */
    size_t whole_at;    /* in the arenas that hold every gradient whole */
} zc_bucket;

typedef struct zc_unit {
    int first_bucket, bucket_count;
    size_t gathered; /* in pool elements; 0 if all of it is resident */
    bool joined;     /* from several of the host's units */
} zc_unit;

typedef struct zc_place {
    int bucket;
    size_t at;
} zc_place;

typedef enum zc_memory_kind {
    ZC_KIND_PARAMETERS,
    ZC_KIND_GRADIENTS,
    ZC_KIND_OPTIMIZER,
    ZC_KIND_BUFFERS,
    ZC_KIND_COUNT
} zc_memory_kind;

typedef enum zc_sharing {
    ZC_PRIVATE,
    ZC_PEERS_READ, /* this rank's own, which collectives send from */
    ZC_COMMON      /* one copy for the node, in which each rank writes its shards */
} zc_sharing;

typedef struct zc_arena {
    size_t bytes;
    zc_memory_kind kind;
    zc_sharing sharing;
    zc_tier tier;
    bool pinned;
    size_t pieces; /* on a disk */
} zc_arena;

/* Where a plan is to run. */
typedef struct zc_site {
    int ranks, rank;
    bool one_memory; /* the ranks of a node can map each other's memory */
    bool on_gpu;     /* if not, the host's memory is the device's */
    uint64_t room;   /* free on each rank's device; 0 if unknown */
    int node_size;   /* 0 is all ranks */
} zc_site;

typedef struct zc_plan {
    const zc_settings *settings;
    const zc_model *model;
    zc_pipeline pipeline;
    int pipe_stage; /* whose arenas these are */
    int replicas;   /* of a stage */
    int ranks;      /* consecutive replicas that share one copy of its state: all, except under MiCS */
    int neighbours; /* those that share a second copy of the weights under hpZ, or 0 */
    int node_size;
    uint64_t activations; /* at their peak on this stage, as far as the host has described them */
    int thrift;           /* 0 takes the buffers that are fastest; each step more takes less, to fit the memory */
    bool trains, one_memory, on_gpu;
    bool common_weights; /* the shortcut: nothing is ever gathered */
    bool bucket_homes;   /* each bucket has a buffer of its own, so backward never waits for a peer */
    bool local_sums;     /* micro-batches are summed on the rank, and reduced once a window */
    bool pool_holds_all; /* every unit can be gathered at once */
    int states;          /* fp32 values that the optimizer keeps per weight */

    zc_unit *units;
    zc_bucket *buckets;
    zc_place *places; /* of each tensor */
    int *members;
    int *unit_of; /* for each of the host's units */
    int unit_count, bucket_count;

    int buffer_count;
    size_t buffer_elements, pool_elements, trainable_elements;
    size_t piece; /* elements of a shard that are swapped and updated at a time */
    zc_arena arenas[ZC_ARENA_COUNT];
} zc_plan;

/* The fp32 values that it keeps per weight. The model has the number for a caller's own. */
int zc_optimizer_states(const zc_optimizer_settings *optimizer);

/* `settings` and `model` must outlive the plan. If no plan fits the memory, it is the smallest. With a negative
 * rank, it is for the stage that needs the most. */
zc_status zc_plan_new(const zc_settings *settings, const zc_model *model, zc_site site, zc_plan **plan);
void zc_plan_destroy(zc_plan **plan);
/* Equal on all ranks. */
uint64_t zc_plan_hash(const zc_plan *plan);

/* The elements of a tensor that fall into a range of its bucket. */
typedef struct zc_slice {
    size_t first;  /* within the tensor */
    size_t count;  /* without padding */
    size_t padded; /* whole blocks */
    size_t at;     /* from the start of the range */
} zc_slice;

zc_slice zc_plan_slice(const zc_plan *plan, int tensor, size_t range_start, size_t range_count);

static inline zc_slice zc_plan_shard_slice(const zc_plan *plan, int tensor, int rank) {
    size_t shard = plan->buckets[plan->places[tensor].bucket].shard;
    return zc_plan_slice(plan, tensor, shard * (size_t)rank, shard);
}

/* At stage 0 a rank updates, and keeps sums and state for, whole buckets; later only its shards. */
static inline bool zc_plan_updates_all(const zc_plan *plan) {
    return plan->settings->zero_stage == 0;
}

static inline size_t zc_plan_updated_count(const zc_plan *plan, const zc_bucket *bucket) {
    return zc_plan_updates_all(plan) ? bucket->count : bucket->shard;
}

static inline size_t zc_plan_updated_elements(const zc_plan *plan) {
    return plan->trainable_elements / (zc_plan_updates_all(plan) ? 1 : (size_t)plan->ranks);
}

static inline zc_dtype zc_plan_dtype(const zc_plan *plan, const zc_bucket *bucket, zc_part part) {
    return part == ZC_PART_WEIGHTS ? bucket->dtype : part == ZC_PART_SUMS ? plan->settings->sum_dtype : ZC_F32;
}

/* Gathered weights are measured in elements of the config's type, as the config's limits are. */
static inline size_t zc_plan_pool_elements(const zc_plan *plan, const zc_bucket *bucket) {
    return bucket->count * zc_dtype_size(bucket->dtype) / zc_dtype_size(plan->settings->dtype);
}

/* What the update divides the gradients by, besides the loss scale. */
static inline int64_t zc_plan_divisor(const zc_plan *plan) {
    const zc_settings *settings = plan->settings;
    if (!plan->model->averages_in_update)
        return 1;
    return (settings->average == ZC_AVERAGE_SUM ? 1 : plan->replicas) *
           (settings->reproducible ? settings->accumulation : 1);
}

static inline zc_tier zc_plan_tier(const zc_plan *plan, const zc_bucket *bucket, zc_part part) {
    return plan->arenas[bucket->homes[part].arena].tier;
}

/* The weights themselves, where they need no fp32 copy. */
static inline zc_part zc_master_part(const zc_bucket *bucket) {
    return bucket->homes[ZC_PART_MASTERS].arena ? ZC_PART_MASTERS : ZC_PART_WEIGHTS;
}

/* Whether a GPU leaves this bucket's update to the CPU. */
static inline bool zc_plan_updates_on_host(const zc_plan *plan, const zc_bucket *bucket) {
    return plan->on_gpu && zc_plan_tier(plan, bucket, zc_master_part(bucket)) != ZC_TIER_DEVICE;
}

static inline size_t zc_plan_gathered_here(const zc_plan *plan, int unit) {
    const zc_unit *its = &plan->units[unit];
    return its->gathered && plan->buckets[its->first_bucket].pipe_stage == plan->pipe_stage ? its->gathered : 0;
}

static inline zc_codec zc_plan_weight_codec(const zc_plan *plan, const zc_bucket *bucket) {
    const zc_lossy_settings *lossy = &plan->settings->lossy;
    return (zc_codec){lossy->weights || (lossy->frozen_weights && !bucket->trainable) ? ZC_EIGHT_BITS : ZC_LOSSLESS};
}

/* After the warm-up. */
static inline zc_codec zc_plan_gradient_codec(const zc_plan *plan) {
    const zc_lossy_settings *lossy = &plan->settings->lossy;
    return (zc_codec){lossy->top_k       ? ZC_TOP_K
                      : lossy->gradients ? ZC_FOUR_BITS
                                         : ZC_LOSSLESS,
                      (int)ceil(lossy->ratio * ZC_BLOCK)};
}

/* The ranks whose gradients an owner adds up itself. Otherwise the copies add their sums at the step. */
static inline int zc_plan_contributors(const zc_plan *plan) {
    return plan->settings->reproducible ? plan->replicas : plan->ranks;
}

static inline bool zc_plan_fits_a_node(const zc_plan *plan, int consecutive_ranks) {
    return plan->node_size % consecutive_ranks == 0;
}
