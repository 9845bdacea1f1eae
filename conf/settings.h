/* A config after resolving: one plain struct, whatever dialect it came from. conf/keys.c says what fills it. */
#pragma once

#include "base/status.h"

enum { ZC_MAX_LIST = 64 };

/* A single number stands for every parameter group. */
typedef struct zc_list {
    int count;
    double values[ZC_MAX_LIST];
} zc_list;

static inline double zc_list_at(const zc_list *list, int index) {
    return list->values[list->count > 1 ? index : 0];
}

typedef enum zc_optimizer_kind {
    ZC_OPT_NONE,
    ZC_OPT_ADAM,
    ZC_OPT_ADAMW,
    ZC_OPT_SGD,
    ZC_OPT_ADAGRAD,
    ZC_OPT_LION,
    ZC_OPT_LAMB,
    ZC_OPT_CUSTOM,
    ZC_OPT_MUON
} zc_optimizer_kind;

typedef enum zc_muon_method { ZC_MUON_GRAM, ZC_MUON_STANDARD } zc_muon_method;
typedef enum zc_muon_adjustment { ZC_MUON_ORIGINAL, ZC_MUON_MATCH_ADAMW } zc_muon_adjustment;

typedef struct zc_muon_settings {
    double lr, adam_lr, eps;
    int64_t steps;
    zc_list coefficients;
    zc_muon_method method;
    zc_muon_adjustment adjustment;
} zc_muon_settings;

typedef struct zc_optimizer_settings {
    zc_optimizer_kind kind;
    double lr, eps, weight_decay;
    zc_list betas;
    bool bias_correction, adam_w_mode;
    double momentum, dampening;
    bool nesterov;
    double lr_decay, initial_accumulator;
    bool eps_inside_sqrt;
    double max_coeff, min_coeff;
    zc_muon_settings muon;
    bool bf16_masters, bf16_states, eight_bit_moments;
} zc_optimizer_settings;

typedef enum zc_scheduler_kind {
    ZC_SCHED_NONE,
    ZC_SCHED_WARMUP,
    ZC_SCHED_WARMUP_DECAY,
    ZC_SCHED_WARMUP_COSINE,
    ZC_SCHED_ONE_CYCLE,
    ZC_SCHED_RANGE_TEST
} zc_scheduler_kind;

typedef enum zc_warmup_kind { ZC_WARMUP_LOG, ZC_WARMUP_LINEAR } zc_warmup_kind;

typedef struct zc_scheduler_settings {
    zc_scheduler_kind kind;
    int64_t last_iteration;         /* -1 starts at the beginning */
    zc_list warmup_min, warmup_max; /* an empty maximum is the group's own rate */
    int64_t warmup_steps, total_steps;
    zc_warmup_kind warmup;
    double warmup_min_ratio, cos_min_ratio;
    zc_list cycle_min, cycle_max;
    int64_t rise_steps, fall_steps, rise_stairs, fall_stairs, decay_steps;
    double decay_lr_rate;
    bool cycle_momentum;
    double min_momentum, max_momentum, decay_momentum_rate;
    zc_list range_min;
    int64_t range_steps;
    double range_rate;
    bool range_staircase;
} zc_scheduler_settings;

typedef enum zc_scaler_kind { ZC_SCALER_DEEPSPEED, ZC_SCALER_FAIRSCALE } zc_scaler_kind;

typedef struct zc_scaler_settings {
    zc_scaler_kind kind;
    double fixed_scale; /* 0 is dynamic */
    int64_t initial_power, window, hysteresis;
    double min_scale;
    bool consecutive_hysteresis;
    double initial_scale, growth, backoff; /* FairScale's */
    int64_t growth_interval;
    int64_t max_skipped;
} zc_scaler_settings;

typedef enum zc_tier { ZC_TIER_DEVICE, ZC_TIER_HOST, ZC_TIER_DISK, ZC_TIER_COUNT } zc_tier;

enum { ZC_MAX_FOLDERS = 16, ZC_FOLDERS_BYTES = 4096 };

typedef struct zc_folders {
    int count;
    char names[ZC_FOLDERS_BYTES]; /* one after another, each with its NUL */
} zc_folders;

typedef struct zc_offload_settings {
    zc_tier tier;
    zc_folders folders;
    bool pinned;
    int64_t buffer_count, buffer_limit;
    double ratio; /* this and `fast_init` are only for offload_optimizer */
    bool fast_init;
    int64_t kept_limit; /* only for offload_param */
} zc_offload_settings;

