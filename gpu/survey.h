/* What the NVIDIA driver says of itself and its GPUs. It needs no toolkit, so a build for CPUs can ask too. */
#pragma once

#include "base/status.h"

enum { ZC_SURVEYED_GPUS = 32 };

typedef struct zc_gpu_facts {
    char name[96];
    int major, minor; /* its compute capability */
    size_t bytes;
} zc_gpu_facts;

typedef struct zc_gpu_survey {
    int cuda;         /* the newest CUDA that the driver supports, such as 12040; 0 without a driver */
    char release[32]; /* such as 550.54.14; empty if unknown */
    int count;
    zc_gpu_facts gpus[ZC_SURVEYED_GPUS]; /* the first ones */
} zc_gpu_survey;

zc_gpu_survey zc_gpus_survey(void);
/* The first release of the driver that runs a major version of CUDA, as words for a sentence. */
const char *zc_driver_for_cuda(int major);
