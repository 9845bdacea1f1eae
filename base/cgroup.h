/* What this process's control groups allow it, under version 1 or 2. A limit on any group above it counts too. */
#pragma once

#include <stdint.h>

typedef struct zc_cgroup_limits {
    double cores;       /* infinite without a quota */
    uint64_t core_pool; /* the same for all processes of a machine that share that quota */
    uint64_t memory;    /* bytes that are left, or UINT64_MAX */
} zc_cgroup_limits;

/* `process` is "/proc/self", or another folder with the files `cgroup` and `mountinfo`. */
zc_cgroup_limits zc_cgroup_read(const char *process);
/* The number that follows `label` at the start of a line of a kernel's file, or `otherwise`. */
uint64_t zc_read_figure(const char *folder, const char *name, const char *label, uint64_t otherwise);
