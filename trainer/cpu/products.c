#include "trainer/cpu/products.h"

#include <omp.h>
#include <oneapi/dnnl/dnnl.h>
#include <oneapi/dnnl/dnnl_debug.h>
#include <stdlib.h>
#include <string.h>

#include "base/machine.h"
#include "cpu/kernels.h"

enum { KEPT_PRIMITIVES = 48, MOST_ROWS_IN_TILES = 256 };

#define DNNL_TRY(call)                                                                                    \
    do {                                                                                                  \
        dnnl_status_t outcome = (call);                                                                   \
        if (outcome != dnnl_success)                                                                      \
            return ZC_FAIL(ZC_ERR_SYSTEM, "oneDNN failed in %s: %s", __func__, dnnl_status2str(outcome)); \
    } while (0)

/* out[m, n] = a[m, k] b[k, n], where an operand may be stored transposed. */
typedef struct form {
    dnnl_dim_t m, n, k, a_transposed, b_transposed, out_is_bf16;
} form;

typedef struct primitive {
    form form;
    dnnl_primitive_t handle;
    dnnl_memory_t operands[3];
} primitive;

struct zc_products {
    zc_products_options options;
    const zc_kernels *kernels;
    zc_dtype operand_dtype;
    void *x, *dy, *matrix; /* room for converted operands */
    zc_matrix last_dy;
    dnnl_engine_t engine;
    dnnl_stream_t stream;
    primitive kept[KEPT_PRIMITIVES];
    size_t made;
};

static bool has(dnnl_cpu_isa_t wanted) {
    return (dnnl_get_effective_cpu_isa() & wanted) == wanted;
}

zc_multiplier zc_best_multiplier(zc_dtype dtype, size_t rows) {
    if (dtype != ZC_BF16 || !has(dnnl_cpu_isa_avx512_core_bf16))
        return ZC_ONEDNN_FP32;
    return rows <= MOST_ROWS_IN_TILES && zc_tiles_usable() && !has(dnnl_cpu_isa_avx512_core_amx) ? ZC_TILES
                                                                                                 : ZC_ONEDNN_BF16;
}

static size_t activation_bytes(const zc_products *products) {
    return products->options.multiplier == ZC_ONEDNN_BF16 ? products->options.largest_activation * sizeof(uint16_t) : 0;
}

static zc_status open_products(zc_products *products) {
    ZC_TRY(zc_pages_reserve(activation_bytes(products), &products->x));
    ZC_TRY(zc_pages_reserve(activation_bytes(products), &products->dy));
    /* Untouched, and so free, unless some type needs it. */
    products->matrix = aligned_alloc(ZC_BLOCK, products->options.largest_matrix * sizeof(float));
    if (!products->matrix)
        return ZC_NO_MEMORY();
    DNNL_TRY(dnnl_engine_create(&products->engine, dnnl_cpu, 0));
    DNNL_TRY(dnnl_stream_create(&products->stream, products->engine, dnnl_stream_default_flags));
    return ZC_OK;
}

zc_status zc_products_new(const zc_products_options *options, zc_products **out) {
    zc_products *products = *out = calloc(1, sizeof *products);
    if (!products)
        return ZC_NO_MEMORY();
    products->options = *options;
    products->kernels = zc_kernels_best();
    products->operand_dtype = options->multiplier == ZC_ONEDNN_FP32 ? ZC_F32 : ZC_BF16;
    zc_status status = open_products(products);
    if (status != ZC_OK)
        zc_products_destroy(out);
    return status;
}

static void forget(primitive *item) {
    for (size_t i = 0; i < ZC_COUNT_OF(item->operands); i++)
        dnnl_memory_destroy(item->operands[i]);
    dnnl_primitive_destroy(item->handle);
    *item = (primitive){0};
}

