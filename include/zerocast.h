/* Zerocast: sharded training state for a trainer written in C.
 *
 * The caller computes; an engine owns the weights, gradients and optimizer state. For each micro-batch:
 *
 *     zc_acquire, zc_weights, zc_release     around each unit's forward and backward work
 *     zc_grad_put                            once a tensor's gradient is known
 *     zc_step                                after backward; updates at the end of an accumulation window
 *
 * A *world* is this process's part in a job of several processes, its *ranks*. A *unit* is a set of tensors that are
 * gathered together, usually a layer. A *window* is the micro-batches whose gradients add up to one update.
 * docs/glossary.md has the other terms.
 *
 * Conventions:
 *  - A call that fails returns a status, and zc_last_error() says why.
 *  - A struct that starts with `size` may grow. Set `size` to its sizeof and zero what you do not use.
 *  - Calls on a world and its engines may come from any thread, one at a time.
 *  - Every rank makes the calls marked "collective", in the same order.
 *  - `stream` is the cudaStream_t of the caller's work on the tensors concerned, and NULL on the CPU. On a GPU,
 *    weights and gradients are device memory, ready in that stream's order; see docs/gpu.md. */
#ifndef ZEROCAST_H
#define ZEROCAST_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define ZC_API __attribute__((visibility("default")))
#define ZC_MAX_DIMS 8
#define ZC_MAX_STATES 4
#define ZC_MAX_ACTIVATIONS 16
#define ZC_MAX_EXPERTS 2048

typedef enum zc_status {
    ZC_OK = 0,
    ZC_ERR_INPUT = 1,       /* a bad config, model or argument */
    ZC_ERR_USAGE = 2,       /* a call out of order */
    ZC_ERR_MEMORY = 3,      /* the job does not fit */
    ZC_ERR_SYSTEM = 4,      /* the operating system refused */
    ZC_ERR_PEER = 5,        /* another rank died or failed */
    ZC_ERR_TIMEOUT = 6,     /* a wait passed its deadline */
    ZC_ERR_NUMERIC = 7,     /* every step overflows */
    ZC_ERR_INTERRUPTED = 8, /* by the caller */
    ZC_ERR_CHECKPOINT = 9,  /* a checkpoint is damaged, or could not be written; training can go on */
    ZC_ERR_RECOVER = 10     /* only with zerocast.recovery: the job's ranks have changed; call zc_recover */
} zc_status;

typedef enum zc_dtype { ZC_F32 = 0, ZC_BF16 = 1, ZC_F16 = 2, ZC_F64 = 3, ZC_I64 = 4, ZC_U8 = 5 } zc_dtype;
typedef enum zc_reduce_op { ZC_SUM = 0, ZC_MIN = 1, ZC_MAX = 2 } zc_reduce_op;

typedef struct zc_world zc_world;
typedef struct zc_config zc_config;
typedef struct zc_model zc_model;
typedef struct zc_engine zc_engine;

ZC_API const char *zc_version(void);
/* Why this thread's last failed call failed. */
ZC_API const char *zc_last_error(void);

/* ---- The job ---- */

/* A value for `local_size`: the ranks find out which of them share a node, and `local_rank` only chooses the GPU. */
enum { ZC_FIND_NODES = -1 };

typedef struct zc_world_options {
    size_t size;
    int rank;
    int world_size; /* 0 takes both ranks and both sizes from the launcher's environment */
    int local_rank;
    int local_size;      /* 0 means one node, where the local rank is the rank; or ZC_FIND_NODES */
    const char *address; /* of rank 0; NULL takes MASTER_ADDR, else the loopback address */
    int port;            /* 0 takes ZEROCAST_PORT, else MASTER_PORT + 1, else 29501 */
    int threads;         /* for this rank's kernels; 0 takes its share of the cores */
    double timeout_s;    /* silence after which a rank counts as lost; 0 means 10 */
    double op_timeout_s; /* limit on any one wait, joining included; 0 means 600 */
    const char *device;  /* "cpu" (or NULL), "cuda" for the local rank's GPU, "cuda:N", or "auto" */
    /* Called a few times a second during a long wait, on the waiting thread. Returning true fails the job. */
    bool (*interrupted)(void *context);
    void *context;
    const char *monitor; /* a ZeroMQ endpoint, or "off"; NULL takes ZEROCAST_MONITOR, else one for this user and node */
    const char *job_key; /* the secret of a job on several nodes; NULL takes ZEROCAST_JOB_KEY */
    /* Set both or neither. They replace cudaMalloc and cudaFree for the engines' memory on a GPU, and one of the
     * library's threads calls them. `allocate` returns a block that is aligned to 256 bytes and that no queued work
     * uses, or NULL if it is out of memory. */
    void *(*allocate)(void *context, size_t bytes);
    void (*deallocate)(void *context, void *memory);
    /* For a binding to another language: lines such as "zc_step=trainer.step", each of which gives the name that errors
     * and monitors use for a function. */
    const char *call_names;
    /* For zerocast.recovery. `join` makes this a new rank of a running job; NULL takes ZEROCAST_JOIN. That job refuses
     * it unless it has the same `digest`, which stands for what else the caller needs alike, such as its data. */
    const char *join;
    uint64_t digest;
} zc_world_options;

