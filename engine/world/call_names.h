/* What messages call the library's functions, for a binding whose users know them by other names. */
#pragma once

#include "base/status.h"

typedef struct zc_call_name {
    const char *function, *name;
} zc_call_name;

typedef struct zc_call_names {
    char *text;
    zc_call_name *sorted; /* they point into the text */
    size_t count;
} zc_call_names;

/* From lines such as "zc_step=trainer.step", or NULL. The result must be freed even after a failure. */
zc_status zc_call_names_parse(const char *lines, zc_call_names *names);
void zc_call_names_free(zc_call_names *names);
/* The function's own name if it has no other. */
const char *zc_call_names_find(const zc_call_names *names, const char *function);
