/* Whole tensors: finding and describing them, and reading and writing one in host memory. After one vote, which ends
 * all work in flight, each owner copies its slice, and sends it to whoever else needs it. It is the plain twin of
 * engine/whole. */
#include "engine/tensors.h"

#include <stdlib.h>

#include "actors/swapper/swapper.h"
#include "engine/engine.h"
#include "plan/assignments.h"

typedef struct tensor_access {
    int tensor;
    zc_tensor_part part;
    bool writes;
    void *values;
    zc_dtype dtype;
    bool is_models_own; /* the weights as the model has them, and not their master copy */
} tensor_access;

zc_status zc_tensor_describe(const zc_engine *engine, int tensor, zc_tensor_spec *spec) {
    ZC_NEED(engine);
    ZC_NEED(spec);
    const zc_core *core = &engine->core;
    ZC_TRY(zc_core_check_tensor(core, tensor));
    const zc_bucket *bucket = zc_plan_bucket_of(core->plan, tensor);
    zc_tensor_spec ours = core->model->tensors[tensor].spec;
    ours.resident = bucket->resident && bucket->pipe_stage == core->plan->pipe_stage;
    ours.dtype = bucket->dtype;
    ours.update = zc_plan_update_of(core->plan, tensor);
    ours.owner = core->plan->assignments.owners[core->model->tensors[tensor].original];
    ours.shard_group_size = bucket->placement->shard_group.size;
    return zc_struct_write(spec, &ours, sizeof *spec, "zc_tensor_spec");
}

zc_status zc_tensor_find(const zc_engine *engine, const char *name, int *tensor) {
    ZC_NEED(engine);
    ZC_NEED(name);
    ZC_NEED(tensor);
    *tensor = zc_model_find(engine->core.model, name);
    return *tensor < 0 ? ZC_FAIL(ZC_ERR_INPUT, "the model has no tensor named %.512s", name) : ZC_OK;
}

/* ---- Slices ---- */

static bool is_here(const zc_core *core, int tensor) {
    return zc_plan_bucket_of(core->plan, tensor)->pipe_stage == core->plan->pipe_stage;
}

/* `values` holds only the slice. Writing master weights writes the model's too. */
static zc_status copy_slice(const zc_core *core, int tensor, zc_part part, zc_slice slice, void *values, zc_dtype dtype,
                            bool is_inward) {
    zc_copy copies[2] = {{core->plan->places[tensor].bucket, part, slice.at, slice.count, values, dtype}};
    copies[1] = copies[0];
    copies[1].part = ZC_PART_WEIGHTS;
    if (!slice.count || !is_here(core, tensor))
        return ZC_OK;
    return zc_ask(core->world, ZC_MESSAGE(COPY, zc_core_address(core, ZC_SWAPPER), copies,
                                          1 + (is_inward && part == ZC_PART_MASTERS), is_inward));
}

typedef zc_slice (*slicer)(const zc_plan *plan, int tensor, int rank);

/* Each member of a group sends its part to `audience`, which has them all. `values` begins with the tensor's element
 * `first`. */
static zc_status spread(const zc_core *core, int tensor, zc_axis group, slicer slice_of, void *values, size_t first,
                        zc_dtype dtype, zc_axis audience) {
    int twin = zc_twin_on(&core->context, zc_plan_bucket_of(core->plan, tensor)->pipe_stage);
    zc_collective *broadcasts = calloc((size_t)group.size, sizeof *broadcasts);
    size_t count = 0;
    if (!broadcasts)
        return ZC_NO_MEMORY();
    for (int member = 0; audience.size > 1 && member < group.size; member++) {
        int rank = zc_axis_member(group, twin, member);
        zc_slice slice = slice_of(core->plan, tensor, rank);
        if (!slice.count)
            continue;
        broadcasts[count] = zc_broadcast_of(zc_element(values, dtype, slice.first - first),
                                            slice.count * zc_dtype_size(dtype), zc_axis_index(audience, rank));
        broadcasts[count++].group =
            audience.size == core->context.comm->size ? (zc_ranks){0} : zc_group_on(&core->context, audience);
    }
    zc_status status =
        count ? zc_run_request(core->world, (zc_request){.comm = core->context.comm, broadcasts, count}) : ZC_OK;
    free(broadcasts);
    return status;
}

