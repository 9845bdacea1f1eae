/* A config as it was written: a tree of values that remember their place in the text. */
#pragma once

#include "base/text.h"

enum { ZC_MAX_CONFIG_BYTES = 1 << 20, ZC_MAX_CONFIG_DEPTH = 16, ZC_MAX_CONFIG_VALUES = 8192 };

typedef enum zc_value_kind {
    ZC_VALUE_NULL,
    ZC_VALUE_BOOL,
    ZC_VALUE_NUMBER,
    ZC_VALUE_TEXT,
    ZC_VALUE_LIST,
    ZC_VALUE_MAP
} zc_value_kind;

typedef struct zc_value {
    zc_value_kind kind;
    char *key;     /* within a map */
    char *text;    /* of any single value, as written */
    double number; /* also of a boolean */
    bool bare;     /* text without quotes, which ran to the end of its line */
    int line, column;
    struct zc_value *first, *next;
} zc_value;

/* Reads Hjson, of which JSON is a part, from UTF-8, UTF-16 or UTF-32. `name` starts each error. */
zc_status zc_value_parse(const char *name, const char *bytes, size_t size, zc_value **map);
zc_status zc_value_load(const char *path, zc_value **map);
/* One value from a command line. What is not a number, a list or the like is text. */
zc_status zc_value_parse_one(const char *name, const char *text, zc_value **value);
/* Frees the values that follow it too. */
void zc_value_free(zc_value *value);
/* NULL unless `map` is a map that has the key. */
const zc_value *zc_value_find(const zc_value *map, const char *key);

/* Appends UTF-8 without a byte-order mark or NULs. */
zc_status zc_decode_text(const char *name, const char *bytes, size_t size, zc_text *text);
