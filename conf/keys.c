#include "conf/keys.h"

#include <math.h>

#define BOOL(value) .type = ZC_KEY_BOOL, .fallback = (value)
#define INT(value, low, high) .type = ZC_KEY_INT, .fallback = (value), .min = (low), .max = (high)
#define SIZE(value) INT(value, 0, INFINITY)
#define COUNT(value) INT(value, 1, INFINITY)
#define NUMBER(value, low, high) .type = ZC_KEY_NUMBER, .fallback = (value), .min = (low), .max = (high)
#define AMOUNT(value) NUMBER(value, 0, INFINITY)
#define POSITIVE(value) AMOUNT(value), .flags = ZC_ABOVE_MIN
#define FRACTION(value) NUMBER(value, 0, 1), .flags = ZC_ABOVE_MIN | ZC_BELOW_MAX
#define NUMBERS(value, low, high) .type = ZC_KEY_NUMBERS, .fallback = (value), .min = (low), .max = (high)
#define RATES(value) NUMBERS(value, 0, INFINITY)
#define CHOICE(value, list) .type = ZC_KEY_CHOICE, .fallback = (value), .words = (list)
#define TEXT(value) .type = ZC_KEY_TEXT, .fallback = NAN, .words = (value)
#define ANY .type = ZC_KEY_ANY, .fallback = NAN
#define FOLDERS .type = ZC_KEY_FOLDERS, .fallback = NAN
#define NAMES .type = ZC_KEY_NAMES, .fallback = NAN
#define SWITCHED ANY, .words = "enabled"
#define NONE NAN

#define INTO(member) .field = offsetof(zc_settings, member) + 1
#define USED(key, text, ...) \
    { .path = (key), .length = sizeof(key) - 1, .fate = ZC_HONOURED, .doc = (text), __VA_ARGS__ }
#define IDLE(key, text, ...) \
    { .path = (key), .length = sizeof(key) - 1, .fate = ZC_NO_EFFECT, .doc = (text), __VA_ARGS__ }
#define REFUSED(key, text, ...) \
    { .path = (key), .length = sizeof(key) - 1, .fate = ZC_REFUSED, .doc = (text), __VA_ARGS__ }
#define IGNORED(key, text) \
    { .path = (key), .length = sizeof(key) - 1, .fate = ZC_IGNORED, .doc = (text), ANY }
#define SOURCE .flags = ZC_TRANSLATED
#define FAIRSCALE .dialect = ZC_FAIRSCALE
#define TRUSTFORMERS .dialect = ZC_TRUSTFORMERS

#define OPT "optimizer.params."
#define SCHED "scheduler.params."
#define ZERO "zero_optimization."
#define OFFLOAD_OPTIMIZER ZERO "offload_optimizer."
#define OFFLOAD_PARAM ZERO "offload_param."
#define DTYPES                                                                   \
    "fp32=float32=float=torch.float32=torch.float|bf16=bfloat16=torch.bfloat16|" \
    "fp16=float16=half=torch.float16=torch.half"
#define TIERS "none|cpu|nvme"
#define LARGEST_BATCH 2147483647.0

enum {
    ADAM = 1 << ZC_OPT_ADAM | 1 << ZC_OPT_ADAMW,
    SGD = 1 << ZC_OPT_SGD,
    ADAGRAD = 1 << ZC_OPT_ADAGRAD,
    LION = 1 << ZC_OPT_LION,
    LAMB = 1 << ZC_OPT_LAMB,
    EVERY = 0xfe,
    COSINE = 1 << ZC_SCHED_WARMUP_COSINE,
    DECAY = 1 << ZC_SCHED_WARMUP_DECAY,
    WARMUP = 1 << ZC_SCHED_WARMUP | DECAY,
    CYCLE = 1 << ZC_SCHED_ONE_CYCLE,
    RANGE = 1 << ZC_SCHED_RANGE_TEST
};

static const char averaged[] = "backward starts from an averaged seed, and sums are kept in fp32";
static const char one_gather[] = "there is one way to gather, a bucket at a time";
static const char one_reduce[] = "gradients are always packed into buckets, and reduce-scattered during backward";
static const char always_overlapped[] = "reads, updates and writes always overlap";
static const char no_limit[] = "an optimizer runs exactly, at any stage, or is refused";
static const char for_model_code[] = "it tunes DeepSpeed's checkpoint function, and turns no recomputation on";
static const char no_service[] = "nothing is reported to it";
static const char no_debugging[] = "it is a debugging aid of DeepSpeed's";
static const char for_tensor_parallelism[] = "it matters with tensor or sequence parallelism only";
static const char masters_16[] = "master weights and state are always fp32";
static const char meaningless[] = "DeepSpeed does not read it either";

