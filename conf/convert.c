/* From a value as people type it to the type of its key. */
#include <ctype.h>
#include <math.h>
#include <stdio.h>
#include <string.h>
#include <strings.h>

#include "conf/draft.h"

typedef struct word {
    char text[64];
} word;

/* Text without quotes has swallowed the rest of its line, so drop a comma or comment. */
static word word_of(const zc_value *value) {
    word result = {""};
    const char *text = value->text ? value->text + strspn(value->text, " \t") : "";
    size_t length = value->bare ? strcspn(text, "#/") : strlen(text);
    while (length && (isspace((unsigned char)text[length - 1]) || (value->bare && text[length - 1] == ',')))
        length--;
    if (length < sizeof result.text)
        memcpy(result.text, text, length);
    return result;
}

bool zc_parse_bytes(const char *text, double *bytes) {
    static const char prefixes[] = "kmgtp";
    char *unit;
    *bytes = zc_parse_number(text, &unit);
    if (unit == text)
        return false;
    unit += strspn(unit, " ");
    const char *prefix = *unit ? strchr(prefixes, tolower((unsigned char)*unit)) : NULL;
    if (prefix) {
        bool decimal = tolower((unsigned char)*++unit) == 'b';
        *bytes = floor(*bytes * pow(decimal ? 1000 : 1024, (double)(prefix - prefixes + 1)));
        unit += tolower((unsigned char)*unit) == 'i';
    }
    return isfinite(*bytes) && *bytes >= 0 && (!*unit || strcasecmp(unit, "b") == 0);
}

static bool to_bool(const zc_value *value, double *number) {
    static const zc_key spellings = {.words = "false=no=off=n=f=0=0.0|true=yes=on=y=t=1=1.0"};
    *number = zc_key_choice(&spellings, word_of(value).text);
    return *number >= 0;
}

static bool in_range(const zc_key *key, double number) {
    return number >= key->min && number <= key->max && !(key->flags & ZC_ABOVE_MIN && number == key->min) &&
           !(key->flags & ZC_BELOW_MAX && number == key->max);
}

static bool to_number(const zc_key *key, const zc_value *value, double *number) {
    *number = value->number;
    if (value->kind == ZC_VALUE_TEXT) {
        word typed = word_of(value);
        bool named_stage = key->max == 3 && strncasecmp(typed.text, "stage", strlen("stage")) == 0;
        char *digits = typed.text + (named_stage ? strlen("stage") : 0), *end;
        *number = zc_parse_number(digits, &end);
        if ((end == digits || *end) &&
            !(strcmp(key->path, "zerocast.memory_limit") == 0 && zc_parse_bytes(typed.text, number)))
            return false;
    } else if (value->kind != ZC_VALUE_NUMBER) {
        return false;
    }
    *number += 0.0; /* no negative zero */
    /* A count without a limit may be infinite, which is how Accelerate says "never". */
    return in_range(key, *number) && (key->type == ZC_KEY_INT ? *number == floor(*number) : isfinite(*number));
}

static bool to_numbers(const zc_key *key, const zc_value *value, zc_list *list) {
    if (value->kind != ZC_VALUE_LIST) {
        list->count = 1;
        return to_number(key, value, &list->values[0]);
    }
    for (const zc_value *item = value->first; item; item = item->next)
        if (list->count == ZC_MAX_LIST || !to_number(key, item, &list->values[list->count++]))
            return false;
    return list->count > 0;
}

static bool is_sound_text(const char *text) {
    size_t left = text ? strlen(text) : SIZE_MAX;
    for (size_t length; left && left <= ZC_MAX_TEXT && (length = zc_utf8_length(text, left)); left -= length)
        text += length;
    return left == 0;
}

static bool are_folders(const zc_value *value) {
    if (value->kind != ZC_VALUE_LIST)
        return is_sound_text(value->text);
    size_t count = 0, bytes = 0;
    for (const zc_value *item = value->first; item; item = item->next, count++) {
        if (item->kind != ZC_VALUE_TEXT || !*item->text || !is_sound_text(item->text))
            return false;
        bytes += strlen(item->text) + 1;
    }
    return count > 0 && count <= ZC_MAX_FOLDERS && bytes <= ZC_FOLDERS_BYTES;
}

static bool are_names(const zc_value *value) {
    for (const zc_value *item = value->first; item; item = item->next)
        if (item->kind != ZC_VALUE_TEXT || !is_sound_text(item->text))
            return false;
    return value->kind == ZC_VALUE_LIST || (value->kind == ZC_VALUE_TEXT && is_sound_text(value->text));
}

