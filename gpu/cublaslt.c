#include "gpu/cublaslt.h"

#include "base/library.h"

/* clang-format off */
#define CALL(name) {"cublasLt" #name, offsetof(zc_lt_functions, name)}
static const zc_symbol symbols[] = {
    CALL(Create), CALL(Destroy), CALL(MatmulDescCreate), CALL(MatmulDescDestroy), CALL(MatmulDescSetAttribute),
    CALL(MatrixLayoutCreate), CALL(MatrixLayoutDestroy), CALL(MatmulPreferenceCreate), CALL(MatmulPreferenceDestroy),
    CALL(MatmulPreferenceSetAttribute), CALL(MatmulAlgoGetHeuristic), CALL(Matmul)};
/* clang-format on */

zc_status zc_lt_load(const char *user, int driver, zc_lt_functions *functions) {
    static const char *const sonames[] = {"libcublasLt.so.13", "libcublasLt.so.12", NULL};
    bool only_12 = driver && driver < 13000;
    const char *versions = only_12 ? "12" : "12 or 13";
    void *library;
    *functions = (zc_lt_functions){0};
    if (zc_library_open(only_12 ? sonames + 1 : sonames, symbols[0].name, &library) != ZC_OK)
        return ZC_FAIL(ZC_ERR_INPUT,
                       "%s needs cuBLASLt %s on a GPU (%s); install PyTorch for CUDA %s, or set "
                       "ZEROCAST_LIBRARY_PATH to that library's folder",
                       user, versions, zc_last_error(), versions);
    functions->path = zc_library_path(library, symbols[0].name);
    const char *missing = zc_library_bind(library, symbols, ZC_COUNT_OF(symbols), functions);
    return missing ? ZC_FAIL(ZC_ERR_INPUT, "%s lacks %s; install cuBLASLt %s", functions->path, missing, versions)
                   : ZC_OK;
}