static zc_status read_whole(const zc_core *core, int tensor, zc_part part, void *values, zc_dtype dtype) {
    zc_slice own = zc_plan_owned_slice(core->plan, tensor, core->context.rank);
    ZC_TRY(copy_slice(core, tensor, part, own, zc_element(values, dtype, own.first), dtype, false));
    const zc_placement *placement = zc_plan_bucket_of(core->plan, tensor)->placement;
    return spread(core, tensor, placement->owners, zc_plan_owned_slice, values, 0, dtype,
                  zc_plan_slice_group(core->plan, placement));
}

/* Copies take the owners' values too, so they agree even if the callers' do not. `values` holds this rank's shard. */
static zc_status write_shard(const zc_core *core, int tensor, zc_part part, const void *values, zc_dtype dtype) {
    const zc_bucket *bucket = zc_plan_bucket_of(core->plan, tensor);
    zc_slice slice = zc_plan_shard_slice(core->plan, tensor, core->context.rank);
    if (bucket->placement->replica_group.size == 1 || !slice.count)
        return copy_slice(core, tensor, part, slice, (void *)values, dtype, true);
    void *agreed = malloc(slice.count * zc_dtype_size(dtype));
    if (!agreed)
        return ZC_NO_MEMORY();
    memcpy(agreed, values, slice.count * zc_dtype_size(dtype));
    zc_status status = spread(core, tensor, bucket->placement->replica_group, zc_plan_owned_slice, agreed, slice.first,
                              dtype, bucket->placement->replica_group);
    status = status == ZC_OK ? copy_slice(core, tensor, part, slice, agreed, dtype, true) : status;
    free(agreed);
    return status;
}

/* ---- Weights and state ---- */

/* An edit replaces a master weight only where it differs from that weight's cast. */
static zc_status merge_into_masters(const zc_core *core, const tensor_access *edit) {
    zc_slice slice = zc_plan_shard_slice(core->plan, edit->tensor, core->context.rank);
    const uint16_t *edited = zc_element(edit->values, edit->dtype, slice.first);
    float *masters = calloc(slice.count + 1, sizeof *masters);
    zc_status status =
        masters ? copy_slice(core, edit->tensor, ZC_PART_MASTERS, slice, masters, ZC_F32, false) : ZC_NO_MEMORY();
    for (size_t i = 0; status == ZC_OK && i < slice.count; i++)
        if (edited[i] != (edit->dtype == ZC_BF16 ? zc_bf16_narrow(masters[i]) : zc_f16_narrow(masters[i])))
            masters[i] = zc_load(edited, edit->dtype, i);
    status = status == ZC_OK ? write_shard(core, edit->tensor, ZC_PART_MASTERS, masters, ZC_F32) : status;
    free(masters);
    return status;
}

static zc_status write_here(const zc_core *core, const tensor_access *its, zc_part part) {
    const zc_bucket *bucket = zc_plan_bucket_of(core->plan, its->tensor);
    size_t first = zc_plan_shard_slice(core->plan, its->tensor, core->context.rank).first;
    ZC_TRY(part == ZC_PART_MASTERS && its->dtype != ZC_F32
               ? merge_into_masters(core, its)
               : write_shard(core, its->tensor, part, zc_element(its->values, its->dtype, first), its->dtype));
    if (its->part != ZC_WEIGHTS || !bucket->resident || core->plan->common_weights)
        return ZC_OK;
    void *whole = zc_element(zc_part_start(&core->context, bucket, ZC_PART_WEIGHTS), bucket->dtype,
                             core->plan->places[its->tensor].at);
    return spread(core, its->tensor, bucket->placement->shard_group, zc_plan_shard_slice, whole, 0, bucket->dtype,
                  bucket->placement->shard_group);
}

