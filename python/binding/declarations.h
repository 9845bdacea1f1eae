/* What Python sees of zerocast.h. Only names stand here: the compiler takes each value, offset and type from the
 * header, and refuses a signature that differs from it. */
#pragma once

/* clang-format off */

/* C(NAME) is ZC_NAME. */
#define CONSTANTS(C) \
    C(MAX_DIMS) C(MAX_STATES) C(FIND_NODES) C(ERR_INPUT) C(ERR_CHECKPOINT) C(ERR_RECOVER) \
    C(F32) C(BF16) C(F16) C(F64) C(I64) C(U8) C(SUM) C(MIN) C(MAX) \
    C(WEIGHTS) C(GRADIENT) C(FIRST_MOMENT) C(SECOND_MOMENT) C(STORED_WEIGHTS) C(EVERY_RANK) \
    C(PUTS_GRADIENTS) C(SPLITS_SEQUENCES) C(AVERAGES_SEQUENCES) C(KEEPS_PLACE) C(TAKES_SNAPSHOTS) C(MAX_EXPERTS) \
    C(AXIS_NONE) C(AXIS_DATA) C(AXIS_SEQUENCE) C(AXIS_EXPERT) C(AXIS_TENSOR) C(AXIS_PIPELINE) \
    C(OPTIMIZES_ON_DEVICE) C(UPDATE_DEFAULT) C(UPDATE_MUON) C(UPDATE_ADAMW) \
    C(FORWARD) C(BACKWARD_INPUTS) C(BACKWARD_WEIGHTS) C(BACKWARD) \
    C(OPTIMIZER_STATES) C(MASTER_WEIGHTS) C(MODEL_WEIGHTS) C(GRADIENTS) C(GRADIENT_BUFFERS)

#define TALLY(of) F(of.count) F(of.bytes) F(of.seconds)
#define TIERS(of) F(of.device) F(of.host) F(of.disk)
#define BACKLOG(of) F(actors.of.waits_for) F(actors.of.queued)

