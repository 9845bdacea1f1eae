#include "engine/checkpoint/load.h"

#include <stdio.h>
#include <stdlib.h>

#include "base/machine.h"
#include "engine/checkpoint/residuals.h"
#include "engine/checkpoint/save.h"
#include "engine/checkpoint/save_layout.h"
#include "engine/filling.h"
#include "engine/recovery/snapshots.h"
#include "engine/step.h"
#include "engine/world/agreement.h"
#include "storage/checkpoint/reader.h"

enum { DIFFERENCES_SHOWN = 12 };

typedef struct zc_loaded {
    zc_path path;
    zc_attachment *attachments;
    size_t count;
} zc_loaded;

typedef struct loading {
    zc_engine *engine;
    zc_load_options options;
    zc_checkpoint checkpoint;
    const zc_listed_tensor **sources; /* for each tensor, or NULL */
    bool *spared;
    zc_loaded *result;
} loading;

static void free_loaded(zc_loaded *loaded) {
    for (size_t i = 0; loaded && i < loaded->count; i++) {
        free((char *)loaded->attachments[i].name);
        free((char *)loaded->attachments[i].dtype);
        free((void *)loaded->attachments[i].data);
    }
    if (loaded)
        free(loaded->attachments);
    free(loaded);
}

void zc_loading_free(zc_engine *engine) {
    free_loaded(engine->loaded);
}

typedef struct differences {
    zc_text lines;
    int count;
} differences;

static void append_shape(zc_text *out, int dims, const int64_t *shape) {
    for (int i = 0; i < dims; i++)
        zc_text_printf(out, "%s%lld", i ? ", " : "[", (long long)shape[i]);
    zc_text_printf(out, dims ? "]" : "[]");
}

static void note_difference(differences *found, const zc_tensor_spec *here, const zc_listed_tensor *there) {
    if (++found->count > DIFFERENCES_SHOWN)
        return;
    zc_text_printf(&found->lines, "\n  %.200s: ", here ? here->name : there->name);
    if (here)
        append_shape(&found->lines, here->dims, here->shape);
    zc_text_printf(&found->lines, "%s in the model, ", here ? "" : "not");
    if (there)
        append_shape(&found->lines, there->dims, there->shape);
    zc_text_printf(&found->lines, "%s in the checkpoint", there ? "" : "not");
}

static void match_tensor(loading *l, int number, differences *found) {
    const zc_manifest *manifest = &l->checkpoint.manifest;
    const zc_tensor_spec global = zc_plan_global_spec(l->engine->core.plan, number), *spec = &global;
    const zc_listed_tensor *listed = zc_manifest_find(manifest, spec->name);
    listed = listed && listed->tied_to ? zc_manifest_find(manifest, listed->tied_to) : listed;
    if (listed &&
        (listed->dims != spec->dims || memcmp(listed->shape, spec->shape, (size_t)spec->dims * sizeof(int64_t)) != 0))
        note_difference(found, spec, listed);
    else if (listed && !listed->left_out)
        l->sources[number] = listed;
    else if (!l->options.lenient && !(listed && !zc_plan_bucket_of(l->engine->core.plan, number)->trainable))
        note_difference(found, spec, NULL);
}

static zc_status match_tensors(loading *l) {
    const zc_model *model = l->engine->core.model;
    const zc_manifest *manifest = &l->checkpoint.manifest;
    differences found = {{0}};
    for (int i = 0; i < model->tensor_count; i++) {
        l->sources[i] = NULL;
        if (model->tensors[i].original == i)
            match_tensor(l, i, &found);
        l->spared[i] = !l->sources[i];
    }
    for (size_t i = 0; !l->options.lenient && i < manifest->tensor_count; i++)
        if (!manifest->tensors[i].tied_to && zc_model_find(model, manifest->tensors[i].name) < 0)
            note_difference(&found, NULL, &manifest->tensors[i]);
    if (found.count > DIFFERENCES_SHOWN)
        zc_text_printf(&found.lines, "\n  and %d more", found.count - DIFFERENCES_SHOWN);
    zc_status status = found.count ? ZC_FAIL(ZC_ERR_INPUT, "%s is of another model:%s", l->checkpoint.folder.text,
                                             zc_text_string(&found.lines))
                                   : ZC_OK;
    zc_text_free(&found.lines);
    return status;
}

