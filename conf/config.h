/* A config as the caller holds it, and what resolving it for a job gives. */
#pragma once

#include "conf/keys.h"
#include "conf/value.h"

struct zc_config {
    char *name;
    zc_value *root;
    zc_value *overrides, *suggestions; /* lists, in the order given; their keys are whole paths */
};

typedef struct zc_preset {
    const char *name, *text;
} zc_preset;

/* Ends with a NULL name. */
extern const zc_preset zc_presets[];

/* Where a value came from. A later origin wins. */
typedef enum zc_origin {
    ZC_FROM_NOWHERE,
    ZC_FROM_DEFAULT,
    ZC_FROM_RULE,
    ZC_FROM_HOST,
    ZC_FROM_DIALECT,
    ZC_FROM_FILE,
    ZC_FROM_OVERRIDE
} zc_origin;

typedef struct zc_entry {
    zc_origin origin;
    bool automatic;          /* it was written as "auto" */
    const zc_value *written; /* if it was */
    const char *reason;      /* the rule, or the dialect's key */
    double number;           /* also of a boolean or a choice */
    const char *text;
    zc_list list;
    const zc_value *folders; /* a list, or one text */
} zc_entry;

/* What a config's meaning depends on. */
typedef struct zc_job {
    int ranks;
    bool custom_optimizer;
    bool own_rates; /* some group has a learning rate of its own */
    int groups;
    bool only_mesh; /* nothing else is solved or checked */
} zc_job;

/* It points into its config, which must outlive it. */
typedef struct zc_resolved {
    const zc_config *config;
    zc_job job;
    zc_dialect dialect;
    zc_settings settings;
    zc_text errors, warnings; /* a line each */
    int error_count, warning_count;
    zc_entry entries[]; /* one for each key of the table */
} zc_resolved;

/* The error lists every fault of the config. */
zc_status zc_config_resolve(const zc_config *config, zc_job job, zc_resolved **resolved);
void zc_resolved_destroy(zc_resolved **resolved);
/* Fits settings to another number of ranks and stages, with the same batch. */
void zc_settings_resize(zc_settings *settings, int ranks, int stages);
/* Logs the warnings, and the keys that were set to no effect. */
void zc_resolved_log(const zc_resolved *resolved);

/* Whether a key is part of the resolved config. */
bool zc_resolved_has(const zc_resolved *resolved, const zc_key *key);
/* Whether it departs from its default. */
bool zc_resolved_changes(const zc_resolved *resolved, const zc_key *key);
void zc_resolved_append_value(const zc_resolved *resolved, const zc_key *key, zc_text *out);
void zc_resolved_append_origin(const zc_resolved *resolved, const zc_key *key, zc_text *out);
/* In DeepSpeed's current names, one key a line. It resolves to itself. */
void zc_resolved_append_json(const zc_resolved *resolved, int indent, zc_text *out);

/* "80GiB", "1.5 TB" or plain bytes. False if it is none of these. */
bool zc_parse_bytes(const char *text, double *bytes);
