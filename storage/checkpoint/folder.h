/* A folder of checkpoints: one subfolder for each tag, and the file `latest`. */
#pragma once

#include "storage/checkpoint/manifest.h"

#define ZC_LATEST "latest"

typedef struct zc_tag {
    char text[ZC_MAX_TAG + 1];
} zc_tag;

zc_status zc_tag_check(const char *tag);
zc_tag zc_automatic_tag(uint64_t steps);
/* Of the views that succeed one, the first to ask gets the folder. */
zc_status zc_folder_claim_succession(const char *folder, uint64_t former_view, uint64_t view, bool *is_ours);
/* An empty tag if there is no such file. */
zc_status zc_folder_read_latest(const char *folder, zc_tag *tag);

typedef struct zc_found {
    zc_tag tag;
    bool readable; /* its manifest is */
    bool is_link;
    uint64_t run, id, place;
    int64_t saved_at_ms, steps;
} zc_found;

/* The subfolders that have a manifest, newest first. The caller frees the list. A missing folder has none. */
zc_status zc_folder_list(const char *folder, zc_found **found, size_t *count);
