#include "storage/checkpoint/folder.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "storage/files.h"

#define LATEST "latest"

zc_status zc_tag_check(const char *tag) {
    zc_tag shown;
    size_t length = (size_t)snprintf(shown.text, sizeof shown.text, "%s", tag);
    zc_make_printable(shown.text, strlen(shown.text));
    if (!length || strcmp(shown.text, tag) != 0 || tag[0] == '.' || strpbrk(tag, "/\n\t") || strcmp(tag, LATEST) == 0)
        return ZC_FAIL(ZC_ERR_INPUT,
                       "\"%s\" is no tag; a tag has 1 to %d printable bytes, no slash and no dot at its start, and is "
                       "not \"" LATEST "\"",
                       shown.text, ZC_MAX_TAG);
    return ZC_OK;
}

zc_status zc_folder_read_latest(const char *folder, zc_tag *tag) {
    zc_path path = zc_path_join(folder, LATEST);
    zc_text text = {0};
    *tag = (zc_tag){""};
    if (access(path.text, F_OK) != 0 && errno == ENOENT)
        return ZC_OK;
    zc_status status = zc_file_load(path.text, ZC_MAX_TAG + 2, &text);
    if (status == ZC_OK) {
        text.data[strcspn(text.data, "\r\n")] = '\0';
        if (zc_tag_check(text.data) == ZC_OK)
            snprintf(tag->text, sizeof tag->text, "%s", text.data);
        else
            status = ZC_FAIL(ZC_ERR_CHECKPOINT, "%s is damaged: %s", path.text, zc_last_error());
    }
    zc_text_free(&text);
    return status;
}

static int newest_first(const void *left, const void *right) {
    const zc_found *a = left, *b = right;
    return a->saved_at_ms != b->saved_at_ms ? (a->saved_at_ms < b->saved_at_ms) - (a->saved_at_ms > b->saved_at_ms)
                                            : strcmp(b->tag.text, a->tag.text);
}

static bool look_into(const char *folder, const char *name, zc_found *found) {
    zc_path path = zc_path_join(folder, name);
    if (zc_tag_check(name) != ZC_OK || access(zc_path_join(path.text, ZC_MANIFEST).text, F_OK) != 0)
        return false;
    zc_manifest manifest;
    bool readable = zc_manifest_load(path.text, &manifest) == ZC_OK;
    /* One that cannot be read may be the newest, so it comes first, where a reader will speak of it. */
    *found = (zc_found){{""}, readable, manifest.run, readable ? manifest.saved_at_ms : INT64_MAX, manifest.steps};
    snprintf(found->tag.text, sizeof found->tag.text, "%s", name);
    zc_manifest_free(&manifest);
    return true;
}

zc_status zc_folder_list(const char *folder, zc_found **found, size_t *count) {
    struct dirent **names;
    int entries = scandir(folder, &names, NULL, NULL);
    *found = NULL;
    *count = 0;
    if (entries < 0)
        return errno == ENOENT ? ZC_OK
                               : ZC_FAIL(ZC_ERR_INPUT, "cannot read the folder %s: %s", folder, strerror(errno));
    *found = calloc((size_t)entries + 1, sizeof **found);
    for (int i = 0; i < entries; i++) {
        *count += *found && look_into(folder, names[i]->d_name, &(*found)[*count]);
        free(names[i]);
    }
    free(names);
    if (!*found)
        return ZC_NO_MEMORY();
    qsort(*found, *count, sizeof **found, newest_first);
    return ZC_OK;
}

static DIR *open_subfolder(const char *folder, const char *name) {
    int fd = open(zc_path_join(folder, name).text, O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC);
    DIR *listing = fd < 0 ? NULL : fdopendir(fd);
    if (fd >= 0 && !listing)
        close(fd);
    return listing;
}

/* Removes shard files of earlier saves, and nothing else. Another run's go only from the tag that was just written. */
static void remove_shards(const zc_commit *commit, const char *tag) {
    DIR *listing = open_subfolder(commit->folder, tag);
    bool any_run = strcmp(tag, commit->tag.text) == 0, removed = false;
    uint64_t run, id;
    for (const struct dirent *entry; listing && (entry = readdir(listing));)
        if (zc_shard_file_parse(entry->d_name, &run, &id) && id != commit->id && (any_run || run == commit->run))
            removed |= unlinkat(dirfd(listing), entry->d_name, 0) == 0;
    if (listing)
        closedir(listing);
    if (removed)
        rmdir(zc_path_join(commit->folder, tag).text);
}

static void retire_old_ones(const zc_commit *commit) {
    zc_found *found;
    size_t count;
    zc_tag latest;
    if (zc_folder_read_latest(commit->folder, &latest) != ZC_OK ||
        zc_folder_list(commit->folder, &found, &count) != ZC_OK)
        return;
    int64_t kept = 1;
    for (const zc_found *old = found; old < found + count; old++) {
        if (!old->readable || old->run != commit->run || strcmp(old->tag.text, commit->tag.text) == 0 ||
            ++kept <= commit->keep || strcmp(old->tag.text, latest.text) == 0)
            continue;
        DIR *listing = open_subfolder(commit->folder, old->tag.text);
        if (listing && unlinkat(dirfd(listing), ZC_MANIFEST, 0) == 0)
            fsync(dirfd(listing));
        if (listing)
            closedir(listing);
    }
    free(found);
}

/* Those just retired, and those that a crash left unfinished. */
static void remove_headless_ones(const zc_commit *commit) {
    DIR *listing = opendir(commit->folder);
    for (const struct dirent *entry; listing && (entry = readdir(listing));) {
        zc_path path = zc_path_join(commit->folder, entry->d_name);
        if (entry->d_name[0] != '.' && access(zc_path_join(path.text, ZC_MANIFEST).text, F_OK) != 0 && errno == ENOENT)
            remove_shards(commit, entry->d_name);
    }
    if (listing)
        closedir(listing);
}

zc_status zc_folder_commit(const zc_commit *commit, bool *committed) {
    zc_path path = zc_path_join(commit->folder, commit->tag.text);
    bool replaced;
    ZC_TRY(zc_folder_sync(path.text));
    ZC_TRY(zc_folder_sync(commit->folder));
    ZC_TRY(zc_file_replace(path.text, ZC_MANIFEST, commit->manifest.data, commit->manifest.length, committed));
    if (commit->marks_latest)
        ZC_TRY(zc_file_replace(commit->folder, LATEST, commit->tag.text, strlen(commit->tag.text), &replaced));
    remove_shards(commit, commit->tag.text);
    if (commit->keep)
        retire_old_ones(commit);
    remove_headless_ones(commit);
    return ZC_OK;
}
