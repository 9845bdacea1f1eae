/* The safetensors format: a length, a JSON header, and the tensors' bytes without gaps. */
#pragma once

#include <jansson.h>

#include "base/text.h"

enum { ZC_MAX_HEADER_BYTES = 100000000 };

typedef struct zc_stored {
    const char *name, *dtype;
    int dims;
    int64_t shape[ZC_MAX_DIMS];
    uint64_t at, bytes; /* from the start of the data */
} zc_stored;

typedef struct zc_safetensors {
    json_t *root;
    zc_stored *entries; /* by name */
    size_t count;
    uint64_t data_at, data_bytes;
    uint64_t header_hash;
} zc_safetensors;

/* Of an element; 0 if there is no such type. */
size_t zc_stored_item_size(const char *dtype);
/* False unless it is F32, BF16 or F16. */
bool zc_stored_is_float(const zc_stored *entry, zc_dtype *dtype);
const char *zc_stored_dtype_name(zc_dtype dtype);
/* Reads a list of extents. False if it is none, or its product overflows. */
bool zc_shape_from_json(const json_t *list, int *dims, int64_t *shape, uint64_t *count);
json_t *zc_shape_to_json(int dims, const int64_t *shape);

/* The caller closes `file`, also on failure. `path` starts each error. */
zc_status zc_safetensors_read(int fd, const char *path, uint64_t size, zc_safetensors *file);
zc_status zc_safetensors_parse(const char *path, const char *header, size_t length, uint64_t data_bytes,
                               zc_safetensors *file);
void zc_safetensors_close(zc_safetensors *file);
const zc_stored *zc_safetensors_find(const zc_safetensors *file, const char *name);
/* "" if there is none. */
const char *zc_safetensors_metadata(const zc_safetensors *file, const char *key);

/* A header in the making. Start it at {0}. */
typedef struct zc_header {
    json_t *root;
    uint64_t data_bytes;
} zc_header;

/* Appends a tensor; `entry` gets its place and size. */
zc_status zc_header_add(zc_header *header, zc_stored *entry);
/* All that precedes the data, padded with spaces to a multiple of `alignment`. It frees the header. */
zc_status zc_header_finish(zc_header *header, const char *key, const char *value, size_t alignment, zc_text *out);
