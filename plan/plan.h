/* Where everything lives. A pure function of the settings, the model and the number of ranks.
 *
 * A unit is what is gathered at once. It is a run of buckets, and a bucket a run of whole tensors of one kind, each
 * starting on a block. A bucket is padded, and cut evenly as its placement says. A reduction is what fills one buffer
 * with gradients, and is one launch: a run of a unit's buckets, or a piece of one large bucket. Offsets are in
 * elements.
 */
#pragma once

#include <math.h>

#include "base/codec.h"
#include "conf/settings.h"
#include "plan/mesh.h"
#include "plan/pipeline/pipeline.h"
#include "plan/slicing.h"

/* Bytes. Direct I/O wants addresses, offsets and lengths in multiples of this. */
enum { ZC_SECTOR = 4096 };

/* Elements of the model. In the update, smaller units share a launch, an event and a gather. */
enum { ZC_SMALLEST_UPDATE_BATCH = 4 << 20 };

/* Bytes. The copy engines synchronise the ranks twice for each gather, which a smaller unit does not repay. */
enum { ZC_SMALLEST_WINDOW_GATHER = 8 << 20 };

/* One vote allows so many collectives, which bounds how long a rank that has left the schedule waits for the others. */
enum { ZC_MOST_REPLAYED = 512 };

/* The ways by which offloaded state comes and goes, from the most urgent to the least. */
typedef enum zc_swap_channel { ZC_SWAP_WEIGHTS, ZC_SWAP_SUMS, ZC_SWAP_UPDATE, ZC_CHANNEL_COUNT } zc_swap_channel;

typedef enum zc_arena_id {
    ZC_ARENA_NONE,
    ZC_ARENA_RESIDENT,
    ZC_ARENA_SHARDS,
    ZC_ARENA_MASTERS,
    ZC_ARENA_STATE,
    ZC_ARENA_SUMS,
    ZC_ARENA_PARTIAL_SUMS,
    ZC_ARENA_BUFFERS,
    ZC_ARENA_GATHERED,
    ZC_ARENA_SQUARES,
    ZC_ARENA_EXCHANGE,
    ZC_ARENA_WINDOW, /* where a gather on the copy engines lands */
    ZC_ARENA_SECOND_COPY,
    ZC_ARENA_WIRE, /* a unit in a lossy form */
    ZC_ARENA_RESIDUALS,
    ZC_ARENA_HOST_SHARDS,
    ZC_ARENA_HOST_STATE, /* with the master weights, as on the disk */
    ZC_ARENA_HOST_SUMS,
    ZC_ARENA_DISK_SHARDS,
    ZC_ARENA_DISK_STATE,
    ZC_ARENA_DISK_SUMS,
    ZC_ARENA_SNAPSHOT, /* of a checkpoint that is saved in the background */
    ZC_ARENA_MIRROR,   /* pieces of images on their way between GPUs */
    ZC_ARENA_WHOLES,   /* tensors on their way to their owners and back */
    ZC_ARENA_HOST_WHOLES,
    /* One of each for each swap channel: where a GPU's kernels, and where the disk and the CPU, find what is elsewhere.
     */
    ZC_ARENA_DEVICE_STAGING,
    ZC_ARENA_HOST_STAGING = ZC_ARENA_DEVICE_STAGING + ZC_CHANNEL_COUNT,
    ZC_ARENA_COUNT = ZC_ARENA_HOST_STAGING + ZC_CHANNEL_COUNT
} zc_arena_id;

/* What a rank keeps of a bucket. */
typedef enum zc_part {
    ZC_PART_WEIGHTS,
    ZC_PART_MASTERS,
    ZC_PART_STATE0,
    ZC_PART_SUMS = ZC_PART_STATE0 + ZC_MAX_STATES,
    ZC_PART_COUNT
} zc_part;

typedef struct zc_location {
    zc_arena_id arena;
    size_t at;          /* in bytes */
    size_t first_piece; /* on a disk, each piece has a checksum */
} zc_location;

