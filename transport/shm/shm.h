/* Collectives between the CPU ranks of one node, through shared memory. */
#pragma once

#include "base/fault.h"
#include "transport/comm.h"
#include "transport/shm/region.h"

/* Rank 0 makes a region of this size, and every rank opens the transport with its ticket. */
size_t zc_shm_board_bytes(int ranks);
zc_status zc_shm_open(const zc_region_ticket *board, int rank, int ranks, zc_device *cpu, zc_fault *fault,
                      zc_comm **comm);
