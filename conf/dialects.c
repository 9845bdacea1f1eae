/* Recognises other projects' configs by their shape, and says them in DeepSpeed's keys. */
#include <math.h>
#include <string.h>

#include "base/dtype.h"
#include "conf/draft.h"

#define ZERO "zero_optimization."
#define MIB 1048576.0

static bool has_any(const zc_value *map, const char *const *keys, size_t count) {
    for (size_t i = 0; i < count; i++)
        if (zc_value_find(map, keys[i]))
            return true;
    return false;
}

static bool has_only_trustformers_keys(const zc_value *map) {
    for (const zc_value *member = map->first; member; member = member->next) {
        const zc_key *key = zc_key_find(member->key);
        if (!key || key->dialect != ZC_TRUSTFORMERS)
            return false;
    }
    return map->first != NULL;
}

zc_dialect zc_dialect_of(const zc_config *config) {
    static const char *const fairscale[] = {"fsdp", "oss", "sharded_grad_scaler", "pipeline_parallelism",
                                            "memory_optimization"};
    static const char *const trustformers[] = {"stage", "bucket_size_mb", "prefetch_depth", "max_memory_usage_mb"};
    const zc_value *root = config->root;
    if (zc_value_find(root, "zero_optimization"))
        return ZC_DEEPSPEED;
    if (has_any(root, fairscale, ZC_COUNT_OF(fairscale)) ||
        zc_value_find(zc_value_find(root, "activation_checkpointing"), "strategy"))
        return ZC_FAIRSCALE;
    if (has_any(root, trustformers, ZC_COUNT_OF(trustformers)) || has_only_trustformers_keys(root))
        return ZC_TRUSTFORMERS;
    return ZC_DEEPSPEED;
}

static bool is_on(const zc_resolved *draft, const char *path) {
    return zc_draft_number(draft, path) != 0;
}

/* Gives `path` a value on account of the key `source`. */
static void derive(zc_resolved *draft, const char *path, const char *source, double number) {
    zc_entry entry = *zc_draft_entry(draft, source);
    if (zc_draft_given(draft, source) && zc_draft_entry(draft, path)->origin == ZC_FROM_FILE &&
        zc_draft_number(draft, path) != number)
        zc_draft_warn(draft, &entry, "%s is ignored, because %s says otherwise", source, path);
    entry.origin = ZC_FROM_DIALECT;
    entry.reason = source;
    entry.number = number;
    zc_draft_offer(draft, path, entry);
}

static void carry(zc_resolved *draft, const char *path, const char *source) {
    if (zc_draft_entry(draft, source)->origin != ZC_FROM_NOWHERE)
        derive(draft, path, source, zc_draft_number(draft, source));
}

static void switch_on(zc_resolved *draft, const char *path, const char *source, double number) {
    if (is_on(draft, source))
        derive(draft, path, source, number);
}

static double elements_in(const zc_resolved *draft, const char *mebibytes) {
    return floor(zc_draft_number(draft, mebibytes) * MIB / (double)zc_dtype_size(zc_draft_dtype(draft)));
}

static bool has_section(const zc_resolved *draft, const char *section) {
    const zc_value *written = zc_value_find(draft->config->root, section);
    for (size_t i = 0; i < zc_key_count; i++)
        if (zc_key_is_under(&zc_keys[i], section) && draft->entries[i].origin >= ZC_FROM_FILE)
            return true;
    return written && written->kind == ZC_VALUE_MAP;
}

static void require(zc_resolved *draft, const char *section, const char *path) {
    if (!zc_draft_entry(draft, path)->written)
        zc_draft_error(draft, &(zc_entry){.written = zc_value_find(draft->config->root, section)},
                       "%s is missing; the section needs it", path);
}

