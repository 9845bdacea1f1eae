/* A transport that moves nothing, with which a new rank goes through its program's start before it joins. */
#pragma once

#include "transport/comm.h"

zc_status zc_idle_comm_new(int rank, int ranks, zc_comm **comm);
