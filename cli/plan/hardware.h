/* The GPUs that `zerocast plan` knows by name, and the rates that a step's time follows from. */
#pragma once

#include "base/status.h"

/* For each GPU. TFLOPS is in TFLOP/s, MFU in percent, and the rest in GB/s, a link's in each direction. */
typedef enum zc_rate {
    ZC_RATE_TFLOPS,
    ZC_RATE_MFU,
    ZC_RATE_HBM,
    ZC_RATE_LINK,
    ZC_RATE_NIC,
    ZC_RATE_PCIE,
    ZC_RATE_DRAM,
    ZC_RATE_DISK,
    ZC_RATE_COUNT
} zc_rate;

enum { ZC_USUAL_NODE = 8 };

typedef struct zc_hardware {
    const char *name; /* NULL unless the user has named a GPU */
    uint64_t usable;  /* bytes of a named GPU that a job can count on */
    double rates[ZC_RATE_COUNT];
    bool is_given; /* by a name or a rate. If not, it is an H100, and only ranks the advice */
} zc_hardware;

extern const char *const zc_rate_flags[ZC_RATE_COUNT];

/* `name` and each of `stated` may be NULL. A stated rate beats the named GPU's. */
zc_status zc_hardware_find(const char *name, const char *const stated[ZC_RATE_COUNT], bool computes_in_fp32,
                           zc_hardware *hardware);