typedef struct zc_bucket {
    const zc_placement *placement;
    int unit;
    int first_member, member_count;       /* its tensors, in zc_plan.members */
    int first_reduction, reduction_count; /* none if it is frozen, and several if it goes in pieces */
    int original;                         /* itself, or for a tied use the bucket that has the weights */
    int pipe_stage;
    bool primary;  /* it is on this rank's stage, and is no tied use */
    bool imported; /* it is a tied use on this stage, whose weights are a copy of another stage's */
    bool trainable;
    bool goes_whole;            /* each of its tensors is updated whole, by one rank */
    int states;                 /* that the optimizer keeps for each of its weights */
    bool resident;              /* every rank sees all its weights at all times */
    zc_dtype dtype;             /* of its weights */
    size_t count, shard, owned; /* all of it; what a rank keeps; and what it owns of that */
    zc_location locations[ZC_PART_COUNT];
    size_t gathered_at; /* in its unit, when that is gathered; this and the next are in pool elements */
    size_t second_at;   /* in the second copy */
    size_t buffer_at;   /* in its reduction's buffer */
} zc_bucket;

/* Its buffer has each bucket in turn, and of each the owners' parts in turn. */
typedef struct zc_reduction {
    int first_bucket, bucket_count;
    int tensor_count;
    int summed_in;       /* itself, or for a tied use the reduction whose sums take its gradients */
    size_t first, width; /* a piece has these elements of each owner's part; otherwise the width is 0 */
    size_t count;        /* in its buffer */
    size_t whole_at;     /* in the arenas that hold every gradient whole */
    size_t partial_at;   /* in the partial sums */
} zc_reduction;

typedef struct zc_unit {
    int first_bucket, bucket_count;
    size_t gathered; /* in pool elements; 0 if all of it is resident */
    bool joined;     /* from several of the caller's units */
} zc_unit;

typedef struct zc_place {
    int bucket;
    size_t at;
} zc_place;

/* A tensor, or a matrix of a stack, and the rank that updates it; see plan/assignments.h. */
typedef struct zc_assignment {
    int tensor, pipe_stage;
    int first_slice, slice_count; /* all of the tensor's, or one */
    size_t first, count;          /* in each of them */
    double cost;
    int owner, round;
    size_t at; /* bytes into the owner's buffer */
} zc_assignment;

typedef struct zc_stage_rounds {
    zc_assignment *first, *end; /* by round */
    int round_count;
    size_t whole_bytes[2], shard_bytes[2], workspace_bytes; /* the arrays are for even and for odd rounds */
    size_t most_elements;                                   /* that one rank owns */
} zc_stage_rounds;

typedef struct zc_assignments {
    zc_assignment *list;
    size_t count;
    zc_stage_rounds *stages;
    int *owners;       /* for each tensor but a tied use, or -1 */
    bool *is_all_muon; /* for each parameter group */
} zc_assignments;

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
    bool one_memory;  /* the ranks of a node can map each other's memory */
    bool on_gpu;      /* if not, the host's memory is the device's */
    uint64_t room;    /* free on each rank's device; 0 if unknown */
    int node_size;    /* 0 is all ranks */
    bool has_windows; /* in the transport of every rank */
} zc_site;

typedef struct zc_plan {
    const zc_settings *settings;
    const zc_model *model;
    zc_pipeline pipeline;
    int pipe_stage;            /* whose arenas these are */
    int stage_ranks, replicas; /* the ranks of a stage, and of its data axis */
    int node_size;
    zc_placement placements[ZC_MAX_PLACEMENTS]; /* the first is the config's, for a tensor without slices */
    int placement_count;
    zc_axis window_group; /* may gather on the copy engines; its size is 0 if none does */
    uint64_t activations; /* at their peak on this stage, as far as the caller has described them */
    int memory_level;     /* 0 takes the buffers that are fastest; each level more takes less, to fit the memory */
    bool trains, one_memory, on_gpu;
    bool common_weights; /* the shortcut: nothing is ever gathered */
    bool own_buffers;    /* each reduction has a buffer of its own, so backward never waits for a peer */
    bool pool_holds_all; /* every unit can be gathered at once */
    int states;          /* the most values that the optimizer keeps per weight */

    zc_unit *units;
    zc_bucket *buckets;
    zc_reduction *reductions;
    zc_place *places; /* of each tensor */
    int *members;
    int *unit_of; /* for each of the caller's units */
    int unit_count, bucket_count, reduction_count;
    int most_buckets; /* in a unit */
    zc_assignments assignments;

    int buffer_count;
    size_t buffer_elements, pool_elements, trainable_elements, updated_elements;
    size_t staging_bytes[ZC_CHANNEL_COUNT]; /* of one staging buffer on a GPU */
    size_t piece;                           /* elements of a shard that are swapped and updated at a time */
    zc_arena arenas[ZC_ARENA_COUNT];
    uint64_t image_bytes; /* in host memory, for recovery; they outlast the engine, and so are no arena */
} zc_plan;

