/* A library for ctypes, which says which NCCL the runtime would take in that process. A job asks only on a GPU. */
#include "transport/nccl/library.h"

const char *which_nccl(void);

const char *which_nccl(void) {
    static zc_nccl_functions nccl;
    return zc_nccl_load(&nccl) == ZC_OK ? nccl.description : zc_last_error();
}