/* S(class, type, members). A member `size` comes first, and is filled in. */
#define STRUCTS(S) \
    S(WorldOptions, zc_world_options, F(size) F(rank) F(world_size) F(local_rank) F(local_size) F(address) F(port) \
      F(threads) F(timeout_s) F(op_timeout_s) F(device) F(monitor) F(job_key) F(call_names)) \
    S(WorldInfo, zc_world_info, F(size) F(rank) F(world_size) F(local_rank) F(local_size) F(address) F(port) F(threads) \
      F(join) F(is_new) F(first_size) F(briefing) F(briefing_bytes)) \
    S(TensorSpec, zc_tensor_spec, F(size) F(name) F(unit) F(group) F(dims) F(shape) F(frozen) F(resident) F(dtype) \
      F(has_dtype) F(axis) F(axis_dim) F(sections) F(partial_gradient) F(update) F(owner)) \
    S(Group, zc_group, F(size) F(axis) F(ranks) F(stride) F(index)) \
    S(OptimizerRun, zc_optimizer_run, F(size) F(count) F(weights) F(grads) F(state) F(group) F(updates) F(lr) \
      F(weight_decay) F(tensor) F(first) F(on_device) F(stream)) \
    S(OwnedTensor, zc_owned_tensor, F(size) F(tensor) F(group) F(dims) F(shape) F(count) F(weights) F(grad) F(on_host) \
      F(stream) F(updates) F(lr) F(weight_decay)) \
    S(EngineInfo, zc_engine_info, F(size) F(zero_stage) F(backend) F(config) F(dtype) F(grad_dtype) F(unit_count) \
      F(tensor_count) F(group_count) F(batch_size) F(micro_batch_size) F(accumulation_steps) F(reproducible) F(trains) \
      F(gathers) F(reductions) F(window_ends) F(steps) F(skipped_steps) F(samples) F(saves) F(pipe_stages) \
      F(pipe_stage) F(replicas) F(replica)) \
    S(Memory, zc_memory, F(size) F(parameters) F(gradients) F(optimizer) F(buffers) F(saved) F(on_host) F(on_disk) \
      F(activations)) \
    S(StepReport, zc_step_report, F(size) F(boundary) F(skipped) F(steps) F(skipped_steps) F(grad_norm) F(lr) \
      F(loss_scale) F(regroups)) \
    S(Recovery, zc_recovery, F(size) F(steps) F(repeated_steps) F(checkpoint) F(former_rank) F(has_left) F(must_stay) \
      F(note) F(note_bytes)) \
    S(RunCounts, zc_run_counts, F(size) F(run) F(last_save) F(last_save_ms) F(resumed_at_ms) F(steps) F(skipped_steps) \
      F(samples) F(saves) F(updates) F(micro_batches) F(loss_scale) F(overflow_credit) F(clean_steps) F(hopeless_skips)) \
    S(TensorCounts, zc_tensor_counts, F(size) F(updates) F(has_gradient)) \
    S(WholeTensor, zc_whole_tensor, F(size) F(tensor) F(dtype) F(values) F(count)) \
    S(LayerFacts, zc_layer_spec, F(size) F(type) F(seconds) F(input_bytes) F(kept_bytes) F(pipe_stage) F(recomputed)) \
    S(Activation, zc_activation, F(data) F(bytes) F(dims) F(shape) F(note)) \
    S(Pass, zc_pass, F(size) F(kind) F(layer) F(micro_batch) F(keeps) F(replays) F(splits) F(leaves)) \
    S(Figures, zc_figures, F(size) F(step) F(skipped_steps) F(samples) F(loss_scale_changes) F(loss) F(rank_loss) \
      F(grad_norm) F(lr) F(loss_scale) F(step_s) F(forward_s) F(backward_s) F(update_s) F(waiting_s) F(idle_share) \
      TALLY(gathers) TALLY(reductions) TALLY(updates) TALLY(swaps) F(zero_stage) F(pipe_stage) F(pipe_stages) \
      F(precision) F(offload_optimizer) F(offload_param) \
      TIERS(parameters) TIERS(gradients) TIERS(optimizer) TIERS(buffers) TIERS(activations) \
      F(shard_elements) F(saved_bytes) F(recomputed_layers) F(recompute_saved_bytes) \
      BACKLOG(param_owner) BACKLOG(grad_bucketer) BACKLOG(optimizer) BACKLOG(swapper) BACKLOG(pipeline_stage) \
      BACKLOG(sequencer) TALLY(group_collectives) F(tokens_s) F(mfu) F(left_s) F(device_used) F(device_total) \
      F(recoveries) F(useful_share)) \
    S(Attachment, zc_attachment, F(size) F(name) F(dtype) F(dims) F(shape) F(data) F(is_buffer) F(of_tensor)) \
    S(SaveOptions, zc_save_options, F(size) F(folder) F(tag) F(attachments) F(attachment_count) F(leaves_latest) \
      F(without_frozen)) \
    S(LoadOptions, zc_load_options, F(size) F(folder) F(tag) F(falls_back) F(lenient) F(without_optimizer) \
      F(without_schedule) F(without_counters)) \
    S(OffloadOptions, zc_offload_options, F(size) F(include) F(to_disk) F(pin_memory) F(non_blocking))