/* The most values that it keeps per weight. The model has the number for a caller's own. */
int zc_optimizer_states(const zc_optimizer_settings *optimizer);

/* `settings` and `model` must outlive the plan. If no plan fits the memory, it is the smallest. With a negative
 * rank, it is for the stage that needs the most. */
zc_status zc_plan_new(const zc_settings *settings, const zc_model *model, zc_site site, zc_plan **plan);
void zc_plan_destroy(zc_plan **plan);
/* Equal on all ranks. */
uint64_t zc_plan_hash(const zc_plan *plan);

/* The first memory levels shrink only what is read ahead from a disk. Later ones halve the other buffers. */
enum { ZC_GENTLE_LEVELS = 2 };

static inline size_t zc_plan_afford(const zc_plan *plan, size_t useful) {
    return plan->memory_level > ZC_GENTLE_LEVELS ? useful >> (plan->memory_level - ZC_GENTLE_LEVELS) : useful;
}

/* The elements of a tensor that fall into a range of its bucket. */
typedef struct zc_slice {
    size_t first;  /* within the tensor */
    size_t count;  /* without padding */
    size_t padded; /* whole blocks */
    size_t at;     /* from the start of the range */
} zc_slice;

static inline zc_slice zc_plan_slice(const zc_plan *plan, int tensor, size_t range_start, size_t range_count) {
    size_t start = plan->places[tensor].at, count = plan->model->tensors[tensor].count;
    size_t begin = zc_max(start, range_start), end = zc_min(start + count, range_start + range_count);
    if (begin >= end)
        return (zc_slice){0};
    return (zc_slice){begin - start, end - begin, zc_round_up(end - begin, ZC_BLOCK), begin - range_start};
}

static inline const zc_bucket *zc_plan_bucket_of(const zc_plan *plan, int tensor) {
    return &plan->buckets[plan->places[tensor].bucket];
}

static inline zc_axis zc_plan_axis(const zc_plan *plan, zc_mesh_axis name) {
    return zc_mesh_axis_of(plan->settings, plan->stage_ranks * (int)plan->settings->pipe_stages, name);
}

static inline int zc_slice_count(const zc_bucket *bucket) {
    return bucket->placement->owners.stride;
}

/* A rank has the slice whose number is its own, modulo their count. */
static inline zc_slicing zc_plan_slicing(const zc_plan *plan, int tensor) {
    const zc_tensor_spec *spec = &plan->model->tensors[tensor].spec;
    return zc_slicing_of(zc_slice_count(zc_plan_bucket_of(plan, tensor)), spec->axis_dim, spec->dims, spec->shape,
                         spec->sections);
}

static inline zc_tensor_spec zc_plan_global_spec(const zc_plan *plan, int tensor) {
    zc_tensor_spec spec = plan->model->tensors[tensor].spec;
    spec.shape[spec.axis_dim] *= zc_slice_count(zc_plan_bucket_of(plan, tensor));
    return spec;
}

/* The ranks of all stages that have the same slice of these tensors. */
static inline zc_axis zc_plan_slice_group(const zc_plan *plan, const zc_placement *placement) {
    return (zc_axis){placement->owners.size * (int)plan->settings->pipe_stages, placement->owners.stride};
}

/* Every rank of a tensor group has the whole gradient of a tensor without an axis. So that it counts once, all but the
 * first hand in zeros, which unlike a division is exact for any degree. */
