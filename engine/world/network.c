#include "engine/world/network.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "actors/directory.h"
#include "base/text.h"
#include "engine/world/calls.h"
#include "transport/cluster/open.h"
#include "transport/fabric/open.h"
#include "transport/mpi/open.h"

_Static_assert(sizeof(zc_fabric_address) <= ZC_MAX_ENTRY, "the directory holds an address");

/* In heartbeat timeouts, so that the supervisor is the one to name a rank that has stopped. */
enum { CONNECT_TIMEOUTS = 3 };

static zc_status look_up(zc_world *world, void *table, size_t entry_size) {
    return zc_ask(world, ZC_MESSAGE(LOOK_UP, ZC_TO_DIRECTORY, table, entry_size));
}

/* Whether all ranks want MPI, and have got this far with it. The first that failed says why. */
static zc_status agree_on_mpi(zc_world *world, bool is_wanted, zc_status status, bool *agreed) {
    enum { UNWANTED, FAILED, READY };
    size_t ranks = (size_t)world->place.world_size;
    char *votes = calloc(ranks, 1), cause[ZC_FAULT_MAX];
    if (!votes)
        return ZC_NO_MEMORY();
    snprintf(cause, sizeof cause, "%s", zc_last_error());
    votes[world->place.rank] = (char)(!is_wanted ? UNWANTED : status == ZC_OK ? READY : FAILED);
    status = look_up(world, votes, 1);
    const char *failed = memchr(votes, FAILED, ranks);
    if (status == ZC_OK && failed == votes + world->place.rank)
        zc_log("note: tensors go through libfabric, not MPI; on rank %d, %s", world->place.rank, cause);
    *agreed = !failed && !memchr(votes, UNWANTED, ranks);
    free(votes);
    return status;
}

/* Leaves `*network` NULL unless all ranks have MPI. Its start waits for all, so none begins it before all can. */
static zc_status try_mpi(zc_world *world, zc_p2p **network) {
    const char *choice = getenv("ZEROCAST_MPI");
    if (choice && *choice && strcmp(choice, "off") != 0)
        return ZC_FAIL(ZC_ERR_INPUT, "the environment's ZEROCAST_MPI is \"%.40s\"; it must be off, or not set", choice);
    int ranks = world->place.world_size;
    bool agreed, is_wanted = !(choice && *choice) && !world->member.agent && zc_mpi_is_this_job(ranks);
    ZC_TRY(agree_on_mpi(world, is_wanted, is_wanted ? zc_mpi_load(ranks) : ZC_OK, &agreed));
    if (!agreed)
        return ZC_OK;
    zc_status status =
        agree_on_mpi(world, true, zc_mpi_open(world->place.rank, ranks, &world->fault, network), &agreed);
    if (*network && (status != ZC_OK || !agreed)) {
        (*network)->destroy(*network);
        *network = NULL;
    }
    return status;
}

/* A rank listens for tensors at the address where it listens for control messages. */
static zc_status open_fabric(zc_world *world, const zc_rendezvous *rendezvous, const char *inbox, zc_p2p **network) {
    const zc_world_options *place = &world->place;
    const char *host = inbox + strlen("tcp://");
    char listens[ZC_MAX_ADDRESS];
    zc_fabric_address *addresses;
    zc_route route;
    snprintf(listens, sizeof listens, "%.*s", (int)(strrchr(inbox, ':') - host), host);
    ZC_TRY(zc_route_find(place->address, &route));
    ZC_TRY(zc_fabric_open(&(zc_fabric_options){place->rank, place->world_size, world->node_size, listens,
                                               rendezvous->ports.first, rendezvous->ports.last,
                                               CONNECT_TIMEOUTS * place->timeout_s, &world->fault},
                          &addresses, network));
    snprintf(addresses[place->rank].host, sizeof addresses->host, "%s", rendezvous->info.address);
    zc_status status = look_up(world, addresses, sizeof *addresses);
    for (int rank = 0; status == ZC_OK && rank < place->world_size; rank++) {
        char *its = addresses[rank].host;
        its[sizeof addresses->host - 1] = '\0';
        const char *reached = zc_route_to(&route, its);
        memmove(its, reached, strlen(reached) + 1);
    }
    if (status != ZC_OK)
        (*network)->destroy(*network);
    return status;
}

/* A peer votes only after it has this rank's entries, so the sequencer is in place by then. */
static zc_status connect_ranks(zc_world *world, const zc_rendezvous *rendezvous, const char *inbox) {
    zc_p2p *network = NULL;
    ZC_TRY(zc_tell(world, ZC_MESSAGE(ATTACH, ZC_TO_LOOP, ZC_TO_SEQUENCER, world->sequencer)));
    ZC_TRY(try_mpi(world, &network));
    ZC_TRY(network ? ZC_OK : open_fabric(world, rendezvous, inbox, &network));
    zc_cluster_start(world->comm, world->streams.collectives, network);
    return zc_call_collective(world, ZC_TASK_JOIN, (zc_collective){ZC_BARRIER});
}

zc_status zc_backend_connect(zc_world *world, const zc_rendezvous *rendezvous, const zc_loop_options *loop) {
    char inbox[ZC_MAX_ENDPOINT];
    zc_channel_endpoint(loop->inbox->channel, inbox);
    ZC_TRY(zc_loop_start(loop, ZC_TO_DIRECTORY, world->directory, &world->work));
    ZC_TRY(zc_call_begin(world, "zc_world_join"));
    return zc_call_end(world, connect_ranks(world, rendezvous, inbox));
}

zc_status zc_backend_force_mpi(zc_world *world) {
    zc_p2p *network;
    if (world->mpi)
        return ZC_OK;
    ZC_TRY(zc_mpi_open(world->place.rank, world->place.world_size, &world->fault, &network));
    zc_status status = zc_cluster_new(world->place.rank, world->place.world_size, 1, world->device, &world->mpi);
    if (status == ZC_OK)
        zc_cluster_start(world->mpi, world->streams.collectives, network);
    else
        network->destroy(network);
    return status;
}
