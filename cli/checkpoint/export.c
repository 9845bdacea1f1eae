#include "cli/checkpoint/export.h"

#include <errno.h>
#include <fcntl.h>

#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

enum { RUN = 1 << 20, HEADER_ALIGNMENT = 8 };

/* A whole tensor, or else a buffer in the first file. */
typedef struct source {
    const zc_listed_tensor *tensor;
    const zc_stored *buffer;
} source;

/* Of one file of weights. */
typedef struct exporting {
    zc_checkpoint *checkpoint;
    const zc_safetensors *first;
    zc_header header;
    zc_text header_text;
    source *sources;
    size_t count;
    float *values;
    zc_path part;
    int fd;
} exporting;

static zc_status add_source(exporting *e, const char *key, const json_t *place, size_t item) {
    source from = {0};
    zc_stored entry = {.dtype = "F32"};
    if (json_is_string(place)) {
        from.tensor = zc_manifest_find(&e->checkpoint->manifest, json_string_value(place));
        entry.dims = from.tensor->dims;
        memcpy(entry.shape, from.tensor->shape, sizeof entry.shape);
    } else {
        from.buffer = &e->first->entries[json_integer_value(place)];
        entry = *from.buffer;
    }
    if (zc_stored_item_size(entry.dtype) != item)
        return ZC_OK;
    entry.name = key;
    e->sources[e->count++] = from;
    return zc_header_add(&e->header, &entry);
}

/* The widest types come first, so that every element is aligned. */
static zc_status list_sources(exporting *e, json_t *keys) {
    const char *key;
    json_t *place;
    ZC_TRY(zc_checkpoint_contents(e->checkpoint, 0, &e->first));
    for (size_t item = sizeof(double); item; item /= 2) {
        json_object_foreach(keys, key, place) {
            ZC_TRY(add_source(e, key, place, item));
        }
    }
    return zc_header_finish(&e->header, "format", "pt", HEADER_ALIGNMENT, &e->header_text);
}

static zc_status copy_source(exporting *e, const source *from) {
    size_t item = from->tensor ? sizeof(float) : 1;
    uint64_t total = from->tensor ? from->tensor->count : from->buffer->bytes;
    for (uint64_t first = 0; first < total; first += RUN) {
        size_t count = zc_min(RUN, total - first);
        ZC_TRY(from->tensor ? zc_checkpoint_read(e->checkpoint, from->tensor, ZC_WEIGHTS_SLOT, first, count, e->values)
                            : zc_checkpoint_read_bytes(e->checkpoint, 0, from->buffer->at + first, count, e->values));
        ZC_TRY(zc_file_write(e->fd, e->part.text, e->values, count * item));
    }
    return ZC_OK;
}

static zc_status stream_weights(exporting *e, const char *path, json_t *keys) {
    ZC_TRY(list_sources(e, keys));
    snprintf(e->part.text, sizeof e->part.text, "%s.%d.part", path, (int)getpid());
    e->fd = open(e->part.text, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, DEFFILEMODE);
    if (e->fd < 0)
        return ZC_FAIL(ZC_ERR_INPUT, "cannot write %s: %s", path, strerror(errno));
    ZC_TRY(zc_file_write(e->fd, e->part.text, e->header_text.data, e->header_text.length));
    for (size_t i = 0; i < e->count; i++)
        ZC_TRY(copy_source(e, &e->sources[i]));
    if (fsync(e->fd) != 0 || rename(e->part.text, path) != 0)
        return ZC_FAIL(ZC_ERR_CHECKPOINT, "cannot write %s: %s", path, strerror(errno));
    printf("exported %zu tensors, %s\n", e->count, zc_bytes_label(e->header.data_bytes).text);
    return ZC_OK;
}

static zc_status write_weights(zc_checkpoint *checkpoint, const char *path, json_t *keys) {
    exporting e = {checkpoint, .sources = calloc(json_object_size(keys) + 1, sizeof(source)),
                   .values = malloc(RUN * sizeof(float)), .fd = -1};
    zc_status status = e.sources && e.values ? stream_weights(&e, path, keys) : ZC_NO_MEMORY();
    if (e.fd >= 0) {
        close(e.fd);
        unlink(e.part.text);
    }
    json_decref(e.header.root);
    zc_text_free(&e.header_text);
    free(e.sources);
    free(e.values);
    return status;
}

static zc_status write_in_folder(zc_checkpoint *checkpoint, const char *path, json_t *content) {
    const char *slash = strrchr(path, '/');
    zc_path folder;
    bool written;
    if (!slash)
        return ZC_FAIL(ZC_ERR_INPUT, "the destination's path is too long; export elsewhere");
    snprintf(folder.text, sizeof folder.text, "%.*s", (int)(slash - path), path);
    ZC_TRY(zc_folder_make(folder.text));
    return json_is_string(content) ? zc_file_replace(folder.text, slash + 1, json_string_value(content),
                                                     json_string_length(content), &written)
                                   : write_weights(checkpoint, path, content);
}

/* In their order, so a config appears only beside whole weights. */
static zc_status write_files(zc_checkpoint *checkpoint, const char *destination, json_t *files) {
    const char *path;
    json_t *content;
    json_object_foreach(files, path, content) {
        if (access(path, F_OK) == 0)
            return ZC_FAIL(ZC_ERR_INPUT, "%s exists already; remove it, or export elsewhere", path);
    }
    json_object_foreach(files, path, content) {
        ZC_TRY(strcmp(path, destination) == 0 ? write_weights(checkpoint, path, content)
                                              : write_in_folder(checkpoint, path, content));
    }
    return ZC_OK;
}

zc_status zc_export(zc_checkpoint *checkpoint, const zc_export_request *request) {
    json_t *files = NULL;
    zc_status status = zc_export_contents(checkpoint, request, &files);
    if (status == ZC_OK)
        status = write_files(checkpoint, request->destination, files);
    json_decref(files);
    return status;
}
