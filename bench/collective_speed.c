/* Under mpirun: times each collective on fp32, in our shared memory and in Open MPI. A size is that of a rank's larger
 * buffer. Rank 0 prints a line for each: the name, the bytes, and the median seconds of ours and of MPI's. */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/machine.h"
#include "base/numbers.h"
#include "engine/world/world.h"

enum { SMALLEST = 4 << 10, LARGEST = 256 << 20, ROUNDS = 5, BYTES_A_ROUND = 64 << 20, MOST_REPEATS = 200 };

static const char *const names[] = {NULL, "broadcast", "all-gather", "reduce-scatter", "all-reduce", "all-to-all"};
static zc_world *world;

static void run_ours(const zc_collective *op, size_t repeats) {
    for (size_t i = 0; i < repeats; i++)
        world->comm->run(world->comm, world->streams.collectives, op, 1);
    zc_stream_drain(world->streams.collectives);
}

static void run_mpi(const zc_collective *op, size_t repeats) {
    int count = (int)op->count;
    for (size_t i = 0; i < repeats; i++) {
        if (op->kind == ZC_BROADCAST)
            MPI_Bcast(op->receive, count, MPI_FLOAT, 0, MPI_COMM_WORLD);
        else if (op->kind == ZC_ALL_GATHER)
            MPI_Allgather(op->send, count, MPI_FLOAT, op->receive, count, MPI_FLOAT, MPI_COMM_WORLD);
        else if (op->kind == ZC_REDUCE_SCATTER)
            MPI_Reduce_scatter_block(op->send, op->receive, count, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
        else if (op->kind == ZC_ALL_REDUCE)
            MPI_Allreduce(MPI_IN_PLACE, op->receive, count, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
        else
            MPI_Alltoall(op->send, count, MPI_FLOAT, op->receive, count, MPI_FLOAT, MPI_COMM_WORLD);
    }
}

static double time_one(void (*run)(const zc_collective *, size_t), const zc_collective *op, size_t repeats) {
    MPI_Barrier(MPI_COMM_WORLD);
    double start = zc_now();
    run(op, repeats);
    MPI_Barrier(MPI_COMM_WORLD);
    return (zc_now() - start) / (double)repeats;
}

static int compare(const void *a, const void *b) {
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

/* Each library has the memory that it would have in a job: ours sends from what the peers can map. */
static void measure(zc_collective_kind kind, size_t bytes, void *shared, void *private, void *receive) {
    size_t parts = kind == ZC_BROADCAST || kind == ZC_ALL_REDUCE ? 1 : (size_t)world->place.world_size;
    size_t repeats = zc_min(MOST_REPEATS, zc_max(1, BYTES_A_ROUND / bytes));
    zc_collective ours = {kind, .send = shared, receive, bytes / sizeof(float) / parts, ZC_F32}, theirs = ours;
    theirs.send = private;
    /* These two are in place. */
    ours.receive = kind == ZC_ALL_REDUCE || (kind == ZC_BROADCAST && world->place.rank == 0) ? shared : receive;
    double seconds[2][ROUNDS];
    for (int round = 0; round < ROUNDS; round++) {
        seconds[0][round] = time_one(run_ours, &ours, repeats);
        seconds[1][round] = time_one(run_mpi, &theirs, repeats);
    }
    for (int library = 0; library < 2; library++)
        qsort(seconds[library], ROUNDS, sizeof(double), compare);
    if (world->place.rank == 0)
        printf("%s %zu %g %g\n", names[kind], bytes, seconds[0][ROUNDS / 2], seconds[1][ROUNDS / 2]);
}

static zc_status measure_all(void) {
    ZC_TRY(zc_world_join(NULL, &world));
    void *private, *receive;
    zc_reservation shared = {.bytes = LARGEST};
    world->comm->reserve(world->comm, world->streams.collectives, &shared);
    zc_stream_drain(world->streams.collectives);
    if (!shared.memory)
        return ZC_NO_MEMORY();
    ZC_TRY(world->cpu->reserve(world->cpu, LARGEST, &private));
    ZC_TRY(world->cpu->reserve(world->cpu, LARGEST, &receive));
    memset(shared.memory, 0x3c, LARGEST);
    memset(private, 0x3c, LARGEST);
    memset(receive, 0x3c, LARGEST);
    for (zc_collective_kind kind = ZC_BROADCAST; kind <= ZC_ALL_TO_ALL; kind++)
        for (size_t bytes = SMALLEST; bytes <= LARGEST; bytes *= 4)
            measure(kind, bytes, shared.memory, private, receive);
    return zc_world_leave(&world);
}

int main(int argc, char **argv) {
    MPI_Init_thread(&argc, &argv, MPI_THREAD_FUNNELED, &(int){0});
    if (measure_all() != ZC_OK) {
        fprintf(stderr, "collective-speed: %s\n", zc_last_error());
        return 1;
    }
    return MPI_Finalize();
}