/* Keys of one section stand together, since a resolved config is written in this order. */
/* clang-format off */
const zc_key zc_keys[] = {
    USED("train_batch_size", "Samples in one update, over all ranks", INT(NONE, 1, LARGEST_BATCH), INTO(batch)),
    USED("train_micro_batch_size_per_gpu", "Samples in one forward pass", INT(NONE, 1, LARGEST_BATCH), INTO(micro_batch)),
    USED("gradient_accumulation_steps", "Micro-batches of a rank in one update", INT(NONE, 1, LARGEST_BATCH), INTO(accumulation)),
    USED("managed_gradient_accumulation", "If false, every step call updates", BOOL(1), INTO(managed_accumulation)),
    USED("gradient_clipping", "Limit on the global norm; 0 is none", AMOUNT(1), INTO(clipping)),
    USED("gradient_allreduce_op", "Over ranks", CHOICE(0, "mean|sum"), INTO(average)),
    USED("communication_data_type", "In which gradients travel; the model's type if absent", CHOICE(NONE, DTYPES), INTO(wire_dtype)),
    USED("steps_per_print", "Rank 0 logs the step, skips and rate this often; 0 is never", SIZE(0), INTO(steps_per_print)),
    USED("dataloader_drop_last", "PyTorch: the loader of `training_data` drops a short last batch", BOOL(0)),
    IDLE("prescale_gradients", averaged, BOOL(0)),
    IDLE("gradient_predivide_factor", averaged, POSITIVE(1)),
    IDLE("zero_allow_untested_optimizer", no_limit, BOOL(0)),
    IDLE("zero_force_ds_cpu_optimizer", no_limit, BOOL(1)),
    IDLE("sparse_gradients", "gradients travel dense", BOOL(0)),
    USED("wall_clock_breakdown", "Rank 0 logs the time of each phase, and adds it to the series", BOOL(0), INTO(logs_phases)),
    USED("allgather_size", "The bucket size that goes with `\"zero_optimization\": true`", SIZE(NONE), SOURCE),

    USED("optimizer.type", "`none` makes an engine for evaluation; `custom` is the caller's own", CHOICE(0, "none|Adam=FusedAdam=DeepSpeedCPUAdam|AdamW|SGD|Adagrad|Lion|Lamb|custom"), INTO(optimizer.kind)),
    USED(OPT "lr", "Learning rate; 0.01 for Adagrad", AMOUNT(1e-3), INTO(optimizer.lr), .kinds = EVERY),
    USED(OPT "betas", "Two decay rates; 0.9 and 0.999 if absent", NUMBERS(NONE, 0, 1), .flags = ZC_BELOW_MAX, INTO(optimizer.betas), .kinds = ADAM | LION | LAMB),
    USED(OPT "eps", "1e-10 for Adagrad", AMOUNT(1e-8), INTO(optimizer.eps), .kinds = ADAM | ADAGRAD | LAMB),
    USED(OPT "weight_decay", "On every tensor, unless the caller makes groups", AMOUNT(0), INTO(optimizer.weight_decay), .kinds = EVERY),
    USED(OPT "bias_correction", "Of both moments", BOOL(1), INTO(optimizer.bias_correction), .kinds = ADAM | LAMB),
    USED(OPT "adam_w_mode", "If false, Adam adds the decay to the gradient; AdamW never does", BOOL(1), INTO(optimizer.adam_w_mode), .kinds = ADAM),
    USED(OPT "torch_adam", "Takes PyTorch's default decay, 0.01, for the decoupled form", BOOL(0), .flags = ZC_LENIENT, .kinds = ADAM),
    USED(OPT "momentum", "As in PyTorch", AMOUNT(0), INTO(optimizer.momentum), .kinds = SGD),
    USED(OPT "dampening", "As in PyTorch", NUMBER(0, 0, 1), INTO(optimizer.dampening), .kinds = SGD),
    USED(OPT "nesterov", "Needs momentum and no dampening", BOOL(0), INTO(optimizer.nesterov), .kinds = SGD),
    USED(OPT "lr_decay", "As in PyTorch", AMOUNT(0), INTO(optimizer.lr_decay), .kinds = ADAGRAD),
    USED(OPT "initial_accumulator_value", "As in PyTorch", AMOUNT(0), INTO(optimizer.initial_accumulator), .kinds = ADAGRAD),
    USED(OPT "eps_inside_sqrt", "Where eps is added", BOOL(0), INTO(optimizer.eps_inside_sqrt), .kinds = LAMB),
    USED(OPT "max_coeff", "Limit on a tensor's trust ratio", POSITIVE(10), INTO(optimizer.max_coeff), .kinds = LAMB),
    USED(OPT "min_coeff", "Floor under it", AMOUNT(0.01), INTO(optimizer.min_coeff), .kinds = LAMB),
    IDLE(OPT "fused", "updates are always fused", ANY),
    IDLE(OPT "foreach", "updates are always fused", ANY),
    IDLE(OPT "set_grad_none", "a step always clears the gradients", ANY),
    REFUSED(OPT "amsgrad", "there is no AMSGrad", BOOL(0)),
    REFUSED(OPT "maximize", "optimizers only descend", BOOL(0)),
    IGNORED(OPT "max_grad_norm", "it is left from old versions; gradient_clipping limits the norm"),

    USED("scheduler.type", "It advances after each applied update", CHOICE(0, "none|WarmupLR|WarmupDecayLR|WarmupCosineLR|OneCycle|LRRangeTest"), INTO(scheduler.kind)),
    USED(SCHED "warmup_min_lr", "A list has a rate for each group", RATES(0), INTO(scheduler.warmup_min), .kinds = WARMUP),
    USED(SCHED "warmup_max_lr", "If absent, the optimizer's rate, but 0.001 for WarmupDecayLR", RATES(NONE), INTO(scheduler.warmup_max), .kinds = WARMUP),
    USED(SCHED "warmup_num_steps", "Counts as 2 at least", SIZE(1000), INTO(scheduler.warmup_steps), .kinds = WARMUP | COSINE),
    USED(SCHED "warmup_type", "The shape of the rise", CHOICE(0, "log|linear"), .flags = ZC_LENIENT, INTO(scheduler.warmup), .kinds = WARMUP | COSINE),
    USED(SCHED "total_num_steps", "The caller's, if absent", COUNT(NONE), .flags = ZC_REQUIRED, INTO(scheduler.total_steps), .kinds = DECAY | COSINE),
    USED(SCHED "warmup_min_ratio", "Of the optimizer's rate", AMOUNT(0), INTO(scheduler.warmup_min_ratio), .kinds = COSINE),
    USED(SCHED "cos_min_ratio", "Of the optimizer's rate", AMOUNT(1e-4), INTO(scheduler.cos_min_ratio), .kinds = COSINE),
    USED(SCHED "cycle_min_lr", "Where the cycle starts and ends", RATES(NONE), .flags = ZC_REQUIRED, INTO(scheduler.cycle_min), .kinds = CYCLE),
    USED(SCHED "cycle_max_lr", "Its peak", RATES(NONE), .flags = ZC_REQUIRED, INTO(scheduler.cycle_max), .kinds = CYCLE),
    USED(SCHED "cycle_first_step_size", "Steps of the rise", COUNT(2000), INTO(scheduler.rise_steps), .kinds = CYCLE),
    USED(SCHED "cycle_second_step_size", "Steps of the fall; as the rise if absent", SIZE(NONE), INTO(scheduler.fall_steps), .kinds = CYCLE),
    USED(SCHED "cycle_first_stair_count", "0 is a smooth rise", SIZE(0), INTO(scheduler.rise_stairs), .kinds = CYCLE),
    USED(SCHED "cycle_second_stair_count", "As the rise if absent", SIZE(NONE), INTO(scheduler.fall_stairs), .kinds = CYCLE),
    USED(SCHED "decay_step_size", "After the cycle", SIZE(0), INTO(scheduler.decay_steps), .kinds = CYCLE),
    USED(SCHED "decay_lr_rate", "After the cycle", AMOUNT(0), INTO(scheduler.decay_lr_rate), .kinds = CYCLE),
    USED(SCHED "cycle_momentum", "Also drives the first beta, and sets the second to 0.99", BOOL(1), INTO(scheduler.cycle_momentum), .kinds = CYCLE),
    USED(SCHED "cycle_min_mom", "At the peak", NUMBER(0.8, 0, 1), .flags = ZC_BELOW_MAX, INTO(scheduler.min_momentum), .kinds = CYCLE),
    USED(SCHED "cycle_max_mom", "At the ends", NUMBER(0.9, 0, 1), .flags = ZC_BELOW_MAX, INTO(scheduler.max_momentum), .kinds = CYCLE),
    USED(SCHED "decay_mom_rate", "After the cycle", AMOUNT(0), INTO(scheduler.decay_momentum_rate), .kinds = CYCLE),
    USED(SCHED "lr_range_test_min_lr", "The first rate", RATES(1e-3), INTO(scheduler.range_min), .kinds = RANGE),
    USED(SCHED "lr_range_test_step_size", "Steps in an interval", COUNT(2000), INTO(scheduler.range_steps), .kinds = RANGE),
    USED(SCHED "lr_range_test_step_rate", "Growth in an interval", AMOUNT(1), INTO(scheduler.range_rate), .kinds = RANGE),
    USED(SCHED "lr_range_test_staircase", "Grows only when an interval ends", BOOL(0), INTO(scheduler.range_staircase), .kinds = RANGE),
    USED(SCHED "last_batch_iteration", "Where the schedule starts", INT(-1, -1, 1e15), INTO(scheduler.last_iteration), .kinds = EVERY),

    USED("fp16.enabled", "fp16 weights and gradients, with fp32 master weights", BOOL(0), INTO(fp16)),
    USED("fp16.loss_scale", "0 is dynamic", AMOUNT(0), INTO(scaler.fixed_scale)),
    USED("fp16.initial_scale_power", "The first scale is 2 to this power", INT(16, 0, 127), INTO(scaler.initial_power)),
    USED("fp16.loss_scale_window", "Clean steps until the scale doubles", COUNT(1000), INTO(scaler.window)),
    USED("fp16.hysteresis", "Overflows until it halves; at stage 0 always 1, as in DeepSpeed, unless reproducible", SIZE(2), INTO(scaler.hysteresis)),
    USED("fp16.consecutive_hysteresis", "Counts only overflows in a row", BOOL(0), INTO(scaler.consecutive_hysteresis)),
    USED("fp16.min_loss_scale", "The least scale. An overflow there ends the run, wherever hysteresis counts", POSITIVE(1), INTO(scaler.min_scale)),
    USED("fp16.auto_cast", "PyTorch: casts floating-point inputs to fp16", BOOL(0)),
    REFUSED("fp16.fp16_master_weights_and_grads", masters_16, BOOL(0)),
    IGNORED("fp16.opt_level", "it belongs to Apex; fp16.enabled is all that is needed"),
    USED("bf16.enabled", "bf16 weights and gradients, with fp32 master weights", BOOL(0), INTO(bf16)),
    IDLE("bf16.check_grad_overflow", "the check is free, so a step with an Inf or NaN is always skipped", BOOL(1)),
    IDLE("bf16.immediate_grad_update", one_reduce, BOOL(0)),
    REFUSED("bf16.bf16_master_weights_and_grads", masters_16, BOOL(0)),
    REFUSED("bf16.bf16_optimizer_states", masters_16, BOOL(0)),
    USED("torch_autocast.enabled", "PyTorch: the engine's forward runs under `torch.autocast`", BOOL(0)),
    USED("torch_autocast.dtype", "PyTorch's own for the device if absent. With fp16 the loss is scaled, by the keys of `fp16`", CHOICE(NONE, DTYPES)),
    IDLE("torch_autocast.lower_precision_safe_modules", "weights travel in their own type, and gradients in communication_data_type", ANY),
    USED("flops_profiler.enabled", "PyTorch: rank 0 prints each module's operations and time in one step", BOOL(0)),
    USED("flops_profiler.profile_step", "The steps that come before that one", SIZE(1)),
    USED("flops_profiler.module_depth", "The depth down to which it lists the leading classes of modules; -1 is all", INT(-1, -1, INFINITY)),
    USED("flops_profiler.top_modules", "How many it lists at each depth", COUNT(1)),
    USED("flops_profiler.detailed", "It also lists every module", BOOL(1)),
    USED("flops_profiler.output_file", "Where it writes; if empty, to the standard output", TEXT("")),
    USED("flops_profiler.recompute_fwd_factor", "The share of forward that backward repeats, for the step's rate", AMOUNT(0)),
    USED("data_types.grad_accum_dtype", "In which gradients are summed; DeepSpeed's default is the model's type", CHOICE(ZC_F32, DTYPES), INTO(sum_dtype)),
    USED("data_types.param_dtype", "Must agree with the fp16 and bf16 sections", CHOICE(NONE, DTYPES), SOURCE),
    USED("data_types.buffer_dtype", "PyTorch: the type of floating-point buffers; if absent, only a batch norm's are cast", CHOICE(NONE, DTYPES)),

    USED(ZERO "stage", "1 shards the optimizer, 2 also gradients, 3 also parameters", INT(0, 0, 3), INTO(zero_stage)),
    USED(ZERO "reduce_bucket_size", "Most elements in a bucket; a larger tensor has its own. A buffer for gradients takes up to 16", SIZE(5e8), INTO(bucket_limit)),
    USED(ZERO "stage3_prefetch_bucket_size", "Most elements gathered ahead of use; above 0, the next unit is always allowed", SIZE(5e7), INTO(prefetch_limit)),
    USED(ZERO "stage3_max_live_parameters", "Most elements gathered, beyond what the caller holds", SIZE(1e9), INTO(live_limit)),
    USED(ZERO "stage3_max_reuse_distance", "A unit may stay gathered if it is needed again this soon", SIZE(1e9), INTO(reuse_limit)),
    USED(ZERO "stage3_param_persistence_threshold", "Tensors up to this size stay gathered", SIZE(1e5), INTO(persist_limit)),
    USED(ZERO "stage3_model_persistence_threshold", "Limit on their total", SIZE(0x1p63), INTO(persist_total_limit)),
    USED(ZERO "stage3_gather_16bit_weights_on_model_save", "PyTorch: permits `save_16bit_model` at stage 3", BOOL(0)),
    USED(ZERO "sub_group_size", "Most elements in one of the optimizer's buffers", SIZE(1e9), INTO(offload_optimizer.buffer_limit)),
    IDLE(ZERO "overlap_comm", one_reduce, BOOL(0)),
    IDLE(ZERO "contiguous_gradients", one_reduce, BOOL(1)),
    IDLE(ZERO "reduce_scatter", one_reduce, BOOL(1)),
    IDLE(ZERO "use_multi_rank_bucket_allreduce", one_reduce, BOOL(1)),
    IDLE(ZERO "round_robin_gradients", "every bucket is cut evenly among the ranks", BOOL(0)),
    IDLE(ZERO "allgather_bucket_size", "weights are gathered in place, without a buffer", SIZE(5e8)),
    IDLE(ZERO "allgather_partitions", one_gather, BOOL(1)),
    IDLE(ZERO "stage3_use_all_reduce_for_fetch_params", one_gather, BOOL(0)),
    IDLE(ZERO "stage3_allgather_sequential", one_gather, BOOL(0)),
    IDLE(ZERO "stage3_module_granularity_threshold", "zerocast.unit_policy chooses what is gathered together", SIZE(0)),
    USED(ZERO "leaf_module.classes", "PyTorch: each module of these classes is gathered as a whole", NAMES),
    USED(ZERO "leaf_module.names", "PyTorch: likewise, by the names of `named_modules`", NAMES),
    USED(ZERO "leaf_module.name_suffixes", "PyTorch: likewise, by the ends of those names", NAMES),
    IDLE(ZERO "ignore_unused_parameters", "a tensor may always go without a gradient", BOOL(1)),
    IDLE(ZERO "load_from_fp32_weights", "weights always derive from their fp32 masters", BOOL(1)),
    IDLE(ZERO "elastic_checkpoint", "it picks one of DeepSpeed's file formats", BOOL(0)),
    IDLE(ZERO "pipeline_loading_checkpoint", "it tunes the loading of DeepSpeed's files", ANY),
    IDLE(ZERO "memory_efficient_linear", "the caller's layers are not replaced", BOOL(1)),
    IDLE(ZERO "override_module_apply", "the caller's layers are not replaced", ANY),
    IDLE(ZERO "log_trace_cache_warnings", no_debugging, ANY),
    IDLE(ZERO "enable_sanity_checks", "ranks always compare their models and calls", ANY),
    IDLE(ZERO "save_muon_momentum_buffer_in_memory", "it tunes Muon", ANY),
    USED(ZERO "zero_hpz_partition_size", "Ranks that share a second copy of the parameters, at stage 3", COUNT(1), INTO(hpz_size)),
    USED(ZERO "mics_shard_size", "Ranks that share one copy of everything, at stage 3", INT(-1, -1, INFINITY), INTO(mics_size)),
    IDLE(ZERO "mics_hierarchical_params_gather", "the transport chooses how a gather crosses nodes", BOOL(0)),
    USED(ZERO "zero_quantized_weights", "8-bit gathers, at stage 3; lossy", BOOL(0), INTO(lossy.weights)),
    USED(ZERO "zero_quantized_nontrainable_weights", "The same for frozen weights alone, which are still stored in full", BOOL(0), INTO(lossy.frozen_weights)),
    USED(ZERO "zero_quantized_gradients", "4-bit gradient exchange, at stage 3; lossy", BOOL(0), INTO(lossy.gradients)),
    REFUSED(ZERO "zeropp_loco_param.err_beta", "the 4-bit exchange has no error feedback; zerocast.compress_gradients has", NUMBER(NONE, 0, 1)),
    REFUSED(ZERO "zeropp_loco_param.reset_T", "the 4-bit exchange has no error feedback", COUNT(NONE)),
    USED(ZERO "cpu_offload", "Old form of `offload_optimizer.device: cpu`", BOOL(NONE), SOURCE),
    USED(ZERO "cpu_offload_param", "Old form of `offload_param.device: cpu`", BOOL(NONE), SOURCE),
    IGNORED(ZERO "cpu_offload_use_pin_memory", "it is left from old versions; use zero_optimization.offload_optimizer.pin_memory"),
    REFUSED(ZERO "legacy_stage1", "DeepSpeed has dropped it too", BOOL(0)),
    REFUSED(ZERO "zenflow", "there are no selective, delayed updates", ANY),
    USED(OFFLOAD_OPTIMIZER "device", "Where the optimizer's state lives, at stages 1-3", CHOICE(0, TIERS), INTO(offload_optimizer.tier)),
    USED(OFFLOAD_OPTIMIZER "nvme_path", "One on each drive", FOLDERS, INTO(offload_optimizer.folders)),
    USED(OFFLOAD_OPTIMIZER "pin_memory", "Locks the host's pages", BOOL(1), INTO(offload_optimizer.pinned)),
    USED(OFFLOAD_OPTIMIZER "buffer_count", "Most buffers for swapping", COUNT(4), INTO(offload_optimizer.buffer_count)),
    USED(OFFLOAD_OPTIMIZER "ratio", "The share that is offloaded", NUMBER(1, 0, 1), INTO(offload_optimizer.ratio)),
    USED(OFFLOAD_OPTIMIZER "fast_init", "Skips writing the first, empty state", BOOL(0), INTO(offload_optimizer.fast_init)),
    IDLE(OFFLOAD_OPTIMIZER "pipeline_read", always_overlapped, BOOL(0)),
    IDLE(OFFLOAD_OPTIMIZER "pipeline_write", always_overlapped, BOOL(0)),
    IDLE(OFFLOAD_OPTIMIZER "super_offload", "it picks one of DeepSpeed's implementations", ANY),
    IDLE(OFFLOAD_OPTIMIZER "cpuadam_cores_perc", "a rank's kernels use its share of the cores", ANY),
    USED(OFFLOAD_PARAM "device", "Where parameter shards live, at stage 3", CHOICE(0, TIERS), INTO(offload_param.tier)),
    USED(OFFLOAD_PARAM "nvme_path", "One on each drive", FOLDERS, INTO(offload_param.folders)),
    USED(OFFLOAD_PARAM "pin_memory", "Locks the host's pages", BOOL(1), INTO(offload_param.pinned)),
    USED(OFFLOAD_PARAM "buffer_count", "Most buffers for swapping", COUNT(5), INTO(offload_param.buffer_count)),
    USED(OFFLOAD_PARAM "buffer_size", "Most elements in one", SIZE(1e8), INTO(offload_param.buffer_limit)),
    USED(OFFLOAD_PARAM "max_in_cpu", "Most elements that stay in host memory under `nvme`", SIZE(1e9), INTO(offload_param.kept_limit)),

    USED("aio.block_size", "Most bytes in a request; 4096 at least", COUNT(1048576), INTO(io.request_bytes)),
    USED("aio.queue_depth", "Requests in flight; DeepSpeed's default is 8", COUNT(32), INTO(io.depth)),
    USED("aio.intra_op_parallelism", "Multiplies that depth, up to 1024", COUNT(1), INTO(io.queues)),
    USED("aio.single_submit", "Submits requests one by one", BOOL(0), INTO(io.single_submit)),
    USED("aio.overlap_events", "Submits without awaiting earlier requests", BOOL(1), INTO(io.overlaps)),
    IDLE("aio.use_gds", "data on a drive passes through host memory", BOOL(0)),
    IGNORED("aio.thread_count", "DeepSpeed no longer reads it; its successor is aio.intra_op_parallelism"),

    IDLE("activation_checkpointing.partition_activations", for_model_code, BOOL(0)),
    USED("activation_checkpointing.cpu_checkpointing", "`zerocast.recompute.offload`, also for `checkpointing.checkpoint`; it turns no recomputation on", BOOL(0)),
    IDLE("activation_checkpointing.contiguous_memory_optimization", for_model_code, BOOL(0)),
    IDLE("activation_checkpointing.number_checkpoints", for_model_code, SIZE(NONE)),
    IDLE("activation_checkpointing.synchronize_checkpoint_boundary", for_model_code, BOOL(0)),
    IDLE("activation_checkpointing.profile", for_model_code, BOOL(0)),

    USED("pipeline.stages", "Must divide the ranks", COUNT(1), INTO(pipe_stages)),
    USED("pipeline.schedule", "The order of micro-batches", CHOICE(1, "gpipe|1f1b=OneF1B|interleaved|zero-bubble"), INTO(pipeline.schedule)),
    USED("pipeline.chunks", "Runs of layers on each stage, for `interleaved`", INT(2, 1, 64), INTO(pipeline.chunks)),
    USED("pipeline.partition", "`best`, `uniform`, `parameters`, `time`, `manual` or `type:REGEX`", TEXT("best"), INTO(pipeline.partition)),
    USED("pipeline.balance", "Layers in each stage, or in each chunk; it implies `manual`", NUMBERS(NONE, 1, 1e6), INTO(pipeline.balance)),
    USED("pipeline.activation_checkpoint_interval", "Recomputes every layer, in runs of this many", SIZE(0), INTO(recompute.run_length)),
    IDLE("pipeline.pipe_partitioned", for_tensor_parallelism, ANY),
    IDLE("pipeline.grad_partitioned", for_tensor_parallelism, ANY),
    IDLE("pipeline.use_reentrant", "it picks one of PyTorch's implementations", ANY),
    IGNORED("pipeline.seed_layers", meaningless),

    USED("checkpoint.tag_validation", "If ranks give different tags; unless it fails, rank 0's is used", CHOICE(1, "Ignore|Warn|Fail"), INTO(checkpoint.tag_rule)),
    USED("checkpoint.use_node_local_storage", "Refused on several nodes, which must all see one folder", BOOL(0), INTO(checkpoint.is_node_local)),
    IDLE("checkpoint.load_universal", "it picks one of DeepSpeed's file formats", ANY),
    IDLE("checkpoint.parallel_write", "it tunes DeepSpeed's writer", ANY),
    IDLE("checkpoint.checkpoint_serialization", "it tunes DeepSpeed's writer", ANY),
    IDLE("checkpoint.writer", "it tunes DeepSpeed's writer", ANY),
    USED("tensorboard.enabled", "Writes event files", BOOL(0), INTO(tensorboard.enabled)),
    USED("tensorboard.output_path", "Their folder; if empty, `runs`", TEXT(""), INTO(tensorboard.folder)),
    USED("tensorboard.job_name", "Their subfolder", TEXT("DeepSpeedJobName"), INTO(tensorboard.job)),
    USED("csv_monitor.enabled", "Writes a CSV file for each series", BOOL(0), INTO(csv.enabled)),
    USED("csv_monitor.output_path", "Their folder; if empty, `csv_monitor`", TEXT(""), INTO(csv.folder)),
    USED("csv_monitor.job_name", "Their subfolder", TEXT("DeepSpeedJobName"), INTO(csv.job)),

    USED("elasticity.enabled", "Chooses the batch sizes, for the most rank counts", BOOL(0), SOURCE),
    USED("elasticity.max_train_batch_size", "Required", INT(NONE, 1, LARGEST_BATCH), SOURCE),
    USED("elasticity.micro_batch_sizes", "Required", NUMBERS(NONE, 1, LARGEST_BATCH), SOURCE),
    USED("elasticity.min_gpus", "Fewest ranks", COUNT(1), SOURCE),
    USED("elasticity.max_gpus", "Most ranks", COUNT(10000), SOURCE),
    USED("elasticity.prefer_larger_batch", "Breaks ties", BOOL(1), SOURCE),
    USED("elasticity.version", "0.2 counts whole nodes, and has a fallback", NUMBER(0.2, 0.1, 0.2), SOURCE),
    USED("elasticity.num_gpus_per_node", "For version 0.2", INT(1, 1, LARGEST_BATCH), SOURCE),
    USED("elasticity.ignore_non_elastic_batch_info", "Lets the batch keys stay in the file", BOOL(0), SOURCE),
    IDLE("elasticity.min_time", "it is advice for a cluster's scheduler", ANY),
    REFUSED("elasticity.model_parallel_size", "there is no tensor parallelism", COUNT(1)),

    USED("zerocast.reproducible", "The same bits at any world size, stage and bucket size", BOOL(0), INTO(reproducible)),
    USED("zerocast.transport", "An engine refuses to start on any other; CPUs use `shm`, and GPUs `nccl`", CHOICE(0, "auto|shm|nccl|mpi")),
    USED("zerocast.timeout_s", "Silence after which a rank counts as lost; if absent the world's, 10", NUMBER(NONE, 0.01, 1e9), INTO(timeout_s)),
    USED("zerocast.op_timeout_s", "Limit on any one wait; if absent the world's, 600", NUMBER(NONE, 0.01, 1e9), INTO(op_timeout_s)),
    USED("zerocast.memory_limit", "Bytes, or a size such as `\"2GiB\"`, that an engine may take on a rank's device; 0 is what it has free", SIZE(0), INTO(memory_limit)),
    USED("zerocast.shortcuts", "Lets the ranks of a C caller on one node share one copy of the weights, so that nothing is gathered", BOOL(1), INTO(shortcuts)),
    USED("zerocast.copy_engine_gathers", "Which units the GPUs of a node gather [without their processors](gpu.md#copy-engines-and-switches); `auto` is those from 8 MiB, where NCCL can", CHOICE(0, "auto|never|always"), INTO(window_rule)),
    USED("zerocast.in_switch_reduction", "Lets NCCL add up a node's gradients, in the NVLink switch where it can. The sums are rounded more, and vary between runs", BOOL(0), INTO(reduces_in_switch)),
    USED("zerocast.bucket_buffers", "Most buffers of gradients that are filling or on their way at once", INT(4, 1, 1024), INTO(bucket_buffers)),
    USED("zerocast.max_skipped_steps", "Skips in a row, that no smaller loss scale can cure, which end the run", COUNT(20), INTO(scaler.max_skipped)),
    USED("zerocast.prefetch_depth", "Most units gathered ahead of use", SIZE(8), INTO(prefetch_depth)),
    USED("zerocast.reshard_after_forward", "If false, a unit stays gathered until the update", BOOL(1), INTO(reshard_after_forward)),
    USED("zerocast.unit_policy", "Joins the caller's units: not at all, into one, up to a size, by numbered block, or by its function", CHOICE(0, "host|none|size|block|custom"), INTO(unit_rule)),
    USED("zerocast.unit_min_parameters", "For the policy `size`", COUNT(1e5), INTO(unit_min_elements)),
    USED("zerocast.broadcast_buffers", "PyTorch: copies rank 0's buffers to all ranks before each forward in training", BOOL(0)),
    USED("zerocast.hidden_size", "The model's width, from which `\"auto\"` sizes follow", INT(NONE, 1, 1e9), SOURCE),
    USED("zerocast.checkpoint.background", "A save returns once the state is copied; plans memory for that copy", BOOL(0), INTO(checkpoint.background)),
    USED("zerocast.checkpoint.keep", "Of a run's checkpoints without a tag of the user's, the newest so many in a folder stay; 0 is all", SIZE(0), INTO(checkpoint.keep)),
    USED("zerocast.checkpoint.overwrite", "Lets a save replace another run's checkpoint of the same tag", BOOL(0), INTO(checkpoint.overwrites)),
    USED("zerocast.checkpoint.on_signal", "A folder, to which a PyTorch job saves after SIGTERM, before it exits with 75; the trainer's `--out`", TEXT(""), INTO(checkpoint.on_signal)),
    USED("zerocast.checkpoint.signal", "A further signal for that", CHOICE(0, "SIGTERM|SIGUSR1|SIGUSR2|SIGHUP|SIGINT")),
    USED("zerocast.loss_scaler.type", "Whose rules a dynamic fp16 scale follows", CHOICE(0, "deepspeed|fairscale"), INTO(scaler.kind)),
    USED("zerocast.loss_scaler.init_scale", "FairScale's first scale", POSITIVE(65536), INTO(scaler.initial_scale)),
    USED("zerocast.loss_scaler.growth_factor", "After clean steps", NUMBER(2, 1, INFINITY), .flags = ZC_ABOVE_MIN, INTO(scaler.growth)),
    USED("zerocast.loss_scaler.backoff_factor", "After an overflow", FRACTION(0.5), INTO(scaler.backoff)),
    USED("zerocast.loss_scaler.growth_interval", "Clean steps until it grows", COUNT(2000), INTO(scaler.growth_interval)),
    USED("zerocast.trace.file", "Gets a trace of all ranks, for Perfetto", TEXT(""), INTO(trace_file)),
    USED("zerocast.trace.steps", "How many of the first steps it covers", COUNT(10), INTO(trace_steps)),
    USED("zerocast.hold_gradients", "A rank sums whole gradients, and they are reduced once a step; at stages 0-1 that is so anyway, up to 8 GiB", BOOL(0), INTO(holds_gradients)),
    USED("zerocast.recompute.strategy", "Which layers are computed again in backward", CHOICE(0, "none|uniform|selective|adaptive"), INTO(recompute.rule)),
    USED("zerocast.recompute.ratio", "Their share: evenly spaced, or for `selective` those that keep most", NUMBER(0.5, 0, 1), INTO(recompute.ratio)),
    USED("zerocast.recompute.every_n_layers", "Their spacing, in place of a share", COUNT(NONE), INTO(recompute.every)),
    USED("zerocast.recompute.layers", "Their numbers, from 0, for `selective`", NUMBERS(NONE, 0, 1e6), INTO(recompute.layers)),
    USED("zerocast.recompute.offload", "On a GPU, keeps their inputs in host memory", BOOL(0), INTO(recompute.offloads)),
    USED("zerocast.compress_gradients", "Sends only the largest gradients; lossy", BOOL(0), INTO(lossy.top_k)),
    USED("zerocast.compress_ratio", "Their share of each block of 128", NUMBER(0.2, 0.001, 1), INTO(lossy.ratio)),
    USED("zerocast.compress_feedback", "The share of the rest that is added to the next gradients", NUMBER(0.5, 0, 1), INTO(lossy.feedback)),
    USED("zerocast.compress_warmup_steps", "Steps before that begins", SIZE(100), INTO(lossy.warmup_steps)),

    REFUSED("amp", "Apex is not used; fp16.enabled gives mixed precision", SWITCHED),
    REFUSED("msamp", "there is no fp8", SWITCHED),
    REFUSED("compression_training", "there is no pruning or quantisation of the model", SWITCHED),
    REFUSED("quantize_training", "there is no quantisation of the model", SWITCHED),
    REFUSED("weight_quantization", "there is no quantisation of the model", ANY),
    REFUSED("eigenvalue", "there is no quantisation of the model", SWITCHED),
    REFUSED("sparse_attention", "there are no attention kernels for a caller's model", ANY),
    REFUSED("progressive_layer_drop", "no layers are dropped", SWITCHED),
    REFUSED("curriculum_learning", "the engine does not schedule data", SWITCHED),
    REFUSED("data_efficiency", "the engine does not schedule data", SWITCHED),
    REFUSED("hybrid_engine", "there are no inference kernels", SWITCHED),
    REFUSED("autotuning", "there are no trial runs; `zerocast plan` says what fits", SWITCHED),
    REFUSED("tensor_parallel", "there is no tensor parallelism", ANY, .words = "tp_size"),
    REFUSED("expert_parallel", "there is no expert parallelism", SWITCHED),
    REFUSED("sequence_parallel_size", "there is no sequence parallelism", COUNT(1)),
    IDLE("data_parallel_size", for_tensor_parallelism, ANY),
    IDLE("seq_parallel_communication_data_type", for_tensor_parallelism, ANY),
    IDLE("use_data_before_expert_parallelism", "it matters with expert parallelism only", ANY),
    IDLE("disable_allgather", one_gather, ANY),
    IDLE("vocabulary_size", "it tunes sparse gradients", ANY),
    IDLE("compile", "compiling a model is the caller's choice", ANY),
    IDLE("graph_harvesting", "it picks one of DeepSpeed's implementations", ANY),
    IDLE("nebula", "it tunes DeepSpeed's writer", SWITCHED),
    IDLE("datastates_ckpt", "it tunes DeepSpeed's writer", ANY),
    IDLE("wandb", no_service, SWITCHED),
    IDLE("comet", no_service, SWITCHED),
    IDLE("comms_logger", no_debugging, SWITCHED),
    IDLE("timers", no_debugging, ANY),
    IDLE("dump_state", no_debugging, ANY),
    IDLE("memory_breakdown", no_debugging, ANY),
    IDLE("log_level", no_debugging, ANY),
    IGNORED("_comment", "it is a comment"),
    IGNORED("cuda_visible_devices", "DeepSpeed does not read it either; set CUDA_VISIBLE_DEVICES"),
    IGNORED("comms_config", "DeepSpeed does not read it either; the nearest key is comms_logger"),
    IGNORED("monitor_config", "DeepSpeed does not read it either; the nearest key is tensorboard"),

    USED("fsdp.auto_wrap_policy", "`zerocast.unit_policy`; the section itself means stage 3", CHOICE(1, "None|SizeBased|TransformerBased|CustomFunction"), FAIRSCALE),
    USED("fsdp.min_num_params", "`zerocast.unit_min_parameters`", COUNT(1e5), FAIRSCALE),
    USED("fsdp.mixed_precision", "fp16, unless `compute_dtype` says otherwise", BOOL(0), FAIRSCALE),
    USED("fsdp.compute_dtype", "The model's type", CHOICE(NONE, DTYPES), FAIRSCALE),
    USED("fsdp.bucket_cap_mb", "`reduce_bucket_size`, in MiB", AMOUNT(25), FAIRSCALE),
    USED("fsdp.reshard_after_forward", "`zerocast.reshard_after_forward`", BOOL(1), FAIRSCALE),
    USED("fsdp.move_params_to_cpu", "Offloads parameters and optimizer to `cpu`", BOOL(0), FAIRSCALE),
    USED("fsdp.move_grads_to_cpu", "Offloads the optimizer to `cpu`", BOOL(0), FAIRSCALE),
    USED("fsdp.buffer_dtype", "`data_types.buffer_dtype`", CHOICE(NONE, DTYPES), FAIRSCALE),
    IDLE("fsdp.wrapper_cls", "nothing is wrapped", TEXT(NULL), FAIRSCALE),
    IDLE("fsdp.flatten_parameters", "a unit is always flat", BOOL(1), FAIRSCALE),
    USED("oss.optimizer", "`optimizer.type`, with PyTorch's defaults; required", CHOICE(NONE, "Adam|AdamW|SGD|Adagrad|Lion|Lamb"), FAIRSCALE),
    USED("oss.partition_optimizer", "Stage 1, unless there is an `fsdp` section", BOOL(1), FAIRSCALE),
    USED("oss.compress_gradients", "`zerocast.compress_gradients`", BOOL(0), FAIRSCALE),
    USED("oss.gradient_compression", "With that switch, `fp16` or `bf16` is a communication type; any other name is top-k", TEXT(NULL), FAIRSCALE),
    USED("oss.broadcast_buffers", "`zerocast.broadcast_buffers`", BOOL(1), FAIRSCALE),
    IDLE("oss.gradient_predivide_factor", averaged, POSITIVE(1), FAIRSCALE),
    IDLE("oss.gradient_postdivide_factor", averaged, POSITIVE(1), FAIRSCALE),
    USED("sharded_grad_scaler.enabled", "Without it, fp16 runs at a fixed scale of 1", BOOL(1), FAIRSCALE),
    USED("sharded_grad_scaler.init_scale", "As in `zerocast.loss_scaler`", POSITIVE(65536), FAIRSCALE),
    USED("sharded_grad_scaler.growth_factor", "As in `zerocast.loss_scaler`", NUMBER(2, 1, INFINITY), .flags = ZC_ABOVE_MIN, FAIRSCALE),
    USED("sharded_grad_scaler.backoff_factor", "As in `zerocast.loss_scaler`", FRACTION(0.5), FAIRSCALE),
    USED("sharded_grad_scaler.growth_interval", "As in `zerocast.loss_scaler`", COUNT(2000), FAIRSCALE),
    USED("activation_checkpointing.strategy", "`zerocast.recompute.strategy`", CHOICE(0, "None|Uniform|Selective|Adaptive"), FAIRSCALE),
    USED("activation_checkpointing.use_gradient_checkpointing", "Makes the strategy `None` uniform", BOOL(0), FAIRSCALE),
    USED("activation_checkpointing.checkpoint_ratio", "`zerocast.recompute.ratio`", NUMBER(0.5, 0, 1), FAIRSCALE),
    USED("activation_checkpointing.checkpoint_every_n_layers", "`zerocast.recompute.every_n_layers`", COUNT(NONE), FAIRSCALE),
    USED("activation_checkpointing.offload_to_cpu", "`zerocast.recompute.offload`", BOOL(0), FAIRSCALE),
    USED("pipeline_parallelism.stages", "`pipeline.stages`; required", COUNT(NONE), FAIRSCALE),
    USED("pipeline_parallelism.micro_batch_size", "Samples in a micro-batch", INT(1, 1, LARGEST_BATCH), FAIRSCALE),
    USED("pipeline_parallelism.balance_mode", "`pipeline.partition`", CHOICE(0, "Auto|Manual|Parameters|Time"), FAIRSCALE),
    USED("pipeline_parallelism.balance", "`pipeline.balance`, which `Manual` needs", NUMBERS(NONE, 1, INFINITY), FAIRSCALE),
    USED("pipeline_parallelism.schedule", "`pipeline.schedule`", CHOICE(0, "GPipe|OneF1B=1f1b|Interleaved"), FAIRSCALE),
    USED("pipeline_parallelism.checkpoint_activation", "Recomputes every layer", BOOL(0), FAIRSCALE),
    IDLE("pipeline_parallelism.distributed_backend", "the device decides the transport", TEXT(NULL), FAIRSCALE),
    USED("memory_optimization.cpu_offloading", "Both of the next two", BOOL(0), FAIRSCALE),
    USED("memory_optimization.parameter_offloading", "Offloads parameters to `cpu`", BOOL(0), FAIRSCALE),
    USED("memory_optimization.optimizer_offloading", "Offloads the optimizer to `cpu`", BOOL(0), FAIRSCALE),
    USED("memory_optimization.gradient_compression", "`zerocast.compress_gradients`", BOOL(0), FAIRSCALE),
    IDLE("memory_optimization.memory_defragmentation", "memory is reserved once, and does not fragment", BOOL(0), FAIRSCALE),
    IDLE("memory_optimization.lazy_parameter_init", "a C caller initialises only its own shard, and PyTorch has zero.Init", BOOL(0), FAIRSCALE),

    USED("stage", "`zero_optimization.stage`", INT(1, 1, 3), TRUSTFORMERS),
    USED("bucket_size_mb", "In MiB; the smaller of this and the next is the bucket size", POSITIVE(25), TRUSTFORMERS),
    USED("reduce_bucket_size", "In elements", SIZE(5e8), TRUSTFORMERS),
    USED("overlap_comm", "`zero_optimization.overlap_comm`", BOOL(1), TRUSTFORMERS),
    USED("pin_memory", "`pin_memory` of both offload sections", BOOL(1), TRUSTFORMERS),
    USED("gradient_compression", "`zerocast.compress_gradients`", BOOL(0), TRUSTFORMERS),
    USED("prefetch_depth", "`zerocast.prefetch_depth`", SIZE(2), TRUSTFORMERS),
    USED("max_memory_usage_mb", "`stage3_max_live_parameters`, in MiB", POSITIVE(1024), TRUSTFORMERS),
};
/* clang-format on */
const size_t zc_key_count = ZC_COUNT_OF(zc_keys);

#define UNPREFIXED(name) \
    { ZERO name, ZERO "stage3_" name }

const zc_alias zc_aliases[] = {
    {"bfloat16", "bf16"},
    {OPT "adamw_mode", OPT "adam_w_mode"},
    UNPREFIXED("prefetch_bucket_size"),
    UNPREFIXED("max_live_parameters"),
    UNPREFIXED("max_reuse_distance"),
    UNPREFIXED("param_persistence_threshold"),
    UNPREFIXED("model_persistence_threshold"),
    UNPREFIXED("gather_16bit_weights_on_model_save"),
    UNPREFIXED("module_granularity_threshold"),
    UNPREFIXED("use_all_reduce_for_fetch_params"),
    UNPREFIXED("allgather_sequential"),
    {ZERO "stage3_gather_fp16_weights_on_model_save", ZERO "stage3_gather_16bit_weights_on_model_save"},
    {ZERO "cpu_offload_params", ZERO "cpu_offload_param"},
    {ZERO "cpu_offload_pin_memory", ZERO "cpu_offload_use_pin_memory"},
};
const size_t zc_alias_count = ZC_COUNT_OF(zc_aliases);