typedef struct zc_world_info {
    size_t size;
    int rank, world_size, local_rank, local_size;
    const char *address;
    int port, threads;
    uint64_t dropped_messages; /* malformed, oversized or foreign control messages */
    const char *device;        /* "cpu" or "cuda" */
    int device_index;
    const char *monitor; /* the endpoint for monitors, on rank 0; else NULL */
    /* For zerocast.recovery. The strings last until the next zc_recover. */
    const char *join;     /* what a new rank needs in ZEROCAST_JOIN, or NULL */
    bool is_new;          /* this rank has yet to join, with zc_recover; until then its collectives move nothing */
    int first_size;       /* the number of ranks that the job began with, for which configs are resolved */
    const void *briefing; /* from zc_set_briefing, on a new rank also */
    size_t briefing_bytes;
} zc_world_info;

/* Collective. `options` may be NULL. Without a launcher, the process is a job of one rank. */
ZC_API zc_status zc_world_join(const zc_world_options *options, zc_world **world);
/* Collective. Destroys the engines that are left, frees the world even on failure, and clears the pointer. */
ZC_API zc_status zc_world_leave(zc_world **world);
/* Fails the job on every rank with `reason`, for a caller that cannot go on. Leave the world afterwards. */
ZC_API void zc_world_abort(zc_world *world, const char *reason);
/* The job's failure, or ZC_OK. Any thread may ask, also during another call. */
ZC_API zc_status zc_world_check(const zc_world *world);
ZC_API zc_status zc_world_describe(const zc_world *world, zc_world_info *info);
/* Sets this rank's op_timeout_s to `*seconds`, and writes the former limit to `*seconds`. */
ZC_API zc_status zc_exchange_op_timeout(zc_world *world, double *seconds);
/* For a binding: errors and monitors use `name` for all of this rank's calls, until a call with NULL. The string must
 * outlive the world. */
ZC_API zc_status zc_name_calls(zc_world *world, const char *name);

/* Collective, in place, on host memory. All ranks get the same bits. */
ZC_API zc_status zc_barrier(zc_world *world);
ZC_API zc_status zc_broadcast(zc_world *world, void *data, size_t bytes, int root);
ZC_API zc_status zc_all_reduce(zc_world *world, void *data, size_t count, zc_dtype dtype, zc_reduce_op op);
/* Collective, in place, on the device's memory. They follow the work on `stream`, and are done when they return. For
 * the all-gather, `data` has room for `bytes` from each rank, in rank order, and each rank fills in its own part. */
ZC_API zc_status zc_device_broadcast(zc_world *world, void *data, size_t bytes, int root, void *stream);
ZC_API zc_status zc_device_all_gather(zc_world *world, void *data, size_t bytes, void *stream);

/* Call these around a collective that the caller queues itself, such as one of NCCL's, anywhere in a step. `ranks`
 * lists the ranks that take part, and each of them makes both calls; NULL means all ranks. zc_collective_begin returns
 * once they have agreed on the collective's place among the library's, and makes `stream` wait for the library's
 * earlier ones. The library's later ones wait for the work on the stream given to zc_collective_end. No other stream of
 * the caller's is held up. Lists may overlap, as in a ring of sends. If one rank passes NULL, all must: a list of all
 * ranks does not match it. */
ZC_API zc_status zc_collective_begin(zc_world *world, const int *ranks, int count, void *stream);
ZC_API zc_status zc_collective_end(zc_world *world, void *stream);

/* ---- The config: see docs/config.md ---- */

/* `path` is a file, or the name of a preset. */
ZC_API zc_status zc_config_load(const char *path, zc_config **config);
ZC_API zc_status zc_config_parse(const char *text, zc_config **config);
/* Overrides one dotted key: zc_config_set(config, "zero_optimization.stage", "3"). */
ZC_API zc_status zc_config_set(zc_config *config, const char *key, const char *value);
/* Supplies a value that counts only if the config leaves the key out, or sets it to "auto". */
ZC_API zc_status zc_config_suggest(zc_config *config, const char *key, const char *value);
/* Writes the config as JSON, with every value worked out for a job of `ranks` ranks. 16 KiB is room enough. */
ZC_API zc_status zc_config_describe(const zc_config *config, int ranks, char *json, size_t capacity);
ZC_API void zc_config_destroy(zc_config **config);

/* ---- The mesh: see docs/parallelism.md ---- */

/* With d, s and t as a rank's places on the data, sequence and tensor axes, and the axes' names for their sizes, rank =
 * ((pipeline stage * data + d) * sequence + s) * tensor + t. An expert group is a run of consecutive ranks in a
 * pipeline stage, whatever their other places. The config has the sizes, and the data axis takes the ranks that are
 * left. */
typedef enum zc_mesh_axis {
    ZC_AXIS_NONE = 0,
    ZC_AXIS_DATA = 1,
    ZC_AXIS_SEQUENCE = 2,
    ZC_AXIS_EXPERT = 3,
    ZC_AXIS_TENSOR = 4,
    ZC_AXIS_PIPELINE = 5
} zc_mesh_axis;

/* A group has `ranks` members, whose numbers are `stride` apart. `index` is this rank's place among them. */
typedef struct zc_group {
    size_t size;
    zc_mesh_axis axis;
    int ranks, stride, index;
} zc_group;

/* Collective over the world. This rank's group on an axis. It lasts as long as the world. */
ZC_API zc_status zc_mesh_group(zc_world *world, const zc_config *config, zc_mesh_axis axis, zc_group *group);

