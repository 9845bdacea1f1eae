/* What the toy's training leaves out of the NCCL transport: groups, all-to-all, long host data, and a full window. */
#include "engine/world/world.h"
#include "tests/gpu/checks.h"

enum { PART = ZC_BLOCK, MOST_RANKS = 8, COUNT = MOST_RANKS * PART, LONG_COUNT = 600000 };

static float *sent, *receive;

static void fetch(const zc_world *world, float *values) {
    world->device->convert(world->device, world->streams.collectives, values, ZC_F32, receive, ZC_F32, COUNT);
    zc_stream_drain(world->streams.collectives);
    OK(zc_fault_check(&world->fault));
}

static float value_of(int rank, size_t index) {
    return (float)rank * COUNT + (float)index;
}

/* The ranks of this one's parity, from the last to the first. */
static void check_group(const test_rank *me) {
    zc_world *world = me->world;
    static int members[MOST_RANKS];
    int count = 0;
    size_t position = 0;
    for (int rank = me->ranks - 1; rank >= 0; rank--) {
        position = rank == me->rank ? (size_t)count : position;
        if (rank % 2 == me->rank % 2)
            members[count++] = rank;
    }
    zc_ranks group = {members, count};
    float found[COUNT];
    world->comm->form_group(world->comm, world->streams.collectives, me->rank % 2 ? (zc_ranks){0} : group);
    world->comm->form_group(world->comm, world->streams.collectives, me->rank % 2 ? group : (zc_ranks){0});
    world->comm->run(world->comm, world->streams.collectives, &(zc_collective){ZC_BARRIER, group}, 1);
    world->comm->run(world->comm, world->streams.collectives,
                     &(zc_collective){ZC_ALL_TO_ALL, group, sent, receive, PART}, 1);
    fetch(world, found);
    for (size_t i = 0; i < (size_t)count * PART; i++)
        EXPECT(found[i] == value_of(members[i / PART], position * PART + i % PART));
}

static void check_ring(const test_rank *me) {
    int next = (me->rank + 1) % me->ranks, previous = (me->rank + me->ranks - 1) % me->ranks;
    zc_transfer transfers[] = {{true, next, sent, COUNT}, {false, previous, receive, COUNT}};
    float found[COUNT];
    me->world->comm->transfer(me->world->comm, me->world->streams.collectives, transfers, 2);
    fetch(me->world, found);
    EXPECT(found[COUNT - 1] == value_of(previous, COUNT - 1));
}

/* The first part is split between launches, the second shares one, and the odd ranks only lend the last. */
static void check_window(const test_rank *me) {
    enum { WINDOW_BYTES = 4096, TOTAL = 3000 };
    static const size_t starts[] = {0, 2600, 2650, TOTAL};
    static float values[MOST_RANKS * TOTAL];
    zc_world *world = me->world;
    zc_stream *stream = world->streams.collectives;
    size_t ranks = (size_t)me->ranks;
    float *own, *whole;
    OK(world->device->reserve(world->device, (1 + ranks) * TOTAL * sizeof *own, (void **)&own));
    whole = own + TOTAL;
    for (size_t i = 0; i < TOTAL; i++)
        values[i] = (float)(me->rank * TOTAL) + (float)i;
    world->device->convert(world->device, stream, own, ZC_F32, values, ZC_F32, TOTAL);
    zc_window window = {.bytes = WINDOW_BYTES};
    zc_collective gathers[ZC_COUNT_OF(starts) - 1];
    for (size_t k = 0; k < ZC_COUNT_OF(gathers); k++)
        gathers[k] = (zc_collective){ZC_ALL_GATHER,
                                     {0},
                                     own + starts[k],
                                     k == 2 && me->rank % 2 ? NULL : whole + ranks * starts[k],
                                     starts[k + 1] - starts[k],
                                     .window = &window};
    world->comm->open_window(world->comm, stream, &window);
    world->comm->run(world->comm, stream, gathers, ZC_COUNT_OF(gathers));
    world->comm->close_window(world->comm, stream, &window);
    world->device->convert(world->device, stream, values, ZC_F32, whole, ZC_F32, ranks * TOTAL);
    zc_stream_drain(stream);
    OK(zc_fault_check(&world->fault));
    for (size_t k = 0; k < ZC_COUNT_OF(gathers); k++)
        for (size_t i = 0, count = gathers[k].count; i < ranks * count; i++) {
            size_t expected = gathers[k].receive ? i / count * TOTAL + starts[k] + i % count : 0;
            EXPECT(values[ranks * starts[k] + i] == (float)expected);
        }
    world->device->release(world->device, own, 0);
}