static bool takes_state(const loading *l) {
    return l->engine->core.plan->trains && !l->options.without_optimizer;
}

/* Under one kind of optimizer, a tensor's state may still be of another form. */
static zc_status match_state(const loading *l, int tensor) {
    const zc_core *core = &l->engine->core;
    const zc_listed_tensor *source = l->sources[tensor];
    const zc_bucket *bucket = zc_plan_bucket_of(core->plan, tensor);
    bool is_owned = core->model->tensor_optimizer && core->plan->assignments.owners[tensor] >= 0;
    if (!source || source->frozen || !bucket->trainable ||
        (source->states == bucket->states && (source->owner >= 0) == is_owned))
        return ZC_OK;
    return ZC_FAIL(ZC_ERR_INPUT, "%s has state for %.200s %s; load it without the optimizer", l->checkpoint.folder.text,
                   source->name,
                   source->states != bucket->states ? "from the other of Muon and AdamW"
                   : is_owned                       ? "in shards, and this optimizer takes it whole"
                                                    : "as a whole, and this optimizer takes it in shards");
}

static zc_status match_optimizer(const loading *l) {
    const zc_manifest *manifest = &l->checkpoint.manifest;
    const zc_core *core = &l->engine->core;
    const char *family = zc_optimizer_family(l->engine);
    if (!takes_state(l) || strcmp(manifest->optimizer, "none") == 0)
        return ZC_OK;
    /* An element-wise optimizer that had no name may be any. */
    bool is_unnamed = core->model->optimizer && strcmp(manifest->optimizer, "custom") == 0;
    if ((strcmp(manifest->optimizer, family) != 0 && !is_unnamed) || manifest->states != core->plan->states)
        return ZC_FAIL(ZC_ERR_INPUT,
                       "%s has %d states of %.127s, and this optimizer keeps %d of %s; load it without the optimizer",
                       l->checkpoint.folder.text, (int)manifest->states, manifest->optimizer, core->plan->states,
                       family);
    for (int tensor = 0; tensor < core->model->tensor_count; tensor++)
        ZC_TRY(match_state(l, tensor));
    return ZC_OK;
}

static zc_status read_values(void *context, int tensor, zc_part part, size_t first, size_t count, float *values) {
    loading *l = context;
    const zc_listed_tensor *source = l->sources[tensor];
    int slot = part < ZC_PART_STATE0 ? ZC_WEIGHTS_SLOT : (int)(part - ZC_PART_STATE0);
    if (!source || (slot != ZC_WEIGHTS_SLOT && source->frozen))
        return ZC_OK;
    zc_slicing split = zc_plan_slicing(l->engine->core.plan, tensor);
    return zc_checkpoint_read_part(&l->checkpoint, source, slot, &split, l->engine->core.context.rank % split.parts,
                                   first, count, values);
}

static zc_status check_part(loading *l, const zc_bucket *bucket, zc_part part) {
    const zc_plan *plan = l->engine->core.plan;
    for (int i = 0; i < bucket->member_count; i++) {
        int tensor = plan->members[bucket->first_member + i];
        zc_slice slice = zc_filled_slice(&l->engine->core, tensor, part);
        ZC_TRY(read_values(l, tensor, part, slice.first, slice.count, NULL));
    }
    return ZC_OK;
}

static zc_status visit_parts(loading *l, bool stores) {
    const zc_plan *plan = l->engine->core.plan;
    for (int i = 0; i < plan->bucket_count; i++) {
        const zc_bucket *bucket = &plan->buckets[i];
        int states = takes_state(l) ? bucket->states : 0;
        for (int slot = ZC_WEIGHTS_SLOT; bucket->primary && slot < states; slot++) {
            zc_part part = slot == ZC_WEIGHTS_SLOT ? zc_master_part(bucket) : (zc_part)(ZC_PART_STATE0 + slot);
            ZC_TRY(stores ? zc_fill_bucket(&l->engine->core, i, part, (zc_filling){read_values, l, l->spared})
                          : check_part(l, bucket, part));
        }
    }
    return takes_state(l) ? zc_residuals_load(&l->engine->core, &l->checkpoint, stores) : ZC_OK;
}

