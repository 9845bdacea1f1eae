/* A CUDA GPU as a device. This header needs no toolkit. */
#pragma once

#include "base/device.h"

/* Fails with ZC_ERR_INPUT, and says why, unless there is a GPU that this build can use. */
zc_status zc_cuda_count(int *count);
/* `rank` is for messages. */
zc_status zc_cuda_device_new(int index, int rank, zc_fault *fault, zc_device **device);
