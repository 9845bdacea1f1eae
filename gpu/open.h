/* A CUDA GPU as a device. This header needs no toolkit. */
#pragma once

#include "base/device.h"

typedef struct zc_cuda_build {
    int version;       /* of the toolkit, such as 12090; 0 in a build without one */
    const char *words; /* its architectures, or else why it has no CUDA */
} zc_cuda_build;

zc_cuda_build zc_cuda_describe_build(void);
/* Fails with ZC_ERR_INPUT, and gives the cause and the cure, unless there is a GPU that this build can use. */
zc_status zc_cuda_count(int *count);
/* Whether the machine seems meant to run on GPUs, be they usable or not. It may overwrite the last error. */
bool zc_cuda_is_expected(void);
/* `rank` is for messages. */
zc_status zc_cuda_device_new(int index, int rank, zc_fault *fault, zc_device **device);
