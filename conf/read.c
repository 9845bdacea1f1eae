/* Walks a tree of values, and gives each to its key. */
#include <stdio.h>
#include <string.h>

#include "conf/draft.h"

enum { LONGEST_PATH = 300 };

static const char *current_name(const char *path) {
    for (size_t i = 0; i < zc_alias_count; i++)
        if (strcmp(zc_aliases[i].old_path, path) == 0)
            return zc_aliases[i].path;
    return path;
}

static bool speaks(const zc_resolved *draft, const zc_key *key) {
    return key->dialect == ZC_DEEPSPEED || key->dialect == draft->dialect;
}

static bool is_section(const zc_resolved *draft, const char *path) {
    for (size_t i = 0; i < zc_key_count; i++)
        if (zc_key_is_under(&zc_keys[i], path) && speaks(draft, &zc_keys[i]))
            return true;
    return false;
}

static void take(zc_resolved *draft, const zc_key *key, zc_entry entry) {
    zc_entry *present = &draft->entries[key - zc_keys];
    zc_origin origin = entry.origin;
    if (origin == ZC_FROM_FILE && present->origin == ZC_FROM_FILE) {
        zc_draft_error(draft, &entry, "%s is repeated under another name; it first stands on line %d", key->path,
                       present->written->line);
    } else if (!zc_draft_convert(draft, key, &entry)) {
        present->written = entry.written;
    } else if (entry.origin != ZC_FROM_NOWHERE) {
        if (key->fate == ZC_IGNORED)
            zc_draft_warn(draft, &entry, "%s is ignored: %s", key->path, key->doc);
        else
            zc_draft_offer(draft, key->path, entry);
    } else if (origin != ZC_FROM_HOST) {
        zc_draft_reset(draft, key);
        present->automatic = entry.automatic;
    }
}

static void warn_of_unknown(zc_resolved *draft, const char *path, const zc_entry *entry) {
    zc_text nearest = {0};
    if (draft->warning_count < ZC_MAX_REMARKS)
        zc_key_append_nearest(path, &nearest);
    if (strcmp(path, zc_text_string(&nearest)) == 0)
        zc_draft_warn(draft, entry, "%s is ignored: it is FairScale's, and this is a DeepSpeed config", path);
    else
        zc_draft_warn(draft, entry, "%s is unknown and ignored; the nearest key is %s", path, zc_text_string(&nearest));
    zc_text_free(&nearest);
}

static void read_flat_section(zc_resolved *draft, const char *path, zc_entry entry) {
    const zc_value *value = entry.written;
    bool absent = value->kind == ZC_VALUE_NULL || (value->kind == ZC_VALUE_BOOL && value->number == 0) ||
                  (value->kind == ZC_VALUE_TEXT && strcmp(value->text, "auto") == 0);
    if (value->kind == ZC_VALUE_BOOL && !absent && strcmp(path, "zero_optimization") == 0) {
        entry.number = 1;
        zc_draft_offer(draft, "zero_optimization.stage", entry);
    } else if (!absent) {
        zc_draft_error(draft, &entry, "%s is %.80s; it must be a section in { }", path,
                       value->text ? value->text : "a list");
    }
    for (size_t i = 0; absent && entry.origin == ZC_FROM_OVERRIDE && i < zc_key_count; i++)
        if (zc_key_is_under(&zc_keys[i], path))
            zc_draft_reset(draft, &zc_keys[i]);
}

/* TRL puts these beside the section. DeepSpeed does not read them there, and one is a fraction. */
static bool is_stray_size(const zc_resolved *draft, const char *key) {
    static const char *const sizes[] = {"zero_optimization.reduce_bucket_size",
                                        "zero_optimization.stage3_param_persistence_threshold",
                                        "zero_optimization.stage3_prefetch_bucket_size", NULL};
    for (const char *const *size = sizes; *size; size++)
        if (strcmp(key, *size) == 0)
            return zc_value_find(draft->config->root, "zero_optimization") != NULL;
    return false;
}

/* NOLINTNEXTLINE(misc-no-recursion): no deeper than the table */
static void read_members(zc_resolved *draft, const char *section, const zc_value *members, zc_origin origin) {
    for (const zc_value *value = members; value; value = value->next) {
        char typed[LONGEST_PATH];
        snprintf(typed, sizeof typed, "%s%s%s", section, *section ? "." : "", value->key);
        const char *path = current_name(typed);
        const zc_key *key = zc_key_find(path);
        const zc_value *newer =
            path != typed && origin == ZC_FROM_FILE ? zc_value_find(draft->config->root, path) : NULL;
        zc_entry entry = {.origin = origin, .written = value};
        if (origin == ZC_FROM_FILE && !*section && is_stray_size(draft, value->key))
            continue;
        if (newer && newer->kind != ZC_VALUE_NULL)
            zc_draft_warn(draft, &entry, "%s is ignored, because there is also its new name, %s", typed, path);
        else if (key && speaks(draft, key))
            take(draft, key, entry);
        else if (is_section(draft, path) && value->kind == ZC_VALUE_MAP)
            read_members(draft, path, value->first, origin);
        else if (is_section(draft, path))
            read_flat_section(draft, path, entry);
        else if (value->kind != ZC_VALUE_NULL)
            warn_of_unknown(draft, path, &entry);
    }
}

void zc_draft_read(zc_resolved *draft, const zc_value *members, zc_origin origin) {
    read_members(draft, "", members, origin);
}
