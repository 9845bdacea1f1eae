/* Stands where gpu/ and the NCCL transport would, in a build without the CUDA toolkit. */
#include "gpu/open.h"
#include "gpu/survey.h"
#include "transport/nccl/open.h"

#ifndef ZC_WHY_NO_CUDA
#define ZC_WHY_NO_CUDA "no nvcc was found"
#endif

static zc_status refuse(void) {
    /* pip would otherwise keep the installed copy, or take the same build from its cache. */
    return ZC_FAIL(ZC_ERR_INPUT, "cuda cannot be used: this Zerocast was built without CUDA, as " ZC_WHY_NO_CUDA
                                 "; install the wheel of ./dev wheel, or set CUDA_HOME to a CUDA toolkit of 12.0 or "
                                 "later and build again (with pip: --force-reinstall --no-deps --no-cache-dir)");
}

zc_cuda_build zc_cuda_describe_build(void) {
    return (zc_cuda_build){0, ZC_WHY_NO_CUDA};
}

bool zc_cuda_is_expected(void) {
    return zc_gpus_survey().count > 0;
}

zc_status zc_cuda_count(int *count) {
    *count = 0;
    return refuse();
}

zc_status zc_cuda_device_new(int index, int rank, zc_fault *fault, zc_device **device) {
    (void)index, (void)rank, (void)fault, (void)device;
    return refuse();
}

zc_status zc_nccl_make_ticket(zc_ticket *ticket) {
    (void)ticket;
    return refuse();
}

zc_status zc_nccl_open(const zc_ticket *ticket, int rank, int ranks, zc_stream *stream, zc_comm **comm) {
    (void)ticket, (void)rank, (void)ranks, (void)stream, (void)comm;
    return refuse();
}