static zc_status serve_state(zc_engine *engine, const tensor_access *its) {
    const zc_core *core = &engine->core;
    bool reads_models_own = !its->writes && (its->is_models_own || core->offloaded & ZC_MASTER_WEIGHTS);
    zc_part part = its->part != ZC_WEIGHTS ? (zc_part)(ZC_PART_STATE0 + its->part - ZC_FIRST_MOMENT)
                   : reads_models_own      ? ZC_PART_WEIGHTS
                                           : zc_master_part(zc_plan_bucket_of(core->plan, its->tensor));
    if (!its->writes)
        return read_whole(core, its->tensor, part, its->values, its->dtype);
    if (is_here(core, its->tensor))
        ZC_TRY(write_here(core, its, part));
    return its->part == ZC_WEIGHTS ? zc_units_publish(&engine->units, ZC_CHANGED_ONE, its->tensor) : ZC_OK;
}

/* ---- Gradients ---- */

static zc_status tell_bucketer(const zc_core *core, zc_message *message) {
    message->to = zc_core_address(core, ZC_GRAD_BUCKETER);
    ZC_TRY(zc_tell(core->world, message));
    return zc_run_request(core->world, (zc_request){.drains = true});
}

static zc_status access_sums(const zc_core *core, int tensor, float *values, bool writes) {
    int bucket = core->plan->places[tensor].bucket;
    zc_slice own = zc_plan_owned_slice(core->plan, tensor, core->context.rank);
    ZC_TRY(tell_bucketer(core, ZC_MESSAGE(OPEN_SUMS, 0, bucket)));
    if (!writes)
        return read_whole(core, tensor, ZC_PART_SUMS, values, ZC_F32);
    ZC_TRY(copy_slice(core, tensor, ZC_PART_SUMS, own, values + own.first, ZC_F32, true));
    return tell_bucketer(core, ZC_MESSAGE(MEASURE_SUMS, 0, bucket));
}

/* A reproducible engine keeps the sums of a tied tensor's uses apart until the step. Reading adds them to the total,
 * and writing clears them. `room` is zero at first. */
static zc_status visit_tied_uses(const zc_core *core, const tensor_access *total, float *room) {
    const zc_tensor *tensors = core->model->tensors;
    for (int use = total->tensor + 1;
         core->settings.reproducible && tensors[total->tensor].has_ties && use < core->model->tensor_count; use++) {
        if (tensors[use].original != total->tensor)
            continue;
        ZC_TRY(access_sums(core, use, room, total->writes));
        for (size_t i = 0; !total->writes && i < tensors[use].count; i++)
            ((float *)total->values)[i] += room[i];
    }
    return ZC_OK;
}

static zc_status serve_gradient(zc_engine *engine, const tensor_access *its, float *room) {
    const zc_core *core = &engine->core;
    double scale = zc_engine_gradient_scale(engine);
    float *in = its->values, *out = its->writes ? room : in;
    if (!its->writes)
        ZC_TRY(access_sums(core, its->tensor, in, false));
    ZC_TRY(visit_tied_uses(core, its, room));
    for (size_t i = 0; i < core->model->tensors[its->tensor].count; i++)
        out[i] = (float)(its->writes ? in[i] * scale : in[i] / scale);
    engine->gradients.has_gradient[its->tensor] |= its->writes;
    return its->writes ? access_sums(core, its->tensor, out, true) : ZC_OK;
}

/* ---- The calls ---- */

