#include "storage/safetensors.h"

#include <endian.h>
#include <stdlib.h>

#include "base/numbers.h"
#include "cpu/kernels.h"
#include "storage/files.h"

_Static_assert(__BYTE_ORDER == __LITTLE_ENDIAN, "tensors are stored as they lie in memory");

#define METADATA "__metadata__"
#define DAMAGED(path, why, ...) ZC_FAIL(ZC_ERR_CHECKPOINT, "%s is damaged: " why, path, __VA_ARGS__)

/* The first three are in the order of zc_dtype. */
static const struct {
    const char *name;
    size_t size;
} types[] = {{"F32", 4}, {"BF16", 2}, {"F16", 2}, {"F64", 8}, {"I64", 8},  {"U8", 1},  {"I8", 1},      {"I16", 2},
             {"I32", 4}, {"U16", 2},  {"U32", 4}, {"U64", 8}, {"BOOL", 1}, {"C64", 8}, {"F8_E4M3", 1}, {"F8_E5M2", 1}};

size_t zc_stored_item_size(const char *dtype) {
    for (size_t i = 0; dtype && i < ZC_COUNT_OF(types); i++)
        if (strcmp(types[i].name, dtype) == 0)
            return types[i].size;
    return 0;
}

bool zc_stored_is_float(const zc_stored *entry, zc_dtype *dtype) {
    for (*dtype = ZC_F32; *dtype <= ZC_F16; ++*dtype)
        if (strcmp(types[*dtype].name, entry->dtype) == 0)
            return true;
    return false;
}

const char *zc_stored_dtype_name(zc_dtype dtype) {
    return types[dtype].name;
}

bool zc_shape_from_json(const json_t *list, int *dims, int64_t *shape, uint64_t *count) {
    if (!json_is_array(list) || json_array_size(list) > ZC_MAX_DIMS)
        return false;
    *dims = (int)json_array_size(list);
    *count = 1;
    for (int i = 0; i < *dims; i++) {
        const json_t *extent = json_array_get(list, (size_t)i);
        shape[i] = json_integer_value(extent);
        if (!json_is_integer(extent) || shape[i] < 0 || __builtin_mul_overflow(*count, shape[i], count))
            return false;
    }
    return true;
}

json_t *zc_shape_to_json(int dims, const int64_t *shape) {
    json_t *list = json_array();
    for (int i = 0; i < dims; i++)
        json_array_append_new(list, json_integer(shape[i]));
    return list;
}

static bool read_entry(json_t *value, zc_stored *entry) {
    json_t *shape;
    json_int_t begin, end;
    uint64_t count;
    if (json_unpack(value, "{s:s, s:o, s:[II!]}", "dtype", &entry->dtype, "shape", &shape, "data_offsets", &begin,
                    &end) ||
        !zc_shape_from_json(shape, &entry->dims, entry->shape, &count) || !zc_stored_item_size(entry->dtype) ||
        __builtin_mul_overflow(count, zc_stored_item_size(entry->dtype), &entry->bytes))
        return false;
    entry->at = (uint64_t)begin;
    return begin >= 0 && end >= begin && (uint64_t)(end - begin) == entry->bytes;
}

static int by_place(const void *left, const void *right) {
    const zc_stored *a = left, *b = right;
    return a->at != b->at ? (a->at > b->at) - (a->at < b->at) : (a->bytes > b->bytes) - (a->bytes < b->bytes);
}

static int by_name(const void *a, const void *b) {
    return strcmp(((const zc_stored *)a)->name, ((const zc_stored *)b)->name);
}

static zc_status check_coverage(const char *path, zc_safetensors *file) {
    uint64_t end = 0;
    qsort(file->entries, file->count, sizeof *file->entries, by_place);
    for (const zc_stored *entry = file->entries; entry < file->entries + file->count; end += entry++->bytes)
        if (entry->at != end)
            return DAMAGED(path, "%.200s does not begin where the tensor before it ends", entry->name);
    if (end != file->data_bytes)
        return ZC_FAIL(ZC_ERR_CHECKPOINT, "%s is %s: it has %llu bytes of data, and should have %llu", path,
                       end > file->data_bytes ? "truncated" : "damaged", (unsigned long long)file->data_bytes,
                       (unsigned long long)end);
    qsort(file->entries, file->count, sizeof *file->entries, by_name);
    return ZC_OK;
}

