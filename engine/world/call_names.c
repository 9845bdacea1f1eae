#include "engine/world/call_names.h"

#include <stdlib.h>
#include <string.h>

enum { MOST_BYTES = 16384, MOST_LINES = 256 };

static int compare_functions(const void *a, const void *b) {
    return strcmp(((const zc_call_name *)a)->function, ((const zc_call_name *)b)->function);
}

zc_status zc_call_names_parse(const char *lines, zc_call_names *names) {
    *names = (zc_call_names){0};
    if (!lines)
        return ZC_OK;
    if (strnlen(lines, MOST_BYTES + 1) > MOST_BYTES)
        return ZC_FAIL(ZC_ERR_INPUT, "call_names may have at most %d bytes", MOST_BYTES);
    names->text = strdup(lines);
    names->sorted = calloc(MOST_LINES, sizeof *names->sorted);
    if (!names->text || !names->sorted)
        return ZC_NO_MEMORY();
    char *rest;
    for (char *line = strtok_r(names->text, "\n", &rest); line; line = strtok_r(NULL, "\n", &rest)) {
        char *equals = strchr(line, '=');
        if (!equals || !equals[1] || strncmp(line, "zc_", 3) != 0)
            return ZC_FAIL(ZC_ERR_INPUT, "call_names has the line \"%.80s\"; write zc_FUNCTION=NAME", line);
        if (names->count == MOST_LINES)
            return ZC_FAIL(ZC_ERR_INPUT, "call_names may have at most %d lines", MOST_LINES);
        *equals = '\0';
        names->sorted[names->count++] = (zc_call_name){line, equals + 1};
    }
    qsort(names->sorted, names->count, sizeof *names->sorted, compare_functions);
    return ZC_OK;
}

void zc_call_names_free(zc_call_names *names) {
    free(names->text);
    free(names->sorted);
}

const char *zc_call_names_find(const zc_call_names *names, const char *function) {
    const zc_call_name *found = names->count ? bsearch(&(zc_call_name){function}, names->sorted, names->count,
                                                       sizeof *names->sorted, compare_functions)
                                             : NULL;
    return found ? found->name : function;
}
