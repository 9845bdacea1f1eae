/* Prints docs/config.md: its own text up to the marker, and then the table of keys. */
#include <math.h>
#include <stdio.h>
#include <string.h>

#include "conf/keys.h"

static const char marker[] = "<!-- `./dev docs` writes the rest from conf/keys.c. -->\n";

static void print_default(const zc_key *key) {
    if (key->type == ZC_KEY_TEXT && key->words && *key->words)
        printf("%s", key->words);
    else if (isnan(key->fallback))
        return;
    else if (key->type == ZC_KEY_BOOL)
        printf("%s", key->fallback != 0 ? "true" : "false");
    else if (key->type == ZC_KEY_CHOICE)
        printf("%s", zc_key_choice_name(key, (int)key->fallback).text);
    else
        printf("%s", key->fallback < 0x1p63 ? zc_number_label(key->fallback).text : "no limit");
}

static void print_owners(const zc_key *key) {
    const zc_key *type = zc_key_find(zc_key_is_under(key, "optimizer") ? "optimizer.type" : "scheduler.type");
    const char *separator = " (";
    for (int kind = 0; key->kinds && zc_key_choice_name(type, kind).text[0]; kind++) {
        if (key->kinds >> kind & 1) {
            printf("%s%s", separator, zc_key_choice_name(type, kind).text);
            separator = ", ";
        }
    }
    printf("%s", key->kinds ? ")" : "");
}

static void print_keys(const char *title, zc_dialect dialect, unsigned fates) {
    bool in_full = fates & 1 << ZC_HONOURED;
    printf("\n## %s\n\n%s\n", title,
           in_full ? "| Key | Value | Default | Meaning |\n|---|---|---|---|" : "| Key | Why |\n|---|---|");
    for (const zc_key *key = zc_keys; key < zc_keys + zc_key_count; key++) {
        if (key->dialect != dialect || !(fates >> key->fate & 1))
            continue;
        printf("| `%s` | ", key->path);
        if (in_full) {
            zc_text domain = {0};
            zc_key_append_domain(key, &domain);
            printf("%s | ", zc_text_string(&domain));
            zc_text_free(&domain);
            print_default(key);
            printf(" | %s", key->fate == ZC_NO_EFFECT ? "Without effect here: " : "");
        }
        printf("%s", key->doc);
        print_owners(key);
        printf(" |\n");
    }
}

int main(int argc, char **argv) {
    FILE *page = argc == 2 ? fopen(argv[1], "re") : NULL;
    char line[4096] = "";
    while (page && strcmp(line, marker) != 0 && fgets(line, sizeof line, page))
        fputs(line, stdout);
    if (page)
        fclose(page);
    if (strcmp(line, marker) != 0) {
        fprintf(stderr, "config-page takes a file that has the line %s", marker);
        return 2;
    }
    print_keys("Honoured", ZC_DEEPSPEED, 1 << ZC_HONOURED);
    print_keys("Without effect here", ZC_DEEPSPEED, 1 << ZC_NO_EFFECT);
    print_keys("Refused", ZC_DEEPSPEED, 1 << ZC_REFUSED);
    print_keys("Ignored, with a warning", ZC_DEEPSPEED, 1 << ZC_IGNORED);
    print_keys("FairScale's keys", ZC_FAIRSCALE, ~0U);
    print_keys("TrustformeRS's keys", ZC_TRUSTFORMERS, ~0U);
    printf("\n## Other names\n\n| Name | Stands for |\n|---|---|\n");
    for (size_t i = 0; i < zc_alias_count; i++)
        printf("| `%s` | `%s` |\n", zc_aliases[i].old_path, zc_aliases[i].path);
    return 0;
}
