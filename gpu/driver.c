/* Asks the CUDA runtime whether it can use the driver. */
#include <cuda_runtime_api.h>

#include "gpu/open.h"
#include "gpu/survey.h"

#define REFUSE(...) ZC_FAIL(ZC_ERR_INPUT, "cuda cannot be used: " __VA_ARGS__)

enum { BUILT_FOR = CUDART_VERSION / 1000, WHEEL_IS_FOR = 12 };

zc_cuda_build zc_cuda_describe_build(void) {
    return (zc_cuda_build){CUDART_VERSION, ZC_CUDA_ARCHITECTURES};
}

/* The runtime takes a missing driver for an old one. Here that is cudaErrorStubLibrary. */
static cudaError_t ask(int *count, int *driver) {
    *count = *driver = 0;
    cudaError_t error = cudaGetDeviceCount(count);
    cudaDriverGetVersion(driver);
    if (error == cudaErrorInsufficientDriver && *driver == 0)
        return cudaErrorStubLibrary;
    return error == cudaSuccess && *count == 0 ? cudaErrorNoDevice : error;
}

bool zc_cuda_is_expected(void) {
    cudaError_t error = ask(&(int){0}, &(int){0});
    return error != cudaErrorStubLibrary && error != cudaErrorNoDevice;
}

zc_status zc_cuda_count(int *count) {
    int driver;
    cudaError_t error = ask(count, &driver);
    bool wheel_would_run = BUILT_FOR > WHEEL_IS_FOR && driver / 1000 >= WHEEL_IS_FOR;
    switch (error) {
    case cudaSuccess:
        return ZC_OK;
    case cudaErrorStubLibrary:
        return REFUSE("this machine has no NVIDIA driver; install %s, or give the container its GPUs",
                      zc_driver_for_cuda(BUILT_FOR));
    case cudaErrorInsufficientDriver:
        return REFUSE("the NVIDIA driver is too old; it supports CUDA %d.%d, and this build needs %d, so install %s%s",
                      driver / 1000, driver % 1000 / 10, BUILT_FOR, zc_driver_for_cuda(BUILT_FOR),
                      wheel_would_run ? ", or a Zerocast built with CUDA 12, as the wheel of ./dev wheel is" : "");
    case cudaErrorNoDevice:
        return REFUSE("the driver shows no GPU; see CUDA_VISIBLE_DEVICES");
    case cudaErrorSystemDriverMismatch:
    case cudaErrorCompatNotSupportedOnDevice:
        return REFUSE(
            "libcuda.so.1 does not match the driver in the kernel; reboot if the driver was upgraded, and keep "
            "CUDA's compat folder out of LD_LIBRARY_PATH");
    case cudaErrorSystemNotReady:
        return REFUSE("the GPUs are not ready; on a machine with NVSwitch, start nvidia-fabricmanager");
    default:
        return REFUSE("%s (CUDA error %d); see whether nvidia-smi works", cudaGetErrorString(error), (int)error);
    }
}
