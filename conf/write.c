/* Writes a resolved config out. */
#include <math.h>
#include <string.h>

#include "conf/draft.h"

bool zc_resolved_has(const zc_resolved *resolved, const zc_key *key) {
    bool has_type = zc_key_is_under(key, "optimizer") || zc_key_is_under(key, "scheduler");
    const zc_entry *entry = &resolved->entries[key - zc_keys];
    /* DeepSpeed has no name for the absence of these two. */
    if (has_type && !key->kinds && entry->number == 0)
        return false;
    return entry->origin != ZC_FROM_NOWHERE && key->dialect == ZC_DEEPSPEED &&
           (key->type != ZC_KEY_ANY || key->flags & ZC_PASSED_ON) && key->fate != ZC_REFUSED &&
           !(key->flags & ZC_TRANSLATED) && zc_draft_applies(resolved, key);
}

/* On one line. NOLINTNEXTLINE(misc-no-recursion): no deeper than ZC_MAX_CONFIG_DEPTH */
static void append_written(const zc_value *value, bool as_texts, zc_text *out) {
    if (value->kind == ZC_VALUE_LIST || value->kind == ZC_VALUE_MAP) {
        zc_text_printf(out, value->kind == ZC_VALUE_LIST ? "[" : "{");
        for (const zc_value *item = value->first; item; item = item->next) {
            if (value->kind == ZC_VALUE_MAP) {
                zc_text_append_json(out, item->key);
                zc_text_printf(out, ": ");
            }
            append_written(item, as_texts, out);
            zc_text_printf(out, "%s", item->next ? ", " : "");
        }
        zc_text_printf(out, value->kind == ZC_VALUE_LIST ? "]" : "}");
    } else if (as_texts || value->kind == ZC_VALUE_TEXT || !isfinite(value->number)) {
        zc_text_append_json(out, value->text);
    } else if (value->kind == ZC_VALUE_BOOL) {
        zc_text_printf(out, "%s", value->number != 0 ? "true" : "false");
    } else {
        bool is_number = value->kind == ZC_VALUE_NUMBER;
        zc_text_printf(out, "%s", is_number ? zc_number_label(value->number).text : "null");
    }
}

void zc_resolved_append_value(const zc_resolved *resolved, const zc_key *key, zc_text *out) {
    const zc_entry *entry = &resolved->entries[key - zc_keys];
    if (key->type == ZC_KEY_BOOL) {
        zc_text_printf(out, "%s", entry->number != 0 ? "true" : "false");
    } else if (key->type == ZC_KEY_INT) {
        zc_text_printf(out, "%lld", entry->number < 0x1p63 ? (long long)entry->number : (long long)INT64_MAX);
    } else if (key->type == ZC_KEY_CHOICE) {
        zc_text_append_json(out, zc_key_choice_name(key, (int)entry->number).text);
    } else if (key->type == ZC_KEY_TEXT) {
        zc_text_append_json(out, entry->text);
    } else if (key->type == ZC_KEY_FOLDERS || key->type == ZC_KEY_NAMES) {
        append_written(entry->folders, true, out);
    } else if (key->type == ZC_KEY_ANY) {
        append_written(entry->written, false, out);
    } else if (key->type == ZC_KEY_NUMBERS && entry->list.count > 1) {
        for (int i = 0; i < entry->list.count; i++)
            zc_text_printf(out, "%s%s", i ? ", " : "[", zc_number_label(entry->list.values[i]).text);
        zc_text_printf(out, "]");
    } else {
        double number = key->type == ZC_KEY_NUMBERS ? entry->list.values[0] : entry->number;
        zc_text_printf(out, "%s", zc_number_label(number).text);
    }
}

void zc_resolved_append_origin(const zc_resolved *resolved, const zc_key *key, zc_text *out) {
    static const char *const names[] = {"absent", "default", "solved: ", "the host", "from ", "", "override"};
    const zc_entry *entry = &resolved->entries[key - zc_keys];
    zc_text_printf(out, "%s%s%s", entry->automatic ? "auto, " : "", names[entry->origin],
                   entry->reason ? entry->reason : "");
    if (entry->origin == ZC_FROM_FILE)
        zc_text_printf(out, "%s:%d", resolved->config->name, entry->written->line);
}

static int count_dots(const char *path, size_t length) {
    int dots = 0;
    for (size_t i = 0; i < length; i++)
        dots += path[i] == '.';
    return dots;
}

static void close_sections(int from, int to, int indent, zc_text *out) {
    for (; from > to; from--)
        zc_text_printf(out, "\n%*s}", indent + 2 * from, "");
}

void zc_resolved_append_json(const zc_resolved *resolved, int indent, zc_text *out) {
    const char *previous = "";
    zc_text_printf(out, "{");
    for (const zc_key *key = zc_keys; key < zc_keys + zc_key_count; key++) {
        if (!zc_resolved_has(resolved, key))
            continue;
        const char *rest = key->path;
        while (strchr(rest, '.') && strncmp(previous, key->path, (size_t)(strchr(rest, '.') - key->path) + 1) == 0)
            rest = strchr(rest, '.') + 1;
        int depth = count_dots(key->path, (size_t)(rest - key->path));
        close_sections(count_dots(previous, strlen(previous)), depth, indent, out);
        zc_text_printf(out, "%s", *previous ? "," : "");
        for (; strchr(rest, '.'); rest = strchr(rest, '.') + 1)
            zc_text_printf(out, "\n%*s\"%.*s\": {", indent + 2 * ++depth, "", (int)strcspn(rest, "."), rest);
        zc_text_printf(out, "\n%*s\"%s\": ", indent + 2 * (depth + 1), "", rest);
        zc_resolved_append_value(resolved, key, out);
        previous = key->path;
    }
    close_sections(count_dots(previous, strlen(previous)), -1, indent, out);
}
