#include "storage/checkpoint/folder.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "storage/files.h"

zc_status zc_tag_check(const char *tag) {
    zc_tag shown;
    size_t length = (size_t)snprintf(shown.text, sizeof shown.text, "%s", tag);
    zc_make_printable(shown.text, strlen(shown.text));
    if (!length || strcmp(shown.text, tag) != 0 || tag[0] == '.' || strpbrk(tag, "/\n\t") ||
        strcmp(tag, ZC_LATEST) == 0)
        return ZC_FAIL(ZC_ERR_INPUT,
                       "\"%s\" is no tag; a tag has 1 to %d printable bytes, no slash and no dot at its start, and is "
                       "not \"" ZC_LATEST "\"",
                       shown.text, ZC_MAX_TAG);
    return ZC_OK;
}

zc_tag zc_automatic_tag(uint64_t steps) {
    zc_tag tag;
    snprintf(tag.text, sizeof tag.text, "global_step%llu", (unsigned long long)steps);
    return tag;
}

zc_status zc_folder_read_latest(const char *folder, zc_tag *tag) {
    zc_path path = zc_path_join(folder, ZC_LATEST);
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
    struct stat facts;
    /* One that cannot be read may be the newest, so it comes first, where a reader will speak of it. */
    *found = (zc_found){.readable = readable,
                        .is_link = lstat(path.text, &facts) == 0 && S_ISLNK(facts.st_mode),
                        .run = manifest.run,
                        .id = manifest.id,
                        .place = manifest.place,
                        .saved_at_ms = readable ? manifest.saved_at_ms : INT64_MAX,
                        .steps = manifest.steps};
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

zc_status zc_folder_claim_succession(const char *folder, uint64_t former_view, uint64_t view, bool *is_ours) {
    char name[48];
    snprintf(name, sizeof name, ".after-view-%016llx", (unsigned long long)former_view);
    zc_path path = zc_path_join(folder, name);
    ZC_TRY(zc_folder_make(folder));
    int fd = open(path.text, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, DEFFILEMODE);
    *is_ours = fd >= 0;
    if (fd < 0 && errno != EEXIST)
        return ZC_FAIL(ZC_ERR_CHECKPOINT, "cannot make %s: %s", path.text, strerror(errno));
    uint64_t size = 0, successor = view; /* an empty file is that of a rank that was lost as it wrote */
    zc_status status =
        *is_ours ? zc_file_write(fd, path.text, &view, sizeof view) : zc_file_open(path.text, &fd, &size);
    if (status == ZC_OK && size)
        status = zc_file_read(fd, path.text, 0, sizeof successor, &successor);
    if (fd >= 0)
        close(fd);
    *is_ours = successor == view;
    return status;
}
