/* Which ranks share a node, and which of them share its cores. */
#pragma once

#include "actors/supervisor/roll.h"

/* Fills in every card's sharers, and its local rank and size if any launcher has left those open. */
zc_status zc_nodes_find(zc_card *cards, int count);
/* 1 unless each node has the same number of ranks, with consecutive numbers. */
int zc_nodes_common_size(const zc_card *cards, int count);