static bool starts_with(const char *text, const char *prefix) {
    return strncmp(text, prefix, strlen(prefix)) == 0;
}

/* The entries of a file whose names start with `prefix`, unless `preferred` has them too. */
static zc_status read_entries(loading *l, int64_t file, const char *prefix, const zc_safetensors *preferred,
                              const char *of_tensor) {
    zc_loaded *result = l->result;
    const zc_safetensors *contents;
    ZC_TRY(zc_checkpoint_contents(&l->checkpoint, file, &contents));
    zc_attachment *grown = realloc(result->attachments, (result->count + contents->count) * sizeof *grown);
    if (!grown)
        return ZC_NO_MEMORY();
    result->attachments = grown;
    for (const zc_stored *entry = contents->entries; entry < contents->entries + contents->count; entry++) {
        if (!starts_with(entry->name, prefix) || (preferred && zc_safetensors_find(preferred, entry->name)))
            continue;
        zc_attachment *next = &grown[result->count++];
        *next = (zc_attachment){sizeof *next,
                                strdup(entry->name + strlen(prefix)),
                                strdup(entry->dtype),
                                entry->dims,
                                .data = calloc(1, entry->bytes + 1),
                                .is_buffer = strcmp(prefix, ZC_BUFFER_PREFIX) == 0,
                                .of_tensor = of_tensor};
        memcpy(next->shape, entry->shape, sizeof next->shape);
        if (!next->name || !next->dtype || !next->data)
            return ZC_NO_MEMORY();
        ZC_TRY(zc_checkpoint_read_bytes(&l->checkpoint, file, entry->at, entry->bytes, (void *)next->data));
    }
    return ZC_OK;
}

static zc_status read_attachments(loading *l, int64_t file, const zc_safetensors *preferred) {
    ZC_TRY(read_entries(l, file, ZC_BUFFER_PREFIX, preferred, NULL));
    return read_entries(l, file, ZC_HOST_PREFIX, preferred, NULL);
}

/* The state of the tensors that this rank owns now, from the files of those that owned them then. */
static zc_status read_owned_attachments(loading *l) {
    const zc_core *core = &l->engine->core;
    for (int tensor = 0; takes_state(l) && tensor < core->model->tensor_count; tensor++) {
        const zc_listed_tensor *source = l->sources[tensor];
        if (source && source->owner >= 0 && core->plan->assignments.owners[tensor] == core->context.rank)
            ZC_TRY(read_entries(l, source->owner,
                                zc_owned_name((size_t)(source - l->checkpoint.manifest.tensors), "").text, NULL,
                                core->model->tensors[tensor].spec.name));
    }
    return ZC_OK;
}

static zc_status examine(loading *l, const char *tag) {
    size_t tensors = (size_t)l->engine->core.model->tensor_count;
    int rank = l->engine->core.world->place.rank;
    zc_checkpoint_close(&l->checkpoint);
    free_loaded(l->result);
    l->result = calloc(1, sizeof *l->result);
    l->sources = l->sources ? l->sources : calloc(tensors, sizeof(const zc_listed_tensor *));
    l->spared = l->spared ? l->spared : calloc(tensors, sizeof *l->spared);
    if (!l->result || !l->sources || !l->spared)
        return ZC_NO_MEMORY();
    l->result->path = zc_path_join(l->options.folder, tag);
    ZC_TRY(zc_checkpoint_open(l->result->path.text, &l->checkpoint));
    ZC_TRY(match_tensors(l));
    ZC_TRY(match_optimizer(l));
    ZC_TRY(visit_parts(l, false));
    ZC_TRY(read_owned_attachments(l));
    bool has_own = rank > 0 && rank < l->checkpoint.manifest.file_count;
    if (has_own)
        ZC_TRY(read_attachments(l, rank, NULL));
    return read_attachments(l, 0, has_own ? &l->checkpoint.files[rank].contents : NULL);
}

