/* cuBLASLt is column-major, so it is asked for the transpose: b' a'. A bias then runs along the outputs. */
#include "trainer/cuda/products.h"

#include <library_types.h>
#include <stdlib.h>
#include <string.h>

#include "gpu/cublaslt.h"

#define LT_TRY(name, ...)                                                                                    \
    do {                                                                                                     \
        unsigned failure = lt->call.name(__VA_ARGS__);                                                       \
        if (failure != ZC_LT_SUCCESS)                                                                        \
            return ZC_FAIL(ZC_ERR_SYSTEM, "the GPU failed: cublasLt" #name " gave status %d", (int)failure); \
    } while (0)
#define DESCRIBE(item, attribute, value) \
    LT_TRY(MatmulDescSetAttribute, (item)->operation, ZC_LT_DESC_##attribute, &(value), sizeof(value))

enum { MOST_FORMS = 32 };

/* out[m, n] = a[m, k] b[k, n], where an operand may be stored transposed. */
typedef struct form {
    size_t m, n, k, a_transposed, b_transposed, epilogue;
} form;

typedef struct operands {
    const void *a, *b, *bias;
    void *out, *before_gelu;
} operands;

typedef struct product {
    form form;
    void *operation;
    void *layouts[3]; /* of b, a and out */
    zc_lt_choice choice;
    int choices;
} product;

struct zc_lt {
    zc_lt_functions call;
    void *handle;
    void *preference;
    cudaStream_t stream;
    zc_dtype dtype;
    void *workspace;
    product products[MOST_FORMS];
    size_t count;
};

zc_status zc_lt_new(cudaStream_t stream, zc_dtype dtype, void *workspace, zc_lt **out) {
    zc_lt *lt = *out = malloc(sizeof *lt);
    if (!lt)
        return ZC_NO_MEMORY();
    *lt = (zc_lt){.stream = stream, .dtype = dtype, .workspace = workspace};
    int driver = 0;
    CUDA_TRY(cudaDriverGetVersion(&driver));
    ZC_TRY(zc_lt_load("the trainer", driver, &lt->call));
    LT_TRY(Create, &lt->handle);
    LT_TRY(MatmulPreferenceCreate, &lt->preference);
    uint64_t bytes = ZC_LT_WORKSPACE_BYTES;
    uint32_t wide_sums = ZC_LT_REDUCTION_SCHEME_COMPUTE_TYPE;
    LT_TRY(MatmulPreferenceSetAttribute, lt->preference, ZC_LT_PREF_MAX_WORKSPACE_BYTES, &bytes, sizeof bytes);
    LT_TRY(MatmulPreferenceSetAttribute, lt->preference, ZC_LT_PREF_REDUCTION_SCHEME_MASK, &wide_sums,
           sizeof wide_sums);
    return ZC_OK;
}

void zc_lt_destroy(zc_lt *lt) {
    if (!lt)
        return;
    for (product *item = lt->products; item < lt->products + lt->count; item++) {
        for (size_t i = 0; i < ZC_COUNT_OF(item->layouts) && item->layouts[i]; i++)
            lt->call.MatrixLayoutDestroy(item->layouts[i]);
        if (item->operation)
            lt->call.MatmulDescDestroy(item->operation);
    }
    if (lt->preference)
        lt->call.MatmulPreferenceDestroy(lt->preference);
    if (lt->handle)
        lt->call.Destroy(lt->handle);
    free(lt);
}

static zc_status point_at(const zc_lt *lt, const product *item, const operands *data) {
    int64_t stride = (int64_t)item->form.n;
    if (data->bias)
        DESCRIBE(item, BIAS_POINTER, data->bias);
    if (data->before_gelu) {
        DESCRIBE(item, EPILOGUE_AUX_POINTER, data->before_gelu);
        DESCRIBE(item, EPILOGUE_AUX_LD, stride);
    }
    return ZC_OK;
}

static zc_status prepare(const zc_lt *lt, product *item, const operands *data) {
    static const cudaDataType types[] = {CUDA_R_32F, CUDA_R_16BF, CUDA_R_16F};
    form f = item->form;
    int32_t first = f.b_transposed ? ZC_LT_OP_T : ZC_LT_OP_N, second = f.a_transposed ? ZC_LT_OP_T : ZC_LT_OP_N;
    uint32_t epilogue = (uint32_t)f.epilogue;
    LT_TRY(MatmulDescCreate, &item->operation, ZC_LT_COMPUTE_32F, CUDA_R_32F);
    DESCRIBE(item, TRANSA, first);
    DESCRIBE(item, TRANSB, second);
    DESCRIBE(item, EPILOGUE, epilogue);
    ZC_TRY(point_at(lt, item, data));
    size_t rows[] = {f.b_transposed ? f.k : f.n, f.a_transposed ? f.m : f.k, f.n};
    size_t columns[] = {f.b_transposed ? f.n : f.k, f.a_transposed ? f.k : f.m, f.m};
    for (size_t i = 0; i < ZC_COUNT_OF(rows); i++)
        LT_TRY(MatrixLayoutCreate, &item->layouts[i], types[lt->dtype], rows[i], columns[i],
               (int64_t)zc_row_stride(rows[i]));
    if (lt->call.MatmulAlgoGetHeuristic(lt->handle, item->operation, item->layouts[0], item->layouts[1],
                                        item->layouts[2], item->layouts[2], lt->preference, 1, &item->choice,
                                        &item->choices) != ZC_LT_SUCCESS)
        item->choices = 0;
    return ZC_OK;
}

/* ZC_ERR_USAGE if cuBLASLt has no kernel for this form. */
static zc_status multiply(zc_lt *lt, form f, operands data) {
    product *item = lt->products;
    while (item < lt->products + lt->count && memcmp(&item->form, &f, sizeof f) != 0)
        item++;
    if (item == lt->products + lt->count) {
        if (lt->count == MOST_FORMS)
            return ZC_FAIL(ZC_ERR_SYSTEM, "a model has at most %d kinds of matrix product", MOST_FORMS);
        lt->products[lt->count++].form = f;
        ZC_TRY(prepare(lt, item, &data));
    }
    if (!item->choices)
        return ZC_FAIL(ZC_ERR_USAGE, "cuBLASLt has no kernel for a product of %zu x %zu x %zu", f.m, f.n, f.k);
    ZC_TRY(point_at(lt, item, &data));
    LT_TRY(Matmul, lt->handle, item->operation, &(float){1}, data.b, item->layouts[0], data.a, item->layouts[1],
           &(float){0}, data.out, item->layouts[2], data.out, item->layouts[2], item->choice.algorithm, lt->workspace,
           ZC_LT_WORKSPACE_BYTES, lt->stream);
    return ZC_OK;
}

/* With GELU in the epilogue where cuBLASLt has that, and otherwise as a kernel of its own. */
static zc_status multiply_with_gelu(zc_lt *lt, form f, operands data, bool backward) {
    form fused = f;
    fused.epilogue = backward ? ZC_LT_EPILOGUE_DGELU : ZC_LT_EPILOGUE_GELU_AUX_BIAS;
    zc_status status = multiply(lt, data.before_gelu ? fused : f, data);
    if (status != ZC_ERR_USAGE || !data.before_gelu)
        return status;
    ZC_TRY(multiply(lt, f, (operands){data.a, data.b, data.bias, backward ? data.out : data.before_gelu, NULL}));
    CUDA_TRY(zc_launch_gelu((zc_grid){lt->stream, lt->dtype, f.m, f.n}, data.out, data.before_gelu, backward));
    return ZC_OK;
}

zc_status zc_lt_forward(zc_lt *lt, const zc_linear *layer, const void *x, const void *bias, void *before_gelu,
                        void *y) {
    form f = {layer->rows, layer->outputs,    layer->inputs,
              false,       layer->transposed, bias ? ZC_LT_EPILOGUE_BIAS : ZC_LT_EPILOGUE_DEFAULT};
    return multiply_with_gelu(lt, f, (operands){x, layer->weights, bias, y, before_gelu}, false);
}

zc_status zc_lt_input_grad(zc_lt *lt, const zc_linear *layer, const void *dy, void *before_gelu, void *dx) {
    form f = {layer->rows, layer->inputs, layer->outputs, false, !layer->transposed, ZC_LT_EPILOGUE_DEFAULT};
    return multiply_with_gelu(lt, f, (operands){dy, layer->weights, NULL, dx, before_gelu}, true);
}

zc_status zc_lt_weight_grad(zc_lt *lt, const zc_linear *layer, const void *x, const void *dy, void *dw) {
    bool flipped = layer->transposed;
    form f = {flipped ? layer->outputs : layer->inputs,
              flipped ? layer->inputs : layer->outputs,
              layer->rows,
              true,
              false,
              ZC_LT_EPILOGUE_DEFAULT};
    return multiply(lt, f, (operands){flipped ? dy : x, flipped ? x : dy, NULL, dw, NULL});
}
