#include "conf/draft.h"

#include <math.h>
#include <stdarg.h>
#include <stdio.h>

zc_entry *zc_draft_entry(const zc_resolved *draft, const char *path) {
    return (zc_entry *)&draft->entries[zc_key_find(path) - zc_keys];
}

void zc_draft_reset(zc_resolved *draft, const zc_key *key) {
    zc_entry *entry = &draft->entries[key - zc_keys];
    *entry = (zc_entry){.text = key->type == ZC_KEY_TEXT ? key->words : NULL};
    if (entry->text || !isnan(key->fallback))
        entry->origin = ZC_FROM_DEFAULT;
    if (!isnan(key->fallback)) {
        entry->number = key->fallback;
        entry->list = (zc_list){1, {key->fallback}};
    }
}

void zc_draft_offer(zc_resolved *draft, const char *path, zc_entry entry) {
    zc_entry *present = zc_draft_entry(draft, path);
    entry.automatic = present->automatic;
    if (entry.origin >= present->origin)
        *present = entry;
}

void zc_draft_solve(zc_resolved *draft, const char *path, double number, const char *reason) {
    zc_draft_offer(draft, path,
                   (zc_entry){.origin = ZC_FROM_RULE, .reason = reason, .number = number, .list = {1, {number}}});
}

void zc_draft_force(zc_resolved *draft, const char *path, double number, const char *reason) {
    zc_draft_entry(draft, path)->origin = ZC_FROM_NOWHERE;
    zc_draft_solve(draft, path, number, reason);
}

static void remark(const zc_resolved *draft, zc_text *out, const zc_entry *entry, const char *format,
                   va_list arguments) {
    char sentence[ZC_ERROR_MAX / 16];
    vsnprintf(sentence, sizeof sentence, format, arguments);
    if (entry && entry->origin == ZC_FROM_OVERRIDE)
        zc_text_printf(out, "override: ");
    else if (entry && entry->origin == ZC_FROM_HOST)
        zc_text_printf(out, "the caller's suggestion: ");
    else if (entry && entry->written && entry->written->line)
        zc_text_printf(out, "%s:%d:%d: ", draft->config->name, entry->written->line, entry->written->column);
    else
        zc_text_printf(out, "%s: ", draft->config->name);
    zc_text_printf(out, "%s\n", sentence);
}

void zc_draft_error(zc_resolved *draft, const zc_entry *entry, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    if (draft->error_count++ < ZC_MAX_REMARKS)
        remark(draft, &draft->errors, entry, format, arguments);
    va_end(arguments);
}

void zc_draft_warn(zc_resolved *draft, const zc_entry *entry, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    if (draft->warning_count++ < ZC_MAX_REMARKS)
        remark(draft, &draft->warnings, entry, format, arguments);
    va_end(arguments);
}

bool zc_draft_applies(const zc_resolved *draft, const zc_key *key) {
    const char *type = zc_key_is_under(key, "optimizer") ? "optimizer.type" : "scheduler.type";
    return !key->kinds || (key->kinds >> (unsigned)zc_draft_number(draft, type) & 1);
}

zc_dtype zc_draft_dtype(const zc_resolved *draft) {
    if (zc_draft_number(draft, "bf16.enabled") != 0)
        return ZC_BF16;
    return zc_draft_number(draft, "fp16.enabled") != 0 ? ZC_F16 : ZC_F32;
}

bool zc_draft_computes_in_fp16(const zc_resolved *draft) {
    bool autocasts = zc_draft_number(draft, "torch_autocast.enabled") != 0;
    return zc_draft_dtype(draft) == ZC_F16 || (autocasts && zc_draft_number(draft, "torch_autocast.dtype") == ZC_F16);
}
