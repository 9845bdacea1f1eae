/* Defaults that depend on other keys, "auto", and the checks that span several keys. */
#include <math.h>
#include <string.h>
#include <strings.h>

#include "base/dtype.h"
#include "conf/draft.h"

#define ZERO "zero_optimization."
#define OPT "optimizer.params."
#define SCHED "scheduler.params."

static bool is_on(const zc_resolved *draft, const char *path) {
    return zc_draft_number(draft, path) != 0;
}

static void solve_auto(zc_resolved *draft, const char *path, double number, const char *reason) {
    if (zc_draft_entry(draft, path)->automatic)
        zc_draft_solve(draft, path, number, reason);
}

static void resolve_precision(zc_resolved *draft) {
    const zc_entry *fp16 = zc_draft_entry(draft, "fp16.enabled"), *bf16 = zc_draft_entry(draft, "bf16.enabled");
    if (fp16->number != 0 && bf16->number != 0) {
        if (fp16->origin != bf16->origin && (fp16->origin == ZC_FROM_HOST || bf16->origin == ZC_FROM_HOST))
            zc_draft_force(draft, fp16->origin == ZC_FROM_HOST ? "fp16.enabled" : "bf16.enabled", 0,
                           "the config asks for the other 16-bit type");
        else
            zc_draft_error(draft, bf16, "fp16.enabled and bf16.enabled are both true; set one of them to false");
    }
    const zc_entry *autocast = zc_draft_entry(draft, "torch_autocast.dtype");
    if (is_on(draft, "torch_autocast.enabled") && autocast->origin != ZC_FROM_NOWHERE && autocast->number == ZC_F32)
        zc_draft_error(draft, autocast, "torch_autocast.dtype is fp32; it must be bf16 or fp16");
    zc_dtype dtype = zc_draft_dtype(draft);
    zc_draft_solve(draft, "communication_data_type", dtype, "the model's type");
    const zc_entry *asked = zc_draft_entry(draft, "data_types.param_dtype");
    if (asked->origin != ZC_FROM_NOWHERE && asked->number != dtype)
        zc_draft_error(draft, asked, "data_types.param_dtype is %s, but the fp16 and bf16 sections give %s",
                       zc_dtype_name((zc_dtype)asked->number), zc_dtype_name(dtype));
}

/* Each kind of dynamic scale reads only its own keys. */
static void check_scaler(zc_resolved *draft) {
    static const char *const deepspeeds[] = {"fp16.initial_scale_power", "fp16.loss_scale_window", "fp16.hysteresis",
                                             "fp16.consecutive_hysteresis", NULL};
    static const char *const fairscales[] = {"zerocast.loss_scaler.init_scale", "zerocast.loss_scaler.growth_factor",
                                             "zerocast.loss_scaler.backoff_factor",
                                             "zerocast.loss_scaler.growth_interval", NULL};
    if (!zc_draft_computes_in_fp16(draft) || is_on(draft, "fp16.loss_scale"))
        return;
    bool is_fairscale = zc_draft_number(draft, "zerocast.loss_scaler.type") == ZC_SCALER_FAIRSCALE;
    for (const char *const *path = is_fairscale ? deepspeeds : fairscales; *path; path++)
        if (zc_resolved_changes(draft, zc_key_find(*path)))
            zc_draft_warn(draft, zc_draft_entry(draft, *path), "%s is ignored, because zerocast.loss_scaler.type is %s",
                          *path, is_fairscale ? "fairscale" : "deepspeed");
}