/* The caller's stream both fills the buffer and reads the sum. */
static void check_callers_group(const test_rank *me) {
    zc_config *config;
    zc_group group = {sizeof group};
    cudaStream_t stream;
    float *value;
    OK(zc_config_parse("{}", &config));
    OK(zc_mesh_group(me->world, config, ZC_AXIS_DATA, &group));
    zc_config_destroy(&config);
    CUDA_OK(cudaStreamCreateWithPriority(&stream, cudaStreamNonBlocking, 0));
    CUDA_OK(cudaHostAlloc((void **)&value, sizeof *value, cudaHostAllocDefault));
    *value = 1;
    CUDA_OK(cudaMemcpyAsync(sent, value, sizeof *value, cudaMemcpyDefault, stream));
    OK(zc_group_all_reduce(me->world, &group, sent, 1, ZC_F32, ZC_SUM, stream));
    CUDA_OK(cudaMemcpyAsync(value, sent, sizeof *value, cudaMemcpyDefault, stream));
    await_stream(stream);
    EXPECT(*value == (float)me->ranks);
    CUDA_OK(cudaFreeHost(value));
}

void check_collectives(test_rank *me) {
    static double metrics[LONG_COUNT];
    for (size_t i = 0; i < LONG_COUNT; i++)
        metrics[i] = (double)i;
    OK(zc_all_reduce(me->world, metrics, LONG_COUNT, ZC_F64, ZC_SUM));
    EXPECT(metrics[1] == me->ranks && metrics[LONG_COUNT - 1] == (LONG_COUNT - 1.0) * me->ranks);

    zc_device *gpu = me->world->device;
    float values[COUNT];
    for (size_t i = 0; i < COUNT; i++)
        values[i] = value_of(me->rank, i);
    OK(gpu->reserve(gpu, 2 * sizeof values, (void **)&sent));
    receive = sent + COUNT;
    gpu->convert(gpu, me->world->streams.collectives, sent, ZC_F32, values, ZC_F32, COUNT);
    check_group(me);
    if (me->ranks > 1)
        check_ring(me);
    if (me->world->comm->open_window)
        check_window(me);
    check_callers_group(me);
    gpu->release(gpu, sent, 0);
}

void make_mistake(test_rank *me) {
    zc_world *world = me->world;
    const char *mistake = me->context;
    cudaEvent_t event;
    OK(world->device->reserve(world->device, COUNT * sizeof(float), (void **)&sent));
    OK(zc_barrier(world));
    if (strcmp(mistake, "touch") == 0)
        *(volatile float *)sent = 1;
    if (strcmp(mistake, "unrecorded") == 0 && cudaEventCreateWithFlags(&event, cudaEventDisableTiming) == cudaSuccess)
        cudaStreamWaitEvent(NULL, event, 0);
    if (strcmp(mistake, "pageable") == 0)
        cudaMemcpyAsync(sent, &event, 1, cudaMemcpyDefault, NULL);
    if (strcmp(mistake, "cycle") == 0)
        world->comm->transfer(world->comm, world->streams.collectives, &(zc_transfer){true, 1 - me->rank, sent, 1}, 1);
    if (strcmp(mistake, "mismatch") == 0 || strcmp(mistake, "allocation") == 0)
        world->comm->run(world->comm, world->streams.collectives,
                         &(zc_collective){ZC_BROADCAST, {0}, sent, sent, mistake[0] == 'm' ? 1 + (size_t)me->rank : 1},
                         1);
    zc_queue_await(world->streams.collectives->queue, zc_queue_position(world->streams.collectives->queue));
    if (strcmp(mistake, "allocation") == 0)
        cudaMalloc((void **)&receive, 1);
    zc_stream_drain(world->streams.collectives);
}
