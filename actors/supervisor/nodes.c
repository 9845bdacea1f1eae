#include "actors/supervisor/nodes.h"

#include <stdlib.h>

typedef struct member {
    uint64_t node;
    int rank;
} member;

static int by_node_and_rank(const void *first, const void *second) {
    const member *a = first, *b = second;
    return a->node != b->node ? (a->node > b->node) - (a->node < b->node) : a->rank - b->rank;
}

static zc_status fill_in_node(zc_rank_info *infos, const member *members, int size, bool sets_places) {
    if (sets_places && size > ZC_MAX_NODE_RANKS)
        return ZC_FAIL(ZC_ERR_INPUT, "node %s has %d ranks; the limit is %d", infos[members->rank].host, size,
                       ZC_MAX_NODE_RANKS);
    for (int i = 0; i < size; i++) {
        zc_rank_info *info = &infos[members[i].rank];
        info->local_rank = sets_places ? i : info->local_rank;
        info->local_size = sets_places ? size : info->local_size;
        info->ranks_on_mask = info->ranks_on_quota = 0;
        for (int other = 0; other < size; other++) {
            info->ranks_on_mask += infos[members[other].rank].mask == info->mask;
            info->ranks_on_quota += infos[members[other].rank].quota == info->quota;
        }
    }
    return ZC_OK;
}

zc_status zc_nodes_find(zc_rank_info *infos, int count) {
    member *members = malloc((size_t)count * sizeof *members);
    if (!members)
        return ZC_NO_MEMORY();
    bool sets_places = false;
    for (int rank = 0; rank < count; rank++) {
        members[rank] = (member){infos[rank].node, rank};
        sets_places |= !infos[rank].local_size;
    }
    qsort(members, (size_t)count, sizeof *members, by_node_and_rank);
    zc_status status = ZC_OK;
    for (int first = 0, end = 0; status == ZC_OK && first < count; first = end) {
        while (end < count && members[end].node == members[first].node)
            end++;
        status = fill_in_node(infos, members + first, end - first, sets_places);
    }
    free(members);
    return status;
}

int zc_nodes_common_size(const zc_rank_info *infos, int count) {
    int size = infos[0].local_size;
    for (int rank = 0; rank < count; rank++) {
        const zc_rank_info *info = &infos[rank];
        if (info->local_size != size || info->local_rank != rank % size || info->node != infos[rank - rank % size].node)
            return 1;
    }
    return count % size ? 1 : size;
}
