/* The part of NCCL's binary interface that we call, so that a build needs none of NCCL's files.
 * tests/programs/nvidia_interfaces.c compares it with NVIDIA's header. */
#pragma once

#include <limits.h>

#include "base/status.h"

/* 2.26 fixed hangs in aborts, and a race in splitting non-blocking communicators. Every failure relies on the first. */
enum { ZC_NCCL_OLDEST = 22600 };

/* The copy engines gather from 2.28 on, but 2.30 fixed a race in that, and 2.31.2 a hang in the first such gather. */
enum { ZC_NCCL_OLDEST_WITH_WINDOWS = 23102 };

enum { ZC_NCCL_SYMMETRIC = 1, ZC_NCCL_NO_PROCESSORS = 2 };
enum { ZC_NCCL_SUCCESS = 0, ZC_NCCL_IN_PROGRESS = 7, ZC_NCCL_NO_COLOUR = -1 };
enum { ZC_NCCL_SUM = 0, ZC_NCCL_MAX = 2, ZC_NCCL_MIN = 3 };
enum { ZC_NCCL_U8 = 1, ZC_NCCL_I64 = 4, ZC_NCCL_F16 = 6, ZC_NCCL_F32 = 7, ZC_NCCL_F64 = 8, ZC_NCCL_BF16 = 9 };

typedef unsigned zc_nccl_result;
typedef struct ncclComm *zc_nccl_handle;
typedef struct ncclWindow_vidmem *zc_nccl_window;
typedef struct CUstream_st *zc_nccl_stream;

typedef struct zc_nccl_id {
    char bytes[128];
} zc_nccl_id;

/* The config as NCCL 2.27 had it. Others read the size and version, and use defaults for what it lacks. */
typedef struct zc_nccl_config {
    size_t size;
    unsigned magic, version;
    int blocking, cgaClusterSize, minCTAs, maxCTAs;
    const char *netName;
    int splitShare, trafficClass;
    const char *commName;
    int collnetEnable, CTAPolicy, shrinkShare, nvlsCTAs;
} zc_nccl_config;

#define ZC_NCCL_CONFIG_MAGIC 0xcafebeefU
#define ZC_NCCL_CONFIG_VERSION 22700U

/* INT_MIN leaves a choice to NCCL. */
static inline zc_nccl_config zc_nccl_nonblocking_config(void) {
    return (zc_nccl_config){
        sizeof(zc_nccl_config),    ZC_NCCL_CONFIG_MAGIC,     ZC_NCCL_CONFIG_VERSION, .blocking = 0,
        .cgaClusterSize = INT_MIN, .minCTAs = INT_MIN,       .maxCTAs = INT_MIN,     .splitShare = INT_MIN,
        .trafficClass = INT_MIN,   .collnetEnable = INT_MIN, .CTAPolicy = INT_MIN,   .shrinkShare = INT_MIN,
        .nvlsCTAs = INT_MIN};
}

typedef struct zc_nccl_functions {
    zc_nccl_result (*GetVersion)(int *version);
    const char *(*GetErrorString)(zc_nccl_result result);
    zc_nccl_result (*GetUniqueId)(zc_nccl_id *id);
    zc_nccl_result (*CommInitRankConfig)(zc_nccl_handle *out, int ranks, zc_nccl_id id, int rank,
                                         zc_nccl_config *config);
    zc_nccl_result (*CommSplit)(zc_nccl_handle parent, int colour, int key, zc_nccl_handle *out,
                                zc_nccl_config *config);
    zc_nccl_result (*CommGetAsyncError)(zc_nccl_handle comm, zc_nccl_result *state);
    zc_nccl_result (*CommFinalize)(zc_nccl_handle comm);
    zc_nccl_result (*CommDestroy)(zc_nccl_handle comm);
    zc_nccl_result (*CommAbort)(zc_nccl_handle comm);
    zc_nccl_result (*GroupStart)(void);
    zc_nccl_result (*GroupEnd)(void);
    zc_nccl_result (*Send)(const void *in, size_t count, unsigned type, int peer, zc_nccl_handle comm,
                           zc_nccl_stream stream);
    zc_nccl_result (*Recv)(void *out, size_t count, unsigned type, int peer, zc_nccl_handle comm,
                           zc_nccl_stream stream);
    zc_nccl_result (*Broadcast)(const void *in, void *out, size_t count, unsigned type, int root, zc_nccl_handle comm,
                                zc_nccl_stream stream);
    zc_nccl_result (*AllGather)(const void *in, void *out, size_t count, unsigned type, zc_nccl_handle comm,
                                zc_nccl_stream stream);
    zc_nccl_result (*AllReduce)(const void *in, void *out, size_t count, unsigned type, unsigned operation,
                                zc_nccl_handle comm, zc_nccl_stream stream);
    zc_nccl_result (*ReduceScatter)(const void *in, void *out, size_t count, unsigned type, unsigned operation,
                                    zc_nccl_handle comm, zc_nccl_stream stream);

    bool has_windows; /* and with them these four */
    zc_nccl_result (*MemAlloc)(void **memory, size_t bytes);
    zc_nccl_result (*MemFree)(void *memory);
    zc_nccl_result (*CommWindowRegister)(zc_nccl_handle comm, void *memory, size_t bytes, zc_nccl_window *window,
                                         int flags);
    zc_nccl_result (*CommWindowDeregister)(zc_nccl_handle comm, zc_nccl_window window);

    char description[320]; /* its version and its file */
} zc_nccl_functions;

/* Fails with ZC_ERR_INPUT, and gives the cure, if NCCL is missing or too old. */
zc_status zc_nccl_load(zc_nccl_functions *functions);
