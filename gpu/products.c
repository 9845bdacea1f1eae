/* cuBLASLt goes by columns, so it is asked for the transpose: b' a'. It keeps its own cache of the kernels that it has
 * chosen, and chooses by shape alone, so every rank with the same kind of GPU gets the same bits. */
#include "gpu/products.h"

#include <library_types.h>
#include <stdlib.h>

#include "gpu/cublaslt.h"

#define LT_TRY(name, ...)                                                                    \
    do {                                                                                     \
        unsigned failure = lt->call.name(__VA_ARGS__);                                       \
        if (failure != ZC_LT_SUCCESS)                                                        \
            return ZC_FAIL(ZC_ERR_SYSTEM, "cublasLt" #name " gave status %d", (int)failure); \
    } while (0)

typedef struct zc_cuda_products {
    zc_lt_functions call;
    void *handle, *preference;
} products;

typedef struct product_task {
    zc_cuda_stream *stream;
    zc_product_job job;
} product_task;

typedef struct description {
    void *operation;
    void *layouts[3]; /* of b, a and the result */
} description;

static zc_status open_library(products *lt) {
    int driver = 0;
    uint64_t bytes = ZC_PRODUCT_WORKSPACE;
    uint32_t wide_sums = ZC_LT_REDUCTION_SCHEME_COMPUTE_TYPE;
    cudaDriverGetVersion(&driver);
    ZC_TRY(zc_lt_load("Muon", driver, &lt->call));
    LT_TRY(Create, &lt->handle);
    LT_TRY(MatmulPreferenceCreate, &lt->preference);
    LT_TRY(MatmulPreferenceSetAttribute, lt->preference, ZC_LT_PREF_MAX_WORKSPACE_BYTES, &bytes, sizeof bytes);
    LT_TRY(MatmulPreferenceSetAttribute, lt->preference, ZC_LT_PREF_REDUCTION_SCHEME_MASK, &wide_sums,
           sizeof wide_sums);
    return ZC_OK;
}

void zc_cuda_close_products(zc_cuda_device *gpu) {
    products *lt = gpu->products;
    if (lt && lt->preference)
        lt->call.MatmulPreferenceDestroy(lt->preference);
    if (lt && lt->handle)
        lt->call.Destroy(lt->handle);
    free(lt);
    gpu->products = NULL;
}

static zc_status load_products(zc_device *device) {
    zc_cuda_device *gpu = (zc_cuda_device *)device;
    if (gpu->products)
        return ZC_OK;
    if (!ZC_CUDA(&gpu->caller, cudaSetDevice(device->index)))
        return zc_fault_check(device->fault);
    gpu->products = calloc(1, sizeof *gpu->products);
    zc_status status = gpu->products ? open_library(gpu->products) : ZC_NO_MEMORY();
    if (status != ZC_OK)
        zc_cuda_close_products(gpu);
    return status;
}

static zc_status launch(const products *lt, const product_task *task, description *its) {
    static const cudaDataType types[] = {CUDA_R_32F, CUDA_R_16BF, CUDA_R_16F};
    const zc_product_job *job = &task->job;
    int32_t first = job->b_is_transposed ? ZC_LT_OP_T : ZC_LT_OP_N,
            second = job->a_is_transposed ? ZC_LT_OP_T : ZC_LT_OP_N;
    size_t rows[] = {job->b_is_transposed ? job->depth : job->columns, job->a_is_transposed ? job->rows : job->depth,
                     job->columns};
    size_t columns[] = {job->b_is_transposed ? job->columns : job->depth, job->a_is_transposed ? job->depth : job->rows,
                        job->rows};
    zc_lt_choice choice;
    int choices = 0;
    LT_TRY(MatmulDescCreate, &its->operation, ZC_LT_COMPUTE_32F, CUDA_R_32F);
    LT_TRY(MatmulDescSetAttribute, its->operation, ZC_LT_DESC_TRANSA, &first, sizeof first);
    LT_TRY(MatmulDescSetAttribute, its->operation, ZC_LT_DESC_TRANSB, &second, sizeof second);
    for (size_t i = 0; i < ZC_COUNT_OF(rows); i++)
        LT_TRY(MatrixLayoutCreate, &its->layouts[i], types[job->dtype], rows[i], columns[i], (int64_t)rows[i]);
    LT_TRY(MatmulAlgoGetHeuristic, lt->handle, its->operation, its->layouts[0], its->layouts[1], its->layouts[2],
           its->layouts[2], lt->preference, 1, &choice, &choices);
    if (!choices)
        return ZC_FAIL(ZC_ERR_SYSTEM, "cuBLASLt has no kernel for it");
    LT_TRY(Matmul, lt->handle, its->operation, &job->alpha, job->b, its->layouts[0], job->a, its->layouts[1],
           &(float){job->addend ? job->beta : 0}, job->addend ? job->addend : job->out, its->layouts[2], job->out,
           its->layouts[2], choice.algorithm, job->workspace, ZC_PRODUCT_WORKSPACE, task->stream->handle);
    return ZC_OK;
}

static void multiply_now(void *payload) {
    const product_task *task = payload;
    const zc_cuda_device *gpu = zc_cuda_of(task->stream);
    description its = {0};
    if (zc_fault_raised(gpu->interface.fault))
        return;
    if (launch(gpu->products, task, &its) != ZC_OK)
        zc_fault_raise(gpu->interface.fault, ZC_ERR_SYSTEM,
                       "the GPU of rank %d failed in a product of %zu x %zu x %zu: %s", gpu->rank, task->job.rows,
                       task->job.depth, task->job.columns, zc_last_error());
    for (size_t i = 0; i < ZC_COUNT_OF(its.layouts) && its.layouts[i]; i++)
        gpu->products->call.MatrixLayoutDestroy(its.layouts[i]);
    if (its.operation)
        gpu->products->call.MatmulDescDestroy(its.operation);
}

static void multiply(zc_device *device, zc_stream *stream, const zc_product_job *job) {
    (void)device;
    zc_cuda_submit(stream, multiply_now, &(product_task){(zc_cuda_stream *)stream, *job}, sizeof(product_task));
}

void zc_cuda_bind_products(zc_device *device) {
    device->load_products = load_products;
    device->multiply = multiply;
}
