/* Decides which files an export has and what goes into them, or refuses one that would not load whole. */
#pragma once

#include "storage/checkpoint/reader.h"

typedef struct zc_export_request {
    const char *destination; /* a file that ends in .safetensors, or a folder */
    bool without_frozen;
} zc_export_request;

/* `*files` gets a map from paths to contents, which the caller frees, also on failure. A content is a text, or a map
 * from keys to their sources: a tensor's name in the manifest, or a buffer's number among the first file's entries. */
zc_status zc_export_contents(zc_checkpoint *checkpoint, const zc_export_request *request, json_t **files);