/* Collective over a group, on the device's memory, anywhere in a step or a layer's pass. They are queued in the order
 * of `stream`, and do not wait for a GPU. The ranks of a sequence, expert or tensor group must make the same calls in
 * the same order, acquires and gradients included. That lets these collectives start without any control message. */
ZC_API zc_status zc_group_all_reduce(zc_world *world, const zc_group *group, void *data, size_t count, zc_dtype dtype,
                                     zc_reduce_op op, void *stream);
/* `data` has room for `bytes` from each member, in the group's order, and each member fills in its own part. */
ZC_API zc_status zc_group_all_gather(zc_world *world, const zc_group *group, void *data, size_t bytes, void *stream);
/* `send` and `receive` have a part for each member in turn. The lists of their sizes are in host memory, and a part
 * must have the same size at both ends. */
ZC_API zc_status zc_group_all_to_all(zc_world *world, const zc_group *group, const void *send, const size_t *send_bytes,
                                     void *receive, const size_t *receive_bytes, void *stream);

/* ---- The model: named tensors, in units that are gathered together ---- */

/* Where a tensor may be cut into shards: anywhere, or only between the rows of its first dimension. */
typedef enum zc_split { ZC_SPLIT_FLAT = 0, ZC_SPLIT_ROWS = 1 } zc_split;

/* What a caller may promise about itself with zc_model_promise, so that the engine can save memory and time. */
typedef enum zc_promise {
    /* The caller never calls zc_grad_open. A large gradient then goes in pieces, through buffers of a layer's size. */
    ZC_PUTS_GRADIENTS = 1,
    /* After a zc_step, the caller reads even a resident tensor only once it has acquired its unit, or called
     * zc_await_update. The update of those weights can then overlap the next forward, as that of sharded ones does. */
    ZC_ACQUIRES_WEIGHTS = 2,
    /* Each rank of a sequence group computes its part of a micro-batch, so their gradients and losses add up. */
    ZC_SPLITS_SEQUENCES = 4,
    /* The caller's element-wise optimizer can work on a GPU's memory, so nothing is copied to the host for it. */
    ZC_OPTIMIZES_ON_DEVICE = 8,
    /* With ZC_SPLITS_SEQUENCES: each rank has the whole loss, so a group's gradients and losses are averaged. */
    ZC_AVERAGES_SEQUENCES = 16,
    /* A rank has only the layers of its own pipeline stage and slice, so a recovery never moves it to another. */
    ZC_KEEPS_PLACE = 32,
    /* For zerocast.recovery: the caller follows each step and load with zc_snapshot, and so can add a note. */
    ZC_TAKES_SNAPSHOTS = 64
} zc_promise;

/* The optimizer Muon updates some tensors by its own rule, and the others by AdamW. By default its own rule takes those
 * of two or more dimensions without "embed" or "lm_head" in their names. Other optimizers ignore this. */
typedef enum zc_update { ZC_UPDATE_DEFAULT = 0, ZC_UPDATE_MUON = 1, ZC_UPDATE_ADAMW = 2 } zc_update;

typedef struct zc_tensor_spec {
    size_t size;
    const char *name;
    int unit;
    int group; /* 0, or from zc_model_add_group */
    int dims;
    int64_t shape[ZC_MAX_DIMS];
    bool frozen; /* has no gradient and no optimizer state */
    /* Only from zc_tensor_describe: the weights keep their address, and may be read without an acquire. */
    bool resident;
    zc_dtype dtype; /* of its weights; zc_tensor_describe always sets it */
    bool has_dtype; /* true if `dtype` is given; otherwise the tensor takes the config's type */
    /* Its optimizer state, and at stage 3 its weights, are sharded over this many consecutive ranks among those that
     * have the tensor. It must divide their number. 0 takes the config's, which zc_tensor_describe fills in. */
    int shard_group_size;
    zc_split split;
    /* With ZC_AXIS_TENSOR or ZC_AXIS_EXPERT, the tensor is this rank's slice of a global tensor, which is cut evenly
     * along `axis_dim`. `shape` and all calls refer to the slice; initializers and checkpoints refer to the global
     * tensor. */
    zc_mesh_axis axis;
    int axis_dim;
    /* For a packed tensor, such as q, k and v in one: the lengths that its parts have in the slice. The list repeats
     * until it fills the slice. Each part of the global tensor is cut by itself. */
    int64_t sections[ZC_MAX_DIMS];
    /* For a tensor without an axis. If false, each rank of a tensor group hands in the whole gradient, and it counts
     * once. If true, each hands in a part, and the parts add up. */
    bool partial_gradient;
    zc_update update; /* under Muon, zc_tensor_describe gives the rule that was chosen */
    /* Only from zc_tensor_describe: the rank that updates the tensor whole, or -1 if it is updated in shards. For
     * Muon's stack of matrices, it is the rank that has the first. */
    int owner;
} zc_tensor_spec;

/* Writes the initial values of elements [first, first + count) of a tensor. Each rank is asked for its own
 * shard alone, so a value must depend on the tensor and the index only. The index is that in the global tensor. */
typedef void (*zc_initializer)(void *context, int tensor, size_t first, size_t count, float *values);

/* An element-wise optimizer updates a *run* at a time: `count` consecutive elements of one tensor. It is called from
 * several of the library's threads at once, on disjoint runs. */
