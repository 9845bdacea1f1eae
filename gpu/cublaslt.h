/* The part of cuBLASLt's binary interface that we call. It is the same in versions 12 and 13, so one build takes
 * either, and needs the headers of neither. tests/programs/nvidia_interfaces.c compares it with NVIDIA's header. */
#pragma once

#include "base/status.h"

enum { ZC_LT_SUCCESS = 0, ZC_LT_OP_N = 0, ZC_LT_OP_T = 1, ZC_LT_COMPUTE_32F = 68 };
enum { ZC_LT_PREF_MAX_WORKSPACE_BYTES = 1, ZC_LT_PREF_REDUCTION_SCHEME_MASK = 3 };
enum { ZC_LT_REDUCTION_SCHEME_COMPUTE_TYPE = 2 };
enum {
    ZC_LT_DESC_TRANSA = 3,
    ZC_LT_DESC_TRANSB = 4,
    ZC_LT_DESC_EPILOGUE = 7,
    ZC_LT_DESC_BIAS_POINTER = 8,
    ZC_LT_DESC_EPILOGUE_AUX_POINTER = 11,
    ZC_LT_DESC_EPILOGUE_AUX_LD = 12
};
enum {
    ZC_LT_EPILOGUE_DEFAULT = 1,
    ZC_LT_EPILOGUE_BIAS = 4,
    ZC_LT_EPILOGUE_GELU_AUX_BIAS = 164,
    ZC_LT_EPILOGUE_DGELU = 192
};

/* What the heuristics return. */
typedef struct zc_lt_choice {
    uint64_t algorithm[8], unread[4];
} zc_lt_choice;

/* Handles, operations, layouts and preferences are all opaque pointers. */
typedef struct zc_lt_functions {
    unsigned (*Create)(void **handle);
    unsigned (*Destroy)(void *handle);
    unsigned (*MatmulDescCreate)(void **operation, unsigned arithmetic, unsigned scale_type);
    unsigned (*MatmulDescDestroy)(void *operation);
    unsigned (*MatmulDescSetAttribute)(void *operation, unsigned name, const void *value, size_t bytes);
    unsigned (*MatrixLayoutCreate)(void **layout, unsigned type, uint64_t rows, uint64_t columns, int64_t stride);
    unsigned (*MatrixLayoutDestroy)(void *layout);
    unsigned (*MatmulPreferenceCreate)(void **preference);
    unsigned (*MatmulPreferenceDestroy)(void *preference);
    unsigned (*MatmulPreferenceSetAttribute)(void *preference, unsigned name, const void *value, size_t bytes);
    unsigned (*MatmulAlgoGetHeuristic)(void *handle, void *operation, void *a_layout, void *b_layout, void *c_layout,
                                       void *out_layout, void *preference, int wanted, zc_lt_choice *choices,
                                       int *found);
    unsigned (*Matmul)(void *handle, void *operation, const void *alpha, const void *a, void *a_layout, const void *b,
                       void *b_layout, const void *beta, const void *c, void *c_layout, void *out, void *out_layout,
                       const void *algorithm, void *workspace, size_t workspace_bytes, void *stream);

    const char *path;
} zc_lt_functions;

/* Loads a version that runs on a driver for this CUDA, such as 12040. Without a driver, which is 0, any will do.
 * `user` names what needs it, for the error. */
zc_status zc_lt_load(const char *user, int driver, zc_lt_functions *functions);
