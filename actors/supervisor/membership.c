#include "actors/supervisor/membership.h"

#include <stdlib.h>
#include <string.h>

#include "actors/supervisor/nodes.h"

zc_status zc_membership_open(zc_membership *membership, const zc_rank_info *first) {
    *membership = (zc_membership){calloc((size_t)first->world_size, sizeof *first), 1, 1};
    if (!membership->infos)
        return ZC_NO_MEMORY();
    membership->infos[0] = *first;
    return ZC_OK;
}

static zc_status check_membership(const zc_rank_info *first, const zc_rank_info *info) {
    const char *difference = info->secret != first->secret     ? "has another ZEROCAST_JOB_KEY"
                             : info->job != first->job         ? "belongs to another job"
                             : info->attempt != first->attempt ? "belongs to another attempt of the job"
                                                               : NULL;
    return difference
               ? ZC_FAIL(ZC_ERR_PEER, "rank %d (process %lld on %s) %s than rank 0 (process %lld on %s)", info->rank,
                         (long long)info->pid, info->host, difference, (long long)first->pid, first->host)
               : ZC_OK;
}

zc_status zc_membership_admit(zc_membership *membership, const zc_message *hello, int *rank) {
    const zc_rank_info *first = &membership->infos[0];
    zc_rank_info info = {{0}};
    memcpy(&info, hello->bytes, hello->size < sizeof info ? hello->size : sizeof info);
    info.version[sizeof info.version - 1] = info.host[sizeof info.host - 1] = info.address[sizeof info.address - 1] =
        '\0';
    if (hello->size != sizeof info || strcmp(info.version, first->version) != 0)
        return ZC_FAIL(ZC_ERR_INPUT, "the versions differ: rank %llu has Zerocast %s, and rank 0 has %s",
                       (unsigned long long)hello->hello.rank, info.version, first->version);
    ZC_TRY(check_membership(first, &info));
    if (info.world_size != first->world_size || info.rank < 0 || info.rank >= info.world_size)
        return ZC_FAIL(ZC_ERR_INPUT, "rank %d has a world size of %d, but rank 0 has %d", info.rank, info.world_size,
                       first->world_size);
    const zc_rank_info *rival = &membership->infos[info.rank];
    if (rival->world_size && info.rank && rival->nonce == info.nonce) {
        *rank = info.rank;
        return ZC_OK;
    }
    if (rival->world_size)
        return ZC_FAIL(ZC_ERR_INPUT, "processes %lld on %s and %lld on %s both claim rank %d", (long long)rival->pid,
                       rival->host, (long long)info.pid, info.host, info.rank);
    if (info.has_gpu != first->has_gpu)
        return ZC_FAIL(ZC_ERR_INPUT, "of ranks 0 and %d, one runs on a GPU and the other on the CPU", info.rank);
    membership->infos[ *rank = info.rank] = info;
    membership->present++;
    return ZC_OK;
}

zc_status zc_membership_close(zc_membership *membership) {
    ZC_TRY(zc_nodes_find(membership->infos, membership->present));
    membership->node_size = zc_nodes_common_size(membership->infos, membership->present);
    return ZC_OK;
}

void zc_membership_welcome(const zc_membership *membership, int rank, zc_welcome *welcome) {
    const zc_rank_info *own = &membership->infos[rank];
    welcome->node_size = membership->node_size;
    welcome->local_rank = own->local_rank;
    welcome->local_size = own->local_size;
    welcome->ranks_on_mask = own->ranks_on_mask;
    welcome->ranks_on_quota = own->ranks_on_quota;
    for (int link = 0; link < zc_link_count(membership->present); link++) {
        welcome->before[link] = membership->infos[(rank + membership->present - (1 << link)) % membership->present];
        welcome->after[link] = membership->infos[(rank + (1 << link)) % membership->present];
    }
}