typedef struct zc_optimizer_run {
    size_t size;
    size_t count;
    float *weights;
    const float *grads;          /* averaged, unscaled and clipped */
    float *state[ZC_MAX_STATES]; /* zero at first */
    int group;
    uint64_t updates; /* of this tensor, this one included */
    double lr, weight_decay;
    int tensor;
    size_t first; /* the run's place in the tensor, which is cut into the same runs at every step */
    /* Only with ZC_OPTIMIZES_ON_DEVICE: the arrays are a GPU's memory. Queue the work on `stream`, and do not wait. */
    bool on_device;
    void *stream;
} zc_optimizer_run;
typedef void (*zc_optimizer)(void *context, const zc_optimizer_run *run);

/* An optimizer that needs whole tensors, and keeps its own state. Each tensor has one owner, on which it is called, in
 * a fixed order, within the call that steps and on that call's thread. It must make no collective call. */
typedef struct zc_owned_tensor {
    size_t size;
    int tensor, group;
    int dims;
    int64_t shape[ZC_MAX_DIMS]; /* of the global tensor */
    size_t count;
    /* The function may overwrite `weights` and `grad`. Both last only for the call. */
    float *weights; /* the master copy */
    float *grad;    /* averaged, unscaled and clipped; NULL in zc_visit_owned */
    /* True on a CPU rank, or with the optimizer offloaded. Otherwise the arrays are a GPU's: queue the work on
     * `stream`. */
    bool on_host;
    void *stream;
    uint64_t updates; /* of this tensor, this one included */
    double lr, weight_decay;
} zc_owned_tensor;
/* Returns NULL on success. Otherwise it returns the reason for its failure, and the job fails. */
typedef const char *(*zc_tensor_optimizer)(void *context, const zc_owned_tensor *tensor);

/* For the unit policy "custom": it is called for each unit, with its name and size. Consecutive units for which it
 * returns the same number are joined. */
typedef int (*zc_unit_policy)(void *context, int unit, const char *name, size_t elements);

ZC_API zc_status zc_model_new(zc_model **model);
ZC_API void zc_model_destroy(zc_model **model);
/* Units, tensors and groups are numbered in the order of adding. Add units in the order of forward. */
ZC_API zc_status zc_model_add_unit(zc_model *model, const char *name, int *unit);
ZC_API zc_status zc_model_add_tensor(zc_model *model, const zc_tensor_spec *spec, int *tensor);
/* Declares a tied tensor: a further use of `original`, in `unit`. It shares the weights, and the caller hands in a
 * gradient for each use. */
ZC_API zc_status zc_model_tie(zc_model *model, const char *name, int unit, int original, int *tensor);
/* Adds a parameter group. Group 0 is always there, with the config's values; a negative value here takes those too. */
ZC_API zc_status zc_model_add_group(zc_model *model, double lr, double weight_decay, int *group);
/* Without an initializer, weights start at zero. */
ZC_API zc_status zc_model_set_initializer(zc_model *model, zc_initializer initializer, void *context);
/* Replaces the config's optimizer. `states` is the number of fp32 values kept per weight, 0 to 4. */
ZC_API zc_status zc_model_set_optimizer(zc_model *model, zc_optimizer optimizer, int states, void *context);
/* Replaces the config's optimizer by one that takes whole tensors. `kind` is as for zc_model_name_optimizer.
 * `state_bytes` estimates its state for each element, so that the memory plan can count it. */
ZC_API zc_status zc_model_set_tensor_optimizer(zc_model *model, zc_tensor_optimizer optimizer, const char *kind,
                                               double state_bytes, void *context);
/* Names the caller's optimizer, once it is set. A checkpoint records `kind`, of at most 127 bytes, and a load refuses
 * the state of another kind. */
ZC_API zc_status zc_model_name_optimizer(zc_model *model, const char *kind);
ZC_API zc_status zc_model_set_unit_policy(zc_model *model, zc_unit_policy policy, void *context);
/* Moves the division by the number of ranks from zc_backward_seed to the update, so that backward computes the
 * gradients of one plain process. With zerocast.reproducible, the division by the number of micro-batches moves too. */
ZC_API zc_status zc_model_average_in_update(zc_model *model);
/* `promises` has values of zc_promise, joined by |. */
ZC_API zc_status zc_model_promise(zc_model *model, unsigned promises);

/* ---- The engine ---- */

typedef struct zc_engine_info {
    size_t size;
    int zero_stage;
    const char *backend; /* device and transport, such as "cpu/shm" */
    const char *config;  /* resolved, as JSON */
    zc_dtype dtype;      /* of zc_weights, unless the tensor has a type of its own */
    zc_dtype grad_dtype; /* of zc_grad_open */
    int unit_count, tensor_count, group_count;
    /* After a recovery the replicas may differ in `accumulation_steps`. One that has 0 still calls zc_step once. */
    int64_t batch_size, micro_batch_size, accumulation_steps;
    bool reproducible;
    bool trains; /* false without an optimizer: the engine is for evaluation */
    uint64_t gathers, reductions;
    bool window_ends;                       /* the next zc_step updates */
    uint64_t steps, skipped_steps, samples; /* of all ranks, in the windows that have ended; a load restores them */
    uint64_t saves;                         /* checkpoints that are known to be durable */
    int pipe_stages, pipe_stage, replicas, replica; /* `replicas` and `replica` are the data axis of the mesh */
} zc_engine_info;

