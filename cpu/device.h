/* The CPU as a device. */
#pragma once

#include "base/fault.h"
#include "cpu/kernels.h"

zc_status zc_cpu_device_new(const zc_kernels *kernels, int threads, zc_fault *fault, zc_device **device);
/* Only while no work is queued. */
zc_status zc_cpu_device_set_threads(zc_device *device, int threads);
/* Fills in the device's stream and event functions. */
void zc_cpu_bind_streams(zc_device *device);
