/* Libraries that are loaded at run time, so that one build starts on a machine that lacks them. */
#pragma once

#include <signal.h>

#include "base/status.h"

typedef struct zc_symbol {
    const char *name;
    size_t offset; /* of its pointer, in the caller's table */
} zc_symbol;

/* Prefers a copy that is already in the process. The library then stays loaded. */
zc_status zc_library_load(const char *soname, const zc_symbol *symbols, size_t count, void *table);

/* Some libraries, or those that they need, install signal handlers as they load. These two undo that. */
typedef struct zc_signal_actions {
    struct sigaction of[SIGSYS + 1];
} zc_signal_actions;

void zc_signal_actions_save(zc_signal_actions *actions);
void zc_signal_actions_restore(const zc_signal_actions *actions);
