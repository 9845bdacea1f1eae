/* Cuts a model into units and buckets. */
#include <stdlib.h>

#include "base/numbers.h"
#include "plan/assignments.h"
#include "plan/memory.h"
#include "plan/placements.h"
#include "plan/reductions.h"

enum { LOWEST_MEMORY_LEVEL = 8 };

/* A bucket holds one class. A unit's trainable buckets come first, and follow each other. */
enum {
    CLASS_GATHERED = 1,
    CLASS_WHOLE = 2,
    CLASS_PER_DTYPE = 4,
    CLASS_PER_PLACEMENT = CLASS_PER_DTYPE * (ZC_F16 + 1),
    CLASS_FROZEN = CLASS_PER_PLACEMENT * ZC_MAX_PLACEMENTS,
    CLASS_COUNT = 2 * CLASS_FROZEN
};

/* The length of a name up to its first all-digit part: 3 for "h.7.attn". The whole name if it has none. */
static size_t block_prefix(const char *name) {
    for (size_t at = 0; name[at];) {
        size_t end = at + strcspn(name + at, "./");
        if (end > at && strspn(name + at, "0123456789") == end - at)
            return end;
        at = end + (name[end] != '\0');
    }
    return strlen(name);
}

static bool same_block(const char *a, const char *b) {
    size_t length = block_prefix(a);
    return length == block_prefix(b) && strncmp(a, b, length) == 0;
}

static zc_status join_units(zc_plan *plan) {
    const zc_model *model = plan->model;
    zc_unit_rule rule = model->layered ? ZC_UNITS_HOST : plan->settings->unit_rule;
    if (rule == ZC_UNITS_CUSTOM && !model->unit_policy)
        return ZC_FAIL(ZC_ERR_INPUT, "the unit policy is custom, but the caller gave no function; "
                                     "call zc_model_set_unit_policy, or set zerocast.unit_policy to host");
    size_t *sizes = calloc((size_t)model->unit_count, sizeof *sizes), joined = 0;
    if (!sizes)
        return ZC_NO_MEMORY();
    for (int i = 0; i < model->tensor_count; i++)
        sizes[model->tensors[i].spec.unit] += model->tensors[i].count;
    int answer = 0;
    for (int i = 0; i < model->unit_count; i++) {
        int previous = answer;
        if (rule == ZC_UNITS_CUSTOM)
            answer = model->unit_policy(model->unit_policy_context, i, model->unit_names[i], sizes[i]);
        bool joins = i > 0 && (rule == ZC_UNITS_NONE || (rule == ZC_UNITS_CUSTOM && answer == previous) ||
                               (rule == ZC_UNITS_SIZE && joined < (size_t)plan->settings->unit_min_elements) ||
                               (rule == ZC_UNITS_BLOCK && same_block(model->unit_names[i - 1], model->unit_names[i])));
        joined = sizes[i] + (joins ? joined : 0);
        plan->unit_count += !joins;
        plan->unit_of[i] = plan->unit_count - 1;
        plan->units[plan->unit_count - 1].joined = joins;
    }
    free(sizes);
    return ZC_OK;
}

/* A slice that no other rank has, such as a rank's experts, would be gathered only to be copied. */
static bool is_whole_anyway(const zc_plan *plan, int class) {
    const zc_placement *placement = &plan->placements[class % CLASS_FROZEN / CLASS_PER_PLACEMENT];
    return placement->owners.stride > 1 && placement->shard_group.size == 1 &&
           plan->settings->offload_param.tier == ZC_TIER_DEVICE;
}

static zc_status classify(zc_plan *plan, int *classes) {
    const zc_settings *settings = plan->settings;
    const zc_tensor *tensors = plan->model->tensors;
    for (int i = 0, placement; i < plan->model->tensor_count; i++) {
        ZC_TRY(zc_plan_find_placement(plan, &tensors[i].spec, &placement));
        classes[i] = (tensors[i].spec.frozen || !plan->trains ? CLASS_FROZEN : 0) + CLASS_PER_PLACEMENT * placement +
                     CLASS_PER_DTYPE * (int)(tensors[i].spec.has_dtype ? tensors[i].spec.dtype : settings->dtype);
        if (classes[i] < CLASS_FROZEN &&
            (plan->model->tensor_optimizer || zc_plan_update_of(plan, i) == ZC_UPDATE_MUON))
            classes[i] |= CLASS_WHOLE;
    }
    size_t persistent = 0;
    for (int i = 0; settings->zero_stage == 3 && !plan->common_weights && i < plan->model->tensor_count; i++) {
        if (tensors[i].original != i)
            classes[i] = classes[tensors[i].original];
        else if (is_whole_anyway(plan, classes[i]))
            continue;
        else if (tensors[i].count <= (size_t)settings->persist_limit &&
                 persistent + tensors[i].count <= (size_t)settings->persist_total_limit)
            persistent += tensors[i].count;
        else
            classes[i] |= CLASS_GATHERED;
    }
    return ZC_OK;
}