/* Only rank 0 has the list. */
static zc_status fall_back(loading *l, const zc_found *found, size_t count, const char *latest, bool *any) {
    zc_world *world = l->engine->core.world;
    for (size_t i = 0;; i++) {
        while (i < count && strcmp(found[i].tag.text, latest) == 0)
            i++;
        zc_tag tag = i < count ? found[i].tag : (zc_tag){""};
        ZC_TRY(zc_agree_with_first(world, &tag, sizeof tag));
        if (!tag.text[0])
            return *any ? ZC_FAIL(ZC_ERR_CHECKPOINT, "%s has checkpoints, but none is whole", l->options.folder)
                        : ZC_OK;
        *any = true;
        zc_status status = zc_agree_on_status(world, examine(l, tag.text));
        if (status != ZC_ERR_CHECKPOINT)
            return status;
        if (world->place.rank == 0)
            zc_log("warning: %s", zc_last_error());
    }
}

/* Leaves `*any` false if there is nothing to load. */
static zc_status choose(loading *l, bool *any) {
    zc_world *world = l->engine->core.world;
    zc_tag tag = {""};
    bool leads = world->place.rank == 0 || world->member.is_new;
    if (l->options.tag)
        snprintf(tag.text, sizeof tag.text, "%s", l->options.tag);
    zc_status status =
        zc_agree_on_status(world, leads && !l->options.tag ? zc_folder_read_latest(l->options.folder, &tag) : ZC_OK);
    ZC_TRY(zc_agree_with_first(world, &tag, sizeof tag));
    *any = tag.text[0];
    if (*any)
        status = zc_agree_on_status(world, examine(l, tag.text));
    if (l->options.tag || !l->options.falls_back || (status == ZC_OK ? *any : status != ZC_ERR_CHECKPOINT))
        return status;
    if (leads && status != ZC_OK)
        zc_log("warning: %s", zc_last_error());
    zc_found *found = NULL;
    size_t count = 0;
    status = zc_agree_on_status(world, leads ? zc_folder_list(l->options.folder, &found, &count) : ZC_OK);
    if (status == ZC_OK)
        status = fall_back(l, found, count, tag.text, any);
    free(found);
    return status;
}

/* Any other load is a warm start, which must not replace or prune the checkpoints of the run that it starts from. */
static bool is_resume(const loading *l) {
    return takes_state(l) && !l->options.without_counters && strcmp(l->checkpoint.manifest.optimizer, "none") != 0;
}

static void restore_counts(const loading *l) {
    zc_engine *engine = l->engine;
    zc_progress *progress = &engine->progress;
    const zc_manifest *manifest = &l->checkpoint.manifest;
    zc_saving *saving = &engine->saving;
    saving->last_ms = (int64_t)zc_max((size_t)saving->last_ms, (size_t)manifest->saved_at_ms);
    if (is_resume(l)) {
        saving->owner.run = manifest->run;
        saving->owner.resumed_at_ms = (int64_t)zc_max((size_t)(1000 * zc_calendar_time()), (size_t)saving->last_ms);
    }
    if (!l->options.without_counters) {
        progress->steps = (uint64_t)manifest->steps;
        progress->skipped_steps = (uint64_t)manifest->skipped_steps;
        engine->samples = (uint64_t)manifest->samples;
    }
    if (takes_state(l) && manifest->has_scaler && zc_scaler_is_dynamic(&engine->core.settings))
        progress->scaler = manifest->scaler;
    engine->progress_is_edited = true;
    for (int i = 0; takes_state(l) && i < engine->core.model->tensor_count; i++)
        progress->tensor_updates[i] = l->sources[i] ? l->sources[i]->updates : progress->tensor_updates[i];
    if (l->options.without_schedule)
        return;
    progress->updates = (uint64_t)manifest->updates;
    for (int group = 0; group < engine->core.model->group_count; group++)
        progress->groups[group] = zc_group_defaults(engine->core.plan, group, progress->updates);
    for (const zc_listed_group *g = manifest->groups; takes_state(l) && g < manifest->groups + manifest->group_count;
         g++)
        if (g->group < engine->core.model->group_count)
            progress->groups[g->group] = (zc_rule_inputs){g->lr, g->weight_decay, {g->betas[0], g->betas[1]}};
}

