/* The doctor's checks of the driver, the GPUs and NVIDIA's libraries. They make the calls that a job would. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "cli/doctor/doctor.h"
#include "gpu/cublaslt.h"
#include "gpu/open.h"
#include "gpu/survey.h"
#include "transport/nccl/library.h"

static void describe(const zc_gpu_survey *survey) {
    if (!survey->cuda) {
        zc_doctor_fact("driver", "none");
        return;
    }
    zc_doctor_fact("driver", "%s%sfor CUDA %d.%d", survey->release, *survey->release ? ", " : "", survey->cuda / 1000,
                   survey->cuda % 1000 / 10);
    const char *visible = getenv("CUDA_VISIBLE_DEVICES");
    zc_doctor_fact("GPUs", "%d%s%s", survey->count, visible ? ", with CUDA_VISIBLE_DEVICES=" : "",
                   visible ? visible : "");
    for (int index = 0; index < survey->count && index < ZC_SURVEYED_GPUS; index++) {
        const zc_gpu_facts *gpu = &survey->gpus[index];
        zc_doctor_fact("", "%d: %s, compute capability %d.%d, %s", index, gpu->name, gpu->major, gpu->minor,
                       zc_bytes_label(gpu->bytes).text);
    }
}

/* This loads the kernels, so it also finds a GPU that the build has no code for. */
static zc_status try_gpu(int index) {
    zc_fault fault = {0};
    zc_device *device;
    ZC_TRY(zc_fault_open(&fault));
    zc_status status = zc_cuda_device_new(index, index, &fault, &device);
    if (status == ZC_OK)
        device->destroy(device);
    zc_fault_close(&fault);
    return status;
}

static void check_devices(zc_findings *findings) {
    int count;
    if (zc_cuda_count(&count) != ZC_OK) {
        zc_doctor_problem(findings, "%s", zc_last_error());
        return;
    }
    if (findings->ranks > count)
        zc_doctor_problem(
            findings,
            "there are more ranks than GPUs, %d for %d; start at most %d on this node, or see CUDA_VISIBLE_DEVICES",
            findings->ranks, count, count);
    findings->gpus = findings->ranks && findings->ranks < count ? findings->ranks : count;
    for (int index = 0; index < findings->gpus; index++)
        if (try_gpu(index) != ZC_OK)
            zc_doctor_problem(
                findings, "%s; if GPU %d is not busy, build for its architecture, or hide it with CUDA_VISIBLE_DEVICES",
                zc_last_error(), index);
}

static void check_nccl(zc_findings *findings, bool for_gpus) {
    zc_nccl_functions nccl;
    zc_status status = zc_nccl_load(&nccl);
    zc_doctor_fact("NCCL", "%s", *nccl.description ? nccl.description : "none");
    /* A job of one rank needs none. */
    if (status != ZC_OK && for_gpus)
        (findings->gpus == 1 ? zc_doctor_warning : zc_doctor_problem)(findings, "%s", zc_last_error());
}

/* Only `zerocast train` needs it. */
static void check_cublaslt(zc_findings *findings, bool for_gpus, int driver) {
    zc_lt_functions lt;
    zc_status status = zc_lt_load("the trainer", driver, &lt);
    zc_doctor_fact("cuBLASLt", "%s", lt.path ? lt.path : "none");
    if (status != ZC_OK && for_gpus)
        zc_doctor_warning(findings, "%s", zc_last_error());
}

/* The Python package's command says which PyTorch is beside it. One that cannot use the driver takes the CPU. */
static void check_pytorch(zc_findings *findings, bool for_gpus, int driver) {
    const char *version = getenv("ZEROCAST_TORCH_VERSION"), *cuda = getenv("ZEROCAST_TORCH_CUDA");
    if (!version || !cuda)
        return;
    zc_doctor_fact("PyTorch", "%s, %s%s", version, *cuda ? "for CUDA " : "without CUDA", cuda);
    int major = (int)strtol(cuda, NULL, 10);
    if (for_gpus && !major)
        zc_doctor_problem(findings, "this PyTorch was built without CUDA; install one of its builds for CUDA");
    else if (for_gpus && driver && major > driver / 1000)
        zc_doctor_problem(
            findings,
            "this PyTorch needs CUDA %d, and the driver supports %d.%d; install %s, or a PyTorch for an older CUDA",
            major, driver / 1000, driver % 1000 / 10, zc_driver_for_cuda(major));
}

void zc_doctor_check_gpus(zc_findings *findings) {
    zc_gpu_survey survey = zc_gpus_survey();
    bool for_gpus = findings->needs_gpus || (!findings->needs_no_gpus && zc_cuda_is_expected());
    describe(&survey);
    if (for_gpus)
        check_devices(findings);
    check_nccl(findings, for_gpus);
    check_cublaslt(findings, for_gpus, survey.cuda);
    check_pytorch(findings, for_gpus, survey.cuda);
}
