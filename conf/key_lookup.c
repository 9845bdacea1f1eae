/* Finds keys and choices in the table, and describes them. */
#include <math.h>
#include <stdio.h>
#include <string.h>
#include <strings.h>

#include "base/numbers.h"
#include "conf/keys.h"

enum { LONGEST_COMPARED = 96 };

const zc_key *zc_key_find(const char *path) {
    size_t length = strlen(path);
    for (size_t i = 0; i < zc_key_count; i++)
        if (zc_keys[i].length == length && zc_keys[i].path[length - 1] == path[length - 1] &&
            strcmp(zc_keys[i].path, path) == 0)
            return &zc_keys[i];
    return NULL;
}

bool zc_key_is_under(const zc_key *key, const char *section) {
    size_t length = strlen(section);
    return key->length > length && key->path[length] == '.' && strncmp(key->path, section, length) == 0;
}

/* Exact only below `enough`. */
static size_t edit_distance(const char *a, const char *b, size_t b_length, size_t enough) {
    size_t a_length = strnlen(a, LONGEST_COMPARED);
    if (zc_max(a_length, b_length) - zc_min(a_length, b_length) >= enough)
        return enough;
    size_t row[LONGEST_COMPARED + 1];
    b_length = zc_min(b_length, LONGEST_COMPARED);
    for (size_t j = 0; j <= b_length; j++)
        row[j] = j;
    for (size_t i = 0; i < a_length; i++) {
        size_t diagonal = row[0]++;
        for (size_t j = 1; j <= b_length; j++) {
            size_t replaced = diagonal + ((a[i] | 0x20) != (b[j - 1] | 0x20));
            diagonal = row[j];
            row[j] = zc_min(replaced, zc_min(row[j], row[j - 1]) + 1);
        }
    }
    return row[b_length];
}

void zc_key_append_nearest(const char *path, zc_text *out) {
    const char *dot = strrchr(path, '.'), *leaf = dot ? dot + 1 : path, *best = "";
    size_t best_score = (size_t)2 * LONGEST_COMPARED, best_length = 0;
    for (const zc_key *key = zc_keys; key < zc_keys + zc_key_count; key++) {
        if (key->fate == ZC_IGNORED || key->dialect == ZC_TRUSTFORMERS)
            continue;
        for (size_t start = 0, end = 0; key->path[end]; start = end + 1) {
            end = start + strcspn(key->path + start, ".");
            if (key > zc_keys && key->path[end] && strncmp(key[-1].path, key->path, end + 1) == 0)
                continue; /* a section that has been tried */
                          /* A right name in the wrong section counts like a slip or two. */
            size_t score = zc_min(edit_distance(path, key->path, end, best_score),
                                  edit_distance(leaf, key->path + start, end - start, best_score) + 2);
            if (score < best_score) {
                best_score = score;
                best = key->path;
                best_length = end;
            }
        }
    }
    zc_text_append(out, best, best_length);
}

int zc_key_choice(const zc_key *key, const char *word) {
    const char *at = key->words;
    for (int choice = 0;; choice += *at++ == '|') {
        size_t length = strcspn(at, "=|");
        if (length == strlen(word) && strncasecmp(at, word, length) == 0)
            return choice;
        at += length;
        if (!*at)
            return -1;
    }
}

zc_label zc_key_choice_name(const zc_key *key, int choice) {
    zc_label name = {""};
    const char *at = key->words;
    for (; at && choice > 0; choice--)
        at = strchr(at + 1, '|');
    if (at) {
        at += *at == '|';
        snprintf(name.text, sizeof name.text, "%.*s", (int)strcspn(at, "=|"), at);
    }
    return name;
}

static void append_range(const zc_key *key, zc_text *out) {
    if (key->min == 0 && !(key->flags & ZC_ABOVE_MIN) && isinf(key->max)) {
        zc_text_printf(out, ", 0 or more");
        return;
    }
    zc_text_printf(out, " %s %s", key->flags & ZC_ABOVE_MIN ? "above" : "from", zc_number_label(key->min).text);
    if (!isinf(key->max))
        zc_text_printf(out, " %s %s", key->flags & ZC_BELOW_MAX ? "to below" : "to", zc_number_label(key->max).text);
}

void zc_key_append_domain(const zc_key *key, zc_text *out) {
    static const char *const names[] = {"true or false",
                                        "a whole number",
                                        "a number",
                                        "one or a list of numbers",
                                        "one of",
                                        "text",
                                        "a folder, or a list of up to 16",
                                        "a name, or a list of names",
                                        "anything"};
    zc_text_printf(out, "%s", names[key->type]);
    if (key->type == ZC_KEY_INT || key->type == ZC_KEY_NUMBER || key->type == ZC_KEY_NUMBERS)
        append_range(key, out);
    for (int i = 0; key->type == ZC_KEY_CHOICE && zc_key_choice_name(key, i).text[0]; i++)
        zc_text_printf(out, "%s %s", i ? "," : "", zc_key_choice_name(key, i).text);
}
