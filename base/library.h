/* Libraries that are loaded at run time, so that one build starts on a machine that lacks them. */
#pragma once

#include "base/status.h"

typedef struct zc_symbol {
    const char *name;
    size_t offset; /* of its pointer, in the caller's table */
} zc_symbol;

/* Prefers a copy that is already in the process. The library then stays loaded. */
zc_status zc_library_load(const char *soname, const zc_symbol *symbols, size_t count, void *table);