static size_t sort_key(const zc_plan *plan, const int *classes, int tensor) {
    return (size_t)plan->unit_of[plan->model->tensors[tensor].spec.unit] * CLASS_COUNT + (size_t)classes[tensor];
}

static int compare_keys(const void *a, const void *b) {
    return (*(const uint64_t *)a > *(const uint64_t *)b) - (*(const uint64_t *)a < *(const uint64_t *)b);
}

/* By unit and class, and in the caller's order otherwise. */
static zc_status order_members(zc_plan *plan, const int *classes) {
    size_t count = (unsigned)plan->model->tensor_count;
    uint64_t *keys = calloc(count, sizeof *keys);
    if (!keys)
        return ZC_NO_MEMORY();
    for (size_t i = 0; i < count; i++)
        keys[i] = sort_key(plan, classes, (int)i) * ZC_MAX_TENSORS + i;
    qsort(keys, count, sizeof *keys, compare_keys);
    for (size_t i = 0; i < count; i++)
        plan->members[i] = (int)(keys[i] % ZC_MAX_TENSORS);
    free(keys);
    return ZC_OK;
}

/* A tied tensor has a bucket to itself, so that all its uses are sharded alike. So has one that is cut by rows. */
static bool stands_alone(const zc_model *model, int tensor) {
    return zc_tensor_is_tied(model, tensor) || model->tensors[tensor].spec.split != ZC_SPLIT_FLAT;
}

static void fill_buckets(zc_plan *plan, const int *classes, size_t limit) {
    const zc_model *model = plan->model;
    zc_bucket *bucket = NULL;
    for (int i = 0; i < model->tensor_count; i++) {
        int tensor = plan->members[i], before = plan->members[i ? i - 1 : 0];
        size_t padded = zc_round_up(model->tensors[tensor].count, ZC_BLOCK);
        if (!bucket || sort_key(plan, classes, tensor) != sort_key(plan, classes, before) ||
            bucket->count + padded > limit || stands_alone(model, tensor) || stands_alone(model, before)) {
            bucket = &plan->buckets[plan->bucket_count];
            *bucket = (zc_bucket){.placement = &plan->placements[classes[tensor] % CLASS_FROZEN / CLASS_PER_PLACEMENT],
                                  .unit = plan->unit_of[model->tensors[tensor].spec.unit],
                                  .first_member = i,
                                  .pipe_stage = zc_pipeline_stage(&plan->pipeline, model->tensors[tensor].spec.unit),
                                  .trainable = classes[tensor] < CLASS_FROZEN,
                                  .goes_whole = classes[tensor] & CLASS_WHOLE,
                                  .resident = !(classes[tensor] & CLASS_GATHERED),
                                  .dtype = (zc_dtype)(classes[tensor] % CLASS_PER_PLACEMENT / CLASS_PER_DTYPE)};
            /* Muon keeps only the momentum. */
            bucket->states = bucket->trainable ? plan->states - (bucket->goes_whole && zc_plan_has_muon(plan)) : 0;
            zc_unit *unit = &plan->units[bucket->unit];
            if (unit->bucket_count++ == 0)
                unit->first_bucket = plan->bucket_count;
            plan->bucket_count++;
        }
        plan->places[tensor] = (zc_place){plan->bucket_count - 1, bucket->count};
        bucket->count += padded;
        bucket->member_count++;
    }
}

/* An owner's part is a multiple of this. */
static size_t grain_of(const zc_tensor *tensor) {
    bool has_rows = tensor->spec.split == ZC_SPLIT_ROWS && tensor->spec.dims && tensor->count;
    size_t row = has_rows ? tensor->count / (size_t)tensor->spec.shape[0] : 1, grain = row;
    while (grain % ZC_BLOCK)
        grain *= 2;
    return grain;
}