static inline bool zc_plan_counts_gradient(const zc_plan *plan, int tensor, int rank) {
    const zc_tensor_spec *spec = &plan->model->tensors[tensor].spec;
    return rank % plan->settings->degrees.tensor == 0 || spec->partial_gradient ||
           zc_slice_count(zc_plan_bucket_of(plan, tensor)) > 1;
}

/* Where a rank's shard begins in the bucket, and where its own part begins in that shard. */
static inline size_t zc_shard_start(const zc_bucket *bucket, int rank) {
    return (size_t)zc_axis_index(bucket->placement->shard_group, rank) * bucket->shard;
}

static inline size_t zc_owned_start(const zc_bucket *bucket, int rank) {
    return (size_t)zc_axis_index(bucket->placement->replica_group, rank) * bucket->owned;
}

static inline zc_slice zc_plan_shard_slice(const zc_plan *plan, int tensor, int rank) {
    const zc_bucket *bucket = zc_plan_bucket_of(plan, tensor);
    return zc_plan_slice(plan, tensor, zc_shard_start(bucket, rank), bucket->shard);
}

/* Its `at` counts from the start of the rank's shard. */
static inline zc_slice zc_plan_owned_slice(const zc_plan *plan, int tensor, int rank) {
    const zc_bucket *bucket = zc_plan_bucket_of(plan, tensor);
    zc_slice slice =
        zc_plan_slice(plan, tensor, zc_shard_start(bucket, rank) + zc_owned_start(bucket, rank), bucket->owned);
    slice.at += zc_owned_start(bucket, rank);
    return slice;
}

/* What a reduction has of each owner's part of one of its buckets. */
static inline size_t zc_reduction_width(const zc_reduction *reduction, const zc_bucket *bucket) {
    return reduction->width ? reduction->width : bucket->owned;
}

/* The caller's name for the unit that a bucket's first tensor is in. */
static inline const char *zc_plan_name_of(const zc_plan *plan, int bucket) {
    return plan->model->unit_names[plan->model->tensors[plan->members[plan->buckets[bucket].first_member]].spec.unit];
}

static inline zc_dtype zc_state_dtype(const zc_optimizer_settings *optimizer, int state) {
    if (optimizer->eight_bit_moments)
        return state == 0 && optimizer->kind != ZC_OPT_ADAGRAD ? ZC_SIGNED_CODES : ZC_POSITIVE_CODES;
    return optimizer->bf16_states ? ZC_BF16 : ZC_F32;
}

static inline zc_dtype zc_plan_dtype(const zc_plan *plan, const zc_bucket *bucket, zc_part part) {
    const zc_optimizer_settings *optimizer = &plan->settings->optimizer;
    if (part == ZC_PART_WEIGHTS)
        return bucket->dtype;
    if (part == ZC_PART_MASTERS)
        return optimizer->bf16_masters && bucket->dtype == ZC_BF16 ? ZC_BF16 : ZC_F32;
    return part == ZC_PART_SUMS ? plan->settings->sum_dtype : zc_state_dtype(optimizer, (int)(part - ZC_PART_STATE0));
}

/* Gathered weights are measured in elements of the config's type, as the config's limits are. */
static inline size_t zc_plan_pool_elements(const zc_plan *plan, const zc_bucket *bucket) {
    return bucket->count * zc_dtype_size(bucket->dtype) / zc_dtype_size(plan->settings->dtype);
}

/* So many ranks of a sequence group have the same loss. */
static inline int64_t zc_plan_loss_copies(const zc_plan *plan) {
    return plan->model->promises & ZC_AVERAGES_SEQUENCES ? plan->settings->degrees.sequence : 1;
}

static inline int64_t zc_plan_averaged_ranks(const zc_plan *plan) {
    return (plan->settings->average == ZC_AVERAGE_SUM ? 1 : plan->replicas) * zc_plan_loss_copies(plan);
}

/* Of the global batch. Number k goes to replica k modulo the replicas. */
static inline int64_t zc_plan_micro_batches(const zc_plan *plan) {
    return plan->settings->batch / plan->settings->micro_batch;
}

