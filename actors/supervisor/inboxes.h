/* Where a rank's loops listen for their neighbours: on TCP ports, or in a job of one node on local sockets. */
#pragma once

#include "actors/supervisor/rendezvous_state.h"
#include "transport/address.h"

/* Before the ranks meet, since their ports go into the rank info. */
zc_status zc_inboxes_open_ports(zc_rendezvous *rendezvous, zc_network *network, const zc_route *route);
/* After the welcome. Closes the ports if the job has turned out to have one node, and fills in `peers`. */
zc_status zc_inboxes_finish(zc_rendezvous *rendezvous, zc_network *network, const zc_route *route);
