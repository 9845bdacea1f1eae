/* cuBLASLt's product and the epilogues that the trainer uses, as plain loops over column-major matrices. */
#include <cublasLt.h>

#include <cmath>
#include <cstring>
#include <vector>

#include "base/dtype.h"
#include "sim.hpp"

using namespace sim;

namespace {

struct Layout {
    zc_dtype dtype;
    size_t rows, columns, stride;

    void expect(const void *memory) const {
        expect_device_memory(memory, ((columns - 1) * stride + rows) * zc_dtype_size(dtype), "cublasLtMatmul");
        if ((uintptr_t)memory % 256)
            report("an operand lacks the 256-byte alignment that cuBLASLt's heuristics assume");
    }

    std::vector<float> widen(const void *memory, bool transposed) const {
        std::vector<float> out(rows * columns);
        for (size_t column = 0; column < columns; column++)
            for (size_t row = 0; row < rows; row++)
                out[transposed ? row * columns + column : column * rows + row] =
                    zc_load(memory, dtype, column * stride + row);
        return out;
    }
};

struct Description {
    int32_t a_transposed, b_transposed;
    uint32_t epilogue;
    void *bias, *aux;
    int64_t aux_stride;
};

float finish(const Description &d, zc_dtype dtype, size_t row, size_t column, float value) {
    size_t aux_at = column * (size_t)d.aux_stride + row;
    if (d.epilogue & CUBLASLT_EPILOGUE_BIAS)
        value += zc_load(d.bias, dtype, row);
    if (d.epilogue != CUBLASLT_EPILOGUE_GELU_AUX_BIAS && d.epilogue != CUBLASLT_EPILOGUE_DGELU)
        return value;
    bool backward = d.epilogue == CUBLASLT_EPILOGUE_DGELU;
    double x = backward ? zc_load(d.aux, dtype, aux_at) : value, root = sqrt(2 / M_PI),
           t = tanh(root * (x + 0.044715 * x * x * x));
    if (!backward)
        zc_store(d.aux, dtype, aux_at, value);
    return (float)(value * ((1 + t) / 2 + (backward ? x / 2 * (1 - t * t) * root * (1 + 3 * 0.044715 * x * x) : 0)));
}

template <typename Handle> cublasStatus_t destroy(Handle handle) {
    free(handle);
    return CUBLAS_STATUS_SUCCESS;
}

template <typename Handle> cublasStatus_t create(Handle *handle, size_t bytes) {
    *handle = (Handle)calloc(1, bytes);
    return CUBLAS_STATUS_SUCCESS;
}

} // namespace

cublasStatus_t cublasLtCreate(cublasLtHandle_t *handle) {
    return create(handle, 1);
}

cublasStatus_t cublasLtDestroy(cublasLtHandle_t handle) {
    return destroy(handle);
}

cublasStatus_t cublasLtMatmulPreferenceCreate(cublasLtMatmulPreference_t *preference) {
    return create(preference, 1);
}

cublasStatus_t cublasLtMatmulPreferenceDestroy(cublasLtMatmulPreference_t preference) {
    return destroy(preference);
}

cublasStatus_t cublasLtMatmulPreferenceSetAttribute(cublasLtMatmulPreference_t,
                                                    cublasLtMatmulPreferenceAttributes_t name, const void *,
                                                    size_t bytes) {
    return bytes == (name == CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES ? 8 : 4) ? CUBLAS_STATUS_SUCCESS
                                                                               : CUBLAS_STATUS_INVALID_VALUE;
}

cublasStatus_t cublasLtMatmulDescCreate(cublasLtMatmulDesc_t *description, cublasComputeType_t, cudaDataType_t) {
    return create(description, sizeof(Description));
}

cublasStatus_t cublasLtMatmulDescDestroy(cublasLtMatmulDesc_t description) {
    return destroy(description);
}

