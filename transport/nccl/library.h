/* The part of NCCL's binary interface that we call, so that a build needs none of NCCL's files.
 * tests/programs/nvidia_interfaces.c compares it with NVIDIA's header. */
#pragma once

#include "base/status.h"

/* 2.26 fixed hangs in aborts, and a race in splitting non-blocking communicators. Every failure relies on the first. */
enum { ZC_NCCL_OLDEST = 22600 };

enum { ZC_NCCL_SUCCESS = 0, ZC_NCCL_IN_PROGRESS = 7, ZC_NCCL_NO_COLOUR = -1 };
enum { ZC_NCCL_SUM = 0, ZC_NCCL_MAX = 2, ZC_NCCL_MIN = 3 };
enum { ZC_NCCL_U8 = 1, ZC_NCCL_I64 = 4, ZC_NCCL_F16 = 6, ZC_NCCL_F32 = 7, ZC_NCCL_F64 = 8, ZC_NCCL_BF16 = 9 };

typedef unsigned zc_nccl_result;
typedef struct ncclComm *zc_nccl_handle;
typedef struct CUstream_st *zc_nccl_stream;

typedef struct zc_nccl_id {
    char bytes[128];
} zc_nccl_id;

/* The config as NCCL 2.14 had it. Later ones read the size and version, and use defaults for what they have added. */
typedef struct zc_nccl_config {
    size_t size;
    unsigned magic, version;
    int blocking;
} zc_nccl_config;

#define ZC_NCCL_CONFIG_MAGIC 0xcafebeefU
#define ZC_NCCL_CONFIG_VERSION 21400U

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

    char description[320]; /* its version and its file */
} zc_nccl_functions;

/* Fails with ZC_ERR_INPUT, and gives the cure, if NCCL is missing or too old. */
zc_status zc_nccl_load(zc_nccl_functions *functions);
