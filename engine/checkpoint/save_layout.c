#include "engine/checkpoint/save_layout.h"

#include <stdio.h>
#include <stdlib.h>

#include "base/machine.h"
#include "engine/checkpoint/residuals.h"
#include "storage/checkpoint/reader.h"

typedef struct layout {
    const zc_engine *engine;
    zc_header header;
    zc_save_job *job;
} layout;

static zc_status add_segment(layout *l, zc_stored entry, zc_segment segment) {
    ZC_TRY(zc_header_add(&l->header, &entry));
    segment.at = entry.at;
    segment.bytes = entry.bytes;
    if (entry.bytes && segment.attached && !segment.from.values)
        return ZC_FAIL(ZC_ERR_INPUT, "the attachment %.200s has no data", entry.name);
    if (entry.bytes)
        l->job->segments[l->job->segment_count++] = segment;
    return ZC_OK;
}

/* If it is saved in elements of `item` bytes. */
static zc_status add_part(layout *l, int index, int slot, size_t item) {
    const zc_plan *plan = l->engine->core.plan;
    const zc_bucket *bucket = &plan->buckets[index];
    zc_part part = slot == ZC_WEIGHTS_SLOT ? zc_master_part(bucket) : (zc_part)(ZC_PART_STATE0 + slot);
    zc_dtype dtype = zc_plan_dtype(plan, bucket, part);
    for (int i = 0; zc_dtype_size(dtype) == item && i < bucket->member_count; i++) {
        int tensor = plan->members[bucket->first_member + i];
        zc_slice slice = zc_plan_saved_slice(plan, tensor, l->engine->core.context.rank);
        zc_entry_name name = zc_slice_name(plan->model->tensors[tensor].spec.name, slot, slice.first);
        zc_copy from = {index, part, zc_bytes_of(dtype, slice.at), zc_bytes_of(dtype, slice.count), NULL, ZC_U8, true};
        if (slice.count)
            ZC_TRY(add_segment(l, zc_slice_entry(name.text, dtype, slice.count), (zc_segment){from}));
    }
    return ZC_OK;
}

/* Those that are saved in elements of `item` bytes. */
static zc_status add_buckets(layout *l, bool trainable, size_t item) {
    const zc_plan *plan = l->engine->core.plan;
    for (int i = 0; i < plan->bucket_count; i++) {
        const zc_bucket *bucket = &plan->buckets[i];
        if (!bucket->primary || bucket->trainable != trainable)
            continue;
        for (int slot = ZC_WEIGHTS_SLOT; slot < bucket->states; slot++)
            ZC_TRY(add_part(l, i, slot, item));
    }
    return ZC_OK;
}

static zc_status add_residuals(layout *l) {
    const zc_model *model = l->engine->core.model;
    for (int i = 0; i < model->tensor_count; i++) {
        zc_entry_name name = zc_residual_name(model->tensors[i].spec.name);
        if (zc_residual_of(&l->engine->core, i))
            ZC_TRY(add_segment(l, (zc_stored){name.text, "F32", 1, {(int64_t)model->tensors[i].count}},
                               (zc_segment){{.values = (float *)zc_residual_of(&l->engine->core, i), .dtype = ZC_U8},
                                            true,
                                            .is_on_device = true}));
    }
    return ZC_OK;
}

static zc_status name_owned(const zc_core *core, const zc_attachment *given, zc_entry_name *name) {
    int tensor = zc_model_find(core->model, given->of_tensor);
    tensor = tensor < 0 ? tensor : core->model->tensors[tensor].original;
    if (tensor < 0 || !core->model->tensor_optimizer || core->plan->assignments.owners[tensor] != core->context.rank)
        return ZC_FAIL(ZC_ERR_INPUT, "the attachment %.200s goes with %.200s, but rank %d updates no such tensor whole",
                       given->name, given->of_tensor, core->context.rank);
    if (given->is_buffer)
        return ZC_FAIL(ZC_ERR_INPUT, "the attachment %.200s cannot be both a buffer and an optimizer's state",
                       given->name);
    *name = zc_owned_name((size_t)tensor, given->name);
    return ZC_OK;
}

