/* Finds a rank's place in the job from its options and its environment. */
#pragma once

#include "actors/supervisor/rendezvous.h"
#include "base/machine.h"

/* Fills in what `options` leaves open. The threads and the local size stay 0 if they are for the ranks to find when
 * they meet. The caller frees `place->address`. */
zc_status zc_place_resolve(const zc_world_options *options, zc_world_options *place);
/* The size that a job began with, from its ZEROCAST_JOIN; and in `*endpoints` the rest. */
zc_status zc_place_read_join(const char *join, int *first_size, const char **endpoints);
/* Fills in the digests. */
void zc_place_identify(const zc_world_options *place, const zc_cores *cores, zc_rank_info *info);
zc_status zc_place_read_ports(zc_port_range *ports);
