/* The doctor's checks of what the kernel allows this process. */
#include <glob.h>
#include <math.h>
#include <stdio.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/statvfs.h>

#include "base/cgroup.h"
#include "base/machine.h"
#include "cli/doctor/doctor.h"
#include "storage/disk.h"

/* A job raises its soft limit to USUAL_DESCRIPTORS. NCCL_SHARED_BYTES is half of what NCCL's manual gives a
 * container. */
enum { USUAL_DESCRIPTORS = 1024, NCCL_SHARED_BYTES = 512 << 20 };

static zc_label size_or_unlimited(uint64_t bytes) {
    return bytes == UINT64_MAX ? (zc_label){"unlimited"} : zc_bytes_label(bytes);
}

static void check_io_uring(zc_findings *findings) {
    zc_fault fault = {0};
    zc_disk *disk;
    if (zc_fault_open(&fault) != ZC_OK) {
        zc_doctor_problem(findings, "%s", zc_last_error());
        return;
    }
    if (zc_disk_open(&(zc_disk_options){.depth = 1, .fault = &fault}, &disk) == ZC_OK) {
        zc_doctor_fact("io_uring", "%s", disk->refusal ? "refused" : "works");
        if (disk->refusal)
            zc_doctor_warning(
                findings,
                "io_uring is not available (%s), so threads read and write instead; for fast NVMe offload, "
                "allow it in the container's seccomp profile and in kernel.io_uring_disabled",
                strerror(disk->refusal));
        disk->destroy(disk);
    } else {
        zc_doctor_problem(findings, "%s", zc_last_error());
    }
    zc_fault_close(&fault);
}

static void check_descriptors(zc_findings *findings) {
    struct rlimit files = {0};
    getrlimit(RLIMIT_NOFILE, &files);
    zc_doctor_fact("descriptors", "%llu, which a job may raise to %llu", (unsigned long long)files.rlim_cur,
                   (unsigned long long)files.rlim_max);
    if (files.rlim_max < USUAL_DESCRIPTORS)
        zc_doctor_warning(findings,
                          "%llu descriptors are too few for a job of many ranks; raise `ulimit -Hn` to %d or more",
                          (unsigned long long)files.rlim_max, USUAL_DESCRIPTORS);
}

static bool has_rdma(void) {
    glob_t found;
    bool has = glob("/sys/class/infiniband/*", GLOB_NOSORT, NULL, &found) == 0;
    globfree(&found);
    return has;
}

static void check_locked_memory(zc_findings *findings) {
    struct rlimit locked = {0};
    getrlimit(RLIMIT_MEMLOCK, &locked);
    zc_label limit = size_or_unlimited(locked.rlim_cur);
    zc_doctor_fact("locked memory", "%s", limit.text);
    if (findings->gpus && locked.rlim_cur != RLIM_INFINITY && has_rdma())
        zc_doctor_warning(findings,
                          "NCCL locks memory for InfiniBand, and may have only %s; set `ulimit -l unlimited`, or start "
                          "the container with --ulimit memlock=-1",
                          limit.text);
}

/* Our own shared memory has no name, and takes no room there. */
static void check_dev_shm(zc_findings *findings) {
    struct statvfs disk;
    bool exists = statvfs("/dev/shm", &disk) == 0;
    uint64_t left = !exists ? 0 : disk.f_blocks ? (uint64_t)disk.f_bavail * disk.f_frsize : UINT64_MAX;
    zc_doctor_fact("/dev/shm", "%s%s", exists ? size_or_unlimited(left).text : "missing",
                   exists && disk.f_blocks ? " free" : "");
    if (findings->gpus > 1 && left < NCCL_SHARED_BYTES)
        zc_doctor_warning(
            findings, "NCCL may need more of /dev/shm than the %s that is free; start the container with --shm-size=1g",
            zc_bytes_label(left).text);
}

static void check_cgroup(zc_findings *findings) {
    zc_cgroup_limits group = zc_cgroup_read("/proc/self");
    char quota[48] = "no quota of cores";
    if (isfinite(group.cores))
        snprintf(quota, sizeof quota, "a quota of %.3g cores", group.cores);
    /* Version 1 gives a huge number where there is no limit. */
    if (group.memory > UINT64_MAX / 4)
        zc_doctor_fact("cgroup", "%s, no limit on memory", quota);
    else
        zc_doctor_fact("cgroup", "%s, %s of memory left", quota, zc_bytes_label(group.memory).text);
    int cores = zc_usable_cores(), ranks = findings->ranks ? findings->ranks : findings->gpus;
    zc_doctor_fact("usable", "%d core%s, %s of memory", cores, cores == 1 ? "" : "s",
                   zc_bytes_label(zc_available_memory()).text);
    if (ranks > cores)
        zc_doctor_warning(findings,
                          "%d ranks would share %d core%s, and wait for each other; give the job a core for each",
                          ranks, cores, cores == 1 ? "" : "s");
}

void zc_doctor_check_limits(zc_findings *findings) {
    check_io_uring(findings);
    check_descriptors(findings);
    check_locked_memory(findings);
    check_dev_shm(findings);
    check_cgroup(findings);
}
