/* The file of --log-json. It holds whole lines only, and its failure does not end a run. */
#pragma once

#include "base/text.h"

typedef struct zc_event_log {
    int fd; /* negative if there is no log */
    bool has_warned;
    const char *path; /* for a rank that becomes rank 0 later; NULL if there is no log */
} zc_event_log;

zc_status zc_event_log_open(const char *path, bool appends, zc_event_log *log);
/* Adds the newline, and frees the text. */
void zc_event_log_add(zc_event_log *log, zc_text *line);