static zc_status add_attachments(layout *l, const zc_save_options *options) {
    const char *next = (const char *)options->attachments;
    if (options->attachment_count)
        ZC_NEED(options->attachments);
    for (size_t i = 0; i < options->attachment_count; i++, next += options->attachments->size) {
        zc_attachment given;
        zc_entry_name name;
        ZC_TRY(zc_struct_read(&given, sizeof given, next, "zc_attachment"));
        if (!given.name || !*given.name || strlen(given.name) > ZC_MAX_NAME)
            return ZC_FAIL(ZC_ERR_INPUT, "an attachment needs a name of 1 to %d bytes", ZC_MAX_NAME);
        snprintf(name.text, sizeof name.text, "%s%s", given.is_buffer ? ZC_BUFFER_PREFIX : ZC_HOST_PREFIX, given.name);
        ZC_TRY(given.of_tensor ? name_owned(&l->engine->core, &given, &name) : ZC_OK);
        zc_stored entry = {name.text, given.dtype, given.dims};
        memcpy(entry.shape, given.shape, sizeof entry.shape);
        ZC_TRY(add_segment(l, entry, (zc_segment){{.values = (void *)given.data, .dtype = ZC_U8}, true}));
    }
    return ZC_OK;
}

/* Wide types come first, so that every element is aligned. */
static zc_status list_contents(layout *l, const zc_save_options *options) {
    zc_save_job *job = l->job;
    const zc_plan *plan = l->engine->core.plan;
    size_t most = (size_t)plan->model->tensor_count * (2 + (size_t)plan->states) + options->attachment_count;
    if (options->attachment_count > ZC_MAX_TENSORS)
        return ZC_FAIL(ZC_ERR_INPUT, "a checkpoint has at most %d attachments", ZC_MAX_TENSORS);
    job->segments = calloc(most, sizeof *job->segments);
    if (!job->segments)
        return ZC_NO_MEMORY();
    for (size_t item = sizeof(float); item; item /= 2) {
        ZC_TRY(add_buckets(l, true, item));
        ZC_TRY(item == sizeof(float) ? add_residuals(l) : ZC_OK);
        ZC_TRY(options->without_frozen ? ZC_OK : add_buckets(l, false, item));
    }
    ZC_TRY(add_attachments(l, options));
    job->payload = l->header.data_bytes;
    size_t table = ((job->payload + ZC_CHECKED_BLOCK - 1) / ZC_CHECKED_BLOCK + 1) * sizeof(uint64_t);
    job->tail_bytes = job->payload % ZC_CHECKED_BLOCK + table;
    job->checksums = malloc(table);
    return job->checksums ? zc_header_add(&l->header, &(zc_stored){ZC_CHECKSUMS, "U8", 1, {(int64_t)table}})
                          : ZC_NO_MEMORY();
}

zc_status zc_lay_out_file(const zc_engine *engine, const zc_save_options *options, const char *name, zc_save_job *job) {
    layout l = {engine, .job = job};
    zc_text header = {0};
    zc_status status = list_contents(&l, options);
    if (status == ZC_OK)
        status = zc_header_finish(&l.header, "name", name, ZC_SECTOR, &header);
    job->header_bytes = header.length;
    if (status == ZC_OK)
        status = zc_pages_reserve(header.length, (void **)&job->header);
    if (status == ZC_OK)
        memcpy(job->header, header.data, header.length);
    json_decref(l.header.root);
    zc_text_free(&header);
    return status;
}

const char *zc_optimizer_family(const zc_engine *engine) {
    static const char *const names[] = {"none", "Adam", "Adam", "SGD", "Adagrad", "Lion", "Lamb", "custom", "Muon"};
    const char *kind = engine->core.model->optimizer_kind;
    return *kind ? kind : names[engine->core.settings.optimizer.kind];
}

