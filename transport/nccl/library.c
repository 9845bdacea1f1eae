#include "transport/nccl/library.h"

#include <stdio.h>

#include "base/library.h"

#define CURE \
    "install PyTorch 2.8 or later for CUDA, or set ZEROCAST_LIBRARY_PATH to a folder that has NCCL %d.%d or later"
#define OLDEST ZC_NCCL_OLDEST / 10000, ZC_NCCL_OLDEST / 100 % 100

/* clang-format off */
#define CALL(name) {"nccl" #name, offsetof(zc_nccl_functions, name)}
static const zc_symbol symbols[] = {
    CALL(GetVersion), CALL(GetErrorString), CALL(GetUniqueId), CALL(CommInitRankConfig), CALL(CommSplit),
    CALL(CommGetAsyncError), CALL(CommFinalize), CALL(CommDestroy), CALL(CommAbort), CALL(GroupStart), CALL(GroupEnd),
    CALL(Send), CALL(Recv), CALL(Broadcast), CALL(AllGather), CALL(AllReduce), CALL(ReduceScatter)};
static const zc_symbol window_symbols[] = {
    CALL(MemAlloc), CALL(MemFree), CALL(CommWindowRegister), CALL(CommWindowDeregister)};
/* clang-format on */

zc_status zc_nccl_load(zc_nccl_functions *functions) {
    void *library;
    *functions = (zc_nccl_functions){0};
    if (zc_library_open((const char *[]){"libnccl.so.2", NULL}, symbols[0].name, &library) != ZC_OK)
        return ZC_FAIL(ZC_ERR_INPUT, "several GPUs need NCCL, which cannot be loaded (%s); " CURE, zc_last_error(),
                       OLDEST);
    /* An old NCCL lacks functions too, but its version is what a user can act on. */
    const char *missing = zc_library_bind(library, symbols, ZC_COUNT_OF(symbols), functions);
    int version = 0;
    if (functions->GetVersion)
        functions->GetVersion(&version);
    int per_major = version < 10000 ? 1000 : 10000; /* the code gained a digit with 2.9 */
    snprintf(functions->description, sizeof functions->description, "%d.%d.%d (%s)", version / per_major,
             version % per_major / 100, version % 100, zc_library_path(library, symbols[0].name));
    if (version < ZC_NCCL_OLDEST)
        return ZC_FAIL(ZC_ERR_INPUT, "NCCL %s is too old; " CURE, functions->description, OLDEST);
    functions->has_windows = version >= ZC_NCCL_OLDEST_WITH_WINDOWS;
    if (!missing && functions->has_windows)
        missing = zc_library_bind(library, window_symbols, ZC_COUNT_OF(window_symbols), functions);
    return missing ? ZC_FAIL(ZC_ERR_INPUT, "NCCL %s lacks %s; " CURE, functions->description, missing, OLDEST) : ZC_OK;
}