/* Bytes on this rank. Memory that the ranks of a node share is split evenly among them. */
typedef struct zc_memory {
    size_t size;
    uint64_t parameters, gradients, optimizer, buffers;
    uint64_t saved; /* by sharding, against stage 0 */
    /* How much of the parameters, gradients, optimizer and buffers is offloaded. On a CPU rank, `on_host` is 0. */
    uint64_t on_host, on_disk;
    uint64_t activations; /* reserved so far for the passes of layers */
} zc_memory;

typedef struct zc_step_report {
    size_t size;
    bool boundary; /* the accumulation window ended; if not, the other fields are of the last one that did */
    bool skipped;  /* some rank had an Inf or NaN, so nothing was updated */
    uint64_t steps, skipped_steps;
    double grad_norm;  /* unscaled, before clipping */
    double lr;         /* of group 0, as used by this step */
    double loss_scale; /* for the next step */
    bool regroups;     /* ranks wait to join or leave, so call zc_recover before the next window */
} zc_step_report;

typedef enum zc_tensor_part {
    ZC_WEIGHTS = 0,        /* the master copy */
    ZC_GRADIENT = 1,       /* averaged and unscaled, of this window so far */
    ZC_FIRST_MOMENT = 2,   /* or whatever the optimizer keeps first */
    ZC_SECOND_MOMENT = 3,  /* a caller's optimizer's further states follow */
    ZC_STORED_WEIGHTS = 15 /* as the model has them; only for zc_tensors_read and zc_tensors_write */
} zc_tensor_part;

/* Collective. Copies what it needs of `config` and `model`, which must be the same on all ranks. */
ZC_API zc_status zc_engine_new(zc_world *world, const zc_config *config, const zc_model *model, zc_engine **engine);
/* Collective. Frees the engine even on failure, and clears the pointer. */
ZC_API zc_status zc_engine_destroy(zc_engine **engine);
/* Strings that these return live as long as the engine. */
ZC_API zc_status zc_engine_describe(const zc_engine *engine, zc_engine_info *info);
ZC_API zc_status zc_engine_memory(const zc_engine *engine, zc_memory *memory);
ZC_API zc_status zc_tensor_describe(const zc_engine *engine, int tensor, zc_tensor_spec *spec);
ZC_API zc_status zc_tensor_find(const zc_engine *engine, const char *name, int *tensor);

/* Makes a unit's weights readable until the matching release. Calls nest. Ranks may take different paths. */
ZC_API zc_status zc_acquire(zc_engine *engine, int unit, void *stream);
ZC_API zc_status zc_weights(zc_engine *engine, int tensor, const void **weights);
ZC_API zc_status zc_release(zc_engine *engine, int unit, void *stream);

/* Start backward with this number as the gradient of the micro-batch's mean loss. It includes the loss scale and the
 * averaging over micro-batches and ranks, so divide by nothing else. */
ZC_API double zc_backward_seed(const zc_engine *engine);
/* Hands in a tensor's gradient for this micro-batch, in any order. A tensor may be left out. */
ZC_API zc_status zc_grad_put(zc_engine *engine, int tensor, const void *grad, zc_dtype dtype, void *stream);
/* Hands in a gradient without a copy: write every element of `*grad`, and then call zc_grad_commit. */
ZC_API zc_status zc_grad_open(zc_engine *engine, int tensor, void **grad, void *stream);
ZC_API zc_status zc_grad_commit(zc_engine *engine, int tensor, void *stream);

/* Ends a micro-batch. At the end of a window it is collective: it updates the weights and clears the
 * gradients. All units must have been released. `report` may be NULL. */
ZC_API zc_status zc_step(zc_engine *engine, zc_step_report *report, void *stream);
/* Puts every resident tensor's updated weights in place, for a caller that has promised ZC_ACQUIRES_WEIGHTS. */
ZC_API zc_status zc_await_update(zc_engine *engine, void *stream);
/* Collective. Calls a zc_tensor_optimizer for every trainable tensor, without a gradient, and keeps the weights that it
 * leaves. No count advances. All units must have been released. */
ZC_API zc_status zc_visit_owned(zc_engine *engine, void *stream);
/* Starts reducing the gradients handed in so far. Call it after a backward pass that no zc_step follows directly. */
ZC_API zc_status zc_end_backward(zc_engine *engine, void *stream);
/* From now on zc_step always updates (`boundary` is 1), never does (0), or counts micro-batches again (-1). */
ZC_API zc_status zc_set_boundary(zc_engine *engine, int boundary);
/* Changes the batch. Call it between windows, with the same values on every rank. */
ZC_API zc_status zc_set_batch(zc_engine *engine, int64_t micro_batch_size, int64_t accumulation_steps);
/* Collective. Drops the gradients of this window and starts it again. */
ZC_API zc_status zc_zero_grads(zc_engine *engine, void *stream);

ZC_API zc_status zc_get_lr(const zc_engine *engine, int group, double *lr);
/* Set the same value on every rank. A scheduler replaces it after the next update. */
ZC_API zc_status zc_set_lr(zc_engine *engine, int group, double lr);
/* Set the same values on every rank. `beta1` is also SGD's momentum, if the config gives SGD one, and Muon's momentum
 * in a group that has none of AdamW's tensors. */
