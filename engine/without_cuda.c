/* Stands where gpu/ and the NCCL transport would, in a build without the CUDA toolkit. */
#include "gpu/open.h"
#include "transport/nccl/open.h"

static zc_status refuse(void) {
    return ZC_FAIL(ZC_ERR_INPUT, "cuda cannot be used: this Zerocast was built without the CUDA toolkit and NCCL");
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