/* NOLINTNEXTLINE(misc-no-recursion): ZC_MAX_CONFIG_DEPTH bounds it */
static bool is_switched_on(const zc_key *key, const zc_value *value) {
    double number;
    if (value->kind != ZC_VALUE_MAP || !key->words)
        return value->first || (value->text && (!to_bool(value, &number) || number != 0));
    for (const zc_value *member = value->first; member; member = member->next) {
        size_t length = strlen(member->key), ending = strlen(key->words);
        bool is_switch = length >= ending && strcmp(member->key + length - ending, key->words) == 0;
        if (member->kind == ZC_VALUE_MAP && !zc_value_find(value, "enabled") && is_switched_on(key, member))
            return true;
        if (is_switch &&
            (strcmp(key->words, "enabled") == 0 ? to_bool(member, &number) && number != 0 : member->number > 1))
            return true;
    }
    return false;
}

static bool convert(const zc_key *key, const zc_value *value, zc_entry *entry) {
    switch (key->type) {
    case ZC_KEY_BOOL:
        return to_bool(value, &entry->number);
    case ZC_KEY_NUMBERS:
        return to_numbers(key, value, &entry->list);
    case ZC_KEY_CHOICE:
        entry->number = zc_key_choice(key, word_of(value).text);
        return entry->number >= 0;
    case ZC_KEY_TEXT:
        entry->text = value->text;
        return is_sound_text(value->text);
    case ZC_KEY_FOLDERS:
        entry->folders = value;
        return are_folders(value);
    case ZC_KEY_NAMES:
        entry->folders = value;
        return are_names(value);
    case ZC_KEY_ANY:
        entry->number = is_switched_on(key, value);
        return true;
    default:
        return to_number(key, value, &entry->number);
    }
}

static bool takes_text(const zc_key *key) {
    return key->type == ZC_KEY_TEXT || key->type == ZC_KEY_FOLDERS || key->type == ZC_KEY_NAMES;
}

static bool is_placeholder(const zc_key *key, const zc_value *value) {
    if (value->kind != ZC_VALUE_TEXT || key->type == ZC_KEY_ANY)
        return false;
    if (strstr(value->text, "{{") || strstr(value->text, "${"))
        return true;
    word typed = word_of(value);
    bool shouts = strchr(typed.text, '_') && isupper((unsigned char)typed.text[0]) &&
                  strspn(typed.text, "ABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_") == strlen(typed.text);
    return !takes_text(key) && (shouts || (typed.text[0] && strchr("$<%@", typed.text[0])));
}

static void append_found(const zc_value *value, zc_text *out) {
    if (value->text) {
        zc_text_printf(out, value->kind == ZC_VALUE_TEXT ? "\"%.80s\"" : "%.80s", value->text);
    } else if (value->kind == ZC_VALUE_MAP) {
        zc_text_printf(out, "a section");
    } else {
        zc_text_printf(out, "[");
        for (const zc_value *item = value->first; item && out->length < 80; item = item->next)
            zc_text_printf(out, "%.20s%s", item->text ? item->text : "...", item->next ? ", " : "");
        zc_text_printf(out, "]");
    }
}

bool zc_draft_convert(zc_resolved *draft, const zc_key *key, zc_entry *entry) {
    const zc_value *value = entry->written;
    if (value->kind == ZC_VALUE_NULL || (value->kind == ZC_VALUE_TEXT && !strcasecmp(word_of(value).text, "auto") &&
                                         (key->type != ZC_KEY_CHOICE || zc_key_choice(key, "auto") < 0))) {
        entry->automatic = value->kind != ZC_VALUE_NULL;
        entry->origin = ZC_FROM_NOWHERE;
        return true;
    }
    bool placeholder = is_placeholder(key, value);
    if (!placeholder && convert(key, value, entry))
        return true;
    zc_text found = {0}, domain = {0};
    append_found(value, &found);
    zc_key_append_domain(key, &domain);
    bool forgiven = key->flags & ZC_LENIENT && value->kind == ZC_VALUE_TEXT && !placeholder;
    if (forgiven) {
        entry->number = key->type == ZC_KEY_BOOL ? 1 : key->fallback;
        zc_draft_warn(draft, entry, "%s is %s, which counts as %s, as in DeepSpeed", key->path, zc_text_string(&found),
                      key->type == ZC_KEY_BOOL ? "true" : zc_key_choice_name(key, 0).text);
    } else {
        zc_draft_error(draft, entry, "%s is %s%s; it must be %s%s", key->path, zc_text_string(&found),
                       placeholder ? ", an unfilled template" : "", zc_text_string(&domain),
                       takes_text(key) ? " in UTF-8, of at most 1024 bytes" : "");
    }
    zc_text_free(&found);
    zc_text_free(&domain);
    return forgiven;
}
