/* Encrypts what goes over TCP, and admits only those who have the job's key. */
#pragma once

#include "base/status.h"

enum { ZC_SHORTEST_JOB_KEY = 16 };

typedef struct zc_guard zc_guard;

/* Whether `job_key`, or if that is NULL ZEROCAST_JOB_KEY, is long enough. */
bool zc_guard_has_key(const char *job_key);
/* For a socket that will carry TCP. The first call makes `*guard`, from `job_key` or else from ZEROCAST_JOB_KEY. */
zc_status zc_guard_protect(zc_guard **guard, const char *job_key, void *context, void *socket, const char *endpoint,
                           bool binds);
/* After its context has ended. */
void zc_guard_destroy(zc_guard **guard);