static void shard_buckets(zc_plan *plan) {
    for (int i = 0; i < plan->bucket_count; i++) {
        zc_bucket *bucket = &plan->buckets[i];
        const zc_tensor *first = &plan->model->tensors[plan->members[bucket->first_member]];
        size_t owners = (size_t)bucket->placement->owners.size;
        bucket->count = zc_round_up(zc_max(bucket->count, 1), owners * grain_of(first));
        bucket->shard = bucket->count / (size_t)bucket->placement->shard_group.size;
        bucket->owned = bucket->count / owners;
        bucket->original = plan->places[first->original].bucket;
        zc_unit *unit = &plan->units[bucket->unit];
        plan->most_buckets = unit->bucket_count > plan->most_buckets ? unit->bucket_count : plan->most_buckets;
        if (!bucket->resident) {
            bucket->gathered_at = unit->gathered;
            unit->gathered += zc_plan_pool_elements(plan, bucket);
        }
    }
}

static zc_status lay_out(zc_plan *plan) {
    size_t tensors = (size_t)plan->model->tensor_count, units = (size_t)plan->model->unit_count;
    plan->units = calloc(units, sizeof *plan->units);
    plan->unit_of = calloc(units, sizeof *plan->unit_of);
    plan->buckets = calloc(tensors, sizeof *plan->buckets);
    plan->places = calloc(tensors, sizeof *plan->places);
    plan->members = calloc(tensors, sizeof *plan->members);
    if (!plan->units || !plan->unit_of || !plan->buckets || !plan->places || !plan->members)
        return ZC_NO_MEMORY();
    ZC_TRY(zc_pipeline_split(plan->settings, plan->model, &plan->pipeline));
    plan->pipeline.offloads_inputs = plan->on_gpu && plan->settings->recompute.offloads;
    ZC_TRY(join_units(plan));
    int *classes = calloc(tensors, sizeof *classes);
    if (!classes)
        return ZC_NO_MEMORY();
    zc_status status = classify(plan, classes);
    zc_reduction_sizes sizes;
    status = status == ZC_OK ? order_members(plan, classes) : status;
    status = status == ZC_OK ? zc_plan_size_reductions(plan, &sizes) : status;
    if (status == ZC_OK) {
        fill_buckets(plan, classes, zc_min((size_t)plan->settings->bucket_limit, sizes.largest));
        shard_buckets(plan);
        status = zc_plan_list_reductions(plan, sizes);
    }
    free(classes);
    return status == ZC_OK ? zc_plan_assign(plan) : status;
}

int zc_optimizer_states(const zc_optimizer_settings *optimizer) {
    switch (optimizer->kind) {
    case ZC_OPT_NONE:
    case ZC_OPT_CUSTOM:
        return 0;
    case ZC_OPT_SGD:
        return optimizer->momentum != 0;
    case ZC_OPT_ADAGRAD:
    case ZC_OPT_LION:
        return 1;
    default:
        return 2;
    }
}

/* Of the groups that gather units, the one that gathers most, if it is within a node. */
static zc_axis window_group_of(const zc_plan *plan) {
    size_t gathered[ZC_MAX_PLACEMENTS] = {0};
    const zc_placement *usual = &plan->placements[0];
    for (const zc_bucket *bucket = plan->buckets; bucket < plan->buckets + plan->bucket_count; bucket++) {
        size_t *its = &gathered[bucket->placement - plan->placements];
        *its += bucket->resident ? 0 : bucket->count;
        usual = *its > gathered[usual - plan->placements] ? bucket->placement : usual;
    }
    zc_axis group = usual->hpz_group.size ? usual->hpz_group : usual->shard_group;
    bool is_wanted = plan->settings->window_rule != ZC_WINDOW_NEVER && plan->settings->zero_stage == 3;
    return is_wanted && group.size > 1 && zc_axis_fits_a_node(group, plan->node_size) ? group : (zc_axis){0};
}

