#include "base/cgroup.h"

#include <limits.h>
#include <math.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "base/numbers.h"

enum { LONGEST_LINE = 2 * PATH_MAX };

static FILE *open_in(const char *folder, const char *name) {
    char path[LONGEST_LINE + 64];
    snprintf(path, sizeof path, "%s/%s", folder, name);
    return fopen(path, "re");
}

uint64_t zc_read_figure(const char *folder, const char *name, const char *label, uint64_t otherwise) {
    char line[256];
    FILE *file = open_in(folder, name);
    if (!file)
        return otherwise;
    while (fgets(line, sizeof line, file)) {
        if (strncmp(line, label, strlen(label)) != 0)
            continue;
        char *digits = line + strlen(label), *end;
        uint64_t value = strtoull(digits, &end, 10);
        if (end != digits)
            otherwise = value;
        break;
    }
    fclose(file);
    return otherwise;
}

static bool lists(const char *list, const char *word) {
    for (const char *at = list; (at = strstr(at, word)); at++)
        if ((at == list || at[-1] == ',') && strchr(",\n", at[strlen(word)]))
            return true;
    return false;
}

/* A line is "NUMBER:CONTROLLERS:PATH". Version 2 has no controllers there, and is asked for with NULL. */
static bool find_group(const char *process, const char *controller, char group[PATH_MAX]) {
    char line[PATH_MAX];
    bool is_found = false;
    FILE *file = open_in(process, "cgroup");
    while (file && !is_found && fgets(line, sizeof line, file)) {
        char *rest = line;
        strsep(&rest, ":");
        const char *controllers = strsep(&rest, ":");
        is_found = rest && (controller ? lists(controllers, controller) : !*controllers);
        if (is_found)
            snprintf(group, PATH_MAX, "%s", strsep(&rest, "\n"));
    }
    if (file)
        fclose(file);
    return is_found;
}

/* Returns the length of the mount point, with which `folder` starts, or 0. A container mounts only its own subtree. */
static size_t find_folder(const char *process, const char *controller, char folder[LONGEST_LINE]) {
    char group[PATH_MAX], line[PATH_MAX];
    size_t top = 0;
    FILE *file = find_group(process, controller, group) ? open_in(process, "mountinfo") : NULL;
    while (file && !top && fgets(line, sizeof line, file)) {
        const char *type = strstr(line, controller ? " - cgroup " : " - cgroup2 ");
        if (!type || (controller && !lists(strrchr(type, ' ') + 1, controller)))
            continue;
        char *rest = line;
        for (int field = 0; field < 3; field++)
            strsep(&rest, " ");
        const char *root = strsep(&rest, " "), *point = strsep(&rest, " ");
        size_t shared = point && strcmp(root, "/") != 0 ? strlen(root) : 0;
        if (point && strncmp(group, root, shared) == 0 && strchr("/", group[shared])) {
            snprintf(folder, LONGEST_LINE, "%s%s", point, group + shared);
            top = strlen(point);
        }
    }
    if (file)
        fclose(file);
    return top;
}

static double read_quota(const char *folder) {
    char line[64] = "", *end;
    FILE *file = open_in(folder, "cpu.max");
    if (!file) {
        int64_t quota = (int64_t)zc_read_figure(folder, "cpu.cfs_quota_us", "", 0);
        return quota > 0 ? (double)quota / (double)zc_read_figure(folder, "cpu.cfs_period_us", "", 0) : INFINITY;
    }
    double quota = strtod(fgets(line, sizeof line, file) ? line : "", &end);
    fclose(file);
    return quota > 0 ? quota / strtod(end, NULL) : INFINITY;
}

static void apply_quota(const char *folder, zc_cgroup_limits *limits) {
    double cores = read_quota(folder);
    struct stat group;
    /* Of two equal quotas, more processes share the outer. */
    if (isfinite(cores) && cores <= limits->cores && stat(folder, &group) == 0) {
        limits->cores = cores;
        limits->core_pool = group.st_ino;
    }
}

/* File pages are charged to a group too, but give way; anonymous and shared pages do not. */
static void apply_memory_limit(const char *folder, zc_cgroup_limits *limits) {
    uint64_t limit = zc_read_figure(folder, "memory.max", "", UINT64_MAX), used;
    if (limit != UINT64_MAX) {
        used = zc_read_figure(folder, "memory.stat", "anon ", 0) + zc_read_figure(folder, "memory.stat", "shmem ", 0);
    } else {
        limit = zc_min(zc_read_figure(folder, "memory.limit_in_bytes", "", UINT64_MAX),
                       zc_read_figure(folder, "memory.stat", "hierarchical_memory_limit ", UINT64_MAX));
        used = zc_read_figure(folder, "memory.stat", "total_rss ", 0) +
               zc_read_figure(folder, "memory.stat", "total_shmem ", 0);
    }
    limits->memory = zc_min(limits->memory, limit > used ? limit - used : 0);
}

static void climb(const char *process, const char *controller, void (*apply)(const char *, zc_cgroup_limits *),
                  zc_cgroup_limits *limits) {
    char folder[LONGEST_LINE], *slash = folder;
    for (size_t top = find_folder(process, controller, folder); top && slash && strlen(folder) >= top;) {
        apply(folder, limits);
        if ((slash = strrchr(folder, '/')))
            *slash = '\0';
    }
}

zc_cgroup_limits zc_cgroup_read(const char *process) {
    zc_cgroup_limits limits = {INFINITY, 0, UINT64_MAX};
    climb(process, "cpu", apply_quota, &limits);
    climb(process, NULL, apply_quota, &limits);
    climb(process, "memory", apply_memory_limit, &limits);
    climb(process, NULL, apply_memory_limit, &limits);
    return limits;
}
