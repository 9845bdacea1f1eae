#include "cli/plan/weights.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "plan/model.h"
#include "storage/safetensors.h"

static zc_status count_index(const char *path, size_t item_bytes, double *count) {
    json_error_t error;
    json_t *index = json_load_file(path, 0, &error);
    if (!index)
        return ZC_FAIL(ZC_ERR_INPUT, "%s is no index of weights: %s", path, error.text);
    const json_t *metadata = json_object_get(index, "metadata");
    *count = json_number_value(json_object_get(metadata, "total_parameters"));
    if (*count == 0 && item_bytes)
        *count = json_number_value(json_object_get(metadata, "total_size")) / (double)item_bytes;
    json_decref(index);
    return ZC_OK;
}

static bool is_head(const char *name) {
    const char *found = strstr(name, "lm_head.weight");
    return found && (found == name || found[-1] == '.');
}

static zc_status count_header(const char *path, uint64_t size, bool is_tied, double *count) {
    zc_safetensors file = {0};
    int fd = open(path, O_RDONLY | O_CLOEXEC);
    if (fd < 0)
        return ZC_FAIL(ZC_ERR_INPUT, "cannot open %s: %s", path, strerror(errno));
    zc_status status = zc_safetensors_read(fd, path, size, &file);
    for (size_t i = 0; status == ZC_OK && i < file.count; i++)
        if (!(is_tied && is_head(file.entries[i].name)))
            *count += (double)file.entries[i].bytes / (double)zc_stored_item_size(file.entries[i].dtype);
    zc_safetensors_close(&file);
    close(fd);
    return status;
}

static bool find_file(const char *folder, const char *name, char path[PATH_MAX], struct stat *file) {
    return snprintf(path, PATH_MAX, "%s/%s", folder, name) < PATH_MAX && stat(path, file) == 0 &&
           S_ISREG(file->st_mode);
}

zc_status zc_count_stored(const char *folder, size_t item_bytes, bool is_tied, size_t *count) {
    char path[PATH_MAX];
    struct stat file;
    double found = 0;
    if (find_file(folder, "model.safetensors", path, &file))
        ZC_TRY(count_header(path, (uint64_t)file.st_size, is_tied, &found));
    else if (find_file(folder, "model.safetensors.index.json", path, &file))
        ZC_TRY(count_index(path, item_bytes, &found));
    if (!(found >= 0 && found <= (double)ZC_MAX_ELEMENTS))
        return ZC_FAIL(ZC_ERR_INPUT, "%s gives %g parameters; a model has up to %llu", path, found, ZC_MAX_ELEMENTS);
    *count = (size_t)found;
    return ZC_OK;
}