void zc_products_destroy(zc_products **handle) {
    zc_products *products = *handle;
    if (!products)
        return;
    for (size_t i = 0; i < KEPT_PRIMITIVES; i++)
        forget(&products->kept[i]);
    if (products->stream)
        dnnl_stream_destroy(products->stream);
    if (products->engine)
        dnnl_engine_destroy(products->engine);
    zc_pages_release(products->x, activation_bytes(products));
    zc_pages_release(products->dy, activation_bytes(products));
    free(products->matrix);
    free(products);
    *handle = NULL;
}

static zc_status make_primitive(const zc_products *products, form f, primitive *item) {
    dnnl_dims_t dims[] = {{f.m, f.k}, {f.k, f.n}, {f.m, f.n}};
    dnnl_format_tag_t tags[] = {f.a_transposed ? dnnl_ba : dnnl_ab, f.b_transposed ? dnnl_ba : dnnl_ab, dnnl_ab};
    dnnl_data_type_t types[] = {dnnl_bf16, dnnl_bf16, f.out_is_bf16 ? dnnl_bf16 : dnnl_f32};
    dnnl_memory_desc_t layouts[3];
    dnnl_primitive_desc_t description;
#if DNNL_VERSION_MAJOR >= 3
    for (int i = 0; i < 3; i++) {
        DNNL_TRY(dnnl_memory_desc_create_with_tag(&layouts[i], 2, dims[i], types[i], tags[i]));
        DNNL_TRY(dnnl_memory_create(&item->operands[i], layouts[i], products->engine, NULL));
    }
    DNNL_TRY(dnnl_matmul_primitive_desc_create(&description, products->engine, layouts[0], layouts[1], NULL, layouts[2],
                                               NULL));
    for (int i = 0; i < 3; i++)
        dnnl_memory_desc_destroy(layouts[i]);
#else
    for (int i = 0; i < 3; i++) {
        DNNL_TRY(dnnl_memory_desc_init_by_tag(&layouts[i], 2, dims[i], types[i], tags[i]));
        DNNL_TRY(dnnl_memory_create(&item->operands[i], &layouts[i], products->engine, NULL));
    }
    dnnl_matmul_desc_t operation;
    DNNL_TRY(dnnl_matmul_desc_init(&operation, &layouts[0], &layouts[1], NULL, &layouts[2]));
    DNNL_TRY(dnnl_primitive_desc_create(&description, &operation, NULL, products->engine, NULL));
#endif
    dnnl_status_t made = dnnl_primitive_create(&item->handle, description);
    dnnl_primitive_desc_destroy(description);
    DNNL_TRY(made);
    item->form = f;
    return ZC_OK;
}

static zc_status multiply_bf16(zc_products *products, const zc_product *p) {
    form f = {(dnnl_dim_t)p->m, (dnnl_dim_t)p->n, (dnnl_dim_t)p->k,
              p->a.transposed,  p->b.transposed,  p->out.dtype == ZC_BF16};
    primitive *item = products->kept;
    while (item < products->kept + KEPT_PRIMITIVES && memcmp(&item->form, &f, sizeof f) != 0)
        item++;
    if (item == products->kept + KEPT_PRIMITIVES) {
        item = &products->kept[products->made++ % KEPT_PRIMITIVES];
        forget(item);
        ZC_TRY(make_primitive(products, f, item));
    }
    dnnl_exec_arg_t arguments[] = {
        {DNNL_ARG_SRC, item->operands[0]}, {DNNL_ARG_WEIGHTS, item->operands[1]}, {DNNL_ARG_DST, item->operands[2]}};
    void *data[] = {(void *)p->a.data, (void *)p->b.data, p->out.data};
    for (int i = 0; i < 3; i++)
        DNNL_TRY(dnnl_memory_set_data_handle(item->operands[i], data[i]));
    DNNL_TRY(dnnl_primitive_execute(item->handle, products->stream, 3, arguments));
    DNNL_TRY(dnnl_stream_wait(products->stream));
    return ZC_OK;
}

