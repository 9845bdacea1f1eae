/* What a rank says of itself when it joins. */
#pragma once

#include "actors/actor.h"

enum { ZC_MAX_RANKS = 1 << ZC_MAX_LINKS, ZC_MAX_NODE_RANKS = 256, ZC_MESHES = 2 };

/* The version comes first in every release. */
typedef struct zc_rank_info {
    char version[32];
    uint64_t secret, job, attempt; /* digests of the job key, and of what the launcher calls the job and the attempt */
    int64_t pid;
    int rank, world_size, local_rank, local_size; /* a local size of 0 is for rank 0 to find */
    bool has_gpu;
    char host[72], address[48];
    uint16_t ports[ZC_MESHES];         /* of its two loops */
    uint64_t nonce;                    /* tells this attempt to join from any other */
    uint64_t node, mask, quota;        /* digests of its node, its affinity mask and its cgroup's quota of cores */
    int ranks_on_mask, ranks_on_quota; /* among the ranks of that node; rank 0 counts them */
} zc_rank_info;
