/* Asks the driver what it has. */
#include <cuda_runtime_api.h>

#include "gpu/open.h"

zc_status zc_cuda_count(int *count) {
    int driver = 0;
    *count = 0;
    cudaError_t error = cudaGetDeviceCount(count);
    cudaDriverGetVersion(&driver);
    if (error == cudaErrorStubLibrary || (error == cudaErrorInsufficientDriver && driver == 0))
        return ZC_FAIL(ZC_ERR_INPUT, "cuda cannot be used: this machine has no NVIDIA driver");
    if (error == cudaErrorInsufficientDriver)
        return ZC_FAIL(ZC_ERR_INPUT,
                       "cuda cannot be used: the NVIDIA driver is too old; it supports CUDA %d.%d, and this build "
                       "needs %d",
                       driver / 1000, driver % 1000 / 10, CUDART_VERSION / 1000);
    if (error == cudaErrorNoDevice || (error == cudaSuccess && *count == 0))
        return ZC_FAIL(ZC_ERR_INPUT, "cuda cannot be used: the driver shows no GPU; see CUDA_VISIBLE_DEVICES");
    return error == cudaSuccess ? ZC_OK : ZC_FAIL(ZC_ERR_INPUT, "cuda cannot be used: %s", cudaGetErrorString(error));
}