static void resolve_muon(zc_resolved *draft) {
    /* A rate that the caller suggests unasked is one for AdamW, and far too low for Muon. */
    const zc_entry *lr = zc_draft_entry(draft, OPT "lr");
    if (lr->origin > ZC_FROM_HOST || (lr->origin == ZC_FROM_HOST && lr->automatic))
        zc_draft_solve(draft, OPT "muon_lr", lr->number, "as lr");
    if (lr->origin >= ZC_FROM_HOST)
        zc_draft_solve(draft, OPT "adam_lr", lr->number, "as lr");
    zc_draft_solve(draft, OPT "momentum", 0.95, "Muon's default");
    zc_draft_solve(draft, OPT "nesterov", 1, "Muon's default");
    zc_draft_solve(draft, OPT "eps", 1e-10, "Muon's default");
    zc_draft_offer(draft, OPT "betas", (zc_entry){ZC_FROM_RULE, .reason = "Muon's default", .list = {2, {0.9, 0.95}}});
    zc_draft_offer(draft, OPT "ns_coefficients", (zc_entry){ZC_FROM_DEFAULT, .list = {3, {3.4445, -4.775, 2.0315}}});
    const zc_entry *coefficients = zc_draft_entry(draft, OPT "ns_coefficients"),
                   *sums = zc_draft_entry(draft, "data_types.grad_accum_dtype");
    if (coefficients->list.count != 3)
        zc_draft_error(draft, coefficients, OPT "ns_coefficients has %d numbers; it must have three",
                       coefficients->list.count);
    if (zc_draft_number(draft, OPT "momentum") >= 1)
        zc_draft_error(draft, zc_draft_entry(draft, OPT "momentum"), OPT "momentum must be below 1 for Muon");
    if (!is_on(draft, OPT "adam_lr") && is_on(draft, OPT "muon_lr"))
        zc_draft_error(draft, zc_draft_entry(draft, OPT "adam_lr"),
                       OPT
                       "adam_lr is 0, but a schedule moves muon_lr in proportion to it; freeze those tensors instead");
    if (sums->number == ZC_F16)
        zc_draft_error(
            draft, sums,
            "data_types.grad_accum_dtype is fp16, which cannot hold Muon's unscaled directions; make it bf16 or fp32");
}

static void resolve_small_state(zc_resolved *draft) {
    static const char *const paths[] = {"bf16.bf16_master_weights_and_grads", "bf16.bf16_optimizer_states",
                                        "zerocast.eight_bit_moments"};
    double kind = zc_draft_number(draft, "optimizer.type");
    for (size_t i = 0; i < ZC_COUNT_OF(paths); i++) {
        const zc_entry *entry = zc_draft_entry(draft, paths[i]);
        if (entry->number != 0 && (kind == ZC_OPT_LAMB || kind == ZC_OPT_CUSTOM))
            zc_draft_error(
                draft, entry,
                "%s needs the built-in Adam, AdamW, SGD, Adagrad, Lion or Muon, and %s works on fp32; remove it",
                paths[i], kind == ZC_OPT_LAMB ? "Lamb" : "the caller's own optimizer");
        else if (entry->number != 0 && i && kind == ZC_OPT_SGD && !is_on(draft, OPT "momentum"))
            zc_draft_warn(draft, entry, "%s is ignored, because SGD without momentum keeps no state", paths[i]);
    }
    if (is_on(draft, paths[1]) && is_on(draft, paths[2]))
        zc_draft_error(draft, zc_draft_entry(draft, paths[2]), "%s and %s are two ways to keep moments; choose one",
                       paths[1], paths[2]);
    if (is_on(draft, paths[0]) && !is_on(draft, "bf16.enabled"))
        zc_draft_error(draft, zc_draft_entry(draft, paths[0]), "%s needs bf16.enabled", paths[0]);
    /* How often a sum in bf16 is rounded depends on the layout. */
    if (is_on(draft, paths[0]) && is_on(draft, "zerocast.reproducible"))
        zc_draft_solve(draft, "data_types.grad_accum_dtype", ZC_F32, "the run is reproducible");
    else if (is_on(draft, paths[0]))
        zc_draft_solve(draft, "data_types.grad_accum_dtype", ZC_BF16, paths[0]);
}

