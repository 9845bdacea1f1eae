/* The steps of resolving, and what they share. Paths given here must be in the table. */
#pragma once

#include "conf/config.h"

zc_entry *zc_draft_entry(const zc_resolved *draft, const char *path);
void zc_draft_reset(zc_resolved *draft, const zc_key *key);

static inline double zc_draft_number(const zc_resolved *draft, const char *path) {
    return zc_draft_entry(draft, path)->number;
}

/* By the user, in whichever dialect. */
static inline bool zc_draft_given(const zc_resolved *draft, const char *path) {
    return zc_draft_entry(draft, path)->origin >= ZC_FROM_DIALECT;
}

/* Yields to a value of a later origin. */
void zc_draft_offer(zc_resolved *draft, const char *path, zc_entry entry);
/* A rule's value for a key that nobody gave. */
void zc_draft_solve(zc_resolved *draft, const char *path, double number, const char *reason);
/* A rule's value, whatever was given. */
void zc_draft_force(zc_resolved *draft, const char *path, double number, const char *reason);

/* Both start the line with the place where `entry` was written, if it was. */
void zc_draft_error(zc_resolved *draft, const zc_entry *entry, const char *format, ...) ZC_PRINTF(3, 4);
void zc_draft_warn(zc_resolved *draft, const zc_entry *entry, const char *format, ...) ZC_PRINTF(3, 4);
enum { ZC_MAX_REMARKS = 50 }; /* of each kind; further ones are only counted */

zc_dialect zc_dialect_of(const zc_config *config);
/* Takes in a list of values whose keys are paths. */
void zc_draft_read(zc_resolved *draft, const zc_value *members, zc_origin origin);
/* Fills in `entry` from `entry->written`. False, after an error, if the key cannot have that value. */
bool zc_draft_convert(zc_resolved *draft, const zc_key *key, zc_entry *entry);
void zc_draft_translate(zc_resolved *draft);
void zc_draft_apply_rules(zc_resolved *draft);
typedef struct zc_stage_size {
    int64_t ranks, replicas; /* of a pipeline stage, and on its data axis */
} zc_stage_size;
zc_stage_size zc_draft_solve_mesh(zc_resolved *draft);
void zc_draft_solve_batch(zc_resolved *draft, int64_t replicas);
/* Whether the chosen optimizer or scheduler has this parameter. True of every other key. */
bool zc_draft_applies(const zc_resolved *draft, const zc_key *key);
/* The model's type, as the fp16 and bf16 sections stand. */
zc_dtype zc_draft_dtype(const zc_resolved *draft);
/* With such weights, or under autocast. Then the loss is scaled. */
bool zc_draft_computes_in_fp16(const zc_resolved *draft);
