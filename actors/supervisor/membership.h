/* Rank 0's list of the ranks that have come, and what it tells each of them. */
#pragma once

#include "actors/supervisor/rank_info.h"
#include "transport/comm.h"

typedef struct zc_welcome {
    zc_ticket ticket;
    uint64_t key;  /* of all later messages */
    int node_size; /* 1 unless each node has so many consecutive ranks */
    int local_rank, local_size, ranks_on_mask, ranks_on_quota;
    zc_rank_info before[ZC_MAX_LINKS], after[ZC_MAX_LINKS]; /* the ranks that it hears from, and that it sends to */
} zc_welcome;

typedef struct zc_membership {
    zc_rank_info *infos;
    int present, node_size;
} zc_membership;

/* The caller frees `infos`. */
zc_status zc_membership_open(zc_membership *membership, const zc_rank_info *first);
/* ZC_ERR_PEER for a stranger, without whom the job goes on. Any other failure is the job's. A rank may repeat its
 * hello. */
zc_status zc_membership_admit(zc_membership *membership, const zc_message *hello, int *rank);
/* Once all are present. */
zc_status zc_membership_close(zc_membership *membership);
/* Fills in all but the ticket and the key. */
void zc_membership_welcome(const zc_membership *membership, int rank, zc_welcome *welcome);
