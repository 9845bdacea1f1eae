/* How jobs share a checkpoint's folder without locks, which many cluster file systems refuse or keep to one node.
 *
 * A save begins with a claim: a hidden file beside its shards. It commits by renaming that file to the manifest.
 * Whoever wants the shards gone takes the claim away first. So a save either fails, or has shards that no one will
 * remove.
 *
 * Shards are removed only where a flag calls for it, since a folder that is being copied has shards before its
 * manifest. Each flag has a name of its own, so that one job's tidying cannot take away what another has just asked
 * for. A job whose claim was revoked may yet make shards, so the revoked claim stays until that job is done. */
#pragma once

#include "storage/checkpoint/manifest.h"
#include "storage/files.h"

typedef struct zc_claim {
    uint64_t run, id;
} zc_claim;

/* Who saves. Two jobs that resume from one checkpoint have the same run, and yet must not replace each other's work. */
typedef struct zc_owner {
    uint64_t run;     /* 0 until the first save or resume */
    uint64_t last_id; /* 0 until the first save; all ids of an owner share their upper half */
    int64_t resumed_at_ms;
} zc_owner;

uint64_t zc_owner_next_id(const zc_owner *owner);
/* Whether it made that save itself, or has inherited it by resuming its run. */
bool zc_owner_has(const zc_owner *owner, zc_claim save, int64_t saved_at_ms);

zc_path zc_claim_path(const char *folder, zc_claim claim);
/* With the folder, if need be. */
zc_status zc_claim_make(const char *folder, zc_claim claim);
/* A NULL `id` stands for any. */
bool zc_claim_exists(const char *folder, const uint64_t *id);
/* Revoked or not. */
void zc_claim_give_up(const char *folder, zc_claim own);
void zc_claims_revoke_others(const char *folder, zc_claim own);
/* Those of a process that is known to have ended, that `owner` has inherited, or that have been idle for an hour. */
void zc_claims_revoke_abandoned(const char *folder, const zc_owner *owner);

/* Renames a claim or a manifest to a flag. */
bool zc_discard(const char *folder, const char *path);
/* A flag for the shards that this save is about to replace. It stays for as long as the claim. */
void zc_flag_for_tidying(const char *folder, zc_claim claim);
/* If it is flagged, removes the shards that have neither a claim nor the manifest, and then the folder if it is empty.
 */
void zc_tidy(const char *folder);

typedef struct zc_shard_count {
    size_t files;
    uint64_t bytes;
    bool has_other_run; /* than the one asked about */
} zc_shard_count;

/* All in the folder but those of `except.id`. */
zc_shard_count zc_count_shards(const char *folder, zc_claim except);
