/* Appends msgpack to a text buffer. Each takes the key under which it stands in a map, or NULL. */
#pragma once

#include "base/text.h"

void zc_pack_map(zc_text *out, const char *key, size_t count);
void zc_pack_array(zc_text *out, const char *key, size_t count);
void zc_pack_count(zc_text *out, const char *key, uint64_t value);
/* These two pack nil for a value that is not finite, or NULL. Text is cut at 1 KiB, and made printable. */
void zc_pack_number(zc_text *out, const char *key, double value);
void zc_pack_text(zc_text *out, const char *key, const char *value);
