#include "storage/checkpoint/commit.h"

#include <dirent.h>
#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "cpu/kernels.h"

static zc_path tag_folder(const zc_commit *commit) {
    return zc_path_join(commit->folder, commit->tag.text);
}

static zc_claim claim_of(const zc_commit *commit) {
    return (zc_claim){commit->owner.run, commit->owner.last_id};
}

/* A checkpoint that has been copied or moved has another. 0 if it is unknown. */
static uint64_t place_of(const char *folder, const char *tag) {
    zc_path real;
    if (!realpath(folder, real.text))
        return 0;
    zc_path path = zc_path_join(real.text, tag);
    return zc_kernels_plain.checksum(path.text, strlen(path.text), 0);
}

static zc_status check_ownership(const zc_commit *commit) {
    zc_path path = tag_folder(commit);
    if (commit->overwrites || (access(zc_path_join(path.text, ZC_MANIFEST).text, F_OK) != 0 && errno == ENOENT))
        return ZC_OK;
    zc_manifest old;
    zc_status status = zc_manifest_load(path.text, &old);
    bool is_same_run = status == ZC_OK && old.run == commit->owner.run;
    /* The names of the shards tell whose a damaged one is. */
    bool is_ours = status == ZC_OK
                       ? zc_owner_has(&commit->owner, (zc_claim){old.run, old.id}, old.saved_at_ms)
                       : status == ZC_ERR_CHECKPOINT && !zc_count_shards(path.text, claim_of(commit)).has_other_run;
    zc_manifest_free(&old);
    if (is_ours)
        return ZC_OK;
    return ZC_FAIL(ZC_ERR_INPUT, "%s %s, save elsewhere, or set zerocast.checkpoint.overwrite", path.text,
                   is_same_run ? "was saved by another job of this run; stop one of them"
                               : "is another run's checkpoint; resume from it");
}

zc_status zc_commit_begin(zc_commit *commit) {
    ZC_TRY(check_ownership(commit));
    ZC_TRY(zc_claim_make(tag_folder(commit).text, claim_of(commit)));
    commit->place = commit->is_automatic ? place_of(commit->folder, commit->tag.text) : 0;
    return ZC_OK;
}

void zc_commit_abandon(const zc_commit *commit) {
    zc_path path = tag_folder(commit);
    zc_claim_give_up(path.text, claim_of(commit));
    zc_tidy(path.text);
}

void zc_commit_remove_leftovers(const zc_commit *commit) {
    DIR *listing = opendir(commit->folder);
    for (const struct dirent *entry; listing && (entry = readdir(listing));) {
        zc_path path = zc_path_join(commit->folder, entry->d_name);
        /* The folder itself has the claims on `latest`. */
        if (entry->d_type == DT_REG || (entry->d_name[0] == '.' && entry->d_name[1]))
            continue;
        zc_claims_revoke_abandoned(path.text, &commit->owner);
        zc_tidy(path.text);
    }
    if (listing)
        closedir(listing);
}

static bool is_prunable(const zc_commit *commit, const zc_found *old) {
    return old->readable && old->place && old->place == place_of(commit->folder, old->tag.text) &&
           zc_owner_has(&commit->owner, (zc_claim){old->run, old->id}, old->saved_at_ms);
}

/* A symbolic link gives a checkpoint a name of the user's. */
static bool is_linked(const zc_found *old, const zc_found *found, size_t count) {
    for (size_t i = 0; i < count; i++)
        if (found[i].is_link && found[i].id == old->id)
            return true;
    return false;
}

/* The list is a moment old, and a job that may overwrite could be at this tag. */
static void discard_if_unchanged(const char *folder, const zc_found *old) {
    zc_path path = zc_path_join(folder, old->tag.text);
    zc_manifest now = {0};
    if (!zc_claim_exists(path.text, NULL) && zc_manifest_load(path.text, &now) == ZC_OK && now.id == old->id)
        zc_discard(path.text, zc_path_join(path.text, ZC_MANIFEST).text);
    zc_manifest_free(&now);
}

static void prune(const zc_commit *commit) {
    zc_found *found;
    size_t count;
    zc_tag latest;
    if (zc_folder_read_latest(commit->folder, &latest) != ZC_OK ||
        zc_folder_list(commit->folder, &found, &count) != ZC_OK)
        return;
    int64_t kept = commit->is_automatic;
    for (const zc_found *old = found; old < found + count; old++)
        if (is_prunable(commit, old) && strcmp(old->tag.text, commit->tag.text) != 0 && ++kept > commit->keep &&
            strcmp(old->tag.text, latest.text) != 0 && !is_linked(old, found, count))
            discard_if_unchanged(commit->folder, old);
    free(found);
}

/* Of two jobs that come here, at least one revokes the other's claim, or sees its manifest. */
static zc_status place_manifest(const zc_commit *commit, bool *committed) {
    zc_path path = tag_folder(commit), claim = zc_claim_path(path.text, claim_of(commit));
    zc_status status = ZC_ERR_CHECKPOINT;
    if (access(claim.text, F_OK) == 0) {
        zc_claims_revoke_others(path.text, claim_of(commit));
        ZC_TRY(check_ownership(commit));
        zc_flag_for_tidying(path.text, claim_of(commit));
        status = zc_file_fill_and_rename(claim.text, path.text, ZC_MANIFEST, &commit->manifest, committed);
    }
    if (status != ZC_OK && !*committed && access(claim.text, F_OK) != 0)
        return ZC_FAIL(ZC_ERR_CHECKPOINT, "another job has saved to %s at the same time, or has removed it", path.text);
    return status;
}

static zc_status mark_latest(const zc_commit *commit) {
    zc_path part = zc_claim_path(commit->folder, claim_of(commit));
    zc_tag tag = commit->tag;
    ZC_TRY(zc_claim_make(commit->folder, claim_of(commit)));
    return zc_file_fill_and_rename(part.text, commit->folder, ZC_LATEST,
                                   &(zc_text){.data = tag.text, .length = strlen(tag.text)}, &(bool){false});
}

zc_status zc_commit_finish(const zc_commit *commit, bool *committed) {
    zc_path path = tag_folder(commit);
    ZC_TRY(zc_folder_sync(path.text));
    ZC_TRY(zc_folder_sync(commit->folder));
    ZC_TRY(place_manifest(commit, committed));
    ZC_TRY(commit->marks_latest ? mark_latest(commit) : ZC_OK);
    if (commit->keep)
        prune(commit);
    zc_commit_remove_leftovers(commit);
    return ZC_OK;
}