bool zc_multiply_activations(zc_multiplier multiplier, const zc_product *p) {
    if (multiplier == ZC_TILES)
        return zc_tiles_multiply(p, 1);
    return dnnl_sgemm(p->a.transposed ? 'T' : 'N', p->b.transposed ? 'T' : 'N', (dnnl_dim_t)p->m, (dnnl_dim_t)p->n,
                      (dnnl_dim_t)p->k, p->scale, p->a.data, (dnnl_dim_t)p->a.stride, p->b.data,
                      (dnnl_dim_t)p->b.stride, p->adds, p->out.data, (dnnl_dim_t)p->out.stride) == dnnl_success;
}

static zc_status multiply(zc_products *products, zc_product product) {
    zc_multiplier multiplier = products->options.multiplier;
    if (multiplier == ZC_TILES)
        return zc_tiles_multiply(&product, products->options.threads) ? ZC_OK : ZC_NO_MEMORY();
    int usual = omp_get_max_threads();
    omp_set_num_threads(products->options.threads);
    zc_status status = ZC_OK;
    if (multiplier == ZC_ONEDNN_BF16)
        status = multiply_bf16(products, &product);
    else if (!zc_multiply_activations(multiplier, &product))
        status = ZC_NO_MEMORY();
    omp_set_num_threads(usual);
    return status;
}

static zc_matrix as_operand(const zc_products *products, void *room, zc_matrix matrix, size_t rows) {
    if (matrix.dtype == products->operand_dtype || products->options.multiplier == ZC_TILES)
        return matrix;
    products->kernels->convert(room, products->operand_dtype, matrix.data, matrix.dtype, rows * matrix.stride);
    return (zc_matrix){room, products->operand_dtype, matrix.stride, matrix.transposed};
}

static zc_matrix flipped(zc_matrix matrix) {
    matrix.transposed = !matrix.transposed;
    return matrix;
}

static zc_matrix weights_of(const zc_products *products, const zc_linear *layer) {
    zc_matrix weights = {layer->weights, products->options.dtype, layer->transposed ? layer->inputs : layer->outputs,
                         layer->transposed};
    return as_operand(products, products->matrix, weights, layer->transposed ? layer->outputs : layer->inputs);
}

static zc_matrix input_of(const zc_products *products, const zc_linear *layer, const float *x) {
    return as_operand(products, products->x, (zc_matrix){x, ZC_F32, layer->inputs}, layer->rows);
}

zc_status zc_linear_forward(zc_products *products, const zc_linear *layer, const float *x, float *y) {
    return multiply(products, (zc_product){layer->rows, layer->outputs, layer->inputs, 1, input_of(products, layer, x),
                                           weights_of(products, layer), zc_floats_at(y, layer->outputs)});
}

void zc_linear_take_grad(zc_products *products, const zc_linear *layer, const float *dy) {
    products->last_dy = as_operand(products, products->dy, (zc_matrix){dy, ZC_F32, layer->outputs}, layer->rows);
}

zc_status zc_linear_input_grad(zc_products *products, const zc_linear *layer, float *dx) {
    return multiply(products, (zc_product){layer->rows, layer->inputs, layer->outputs, 1, products->last_dy,
                                           flipped(weights_of(products, layer)), zc_floats_at(dx, layer->inputs)});
}

zc_status zc_linear_weight_grad(zc_products *products, const zc_linear *layer, const float *x, void *dw,
                                zc_dtype dtype) {
    zc_matrix sides[] = {input_of(products, layer, x), products->last_dy};
    zc_matrix a = sides[layer->transposed], b = sides[!layer->transposed];
    bool direct = dtype == ZC_F32 || dtype == products->operand_dtype;
    zc_result out = {direct ? dw : products->matrix, direct ? dtype : ZC_F32, b.stride};
    ZC_TRY(multiply(products, (zc_product){a.stride, b.stride, layer->rows, 1, flipped(a), b, out}));
    if (!direct)
        products->kernels->convert(dw, dtype, products->matrix, ZC_F32, layer->inputs * layer->outputs);
    return ZC_OK;
}
