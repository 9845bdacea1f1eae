#include "transport/idle.h"

#include <stdlib.h>

static void destroy(zc_comm *comm) {
    free(comm);
}

static void run(zc_comm *comm, zc_stream *stream, const zc_collective *collectives, size_t count) {
    (void)comm, (void)stream, (void)collectives, (void)count;
}

static void transfer(zc_comm *comm, zc_stream *stream, const zc_transfer *transfers, size_t count) {
    (void)comm, (void)stream, (void)transfers, (void)count;
}

static void form_group(zc_comm *comm, zc_stream *stream, zc_ranks mine) {
    (void)comm, (void)stream, (void)mine;
}

zc_status zc_idle_comm_new(int rank, int ranks, zc_comm **comm) {
    if (!(*comm = malloc(sizeof **comm)))
        return ZC_NO_MEMORY();
    **comm = (zc_comm){"idle", rank, ranks, false, destroy, run, transfer, form_group};
    return ZC_OK;
}