static void resolve_optimizer(zc_resolved *draft) {
    if (draft->job.custom_optimizer)
        zc_draft_force(draft, "optimizer.type", ZC_OPT_CUSTOM, "the caller has its own");
    const zc_entry *type = zc_draft_entry(draft, "optimizer.type");
    double kind = type->number, stage = zc_draft_number(draft, ZERO "stage");
    if (kind == ZC_OPT_CUSTOM && !draft->job.custom_optimizer)
        zc_draft_error(draft, type, "optimizer.type is custom, but the caller has no optimizer of its own");
    if (kind == ZC_OPT_NONE && (stage == 1 || stage == 2) && !draft->error_count)
        zc_draft_error(draft, zc_draft_entry(draft, ZERO "stage"),
                       "stage %.0f shards an optimizer, and there is none; add optimizer.type, or evaluate at "
                       "stage 0 or 3",
                       stage);
    if (kind == ZC_OPT_MUON)
        resolve_muon(draft);
    if (kind == ZC_OPT_ADAGRAD) {
        zc_draft_solve(draft, OPT "lr", 1e-2, "Adagrad's default");
        zc_draft_solve(draft, OPT "eps", 1e-10, "Adagrad's default");
    }
    if (is_on(draft, OPT "torch_adam") &&
        (kind == ZC_OPT_ADAMW || (kind == ZC_OPT_ADAM && is_on(draft, OPT "adam_w_mode"))))
        zc_draft_solve(draft, OPT "weight_decay", 0.01, "PyTorch's default");
    zc_draft_offer(draft, OPT "betas", (zc_entry){.origin = ZC_FROM_DEFAULT, .list = {2, {0.9, 0.999}}});
    const zc_entry *betas = zc_draft_entry(draft, OPT "betas");
    if (betas->list.count != 2)
        zc_draft_error(draft, betas, OPT "betas has %d numbers; it must have two", betas->list.count);
    if (kind == ZC_OPT_SGD && is_on(draft, OPT "nesterov") &&
        (!is_on(draft, OPT "momentum") || is_on(draft, OPT "dampening")))
        zc_draft_error(draft, zc_draft_entry(draft, OPT "nesterov"), OPT "nesterov needs a momentum, and no dampening");
    if (kind == ZC_OPT_LAMB && zc_draft_number(draft, OPT "min_coeff") > zc_draft_number(draft, OPT "max_coeff"))
        zc_draft_error(draft, zc_draft_entry(draft, OPT "min_coeff"), OPT "min_coeff is above max_coeff");
}

static void resolve_scheduler(zc_resolved *draft) {
    double kind = zc_draft_number(draft, "scheduler.type");
    if (kind == ZC_SCHED_WARMUP_DECAY && !zc_draft_entry(draft, SCHED "warmup_max_lr")->automatic)
        zc_draft_solve(draft, SCHED "warmup_max_lr", 1e-3, "WarmupDecayLR's default");
    else if (!draft->job.own_rates && zc_draft_number(draft, "optimizer.type") != ZC_OPT_MUON)
        zc_draft_solve(draft, SCHED "warmup_max_lr", zc_draft_number(draft, OPT "lr"), "the optimizer's rate");
    solve_auto(draft, SCHED "warmup_num_steps", 0, "\"auto\" is no warm-up");
    zc_draft_solve(draft, SCHED "cycle_second_step_size", zc_draft_number(draft, SCHED "cycle_first_step_size"),
                   "as the first");
    zc_draft_solve(draft, SCHED "cycle_second_stair_count", zc_draft_number(draft, SCHED "cycle_first_stair_count"),
                   "as the first");
}

static void check_parameter(zc_resolved *draft, const zc_key *key) {
    const zc_entry *entry = &draft->entries[key - zc_keys];
    const zc_key *type_key = zc_key_find(zc_key_is_under(key, "optimizer") ? "optimizer.type" : "scheduler.type");
    const zc_entry *type = &draft->entries[type_key - zc_keys];
    zc_label name = zc_key_choice_name(type_key, (int)type->number);
    if (!zc_draft_applies(draft, key)) {
        if (entry->origin >= ZC_FROM_FILE && type->origin != ZC_FROM_RULE)
            zc_draft_warn(draft, entry, "%s is ignored, because %s is %s", key->path, type_key->path, name.text);
    } else if (key->flags & ZC_REQUIRED && entry->origin == ZC_FROM_NOWHERE && !entry->written) {
        zc_draft_error(draft, type, "%s needs %s, and neither the config nor the caller gives it", name.text,
                       key->path);
    } else if (key->type == ZC_KEY_NUMBERS && zc_key_is_under(key, "scheduler") && entry->list.count > 1 &&
               draft->job.groups && entry->list.count != draft->job.groups) {
        zc_draft_error(draft, entry, "%s has %d rates, but the model has %d parameter groups", key->path,
                       entry->list.count, draft->job.groups);
    }
}

/* Transformers and Accelerate fill these in. A config without batch keys was not written for them. */
static void solve_sizes(zc_resolved *draft) {
    const zc_value *root = draft->config->root;
    double width = zc_draft_number(draft, "zerocast.hidden_size");
    if (width == 0 ||
        !(zc_value_find(root, "train_batch_size") || zc_value_find(root, "train_micro_batch_size_per_gpu")))
        return;
    solve_auto(draft, ZERO "reduce_bucket_size", width * width, "width x width");
    solve_auto(draft, ZERO "stage3_prefetch_bucket_size", floor(0.9 * width * width), "0.9 x width x width");
    solve_auto(draft, ZERO "stage3_param_persistence_threshold", 10 * width, "10 x width");
}