zc_status zc_safetensors_parse(const char *path, const char *header, size_t length, uint64_t data_bytes,
                               zc_safetensors *file) {
    json_error_t error;
    *file = (zc_safetensors){.root = json_loadb(header, length, JSON_REJECT_DUPLICATES, &error),
                             .data_at = sizeof(uint64_t) + length,
                             .data_bytes = data_bytes};
    if (!json_is_object(file->root))
        return DAMAGED(path, "its header is no JSON object (%s)", file->root ? "a list" : error.text);
    file->entries = calloc(json_object_size(file->root) + 1, sizeof *file->entries);
    if (!file->entries)
        return ZC_NO_MEMORY();
    const char *name;
    json_t *value;
    json_object_foreach(file->root, name, value) {
        if (strcmp(name, METADATA) == 0)
            continue;
        file->entries[file->count].name = name;
        if (!read_entry(value, &file->entries[file->count++]))
            return DAMAGED(path, "the type, shape and offsets of %.200s do not agree", name);
    }
    return check_coverage(path, file);
}

zc_status zc_safetensors_read(int fd, const char *path, uint64_t size, zc_safetensors *file) {
    uint64_t length;
    *file = (zc_safetensors){0};
    ZC_TRY(zc_file_read(fd, path, 0, sizeof length, &length));
    if (length > ZC_MAX_HEADER_BYTES || sizeof length + length > size)
        return ZC_FAIL(ZC_ERR_CHECKPOINT, "%s is truncated, or no safetensors file: it claims a header of %llu bytes",
                       path, (unsigned long long)length);
    char *header = malloc(length + 1);
    zc_status status = header ? zc_file_read(fd, path, sizeof length, length, header) : ZC_NO_MEMORY();
    if (status == ZC_OK)
        status = zc_safetensors_parse(path, header, length, size - sizeof length - length, file);
    if (status == ZC_OK)
        file->header_hash = zc_kernels_plain.checksum(header, length, 0);
    free(header);
    return status;
}

void zc_safetensors_close(zc_safetensors *file) {
    json_decref(file->root);
    free(file->entries);
    *file = (zc_safetensors){0};
}

const zc_stored *zc_safetensors_find(const zc_safetensors *file, const char *name) {
    return bsearch(&(zc_stored){name}, file->entries, file->count, sizeof *file->entries, by_name);
}

const char *zc_safetensors_metadata(const zc_safetensors *file, const char *key) {
    const char *value = json_string_value(json_object_get(json_object_get(file->root, METADATA), key));
    return value ? value : "";
}

zc_status zc_header_add(zc_header *header, zc_stored *entry) {
    header->root = header->root ? header->root : json_object();
    entry->at = header->data_bytes;
    entry->bytes = zc_stored_item_size(entry->dtype);
    bool sound = entry->bytes && entry->dims >= 0 && entry->dims <= ZC_MAX_DIMS;
    for (int i = 0; sound && i < entry->dims; i++)
        sound = entry->shape[i] >= 0 && !__builtin_mul_overflow(entry->bytes, entry->shape[i], &entry->bytes);
    if (!sound || entry->bytes > INT64_MAX - entry->at)
        return ZC_FAIL(ZC_ERR_INPUT, "%.200s has no type and shape that safetensors knows", entry->name);
    header->data_bytes += entry->bytes;
    if (json_object_get(header->root, entry->name) ||
        json_object_set_new(header->root, entry->name,
                            json_pack("{s:s, s:o, s:[II]}", "dtype", entry->dtype, "shape",
                                      zc_shape_to_json(entry->dims, entry->shape), "data_offsets",
                                      (json_int_t)entry->at, (json_int_t)header->data_bytes)))
        return ZC_FAIL(ZC_ERR_INPUT, "cannot store %.200s: the name is taken, or is not UTF-8", entry->name);
    return ZC_OK;
}

zc_status zc_header_finish(zc_header *header, const char *key, const char *value, size_t alignment, zc_text *out) {
    json_t *root = header->root ? header->root : json_object();
    header->root = NULL;
    char *text =
        json_object_set_new(root, METADATA, json_pack("{s:s}", key, value)) ? NULL : json_dumps(root, JSON_COMPACT);
    json_decref(root);
    if (!text)
        return ZC_NO_MEMORY();
    uint64_t length = zc_round_up(sizeof length + strlen(text), alignment) - sizeof length;
    if (length <= ZC_MAX_HEADER_BYTES) {
        zc_text_append(out, (const char *)&length, sizeof length);
        zc_text_printf(out, "%-*s", (int)length, text);
    }
    free(text);
    if (length > ZC_MAX_HEADER_BYTES)
        return ZC_FAIL(ZC_ERR_INPUT, "so many tensors pass safetensors' limit of %d bytes for a header",
                       ZC_MAX_HEADER_BYTES);
    return out->failed ? ZC_NO_MEMORY() : ZC_OK;
}
