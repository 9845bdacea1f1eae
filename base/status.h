/* How failures travel: a status as the return value, and a sentence kept for the calling thread. */
#pragma once

#include "zerocast.h"

#define ZC_PRINTF(format_at, first_at) __attribute__((format(printf, format_at, first_at)))
#define ZC_COUNT_OF(array) (sizeof(array) / sizeof((array)[0]))

enum { ZC_ERROR_MAX = 8192 };

/* The arguments may include zc_last_error(). */
void zc_set_error(const char *format, ...) ZC_PRINTF(1, 2);

/* A macro, so that readers and analysers see which status comes back. */
#define ZC_FAIL(status, ...) (zc_set_error(__VA_ARGS__), (status))
#define ZC_NO_MEMORY() ZC_FAIL(ZC_ERR_MEMORY, "out of memory in %s", __func__)

#define ZC_TRY(call)              \
    do {                          \
        zc_status tried = (call); \
        if (tried != ZC_OK)       \
            return tried;         \
    } while (0)

#define ZC_NEED(pointer)                                                          \
    do {                                                                          \
        if (!(pointer))                                                           \
            return ZC_FAIL(ZC_ERR_INPUT, "%s: `%s` is NULL", __func__, #pointer); \
    } while (0)

/* Copy a public struct that starts with `size`, between a caller's version of it and ours. */
zc_status zc_struct_read(void *ours, size_t our_size, const void *theirs, const char *name);
zc_status zc_struct_write(void *theirs, const void *ours, size_t our_size, const char *name);
