/* The one table of config keys. It drives parsing, validation, `zerocast plan` and docs/config.md. */
#pragma once

#include "base/text.h"
#include "conf/settings.h"

typedef enum zc_key_type {
    ZC_KEY_BOOL,
    ZC_KEY_INT,
    ZC_KEY_NUMBER,
    ZC_KEY_NUMBERS, /* a list, or one number */
    ZC_KEY_CHOICE,
    ZC_KEY_TEXT,
    ZC_KEY_FOLDERS, /* a list, or one text */
    ZC_KEY_NAMES,   /* likewise, of any length */
    ZC_KEY_ANY      /* a section or value that is not looked into, except for its switch */
} zc_key_type;

typedef enum zc_fate {
    ZC_HONOURED,
    ZC_NO_EFFECT, /* results are the same without it */
    ZC_REFUSED,   /* unless it has its default, or is switched off */
    ZC_IGNORED    /* by DeepSpeed too */
} zc_fate;

typedef enum zc_dialect { ZC_DEEPSPEED, ZC_FAIRSCALE, ZC_TRUSTFORMERS } zc_dialect;

enum {
    ZC_ABOVE_MIN = 1,
    ZC_BELOW_MAX = 2,
    ZC_REQUIRED = 4,   /* by the optimizers or schedulers that have it */
    ZC_TRANSLATED = 8, /* into other keys, so a resolved config lacks it */
    ZC_LENIENT = 16,   /* an unknown word counts as `true`, or as the default choice, as in DeepSpeed */
    ZC_PASSED_ON = 32  /* an ANY that a resolved config has as it was written, for the caller */
};

typedef struct zc_key {
    const char *path;
    size_t length;
    zc_fate fate;
    zc_key_type type;
    double fallback; /* NaN if there is no default; of a choice, its number */
    double min, max;
    /* CHOICE: "first=another spelling|second". TEXT: the default. ANY: how the name of its switch ends. */
    const char *words;
    size_t field; /* where it lands in zc_settings, plus one */
    unsigned flags;
    unsigned kinds; /* of a parameter: a bit for each optimizer or scheduler that has it */
    zc_dialect dialect;
    const char *doc;
} zc_key;

typedef struct zc_alias {
    const char *old_path, *path;
} zc_alias;

extern const zc_key zc_keys[];
extern const size_t zc_key_count;
extern const zc_alias zc_aliases[];
extern const size_t zc_alias_count;

/* NULL if there is none. */
const zc_key *zc_key_find(const char *path);
bool zc_key_is_under(const zc_key *key, const char *section);
/* The real key or section that `path` was most likely meant to be. */
void zc_key_append_nearest(const char *path, zc_text *out);
/* The number of a choice in any spelling and case, or -1. */
int zc_key_choice(const zc_key *key, const char *word);
zc_label zc_key_choice_name(const zc_key *key, int choice);
/* "a whole number from 0 to 3" */
void zc_key_append_domain(const zc_key *key, zc_text *out);
