/* Which ranks share a node, and which of them share its cores. */
#pragma once

#include "actors/supervisor/rank_info.h"

/* Fills in how many ranks share each one's cores, and its local rank and size if any launcher has left those open. */
zc_status zc_nodes_find(zc_rank_info *infos, int count);
/* 1 unless each node has the same number of ranks, with consecutive numbers. */
int zc_nodes_common_size(const zc_rank_info *infos, int count);
