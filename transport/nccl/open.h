/* Collectives between GPUs, through NCCL. This header needs no toolkit. */
#pragma once

#include "transport/comm.h"

/* Rank 0 makes the ticket, and every rank opens the transport with it. A job of one rank needs no NCCL. */
zc_status zc_nccl_make_ticket(zc_ticket *ticket);
/* Queues the start-up on `stream`, the only one that the transport may then be used on. */
zc_status zc_nccl_open(const zc_ticket *ticket, int rank, int ranks, zc_stream *stream, zc_comm **comm);