typedef struct zc_io_settings {
    int64_t request_bytes, depth, queues;
    bool single_submit, overlaps;
} zc_io_settings;

enum { ZC_MAX_TEXT = 1024 };

typedef enum zc_pipe_schedule { ZC_GPIPE, ZC_ONE_F_ONE_B, ZC_INTERLEAVED, ZC_ZERO_BUBBLE } zc_pipe_schedule;

typedef struct zc_pipeline_settings {
    zc_pipe_schedule schedule;
    int64_t chunks;
    char partition[ZC_MAX_TEXT + 1];
    zc_list balance;
} zc_pipeline_settings;

/* Of the mesh's axes within a pipeline stage. Each is 1 at least. */
typedef struct zc_degrees {
    int64_t sequence, expert, tensor;
} zc_degrees;

typedef enum zc_recompute_rule {
    ZC_RECOMPUTE_NONE,
    ZC_RECOMPUTE_UNIFORM,
    ZC_RECOMPUTE_SELECTIVE,
    ZC_RECOMPUTE_ADAPTIVE
} zc_recompute_rule;

typedef struct zc_recompute_settings {
    zc_recompute_rule rule;
    double ratio;
    int64_t every, run_length;
    zc_list layers;
    bool offloads;
} zc_recompute_settings;

typedef struct zc_series_settings {
    bool enabled;
    char folder[ZC_MAX_TEXT + 1], job[ZC_MAX_TEXT + 1];
} zc_series_settings;

typedef struct zc_lossy_settings {
    bool weights, frozen_weights, gradients, top_k;
    double ratio, feedback;
    int64_t warmup_steps;
} zc_lossy_settings;

typedef enum zc_tag_rule { ZC_TAGS_IGNORE, ZC_TAGS_WARN, ZC_TAGS_FAIL } zc_tag_rule;

typedef struct zc_checkpoint_settings {
    bool background, overwrites, is_node_local;
    int64_t keep;
    zc_tag_rule tag_rule;
    char on_signal[ZC_MAX_TEXT + 1];
} zc_checkpoint_settings;

typedef enum zc_unit_rule { ZC_UNITS_HOST, ZC_UNITS_NONE, ZC_UNITS_SIZE, ZC_UNITS_BLOCK, ZC_UNITS_CUSTOM } zc_unit_rule;

typedef enum zc_window_rule { ZC_WINDOW_AUTO, ZC_WINDOW_NEVER, ZC_WINDOW_ALWAYS } zc_window_rule;

typedef enum zc_average { ZC_AVERAGE_MEAN, ZC_AVERAGE_SUM } zc_average;

typedef enum zc_recovery_mode { ZC_RECOVERY_OFF, ZC_SHRINK, ZC_REPLACE } zc_recovery_mode;

typedef struct zc_settings {
    int64_t batch, micro_batch;
    int64_t accumulation;      /* of the replica that has the most micro-batches */
    bool managed_accumulation; /* if not, every step call ends a window */
    int64_t zero_stage;
    bool fp16, bf16;     /* fp16 also holds under its autocast: the loss is scaled, whatever `dtype` is */
    zc_dtype dtype;      /* of the weights that the caller computes with */
    zc_dtype wire_dtype; /* in which gradients travel */
    zc_dtype sum_dtype;  /* in which their owner keeps the sum */
    zc_average average;
    double clipping;
    int64_t steps_per_print;

    zc_optimizer_settings optimizer;
    zc_scheduler_settings scheduler;
    zc_scaler_settings scaler;

    int64_t bucket_limit, prefetch_limit, live_limit, reuse_limit, persist_limit, persist_total_limit;
    int64_t prefetch_depth, unit_min_elements;
    zc_unit_rule unit_rule;
    bool reshard_after_forward;

    zc_offload_settings offload_optimizer, offload_param;
    zc_io_settings io;
    zc_checkpoint_settings checkpoint;
    int64_t pipe_stages;
    zc_degrees degrees;
    zc_pipeline_settings pipeline;
    zc_recompute_settings recompute;
    bool holds_gradients;
    int64_t hpz_size, mics_size;
    zc_lossy_settings lossy;

    zc_series_settings tensorboard, csv;
    bool logs_phases;
    char trace_file[ZC_MAX_TEXT + 1];
    int64_t trace_steps;

    bool reproducible, shortcuts, reduces_in_switch;
    zc_window_rule window_rule;
    zc_recovery_mode recovery;
    int64_t note_room;
    int64_t bucket_buffers, memory_limit;
    double timeout_s, op_timeout_s; /* 0 leaves the world's own */
} zc_settings;
