/* Chooses the network of CPU ranks on several nodes: MPI if it serves every rank, and otherwise libfabric. */
#pragma once

#include "actors/supervisor/rendezvous.h"
#include "engine/world/world.h"

/* Starts the work loop of a world that has a directory, and puts a network under its transport. */
zc_status zc_backend_connect(zc_world *world, const zc_rendezvous *rendezvous, const zc_loop_options *loop);
/* Collective, once all ranks are known to make this call. */
zc_status zc_backend_force_mpi(zc_world *world);