zc_status zc_check_tensor_part(const zc_core *core, int index, zc_tensor_part part, size_t count) {
    ZC_TRY(zc_core_check_tensor(core, index));
    const zc_tensor *tensor = &core->model->tensors[index];
    if (count != tensor->count)
        return ZC_FAIL(ZC_ERR_INPUT, "%s has %zu elements, not %zu", tensor->spec.name, tensor->count, count);
    if ((unsigned)part >= ZC_FIRST_MOMENT + ZC_MAX_STATES)
        return ZC_FAIL(ZC_ERR_INPUT, "%s does not take part %d of a tensor", core->world->call, part);
    if (part == ZC_WEIGHTS)
        return ZC_OK;
    ZC_TRY(zc_core_check_trains(core));
    if (part == ZC_GRADIENT && core->plan->pipeline.stages > 1)
        return ZC_FAIL(ZC_ERR_USAGE, "a pipeline has no gradients between its batches");
    if (tensor->spec.frozen)
        return ZC_FAIL(ZC_ERR_USAGE, "%s is frozen, so it has weights only", tensor->spec.name);
    if ((int)part - ZC_FIRST_MOMENT >= core->plan->states)
        return ZC_FAIL(ZC_ERR_USAGE, "this optimizer keeps %d values per weight, so %s has no such moment",
                       core->plan->states, tensor->spec.name);
    return ZC_OK;
}

static zc_status serve(zc_engine *engine, tensor_access its, size_t count) {
    zc_core *core = &engine->core;
    ZC_TRY(zc_check_tensor_part(core, its.tensor, its.part, count));
    ZC_TRY(zc_core_check_present(core, its.part == ZC_WEIGHTS && !its.writes ? ZC_MODEL_WEIGHTS : ZC_ALL_STATES));
    its.tensor = core->model->tensors[its.tensor].original;
    its.dtype = its.is_models_own ? zc_plan_bucket_of(core->plan, its.tensor)->dtype : ZC_F32;
    const uint64_t facts[] = {(uint64_t)core->context.engine, (uint64_t)its.tensor, its.part, its.writes, its.dtype};
    uint64_t signature = 0;
    for (size_t i = 0; i < ZC_COUNT_OF(facts); i++)
        signature = zc_mix(signature, facts[i]);
    if (its.part != ZC_GRADIENT) {
        ZC_TRY(its.writes ? zc_units_check_released(&engine->units) : ZC_OK);
        ZC_TRY(its.writes ? zc_call_together_idle(core->world, ZC_TASK_WRITE, signature)
                          : zc_call_together(core->world, ZC_TASK_READ, signature, (zc_request){.drains = true}));
        if (its.writes)
            zc_snapshots_note_write(&engine->snapshots, zc_plan_bucket_of(core->plan, its.tensor));
        return serve_state(engine, &its);
    }
    ZC_TRY(zc_gradients_end_pass(&engine->gradients, zc_engine_window_ends(engine)));
    ZC_TRY(zc_gradients_flush(&engine->gradients));
    ZC_TRY(zc_call_together(core->world, ZC_TASK_GRADIENT, signature, (zc_request){0}));
    float *room = calloc(count + 1, sizeof *room);
    zc_status status = room ? serve_gradient(engine, &its, room) : ZC_NO_MEMORY();
    free(room);
    return status;
}

zc_status zc_tensor_read(zc_engine *engine, int tensor, zc_tensor_part part, float *values, size_t count) {
    ZC_NEED(engine);
    ZC_NEED(values);
    ZC_RETURN_CALL(engine->core.world, serve(engine, (tensor_access){tensor, part, false, values}, count));
}

zc_status zc_tensor_write(zc_engine *engine, int tensor, zc_tensor_part part, const float *values, size_t count) {
    ZC_NEED(engine);
    ZC_NEED(values);
    ZC_RETURN_CALL(engine->core.world, serve(engine, (tensor_access){tensor, part, true, (float *)values}, count));
}

zc_status zc_weights_read(zc_engine *engine, int tensor, void *values, size_t count) {
    ZC_NEED(engine);
    ZC_NEED(values);
    ZC_RETURN_CALL(engine->core.world,
                   serve(engine, (tensor_access){tensor, ZC_WEIGHTS, false, values, .is_models_own = true}, count));
}

zc_status zc_weights_edit(zc_engine *engine, int tensor, const void *values, size_t count) {
    ZC_NEED(engine);
    ZC_NEED(values);
    ZC_RETURN_CALL(
        engine->core.world,
        serve(engine, (tensor_access){tensor, ZC_WEIGHTS, true, (void *)values, .is_models_own = true}, count));
}
