/* Cuts a model into units and buckets. */
#include <stdlib.h>

#include "base/numbers.h"
#include "plan/memory.h"

/* Elements. Larger buckets only delay the first reduction and cost buffer memory. */
enum { LARGEST_USEFUL_BUCKET = 4 << 20 };
enum { MOST_THRIFT = 8 };

/* A bucket holds one class. Backward meets the classes roughly from last to first. */
enum { CLASS_FROZEN = 1, CLASS_GATHERED = 2, CLASS_PER_DTYPE = 4, CLASS_COUNT = CLASS_PER_DTYPE * (ZC_F16 + 1) };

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
        return ZC_FAIL(ZC_ERR_INPUT, "the unit policy is custom, but the host gave no function; "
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

static void classify(const zc_plan *plan, int *classes) {
    const zc_settings *settings = plan->settings;
    size_t persistent = 0;
    for (int i = 0; i < plan->model->tensor_count; i++) {
        const zc_tensor *tensor = &plan->model->tensors[i];
        if (tensor->original != i) {
            classes[i] = classes[tensor->original];
            continue;
        }
        classes[i] = tensor->spec.frozen || !plan->trains ? CLASS_FROZEN : 0;
        classes[i] += CLASS_PER_DTYPE * (int)(tensor->spec.has_dtype ? tensor->spec.dtype : settings->dtype);
        if (settings->zero_stage < 3 || plan->common_weights)
            continue;
        if (tensor->count <= (size_t)settings->persist_limit &&
            persistent + tensor->count <= (size_t)settings->persist_total_limit)
            persistent += tensor->count;
        else
            classes[i] |= CLASS_GATHERED;
    }
}

static size_t sort_key(const zc_plan *plan, const int *classes, int tensor) {
    return (size_t)plan->unit_of[plan->model->tensors[tensor].spec.unit] * CLASS_COUNT + (size_t)classes[tensor];
}

/* A counting sort, by unit and class, that keeps the host's order otherwise. */
static zc_status order_members(zc_plan *plan, const int *classes) {
    size_t keys = (size_t)plan->unit_count * CLASS_COUNT;
    int *starts = calloc(keys + 1, sizeof *starts);
    if (!starts)
        return ZC_NO_MEMORY();
    for (int i = 0; i < plan->model->tensor_count; i++)
        starts[sort_key(plan, classes, i) + 1]++;
    for (size_t key = 0; key < keys; key++)
        starts[key + 1] += starts[key];
    for (int i = 0; i < plan->model->tensor_count; i++)
        plan->members[starts[sort_key(plan, classes, i)]++] = i;
    free(starts);
    return ZC_OK;
}

/* A tied tensor has a bucket to itself, so that all its uses are sharded alike. */
static bool stands_alone(const zc_model *model, int tensor) {
    return model->tensors[tensor].has_ties || model->tensors[tensor].original != tensor;
}

static void fill_buckets(zc_plan *plan, const int *classes) {
    const zc_model *model = plan->model;
    size_t limit = zc_min((size_t)plan->settings->bucket_limit, zc_plan_thrifty(plan, LARGEST_USEFUL_BUCKET));
    zc_bucket *bucket = NULL;
    for (int i = 0; i < model->tensor_count; i++) {
        int tensor = plan->members[i], before = plan->members[i ? i - 1 : 0];
        size_t padded = zc_round_up(model->tensors[tensor].count, ZC_BLOCK);
        if (!bucket || sort_key(plan, classes, tensor) != sort_key(plan, classes, before) ||
            bucket->count + padded > limit || stands_alone(model, tensor) || stands_alone(model, before)) {
            bucket = &plan->buckets[plan->bucket_count];
            *bucket = (zc_bucket){.unit = plan->unit_of[model->tensors[tensor].spec.unit],
                                  .first_member = i,
                                  .pipe_stage = zc_pipeline_stage(&plan->pipeline, model->tensors[tensor].spec.unit),
                                  .trainable = !(classes[tensor] & CLASS_FROZEN),
                                  .resident = !(classes[tensor] & CLASS_GATHERED),
                                  .dtype = (zc_dtype)(classes[tensor] / CLASS_PER_DTYPE)};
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

static void shard_buckets(zc_plan *plan) {
    for (int i = 0; i < plan->bucket_count; i++) {
        zc_bucket *bucket = &plan->buckets[i];
        bucket->count = zc_round_up(zc_max(bucket->count, 1), (size_t)plan->ranks * ZC_BLOCK);
        bucket->shard = bucket->count / (size_t)plan->ranks;
        int first_tensor = plan->members[bucket->first_member];
        bucket->original = plan->places[plan->model->tensors[first_tensor].original].bucket;
        bool apart = plan->settings->reproducible || plan->buckets[bucket->original].pipe_stage != bucket->pipe_stage;
        bucket->summed_in = apart ? i : bucket->original;
        if (!bucket->resident) {
            bucket->gathered_at = plan->units[bucket->unit].gathered;
            plan->units[bucket->unit].gathered += zc_plan_pool_elements(plan, bucket);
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
    classify(plan, classes);
    zc_status status = order_members(plan, classes);
    if (status == ZC_OK) {
        fill_buckets(plan, classes);
        shard_buckets(plan);
    }
    free(classes);
    return status;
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

static zc_status plan_with(const zc_settings *settings, const zc_model *model, zc_site site, int thrift,
                           zc_plan **out) {
    zc_plan *plan = malloc(sizeof *plan);
    if (!plan)
        return ZC_NO_MEMORY();
    int replicas = site.ranks / (int)settings->pipe_stages;
    int ranks = settings->zero_stage == 3 && settings->mics_size > 0 && replicas % settings->mics_size == 0
                    ? (int)settings->mics_size
                    : replicas;
    int node_size = site.node_size ? site.node_size : site.ranks;
    bool keeps_whole_gradients = (settings->zero_stage < 2 || settings->holds_gradients) && replicas > 1;
    *plan = (zc_plan){.settings = settings,
                      .model = model,
                      .replicas = replicas,
                      .ranks = ranks,
                      .node_size = node_size,
                      .thrift = thrift,
                      .one_memory = site.one_memory,
                      .on_gpu = site.on_gpu,
                      .trains = settings->optimizer.kind != ZC_OPT_NONE,
                      .common_weights = site.one_memory && node_size % ranks == 0 && settings->shortcuts &&
                                        !settings->lossy.weights && !settings->lossy.frozen_weights &&
                                        settings->zero_stage > 0 && settings->offload_param.tier != ZC_TIER_DISK,
                      .local_sums = keeps_whole_gradients && settings->accumulation > 1 && !settings->reproducible,
                      .states = settings->optimizer.kind == ZC_OPT_CUSTOM ? model->optimizer_states
                                                                          : zc_optimizer_states(&settings->optimizer)};
    plan->bucket_homes = keeps_whole_gradients && settings->zero_stage == 1 && !plan->local_sums;
    plan->neighbours = settings->hpz_size > 1 && settings->hpz_size < ranks && ranks % settings->hpz_size == 0
                           ? (int)settings->hpz_size
                           : 0;
    zc_status status = lay_out(plan);
    if (status != ZC_OK)
        zc_plan_destroy(&plan);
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
    zc_plan_size_arenas(plan, site.rank < 0 ? fullest : site.rank / plan->replicas);
    plan->activations = peaks[plan->pipe_stage];
    return ZC_OK;
}

zc_status zc_plan_new(const zc_settings *settings, const zc_model *model, zc_site site, zc_plan **plan) {
    if (model->tensor_count == 0)
        return ZC_FAIL(ZC_ERR_INPUT, "the model has no tensors");
    uint64_t room = zc_min(site.room ? site.room : UINT64_MAX,
                           settings->memory_limit ? (uint64_t)settings->memory_limit : UINT64_MAX);
    for (int thrift = 0;; thrift++) {
        bool fits = false;
        ZC_TRY(plan_with(settings, model, site, thrift, plan));
        uint64_t *bytes = calloc(3 * (size_t)settings->pipe_stages, sizeof *bytes);
        zc_status status = bytes ? choose_stage(*plan, site, room, bytes, &fits) : ZC_NO_MEMORY();
        free(bytes);
        if (status == ZC_OK && (fits || thrift == MOST_THRIFT))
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
    free(plan->places);
    free(plan->members);
    free(plan);
    *handle = NULL;
}

uint64_t zc_plan_hash(const zc_plan *plan) {
    uint64_t hash = 0;
    for (int i = 0; i < plan->bucket_count; i++)
        hash = zc_mix(zc_mix(hash, plan->buckets[i].count), (uint64_t)plan->buckets[i].unit);
    for (const zc_pipe_layer *layer = plan->pipeline.layers; layer < plan->pipeline.layers + plan->pipeline.layer_count;
         layer++)
        hash = zc_mix(zc_mix(hash, (uint64_t)layer->part), (uint64_t)layer->run_start);
    return hash;
}

zc_slice zc_plan_slice(const zc_plan *plan, int tensor, size_t range_start, size_t range_count) {
    size_t start = plan->places[tensor].at, count = plan->model->tensors[tensor].count;
    size_t begin = zc_max(start, range_start), end = zc_min(start + count, range_start + range_count);
    if (begin >= end)
        return (zc_slice){0};
    return (zc_slice){begin - start, end - begin, zc_round_up(end - begin, ZC_BLOCK), begin - range_start};
}
