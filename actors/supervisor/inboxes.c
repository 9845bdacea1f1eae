#include "actors/supervisor/inboxes.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <zmq.h>

/* Room for neighbours that come back after a reset, and for strangers, who are dropped in turn. */
enum { SPARE_CONNECTIONS = 8 };

static zc_status open_port(zc_rendezvous *rendezvous, zc_network *network, const char *address, int mesh) {
    char endpoint[ZC_MAX_ENDPOINT];
    zc_inbox *inbox = &rendezvous->inboxes[mesh];
    int connections = zc_link_count(rendezvous->info.world_size) + SPARE_CONNECTIONS;
    zc_status status = ZC_ERR_SYSTEM;
    for (int port = rendezvous->ports.first; status == ZC_ERR_SYSTEM && port <= rendezvous->ports.last; port++) {
        snprintf(endpoint, sizeof endpoint, "tcp://%s:%d", address, port);
        status = zc_channel_bind(network, ZMQ_ROUTER, endpoint, connections, &inbox->channel);
    }
    if (status == ZC_ERR_SYSTEM && rendezvous->ports.first)
        return ZC_FAIL(ZC_ERR_INPUT, "ZEROCAST_PORT_RANGE has no free port left for rank %d: %s", rendezvous->info.rank,
                       zc_last_error());
    ZC_TRY(status);
    inbox->is_numbered = true;
    zc_channel_endpoint(inbox->channel, endpoint);
    rendezvous->info.ports[mesh] = (uint16_t)strtoul(strrchr(endpoint, ':') + 1, NULL, 10);
    return ZC_OK;
}

zc_status zc_inboxes_open_ports(zc_rendezvous *rendezvous, zc_network *network, const zc_route *route) {
    for (int mesh = 0; mesh < ZC_MESHES; mesh++)
        ZC_TRY(open_port(rendezvous, network, route->listens, mesh));
    return ZC_OK;
}

/* Abstract socket names vanish with their process, however it ends. */
static void name_socket(const zc_rank_info *info, int mesh, char endpoint[ZC_MAX_ENDPOINT]) {
    snprintf(endpoint, ZC_MAX_ENDPOINT, "ipc://@zc-%lld-%llx-%d", (long long)info->pid, (unsigned long long)info->nonce,
             mesh);
}

static zc_status open_socket(zc_rendezvous *rendezvous, zc_network *network, int mesh) {
    char endpoint[ZC_MAX_ENDPOINT];
    pid_t neighbours[ZC_MAX_LINKS];
    int links = zc_link_count(rendezvous->info.world_size);
    for (int link = 0; link < links; link++) {
        neighbours[link] = (pid_t)rendezvous->welcome.before[link].pid;
        name_socket(&rendezvous->welcome.after[link], mesh, rendezvous->peers[mesh][link]);
    }
    zc_inbox *inbox = &rendezvous->inboxes[mesh];
    zc_channel_close(&inbox->channel);
    inbox->is_numbered = false;
    name_socket(&rendezvous->info, mesh, endpoint);
    return zc_channel_bind_for(network, ZMQ_PULL, endpoint, neighbours, links, &inbox->channel);
}

zc_status zc_inboxes_finish(zc_rendezvous *rendezvous, zc_network *network, const zc_route *route) {
    const zc_rank_info *after = rendezvous->welcome.after;
    bool has_one_node = rendezvous->welcome.local_size == rendezvous->info.world_size;
    for (int mesh = 0; mesh < ZC_MESHES; mesh++) {
        ZC_TRY(has_one_node ? open_socket(rendezvous, network, mesh) : ZC_OK);
        for (int link = 0; !has_one_node && link < zc_link_count(rendezvous->info.world_size); link++)
            snprintf(rendezvous->peers[mesh][link], ZC_MAX_ENDPOINT, "tcp://%s:%u",
                     zc_route_to(route, after[link].address), after[link].ports[mesh]);
    }
    return ZC_OK;
}
