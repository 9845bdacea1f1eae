/* How many parameters a Hugging Face folder stores, from its index or its header alone. */
#pragma once

#include "base/status.h"

/* 0 if it has no safetensors. `item_bytes` serves an index that gives only bytes. A tied head counts once. */
zc_status zc_count_stored(const char *folder, size_t item_bytes, bool is_tied, size_t *count);
