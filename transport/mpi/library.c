#include "transport/mpi/library.h"

#include <dlfcn.h>
#include <stdlib.h>

#include "base/library.h"
#include "base/text.h"
#include "transport/mpi/open.h"

#define SONAME "libmpi.so.40"
enum { THREAD_MULTIPLE = 3 };

static zc_status load(zc_mpi_library *mpi) {
#define CALL(name) \
    { "MPI_" #name, offsetof(zc_mpi_library, name) }
#define HANDLE(name, member) \
    { "ompi_mpi_" name, offsetof(zc_mpi_library, member) }
    static const zc_symbol symbols[] = {HANDLE("comm_world", comm_world),
                                        HANDLE("errors_return", errors_return),
                                        HANDLE("float", float32),
                                        HANDLE("double", float64),
                                        HANDLE("int64_t", int64),
                                        HANDLE("uint8_t", uint8),
                                        HANDLE("op_sum", operations[ZC_SUM]),
                                        HANDLE("op_min", operations[ZC_MIN]),
                                        HANDLE("op_max", operations[ZC_MAX]),
                                        CALL(Initialized),
                                        CALL(Finalized),
                                        CALL(Query_thread),
                                        CALL(Finalize),
                                        CALL(Init_thread),
                                        CALL(Comm_size),
                                        CALL(Comm_split),
                                        CALL(Comm_free),
                                        CALL(Comm_set_errhandler),
                                        CALL(Error_string),
                                        CALL(Isend),
                                        CALL(Irecv),
                                        CALL(Ibcast),
                                        CALL(Iallreduce),
                                        CALL(Testall)};
    return zc_library_load(SONAME, symbols, ZC_COUNT_OF(symbols), mpi);
}

bool zc_mpi_is_launched(void) {
    zc_mpi_library mpi;
    int has_begun = 0;
    if (getenv("OMPI_COMM_WORLD_SIZE") || getenv("PMIX_RANK") || getenv("PMI_RANK"))
        return true;
    return dlopen(SONAME, RTLD_NOW | RTLD_NOLOAD) && load(&mpi) == ZC_OK && mpi.Initialized(&has_begun) == 0 &&
           has_begun;
}

/* MPI starts once in a process, and so outlives a world. After a failure its end would wait for the lost ranks. */
static void end_at_exit(int status, void *context) {
    zc_mpi_library mpi;
    int has_ended = 1;
    (void)context;
    if (status == 0 && load(&mpi) == ZC_OK && mpi.Finalized(&has_ended) == 0 && !has_ended)
        mpi.Finalize();
}

zc_status zc_mpi_start(int ranks, zc_mpi_library *mpi) {
    int has_begun = 0, has_ended = 0, level = 0, size = 0;
    if (!zc_mpi_is_launched()) {
        zc_text command = {0};
        zc_text_append_own_command(&command);
        zc_set_error("zerocast.transport is mpi, so start the job like this:\nmpirun -n %d --bind-to none%s", ranks,
                     zc_text_string(&command));
        zc_text_free(&command);
        return ZC_ERR_INPUT;
    }
    ZC_TRY(load(mpi));
    mpi->Initialized(&has_begun);
    mpi->Finalized(&has_ended);
    if (has_ended ||
        (has_begun ? mpi->Query_thread(&level) : mpi->Init_thread(NULL, NULL, THREAD_MULTIPLE, &level)) != 0)
        return ZC_FAIL(ZC_ERR_SYSTEM, "MPI %s", has_ended ? "has been finalised already" : "cannot start");
    if (!has_begun)
        on_exit(end_at_exit, NULL);
    if (level < THREAD_MULTIPLE)
        return ZC_FAIL(ZC_ERR_INPUT, "the host has started MPI without MPI_THREAD_MULTIPLE, which Zerocast's threads "
                                     "need; ask for it with MPI_Init_thread");
    mpi->Comm_size(mpi->comm_world, &size);
    return size == ranks
               ? ZC_OK
               : ZC_FAIL(ZC_ERR_INPUT, "the job has %d ranks, but MPI has %d; under srun, add --mpi=pmix", ranks, size);
}
