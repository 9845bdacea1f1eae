#include "cpu/products.h"

#include "base/library.h"

/* Smaller tiles spare more of a symmetric result, and larger ones have the library pack its operands less often. */
enum { SYMMETRIC_SIDE = 192, USUAL_SIDE = 768, DIAGONAL_STRIP = 48 };

static bool find_symbol(void *library, const char *name, void *pointer) {
    return !zc_library_bind(library, &(zc_symbol){name, 0}, 1, pointer);
}

static zc_status find_library(zc_blas *blas, void **library) {
    static const char *const onednn[] = {"libdnnl.so.3", "libdnnl.so.2", NULL};
    static const char *const others[] = {"libtorch_cpu.so", "libopenblas.so.0", "libblas.so.3", NULL};
    if (zc_library_open(onednn, "dnnl_sgemm", library) == ZC_OK &&
        find_symbol(*library, "dnnl_sgemm", &blas->dnnl_sgemm))
        return ZC_OK;
    for (const char *const *name = others; *name; name++)
        if (zc_library_open((const char *[]){*name, NULL}, "sgemm_", library) == ZC_OK &&
            find_symbol(*library, "sgemm_", &blas->sgemm))
            return ZC_OK;
    return ZC_FAIL(ZC_ERR_INPUT, "Muon takes its matrix products on a CPU from oneDNN (libdnnl.so.2 or .3) or from a "
                                 "BLAS (libopenblas.so.0 or libblas.so.3), and none of them can be loaded; install "
                                 "one, or set ZEROCAST_LIBRARY_PATH to its folder");
}

zc_status zc_blas_load(zc_blas *blas) {
    void *library;
    ZC_TRY(find_library(blas, &library));
    find_symbol(library, "omp_set_num_threads", &blas->limit_openmp);
    find_symbol(library, "MKL_Set_Num_Threads_Local", &blas->limit_own[0]);
    find_symbol(library, "openblas_set_num_threads_local", &blas->limit_own[1]);
    return ZC_OK;
}

static size_t side_of(const zc_product_job *job) {
    return job->is_symmetric ? SYMMETRIC_SIDE : USUAL_SIDE;
}

static size_t tiles_along(const zc_product_job *job, size_t length) {
    return (length + side_of(job) - 1) / side_of(job);
}

size_t zc_product_tiles(const zc_product_job *job) {
    return tiles_along(job, job->rows) * tiles_along(job, job->columns);
}

typedef struct tile {
    size_t row, column, rows, columns;
} tile;

static bool call_library(const zc_blas *blas, const zc_product_job *job, tile its, float *out) {
    size_t a_stride = job->a_is_transposed ? job->rows : job->depth;
    size_t b_stride = job->b_is_transposed ? job->depth : job->columns;
    const float *a = (const float *)job->a + its.row * (job->a_is_transposed ? 1 : a_stride);
    const float *b = (const float *)job->b + its.column * (job->b_is_transposed ? b_stride : 1);
    char a_form = job->a_is_transposed ? 'T' : 'N', b_form = job->b_is_transposed ? 'T' : 'N';
    float beta = job->addend ? job->beta : 0;
    if (blas->limit_openmp)
        blas->limit_openmp(1);
    for (size_t i = 0; i < ZC_COUNT_OF(blas->limit_own); i++)
        if (blas->limit_own[i])
            blas->limit_own[i](1);
    if (blas->dnnl_sgemm)
        return !blas->dnnl_sgemm(a_form, b_form, (int64_t)its.rows, (int64_t)its.columns, (int64_t)job->depth,
                                 job->alpha, a, (int64_t)a_stride, b, (int64_t)b_stride, beta, out,
                                 (int64_t)job->columns);
    /* A BLAS goes by columns, so it is asked for the transpose. */
    blas->sgemm(&b_form, &a_form, &(int){(int)its.columns}, &(int){(int)its.rows}, &(int){(int)job->depth}, &job->alpha,
                b, &(int){(int)b_stride}, a, &(int){(int)a_stride}, &beta, out, &(int){(int)job->columns}, 1, 1);
    return true;
}

/* In narrow bands, which stay in the first cache. */
static void mirror(float *matrix, size_t side, tile its) {
    enum { BAND = 8 };
    for (size_t band = its.row; band < its.row + its.rows; band += BAND)
        for (size_t column = its.column; column < its.column + its.columns; column++)
            for (size_t row = band; row < zc_min(zc_min(band + BAND, its.row + its.rows), column); row++)
                matrix[column * side + row] = matrix[row * side + column];
}

static bool multiply_part(const zc_blas *blas, const zc_product_job *job, tile its) {
    size_t corner = its.row * job->columns + its.column;
    float *out = (float *)job->out + corner;
    for (size_t row = 0; job->addend && row < its.rows; row++)
        memcpy(out + row * job->columns, (const float *)job->addend + corner + row * job->columns,
               its.columns * sizeof *out);
    return call_library(blas, job, its, out);
}

bool zc_multiply_tile(const zc_blas *blas, const zc_product_job *job, size_t number) {
    size_t side = side_of(job), across = tiles_along(job, job->columns);
    tile its = {number / across * side, number % across * side};
    if (job->is_symmetric && its.column < its.row)
        return true;
    its.rows = zc_min(side, job->rows - its.row);
    its.columns = zc_min(side, job->columns - its.column);
    /* A tile on the diagonal goes in strips, each of which starts there. */
    bool is_diagonal = job->is_symmetric && its.column == its.row;
    for (size_t done = 0, rows = is_diagonal ? DIAGONAL_STRIP : its.rows; done < its.rows; done += rows)
        if (!multiply_part(
                blas, job,
                (tile){its.row + done, its.column + done, zc_min(rows, its.rows - done), its.columns - done}))
            return false;
    if (job->is_symmetric)
        mirror(job->out, job->columns, its);
    return true;
}
