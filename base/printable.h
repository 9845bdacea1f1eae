/* A filter that keeps users' bytes from steering a terminal. */
#pragma once

#include <stddef.h>

/* Bytes in the UTF-8 sequence at `bytes`, or 0 if it is malformed. */
size_t zc_utf8_length(const char *bytes, size_t available);
/* Replaces control characters (but newline and tab) and malformed UTF-8 by '?'. */
void zc_make_printable(char *bytes, size_t length);
