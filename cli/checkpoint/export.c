#include "cli/checkpoint/export.h"

#include <errno.h>
#include <fcntl.h>

#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#define SUFFIX ".safetensors"
enum { RUN = 1 << 20, LARGEST_NOTE = 64 << 20, HEADER_ALIGNMENT = 8 };

/* A whole tensor, or else a buffer in the first file. */
typedef struct source {
    const zc_listed_tensor *tensor;
    const zc_stored *buffer;
} source;

typedef struct exporting {
    zc_checkpoint *checkpoint;
    const zc_safetensors *first;
    json_t *wishes;
    char *config;
    zc_header header;
    zc_text header_text;
    source *sources;
    size_t count;
    float *values;
    zc_path part;
    int fd;
} exporting;

/* Leaves `*text` NULL if the host attached no such thing. */
static zc_status read_note(exporting *e, const char *name, char **text) {
    const zc_stored *entry = zc_safetensors_find(e->first, name);
    if (!entry || entry->bytes > LARGEST_NOTE)
        return ZC_OK;
    *text = calloc(1, entry->bytes + 1);
    return *text ? zc_checkpoint_read_bytes(e->checkpoint, 0, entry->at, entry->bytes, *text) : ZC_NO_MEMORY();
}

static zc_status add_tensor(exporting *e, const char *prefix, const char *name, const char *original) {
    const zc_listed_tensor *tensor = zc_manifest_find(&e->checkpoint->manifest, original ? original : "");
    if (!tensor || tensor->tied_to || tensor->left_out)
        return ZC_OK;
    zc_entry_name whole;
    snprintf(whole.text, sizeof whole.text, "%s%s", prefix, name);
    zc_stored entry = {whole.text, "F32", tensor->dims};
    memcpy(entry.shape, tensor->shape, sizeof entry.shape);
    e->sources[e->count++].tensor = tensor;
    return zc_header_add(&e->header, &entry);
}

/* The widest types come first, so that every element is aligned. */
static zc_status add_buffers(exporting *e, size_t item) {
    for (const zc_stored *buffer = e->first->entries; buffer < e->first->entries + e->first->count; buffer++) {
        zc_stored entry = *buffer;
        if (strncmp(entry.name, ZC_BUFFER_PREFIX, strlen(ZC_BUFFER_PREFIX)) != 0 ||
            zc_stored_item_size(entry.dtype) != item)
            continue;
        entry.name += strlen(ZC_BUFFER_PREFIX);
        e->sources[e->count++].buffer = buffer;
        ZC_TRY(zc_header_add(&e->header, &entry));
    }
    return ZC_OK;
}

static zc_status list_sources(exporting *e) {
    const zc_manifest *manifest = &e->checkpoint->manifest;
    const char *prefix = json_string_value(json_object_get(e->wishes, "prefix")), *alias;
    json_t *aliases = json_object_get(e->wishes, "aliases"), *original;
    e->sources = calloc(manifest->tensor_count + json_object_size(aliases) + e->first->count, sizeof *e->sources);
    if (!e->sources)
        return ZC_NO_MEMORY();
    ZC_TRY(add_buffers(e, sizeof(double)));
    for (const zc_listed_tensor *t = manifest->tensors; t < manifest->tensors + manifest->tensor_count; t++)
        ZC_TRY(add_tensor(e, prefix && !t->tied_to ? prefix : "", t->name, t->tied_to ? t->tied_to : t->name));
    json_object_foreach(aliases, alias, original) {
        ZC_TRY(add_tensor(e, "", alias, json_string_value(original)));
    }
    for (size_t item = sizeof(float); item; item /= 2)
        ZC_TRY(add_buffers(e, item));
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

static zc_status write_weights(exporting *e, const char *path) {
    snprintf(e->part.text, sizeof e->part.text, "%s.%d.part", path, (int)getpid());
    e->fd = open(e->part.text, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, DEFFILEMODE);
    if (e->fd < 0)
        return ZC_FAIL(ZC_ERR_INPUT, "cannot write %s: %s", path, strerror(errno));
    ZC_TRY(zc_file_write(e->fd, e->part.text, e->header_text.data, e->header_text.length));
    for (size_t i = 0; i < e->count; i++)
        ZC_TRY(copy_source(e, &e->sources[i]));
    if (fsync(e->fd) != 0 || rename(e->part.text, path) != 0)
        return ZC_FAIL(ZC_ERR_CHECKPOINT, "cannot write %s: %s", path, strerror(errno));
    return ZC_OK;
}

static zc_status check_absent(const char *path) {
    return access(path, F_OK) == 0 ? ZC_FAIL(ZC_ERR_INPUT, "%s exists already; remove it, or export elsewhere", path)
                                   : ZC_OK;
}

static zc_status run(exporting *e, const char *destination) {
    size_t length = strlen(destination);
    bool is_file = length >= strlen(SUFFIX) && strcmp(destination + length - strlen(SUFFIX), SUFFIX) == 0, written;
    zc_path in_folder = zc_path_join(destination, "model" SUFFIX);
    const char *path = is_file ? destination : in_folder.text;
    char *wishes = NULL;
    ZC_TRY(zc_checkpoint_contents(e->checkpoint, 0, &e->first));
    zc_status status = read_note(e, ZC_HOST_PREFIX "export.json", &wishes);
    e->wishes = wishes ? json_loads(wishes, 0, NULL) : NULL;
    free(wishes);
    ZC_TRY(status);
    ZC_TRY(is_file ? ZC_OK : read_note(e, ZC_HOST_PREFIX "config.json", &e->config));
    ZC_TRY(check_absent(path));
    ZC_TRY(e->config ? check_absent(zc_path_join(destination, "config.json").text) : ZC_OK);
    ZC_TRY(list_sources(e));
    ZC_TRY(is_file ? ZC_OK : zc_folder_make(destination));
    ZC_TRY(write_weights(e, path));
    ZC_TRY(e->config ? zc_file_replace(destination, "config.json", e->config, strlen(e->config), &written) : ZC_OK);
    printf("exported %zu tensors, %s\n", e->count, zc_bytes_label(e->header.data_bytes).text);
    return ZC_OK;
}

zc_status zc_export(zc_checkpoint *checkpoint, const char *destination) {
    exporting e = {checkpoint, .values = malloc(RUN * sizeof(float)), .fd = -1};
    zc_status status = e.values ? run(&e, destination) : ZC_NO_MEMORY();
    if (e.fd >= 0) {
        close(e.fd);
        unlink(e.part.text);
    }
    json_decref(e.wishes);
    json_decref(e.header.root);
    zc_text_free(&e.header_text);
    free(e.config);
    free(e.sources);
    free(e.values);
    return status;
}