static zc_status plan_with(const zc_settings *settings, const zc_model *model, zc_site site, int memory_level,
                           zc_plan **out) {
    zc_plan *plan = malloc(sizeof *plan);
    if (!plan)
        return ZC_NO_MEMORY();
    int node_size = site.node_size ? site.node_size : site.ranks;
    *plan = (zc_plan){.settings = settings,
                      .model = model,
                      .stage_ranks = site.ranks / (int)settings->pipe_stages,
                      .replicas = zc_mesh_axis_of(settings, site.ranks, ZC_AXIS_DATA).size,
                      .node_size = node_size,
                      .placement_count = 1,
                      .memory_level = memory_level,
                      .one_memory = site.one_memory,
                      .on_gpu = site.on_gpu,
                      .trains = settings->optimizer.kind != ZC_OPT_NONE,
                      .states = settings->optimizer.kind == ZC_OPT_CUSTOM ? model->optimizer_states
                                                                          : zc_optimizer_states(&settings->optimizer)};
    zc_placement usual = zc_placement_for(plan, 1, 0);
    plan->placements[0] = usual;
    plan->common_weights = site.one_memory && zc_axis_fits_a_node(usual.shard_group, node_size) &&
                           settings->shortcuts && !settings->lossy.weights && !settings->lossy.frozen_weights &&
                           settings->zero_stage > 0 && settings->offload_param.tier != ZC_TIER_DISK;
    plan->own_buffers = settings->zero_stage == 1 && plan->stage_ranks > 1 && !usual.first_group.size;
    zc_status status = zc_plan_check_axes(plan);
    status = status == ZC_OK ? lay_out(plan) : status;
    if (status != ZC_OK)
        zc_plan_destroy(&plan);
    else if (site.has_windows)
        plan->window_group = window_group_of(plan);
    *out = plan;
    return status;
}

static uint64_t bytes_on_stage(zc_plan *plan, int stage) {
    zc_plan_size_arenas(plan, stage);
    return zc_plan_footprint(plan).by_tier[ZC_TIER_DEVICE];
}

/* `bytes` has room for three figures for each stage. */
static zc_status choose_stage(zc_plan *plan, zc_site site, uint64_t room, uint64_t *bytes, bool *fits) {
    int stages = plan->pipeline.stages, fullest = 0;
    uint64_t *rooms = bytes + stages, *peaks = rooms + stages;
    for (int stage = 0; stage < stages; stage++) {
        bytes[stage] = bytes_on_stage(plan, stage);
        rooms[stage] = room - zc_min(room, bytes[stage]);
    }
    ZC_TRY(zc_pipeline_choose_recomputed(&plan->pipeline, plan->settings, plan->model, rooms));
    if (plan->model->layered)
        ZC_TRY(zc_pipeline_measure(&plan->pipeline, (int)plan->settings->accumulation, plan->trains, peaks));
    for (int stage = 0; stage < stages; stage++)
        fullest = bytes[stage] + peaks[stage] > bytes[fullest] + peaks[fullest] ? stage : fullest;
    *fits = bytes[fullest] + peaks[fullest] <= room;
    zc_plan_size_arenas(plan, site.rank < 0 ? fullest : site.rank / plan->stage_ranks);
    plan->activations = peaks[plan->pipe_stage];
    return ZC_OK;
}

zc_status zc_plan_new(const zc_settings *settings, const zc_model *model, zc_site site, zc_plan **plan) {
    if (model->tensor_count == 0)
        return ZC_FAIL(ZC_ERR_INPUT, "the model has no tensors");
    uint64_t room = zc_min(site.room ? site.room : UINT64_MAX,
                           settings->memory_limit ? (uint64_t)settings->memory_limit : UINT64_MAX);
    for (int memory_level = 0;; memory_level++) {
        bool fits = false;
        ZC_TRY(plan_with(settings, model, site, memory_level, plan));
        uint64_t *bytes = calloc(3 * (size_t)settings->pipe_stages, sizeof *bytes);
        zc_status status = bytes ? choose_stage(*plan, site, room, bytes, &fits) : ZC_NO_MEMORY();
        free(bytes);
        if (status == ZC_OK && (fits || memory_level == LOWEST_MEMORY_LEVEL))
            return ZC_OK;
        zc_plan_destroy(plan);
        ZC_TRY(status);
    }
}

void zc_plan_destroy(zc_plan **handle) {
    zc_plan *plan = *handle;
    if (!plan)
        return;
    free(plan->pipeline.layers);
    free(plan->units);
    free(plan->unit_of);
    free(plan->buckets);
    free(plan->reductions);
    free(plan->places);
    free(plan->members);
    zc_assignments_free(&plan->assignments);
    free(plan);
    *handle = NULL;
}

uint64_t zc_plan_hash(const zc_plan *plan) {
    uint64_t hash = plan->assignments.count ? (uint64_t)plan->memory_level : 0; /* which decides the rounds */
    for (int i = 0; i < plan->bucket_count; i++)
        hash = zc_mix(zc_mix(hash, plan->buckets[i].count), (uint64_t)plan->buckets[i].unit);
    for (const zc_pipe_layer *layer = plan->pipeline.layers; layer < plan->pipeline.layers + plan->pipeline.layer_count;
         layer++)
        hash = zc_mix(zc_mix(hash, (uint64_t)layer->part), (uint64_t)layer->run_start);
    return hash;
}