static void translate_fsdp(zc_resolved *draft) {
    const char *policy = "fsdp.auto_wrap_policy";
    derive(draft, "zerocast.unit_policy", policy, ZC_UNITS_NONE + zc_draft_number(draft, policy));
    zc_draft_offer(draft, ZERO "stage", (zc_entry){.origin = ZC_FROM_DIALECT, .reason = "fsdp", .number = 3});
    zc_draft_solve(draft, ZERO "stage3_param_persistence_threshold", 0, "FSDP shards every tensor");
    if (zc_draft_given(draft, "fsdp.buffer_dtype"))
        carry(draft, "data_types.buffer_dtype", "fsdp.buffer_dtype");
    else if (zc_draft_given(draft, "fsdp.compute_dtype"))
        carry(draft, "data_types.buffer_dtype", "fsdp.compute_dtype");
    else
        switch_on(draft, "data_types.buffer_dtype", "fsdp.mixed_precision", ZC_F16);
    carry(draft, "zerocast.unit_min_parameters", "fsdp.min_num_params");
    carry(draft, "zerocast.reshard_after_forward", "fsdp.reshard_after_forward");
    if (!zc_draft_given(draft, "fsdp.compute_dtype"))
        switch_on(draft, "fp16.enabled", "fsdp.mixed_precision", 1);
    else if (zc_draft_number(draft, "fsdp.compute_dtype") != ZC_F32)
        derive(draft, zc_draft_number(draft, "fsdp.compute_dtype") == ZC_BF16 ? "bf16.enabled" : "fp16.enabled",
               "fsdp.compute_dtype", 1);
    derive(draft, ZERO "reduce_bucket_size", "fsdp.bucket_cap_mb", elements_in(draft, "fsdp.bucket_cap_mb"));
    switch_on(draft, ZERO "offload_param.device", "fsdp.move_params_to_cpu", ZC_TIER_HOST);
    switch_on(draft, ZERO "offload_optimizer.device", "fsdp.move_params_to_cpu", ZC_TIER_HOST);
    switch_on(draft, ZERO "offload_optimizer.device", "fsdp.move_grads_to_cpu", ZC_TIER_HOST);
}

static void translate_oss(zc_resolved *draft) {
    require(draft, "oss", "oss.optimizer");
    carry(draft, "zerocast.broadcast_buffers", "oss.broadcast_buffers");
    if (!has_section(draft, "fsdp"))
        switch_on(draft, ZERO "stage", "oss.partition_optimizer", 1);
    double kind = ZC_OPT_ADAM + zc_draft_number(draft, "oss.optimizer");
    derive(draft, "optimizer.type", "oss.optimizer", kind);
    if (kind == ZC_OPT_ADAMW)
        zc_draft_solve(draft, "optimizer.params.weight_decay", 0.01, "PyTorch's default");
    if (kind == ZC_OPT_ADAM)
        zc_draft_solve(draft, "optimizer.params.adam_w_mode", 0, "PyTorch's default");
    const char *method = zc_draft_entry(draft, "oss.gradient_compression")->text;
    int dtype = method ? zc_key_choice(zc_key_find("communication_data_type"), method) : -1;
    if (method && !is_on(draft, "oss.compress_gradients"))
        zc_draft_warn(draft, zc_draft_entry(draft, "oss.gradient_compression"),
                      "oss.gradient_compression is ignored, because oss.compress_gradients is false");
    else if (dtype >= 0)
        switch_on(draft, "communication_data_type", "oss.compress_gradients", dtype);
    else
        switch_on(draft, "zerocast.compress_gradients", "oss.compress_gradients", 1);
}

static void translate_scaler(zc_resolved *draft) {
    const char *enabled = "sharded_grad_scaler.enabled";
    bool scales = has_section(draft, "sharded_grad_scaler") && is_on(draft, enabled);
    if (zc_draft_dtype(draft) != ZC_F16) {
        if (scales)
            zc_draft_warn(draft, zc_draft_entry(draft, enabled), "sharded_grad_scaler is ignored: only fp16 is scaled");
    } else if (scales) {
        derive(draft, "zerocast.loss_scaler.type", enabled, ZC_SCALER_FAIRSCALE);
        carry(draft, "zerocast.loss_scaler.init_scale", "sharded_grad_scaler.init_scale");
        carry(draft, "zerocast.loss_scaler.growth_factor", "sharded_grad_scaler.growth_factor");
        carry(draft, "zerocast.loss_scaler.backoff_factor", "sharded_grad_scaler.backoff_factor");
        carry(draft, "zerocast.loss_scaler.growth_interval", "sharded_grad_scaler.growth_interval");
    } else if (zc_draft_entry(draft, "fp16.enabled")->origin == ZC_FROM_DIALECT) {
        zc_draft_solve(draft, "fp16.loss_scale", 1, "there is no sharded_grad_scaler");
    }
}

static void translate_recomputation(zc_resolved *draft) {
    const char *strategy = "activation_checkpointing.strategy";
    switch_on(draft, "zerocast.recompute.strategy", "activation_checkpointing.use_gradient_checkpointing", 1);
    switch_on(draft, "zerocast.recompute.strategy", strategy, zc_draft_number(draft, strategy));
    carry(draft, "zerocast.recompute.ratio", "activation_checkpointing.checkpoint_ratio");
    carry(draft, "zerocast.recompute.every_n_layers", "activation_checkpointing.checkpoint_every_n_layers");
    switch_on(draft, "zerocast.recompute.offload", "activation_checkpointing.offload_to_cpu", 1);
}

