/* Libraries that are loaded at run time, so that one build starts on a machine that lacks them. */
#pragma once

#include <signal.h>

#include "base/status.h"

typedef struct zc_symbol {
    const char *name;
    size_t offset; /* of its pointer, in the caller's table */
} zc_symbol;

/* Takes a copy that is already in the process, or else one in a folder of ZEROCAST_LIBRARY_PATH, or else the system's.
 * In each of these places, the first of `sonames` that is there counts; the list ends with NULL. `symbol` is any one
 * of the library's. The library stays loaded. A failure's sentence is the loader's own, for the caller to build on. */
zc_status zc_library_open(const char *const *sonames, const char *symbol, void **library);
/* Fills in `table`. Returns the name of a symbol that the library lacks, or NULL. */
const char *zc_library_bind(void *library, const zc_symbol *symbols, size_t count, void *table);
/* The file that has `symbol`, for messages. */
const char *zc_library_path(void *library, const char *symbol);
/* Opens and binds a library that has one name. */
zc_status zc_library_load(const char *soname, const zc_symbol *symbols, size_t count, void *table);

/* Some libraries, or those that they need, install signal handlers as they load. To undo that, save the handlers before
 * the load, and restore them after it. */
typedef struct zc_signal_actions {
    struct sigaction of[SIGSYS + 1];
} zc_signal_actions;

void zc_signal_actions_save(zc_signal_actions *actions);
void zc_signal_actions_restore(const zc_signal_actions *actions);
