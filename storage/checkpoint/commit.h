/* Rank 0's part in a save: it claims the tag, commits, and prunes. */
#pragma once

#include "storage/checkpoint/claims.h"
#include "storage/checkpoint/folder.h"

typedef struct zc_commit {
    const char *folder;
    zc_tag tag;
    zc_owner owner; /* its last id is this save's */
    bool is_automatic, marks_latest, overwrites;
    int64_t keep;   /* of the owner's automatic tags; 0 is all */
    uint64_t place; /* for the manifest, from zc_commit_begin */
    zc_text manifest;
} zc_commit;

/* Before any rank makes its file. ZC_ERR_INPUT if the tag is another's. */
zc_status zc_commit_begin(zc_commit *commit);
/* Removes what unfinished saves have left in any of the folder's tags. */
void zc_commit_remove_leftovers(const zc_commit *commit);
/* Once every rank's file is durable. `*committed` says whether the manifest is in place, even after a failure. */
zc_status zc_commit_finish(const zc_commit *commit, bool *committed);
/* Does nothing to a save that is committed, or has not begun. */
void zc_commit_abandon(const zc_commit *commit);
