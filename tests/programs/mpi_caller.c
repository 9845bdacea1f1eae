/* MPI-host single | multiple | huge: a caller that starts MPI itself, and uses it beside the runtime's MPI transport.
 */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "engine/world/network.h"
#include "tests/support/reference.h"

static void moves_more_than_mpi_counts(test_rank *me) {
    size_t bytes = (1ULL << 31) + 5;
    char *data = calloc(1, bytes);
    EXPECT(data);
    OK(zc_backend_force_mpi(me->world));
    zc_comm *comm = me->world->mpi;
    data[bytes - 1] = (char)(7 * (me->rank == 0));
    comm->run(comm, me->world->streams.collectives, &(zc_collective){ZC_BROADCAST, {0}, data, data, bytes, ZC_U8}, 1);
    zc_stream_drain(me->world->streams.collectives);
    data[bytes - 1] = (char)(data[bytes - 1] + me->rank);
    comm->transfer(comm, me->world->streams.collectives,
                   &(zc_transfer){me->rank == 1, 1 - me->rank, data, bytes, ZC_U8}, 1);
    zc_stream_drain(me->world->streams.collectives);
    EXPECT(data[bytes - 1] == 8);
    free(data);
}

static void trains(test_rank *me) {
    static toy_run run = {.steps = 3, .shuffles = true, .has_gaps = true};
    for (int stage = 0; stage <= 3; stage++) {
        const toy_optimizer *optimizer = &toy_optimizers[stage == 2 ? 8 : 1];
        const char *more = stage == 3 ? "zerocast.transport: 'mpi', zero_optimization.mics_shard_size: 2"
                                      : "zerocast.transport: 'mpi'";
        int ranks = 1;
        toy_configure(&run, (toy_layout){me->ranks, stage, 2 * me->ranks, 6000, true, more}, optimizer);
        toy_train(&(test_rank){me->rank, me->ranks, me->world, &run});
        reference_errors errors =
            compare_with_reference(&run, &(reference_recipe){2 * me->ranks, 1, 1, optimizer->settings});
        MPI_Allreduce(MPI_IN_PLACE, &ranks, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
        EXPECT(ranks == me->ranks && (me->rank || errors.gradients + errors.change + errors.norm < TOY_MATCH));
    }
}

int main(int argc, char **argv) {
    MPI_Init_thread(&argc, &argv, strcmp(argv[1], "single") ? MPI_THREAD_MULTIPLE : MPI_THREAD_SINGLE, &(int){0});
    int status = run_launched_rank("cpu", strcmp(argv[1], "huge") ? trains : moves_more_than_mpi_counts, NULL);
    MPI_Finalize();
    return status;
}
