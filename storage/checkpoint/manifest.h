/* What a checkpoint holds, and in which files; docs/checkpoints.md has the format. */
#pragma once

#include "plan/schedule.h"
#include "plan/slicing.h"
#include "storage/safetensors.h"

/* Of steps, samples and the like. It leaves a run room to count on. */
#define ZC_MAX_COUNT (INT64_MAX / 2)

#define ZC_MANIFEST "manifest.json"
enum { ZC_CHECKPOINT_VERSION = 2, ZC_MAX_MANIFEST_BYTES = 512 << 20, ZC_MAX_SLICE_RUNS = 4, ZC_MAX_TAG = 200 };

/* Each of `files` files, from `file` on, has the tensor's next `count` elements. If the tensor was split into N parts,
 * that holds for the first part and every Nth file; each further part is one file later. */
typedef struct zc_slice_run {
    int64_t file, files, count;
} zc_slice_run;

typedef struct zc_listed_tensor {
    const char *name;
    const char *tied_to; /* if so, it has nothing else */
    int dims;
    int64_t shape[ZC_MAX_DIMS]; /* of the global tensor */
    zc_slicing split;
    uint64_t count, updates;
    bool frozen, left_out;
    int states;    /* that are stored for each element */
    int64_t owner; /* the file that has its optimizer's attachments, or -1 */
    int run_count;
    zc_slice_run runs[ZC_MAX_SLICE_RUNS];
} zc_listed_tensor;

/* A group whose values the caller has changed. */
typedef struct zc_listed_group {
    int group;
    double lr, weight_decay, betas[2];
} zc_listed_group;

typedef struct zc_manifest {
    uint64_t run, id;    /* of the training run, and of this save */
    uint64_t place;      /* a digest of the path at which it may be pruned, or 0 */
    int64_t saved_at_ms; /* rises within a run */
    int64_t file_count, steps, skipped_steps, samples, updates, states;
    const char *optimizer;
    bool has_scaler;
    zc_scaler scaler;
    json_t *config;
    zc_listed_tensor *tensors;
    zc_listed_group *groups;
    size_t tensor_count, group_count;
    json_t *root, *numbers; /* of one that was read: they own its texts, and find a tensor by name */
} zc_manifest;

zc_status zc_manifest_encode(const zc_manifest *manifest, zc_text *out);
/* ZC_ERR_INPUT for a later version, and ZC_ERR_CHECKPOINT for damage. The caller frees it, also on failure. */
zc_status zc_manifest_decode(const char *path, const char *text, size_t length, zc_manifest *manifest);
zc_status zc_manifest_load(const char *folder, zc_manifest *manifest);
void zc_manifest_free(zc_manifest *manifest);
/* Rewrites the checksum at the start of a manifest's text. */
void zc_manifest_seal(char *text, size_t length);
/* NULL if there is none. */
const zc_listed_tensor *zc_manifest_find(const zc_manifest *manifest, const char *name);

/* A file's name follows from numbers alone, so no manifest can point out of its folder. */
typedef struct zc_file_name {
    char text[80];
} zc_file_name;

zc_file_name zc_shard_file_name(uint64_t run, uint64_t id, int64_t file);
/* False unless `name` is such a name. */
bool zc_shard_file_parse(const char *name, uint64_t *run, uint64_t *id);
