#include "engine/world/backend.h"

#include <stdlib.h>
#include <string.h>

#include "actors/directory.h"
#include "base/machine.h"
#include "base/text.h"
#include "cpu/device.h"
#include "gpu/open.h"
#include "transport/cluster/open.h"
#include "transport/nccl/open.h"
#include "transport/shm/shm.h"

_Static_assert(sizeof(zc_region_ticket) <= sizeof(zc_ticket), "a ticket holds the board's");

/* The GPU that the name or the launcher gives this rank, or -1 if it takes that of its local rank. */
static int given_gpu(const zc_world_options *place, int count) {
    const char *digits = strchr(place->device, ':');
    /* Slurm can show each task only its own. */
    return digits ? (int)strtol(digits + 1, NULL, 10) : count == 1 && getenv("SLURM_GPUS_PER_TASK") ? 0 : -1;
}

static zc_status check_enough_gpus(const zc_world_options *place) {
    int count;
    ZC_TRY(zc_cuda_count(&count));
    int given = given_gpu(place, count);
    const char *plural = count == 1 ? "" : "s";
    /* If the caller only named the GPU of its local rank, the real fault is too many ranks, which is reported below. */
    if (given >= count && (given != place->local_rank || place->local_size <= count))
        return ZC_FAIL(ZC_ERR_INPUT,
                       "there is no %s; this node has %d GPU%s, so name one up to cuda:%d, or see CUDA_VISIBLE_DEVICES",
                       place->device, count, plural, count - 1);
    if (given >= count || (given < 0 && place->local_size > count))
        return ZC_FAIL(ZC_ERR_INPUT,
                       "there are more ranks than GPUs: %d ranks on this node, and %d GPU%s; start at most %d on it, "
                       "or see CUDA_VISIBLE_DEVICES",
                       place->local_size, count, plural, count);
    return ZC_OK;
}

static bool auto_takes_gpus(const zc_world_options *place) {
    bool would_say = place->rank == 0 && zc_cuda_is_expected();
    if (check_enough_gpus(place) == ZC_OK)
        return true;
    if (would_say)
        zc_log("note: the job runs on the CPU, because %s", zc_last_error());
    return false;
}

/* A rank that has no GPU of its own borrows one until the ranks have met. Only then is it certain how many share the
 * node, and can all of them be told, where they would otherwise wait for this one in vain. The place keeps the device's
 * name only for such a rank. */
static zc_status open_gpu(zc_world *world) {
    const zc_world_options *place = &world->place;
    int count;
    ZC_TRY(zc_cuda_count(&count));
    int given = given_gpu(place, count), index = given < 0 ? place->local_rank : given;
    zc_status status = zc_cuda_device_new(index % count, place->rank, &world->fault, &world->device);
    if (status != ZC_OK && index >= count)
        ZC_TRY(check_enough_gpus(place));
    if (status == ZC_OK && check_enough_gpus(place) == ZC_OK)
        world->place.device = NULL;
    return status;
}

static zc_status refuse_borrowed_gpu(const zc_world *world) {
    const zc_world_options *place = &world->place;
    if (!place->device)
        return ZC_OK;
    ZC_TRY(check_enough_gpus(place));
    if (world->device->index != place->local_rank)
        return ZC_FAIL(ZC_ERR_INPUT, "the local rank of rank %d is beyond its node's GPUs; set its LOCAL_RANK to %d",
                       place->rank, place->local_rank);
    return ZC_OK;
}

zc_status zc_backend_open_device(zc_world *world) {
    const zc_world_options *place = &world->place;
    const char *name = place->device ? place->device : "cpu";
    ZC_TRY(zc_check_device_name(name));
    bool on_gpu = strcmp(name, "auto") == 0 ? auto_takes_gpus(place) : strcmp(name, "cpu") != 0;
    ZC_TRY(zc_cpu_device_new(zc_kernels_best(), place->threads, &world->fault, &world->cpu));
    if (on_gpu)
        ZC_TRY(open_gpu(world));
    else
        world->device = world->cpu;
    world->open_disk = zc_disk_open;
    zc_streams *streams = &world->streams;
    zc_stream **wanted[] = {&streams->collectives, &streams->kernels, &streams->uploads, &streams->downloads,
                            &streams->host};
    for (size_t i = 0; i < ZC_COUNT_OF(wanted) - !on_gpu; i++)
        ZC_TRY(world->device->stream_new(world->device, wanted[i]));
    streams->host = on_gpu ? streams->host : streams->kernels;
    return ZC_OK;
}

/* Each may wait for the others until it is empty, so none goes before all are. */
void zc_backend_close_streams(zc_world *world) {
    int count = ZC_STREAM_COUNT - (world->device == world->cpu);
    for (int i = 0; i < count && zc_stream_at(&world->streams, i); i++)
        zc_stream_drain(zc_stream_at(&world->streams, i));
    while (count--)
        if (zc_stream_at(&world->streams, count))
            world->device->stream_destroy(zc_stream_at(&world->streams, count));
}

static bool has_one_board(const zc_world *world) {
    return !world->device->caller_stream && world->place.local_size == world->place.world_size;
}

zc_status zc_backend_make_ticket(const zc_world *world, zc_ticket *ticket) {
    if (world->device->caller_stream) {
        ZC_TRY(refuse_borrowed_gpu(world));
        return world->place.world_size > 1 ? zc_nccl_make_ticket(ticket) : ZC_OK;
    }
    if (!has_one_board(world))
        return ZC_OK;
    zc_region_ticket board;
    size_t bytes = zc_shm_board_bytes(world->place.world_size);
    int error = zc_region_make(bytes, &board);
    if (error)
        return ZC_FAIL(ZC_ERR_MEMORY, "rank 0 cannot have %s of shared memory: %s", zc_bytes_label(bytes).text,
                       strerror(error));
    memcpy(ticket->bytes, &board, sizeof board);
    return ZC_OK;
}

static zc_region_ticket board_in(const zc_ticket *ticket) {
    zc_region_ticket board;
    memcpy(&board, ticket->bytes, sizeof board);
    return board;
}

void zc_backend_close_ticket(const zc_world *world, const zc_ticket *ticket) {
    zc_region_ticket board = board_in(ticket);
    if (has_one_board(world))
        zc_region_close_ticket(&board);
}

zc_status zc_backend_open_transport(zc_world *world, const zc_ticket *ticket) {
    int rank = world->place.rank, ranks = world->place.world_size;
    zc_region_ticket board = board_in(ticket);
    if (has_one_board(world))
        return zc_shm_open(&board, rank, ranks, world->device, &world->fault, &world->comm);
    if (world->device->caller_stream) {
        ZC_TRY(refuse_borrowed_gpu(world));
        return zc_nccl_open(ticket, rank, ranks, world->streams.collectives, &world->comm);
    }
    ZC_TRY(zc_directory_new(rank, ranks, &world->directory));
    return zc_cluster_new(rank, ranks, world->node_size, world->device, &world->comm);
}