ZC_API zc_status zc_set_decays(zc_engine *engine, int group, double weight_decay, double beta1, double beta2);

/* Collective. `values` holds the whole tensor, `count` floats in host memory, on every rank. Reading a gradient may
 * use the stream of the last call. */
ZC_API zc_status zc_tensor_read(zc_engine *engine, int tensor, zc_tensor_part part, float *values, size_t count);
ZC_API zc_status zc_tensor_write(zc_engine *engine, int tensor, zc_tensor_part part, const float *values, size_t count);
/* Collective, as zc_tensor_read, but for the model's weights, bit for bit in the tensor's own type. An edit replaces a
 * master weight only where the new value differs from that weight's cast, so the others keep their precision. */
ZC_API zc_status zc_weights_read(zc_engine *engine, int tensor, void *values, size_t count);
ZC_API zc_status zc_weights_edit(zc_engine *engine, int tensor, const void *values, size_t count);

/* A whole tensor in the device's memory, in fp32, bf16 or fp16. */
typedef struct zc_whole_tensor {
    size_t size;
    int tensor;
    zc_dtype dtype;
    void *values; /* NULL on a rank that wants no copy */
    size_t count;
} zc_whole_tensor;

/* A value for the `root` of zc_tensors_write: all ranks give the same values, so none are sent. */
enum { ZC_EVERY_RANK = -1 };

/* Collective. Reads many tensors at once, of any part but the gradient, with far fewer collectives than one by one. All
 * ranks list the same tensors and types. This and zc_tensors_write follow the work on `stream`, and are done when they
 * return. */
ZC_API zc_status zc_tensors_read(zc_engine *engine, zc_tensor_part part, const zc_whole_tensor *tensors, size_t count,
                                 void *stream);
/* Collective. Writes the values that the rank `root` gives, and copies them over those that another rank gives. All
 * units must have been released. ZC_STORED_WEIGHTS takes each tensor's own type, and is an edit, as by
 * zc_weights_edit. */
ZC_API zc_status zc_tensors_write(zc_engine *engine, zc_tensor_part part, const zc_whole_tensor *tensors, size_t count,
                                  int root, void *stream);

/* ---- Counts: with the tensors' values, all that another engine needs to carry a run on ---- */

typedef struct zc_run_counts {
    size_t size;
    /* The ids of the run and of its last save, and the times of that save and of the last resume. By these a save knows
     * which checkpoints it may replace. Copy them unchanged. */
    uint64_t run, last_save;
    int64_t last_save_ms, resumed_at_ms;
    uint64_t steps, skipped_steps, samples, saves;
    uint64_t updates;      /* as the scheduler counts them */
    int64_t micro_batches; /* micro-batches that have ended in this window */
    double loss_scale;
    /* The dynamic loss scale's counters: overflows until it falls, steps since the last overflow, and skipped steps in
     * a row that no smaller scale could cure. */
    int64_t overflow_credit, clean_steps, hopeless_skips;
} zc_run_counts;

typedef struct zc_tensor_counts {
    size_t size;
    uint64_t updates;
    bool has_gradient; /* from this rank, in this window; a tensor is updated only if some rank has one */
} zc_tensor_counts;

/* Set the same counts on every rank. Set the run's counts before any gradient of the window. */
ZC_API zc_status zc_get_run_counts(const zc_engine *engine, zc_run_counts *counts);
ZC_API zc_status zc_set_run_counts(zc_engine *engine, const zc_run_counts *counts);
ZC_API zc_status zc_get_tensor_counts(const zc_engine *engine, int tensor, zc_tensor_counts *counts);
ZC_API zc_status zc_set_tensor_counts(zc_engine *engine, int tensor, const zc_tensor_counts *counts);

/* ---- Layers that the engine runs, for pipelines and recomputation: see docs/pipelines.md ---- */

/* A layer's costs, by which the engine splits a pipeline and chooses what to recompute. Zero means unknown. */
typedef struct zc_layer_spec {
    size_t size;
    const char *type;
    double seconds;                   /* forward and backward; the same on all ranks */
    uint64_t input_bytes, kept_bytes; /* its input, and what it keeps for backward, for one sample */
    /* Only from zc_layer_describe. */
    int pipe_stage;
    bool recomputed;
} zc_layer_spec;

/* A tensor that passes between layers. The engine owns its device memory and moves it, and never reads its values. */
typedef struct zc_activation {
    void *data;
    size_t bytes;
    int dims;
    int64_t shape[ZC_MAX_DIMS];
    uint64_t note; /* the caller's own, such as a type */
} zc_activation;

/* Backward has two parts, the gradients of a layer's inputs and those of its weights. A pass does one, or both. */
typedef enum zc_pass_kind {
    ZC_FORWARD = 0,
    ZC_BACKWARD_INPUTS = 1,
    ZC_BACKWARD_WEIGHTS = 2,
    ZC_BACKWARD = 3
} zc_pass_kind;

