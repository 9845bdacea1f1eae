/* Runs the steps of resolving, and says what came of them. */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "conf/draft.h"

static void store_folders(const zc_value *value, zc_folders *folders) {
    bool listed = value && value->kind == ZC_VALUE_LIST;
    char *end = folders->names;
    for (const zc_value *item = listed ? value->first : value; item && *item->text; item = listed ? item->next : NULL) {
        end = stpcpy(end, item->text) + 1;
        folders->count++;
    }
}

static void store(const zc_key *key, const zc_entry *entry, zc_settings *settings) {
    void *field = (char *)settings + key->field - 1;
    if (key->type == ZC_KEY_BOOL)
        *(bool *)field = entry->number != 0;
    else if (key->type == ZC_KEY_INT)
        *(int64_t *)field = entry->number < 0x1p63 ? (int64_t)entry->number : INT64_MAX;
    else if (key->type == ZC_KEY_NUMBER)
        *(double *)field = entry->number;
    else if (key->type == ZC_KEY_NUMBERS)
        *(zc_list *)field = entry->list;
    else if (key->type == ZC_KEY_TEXT)
        snprintf(field, ZC_MAX_TEXT + 1, "%s", entry->text);
    else if (key->type == ZC_KEY_FOLDERS)
        store_folders(entry->folders, field);
    else
        *(unsigned *)field = (unsigned)entry->number;
}

static zc_status report_errors(const zc_resolved *draft) {
    if (draft->errors.failed || draft->warnings.failed)
        return ZC_NO_MEMORY();
    if (!draft->error_count)
        return ZC_OK;
    const char *lines = zc_text_string(&draft->errors);
    int shown = 0;
    size_t length = 0;
    for (; lines[length] && length + strcspn(lines + length, "\n") < ZC_ERROR_MAX - 64; shown++)
        length += strcspn(lines + length, "\n") + 1;
    zc_set_error("%.*s", (int)length - 1, lines);
    if (shown < draft->error_count)
        zc_set_error("%s\nand %d more faults", zc_last_error(), draft->error_count - shown);
    return ZC_ERR_INPUT;
}

zc_status zc_config_resolve(const zc_config *config, zc_job job, zc_resolved **out) {
    zc_resolved *draft = calloc(1, sizeof *draft + zc_key_count * sizeof draft->entries[0]);
    if (!draft)
        return ZC_NO_MEMORY();
    draft->config = config;
    draft->job = job;
    draft->dialect = zc_dialect_of(config);
    for (size_t i = 0; i < zc_key_count; i++)
        zc_draft_reset(draft, &zc_keys[i]);
    zc_draft_read(draft, config->root->first, ZC_FROM_FILE);
    zc_draft_read(draft, config->overrides, ZC_FROM_OVERRIDE);
    zc_draft_read(draft, config->suggestions, ZC_FROM_HOST);
    zc_draft_translate(draft);
    if (job.only_mesh)
        zc_draft_solve_mesh(draft);
    else
        zc_draft_apply_rules(draft);
    for (size_t i = 0; i < zc_key_count; i++)
        if (zc_keys[i].field && zc_draft_applies(draft, &zc_keys[i]))
            store(&zc_keys[i], &draft->entries[i], &draft->settings);
    draft->settings.dtype = zc_draft_dtype(draft);
    draft->settings.fp16 = zc_draft_computes_in_fp16(draft);
    if (draft->warning_count > ZC_MAX_REMARKS)
        zc_text_printf(&draft->warnings, "and %d more warnings\n", draft->warning_count - ZC_MAX_REMARKS);
    zc_status status = report_errors(draft);
    if (status != ZC_OK)
        zc_resolved_destroy(&draft);
    *out = draft;
    return status;
}

void zc_resolved_destroy(zc_resolved **resolved) {
    if (!*resolved)
        return;
    zc_text_free(&(*resolved)->errors);
    zc_text_free(&(*resolved)->warnings);
    free(*resolved);
    *resolved = NULL;
}

static int64_t largest_divisor(int64_t number, int64_t limit) {
    while (limit > 1 && number % limit)
        limit--;
    return limit;
}

void zc_settings_resize(zc_settings *settings, int ranks, int stages) {
    int64_t stage_ranks = ranks / stages,
            replicas = stage_ranks / settings->degrees.tensor / settings->degrees.sequence;
    settings->pipe_stages = stages;
    settings->accumulation = (settings->batch / settings->micro_batch + replicas - 1) / replicas;
    settings->mics_size = largest_divisor(stage_ranks, settings->mics_size);
    settings->hpz_size = largest_divisor(settings->mics_size > settings->hpz_size ? settings->mics_size : stage_ranks,
                                         settings->hpz_size);
}

bool zc_resolved_changes(const zc_resolved *resolved, const zc_key *key) {
    const zc_entry *entry = &resolved->entries[key - zc_keys];
    if (entry->origin < ZC_FROM_RULE || key->type == ZC_KEY_ANY)
        return entry->origin >= ZC_FROM_RULE && entry->number != 0;
    if (key->type == ZC_KEY_TEXT)
        return !key->words || strcmp(entry->text, key->words) != 0;
    return entry->number != key->fallback;
}

void zc_resolved_log(const zc_resolved *resolved) {
    zc_log_lines("warning: ", zc_text_string(&resolved->warnings));
    for (const zc_key *key = zc_keys; key < zc_keys + zc_key_count; key++)
        if (key->fate == ZC_NO_EFFECT && resolved->entries[key - zc_keys].origin >= ZC_FROM_FILE &&
            zc_resolved_changes(resolved, key))
            zc_log("note: %s is without effect here: %s", key->path, key->doc);
}