static void ignore_below(zc_resolved *draft, const char *path, int stage) {
    const zc_key *key = zc_key_find(path);
    if (zc_draft_number(draft, ZERO "stage") >= stage || !zc_resolved_changes(draft, key))
        return;
    zc_draft_warn(draft, zc_draft_entry(draft, path), "%s is ignored below stage %d, as in DeepSpeed", path, stage);
    zc_draft_force(draft, path, key->fallback, "the stage is too low for it");
}

static void fit_group(zc_resolved *draft, const char *path, int64_t replicas) {
    ignore_below(draft, path, 3);
    if (zc_draft_number(draft, path) > (double)replicas)
        zc_draft_force(draft, path, (double)replicas, "limited to the ranks");
    int64_t size = (int64_t)zc_draft_number(draft, path);
    if (size > 0 && replicas % size != 0)
        zc_draft_error(draft, zc_draft_entry(draft, path), "%s is %lld; it must divide the %lld ranks", path,
                       (long long)size, (long long)replicas);
}

static void resolve_offload(zc_resolved *draft, const char *device, const char *folder, int stage) {
    ignore_below(draft, device, stage);
    const zc_value *folders = zc_draft_entry(draft, folder)->folders;
    if (zc_draft_number(draft, device) == ZC_TIER_DISK && (!folders || (folders->text && !*folders->text)))
        zc_draft_error(draft, zc_draft_entry(draft, device), "%s is nvme, so %s must name a folder", device, folder);
}

static void check_partition(zc_resolved *draft) {
    static const zc_key methods = {.words = "best|uniform|parameters|time|manual"};
    const zc_entry *partition = zc_draft_entry(draft, "pipeline.partition"),
                   *balance = zc_draft_entry(draft, "pipeline.balance");
    double stages = zc_draft_number(draft, "pipeline.stages");
    bool interleaves = stages > 1 && zc_draft_number(draft, "pipeline.schedule") == ZC_INTERLEAVED;
    double parts = stages * (interleaves ? zc_draft_number(draft, "pipeline.chunks") : 1);
    bool manual =
        strcasecmp(partition->text, "manual") == 0 || (balance->list.count && strcasecmp(partition->text, "best") == 0);
    if (zc_key_choice(&methods, partition->text) < 0 && strncasecmp(partition->text, "type:", strlen("type:")) != 0)
        zc_draft_error(
            draft, partition,
            "pipeline.partition is \"%.80s\"; it must be best, uniform, parameters, time, manual or type:REGEX",
            partition->text);
    else if (manual && balance->list.count != parts)
        zc_draft_error(draft, balance->list.count ? balance : partition,
                       "a Manual partition needs a list `balance` with the layers of each of %.0f %s", parts,
                       interleaves ? "chunks" : "stages");
    else if (!manual && balance->list.count)
        zc_draft_warn(draft, balance, "pipeline.balance is ignored, because pipeline.partition is %.80s",
                      partition->text);
    if (!interleaves && zc_resolved_changes(draft, zc_key_find("pipeline.chunks")))
        zc_draft_warn(draft, zc_draft_entry(draft, "pipeline.chunks"),
                      "pipeline.chunks is ignored without stages that are interleaved");
}

static void resolve_recomputation(zc_resolved *draft) {
    const char *strategy = "zerocast.recompute.strategy";
    if (zc_draft_entry(draft, "zerocast.recompute.layers")->list.count)
        zc_draft_solve(draft, strategy, ZC_RECOMPUTE_SELECTIVE, "it has a list of layers");
    else if (draft->dialect == ZC_DEEPSPEED && (is_on(draft, "zerocast.recompute.every_n_layers") ||
                                                zc_resolved_changes(draft, zc_key_find("zerocast.recompute.ratio"))))
        zc_draft_solve(draft, strategy, ZC_RECOMPUTE_UNIFORM, "it has a share or a spacing");
}

static void check_traffic(zc_resolved *draft) {
    double hpz = zc_draft_number(draft, ZERO "zero_hpz_partition_size"),
           mics = zc_draft_number(draft, ZERO "mics_shard_size");
    if (mics > hpz && fmod(mics, hpz) != 0)
        zc_draft_error(draft, zc_draft_entry(draft, ZERO "mics_shard_size"),
                       ZERO "zero_hpz_partition_size is %.0f; it must divide mics_shard_size, %.0f", hpz, mics);
    if (is_on(draft, ZERO "zero_quantized_gradients") && is_on(draft, "zerocast.compress_gradients"))
        zc_draft_error(draft, zc_draft_entry(draft, "zerocast.compress_gradients"),
                       "zerocast.compress_gradients and " ZERO
                       "zero_quantized_gradients are two ways to send gradients; choose one");
}