/* One layer's work on one micro-batch. Its unit is acquired. */
typedef struct zc_pass {
    size_t size;
    zc_pass_kind kind;
    int layer;
    int micro_batch; /* of this replica; in the global batch it is micro_batch * replicas + replica */
    bool keeps;      /* a forward pass on which a backward pass will build */
    bool replays;    /* a forward pass for the second time; draw the same random numbers */
    bool splits;     /* backward comes in two passes */
    bool leaves;     /* its results go to another rank; if not, the caller may hand them on by itself */
    const zc_activation *inputs, *output_grads; /* what the layers before and after it emitted */
    int input_count, output_grad_count;
    void *kept; /* in backward: what forward got from zc_pass_keep */
    void *stream;
    const char *failure; /* set it to say why the pass fails */
} zc_pass;

/* Runs a pass: it emits its results with zc_pass_emit, and hands in the gradients of its unit's tensors. The last
 * layer's forward pass emits the loss, as floats whose mean counts; its backward pass starts from zc_backward_seed. */
typedef zc_status (*zc_layer_call)(void *context, zc_engine *engine, zc_pass *pass);

/* Makes the model's units its layers, which run in the order of adding. */
ZC_API zc_status zc_model_set_layers(zc_model *model, zc_layer_call call, void *context);
ZC_API zc_status zc_model_describe_layer(zc_model *model, int unit, const zc_layer_spec *spec);
ZC_API zc_status zc_layer_describe(const zc_engine *engine, int unit, zc_layer_spec *spec);
/* Cuts `layers` into `parts` runs so that the costliest is as cheap as can be, and writes their lengths. */
ZC_API zc_status zc_balance(const double *costs, int layers, int parts, int *lengths);

/* Within a pass, gets memory for a result: in forward the next output, and in backward the gradient of the next input.
 * Fill in all of `activation` but `data`, which the call sets, and then write the values there. */
ZC_API zc_status zc_pass_emit(zc_engine *engine, zc_activation *activation);
/* Gets memory for what backward needs, at most once in a forward pass. It lasts until the backward pass has ended, or
 * if there is none, until the forward pass has. */
ZC_API zc_status zc_pass_keep(zc_engine *engine, size_t bytes, void **memory);

/* Collective. Runs a whole window and its update; every rank gets the mean loss. A pass that fails fails the job. */
ZC_API zc_status zc_train_batch(zc_engine *engine, double *loss, zc_step_report *report, void *stream);
/* Collective. Runs forward alone, on `micro_batches` micro-batches for each replica. */
ZC_API zc_status zc_eval_batch(zc_engine *engine, int micro_batches, double *loss, void *stream);

/* ---- Figures: docs/monitoring.md explains each ---- */

typedef struct zc_tally {
    uint64_t count, bytes;
    double seconds;
} zc_tally;

typedef struct zc_tiers {
    uint64_t device, host, disk;
} zc_tiers;

typedef struct zc_backlog {
    const char *waits_for; /* "" if it is idle */
    uint64_t queued;
} zc_backlog;

/* Of this rank, as a monitor sees them. A value that is not known is NaN. */
typedef struct zc_figures {
    size_t size;
    uint64_t step, skipped_steps, samples, loss_scale_changes;
    double loss, rank_loss, grad_norm, lr, loss_scale;
    double step_s, forward_s, backward_s, update_s, waiting_s, idle_share; /* of the last step */
    zc_tally gathers, reductions, updates, swaps;                          /* so far */
    uint64_t zero_stage, pipe_stage, pipe_stages;
    const char *precision, *offload_optimizer, *offload_param;
    zc_tiers parameters, gradients, optimizer, buffers, activations;
    uint64_t shard_elements, saved_bytes, recomputed_layers, recompute_saved_bytes;
    struct {
        zc_backlog param_owner, grad_bucketer, optimizer, swapper, pipeline_stage, sequencer;
    } actors;
    zc_tally group_collectives;         /* of the world so far; they are not timed */
    double tokens_s, mfu;               /* of the job in the last step, if all replicas work as this one does */
    double left_s;                      /* until the run's last step, at the recent pace */
    uint64_t device_used, device_total; /* bytes of a GPU, whoever holds them; or this process's and its machine's */
    uint64_t recoveries;
    double useful_share; /* of the time since the job began, what no recovery has undone or taken */
} zc_figures;

/* Reports a micro-batch's mean loss, before its zc_step. This and the next two calls only inform monitors. */
ZC_API zc_status zc_report_loss(zc_engine *engine, double loss);
/* Call it before the zc_step that ends a window. `tokens` are those of this rank's replica in that window, `flops` the
 * operations of their forward and backward through the whole model, and `total_steps` the length of the run. Give 0 for
 * what you do not know. */
ZC_API zc_status zc_report_work(zc_engine *engine, double tokens, double flops, int64_t total_steps);
/* `tokens`, in host memory, has the number that this rank has routed to each expert. A step's calls add up. */
ZC_API zc_status zc_report_expert_load(zc_engine *engine, const int64_t *tokens, int experts);
ZC_API zc_status zc_engine_figures(const zc_engine *engine, zc_figures *figures);

/* ---- Checkpoints: see docs/checkpoints.md ---- */

/* A tensor of the caller's own, in host memory. For plain bytes, use "U8" and one dimension. */
typedef struct zc_attachment {
    size_t size;
    const char *name;
    const char *dtype; /* as safetensors names it */
    int dims;
    int64_t shape[ZC_MAX_DIMS];
    const void *data;
    bool is_buffer; /* it is part of the model, and exported with the weights */
    /* For a zc_tensor_optimizer's state: the name of the tensor that it belongs to, which this rank must own. A load
     * that takes the optimizer's state gives the attachment only to the rank that then owns the tensor. */
    const char *of_tensor;
} zc_attachment;