cublasStatus_t cublasLtMatmulDescSetAttribute(cublasLtMatmulDesc_t handle, cublasLtMatmulDescAttributes_t name,
                                              const void *value, size_t bytes) {
    auto *d = (Description *)handle;
    auto set = [&](cublasLtMatmulDescAttributes_t wanted, auto &field) {
        return name == wanted && bytes == sizeof field && memcpy(&field, value, bytes);
    };
    bool known = set(CUBLASLT_MATMUL_DESC_TRANSA, d->a_transposed) ||
                 set(CUBLASLT_MATMUL_DESC_TRANSB, d->b_transposed) || set(CUBLASLT_MATMUL_DESC_EPILOGUE, d->epilogue) ||
                 set(CUBLASLT_MATMUL_DESC_BIAS_POINTER, d->bias) ||
                 set(CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_POINTER, d->aux) ||
                 set(CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_LD, d->aux_stride);
    return known ? CUBLAS_STATUS_SUCCESS : CUBLAS_STATUS_INVALID_VALUE;
}

cublasStatus_t cublasLtMatrixLayoutCreate(cublasLtMatrixLayout_t *layout, cudaDataType type, uint64_t rows,
                                          uint64_t columns, int64_t stride) {
    create(layout, sizeof(Layout));
    *(Layout *)*layout = {type == CUDA_R_32F    ? ZC_F32
                          : type == CUDA_R_16BF ? ZC_BF16
                                                : ZC_F16,
                          rows, columns, (size_t)stride};
    return (size_t)stride >= rows ? CUBLAS_STATUS_SUCCESS : CUBLAS_STATUS_INVALID_VALUE;
}

cublasStatus_t cublasLtMatrixLayoutDestroy(cublasLtMatrixLayout_t layout) {
    return destroy(layout);
}

cublasStatus_t cublasLtMatmulAlgoGetHeuristic(cublasLtHandle_t, cublasLtMatmulDesc_t description,
                                              cublasLtMatrixLayout_t, cublasLtMatrixLayout_t, cublasLtMatrixLayout_t,
                                              cublasLtMatrixLayout_t, cublasLtMatmulPreference_t, int,
                                              cublasLtMatmulHeuristicResult_t *, int *count) {
    *count = !((Description *)description)->aux || setting("ZC_SIM_FUSED_GELU", 1);
    return *count ? CUBLAS_STATUS_SUCCESS : CUBLAS_STATUS_NOT_SUPPORTED;
}

cublasStatus_t cublasLtMatmul(cublasLtHandle_t, cublasLtMatmulDesc_t description, const void *alpha, const void *a,
                              cublasLtMatrixLayout_t a_layout, const void *b, cublasLtMatrixLayout_t b_layout,
                              const void *beta, const void *addend, cublasLtMatrixLayout_t, void *out,
                              cublasLtMatrixLayout_t out_layout, const cublasLtMatmulAlgo_t *, void *workspace,
                              size_t workspace_bytes, cudaStream_t stream) {
    Call call(__func__);
    Description d = *(Description *)description;
    Layout left = *(Layout *)a_layout, right = *(Layout *)b_layout, result = *(Layout *)out_layout;
    size_t m = result.rows, n = result.columns, k = d.a_transposed ? left.rows : left.columns;
    if ((d.a_transposed ? left.columns : left.rows) != m || (d.b_transposed ? right.rows : right.columns) != n ||
        (d.b_transposed ? right.columns : right.rows) != k)
        return CUBLAS_STATUS_INVALID_VALUE;
    left.expect(a);
    right.expect(b);
    result.expect(out);
    result.expect(addend);
    float factor = *(const float *)alpha, share = *(const float *)beta;
    expect_device_memory(workspace, workspace_bytes, __func__);
    queue(stream, [=] {
        std::vector<float> x = left.widen(a, d.a_transposed), y = right.widen(b, d.b_transposed);
        for (size_t column = 0; column < n; column++) {
            std::vector<float> sums(m);
            for (size_t i = 0; i < k; i++)
                for (size_t row = 0; row < m; row++)
                    sums[row] += x[i * m + row] * y[column * k + i];
            for (size_t row = 0, at = column * result.stride; row < m; row++, at++) {
                float added = share != 0 ? share * zc_load(addend, result.dtype, at) : 0;
                zc_store(out, result.dtype, at, finish(d, result.dtype, row, column, factor * sums[row] + added));
            }
        }
        return true;
    });
    return sticky_error ? CUBLAS_STATUS_EXECUTION_FAILED : CUBLAS_STATUS_SUCCESS;
}
