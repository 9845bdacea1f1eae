/* A folder of checkpoints: one subfolder for each tag, and the file `latest`. */
#pragma once

#include "storage/checkpoint/manifest.h"

typedef struct zc_tag {
    char text[ZC_MAX_TAG + 1];
} zc_tag;

zc_status zc_tag_check(const char *tag);
/* An empty tag if there is no such file. */
zc_status zc_folder_read_latest(const char *folder, zc_tag *tag);

typedef struct zc_found {
    zc_tag tag;
    bool readable; /* its manifest is */
    uint64_t run;
    int64_t saved_at_ms, steps;
} zc_found;

/* The subfolders that have a manifest, newest first. The caller frees the list. A missing folder has none. */
zc_status zc_folder_list(const char *folder, zc_found **found, size_t *count);

typedef struct zc_commit {
    const char *folder;
    zc_tag tag;
    uint64_t run, id;
    zc_text manifest;
    bool marks_latest;
    int64_t keep; /* of this run's checkpoints; 0 is all */
} zc_commit;

/* Once every rank's file is durable. `*committed` says whether the manifest is in place, even after a failure. */
zc_status zc_folder_commit(const zc_commit *commit, bool *committed);