typedef struct zc_save_options {
    size_t size;
    const char *folder;
    const char *tag;                  /* the subfolder; NULL is "global_stepN", after N steps */
    const zc_attachment *attachments; /* this rank's */
    size_t attachment_count;
    bool leaves_latest;  /* true leaves the folder's file `latest` unchanged, so that it does not name this save */
    bool without_frozen; /* true leaves the frozen tensors' weights out */
} zc_save_options;

typedef struct zc_load_options {
    size_t size;
    const char *folder;
    const char *tag; /* NULL is what the folder's `latest` names */
    /* With no tag: if `latest` or its checkpoint is damaged, warn, and load the newest whole checkpoint. */
    bool falls_back;
    bool lenient; /* allows tensors that only the model or only the checkpoint has */
    bool without_optimizer, without_schedule, without_counters;
} zc_load_options;

/* Collective. Returns once the checkpoint is durable; with zerocast.checkpoint.background, once the state is copied. If
 * a save in the background fails, the next save, await, load, zc_engine_destroy or zc_step returns that failure. A
 * zc_step has then still done all its work. */
ZC_API zc_status zc_save_checkpoint(zc_engine *engine, const zc_save_options *options);
/* Collective. Waits until a save in the background is durable. */
ZC_API zc_status zc_await_checkpoint(zc_engine *engine);
/* Collective. `*path` names what was loaded, until the next load; it is NULL if there was no tag and no checkpoint. A
 * checkpoint that is refused changes nothing. */
ZC_API zc_status zc_load_checkpoint(zc_engine *engine, const zc_load_options *options, const char **path);
/* Gives the last load's attachments by `index`, from 0: this rank's own, and those of rank 0 whose names it lacks. Past
 * the last one, `name` is NULL. */
ZC_API zc_status zc_loaded_attachment(const zc_engine *engine, size_t index, zc_attachment *attachment);

/* ---- Recovery: see docs/recovery.md ---- */

typedef struct zc_recovery {
    size_t size;
    uint64_t steps;          /* the state is as this step left it */
    uint64_t repeated_steps; /* that had ended since */
    const char *checkpoint;  /* that was loaded because memory had too little, or NULL; see zc_loaded_attachment */
    int former_rank;         /* -1 for a new rank */
    bool has_left;           /* the job goes on without this rank, which should leave the world */
    bool must_stay;          /* it has asked to leave, but the job cannot do without it */
    /* Of the rank that had this one's place, or the nearest to that. It lasts until the next zc_snapshot. */
    const void *note;
    size_t note_bytes;
} zc_recovery;

/* Collective over the ranks that are left, and the new ones. Call it after ZC_ERR_RECOVER or a report of `regroups`,
 * and on a new rank once it has its engine. It replaces `*engine`, or clears it on failure and with `has_left`. The
 * world stays, but its ranks and groups change. The model's callbacks, other than its initializer, must still work. */
ZC_API zc_status zc_recover(zc_engine **engine, zc_recovery *recovery);
/* For what a new rank must know before it can describe its model, such as the layers of other stages. Give all ranks
 * the same, of at most 8 MiB, before zc_engine_new. */
ZC_API zc_status zc_set_briefing(zc_world *world, const void *data, size_t bytes);
/* Asks to leave the job after a step, as on a notice of pre-emption. Any thread may call it. If all ranks ask, none
 * leaves. */
ZC_API zc_status zc_hand_over(zc_world *world);
/* Collective, between windows. Makes the state as it is now the one that a recovery comes back to. Each step and load
 * does that, and so does zc_engine_new with an initializer. Call it after writing the first weights.
 *
 * The note is for the caller's own state, such as that of its random numbers, and needs ZC_TAKES_SNAPSHOTS. Right after
 * a step the call waits for nothing. */
ZC_API zc_status zc_snapshot(zc_engine *engine, const void *note, size_t note_bytes);

/* ---- Lending an engine's memory between phases: see docs/offload.md ---- */

typedef enum zc_state_kind {
    ZC_OPTIMIZER_STATES = 1,
    ZC_MASTER_WEIGHTS = 2,
    ZC_MODEL_WEIGHTS = 4, /* resident ones may come back at another address */
    ZC_GRADIENTS = 8,
    ZC_GRADIENT_BUFFERS = 16,
    ZC_ALL_STATES = 31
} zc_state_kind;

typedef struct zc_offload_options {
    size_t size;
    unsigned include;  /* values of zc_state_kind, joined by |; 0 is all */
    bool to_disk;      /* rather than to host memory; on a CPU rank it always goes there */
    bool pin_memory;   /* of that host memory */
    bool non_blocking; /* returns once the move is queued */
} zc_offload_options;

/* Collective. Moves the chosen state away, and frees its memory. All units must have been released. Until the reload, a
 * call that needs that state fails. `options` may be NULL. */
ZC_API zc_status zc_offload_states(zc_engine *engine, const zc_offload_options *options);
/* Collective. Brings back all that zc_offload_states has moved. */
ZC_API zc_status zc_reload_states(zc_engine *engine, bool non_blocking);
/* Gives back the memory of the gathered units, until the next acquire. */
ZC_API zc_status zc_empty_partition_cache(zc_engine *engine);

#ifdef __cplusplus
}
#endif
#endif
