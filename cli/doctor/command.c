/* zerocast doctor: what this build and this machine have, and what would stop a job. */
#include <string.h>

#include "cli/cli.h"
#include "cli/doctor/doctor.h"
#include "cli/launch.h"
#include "cpu/kernels.h"
#include "gpu/open.h"

static const char usage[] =
    "zerocast doctor [FLAGS]\n\n"
    "Prints the build, the driver, the GPUs, NCCL and the limits, and what is wrong with them.\n"
    "It exits with 1 if a job could not run here.\n"
    "example: zerocast doctor --ranks 2";

static const char transports[] = "shared memory"
#ifdef ZC_HAS_LIBFABRIC
                                 ", libfabric"
#endif
#ifdef ZC_HAS_OPEN_MPI
                                 ", Open MPI"
#endif
#ifdef ZC_HAS_MPICH
                                 ", MPICH"
#endif
    ;

static void describe_build(void) {
    zc_cuda_build cuda = zc_cuda_describe_build();
    zc_doctor_fact("zerocast", "%s", zc_version());
    zc_doctor_fact("CPU build", "%s kernels; built for %s", zc_kernels_best()->name, transports);
    if (cuda.version)
        zc_doctor_fact("CUDA build", "%d.%d, for %s", cuda.version / 1000, cuda.version % 1000 / 10, cuda.words);
    else
        zc_doctor_fact("CUDA build", "none, as %s", cuda.words);
}

int zc_command_doctor(int argc, char **argv) {
    const char *device = "auto";
    int64_t ranks = 0;
    const zc_flag flags[] = {
        {"--device", "NAME", "what jobs will use: cpu, cuda, or auto for GPUs if there are any (auto)",
         .text = &device},
        {"--ranks", "N", "their ranks on this node (one for each GPU)", .number = &ranks, 1, ZC_MAX_LOCAL_RANKS},
        {NULL}};
    int parsed = zc_flags_parse(argc, argv, usage, flags, false);
    if (parsed < 0)
        return zc_flags_exit_status(parsed);
    zc_findings findings = {strcmp(device, "cuda") == 0, strcmp(device, "cpu") == 0, (int)ranks};
    if (!findings.needs_gpus && !findings.needs_no_gpus && strcmp(device, "auto") != 0) {
        zc_log("--device is \"%.80s\"; it must be cpu, cuda or auto", device);
        return ZC_EXIT_BAD_INPUT;
    }
    describe_build();
    zc_doctor_check_gpus(&findings);
    zc_doctor_check_limits(&findings);
    return zc_doctor_conclude(&findings);
}
