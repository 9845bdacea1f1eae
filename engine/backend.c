/* Chooses the device, and the transport that goes with it. */
#include <stdlib.h>
#include <string.h>

#include "actors/directory.h"
#include "base/machine.h"
#include "base/text.h"
#include "cpu/device.h"
#include "engine/world.h"
#include "gpu/open.h"
#include "transport/cluster/open.h"
#include "transport/nccl/open.h"
#include "transport/shm/shm.h"

_Static_assert(sizeof(zc_region_ticket) <= sizeof(zc_ticket), "a ticket holds the board's");

static zc_status choose_gpu(const zc_world_options *place, const char *name, int *index) {
    int count;
    ZC_TRY(zc_cuda_count(&count));
    const char *digits = strchr(name, ':');
    /* Slurm can show each task only its own. */
    bool has_own = count == 1 && getenv("SLURM_GPUS_PER_TASK");
    *index = digits ? (int)strtol(digits + 1, NULL, 10) : has_own ? 0 : place->local_rank;
    if (digits && *index >= count)
        return ZC_FAIL(ZC_ERR_INPUT, "there is no %s; this node has %d GPUs", name, count);
    if (!digits && !has_own && place->local_size > count)
        return ZC_FAIL(ZC_ERR_INPUT, "there are more ranks than GPUs: %d ranks on this node, and %d GPUs",
                       place->local_size, count);
    return ZC_OK;
}

zc_status zc_backend_open_device(zc_world *world) {
    const zc_world_options *place = &world->place;
    const char *name = place->device ? place->device : "cpu";
    ZC_TRY(zc_check_device_name(name));
    int index = 0, count;
    bool on_gpu = strcmp(name, "cpu") != 0;
    if (on_gpu && choose_gpu(place, name, &index) != ZC_OK) {
        if (strcmp(name, "auto") != 0)
            return ZC_ERR_INPUT;
        if (place->rank == 0 && zc_cuda_count(&count) == ZC_OK)
            zc_log("note: %s, so the job runs on the CPU", zc_last_error());
        on_gpu = false;
    }
    ZC_TRY(zc_cpu_device_new(zc_kernels_best(), place->threads, &world->fault, &world->cpu));
    if (on_gpu)
        ZC_TRY(zc_cuda_device_new(index, place->rank, &world->fault, &world->device));
    else
        world->device = world->cpu;
    world->open_disk = zc_disk_open;
    return world->device->stream_new(world->device, &world->stream);
}

static bool has_one_board(const zc_world *world) {
    return !world->device->host_stream && world->place.local_size == world->place.world_size;
}

zc_status zc_backend_make_ticket(const zc_world *world, zc_ticket *ticket) {
    if (world->device->host_stream)
        return world->place.world_size > 1 ? zc_nccl_make_ticket(ticket) : ZC_OK;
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
    if (world->device->host_stream)
        return zc_nccl_open(ticket, rank, ranks, world->stream, &world->comm);
    ZC_TRY(zc_directory_new(rank, ranks, &world->directory));
    return zc_cluster_new(rank, ranks, world->node_size, world->device, &world->comm);
}