static zc_listed_tensor list_tensor(const zc_engine *engine, int number, bool without_frozen) {
    const zc_tensor *tensor = &engine->core.model->tensors[number];
    zc_listed_tensor listed = {
        .name = tensor->spec.name,
        .tied_to = tensor->original == number ? NULL : engine->core.model->tensors[tensor->original].spec.name,
        .dims = tensor->spec.dims,
        .updates = engine->progress.tensor_updates[number],
        .frozen = !zc_plan_bucket_of(engine->core.plan, number)->trainable};
    listed.states = zc_plan_bucket_of(engine->core.plan, number)->states;
    listed.owner = engine->core.model->tensor_optimizer ? engine->core.plan->assignments.owners[number] : -1;
    listed.left_out = listed.frozen && without_frozen;
    listed.split = zc_plan_slicing(engine->core.plan, number);
    memcpy(listed.shape, zc_plan_global_spec(engine->core.plan, number).shape, sizeof listed.shape);
    for (int rank = 0; rank < engine->core.plan->stage_ranks; rank += listed.split.parts) {
        int64_t count = (int64_t)zc_plan_saved_slice(engine->core.plan, number, rank).count;
        if (count && listed.run_count && listed.runs[listed.run_count - 1].count == count)
            listed.runs[listed.run_count - 1].files++;
        else if (count)
            listed.runs[listed.run_count++] = (zc_slice_run){
                zc_plan_bucket_of(engine->core.plan, number)->pipe_stage * engine->core.plan->stage_ranks + rank, 1,
                count};
    }
    return listed;
}

static void list_changed_groups(const zc_engine *engine, zc_manifest *manifest) {
    for (int group = 0; group < engine->core.model->group_count; group++) {
        zc_rule_inputs now = engine->progress.groups[group],
                       usual = zc_group_defaults(engine->core.plan, group, engine->progress.updates);
        if (now.lr != usual.lr || now.weight_decay != usual.weight_decay || now.betas[0] != usual.betas[0] ||
            now.betas[1] != usual.betas[1])
            manifest->groups[manifest->group_count++] =
                (zc_listed_group){group, now.lr, now.weight_decay, {now.betas[0], now.betas[1]}};
    }
}

zc_status zc_write_manifest(const zc_engine *engine, bool without_frozen, zc_commit *commit) {
    const zc_progress *progress = &engine->progress;
    zc_manifest manifest = {.run = commit->owner.run,
                            .id = commit->owner.last_id,
                            .place = commit->place,
                            .saved_at_ms = engine->saving.last_ms,
                            .file_count = engine->core.world->place.world_size,
                            .steps = (int64_t)progress->steps,
                            .skipped_steps = (int64_t)progress->skipped_steps,
                            .samples = (int64_t)engine->samples,
                            .updates = (int64_t)progress->updates,
                            .states = engine->core.plan->states,
                            .optimizer = zc_optimizer_family(engine),
                            .has_scaler = zc_scaler_is_dynamic(&engine->core.settings),
                            .scaler = progress->scaler,
                            .config = json_loads(engine->config.data, 0, NULL),
                            .tensors = calloc((size_t)engine->core.model->tensor_count, sizeof(zc_listed_tensor)),
                            .groups = calloc((size_t)engine->core.model->group_count, sizeof(zc_listed_group))};
    zc_status status = manifest.tensors && manifest.groups ? ZC_OK : ZC_NO_MEMORY();
    if (status == ZC_OK) {
        for (int i = 0; i < engine->core.model->tensor_count; i++)
            manifest.tensors[manifest.tensor_count++] = list_tensor(engine, i, without_frozen);
        list_changed_groups(engine, &manifest);
        status = zc_manifest_encode(&manifest, &commit->manifest);
    }
    zc_manifest_free(&manifest);
    return status;
}