static void translate_pipeline(zc_resolved *draft) {
    static const char *const partitions[] = {"best", "manual", "parameters", "time"};
    require(draft, "pipeline_parallelism", "pipeline_parallelism.stages");
    carry(draft, "pipeline.stages", "pipeline_parallelism.stages");
    carry(draft, "train_micro_batch_size_per_gpu", "pipeline_parallelism.micro_batch_size");
    carry(draft, "pipeline.schedule", "pipeline_parallelism.schedule");
    carry(draft, "pipeline.balance", "pipeline_parallelism.balance");
    carry(draft, "pipeline.activation_checkpoint_interval", "pipeline_parallelism.checkpoint_activation");
    zc_entry *mode = zc_draft_entry(draft, "pipeline_parallelism.balance_mode");
    mode->text = partitions[(int)mode->number];
    carry(draft, "pipeline.partition", "pipeline_parallelism.balance_mode");
}

/* A file that is silent means no clipping, so a caller's suggestion counts only where the file says "auto". */
static void translate_clipping(zc_resolved *draft) {
    zc_origin origin = zc_draft_entry(draft, "gradient_clipping")->automatic ? ZC_FROM_RULE : ZC_FROM_DIALECT;
    zc_draft_offer(draft, "gradient_clipping", (zc_entry){.origin = origin, .reason = "FairScale's default"});
}

static void translate_fairscale(zc_resolved *draft) {
    translate_clipping(draft);
    if (has_section(draft, "fsdp"))
        translate_fsdp(draft);
    if (has_section(draft, "oss"))
        translate_oss(draft);
    translate_scaler(draft);
    if (has_section(draft, "activation_checkpointing"))
        translate_recomputation(draft);
    if (has_section(draft, "pipeline_parallelism"))
        translate_pipeline(draft);
    switch_on(draft, ZERO "offload_param.device", "memory_optimization.cpu_offloading", ZC_TIER_HOST);
    switch_on(draft, ZERO "offload_optimizer.device", "memory_optimization.cpu_offloading", ZC_TIER_HOST);
    switch_on(draft, ZERO "offload_param.device", "memory_optimization.parameter_offloading", ZC_TIER_HOST);
    switch_on(draft, ZERO "offload_optimizer.device", "memory_optimization.optimizer_offloading", ZC_TIER_HOST);
    switch_on(draft, "zerocast.compress_gradients", "memory_optimization.gradient_compression", 1);
}

static void translate_trustformers(zc_resolved *draft) {
    carry(draft, ZERO "stage", "stage");
    if (elements_in(draft, "bucket_size_mb") < zc_draft_number(draft, "reduce_bucket_size"))
        derive(draft, ZERO "reduce_bucket_size", "bucket_size_mb", elements_in(draft, "bucket_size_mb"));
    else
        carry(draft, ZERO "reduce_bucket_size", "reduce_bucket_size");
    carry(draft, ZERO "overlap_comm", "overlap_comm");
    carry(draft, ZERO "offload_param.pin_memory", "pin_memory");
    carry(draft, ZERO "offload_optimizer.pin_memory", "pin_memory");
    carry(draft, "zerocast.compress_gradients", "gradient_compression");
    carry(draft, "zerocast.prefetch_depth", "prefetch_depth");
    derive(draft, ZERO "stage3_max_live_parameters", "max_memory_usage_mb", elements_in(draft, "max_memory_usage_mb"));
}

static void translate_old_deepspeed(zc_resolved *draft) {
    switch_on(draft, ZERO "offload_optimizer.device", ZERO "cpu_offload", ZC_TIER_HOST);
    switch_on(draft, ZERO "offload_param.device", ZERO "cpu_offload_param", ZC_TIER_HOST);
    carry(draft, ZERO "allgather_bucket_size", "allgather_size");
    switch_on(draft, "zerocast.recompute.offload", "activation_checkpointing.cpu_checkpointing", 1);
}

void zc_draft_translate(zc_resolved *draft) {
    translate_old_deepspeed(draft);
    if (draft->dialect == ZC_FAIRSCALE)
        translate_fairscale(draft);
    else if (draft->dialect == ZC_TRUSTFORMERS)
        translate_trustformers(draft);
}