static void check_reproducible(zc_resolved *draft) {
    static const char *const lossy[] = {
        "data_types.grad_accum_dtype",   ZERO "zero_quantized_weights", ZERO "zero_quantized_nontrainable_weights",
        ZERO "zero_quantized_gradients", "zerocast.compress_gradients", "gradient_allreduce_op",
        "zerocast.hold_gradients",       "zerocast.in_switch_reduction"};
    for (size_t i = 0; is_on(draft, "zerocast.reproducible") && i < ZC_COUNT_OF(lossy); i++)
        if (is_on(draft, lossy[i]))
            zc_draft_error(draft, zc_draft_entry(draft, lossy[i]),
                           "%s makes the result depend on the layout; remove it or zerocast.reproducible", lossy[i]);
}

static void check_recovery(zc_resolved *draft, zc_stage_size stage) {
    static const char *const offloads[] = {ZERO "offload_optimizer.device", ZERO "offload_param.device"};
    const zc_entry *entry = zc_draft_entry(draft, "zerocast.recovery");
    if (entry->number == ZC_RECOVERY_OFF)
        return;
    for (size_t i = 0; i < ZC_COUNT_OF(offloads); i++)
        if (zc_draft_number(draft, offloads[i]) == ZC_TIER_DISK)
            zc_draft_error(draft, entry, "zerocast.recovery keeps the state in memory, so %s cannot be nvme",
                           offloads[i]);
    if (is_on(draft, "zerocast.compress_gradients"))
        zc_draft_error(draft, entry, "zerocast.recovery would lose what zerocast.compress_gradients has yet to send");
    if (entry->number != ZC_SHRINK)
        return;
    if (stage.replicas < stage.ranks || zc_draft_number(draft, "expert_parallel.autoep_size") > 1)
        zc_draft_error(draft, entry,
                       "zerocast.recovery is shrink, but a tensor, sequence or expert group needs all its ranks; "
                       "make it replace");
    if (zc_draft_number(draft, "gradient_allreduce_op") == ZC_AVERAGE_SUM)
        zc_draft_error(draft, entry,
                       "zerocast.recovery is shrink, but with gradient_allreduce_op sum fewer ranks would give "
                       "smaller gradients; make it replace");
}

void zc_draft_apply_rules(zc_resolved *draft) {
    /* With one of its numbers unreadable, a mismatch in the batch would be a false alarm. */
    bool batch_is_readable = !strstr(zc_text_string(&draft->errors), "_batch_size") &&
                             !strstr(zc_text_string(&draft->errors), "accumulation_steps");
    resolve_precision(draft);
    check_scaler(draft);
    resolve_optimizer(draft);
    resolve_small_state(draft);
    resolve_scheduler(draft);
    solve_sizes(draft);
    zc_draft_solve(draft, ZERO "overlap_comm", zc_draft_number(draft, ZERO "stage") == 3, "by the stage");
    resolve_offload(draft, ZERO "offload_optimizer.device", ZERO "offload_optimizer.nvme_path", 1);
    resolve_offload(draft, ZERO "offload_param.device", ZERO "offload_param.nvme_path", 3);
    check_partition(draft);
    resolve_recomputation(draft);
    ignore_below(draft, ZERO "zero_quantized_weights", 3);
    ignore_below(draft, ZERO "zero_quantized_nontrainable_weights", 3);
    ignore_below(draft, ZERO "zero_quantized_gradients", 3);
    zc_stage_size stage = zc_draft_solve_mesh(draft);
    fit_group(draft, ZERO "zero_hpz_partition_size", stage.ranks);
    fit_group(draft, ZERO "mics_shard_size", stage.ranks);
    check_traffic(draft);
    if (batch_is_readable)
        zc_draft_solve_batch(draft, stage.replicas);
    check_reproducible(draft);
    check_recovery(draft, stage);
    for (const zc_key *key = zc_keys; key < zc_keys + zc_key_count; key++) {
        if (key->kinds)
            check_parameter(draft, key);
        if (key->fate == ZC_REFUSED && zc_resolved_changes(draft, key))
            zc_draft_error(draft, &draft->entries[key - zc_keys],
                           "%s is not supported, and would change the results: %s; remove it", key->path, key->doc);
    }
}
