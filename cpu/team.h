/* Threads that share one loop, for a rank that has cores to spare. They sleep between loops. */
#pragma once

#include "base/status.h"

typedef struct zc_team zc_team;
typedef void (*zc_team_task)(void *context, size_t part, size_t parts);

/* `threads` counts the caller, so a team of one starts none. */
zc_status zc_team_new(int threads, zc_team **team);
void zc_team_destroy(zc_team **team);
/* Runs `task` for each part, and returns when all are done. Small work, and work that arrives while another
 * caller has the team, stays on the calling thread as one part. */
void zc_team_run(zc_team *team, size_t elements, zc_team_task task, void *context);
