/* Who may reach an endpoint: on a node only this user, and over TCP only those who have the job's key. */
#pragma once

#include "base/status.h"

enum { ZC_SHORTEST_JOB_KEY = 16 };

typedef struct zc_guard zc_guard;

/* Before a socket binds or connects. The first one for TCP reads ZEROCAST_JOB_KEY, and makes `*guard`. */
zc_status zc_guard_admit(zc_guard **guard, void *context, void *socket, const char *endpoint, bool binds);
/* After its context has ended. */
void zc_guard_destroy(zc_guard **guard);