/* X(name, parameters) is zc_name, which returns a status. values.h says what Python passes for each type. */
#define CALLS(X) \
    X(world_leave, zc_world **) \
    X(world_check, const zc_world *) \
    X(world_describe, const zc_world *, zc_world_info *) \
    X(exchange_op_timeout, zc_world *, double *) \
    X(name_calls, zc_world *, const char *) \
    X(broadcast, zc_world *, void *, size_t, int) \
    X(all_reduce, zc_world *, void *, size_t, zc_dtype, zc_reduce_op) \
    X(collective_begin, zc_world *, const int *, int, void *) \
    X(collective_end, zc_world *, void *) \
    X(mesh_group, zc_world *, const zc_config *, zc_mesh_axis, zc_group *) \
    X(group_all_reduce, zc_world *, const zc_group *, void *, size_t, zc_dtype, zc_reduce_op, void *) \
    X(group_all_gather, zc_world *, const zc_group *, void *, size_t, void *) \
    X(group_all_to_all, zc_world *, const zc_group *, const void *, const size_t *, void *, const size_t *, void *) \
    X(config_load, const char *, zc_config **) \
    X(config_parse, const char *, zc_config **) \
    X(config_set, zc_config *, const char *, const char *) \
    X(config_suggest, zc_config *, const char *, const char *) \
    X(config_describe, const zc_config *, int, char *, size_t) \
    X(model_new, zc_model **) \
    X(model_add_unit, zc_model *, const char *, int *) \
    X(model_add_tensor, zc_model *, const zc_tensor_spec *, int *) \
    X(model_tie, zc_model *, const char *, int, int, int *) \
    X(model_add_group, zc_model *, double, double, int *) \
    X(model_average_in_update, zc_model *) \
    X(model_name_optimizer, zc_model *, const char *) \
    X(model_promise, zc_model *, unsigned) \
    X(model_describe_layer, zc_model *, int, const zc_layer_spec *) \
    X(engine_new, zc_world *, const zc_config *, const zc_model *, zc_engine **) \
    X(engine_destroy, zc_engine **) \
    X(engine_describe, const zc_engine *, zc_engine_info *) \
    X(engine_memory, const zc_engine *, zc_memory *) \
    X(engine_figures, const zc_engine *, zc_figures *) \
    X(tensor_describe, const zc_engine *, int, zc_tensor_spec *) \
    X(layer_describe, const zc_engine *, int, zc_layer_spec *) \
    X(grad_put, zc_engine *, int, const void *, zc_dtype, void *) \
    X(step, zc_engine *, zc_step_report *, void *) \
    X(visit_owned, zc_engine *, void *) \
    X(end_backward, zc_engine *, void *) \
    X(set_boundary, zc_engine *, int) \
    X(set_batch, zc_engine *, int64_t, int64_t) \
    X(zero_grads, zc_engine *, void *) \
    X(get_lr, const zc_engine *, int, double *) \
    X(set_lr, zc_engine *, int, double) \
    X(set_decays, zc_engine *, int, double, double, double) \
    X(tensor_read, zc_engine *, int, zc_tensor_part, float *, size_t) \
    X(tensor_write, zc_engine *, int, zc_tensor_part, const float *, size_t) \
    X(tensors_read, zc_engine *, zc_tensor_part, const zc_whole_tensor *, size_t, void *) \
    X(tensors_write, zc_engine *, zc_tensor_part, const zc_whole_tensor *, size_t, int, void *) \
    X(device_broadcast, zc_world *, void *, size_t, int, void *) \
    X(device_all_gather, zc_world *, void *, size_t, void *) \
    X(get_run_counts, const zc_engine *, zc_run_counts *) \
    X(set_run_counts, zc_engine *, const zc_run_counts *) \
    X(get_tensor_counts, const zc_engine *, int, zc_tensor_counts *) \
    X(set_tensor_counts, zc_engine *, int, const zc_tensor_counts *) \
    X(balance, const double *, int, int, int *) \
    X(pass_emit, zc_engine *, zc_activation *) \
    X(train_batch, zc_engine *, double *, zc_step_report *, void *) \
    X(eval_batch, zc_engine *, int, double *, void *) \
    X(report_loss, zc_engine *, double) \
    X(report_work, zc_engine *, double, double, int64_t) \
    X(report_expert_load, zc_engine *, const int64_t *, int) \
    X(save_checkpoint, zc_engine *, const zc_save_options *) \
    X(await_checkpoint, zc_engine *) \
    X(load_checkpoint, zc_engine *, const zc_load_options *, const char **) \
    X(loaded_attachment, const zc_engine *, size_t, zc_attachment *) \
    X(recover, zc_engine **, zc_recovery *) \
    X(set_briefing, zc_world *, const void *, size_t) \
    X(hand_over, zc_world *) \
    X(snapshot, zc_engine *, const void *, size_t) \
    X(offload_states, zc_engine *, const zc_offload_options *) \
    X(reload_states, zc_engine *, bool) \
    X(empty_partition_cache, zc_engine *)

/* Likewise for those that return nothing. */
#define VOID_CALLS(X) \
    X(world_abort, zc_world *, const char *) \
    X(config_destroy, zc_config **) \
    X(model_destroy, zc_model **)

/* Those that Python reaches through a function of the binding's own. */
#define INNER_CALLS(X) \
    X(version, ) X(last_error, ) X(world_join, ) X(model_set_optimizer, ) X(model_set_layers, ) X(backward_seed, ) \
    X(model_set_tensor_optimizer, ) X(acquire, ) X(weights, ) X(release, )

/* clang-format on */