static inline int64_t zc_plan_own_micro_batches(const zc_plan *plan, int rank) {
    int replica = zc_axis_index(zc_plan_axis(plan, ZC_AXIS_DATA), rank);
    return (zc_plan_micro_batches(plan) - replica + plan->replicas - 1) / plan->replicas;
}

/* What the sum of a window's gradients must be divided by, in backward or in the update. */
static inline int64_t zc_plan_shares(const zc_plan *plan) {
    return zc_plan_micro_batches(plan) * zc_plan_averaged_ranks(plan) / plan->replicas;
}

/* What the update divides the gradients by, besides the loss scale. */
static inline int64_t zc_plan_divisor(const zc_plan *plan) {
    if (!plan->model->averages_in_update)
        return 1;
    return plan->settings->reproducible ? zc_plan_shares(plan) : zc_plan_averaged_ranks(plan);
}

static inline zc_tier zc_plan_tier(const zc_plan *plan, const zc_bucket *bucket, zc_part part) {
    return plan->arenas[bucket->locations[part].arena].tier;
}

/* The weights themselves, where they need no other copy. */
static inline zc_part zc_master_part(const zc_bucket *bucket) {
    return bucket->locations[ZC_PART_MASTERS].arena ? ZC_PART_MASTERS : ZC_PART_WEIGHTS;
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

/* Whether this group gathers a bucket on the copy engines. */
static inline bool zc_plan_gathers_through_window(const zc_plan *plan, const zc_bucket *bucket, zc_axis group) {
    size_t bytes = plan->units[bucket->unit].gathered * zc_dtype_size(plan->settings->dtype);
    return group.size == plan->window_group.size && group.stride == plan->window_group.stride &&
           !zc_plan_weight_codec(plan, bucket).kind &&
           (plan->settings->window_rule == ZC_WINDOW_ALWAYS || bytes >= ZC_SMALLEST_WINDOW_GATHER);
}

/* After the warm-up. */
static inline zc_codec zc_plan_gradient_codec(const zc_plan *plan) {
    const zc_lossy_settings *lossy = &plan->settings->lossy;
    return (zc_codec){lossy->top_k       ? ZC_TOP_K
                      : lossy->gradients ? ZC_FOUR_BITS
                                         : ZC_LOSSLESS,
                      (int)ceil(lossy->ratio * ZC_BLOCK)};
}

static inline bool zc_plan_prefetches(const zc_plan *plan) {
    return plan->settings->prefetch_limit && plan->settings->prefetch_depth;
}

/* A checkpoint lists a tensor's slices in the order of the ranks. Where the owners' parts are not in that order, the
 * first copy saves whole shards. */
static inline bool zc_owners_save(const zc_bucket *bucket) {
    return bucket->placement->shard_group.size == 1 || bucket->placement->replica_group.size == 1;
}

static inline size_t zc_saved_count(const zc_bucket *bucket) {
    return zc_owners_save(bucket) ? bucket->owned : bucket->shard;
}

static inline zc_slice zc_plan_saved_slice(const zc_plan *plan, int tensor, int rank) {
    const zc_bucket *bucket = zc_plan_bucket_of(plan, tensor);
    if (zc_owners_save(bucket))
        return zc_plan_owned_slice(plan, tensor, rank);
    return zc_owned_start(bucket, rank) ? (zc_slice){0} : zc_plan_shard_slice(plan, tensor, rank);
}

/* Whether a group's members read each other's gradients where they lie. */
static inline bool zc_plan_reads_in_place(const zc_plan *plan, zc_axis group) {
    return group.size == 1 || (plan->one_memory && zc_axis_fits_a_node(group, plan->node_size));
}

/* Whether NCCL adds up this group's gradients. */
static inline bool zc_plan_reduces_in_switch(const zc_plan *plan, zc_axis group) {
    return plan->settings->reduces_in_switch && plan->on_gpu && group.size > 1 &&
           zc_axis_fits_a_node(group, plan->node_size);
}

/* The members that add up their gradients before any go to another node. That rounds them once more. */
static inline zc_axis zc_plan_node_group(const zc_plan *plan, zc_axis group) {
    return plan->settings->reproducible ? (zc_axis){1, 1} : zc_axis_on_node(group, plan->node_size);
}
