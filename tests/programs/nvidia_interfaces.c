/* Compiles only if our declarations of NCCL and cuBLASLt agree with NVIDIA's headers. */
#include <cublasLt.h>
#include <nccl.h>

#include "gpu/cublaslt.h"
#include "transport/nccl/library.h"

#define SAME(ours, theirs) _Static_assert((long)(ours) == (long)(theirs), #ours)
#define SAME_CALL(name)                                                                                               \
    _Static_assert(__builtin_types_compatible_p(__typeof__(((zc_nccl_functions *)0)->name), __typeof__(&nccl##name)), \
                   #name)
#define SAME_FIELD(name) SAME(offsetof(zc_nccl_config, name), offsetof(ncclConfig_t, name))

SAME(ZC_NCCL_SUCCESS, ncclSuccess);
SAME(ZC_NCCL_IN_PROGRESS, ncclInProgress);
SAME(ZC_NCCL_NO_COLOUR, NCCL_SPLIT_NOCOLOR);
SAME(ZC_NCCL_SUM, ncclSum);
SAME(ZC_NCCL_MIN, ncclMin);
SAME(ZC_NCCL_MAX, ncclMax);
SAME(ZC_NCCL_U8, ncclUint8);
SAME(ZC_NCCL_I64, ncclInt64);
SAME(ZC_NCCL_F16, ncclFloat16);
SAME(ZC_NCCL_F32, ncclFloat32);
SAME(ZC_NCCL_F64, ncclFloat64);
SAME(ZC_NCCL_BF16, ncclBfloat16);
SAME(ZC_NCCL_CONFIG_VERSION, NCCL_VERSION(2, 27, 0));
SAME(ZC_NCCL_SYMMETRIC, NCCL_WIN_COLL_SYMMETRIC);
SAME(INT_MIN, NCCL_CONFIG_UNDEF_INT);
SAME(sizeof(zc_nccl_id), sizeof(ncclUniqueId));
SAME_FIELD(size);
SAME_FIELD(magic);
SAME_FIELD(version);
SAME_FIELD(blocking);
SAME_FIELD(cgaClusterSize);
SAME_FIELD(minCTAs);
SAME_FIELD(maxCTAs);
SAME_FIELD(netName);
SAME_FIELD(splitShare);
SAME_FIELD(trafficClass);
SAME_FIELD(commName);
SAME_FIELD(collnetEnable);
SAME_FIELD(CTAPolicy);
SAME_FIELD(shrinkShare);
SAME_FIELD(nvlsCTAs);
/* The other three take structs of ours, which C holds to be other types. */
SAME_CALL(GetVersion);
SAME_CALL(GetErrorString);
SAME_CALL(CommGetAsyncError);
SAME_CALL(CommFinalize);
SAME_CALL(CommDestroy);
SAME_CALL(CommAbort);
SAME_CALL(GroupStart);
SAME_CALL(GroupEnd);
SAME_CALL(Send);
SAME_CALL(Recv);
SAME_CALL(Broadcast);
SAME_CALL(AllGather);
SAME_CALL(AllReduce);
SAME_CALL(ReduceScatter);
SAME_CALL(MemAlloc);
SAME_CALL(MemFree);
#if NCCL_VERSION_CODE >= NCCL_VERSION(2, 28, 0)
SAME(ZC_NCCL_NO_PROCESSORS, NCCL_CTA_POLICY_ZERO);
SAME_CALL(CommWindowRegister);
SAME_CALL(CommWindowDeregister);
#endif

SAME(ZC_LT_SUCCESS, CUBLAS_STATUS_SUCCESS);
SAME(ZC_LT_OP_N, CUBLAS_OP_N);
SAME(ZC_LT_OP_T, CUBLAS_OP_T);
SAME(ZC_LT_COMPUTE_32F, CUBLAS_COMPUTE_32F);
SAME(ZC_LT_PREF_MAX_WORKSPACE_BYTES, CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES);
SAME(ZC_LT_PREF_REDUCTION_SCHEME_MASK, CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK);
SAME(ZC_LT_REDUCTION_SCHEME_COMPUTE_TYPE, CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE);
SAME(ZC_LT_DESC_TRANSA, CUBLASLT_MATMUL_DESC_TRANSA);
SAME(ZC_LT_DESC_TRANSB, CUBLASLT_MATMUL_DESC_TRANSB);
SAME(ZC_LT_DESC_EPILOGUE, CUBLASLT_MATMUL_DESC_EPILOGUE);
SAME(ZC_LT_DESC_BIAS_POINTER, CUBLASLT_MATMUL_DESC_BIAS_POINTER);
SAME(ZC_LT_DESC_EPILOGUE_AUX_POINTER, CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_POINTER);
SAME(ZC_LT_DESC_EPILOGUE_AUX_LD, CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_LD);
SAME(ZC_LT_EPILOGUE_DEFAULT, CUBLASLT_EPILOGUE_DEFAULT);
SAME(ZC_LT_EPILOGUE_BIAS, CUBLASLT_EPILOGUE_BIAS);
SAME(ZC_LT_EPILOGUE_GELU_AUX_BIAS, CUBLASLT_EPILOGUE_GELU_AUX_BIAS);
SAME(ZC_LT_EPILOGUE_DGELU, CUBLASLT_EPILOGUE_DGELU);
SAME(sizeof(zc_lt_choice), sizeof(cublasLtMatmulHeuristicResult_t));
SAME(offsetof(zc_lt_choice, algorithm), offsetof(cublasLtMatmulHeuristicResult_t, algo));

/* The magic number has no name in the header. */
int main(void) {
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    return config.magic != ZC_NCCL_CONFIG_MAGIC;
}