/* A recovery may fall back to what a resume has loaded, if that has every tensor. */
static void note_fallback(const loading *l) {
    const zc_core *core = &l->engine->core;
    zc_job_record *record = &core->world->member.record;
    bool is_whole = is_resume(l) && !l->options.without_schedule;
    for (int i = 0; i < core->model->tensor_count; i++)
        is_whole &= l->sources[i] || core->model->tensors[i].original != i;
    snprintf(record->checkpoint.folder.text, sizeof record->checkpoint.folder.text, "%s",
             is_whole ? l->options.folder : "");
    snprintf(record->checkpoint.tag.text, sizeof record->checkpoint.tag.text, "%s",
             l->options.tag ? l->options.tag : "");
    record->checkpoint.run = l->checkpoint.manifest.run;
}

static zc_status check_options(loading *l, const zc_load_options *given) {
    ZC_TRY(zc_struct_read(&l->options, sizeof l->options, given, "zc_load_options"));
    if (!l->options.folder || !*l->options.folder)
        return ZC_FAIL(ZC_ERR_INPUT, "a checkpoint needs a folder");
    ZC_TRY(zc_core_check_present(&l->engine->core, ZC_ALL_STATES));
    ZC_TRY(l->options.tag ? zc_tag_check(l->options.tag) : ZC_OK);
    return zc_units_check_released(&l->engine->units);
}

static zc_status run(loading *l, const zc_load_options *given, const char **path) {
    zc_engine *engine = l->engine;
    zc_world *world = engine->core.world;
    const zc_load_options *o = &l->options;
    zc_status status = check_options(l, given);
    const bool choices[] = {
        o->tag, o->falls_back, o->lenient, o->without_optimizer, o->without_schedule, o->without_counters};
    uint64_t signature = (uint64_t)engine->core.context.engine;
    for (size_t i = 0; i < ZC_COUNT_OF(choices); i++)
        signature = 2 * signature + choices[i];
    ZC_TRY(zc_call_together_idle(world, ZC_TASK_LOAD, signature));
    ZC_TRY(zc_agree_on_status(world, status));
    ZC_TRY(zc_saving_finish(engine));
    bool any;
    ZC_TRY(choose(l, &any));
    if (!any)
        return ZC_OK;
    note_fallback(l);
    zc_snapshots_note_load(&engine->snapshots);
    ZC_TRY(zc_drop_gradients(engine));
    ZC_TRY(zc_run_request(world, (zc_request){.drains = true}));
    if (visit_parts(l, true) != ZC_OK)
        zc_fault_raise(&world->fault, ZC_ERR_SYSTEM, "rank %d was left with half a checkpoint: %s", world->place.rank,
                       zc_last_error());
    ZC_TRY(zc_fill_copies(engine, ZC_TASK_LOAD, true));
    restore_counts(l);
    ZC_TRY(zc_engine_tell_scale(engine));
    free_loaded(engine->loaded);
    engine->loaded = l->result;
    l->result = NULL;
    *path = engine->loaded->path.text;
    return zc_snapshots_after_writes(engine);
}

zc_status zc_load_within_call(zc_engine *engine, const zc_load_options *options, const char **path) {
    loading l = {engine, .checkpoint.fd = -1};
    zc_status status = run(&l, options, path);
    zc_checkpoint_close(&l.checkpoint);
    free_loaded(l.result);
    free(l.sources);
    free(l.spared);
    return status;
}

zc_status zc_load_checkpoint(zc_engine *engine, const zc_load_options *options, const char **path) {
    ZC_NEED(engine);
    ZC_NEED(options);
    ZC_NEED(path);
    *path = NULL;
    ZC_RETURN_CALL(engine->core.world, zc_load_within_call(engine, options, path));
}

zc_status zc_loaded_attachment(const zc_engine *engine, size_t index, zc_attachment *attachment) {
    ZC_NEED(engine);
    ZC_NEED(attachment);
    const zc_loaded *loaded = engine->loaded;
    return zc_struct_write(attachment,
                           loaded && index < loaded->count ? &loaded->attachments[index] : &(zc_attachment){0},
                           sizeof *attachment, "zc_attachment");
}
